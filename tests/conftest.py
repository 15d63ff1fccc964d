"""Every test has a cache folder apart from the user's, and one that takes `device` runs on each device."""

import os
import shutil
import tempfile

import pytest

import polykern as pk


def pytest_configure(config):
    folder = os.environ["POLYKERN_CACHE_DIR"] = tempfile.mkdtemp(prefix="polykern-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [str(device) for device in pk.devices()], indirect=True)


@pytest.fixture
def device(request):
    """Each device found. A fault that a test leaves behind fails that test, and not the next."""
    found = pk.device(request.param)
    yield found
    found.wait()

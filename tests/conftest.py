"""Every test has a cache folder apart from the user's, and one that takes `device` runs on each device.

OpenCL's drivers compile too slowly for that, so they run only the conformance suite unless `--devices` names
them. The python device joins in the folders that test the kernel language, unless a test is marked otherwise.
"""

import compileall
import gc
import os
import shutil
import signal
import tempfile

import pytest

import polykern as pk

LANGUAGE_FOLDERS = {"language", "types", "groups", "tiles"}


def pytest_addoption(parser):
    parser.addoption("--devices", help="a selector for the devices of the tests that take one")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    # The tests run side by side, and the idle threads of NumPy's and PyTorch's pools would spin.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of a GPU's memory
    folder = os.environ["POLYKERN_CACHE_DIR"] = tempfile.mkdtemp(prefix="polykern-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    config.addinivalue_line("markers", "compiled_only(reason): not for the python device, and why")
    # Hundreds of tests start a process. Under PYTHONDONTWRITEBYTECODE each would compile the package anew.
    compileall.compile_dir(pk.__path__[0], quiet=2)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("devices")
        devices = pk.devices(chosen or "*:*;!opencl:*")
        if not chosen and metafunc.definition.path.parent.name in LANGUAGE_FOLDERS:
            devices += pk.devices("python")
        metafunc.parametrize("device", list(map(str, devices)), indirect=True)


@pytest.fixture(autouse=True, scope="module")
def frozen_objects():
    """Imports and earlier tests leave half a million objects, which every collection would go through."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def device(request):
    """Each device found. A fault that a test leaves behind fails that test, and not the next."""
    found = pk.device(request.param)
    if found.backend == "python" and (mark := request.node.get_closest_marker("compiled_only")):
        pytest.skip(mark.args[0])
    yield found
    found.wait()

import pytest
from runtime.conftest import script  # noqa: F401

import polykern as pk


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fuse(request):
    return request.param


@pytest.fixture
def cpu():
    return pk.device("cpu")


@pytest.fixture
def mock():
    device = pk.device("mock:0")
    yield device
    device.wait()

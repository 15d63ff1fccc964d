import pytest
from opencl import drivers
from runtime.conftest import python_launches, script  # noqa: F401

from polykern.runtime import devices


@pytest.fixture
def use(monkeypatch):
    """Gives the device for a name such as "intel-usm", which the selector "opencl" then finds too."""
    used = []

    def use(name):
        driver, _, memory = name.partition("-")
        used.append(drivers.find(driver, memory))
        monkeypatch.setitem(devices._backends, "opencl", drivers.backend(memory))
        devices._remembered.cache_clear()
        return used[-1]

    drivers.backend("")
    yield use
    devices._remembered.cache_clear()
    for device in used:
        device.wait()


@pytest.fixture(params=[*drivers.USUAL, "pocl-buffers", "intel-buffers"])
def opencl(request, use):
    """Each driver in its usual kind of memory, and in plain buffers."""
    return use(request.param)


@pytest.fixture(params=["intel-buffers", "pocl-buffers", *["nvidia"] * drivers.HAS_NVIDIA])
def plain(request, use):
    """Each driver in plain buffers."""
    return use(request.param)

import pytest
import toolkit
from programs.driver import Driver

import polykern as pk
from polykern.adapters import BACKENDS, nvrtc
from polykern.runtime import devices, launcher
from polykern.runtime.launch import BaseDispatcher


@pytest.fixture
def compiler():
    try:
        return nvrtc.load(13)
    except pk.DriverError as error:
        toolkit.missing(str(error))


@pytest.fixture
def driver(monkeypatch):
    return Driver().install(monkeypatch)


@pytest.fixture
def stand_in_gpu(driver):
    """A device over the stand-in driver, which no selector finds."""
    adapter = BACKENDS[driver.backend]()
    device = pk.Device(driver.backend, 0, adapter.devices()[0], adapter)
    opened = device.open()
    yield device
    opened.abandoned = True
    devices._opened.remove(opened)


@pytest.fixture
def python_launches(monkeypatch):
    """The launches that the native routine, which is loaded, hands to Python."""
    launcher.load_routine()
    calls, real = [], BaseDispatcher._launch

    def counted(self, given, keywords):
        calls.append(self.name)
        real(self, given, keywords)

    monkeypatch.setattr(BaseDispatcher, "_launch", counted)
    return calls

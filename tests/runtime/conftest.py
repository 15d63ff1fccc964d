import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from runtime.fake import FakeAdapter

import polykern as pk
from polykern import adapters
from polykern.runtime import launcher
from polykern.runtime.dispatcher import Dispatcher


def pytest_generate_tests(metafunc):
    for name, with_host in ("any_device", True), ("async_device", False):
        if name in metafunc.fixturenames:
            real = [str(device) for device in pk.devices() if with_host or not device.info.is_host]
            metafunc.parametrize(name, [*real, "fake:0"], indirect=True)


@pytest.fixture
def fake(monkeypatch):
    """The first of two fake devices, whose backend exists only for the test."""
    monkeypatch.setitem(adapters.BACKENDS, "fake", FakeAdapter)
    monkeypatch.delenv("ONEAPI_DEVICE_SELECTOR", raising=False)
    device = pk.device("fake:0")
    yield device
    device.wait()


@pytest.fixture
def any_device(request, fake):
    """Each device found, and the fake one."""
    device = pk.device(request.param)
    yield device
    device.wait()


@pytest.fixture
def async_device(request, fake):
    """The same without the host."""
    device = pk.device(request.param)
    yield device
    device.wait()


@pytest.fixture
def compiles(monkeypatch):
    """The words of each call of the compiler's `build`."""
    from polykern.compiler import build

    calls, real = [], build.build

    def counted(trace, target, words):
        calls.append(words)
        return real(trace, target, words)

    monkeypatch.setattr(build, "build", counted)
    return calls


@pytest.fixture
def python_launches(monkeypatch):
    """The launches that the native routine, which is loaded, hands to Python."""
    launcher.load_routine()
    calls, real = [], Dispatcher._launch

    def counted(self, given, keywords):
        calls.append(self.function.__name__)
        real(self, given, keywords)

    monkeypatch.setattr(Dispatcher, "_launch", counted)
    return calls


@pytest.fixture
def script(tmp_path):
    """Runs a program in a new process, after the usual imports. It must end with status 0."""

    def run(source, **environment):
        path = tmp_path / "program.py"
        path.write_text(
            "import os, sys\nimport numpy as np\nimport polykern as pk\n" + textwrap.dedent(source)
        )
        search = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        result = subprocess.run(
            [sys.executable, path],
            env={**os.environ, "PYTHONPATH": search, **environment},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run

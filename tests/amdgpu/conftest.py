import pytest
import toolkit
from amdgpu.emulator import Emulator
from programs.conftest import stand_in_gpu  # noqa: F401

from polykern.adapters.hip import comgr, rocm
from polykern.compiler.targets import amdgpu
from polykern.native import outlining


@pytest.fixture
def linker(monkeypatch):
    """The real comgr. The system may have an older ROCm too, which the search for devices has loaded."""
    monkeypatch.setattr(
        rocm, "loaded", lambda library, real=rocm.loaded: [] if library == rocm.RUNTIME else real(library)
    )
    monkeypatch.setenv("ROCM_PATH", str(toolkit.rocm()))
    return comgr.load()


@pytest.fixture
def driver(request, monkeypatch, linker):
    emulator = Emulator(getattr(request, "param", "gfx942")).install(monkeypatch)
    yield emulator
    assert not emulator.errors


@pytest.fixture
def in_pieces(monkeypatch):
    """Every kernel counts as long."""
    monkeypatch.setattr(amdgpu, "LONGEST_FUNCTION", 0)
    monkeypatch.setattr(outlining, "SHORTEST_PIECE", 29)

"""From image to execution: one module or package for each backend. Adapters never see IR."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING

from polykern.adapters.interface import Adapter

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def _cuda() -> Adapter:
    from polykern.adapters.cuda import CUDA
    from polykern.adapters.cuda_like.adapter import CudaLikeAdapter

    return CudaLikeAdapter(CUDA)


def _hip() -> Adapter:
    from polykern.adapters.cuda_like.adapter import CudaLikeAdapter
    from polykern.adapters.hip.api import HIP

    return CudaLikeAdapter(HIP)


def _level_zero() -> Adapter:
    from polykern.adapters.level_zero.adapter import LevelZeroAdapter

    return LevelZeroAdapter()


def _opencl() -> Adapter:
    from polykern.adapters.opencl.adapter import OpenClAdapter

    return OpenClAdapter()


def _native_cpu() -> Adapter:
    from polykern.adapters.native_cpu.adapter import CpuAdapter

    return CpuAdapter()


def _python() -> Adapter:
    from polykern.adapters.python.adapter import PythonAdapter

    return PythonAdapter()


def _mock() -> Adapter:
    from polykern.adapters.mock import MockAdapter

    return MockAdapter()


BACKENDS: dict[str, Callable[[], Adapter]] = {
    "mock": _mock,
    "cuda": _cuda,
    "hip": _hip,
    "level_zero": _level_zero,
    "opencl": _opencl,
    "native_cpu": _native_cpu,
    "python": _python,
}
"""The built-in backends, the most preferred first. Each is imported when it is first asked for."""

BY_NAME_ONLY = {"mock", "python"}
"""The backends that no wildcard chooses."""

ENTRY_POINT_GROUP = "polykern.adapters"


def host_cores() -> tuple[set[int], int]:
    """The cores that the process may run on, where the system tells, and how many it can keep busy."""
    from polykern.adapters.native_cpu import cores

    return cores.allowed_cores() if sys.platform == "linux" else set(), cores.available()


def limit_host_threads(count: int | None) -> None:
    """Set the process's share of the cores, or with None drop it. `POLYKERN_NUM_THREADS` overrides it."""
    from polykern.adapters.native_cpu.adapter import limit_threads

    limit_threads(count)


@cache
def add_outside_backends() -> None:
    """List installed packages' adapters after the built-in ones, which none replaces. This imports none."""
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        BACKENDS.setdefault(entry.name.lower(), partial(_outside, entry))


def _outside(entry: "EntryPoint") -> Adapter:
    adapter = entry.load()()
    if not isinstance(adapter, Adapter):
        raise TypeError(f"{entry.value} gave {type(adapter).__name__}, which is no Adapter")
    return adapter

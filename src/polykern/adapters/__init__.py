"""From image to execution: one module or package for each backend. Adapters never see IR."""

from collections.abc import Callable

from polykern.adapters.interface import Adapter


def _cuda() -> Adapter:
    from polykern.adapters.cuda import CUDA
    from polykern.adapters.cuda_like.adapter import CudaLikeAdapter

    return CudaLikeAdapter(CUDA)


def _native_cpu() -> Adapter:
    from polykern.adapters.native_cpu.adapter import CpuAdapter

    return CpuAdapter()


def _python() -> Adapter:
    from polykern.adapters.python.adapter import PythonAdapter

    return PythonAdapter()


BACKENDS: dict[str, Callable[[], Adapter]] = {"cuda": _cuda, "native_cpu": _native_cpu, "python": _python}
"""The built-in backends, the most preferred first. Each is imported when it is first asked for."""

BY_NAME_ONLY = frozenset({"python"})
"""The backends that no wildcard chooses."""

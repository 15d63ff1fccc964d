"""Where ROCm's libraries are. A process should hold only one copy, and PyTorch's wheels bring their own."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

RUNTIME = "libamdhip64.so"
MAJORS = (7, 6, 5)
_WHEEL_FOLDERS = ("_rocm_sdk_core/lib", "torch/lib")


def loaded(library: str) -> list[Path]:
    """The copies of a library, of any version, that this process has loaded."""
    maps = Path("/proc/self/maps")
    lines = os.fsdecode(maps.read_bytes()).splitlines() if maps.exists() else []
    paths = (Path(line.split(maxsplit=5)[-1]) for line in lines if f"/{library}" in line)
    return list(filter(Path.is_file, dict.fromkeys(paths)))


def files(library: str, majors: Sequence[int]) -> Iterator[str]:
    """Where to try, in order: what is loaded, what belongs with it or with PyTorch, and then the system."""
    yield from map(str, loaded(library))
    names = [f"{library}.{major}" for major in majors]
    for runtime in loaded(RUNTIME):
        yield from _present(runtime.parent, *names, library)
    for entry in filter(None, sys.path):
        for folder in _WHEEL_FOLDERS:
            yield from _present(Path(entry, folder), *names, library)
    for root in filter(None, map(os.environ.get, ("ROCM_PATH", "CONDA_PREFIX"))):
        yield from _present(Path(root, "lib"), *names)
    yield from names
    yield from _present(Path("/opt/rocm/lib"), *names)


def _present(folder: Path, *names: str) -> Iterator[str]:
    return filter(os.path.isfile, (os.path.join(folder, name) for name in names))

"""CUDA C++ through NVRTC, from NVIDIA's wheel or a toolkit. It needs neither a GPU nor a driver."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from ctypes import POINTER, byref, c_int
from functools import cache
from pathlib import Path

from polykern.adapters import rtc
from polykern.adapters.compilers import Source
from polykern.adapters.libraries import Library
from polykern.errors import DriverError

_OLDEST_MAJOR = 12
_ARCHITECTURE = ("-arch", "--gpu-architecture")
_OUTPUTS = ("CUBIN", "PTX")

PROTOTYPES = rtc.prototypes("nvrtc", _OUTPUTS) | {
    "nvrtcGetNumSupportedArchs": (c_int, POINTER(c_int)),
    "nvrtcGetSupportedArchs": (c_int, POINTER(c_int)),
}


def _roots() -> Iterator[Path]:
    """Folders that may hold `lib` and `include`: wheels first, then toolkits."""
    for entry in filter(None, sys.path):
        yield from sorted(Path(entry, "nvidia").glob("cu*"))
    named = (os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"))
    yield from map(Path, filter(None, (*named, "/usr/local/cuda")))


@cache
def load(driver_major: int) -> Nvrtc:
    """The newest NVRTC whose output a driver of this CUDA version loads."""
    for major in range(driver_major, _OLDEST_MAJOR - 1, -1):
        name = f"libnvrtc.so.{major}"
        for path in (root / folder / name for root in _roots() for folder in ("lib", "lib64")):
            if path.is_file():
                return Nvrtc(path)
    if driver_major < _OLDEST_MAJOR:
        raise DriverError(f"building CUDA C++ needs a driver for CUDA {_OLDEST_MAJOR} or later")
    raise DriverError(
        f"building CUDA C++ needs NVRTC: pip install 'polykern[cuda{min(driver_major, 13)}]', "
        "or set CUDA_HOME to a toolkit that is no newer than the driver"
    )


def _header_folders(own: Path, major: int) -> list[Path]:
    """NVRTC's own first. A wheel that PyTorch brought lacks some, which a toolkit of its version may have."""
    roots = sorted(own.parent.glob("cuda_*")) if own.name == "cuda_nvrtc" else [own]  # CUDA 12's lie apart.
    roots += (root for root in _roots() if any(root.glob(f"lib*/libcudart.so.{major}")))
    folders = (root / name for root in dict.fromkeys(roots) for name in ("include", "include/cccl"))
    return [folder for folder in folders if folder.is_dir()]


class Nvrtc(rtc.Rtc):
    language, prefix, file_name, outputs = "CUDA C++", "nvrtc", b"program.cu", _OUTPUTS

    def __init__(self, path: Path) -> None:
        for part in path.parent.glob("libnvrtc-builtins.so.*.*"):
            Library("NVRTC", [str(part)], {})  # It opens these by name, and a wheel's folder is on no path.
        super().__init__("NVRTC", [str(path)], PROTOTYPES)
        self._call("GetNumSupportedArchs", byref(count := c_int()))
        self._call("GetSupportedArchs", architectures := (c_int * count.value)())
        self._architectures = list(architectures)
        self._headers = _header_folders(path.parents[1], self._version[0])

    def _installation(self) -> Iterable[Path]:
        return Path(self._library.file), *self._headers

    def _options(self, source: Source) -> list[str]:
        options = [*source.options, *(f"-I{folder}" for folder in self._headers)]
        if not any(option.startswith(_ARCHITECTURE) for option in options):
            options.append(f"-arch={self._architecture(source.target.processor)}")
        return options

    def _hint(self, log: str) -> str:
        hint = f"; NVIDIA's headers come with pip install 'polykern[cuda{self._version[0]}]'"
        return hint if "open source file" in log else ""

    def _architecture(self, processor: str) -> str:
        """Machine code for the GPU; for one that is newer than NVRTC, PTX, which the driver compiles."""
        number = int(processor.removeprefix("sm_").rstrip("af"))
        older = [known for known in self._architectures if known <= number]
        if not older:
            raise DriverError(
                f"NVRTC {self._version[0]} no longer builds for {processor}: "
                f"use polykern[cuda{_OLDEST_MAJOR}] in its place"
            )
        return processor if number in older else f"compute_{max(older)}"

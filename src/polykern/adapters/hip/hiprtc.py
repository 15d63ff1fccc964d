"""HIP C++ through hipRTC, which comes with the HIP runtime and holds its own headers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from polykern.adapters import rtc
from polykern.adapters.compilers import Source
from polykern.adapters.hip import comgr, rocm

_LIBRARY = "libhiprtc.so"
_ARCHITECTURE = ("--offload-arch", "--gpu-architecture")
_OUTPUTS = ("Code",)

PROTOTYPES = rtc.prototypes("hiprtc", _OUTPUTS)


@cache
def load(runtime_major: int) -> Hiprtc:
    """The hipRTC that belongs to a HIP runtime of this version."""
    comgr.load()  # It opens that by name, which need be on no search path.
    return Hiprtc("hipRTC", rocm.files(_LIBRARY, [runtime_major]), PROTOTYPES)


class Hiprtc(rtc.Rtc):
    language, prefix, file_name, outputs = "HIP C++", "hiprtc", b"program.hip", _OUTPUTS

    def _installation(self) -> Iterable[Path]:
        return *rocm.loaded(_LIBRARY), *rocm.loaded(comgr.LIBRARY)

    def _options(self, source: Source) -> list[str]:
        is_told = any(option.startswith(_ARCHITECTURE) for option in source.options)
        return [*source.options, *([] if is_told else [f"--offload-arch={source.target.processor}"])]

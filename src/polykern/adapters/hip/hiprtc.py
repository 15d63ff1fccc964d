"""HIP C++ through hipRTC, which comes with the HIP runtime and holds its own headers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from polykern.adapters import rtc
from polykern.adapters.compilers import Built, Source
from polykern.adapters.hip import comgr, rocm
from polykern.errors import BuildError

_LIBRARY = "libhiprtc.so"
_ARCHITECTURE = ("--offload-arch", "--gpu-architecture")
_OUTPUTS = ("Code",)
_FOLDER = re.compile(r"\S*/comgr-[\w-]+/input/")

PROTOTYPES = rtc.prototypes("hiprtc", _OUTPUTS)


@cache
def load(runtime_major: int) -> Hiprtc:
    """The hipRTC that belongs to a HIP runtime of this version."""
    comgr.load()  # It opens that by name, which need be on no search path.
    return Hiprtc("hipRTC", rocm.files(_LIBRARY, [runtime_major]), PROTOTYPES)


class Hiprtc(rtc.Rtc):
    language, prefix, file_name, outputs = "HIP C++", "hiprtc", b"program.hip", _OUTPUTS

    def build(self, source: Source) -> Built:
        """It refuses an empty text, and its log names a temporary folder."""
        try:
            built = super().build(source._replace(text=source.text + "\n"))
        except BuildError as error:
            raise BuildError(*(_FOLDER.sub("", text) for text in error.args)) from None
        if not built.data:
            raise BuildError("the HIP C++ source gave no code object: was it built with -fgpu-rdc?")
        return built._replace(log=_FOLDER.sub("", built.log))

    def _installation(self) -> Iterable[Path]:
        return *rocm.loaded(_LIBRARY), *rocm.loaded(comgr.LIBRARY)

    def _options(self, source: Source) -> list[str]:
        told = [option.partition("=")[2] for option in source.options if option.startswith(_ARCHITECTURE)]
        for processor in told or [source.target.processor]:
            if not comgr.load().knows(processor):  # hipRTC would crash.
                raise BuildError(f"this ROCm does not know the architecture {processor!r}")
        return [*source.options, *([] if told else [f"--offload-arch={source.target.processor}"])]

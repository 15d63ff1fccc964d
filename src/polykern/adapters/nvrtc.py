"""CUDA C++ through NVRTC, from NVIDIA's wheel or a toolkit. It needs neither a GPU nor a driver."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from polykern.adapters.compilers import Built, Compiler, Source
from polykern.errors import BuildError, DriverError

_OLDEST_MAJOR = 12
_FILE_NAME = b"program.cu"
_ARCHITECTURE = ("-arch", "--gpu-architecture")
_INCLUDE = re.compile(
    rb'#[ \t]*include(?:_next)?\b[ \t]*(?:["<]([^">\n]+))?|__has_include\s*\(\s*["<]([^">\n]+)'
)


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


class Nvrtc(Compiler):
    def __init__(self, path: Path) -> None:
        try:
            # It opens these by name, and a wheel's folder is on no search path.
            self._builtins = [ctypes.CDLL(str(part)) for part in path.parent.glob("libnvrtc-builtins.so.*.*")]
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise DriverError(f"NVRTC cannot be loaded ({error})") from None
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        self._call("nvrtcGetSupportedArchs", architectures := (c_int * count.value)())
        self._architectures = list(architectures)
        self._headers = _header_folders(path.parents[1], major.value)
        files = [(str(file), file.stat().st_ctime_ns) for file in (path, *self._headers)]
        self._version = major.value, minor.value, files

    def identity(self, source: Source) -> object | None:
        headers = _user_headers(source)
        return None if headers is None else (self._version, headers)

    def build(self, source: Source) -> Built:
        options = [*source.options, *(f"-I{folder}" for folder in self._headers)]
        if not any(option.startswith(_ARCHITECTURE) for option in options):
            options.append(f"-arch={self._architecture(source.target.processor)}")
        program = c_void_p()
        self._call("nvrtcCreateProgram", byref(program), _encoded(source.text), _FILE_NAME, 0, None, None)
        try:
            for name in source.names:
                self._call("nvrtcAddNameExpression", program, _encoded(name))
            listed = (c_char_p * len(options))(*map(_encoded, options))
            status = self._library.nvrtcCompileProgram(program, len(listed), listed)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            if status:
                hint = f"; NVIDIA's headers come with pip install 'polykern[cuda{self._version[0]}]'"
                reason = self._reason(status) + (hint if "open source file" in log else "")
                raise BuildError(f"the CUDA C++ source did not build ({reason}):", log)
            data = self._output(program, "CUBIN") or self._output(program, "PTX")
            return Built(data, log, {name: self._symbol(program, name) for name in source.names})
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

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

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        if not size.value:
            return b""
        self._call(f"nvrtcGet{kind}", program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def _symbol(self, program: c_void_p, name: str) -> str:
        self._call("nvrtcGetLoweredName", program, _encoded(name), byref(symbol := c_char_p()))
        return (symbol.value or b"").decode()

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise DriverError(f"{function} failed: {self._reason(status)}")

    def _reason(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _values(options: Sequence[str], *names: str) -> Iterator[str]:
    """What an option is given, however that is spelled: "-Ix", "-I=x", "-I x", or "-I" and then "x"."""
    for option, following in zip(options, (*options[1:], ""), strict=False):
        for name in filter(option.startswith, names):
            yield option.removeprefix(name).lstrip("= ") or following


def _user_headers(source: Source) -> list[tuple[str, str]] | None:
    """A digest of each file that an include may name, NVIDIA's aside; None if a macro names one."""
    folders = list(_values(source.options, "-I", "--include-path"))
    first = "".join(f'#include "{name}"\n' for name in _values(source.options, "-include", "--pre-include"))
    pending, digests = [(".", _encoded(first + source.text))], {}
    while pending:
        own, text = pending.pop()
        for included, tested in _INCLUDE.findall(text):
            if not (name := os.fsdecode(included or tested)):
                return None
            for path in (os.path.abspath(os.path.join(folder, name)) for folder in (own, *folders)):
                if path not in digests and os.path.isfile(path) and os.access(path, os.R_OK):
                    content = Path(path).read_bytes()
                    digests[path] = hashlib.sha256(content).hexdigest()
                    pending.append((os.path.dirname(path), content))
    return sorted(digests.items())

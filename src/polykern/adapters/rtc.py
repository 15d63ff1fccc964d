"""C++ compilers that are shaped like NVRTC, as hipRTC is. They need neither a GPU nor a driver."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from functools import cached_property
from pathlib import Path
from typing import Any

from polykern.adapters.compilers import Built, Compiler, Source
from polykern.adapters.includes import user_headers
from polykern.adapters.libraries import Library, Prototype
from polykern.errors import BuildError, DriverError

_TEXTS = POINTER(c_char_p)


def prototypes(prefix: str, outputs: Iterable[str]) -> dict[str, Prototype]:
    """The entry points that all have. `outputs` are the kinds of binary that this one gives."""
    table: dict[str, Prototype] = {
        "GetErrorString": (c_char_p, c_int),
        "Version": (c_int, POINTER(c_int), POINTER(c_int)),
        "CreateProgram": (c_int, POINTER(c_void_p), c_char_p, c_char_p, c_int, _TEXTS, _TEXTS),
        "DestroyProgram": (c_int, POINTER(c_void_p)),
        "AddNameExpression": (c_int, c_void_p, c_char_p),
        "CompileProgram": (c_int, c_void_p, c_int, _TEXTS),
        "GetLoweredName": (c_int, c_void_p, c_char_p, _TEXTS),
    }
    for kind in "ProgramLog", *outputs:
        table[f"Get{kind}Size"] = c_int, c_void_p, POINTER(c_size_t)
        table[f"Get{kind}"] = c_int, c_void_p, c_char_p
    return {prefix + name: prototype for name, prototype in table.items()}


class Rtc(Compiler):
    language: str  # in messages
    prefix: str  # of its symbols
    file_name: bytes
    outputs: tuple[str, ...]  # the first that is not empty is the binary

    def __init__(self, what: str, files: Iterable[str], table: Mapping[str, Prototype]) -> None:
        self._library = Library(what, files, table)
        self._call("Version", byref(major := c_int()), byref(minor := c_int()))
        self._version = major.value, minor.value

    @abstractmethod
    def _installation(self) -> Iterable[Path]:
        """The files and folders that an update of the compiler changes."""

    @abstractmethod
    def _options(self, source: Source) -> list[str]:
        """The user's, with the target and the vendor's headers."""

    def _hint(self, log: str) -> str:
        """What may mend a failed build."""
        return ""

    def identity(self, source: Source) -> object | None:
        headers = user_headers(source)
        return None if headers is None else (self._version, self._stamps, headers)

    @cached_property
    def _stamps(self) -> list[tuple[str, int]]:
        return [(str(file), file.stat().st_ctime_ns) for file in self._installation()]

    def build(self, source: Source) -> Built:
        options, program = self._options(source), c_void_p()
        self._call("CreateProgram", byref(program), _encoded(source.text), self.file_name, 0, None, None)
        try:
            for name in source.names:
                self._call("AddNameExpression", program, _encoded(name))
            listed = (c_char_p * len(options))(*map(_encoded, options))
            status = self._function("CompileProgram")(program, len(listed), listed)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            if status:
                reason = self._reason(status) + self._hint(log)
                raise BuildError(f"the {self.language} source did not build ({reason}):", log)
            data = next(filter(None, (self._output(program, kind) for kind in self.outputs)), b"")
            return Built(data, log, {name: self._symbol(program, name) for name in source.names})
        finally:
            self._function("DestroyProgram")(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        self._call(f"Get{kind}Size", program, byref(size := c_size_t()))
        if not size.value:
            return b""
        self._call(f"Get{kind}", program, content := create_string_buffer(size.value + 1))
        return content.raw[: size.value]

    def _symbol(self, program: c_void_p, name: str) -> str:
        self._call("GetLoweredName", program, _encoded(name), byref(symbol := c_char_p()))
        return (symbol.value or b"").decode()

    def _function(self, name: str) -> Any:
        return self._library.functions[self.prefix + name]

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            raise DriverError(f"{self.prefix}{name} failed: {self._reason(status)}")

    def _reason(self, status: int) -> str:
        return str(self._function("GetErrorString")(status).decode())


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")

"""Calls of the driver, and its errors."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, PYFUNCTYPE, byref, c_int32, c_size_t, c_uint64, create_string_buffer
from typing import Any

from polykern.adapters import statuses
from polykern.adapters.libraries import Prototype
from polykern.adapters.opencl.api import EXTENSIONS, OPTIONAL, REQUIRED, Status
from polykern.errors import DriverError, Error, OutOfMemoryError

_NAMES = {status.value: f"CL_{status.name}" for status in Status}
_EXHAUSTED = Status.MEM_OBJECT_ALLOCATION_FAILURE, Status.OUT_OF_HOST_MEMORY
_PROTOTYPES = REQUIRED | OPTIONAL | EXTENSIONS


def name_of(status: int) -> str:
    return _NAMES.get(status, f"error {status}")


def error_of(status: int, what: str) -> Error:
    return (OutOfMemoryError if status in _EXHAUSTED else DriverError)(f"{what}: {name_of(status)}")


class Driver:
    """Entry points by name. A call keeps the GIL unless it is `slow`: handing that over costs more."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self.addresses = addresses
        self._process = os.getpid()
        self._functions: dict[tuple[str, bool], Callable[..., Any]] = {}

    def extended(self, platform: int, prototypes: Mapping[str, Prototype]) -> Driver:
        """With those of a platform's own entry points that it has."""
        find = "clGetExtensionFunctionAddressForPlatform"
        found = {symbol: self.result(find, platform, symbol.encode()) for symbol in prototypes}
        return Driver({**self.addresses, **{symbol: at for symbol, at in found.items() if at}})

    def check_process(self) -> None:
        """In a forked child, the driver's threads are gone."""
        if os.getpid() != self._process:
            raise statuses.forked("OpenCL")

    def result(self, symbol: str, *arguments: object, slow: bool = False) -> int:
        """What an entry point returns, be that a status or a pointer."""
        self.check_process()
        if (function := self._functions.get((symbol, slow))) is None:
            prototype = (CFUNCTYPE if slow else PYFUNCTYPE)(*_PROTOTYPES[symbol])
            function = self._functions[symbol, slow] = prototype(self.addresses[symbol])
        return function(*arguments) or 0

    def call(self, symbol: str, *arguments: object, slow: bool = False) -> None:
        if status := self.result(symbol, *arguments, slow=slow):
            raise error_of(status, f"{symbol} failed")

    def attempt(self, symbol: str, *arguments: object, slow: bool = False) -> tuple[int, int]:
        """The object that an entry point makes, and the status that it writes through its last parameter."""
        status = c_int32()
        return self.result(symbol, *arguments, byref(status), slow=slow), status.value

    def create(self, symbol: str, *arguments: object, slow: bool = False) -> int:
        made, status = self.attempt(symbol, *arguments, slow=slow)
        if status or not made:
            raise error_of(status, f"{symbol} failed")
        return made

    def number(self, symbol: str, *question: int) -> int:
        """An unsigned answer of at most 8 bytes, from one of the `clGet...Info`."""
        answer = c_uint64()
        self.call(symbol, *question, 8, byref(answer), None)
        return answer.value

    def data(self, symbol: str, *question: int, slow: bool = False) -> bytes:
        size = c_size_t()
        self.call(symbol, *question, 0, None, byref(size), slow=slow)
        answer = create_string_buffer(size.value)
        if size.value:
            self.call(symbol, *question, size, answer, None, slow=slow)
        return answer.raw

    def numbers(self, symbol: str, *question: int, slow: bool = False) -> list[int]:
        """An answer that is a list of sizes or of objects."""
        return list(memoryview(self.data(symbol, *question, slow=slow)).cast("Q"))

    def text(self, symbol: str, *question: int) -> str:
        return self.data(symbol, *question).partition(b"\0")[0].decode(errors="replace").strip()

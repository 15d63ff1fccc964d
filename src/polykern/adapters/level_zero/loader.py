"""Level Zero's loader, through which every driver is reached: calls, their results and their errors."""

from __future__ import annotations

import os
from contextlib import suppress
from ctypes import CDLL, PYFUNCTYPE, c_size_t, c_uint32, c_void_p, create_string_buffer
from typing import Any, TypeVar

from polykern.adapters import statuses
from polykern.adapters.level_zero.api import OPTIONAL, PROTOTYPES, Result, Ze
from polykern.adapters.level_zero.structures import InitDriverTypeDesc, Typed
from polykern.adapters.libraries import Library
from polykern.adapters.waiting import wait_until
from polykern.errors import DriverError, Error, OutOfMemoryError

Properties = TypeVar("Properties", bound=Typed)

FILE = "libze_loader.so.1"

_SLOW = "zeInit", "zeMem", "zeContextMakeMemoryResident", "zeModuleCreate", "zeModuleDynamicLink"
_NO_ROOM = Result.ERROR_OUT_OF_DEVICE_MEMORY, Result.ERROR_OUT_OF_HOST_MEMORY, Result.ERROR_UNSUPPORTED_SIZE


class Loader:
    """No two threads may use one command list at once. The GIL sees to that: only slow calls let it go."""

    def __init__(self) -> None:
        library = Library("the Level Zero loader", [FILE], PROTOTYPES, OPTIONAL)
        self.addresses = library.addresses
        self._yield = CDLL(None).sched_yield
        self._process = os.getpid()
        self._functions = library.functions | {
            symbol: PYFUNCTYPE(*PROTOTYPES[symbol])(address)
            for symbol, address in self.addresses.items()
            if not symbol.startswith(_SLOW)
        }

    def drivers(self) -> list[int]:
        """Start the drivers of GPUs. `zeInit` is deprecated, but older drivers answer to nothing else."""
        if "zeInitDrivers" in self.addresses:
            with suppress(DriverError):
                wanted = InitDriverTypeDesc(flags=Ze.INIT_DRIVER_TYPE_FLAG_GPU)
                if found := self.listed("zeInitDrivers", c_void_p, then=(wanted,)):
                    return found
        if status := self.status("zeInit", Ze.INIT_FLAG_GPU_ONLY):  # `zeDriverGet` may list one all the same.
            cause = "is a driver installed, and may this user open its GPU in /dev/dri?"
            raise self.error(status, f"no Level Zero driver started ({cause})")
        return self.listed("zeDriverGet", c_void_p)

    def status(self, symbol: str, *arguments: object) -> int:
        return int(self._functions[symbol](*arguments)) if os.getpid() == self._process else statuses.FORKED

    def call(self, symbol: str, *arguments: object) -> None:
        if status := self.status(symbol, *arguments):
            raise self.error(status, f"{symbol} failed")

    def is_ready(self, query: str, *arguments: object) -> bool:
        status = self.status(query, *arguments)
        if status and status != Result.NOT_READY:
            raise self.error(status, "queued work failed")
        return not status

    def wait(self, query: str, *arguments: object) -> None:
        def is_over() -> bool:
            if self.is_ready(query, *arguments):
                return True
            self._yield()  # Other threads get the GIL meanwhile.
            return False

        wait_until(is_over)

    def create(self, symbol: str, *arguments: object) -> int:
        """The handle that an entry point writes through its last parameter."""
        self.call(symbol, *arguments, handle := c_void_p())
        return handle.value or 0

    def filled(self, symbol: str, handle: int, properties: Properties) -> Properties:
        self.call(symbol, handle, properties)
        return properties

    def listed(self, symbol: str, kind: Any, *arguments: object, then: tuple[object, ...] = ()) -> list[Any]:
        """What an entry point gives when it is asked for a count, and then for that many items."""
        self.call(symbol, *arguments, count := c_uint32(), None, *then)
        items = (kind * count.value)(*(kind() for _ in range(count.value)))
        if count.value:
            self.call(symbol, *arguments, count, items, *then)
        return list(items[: count.value])

    def content(self, symbol: str, handle: int) -> bytes:
        """The same for bytes."""
        self.call(symbol, handle, size := c_size_t(), None)
        self.call(symbol, handle, size, content := create_string_buffer(size.value + 1))
        return content.raw[: size.value]

    def error(self, status: int, what: str) -> Error:
        if status == statuses.FORKED:
            return statuses.forked("Level Zero")
        name = next((f"ZE_RESULT_{known.name}" for known in Result if known == status), f"result {status:#x}")
        return (OutOfMemoryError if status in _NO_ROOM else DriverError)(f"{what}: {name}")

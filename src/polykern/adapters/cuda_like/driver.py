"""A loaded driver: its entry points, its errors and its devices."""

from __future__ import annotations

import os
from ctypes import CDLL, CFUNCTYPE, byref, c_char_p, c_int, c_size_t, c_void_p, cast, create_string_buffer
from itertools import pairwise

from polykern.adapters.cuda_like.api import Api
from polykern.adapters.cuda_like.layout import CALL_ARGUMENTS
from polykern.adapters.interface import DeviceInfo
from polykern.adapters.statuses import FORKED
from polykern.errors import DriverError, Error, OutOfMemoryError
from polykern.spec import DeviceType, Feature

# Integers and pointers travel in registers, so one prototype serves, and surplus arguments do no harm.
_ENTRY_POINT = CFUNCTYPE(c_int, *[c_void_p] * CALL_ARGUMENTS)


def padded(arguments: tuple[object, ...]) -> tuple[object, ...]:
    return arguments + (None,) * (CALL_ARGUMENTS - len(arguments))


class Driver:
    """Creating one loads and initializes the library. Its calls are those that need no context."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._process = os.getpid()
        try:
            library = CDLL(api.library)
        except OSError as error:
            raise DriverError(f"the {api.name} driver is not installed ({error})") from None
        try:
            self.addresses = {name: cast(getattr(library, name), c_void_p).value or 0 for name in api.symbols}
        except AttributeError as error:
            raise DriverError(f"the {api.name} driver is too old: update it ({error})") from None
        for name in api.listing:
            if entry_point := getattr(library, name, None):
                self.addresses[name] = cast(entry_point, c_void_p).value or 0
        self._initialize()

    def _initialize(self) -> None:
        api = self.api
        status = self._status(api.symbols.initialize, 0)
        if status == api.numbers.error_no_device:
            raise DriverError(f"the {api.name} driver finds no device")
        if status == api.numbers.error_not_initialized:
            cause = "is this process a fork of one that used it?"
            raise self.error(status, f"the {api.name} driver did not start ({cause})")
        if status:
            raise self.error(status, f"the {api.name} driver did not start")
        if (version := self.integer(api.symbols.version)) < api.oldest_version:
            found, needed = (f"{v // 1000}.{v % 1000 // 10}" for v in (version, api.oldest_version))
            raise DriverError(
                f"the {api.name} driver is too old: it supports {found}, and {needed} is needed"
            )

    def _status(self, symbol: str, *arguments: object) -> int:
        if os.getpid() != self._process:
            return FORKED
        return int(_ENTRY_POINT(self.addresses[symbol])(*padded(arguments)))

    def call(self, symbol: str, *arguments: object) -> None:
        if status := self._status(symbol, *arguments):
            raise self.error(status, f"{symbol} failed")

    def integer(self, symbol: str, *arguments: object) -> int:
        """The int that an entry point writes through its first parameter."""
        result = c_int()
        self.call(symbol, byref(result), *arguments)
        return result.value

    def error(self, status: int, what: str) -> Error:
        """The error for a status, in the driver's own words."""
        if status == FORKED:
            return DriverError(
                f"{self.api.name} cannot be used in a process forked after it was opened; "
                "start the process with multiprocessing's 'spawn' method"
            )
        name, text = c_char_p(), c_char_p()
        self._status(self.api.symbols.error_name, status, byref(name))
        self._status(self.api.symbols.error_text, status, byref(text))
        reason = f"{text.value.decode()} ({name.value.decode()})" if text.value and name.value else status
        kind = OutOfMemoryError if status == self.api.numbers.error_out_of_memory else DriverError
        return kind(f"{what}: {reason}")

    def device(self, index: int) -> int:
        return self.integer(self.api.symbols.get_device, index)

    def attribute(self, index: int, attribute: int) -> int:
        return self.integer(self.api.symbols.device_attribute, attribute, self.device(index))

    def _features(self, index: int) -> Feature:
        features = Feature.FLOAT64 | Feature.CONCURRENT_QUEUES | Feature.NATIVE_HANDLES
        for feature, attribute in (
            (Feature.SHARED_MEMORY, self.api.numbers.device_attribute_managed_memory),
            (Feature.PREFETCH, self.api.numbers.device_attribute_concurrent_managed_access),
        ):
            if self.attribute(index, attribute):
                features |= feature
        return features

    def _uuid(self, index: int) -> str:
        uuid = create_string_buffer(16)
        self.call(self.api.symbols.device_uuid, uuid, self.device(index))
        return "-".join(uuid.raw[i:j].hex() for i, j in pairwise((0, 4, 6, 8, 10, 16)))

    def locate(self, address: int) -> int | None:
        index, attribute = c_int(), self.api.numbers.pointer_attribute_device_ordinal
        failed = self._status(self.api.symbols.pointer_attribute, byref(index), attribute, address)
        return None if failed or index.value < 0 else index.value

    def describe(self, index: int) -> DeviceInfo:
        symbols, numbers = self.api.symbols, self.api.numbers
        name, memory = create_string_buffer(256), c_size_t()
        self.call(symbols.device_name, name, len(name), self.device(index))
        self.call(symbols.device_memory, byref(memory), self.device(index))
        return DeviceInfo(
            name=name.value.decode(errors="replace"),
            type=DeviceType.GPU,
            target=self.api.target(
                self.attribute(index, numbers.device_attribute_compute_capability_major),
                self.attribute(index, numbers.device_attribute_compute_capability_minor),
            ),
            compute_units=self.attribute(index, numbers.device_attribute_multiprocessor_count),
            memory_bytes=memory.value,
            max_local_size=self.attribute(index, numbers.device_attribute_max_threads_per_block),
            max_local_shape=(
                self.attribute(index, numbers.device_attribute_max_block_dim_z),
                self.attribute(index, numbers.device_attribute_max_block_dim_y),
                self.attribute(index, numbers.device_attribute_max_block_dim_x),
            ),
            local_memory_bytes=self.attribute(
                index, numbers.device_attribute_max_shared_memory_per_block_optin
            ),
            is_host=False,
            dlpack_type=self.api.dlpack_type,
            features=self._features(index),
            uuid=self._uuid(index),
        )

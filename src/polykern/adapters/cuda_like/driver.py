"""A loaded driver: its entry points, its errors and its devices."""

from __future__ import annotations

import os
from ctypes import byref, c_char_p, c_int, c_size_t, create_string_buffer

from polykern.adapters.cuda_like.api import Api
from polykern.adapters.interface import DeviceInfo, uuid_text
from polykern.adapters.libraries import Library
from polykern.adapters.statuses import FORKED, forked
from polykern.errors import DriverError, Error, OutOfMemoryError
from polykern.spec import DeviceType, Feature


class Driver:
    """Creating one loads and initializes the library. Its calls are those that need no context."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._process = os.getpid()
        optional = *api.optional, *api.graphs, *(api.listing or ())
        library = Library(f"the {api.name} driver", api.files(), api.prototypes(), optional)
        self.addresses, self._functions = library.addresses, library.functions
        self._initialize()
        major, rest = divmod(self.integer(api.symbols.version), api.version_units[0])
        self.version = major, rest // api.version_units[1]
        if self.version < api.oldest_version:
            found, needed = ("{}.{}".format(*version) for version in (self.version, api.oldest_version))
            raise DriverError(
                f"the {api.name} driver is too old: it supports {found}, and {needed} is needed"
            )

    def _initialize(self) -> None:
        api = self.api
        status = self._status(api.symbols.initialize, 0)
        if status in (api.numbers.error_no_device, api.numbers.error_invalid_device):
            raise DriverError(f"the {api.name} driver finds no device")
        if status == api.numbers.error_not_initialized:
            cause = "is this process a fork of one that used it?"
            raise self.error(status, f"the {api.name} driver did not start ({cause})")
        if status:
            raise self.error(status, f"the {api.name} driver did not start")

    def _status(self, symbol: str, *arguments: object) -> int:
        if os.getpid() != self._process:
            return FORKED
        if status := int(self._functions[symbol](*arguments)):
            self.forget_error()
        return status

    def forget_error(self) -> None:
        """After a failed call: or PyTorch would take the failure for that of its own next launch."""
        if self.api.symbols.forget_error and os.getpid() == self._process:
            self._functions[self.api.symbols.forget_error]()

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
            return forked(self.api.name)
        name, text = c_char_p(), c_char_p()
        self._status(self.api.symbols.error_name, status, byref(name))
        self._status(self.api.symbols.error_text, status, byref(text))
        reason = f"{text.value.decode()} ({name.value.decode()})" if text.value and name.value else status
        kind = OutOfMemoryError if status == self.api.numbers.error_out_of_memory else DriverError
        advice = ". The device is lost until this process ends" * (status in self.api.fatal_statuses)
        return kind(f"{what}: {reason}{advice}")

    def device(self, index: int) -> int:
        return self.integer(self.api.symbols.get_device, index)

    def attribute(self, index: int, attribute: int | None) -> int:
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
        return uuid_text(uuid.raw)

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
            target=self.api.target(self, index),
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

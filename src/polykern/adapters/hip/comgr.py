"""Linking a relocatable object into a code object with comgr, which every HIP runtime needs and brings."""

from __future__ import annotations

from contextlib import ExitStack
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_bool,
    c_char_p,
    c_int,
    c_size_t,
    c_uint64,
    create_string_buffer,
)
from functools import cache

from polykern.adapters.hip import rocm
from polykern.adapters.libraries import Library, Prototype
from polykern.errors import BinaryError, DriverError


class Handle(Structure):
    """Data, a set of data, or an action's settings."""

    _fields_ = (("handle", c_uint64),)


LIBRARY = "libamd_comgr.so"
_PREFIX = "amd_comgr_"
_HANDLE, _SIZE = POINTER(Handle), POINTER(c_size_t)
PROTOTYPES: dict[str, Prototype] = {
    _PREFIX + name: prototype
    for name, prototype in {
        "get_version": (None, _SIZE, _SIZE),
        "status_string": (c_int, c_int, POINTER(c_char_p)),
        "create_data": (c_int, c_int, _HANDLE),
        "release_data": (c_int, Handle),
        "set_data": (c_int, Handle, c_size_t, c_char_p),
        "set_data_name": (c_int, Handle, c_char_p),
        "get_data": (c_int, Handle, _SIZE, c_char_p),
        "create_data_set": (c_int, _HANDLE),
        "destroy_data_set": (c_int, Handle),
        "data_set_add": (c_int, Handle, Handle),
        "action_data_count": (c_int, Handle, c_int, _SIZE),
        "action_data_get_data": (c_int, Handle, c_int, c_size_t, _HANDLE),
        "create_action_info": (c_int, _HANDLE),
        "destroy_action_info": (c_int, Handle),
        "action_info_set_isa_name": (c_int, Handle, c_char_p),
        "action_info_set_logging": (c_int, Handle, c_bool),
        "do_action": (c_int, c_int, Handle, Handle, Handle),
    }.items()
}
LOG, RELOCATABLE, EXECUTABLE = 5, 7, 8  # kinds of data
LINK_ACTIONS = {3: 7, 2: 9}  # for each major version: the third dropped two actions, and shifted the rest


@cache
def load() -> Linker:
    return Linker(Library("ROCm's comgr", rocm.files(LIBRARY, list(LINK_ACTIONS)), PROTOTYPES))


class Linker:
    def __init__(self, library: Library) -> None:
        self._functions = library.functions
        self._call("get_version", byref(major := c_size_t()), byref(c_size_t()))
        if major.value not in LINK_ACTIONS:
            raise DriverError(f"{library.file} is version {major.value} of comgr, and polykern knows 2 and 3")
        self._link_action = LINK_ACTIONS[major.value]

    def link(self, relocatable: bytes, processor: str, name: str) -> bytes:
        """The code object, else `BinaryError`. `name` is what that calls the image."""
        with ExitStack() as made:
            data = self._create(made, "create_data", "release_data", RELOCATABLE)
            inputs, results = (self._create(made, "create_data_set", "destroy_data_set") for _ in range(2))
            if not (action := self._action_for(made, processor)):
                raise DriverError(f"ROCm's comgr does not know {processor}: update ROCm")
            self._call("set_data", data, len(relocatable), relocatable)
            self._call("set_data_name", data, b"kernel.o")
            self._call("data_set_add", inputs, data)
            self._call("action_info_set_logging", action, True)
            if self._status("do_action", self._link_action, action, inputs, results):
                log = self._content(made, results, LOG).decode(errors="replace").splitlines()
                reasons = [line for line in log if "error" in line] or log
                raise BinaryError("\n".join([f"ROCm's comgr cannot link {name}", *reasons]))
            return self._content(made, results, EXECUTABLE)

    def knows(self, processor: str) -> bool:
        """The name may have settings, as in "gfx90a:xnack+"."""
        with ExitStack() as made:
            return bool(self._action_for(made, processor))

    def _action_for(self, made: ExitStack, processor: str) -> Handle | None:
        action = self._create(made, "create_action_info", "destroy_action_info")
        name = f"amdgcn-amd-amdhsa--{processor}".encode(errors="replace")
        return None if self._status("action_info_set_isa_name", action, name) else action

    def _content(self, made: ExitStack, results: Handle, kind: int) -> bytes:
        self._call("action_data_count", results, kind, byref(count := c_size_t()))
        if not count.value:
            return b""
        data = self._create(made, "action_data_get_data", "release_data", results, kind, 0)
        self._call("get_data", data, byref(size := c_size_t()), None)
        self._call("get_data", data, byref(size), content := create_string_buffer(size.value))
        return content.raw

    def _create(self, made: ExitStack, create: str, destroy: str, *arguments: object) -> Handle:
        self._call(create, *arguments, byref(handle := Handle()))
        made.callback(self._status, destroy, handle)
        return handle

    def _status(self, name: str, *arguments: object) -> int:
        return int(self._functions[_PREFIX + name](*arguments) or 0)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._status(name, *arguments):
            self._status("status_string", status, byref(text := c_char_p()))
            raise DriverError(f"{_PREFIX}{name} failed: {(text.value or b'').decode() or status}")

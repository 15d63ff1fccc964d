"""The driver's settings, its objects, and what the application can know of their use."""

import collections
import ctypes
import itertools
import json
import os
from types import SimpleNamespace

from polykern.adapters.level_zero.api import Extension, Ze
from ze_driver import SETTINGS


class Settings(SimpleNamespace):
    """A test may change these at any time, or for a whole process through the variable."""

    api_version = Ze.API_VERSION_1_14
    release = 1
    extensions = tuple(name for name in Extension if name is not Extension.RELAXED_ALLOCATION_LIMITS_EXT)
    lacks = ()  # entry points
    devices = 1
    device_type = Ze.DEVICE_TYPE_GPU
    float64 = True
    optimizes = True  # Intel's optimizer for CPUs gets a few kernels in a thousand wrong
    cooperative = True
    memory_bytes = 16 << 30
    most_allocated = (4 << 30) - 8192
    most_groups = 2**32 - 1
    most_threads = 1024  # of any kernel, given its registers
    local_bytes = 64 << 10
    ticks_per_second = 19_200_000
    timestamp_bits = 36
    clock_offset = 0  # in ticks


settings = Settings(**{"failures": {}, **json.loads(os.environ.get(SETTINGS, "{}"))})  # symbols' results
calls = collections.Counter()
calls_without_gil = set()
violations = []
live = {}
_handles = itertools.count(1 << 44, 64)


class ViolationError(Exception):
    pass


def demand(condition, broken):
    if not condition:
        raise ViolationError(broken)


def put(address, value, kind=ctypes.c_uint64):
    if address:
        kind.from_address(address).value = value


def handles(address, count):
    return list((ctypes.c_uint64 * count).from_address(address)) if count else []


def typed(kind, address):
    structure = kind.from_address(address)
    demand(structure.stype == kind.STYPE, f"a {kind.__name__} has the type {structure.stype:#x}")
    return structure


def fill(structure, **fields):
    for name, value in fields.items():
        getattr(structure, name)  # A misspelt field would otherwise be a new attribute.
        setattr(structure, name, value)


def slots(count, items, kind, available):
    """The items that a caller has room for, once it has been told their number."""
    number = ctypes.c_uint32.from_address(count)
    room = min(number.value, available) if items else 0
    number.value = min(number.value, available) or available
    return [kind.from_address(items + n * ctypes.sizeof(kind)) for n in range(room)]


def give(size, address, content):
    demand(not address or ctypes.c_size_t.from_address(size).value >= len(content), "the buffer is too small")
    put(size, len(content))
    if address:
        ctypes.memmove(address, content, len(content))


class Used:
    """Something that commands refer to.

    It counts as in use until the application has been told that they are done, however soon they really
    were, so a missing wait is caught every time.
    """

    def __init__(self):
        self.uses = {}  # for each list, the number of the last such command

    def demand_idle(self):
        busy = any(commands.known < number for commands, number in self.uses.items())
        demand(not busy, f"the device may still be using the {type(self).__name__}")
        self.uses.clear()


class Object(Used):
    def __init__(self, result=0, **attributes):
        super().__init__()
        vars(self).update(attributes)
        self.handle = next(_handles)
        live[self.handle] = self
        put(result, self.handle)

    @classmethod
    def of(cls, handle):
        demand(isinstance(live.get(handle), cls), f"{handle:#x} is no {cls.__name__}")
        return live[handle]

    @classmethod
    def all(cls):
        return [each for each in list(live.values()) if isinstance(each, cls)]

    def destroy(self):
        self.demand_idle()
        del live[self.handle]


class Context(Object):
    @classmethod
    def having(cls, handle, *devices):
        context = cls.of(handle)
        demand(set(devices) <= set(context.devices), "the device is not of the context")
        return context

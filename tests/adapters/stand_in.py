"""Stand-ins for libcuda and HIP, whose entry points are native callbacks typed from the vendors' headers.

One keeps each thread's context or device and a log of calls, and refuses what the driver would refuse.
"""

import ctypes
import functools
import itertools
import math
import re
import threading
from typing import NamedTuple

from adapters import vendors
from adapters.stand_in_graphs import Graphs

from polykern.adapters import libraries
from polykern.adapters.cuda import CUDA
from polykern.adapters.hip.api import HIP
from polykern.compiler.plan import Target
from polykern.spec import ImageFormat

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_PTX, NO_BINARY = 1, 2, 201, 218, 209
INVALID_HANDLE, NOT_FOUND, NOT_READY = 400, 500, 600
LIMITS = {
    "max_threads_per_block": 1024,
    "max_block_dim_x": 1024,
    "max_block_dim_y": 1024,
    "max_block_dim_z": 64,
    "max_grid_dim_x": 2**31 - 1,
    "max_grid_dim_y": 65535,
    "max_grid_dim_z": 65535,
    "max_shared_memory_per_block_optin": 232448,
    "managed_memory": 1,
    "concurrent_managed_access": 1,
    "multiprocessor_count": 132,
    "compute_capability_major": 9,
    "compute_capability_minor": 0,
}


def put(address, value, type=ctypes.c_uint64):
    type.from_address(address).value = value


class Launched(NamedTuple):
    grid: tuple
    block: tuple
    stream: int
    words: list


class StandIn(Graphs):
    """CUDA's driver. `failures` maps an export to the status that it returns.

    Its numbers are the table's, which test_bindings.py holds to the headers.
    """

    api, backend, target = CUDA, "cuda", Target("ptx", "sm_90")
    format, image = ImageFormat.PTX, b".version 7.8"
    extra_marks = 1, 2, 0
    needs_no_context = re.compile("cu(Init|Driver|GetError|Device|Ctx|Pointer)")

    @staticmethod
    @functools.cache
    def prototypes():
        return vendors.cuda().prototypes(CUDA.prototypes(), vendors.FIRST_VERSIONS)

    def __init__(self):
        super().__init__()
        self.prototypes()
        self.symbols, self.numbers = self.api.symbols, self.api.numbers
        self.version, self.device_count, self.most_threads = 12_040, 2, 1024
        self.limits = dict(LIMITS)
        self.failures, self.absent = {}, set()
        self.calls, self.launches, self.live = [], [], {}
        self.busy_queries = 0
        self._handles = itertools.count(1 << 40, 256)
        self._thread = threading.local()
        self._kept = []

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self._thread).setdefault("contexts", [])

    def install(self, monkeypatch):
        """Stand in for the driver's library, and for no other."""
        name = "libcuda.so" if self.api is CUDA else "libamdhip64.so"
        monkeypatch.setattr(libraries, "CDLL", lambda file: self if name in file else ctypes.CDLL(file))
        return self

    def context_of(self, index):
        return 1000 + index

    def called(self, symbol):
        return [arguments for name, *arguments in self.calls if name == symbol]

    def __getattr__(self, symbol):
        if symbol not in self.prototypes() or symbol in self.absent:
            raise AttributeError(f"undefined symbol: {symbol}")
        behaviour = self._under_capture(self._role(symbol), self._behaviour(symbol))

        def entry_point(*arguments):
            self.calls.append((symbol, *arguments))
            return self._status(symbol, lambda: self.failures.get(symbol) or behaviour(*arguments) or 0)

        self._kept.append(self.prototypes()[symbol](entry_point))
        return self._kept[-1]

    def _role(self, symbol):
        roles = self.symbols._asdict() | self.api.graphs._asdict()
        return next((role for role in roles if roles[role] == symbol), None)

    def _behaviour(self, symbol):
        return getattr(self, f"_{symbol}")

    def _status(self, symbol, run):
        has_context = self.needs_no_context.match(symbol) or self.contexts[-1:] in ([1000], [1001])
        return run() if has_context else INVALID_CONTEXT

    def _make(self, kind, result, handle=None):
        handle = handle or next(self._handles)
        self.live[handle] = kind
        put(result, handle)

    def _unmake(self, kind, handle):
        if self.live.get(handle) != kind:
            return INVALID_HANDLE
        del self.live[handle]

    def _text(self, result, text):
        self._kept.append(ctypes.create_string_buffer(text.encode()))
        put(result, ctypes.addressof(self._kept[-1]))

    def _memory(self, kind, result, nbytes):
        if not 0 < nbytes < 1 << 30:
            return OUT_OF_MEMORY if nbytes else INVALID_VALUE
        self._kept.append(ctypes.create_string_buffer(nbytes + 256))
        self._make(kind, result, (ctypes.addressof(self._kept[-1]) + 255) & -256)

    def _query(self, handle):
        if self.busy_queries:
            self.busy_queries -= 1
            return NOT_READY

    def _cuInit(self, flags):
        return flags and INVALID_VALUE

    def _cuDriverGetVersion(self, result):
        put(result, self.version, ctypes.c_int)

    def _cuGetErrorName(self, status, result):
        self._text(result, f"ERROR_{status}")

    def _cuGetErrorString(self, status, result):
        self._text(result, f"reason {status}")

    def _cuDeviceGetCount(self, result):
        put(result, self.device_count, ctypes.c_int)

    def _cuDeviceGet(self, result, ordinal):
        put(result, ordinal, ctypes.c_int)

    def _cuDeviceGetName(self, result, length, device):
        (ctypes.c_char * length).from_address(result).value = f"Stand-in {device}".encode()

    def _cuDeviceGetUuid(self, result, device):
        ctypes.memmove(result, bytes(range(device, device + 16)), 16)

    def _cuPointerGetAttribute(self, result, attribute, address):
        put(result, 1, ctypes.c_int)
        return address not in self.live and INVALID_VALUE

    def _cuMemPrefetchAsync(self, address, nbytes, device, stream):
        return not nbytes and INVALID_VALUE

    def _cuDeviceTotalMem_v2(self, result, device):
        put(result, 80 << 30)

    def _cuDeviceGetAttribute(self, result, attribute, device):
        limits = {getattr(self.numbers, f"device_attribute_{name}"): n for name, n in self.limits.items()}
        put(result, limits[attribute], ctypes.c_int)

    def _cuDevicePrimaryCtxRetain(self, result, device):
        put(result, 1000 + device)

    def _cuCtxGetCurrent(self, result):
        put(result, self.contexts[-1] if self.contexts else 0)

    def _cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent_v2(self, result):
        put(result, self.contexts.pop())

    def _cuMemAlloc_v2(self, result, nbytes):
        return self._memory("device", result, nbytes)

    def _cuMemHostAlloc(self, result, nbytes, flags):
        return self._memory("host", result, nbytes)

    def _cuMemAllocManaged(self, result, nbytes, flags):
        return self._memory("device", result, nbytes) if flags else INVALID_VALUE

    def _cuMemFree_v2(self, address):
        return self._unmake("device", address)

    def _cuMemFreeHost(self, address):
        return self._unmake("host", address)

    def _cuMemcpyAsync(self, destination, source, nbytes, stream):
        ctypes.memmove(destination, source, nbytes)

    def _cuModuleLoadDataEx(self, result, image, count, options, values):
        if ctypes.string_at(image).startswith(b".version"):
            return self._make("module", result)
        arrays = (ctypes.c_int * count).from_address(options), (ctypes.c_uint64 * count).from_address(values)
        given = dict(zip(*arrays, strict=True))
        log = ctypes.c_char * given[self.numbers.jit_error_log_buffer_size_bytes]
        log.from_address(given[self.numbers.jit_error_log_buffer]).value = b"line 1; fatal : Missing .version"
        return INVALID_PTX

    def _cuFuncSetAttribute(self, function, attribute, value):
        return 0 if attribute == self.numbers.func_attribute_max_dynamic_shared_size_bytes else INVALID_VALUE

    def _cuModuleUnload(self, module):
        return self._unmake("module", module)

    def _cuModuleGetFunction(self, result, module, name):
        put(result, module + 1)
        return ctypes.string_at(name) != b"k" and NOT_FOUND

    def _cuModuleGetGlobal_v2(self, address, size, module, name):
        return NOT_FOUND

    def _cuLaunchCooperativeKernel(self, *arguments):
        return self._cuLaunchKernel(*arguments, 0)

    def _cuFuncGetAttribute(self, result, attribute, function):
        put(result, self.most_threads, ctypes.c_int)

    def _cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, local_bytes, stream, parameters, extra):
        grid, block = (gx, gy, gz), (bx, by, bz)
        for kind, sizes in ("grid", grid), ("block", block):
            if not all(
                0 < n <= self.limits[f"max_{kind}_dim_{a}"] for a, n in zip("xyz", sizes, strict=True)
            ):
                return INVALID_VALUE
        first, words, second, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        if math.prod(block) > self.most_threads or parameters or (first, second, end) != self.extra_marks:
            return INVALID_VALUE
        count = ctypes.c_size_t.from_address(size).value // 8
        self.launches.append(
            Launched(grid, block, stream, list((ctypes.c_int64 * count).from_address(words)))
        )
        return self.live.get(function - 1) != "module" and INVALID_HANDLE

    def _cuStreamCreate(self, result, flags):
        self._make("stream", result)

    def _cuStreamDestroy_v2(self, stream):
        return self._unmake("stream", stream)

    def _cuStreamWaitEvent(self, stream, event, flags):
        return INVALID_VALUE if flags else self._cuEventRecord(event, stream)

    def _cuEventCreate(self, result, flags):
        self._make("event", result)

    def _cuEventDestroy_v2(self, event):
        return self._unmake("event", event)

    def _cuEventRecord(self, event, stream):
        is_stream = not stream or self.live.get(stream) == "stream"
        return 0 if is_stream and self.live.get(event) == "event" else INVALID_HANDLE

    def _cuEventElapsedTime(self, result, start, end):
        put(result, 250 if start < end else -250, ctypes.c_float)

    _cuStreamQuery = _cuEventQuery = _query


class HipStandIn(StandIn):
    """HIP's runtime. `contexts` holds the thread's current device, once that has been set."""

    api, backend, target = HIP, "hip", Target("amdgpu", "gfx942")
    format, image = ImageFormat.AMDGPU_CODE_OBJECT, b"\x7fELF"
    extra_marks = 1, 2, 3

    @staticmethod
    @functools.cache
    def prototypes():
        return vendors.hip().prototypes(HIP.prototypes(), vendors.HIP_5_PROPERTIES)

    def __init__(self):
        super().__init__()
        self.version, self.architecture, self.last_error = 60_342_134, b"gfx942:sramecc+:xnack-", 0
        self.limits["max_shared_memory_per_block_optin"] = 64 << 10
        del self.limits["compute_capability_major"], self.limits["compute_capability_minor"]

    def context_of(self, index):
        return index

    def _behaviour(self, symbol):
        """An entry point with no method of its own does what CUDA's of that role does."""
        if own := getattr(self, f"_{symbol}", None):
            return own
        return super()._behaviour((CUDA.symbols._asdict() | CUDA.graphs._asdict())[self._role(symbol)])

    def _status(self, symbol, run):
        if (status := run()) and status != NOT_READY and symbol != "hipGetLastError":
            self.last_error = status
        return status

    def _hipGetLastError(self):
        error, self.last_error = self.last_error, 0
        return error

    def _hipGetDevice(self, result):
        put(result, (self.contexts or [0])[0], ctypes.c_int)

    def _hipSetDevice(self, device):
        if device >= self.device_count:
            return self.numbers.error_invalid_device
        self.contexts[:] = [device] if device else []

    def _properties(self, structure, result):
        questions = f"sizeof({structure})", f"offsetof({structure}, gcnArchName)"
        nbytes, offset = vendors.hip().numbers(questions).values()
        ctypes.memset(result, 0x55, nbytes)
        ctypes.memmove(result + offset, self.architecture, len(self.architecture) + 1)

    def _hipGetDevicePropertiesR0600(self, result, device):
        self._properties("hipDeviceProp_tR0600", result)

    def _hipGetDeviceProperties(self, result, device):
        self._properties("hipDeviceProp_tR0000", result)

    def _hipMemcpyAsync(self, destination, source, nbytes, kind, stream):
        if kind != self.numbers.memcpy_default:
            return INVALID_VALUE
        ctypes.memmove(destination, source, nbytes)

    def _hipModuleLoadDataEx(self, result, image, count, options, values):
        return self._make("module", result) if ctypes.string_at(image, 4) == b"\x7fELF" else NO_BINARY

    def _hipModuleLaunchKernel(self, function, *arguments):
        if any(
            blocks * threads >= 2**32 for blocks, threads in zip(arguments[:3], arguments[3:6], strict=True)
        ):
            return INVALID_VALUE
        return self._cuLaunchKernel(function, *arguments)

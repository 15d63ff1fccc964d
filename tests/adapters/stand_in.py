"""A stand-in for libcuda, whose entry points are native callbacks typed from the prototypes in cuda.h.

It keeps a stack of contexts for each thread and a log of calls, and refuses what the driver would refuse.
"""

import ctypes
import functools
import itertools
import math
import re
import threading
from typing import NamedTuple

import toolkit

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 1, 201, 400, 600
NEEDS_NO_CONTEXT = re.compile("cu(Init|Driver|GetError|Device|Ctx|Pointer)")
FIRST_VERSIONS = {"cuEventElapsedTime", "cuDeviceGetUuid", "cuMemPrefetchAsync"}  # which older drivers have


@functools.cache
def header():
    return re.sub(r"/\*.*?\*/", "", toolkit.header("cuda.h").read_text(errors="replace"), flags=re.S)


@functools.cache
def parameter_types(symbol):
    """The ctypes of an entry point's parameters; a KeyError for any that is no integer or pointer."""
    found = re.findall(rf"CUresult CUDAAPI {re.sub(r'_v[0-9]$', '', symbol)}\s*\((.*?)\);", header(), re.S)
    declared = found[-1 if symbol in FIRST_VERSIONS else 0]
    narrow = ["int", "unsigned int", "CUdevice", "CUresult", "CUdevice_attribute", "CUfunction_attribute"]
    narrow.append("CUpointer_attribute")
    wide = ["*", "size_t", "CUdeviceptr", "CUcontext", "CUmodule", "CUfunction", "CUstream", "CUevent"]
    types = dict.fromkeys(narrow, ctypes.c_uint32) | dict.fromkeys(wide, ctypes.c_uint64)
    return [types["*" if "*" in p else " ".join(p.split()[:-1])] for p in declared.split(",")]


@functools.cache
def number(name):
    """The value of a macro or enumerator."""
    found = re.search(rf"#define {name}\s+(\w+)|\b{name}\s*=\s*(\w+)", header())
    if found:
        return int(found[1] or found[2], 0)
    earlier = re.search(rf"\{{([^{{}}]*?)\b{name}\b", header()[header().index(name) - 4000 :])[1].split(",")[
        :-1
    ]
    steps, last = next((n, e) for n, e in enumerate(reversed(earlier), 1) if "=" in e)
    return int(last.split("=")[1], 0) + steps


def put(address, value, type=ctypes.c_uint64):
    type.from_address(address).value = value


class Launched(NamedTuple):
    grid: tuple
    block: tuple
    stream: int
    words: list


class StandIn:
    """Attributes that start with "cu" are its exports. `failures` maps one to the status that it returns."""

    def __init__(self):
        self.version, self.device_count, self.most_threads = 12_040, 2, 1024
        self.limits = {
            "MAX_THREADS_PER_BLOCK": 1024,
            "MAX_BLOCK_DIM_X": 1024,
            "MAX_BLOCK_DIM_Y": 1024,
            "MAX_BLOCK_DIM_Z": 64,
            "MAX_GRID_DIM_X": 2**31 - 1,
            "MAX_GRID_DIM_Y": 65535,
            "MAX_GRID_DIM_Z": 65535,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 232448,
            "MANAGED_MEMORY": 1,
            "CONCURRENT_MANAGED_ACCESS": 1,
            "MULTIPROCESSOR_COUNT": 132,
            "COMPUTE_CAPABILITY_MAJOR": 9,
            "COMPUTE_CAPABILITY_MINOR": 0,
        }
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

    def called(self, symbol):
        return [arguments for name, *arguments in self.calls if name == symbol]

    def __getattr__(self, symbol):
        if not symbol.startswith("cu") or symbol in self.absent:
            raise AttributeError(f"undefined symbol: {symbol}")
        behaviour = getattr(self, f"_{symbol}")

        def entry_point(*arguments):
            self.calls.append((symbol, *arguments))
            if not NEEDS_NO_CONTEXT.match(symbol) and self.contexts[-1:] not in ([1000], [1001]):
                return INVALID_CONTEXT
            return self.failures.get(symbol) or behaviour(*arguments) or 0

        self._kept.append(ctypes.CFUNCTYPE(ctypes.c_int, *parameter_types(symbol))(entry_point))
        return self._kept[-1]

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
            return number("CUDA_ERROR_OUT_OF_MEMORY") if nbytes else INVALID_VALUE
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
        limits = {number(f"CU_DEVICE_ATTRIBUTE_{name}"): value for name, value in self.limits.items()}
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
        log = ctypes.c_char * given[number("CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES")]
        log.from_address(given[number("CU_JIT_ERROR_LOG_BUFFER")]).value = b"line 1; fatal : Missing .version"
        return number("CUDA_ERROR_INVALID_PTX")

    def _cuFuncSetAttribute(self, function, attribute, value):
        return 0 if attribute == number("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES") else INVALID_VALUE

    def _cuModuleUnload(self, module):
        return self._unmake("module", module)

    def _cuModuleGetFunction(self, result, module, name):
        put(result, module + 1)
        return ctypes.string_at(name) != b"k" and number("CUDA_ERROR_NOT_FOUND")

    def _cuModuleGetGlobal_v2(self, address, size, module, name):
        return number("CUDA_ERROR_NOT_FOUND")

    def _cuLaunchCooperativeKernel(self, *arguments):
        return self._cuLaunchKernel(*arguments, 0)

    def _cuFuncGetAttribute(self, result, attribute, function):
        put(result, self.most_threads, ctypes.c_int)

    def _cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, local_bytes, stream, parameters, extra):
        grid, block = (gx, gy, gz), (bx, by, bz)
        for kind, sizes in ("GRID", grid), ("BLOCK", block):
            if not all(
                0 < n <= self.limits[f"MAX_{kind}_DIM_{a}"] for a, n in zip("XYZ", sizes, strict=True)
            ):
                return INVALID_VALUE
        first, words, second, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        if math.prod(block) > self.most_threads or parameters or (first, second, end) != (1, 2, 0):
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
        return (self.live.get(stream), self.live.get(event), flags) != (
            "stream",
            "event",
            0,
        ) and INVALID_HANDLE

    def _cuEventCreate(self, result, flags):
        self._make("event", result)

    def _cuEventDestroy_v2(self, event):
        return self._unmake("event", event)

    def _cuEventRecord(self, event, stream):
        return (self.live.get(event), self.live.get(stream)) != ("event", "stream") and INVALID_HANDLE

    def _cuEventElapsedTime(self, result, start, end):
        put(result, 250 if start < end else -250, ctypes.c_float)

    _cuStreamQuery = _cuEventQuery = _query

"""Intel's OpenCL runtime for CPUs, called directly. Only a build lets go of the GIL."""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ze_driver import RUNTIME

DEVICE_TYPE_CPU = 2
QUEUE_PROFILING_ENABLE = 2
PROGRAM_BINARY_SIZES, PROGRAM_BINARIES, PROGRAM_BUILD_LOG = 0x1165, 0x1166, 0x1183
KERNEL_LOCAL_MEM_SIZE = 0x11B2
EVENT_COMMAND_EXECUTION_STATUS = 0x11D3
PROFILING_COMMAND_END = 0x1283


@functools.cache
def function(name, result=c_int):
    found = ctypes.PyDLL(RUNTIME)[name]
    found.restype = result
    return found


def status(name, *arguments):
    return function(name)(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))


def call(name, *arguments):
    result = status(name, *arguments)
    assert not result, f"{name} gave {result}"


def create(name, *arguments):
    given = (c_uint64(a) if isinstance(a, int) else a for a in arguments)
    handle = function(name, c_void_p)(*given, byref(result := c_int()))
    assert not result.value, f"{name} gave {result.value}"
    return handle


def info(name, *arguments, kind=c_uint64):
    call(name, *arguments, ctypes.sizeof(value := kind()), byref(value), None)
    return value.value


@functools.cache
def device():
    call("clGetPlatformIDs", 1, byref(platform := c_void_p()), None)
    call("clGetDeviceIDs", platform, DEVICE_TYPE_CPU, 1, byref(found := c_void_p()), None)
    return found


@functools.cache
def context():
    return create("clCreateContext", None, 1, byref(device()), None, None)


def build(program, options):
    """Whether a program builds, and its log."""
    failed = ctypes.CDLL(RUNTIME).clBuildProgram(c_void_p(program), 1, byref(device()), options, None, None)
    log = info("clGetProgramBuildInfo", program, device(), PROGRAM_BUILD_LOG, kind=ctypes.c_char * (1 << 20))
    return not failed, log


def binary(program):
    content = ctypes.create_string_buffer(info("clGetProgramInfo", program, PROGRAM_BINARY_SIZES))
    call("clGetProgramInfo", program, PROGRAM_BINARIES, 8, byref(c_size_t(ctypes.addressof(content))), None)
    return content.raw


class Marker:
    """The point that a queue has reached."""

    def __init__(self, queue):
        self.event = c_void_p()
        self._release = function("clReleaseEvent")
        call("clEnqueueMarkerWithWaitList", queue, 0, None, byref(self.event))
        call("clFlush", queue)

    def __del__(self):
        self._release(self.event)

    def is_done(self):
        return not info("clGetEventInfo", self.event, EVENT_COMMAND_EXECUTION_STATUS, kind=c_int)

    def nanoseconds(self):
        return info("clGetEventProfilingInfo", self.event, PROFILING_COMMAND_END)

"""The entry points and numbers of OpenCL that the adapter uses. A test holds them to Khronos's headers."""

from __future__ import annotations

from ctypes import c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum

from polykern.adapters.libraries import Prototype

_STATUS, _COUNT, _SIZE, _FLAGS, _POINTER = c_int32, c_uint32, c_size_t, c_uint64, c_void_p
_ANSWER = _COUNT, _SIZE, _POINTER, _POINTER  # what is asked, room for the answer, and where its size goes
_EVENTS = _COUNT, _POINTER, _POINTER  # those to wait for, and where the command's own goes
_ONE_OBJECT = _STATUS, _POINTER
_TRANSFER = _STATUS, _POINTER, _POINTER, _COUNT, _SIZE, _SIZE, _POINTER, *_EVENTS
_COPY = _STATUS, _POINTER, _COUNT, _POINTER, _POINTER, _SIZE, *_EVENTS
_SET_POINTER = _STATUS, _POINTER, _COUNT, _POINTER
_FROM_IL = _POINTER, _POINTER, _POINTER, _SIZE, _POINTER

REQUIRED: dict[str, Prototype] = {
    "clGetPlatformIDs": (_STATUS, _COUNT, _POINTER, _POINTER),
    "clGetPlatformInfo": (_STATUS, _POINTER, *_ANSWER),
    "clGetExtensionFunctionAddressForPlatform": (_POINTER, _POINTER, _POINTER),
    "clGetDeviceIDs": (_STATUS, _POINTER, _FLAGS, _COUNT, _POINTER, _POINTER),
    "clGetDeviceInfo": (_STATUS, _POINTER, *_ANSWER),
    "clCreateContext": (_POINTER, _POINTER, _COUNT, _POINTER, _POINTER, _POINTER, _POINTER),
    "clRetainContext": _ONE_OBJECT,
    "clGetContextInfo": (_STATUS, _POINTER, *_ANSWER),
    "clCreateCommandQueue": (_POINTER, _POINTER, _POINTER, _FLAGS, _POINTER),
    "clGetCommandQueueInfo": (_STATUS, _POINTER, *_ANSWER),
    "clReleaseCommandQueue": _ONE_OBJECT,
    "clFlush": _ONE_OBJECT,
    "clFinish": _ONE_OBJECT,
    "clCreateBuffer": (_POINTER, _POINTER, _FLAGS, _SIZE, _POINTER, _POINTER),
    "clCreateSubBuffer": (_POINTER, _POINTER, _FLAGS, _COUNT, _POINTER, _POINTER),
    "clGetMemObjectInfo": (_STATUS, _POINTER, *_ANSWER),
    "clRetainMemObject": _ONE_OBJECT,
    "clReleaseMemObject": _ONE_OBJECT,
    "clEnqueueReadBuffer": _TRANSFER,
    "clEnqueueWriteBuffer": _TRANSFER,
    "clEnqueueCopyBuffer": (_STATUS, _POINTER, _POINTER, _POINTER, _SIZE, _SIZE, _SIZE, *_EVENTS),
    "clEnqueueMapBuffer": (_POINTER, _POINTER, _POINTER, _COUNT, _FLAGS, _SIZE, _SIZE, *_EVENTS, _POINTER),
    "clEnqueueUnmapMemObject": (_STATUS, _POINTER, _POINTER, _POINTER, *_EVENTS),
    "clEnqueueMigrateMemObjects": (_STATUS, _POINTER, _COUNT, _POINTER, _FLAGS, *_EVENTS),
    "clCreateProgramWithSource": (_POINTER, _POINTER, _COUNT, _POINTER, _POINTER, _POINTER),
    "clCreateProgramWithBinary": (_POINTER, _POINTER, _COUNT, *[_POINTER] * 5),
    "clBuildProgram": (_STATUS, _POINTER, _COUNT, _POINTER, _POINTER, _POINTER, _POINTER),
    "clGetProgramInfo": (_STATUS, _POINTER, *_ANSWER),
    "clGetProgramBuildInfo": (_STATUS, _POINTER, _POINTER, *_ANSWER),
    "clReleaseProgram": _ONE_OBJECT,
    "clCreateKernel": (_POINTER, _POINTER, _POINTER, _POINTER),
    "clGetKernelInfo": (_STATUS, _POINTER, *_ANSWER),
    "clGetKernelArgInfo": (_STATUS, _POINTER, _COUNT, *_ANSWER),
    "clGetKernelWorkGroupInfo": (_STATUS, _POINTER, _POINTER, *_ANSWER),
    "clSetKernelArg": (_STATUS, _POINTER, _COUNT, _SIZE, _POINTER),
    "clEnqueueNDRangeKernel": (_STATUS, _POINTER, _POINTER, _COUNT, _POINTER, _POINTER, _POINTER, *_EVENTS),
    "clReleaseKernel": _ONE_OBJECT,
    "clEnqueueMarkerWithWaitList": (_STATUS, _POINTER, *_EVENTS),
    "clEnqueueBarrierWithWaitList": (_STATUS, _POINTER, *_EVENTS),
    "clGetEventInfo": (_STATUS, _POINTER, *_ANSWER),
    "clGetEventProfilingInfo": (_STATUS, _POINTER, *_ANSWER),
    "clWaitForEvents": (_STATUS, _COUNT, _POINTER),
    "clRetainEvent": _ONE_OBJECT,
    "clReleaseEvent": _ONE_OBJECT,
}
"""Of OpenCL 1.2."""

SVM: dict[str, Prototype] = {
    "clSVMAlloc": (_POINTER, _POINTER, _FLAGS, _SIZE, _COUNT),
    "clSVMFree": (None, _POINTER, _POINTER),
    "clEnqueueSVMMemcpy": _COPY,
    "clSetKernelArgSVMPointer": _SET_POINTER,
}

OPTIONAL: dict[str, Prototype] = {**SVM, "clCreateProgramWithIL": _FROM_IL}
"""Of OpenCL 2, which a loader may lack."""

USM: dict[str, Prototype] = {
    "clHostMemAllocINTEL": (_POINTER, _POINTER, _POINTER, _SIZE, _COUNT, _POINTER),
    "clDeviceMemAllocINTEL": (_POINTER, _POINTER, _POINTER, _POINTER, _SIZE, _COUNT, _POINTER),
    "clSharedMemAllocINTEL": (_POINTER, _POINTER, _POINTER, _POINTER, _SIZE, _COUNT, _POINTER),
    "clMemFreeINTEL": (_STATUS, _POINTER, _POINTER),
    "clEnqueueMemcpyINTEL": _COPY,
    "clSetKernelArgMemPointerINTEL": _SET_POINTER,
}

COMMAND_BUFFERS: dict[str, Prototype] = {
    "clCreateCommandBufferKHR": (_POINTER, _COUNT, _POINTER, _POINTER, _POINTER),
    "clCommandNDRangeKernelKHR": (_STATUS, *[_POINTER] * 4, _COUNT, *[_POINTER] * 3, *_EVENTS, _POINTER),
    "clFinalizeCommandBufferKHR": _ONE_OBJECT,
    "clEnqueueCommandBufferKHR": (_STATUS, _COUNT, _POINTER, _POINTER, *_EVENTS),
    "clReleaseCommandBufferKHR": _ONE_OBJECT,
}

EXTENSIONS: dict[str, Prototype] = {**USM, **COMMAND_BUFFERS, "clCreateProgramWithILKHR": _FROM_IL}
"""Those that each platform gives out itself."""

VENDOR: dict[str, Prototype] = {"clGetExtensionFunctionAddress": (_POINTER, _POINTER)}
"""What a vendor's library exports for a loader."""

LIST_PLATFORMS: dict[str, Prototype] = {"clIcdGetPlatformIDsKHR": REQUIRED["clGetPlatformIDs"]}
"""What a loader finds through that."""


class CL(IntEnum):
    """Each is named as in the headers, less the prefix."""

    COMPLETE = 0
    PLATFORM_VERSION = 0x0901
    PLATFORM_NAME = 0x0902
    DEVICE_TYPE = 0x1000
    DEVICE_TYPE_CPU = 1 << 1
    DEVICE_TYPE_GPU = 1 << 2
    DEVICE_TYPE_ALL = 0xFFFFFFFF
    DEVICE_MAX_COMPUTE_UNITS = 0x1002
    DEVICE_MAX_WORK_GROUP_SIZE = 0x1004
    DEVICE_MAX_WORK_ITEM_SIZES = 0x1005
    DEVICE_ADDRESS_BITS = 0x100D
    DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010
    DEVICE_MAX_PARAMETER_SIZE = 0x1017
    DEVICE_MEM_BASE_ADDR_ALIGN = 0x1019
    DEVICE_SINGLE_FP_CONFIG = 0x101B
    DEVICE_GLOBAL_MEM_SIZE = 0x101F
    DEVICE_LOCAL_MEM_SIZE = 0x1023
    DEVICE_ENDIAN_LITTLE = 0x1026
    DEVICE_AVAILABLE = 0x1027
    DEVICE_NAME = 0x102B
    DRIVER_VERSION = 0x102D
    DEVICE_VERSION = 0x102F
    DEVICE_EXTENSIONS = 0x1030
    DEVICE_SVM_CAPABILITIES = 0x1053
    DEVICE_SVM_COARSE_GRAIN_BUFFER = 1 << 0
    DEVICE_SVM_FINE_GRAIN_BUFFER = 1 << 1
    DEVICE_IL_VERSION = 0x105B
    DEVICE_EXTENSIONS_WITH_VERSION = 0x1060
    DEVICE_UUID_KHR = 0x106A
    DEVICE_SUB_GROUP_SIZES_INTEL = 0x4108
    DEVICE_HOST_MEM_CAPABILITIES_INTEL = 0x4190
    DEVICE_DEVICE_MEM_CAPABILITIES_INTEL = 0x4191
    DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL = 0x4192
    UNIFIED_SHARED_MEMORY_ACCESS_INTEL = 1 << 0
    FP_DENORM = 1 << 0
    FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7
    CONTEXT_DEVICES = 0x1081
    CONTEXT_PLATFORM = 0x1084
    QUEUE_CONTEXT = 0x1090
    QUEUE_DEVICE = 0x1091
    QUEUE_PROPERTIES = 0x1093
    QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1 << 0
    QUEUE_PROFILING_ENABLE = 1 << 1
    MEM_READ_WRITE = 1 << 0
    MEM_READ_ONLY = 1 << 2
    MEM_USE_HOST_PTR = 1 << 3
    MEM_ALLOC_HOST_PTR = 1 << 4
    MEM_COPY_HOST_PTR = 1 << 5
    MEM_SVM_FINE_GRAIN_BUFFER = 1 << 10
    MEM_OBJECT_BUFFER = 0x10F0
    MEM_TYPE = 0x1100
    MEM_FLAGS = 0x1101
    MEM_SIZE = 0x1102
    MEM_CONTEXT = 0x1106
    MEM_ASSOCIATED_MEMOBJECT = 0x1107
    MEM_OFFSET = 0x1108
    MAP_READ = 1 << 0
    MAP_WRITE = 1 << 1
    MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED = 1 << 1
    BUFFER_CREATE_TYPE_REGION = 0x1220
    PROGRAM_DEVICES = 0x1163
    PROGRAM_BINARY_SIZES = 0x1165
    PROGRAM_BINARIES = 0x1166
    PROGRAM_KERNEL_NAMES = 0x1168
    PROGRAM_BUILD_LOG = 0x1183
    KERNEL_NUM_ARGS = 0x1191
    KERNEL_ARG_ADDRESS_QUALIFIER = 0x1196
    KERNEL_ARG_ACCESS_QUALIFIER = 0x1197
    KERNEL_ARG_TYPE_NAME = 0x1198
    KERNEL_ARG_TYPE_QUALIFIER = 0x1199
    KERNEL_ARG_ADDRESS_LOCAL = 0x119C
    KERNEL_ARG_ADDRESS_CONSTANT = 0x119D
    KERNEL_ARG_ADDRESS_PRIVATE = 0x119E
    KERNEL_ARG_ACCESS_NONE = 0x11A3
    KERNEL_ARG_TYPE_CONST = 1 << 0
    KERNEL_WORK_GROUP_SIZE = 0x11B0
    KERNEL_COMPILE_WORK_GROUP_SIZE = 0x11B1
    KERNEL_LOCAL_MEM_SIZE = 0x11B2
    EVENT_COMMAND_QUEUE = 0x11D0
    EVENT_COMMAND_EXECUTION_STATUS = 0x11D3
    EVENT_CONTEXT = 0x11D4
    PROFILING_COMMAND_END = 0x1283


class Status(IntEnum):
    """The failures of those entry points, named in the same way."""

    DEVICE_NOT_FOUND = -1
    DEVICE_NOT_AVAILABLE = -2
    COMPILER_NOT_AVAILABLE = -3
    MEM_OBJECT_ALLOCATION_FAILURE = -4
    OUT_OF_RESOURCES = -5
    OUT_OF_HOST_MEMORY = -6
    PROFILING_INFO_NOT_AVAILABLE = -7
    MEM_COPY_OVERLAP = -8
    BUILD_PROGRAM_FAILURE = -11
    MAP_FAILURE = -12
    MISALIGNED_SUB_BUFFER_OFFSET = -13
    EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14
    KERNEL_ARG_INFO_NOT_AVAILABLE = -19
    INVALID_VALUE = -30
    INVALID_DEVICE_TYPE = -31
    INVALID_PLATFORM = -32
    INVALID_DEVICE = -33
    INVALID_CONTEXT = -34
    INVALID_QUEUE_PROPERTIES = -35
    INVALID_COMMAND_QUEUE = -36
    INVALID_HOST_PTR = -37
    INVALID_MEM_OBJECT = -38
    INVALID_BINARY = -42
    INVALID_BUILD_OPTIONS = -43
    INVALID_PROGRAM = -44
    INVALID_PROGRAM_EXECUTABLE = -45
    INVALID_KERNEL_NAME = -46
    INVALID_KERNEL_DEFINITION = -47
    INVALID_KERNEL = -48
    INVALID_ARG_INDEX = -49
    INVALID_ARG_VALUE = -50
    INVALID_ARG_SIZE = -51
    INVALID_KERNEL_ARGS = -52
    INVALID_WORK_DIMENSION = -53
    INVALID_WORK_GROUP_SIZE = -54
    INVALID_WORK_ITEM_SIZE = -55
    INVALID_GLOBAL_OFFSET = -56
    INVALID_EVENT_WAIT_LIST = -57
    INVALID_EVENT = -58
    INVALID_OPERATION = -59
    INVALID_BUFFER_SIZE = -61
    INVALID_GLOBAL_WORK_SIZE = -63
    INVALID_PROPERTY = -64
    PLATFORM_NOT_FOUND_KHR = -1001

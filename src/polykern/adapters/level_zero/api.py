"""The entry points and numbers of Level Zero that the adapter uses. A test holds them to `ze_api.h`."""

from __future__ import annotations

from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum, StrEnum
from typing import Any

from polykern.adapters.level_zero import structures as s


class Result(IntEnum):
    """Each is named as in the header, less `ZE_RESULT_`."""

    NOT_READY = 1
    ERROR_DEVICE_LOST = 0x70000001
    ERROR_OUT_OF_HOST_MEMORY = 0x70000002
    ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003
    ERROR_MODULE_BUILD_FAILURE = 0x70000004
    ERROR_MODULE_LINK_FAILURE = 0x70000005
    ERROR_DEVICE_REQUIRES_RESET = 0x70000006
    ERROR_DEVICE_IN_LOW_POWER_STATE = 0x70000007
    ERROR_INSUFFICIENT_PERMISSIONS = 0x70010000
    ERROR_NOT_AVAILABLE = 0x70010001
    ERROR_DEPENDENCY_UNAVAILABLE = 0x70020000
    ERROR_UNINITIALIZED = 0x78000001
    ERROR_UNSUPPORTED_VERSION = 0x78000002
    ERROR_UNSUPPORTED_FEATURE = 0x78000003
    ERROR_INVALID_ARGUMENT = 0x78000004
    ERROR_INVALID_NULL_HANDLE = 0x78000005
    ERROR_HANDLE_OBJECT_IN_USE = 0x78000006
    ERROR_INVALID_NULL_POINTER = 0x78000007
    ERROR_INVALID_SIZE = 0x78000008
    ERROR_UNSUPPORTED_SIZE = 0x78000009
    ERROR_INVALID_SYNCHRONIZATION_OBJECT = 0x7800000B
    ERROR_INVALID_ENUMERATION = 0x7800000C
    ERROR_INVALID_NATIVE_BINARY = 0x7800000F
    ERROR_INVALID_GLOBAL_NAME = 0x78000010
    ERROR_INVALID_KERNEL_NAME = 0x78000011
    ERROR_INVALID_GROUP_SIZE_DIMENSION = 0x78000013
    ERROR_INVALID_GLOBAL_WIDTH_DIMENSION = 0x78000014
    ERROR_INVALID_KERNEL_ARGUMENT_INDEX = 0x78000015
    ERROR_INVALID_KERNEL_ARGUMENT_SIZE = 0x78000016
    ERROR_INVALID_MODULE_UNLINKED = 0x78000018
    ERROR_UNKNOWN = 0x7FFFFFFE


ABSENT = Result.ERROR_UNINITIALIZED, Result.ERROR_UNSUPPORTED_VERSION, Result.ERROR_UNSUPPORTED_FEATURE
"""What loaders answer for an entry point that the driver lacks."""


class Ze(IntEnum):
    """Each is named as in the header, less `ZE_`."""

    API_VERSION_1_7 = 0x10007
    API_VERSION_1_14 = 0x1000E
    INIT_FLAG_GPU_ONLY = 1
    INIT_DRIVER_TYPE_FLAG_GPU = 1
    DEVICE_TYPE_GPU = 1
    DEVICE_TYPE_CPU = 2
    DEVICE_TYPE_FPGA = 3
    DEVICE_MODULE_FLAG_FP64 = 2
    DEVICE_MODULE_FLAG_INT64_ATOMICS = 4
    DEVICE_FP_FLAG_DENORM = 1
    DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT = 64
    DEVICE_FP_ATOMIC_EXT_FLAG_GLOBAL_ADD = 2
    DEVICE_FP_ATOMIC_EXT_FLAG_LOCAL_ADD = 1 << 17
    MEMORY_ACCESS_CAP_FLAG_RW = 1
    COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1
    COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS = 4
    COMMAND_QUEUE_FLAG_IN_ORDER = 2
    COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2
    EVENT_POOL_FLAG_HOST_VISIBLE = 1
    EVENT_SCOPE_FLAG_DEVICE = 2
    EVENT_SCOPE_FLAG_HOST = 4
    RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE = 1
    RELAXED_ALLOCATION_LIMITS_EXT_FLAG_MAX_SIZE = 1
    MODULE_FORMAT_IL_SPIRV = 0
    MODULE_FORMAT_NATIVE = 1
    MODULE_PROPERTY_FLAG_IMPORTS = 1
    KERNEL_INDIRECT_ACCESS_FLAG_HOST = 1
    KERNEL_INDIRECT_ACCESS_FLAG_DEVICE = 2
    KERNEL_INDIRECT_ACCESS_FLAG_SHARED = 4


class Extension(StrEnum):
    """Each is the header's `ZE_<name>_NAME`."""

    FLOAT_ATOMICS_EXT = "ZE_extension_float_atomics"
    RELAXED_ALLOCATION_LIMITS_EXP = "ZE_experimental_relaxed_allocation_limits"
    RELAXED_ALLOCATION_LIMITS_EXT = "ZE_extension_relaxed_allocation_limits"
    EVENT_POOL_COUNTER_BASED_EXP = "ZE_experimental_event_pool_counter_based"


_HANDLE = _ADDRESS = c_void_p
_HANDLES, _COUNT, _SIZE = POINTER(c_void_p), POINTER(c_uint32), POINTER(c_size_t)
_EVENTS = _HANDLE, c_uint32, _HANDLES  # one to signal, and those to wait for
_LAUNCH = _HANDLE, _HANDLE, POINTER(s.GroupCount), *_EVENTS

LAUNCH_WITH_ARGUMENTS = "zeCommandListAppendLaunchKernelWithArguments"
APPEND_LISTS = "zeCommandListImmediateAppendCommandListsExp"
OPTIONAL = {"zeInitDrivers", LAUNCH_WITH_ARGUMENTS, APPEND_LISTS}

_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "zeInitDrivers": (_COUNT, _HANDLES, POINTER(s.InitDriverTypeDesc)),
    "zeInit": (c_uint32,),
    "zeDriverGet": (_COUNT, _HANDLES),
    "zeDriverGetApiVersion": (_HANDLE, POINTER(c_uint32)),
    "zeDriverGetProperties": (_HANDLE, POINTER(s.DriverProperties)),
    "zeDriverGetExtensionProperties": (_HANDLE, _COUNT, POINTER(s.DriverExtensionProperties)),
    "zeDeviceGet": (_HANDLE, _COUNT, _HANDLES),
    "zeDeviceGetProperties": (_HANDLE, POINTER(s.DeviceProperties)),
    "zeDeviceGetComputeProperties": (_HANDLE, POINTER(s.DeviceComputeProperties)),
    "zeDeviceGetModuleProperties": (_HANDLE, POINTER(s.DeviceModuleProperties)),
    "zeDeviceGetCommandQueueGroupProperties": (_HANDLE, _COUNT, POINTER(s.CommandQueueGroupProperties)),
    "zeDeviceGetMemoryProperties": (_HANDLE, _COUNT, POINTER(s.DeviceMemoryProperties)),
    "zeDeviceGetMemoryAccessProperties": (_HANDLE, POINTER(s.DeviceMemoryAccessProperties)),
    "zeContextCreateEx": (_HANDLE, POINTER(s.ContextDesc), c_uint32, _HANDLES, _HANDLES),
    "zeContextMakeMemoryResident": (_HANDLE, _HANDLE, _ADDRESS, c_size_t),
    "zeMemAllocDevice": (_HANDLE, POINTER(s.DeviceMemAllocDesc), c_size_t, c_size_t, _HANDLE, _HANDLES),
    "zeMemAllocHost": (_HANDLE, POINTER(s.HostMemAllocDesc), c_size_t, c_size_t, _HANDLES),
    "zeMemAllocShared": (
        _HANDLE, POINTER(s.DeviceMemAllocDesc), POINTER(s.HostMemAllocDesc), c_size_t, c_size_t, _HANDLE,
        _HANDLES,
    ),
    "zeMemFree": (_HANDLE, _ADDRESS),
    "zeCommandListCreateImmediate": (_HANDLE, _HANDLE, POINTER(s.CommandQueueDesc), _HANDLES),
    "zeCommandListCreate": (_HANDLE, _HANDLE, POINTER(s.CommandListDesc), _HANDLES),
    "zeCommandListClose": (_HANDLE,),
    APPEND_LISTS: (_HANDLE, c_uint32, _HANDLES, *_EVENTS),
    "zeCommandListDestroy": (_HANDLE,),
    "zeCommandListReset": (_HANDLE,),
    "zeCommandListHostSynchronize": (_HANDLE, c_uint64),
    "zeCommandListAppendBarrier": (_HANDLE, *_EVENTS),
    "zeCommandListAppendWriteGlobalTimestamp": (_HANDLE, _ADDRESS, *_EVENTS),
    "zeCommandListAppendMemoryCopy": (_HANDLE, _ADDRESS, _ADDRESS, c_size_t, *_EVENTS),
    "zeCommandListAppendMemoryPrefetch": (_HANDLE, _ADDRESS, c_size_t),
    "zeCommandListAppendLaunchKernel": _LAUNCH,
    "zeCommandListAppendLaunchCooperativeKernel": _LAUNCH,
    LAUNCH_WITH_ARGUMENTS: (_HANDLE, _HANDLE, s.GroupCount, s.GroupSize, _HANDLES, _ADDRESS, *_EVENTS),
    "zeEventPoolCreate": (_HANDLE, POINTER(s.EventPoolDesc), c_uint32, _HANDLES, _HANDLES),
    "zeEventCreate": (_HANDLE, POINTER(s.EventDesc), _HANDLES),
    "zeEventDestroy": (_HANDLE,),
    "zeEventQueryStatus": (_HANDLE,),
    "zeEventHostSynchronize": (_HANDLE, c_uint64),
    "zeEventHostReset": (_HANDLE,),
    "zeModuleCreate": (_HANDLE, _HANDLE, POINTER(s.ModuleDesc), _HANDLES, _HANDLES),
    "zeModuleDestroy": (_HANDLE,),
    "zeModuleDynamicLink": (c_uint32, _HANDLES, _HANDLES),
    "zeModuleGetProperties": (_HANDLE, POINTER(s.ModuleProperties)),
    "zeModuleGetNativeBinary": (_HANDLE, _SIZE, c_char_p),
    "zeModuleGetGlobalPointer": (_HANDLE, c_char_p, _SIZE, _HANDLES),
    "zeModuleGetKernelNames": (_HANDLE, _COUNT, POINTER(c_char_p)),
    "zeModuleBuildLogGetString": (_HANDLE, _SIZE, c_char_p),
    "zeModuleBuildLogDestroy": (_HANDLE,),
    "zeKernelCreate": (_HANDLE, POINTER(s.KernelDesc), _HANDLES),
    "zeKernelDestroy": (_HANDLE,),
    "zeKernelGetProperties": (_HANDLE, POINTER(s.KernelProperties)),
    "zeKernelSetGroupSize": (_HANDLE, c_uint32, c_uint32, c_uint32),
    "zeKernelSetArgumentValue": (_HANDLE, c_uint32, c_size_t, _ADDRESS),
    "zeKernelSetIndirectAccess": (_HANDLE, c_uint32),
    "zeKernelSuggestMaxCooperativeGroupCount": (_HANDLE, _COUNT),
}  # fmt: skip

PROTOTYPES = {symbol: (c_int32, *parameters) for symbol, parameters in _PARAMETERS.items()}

"""Level Zero's structures. `ModuleDesc` is the header's `ze_module_desc_t`, and a test holds each to that."""

from __future__ import annotations

from ctypes import Structure, c_char, c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any


class _Uuid(Structure):
    _fields_ = (("id", c_uint8 * 16),)


class Typed(Structure):
    """A structure that starts with the number of its type, and a link to an extension."""

    STYPE: int

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"stype": self.STYPE, **fields})


_NAME = c_char * 256
_HEAD = ("stype", c_uint32), ("pNext", c_void_p)


def _words(names: str) -> list[tuple[str, Any]]:
    """Fields of 32 bits, as enumerations and flags are."""
    return [(name, c_uint32) for name in names.split()]


class InitDriverTypeDesc(Typed):
    STYPE = 0x20021
    _fields_ = (*_HEAD, *_words("flags"))


class DriverProperties(Typed):
    STYPE = 0x1
    _fields_ = (*_HEAD, ("uuid", _Uuid), *_words("driverVersion"))


class DriverExtensionProperties(Structure):
    _fields_ = (("name", _NAME), *_words("version"))


class DeviceProperties(Typed):
    STYPE = 0x20006  # its second version, in which `timerResolution` is ticks in a second
    _fields_ = (
        *_HEAD,
        *_words("type vendorId deviceId flags subdeviceId coreClockRate"),
        ("maxMemAllocSize", c_uint64),
        *_words("maxHardwareContexts maxCommandQueuePriority numThreadsPerEU physicalEUSimdWidth"),
        *_words("numEUsPerSubslice numSubslicesPerSlice numSlices"),
        ("timerResolution", c_uint64),
        *_words("timestampValidBits kernelTimestampValidBits"),
        ("uuid", _Uuid),
        ("name", _NAME),
    )


class DeviceComputeProperties(Typed):
    STYPE = 0x4
    _fields_ = (
        *_HEAD,
        *_words("maxTotalGroupSize maxGroupSizeX maxGroupSizeY maxGroupSizeZ"),
        *_words("maxGroupCountX maxGroupCountY maxGroupCountZ maxSharedLocalMemory numSubGroupSizes"),
        ("subGroupSizes", c_uint32 * 8),
    )


class DeviceModuleProperties(Typed):
    STYPE = 0x5
    _fields_ = (
        *_HEAD,
        *_words("spirvVersionSupported flags fp16flags fp32flags fp64flags"),
        *_words("maxArgumentsSize printfBufferSize"),
        ("nativeKernelSupported", _Uuid),
    )


class FloatAtomicExtProperties(Typed):
    STYPE = 0x10003
    _fields_ = (*_HEAD, *_words("fp16Flags fp32Flags fp64Flags"))


class CommandQueueGroupProperties(Typed):
    STYPE = 0x6
    _fields_ = (*_HEAD, *_words("flags"), ("maxMemoryFillPatternSize", c_size_t), *_words("numQueues"))


class DeviceMemoryProperties(Typed):
    STYPE = 0x7
    _fields_ = (*_HEAD, *_words("flags maxClockRate maxBusWidth"), ("totalSize", c_uint64), ("name", _NAME))


class DeviceMemoryAccessProperties(Typed):
    STYPE = 0x8
    _fields_ = (
        *_HEAD,
        *_words("hostAllocCapabilities deviceAllocCapabilities sharedSingleDeviceAllocCapabilities"),
        *_words("sharedCrossDeviceAllocCapabilities sharedSystemAllocCapabilities"),
    )


class ContextDesc(Typed):
    STYPE = 0xD
    _fields_ = (*_HEAD, *_words("flags"))


class CommandQueueDesc(Typed):
    STYPE = 0xE
    _fields_ = (*_HEAD, *_words("ordinal index flags mode priority"))


class CommandListDesc(Typed):
    STYPE = 0xF
    _fields_ = (*_HEAD, *_words("commandQueueGroupOrdinal flags"))


class EventPoolDesc(Typed):
    STYPE = 0x10
    _fields_ = (*_HEAD, *_words("flags count"))


class EventDesc(Typed):
    STYPE = 0x11
    _fields_ = (*_HEAD, *_words("index signal wait"))


class DeviceMemAllocDesc(Typed):
    STYPE = 0x15
    _fields_ = (*_HEAD, *_words("flags ordinal"))


class HostMemAllocDesc(Typed):
    STYPE = 0x16
    _fields_ = (*_HEAD, *_words("flags"))


class RelaxedAllocationLimitsExpDesc(Typed):
    STYPE = 0x20001
    _fields_ = (*_HEAD, *_words("flags"))


class RelaxedAllocationLimitsExtDesc(Typed):
    STYPE = 0x10016
    _fields_ = (*_HEAD, *_words("flags"))


class ModuleDesc(Typed):
    STYPE = 0x1B
    _fields_ = (
        *_HEAD,
        *_words("format"),
        ("inputSize", c_size_t),
        ("pInputModule", c_char_p),
        ("pBuildFlags", c_char_p),
        ("pConstants", c_void_p),
    )


class ModuleProperties(Typed):
    STYPE = 0x1C
    _fields_ = (*_HEAD, *_words("flags"))


class KernelDesc(Typed):
    STYPE = 0x1D
    _fields_ = (*_HEAD, *_words("flags"), ("pKernelName", c_char_p))


class KernelProperties(Typed):
    STYPE = 0x1E
    _fields_ = (
        *_HEAD,
        *_words("numKernelArgs requiredGroupSizeX requiredGroupSizeY requiredGroupSizeZ"),
        *_words("requiredNumSubGroups requiredSubgroupSize maxSubgroupSize maxNumSubgroups"),
        *_words("localMemSize privateMemSize spillMemSize"),
        ("uuid", c_uint8 * 32),
    )


class GroupCount(Structure):
    _fields_ = _words("groupCountX groupCountY groupCountZ")


class GroupSize(Structure):
    _fields_ = _words("groupSizeX groupSizeY groupSizeZ")

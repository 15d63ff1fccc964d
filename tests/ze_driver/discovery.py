"""The driver, its devices and their contexts."""

import ctypes

from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import Extension, Ze
from ze_driver.state import Context, demand, fill, handles, put, settings, slots, typed

DRIVER, FIRST_DEVICE = 1 << 40, 2 << 40
COMPUTE_ORDINAL = 1  # The first group of queues only copies.
SUBGROUP = 32


def zeInit(flags):
    pass


def zeDriverGet(count, drivers):
    for slot in slots(count, drivers, ctypes.c_uint64, 1):
        slot.value = DRIVER


def zeInitDrivers(count, drivers, description):
    typed(s.InitDriverTypeDesc, description)
    zeDriverGet(count, drivers)


def zeDriverGetApiVersion(driver, version):
    put(version, settings.api_version, ctypes.c_uint32)


def zeDriverGetProperties(driver, properties):
    fill(typed(s.DriverProperties, properties), driverVersion=settings.release)


def zeDriverGetExtensionProperties(driver, count, extensions):
    found = slots(count, extensions, s.DriverExtensionProperties, len(settings.extensions))
    for slot, name in zip(found, settings.extensions, strict=False):
        fill(slot, name=name.encode(), version=0x10000)


def zeDeviceGet(driver, count, devices):
    for index, slot in enumerate(slots(count, devices, ctypes.c_uint64, settings.devices)):
        slot.value = FIRST_DEVICE + 64 * index


def zeDeviceGetProperties(device, address):
    fill(
        properties := typed(s.DeviceProperties, address),
        type=settings.device_type,
        vendorId=0x8086,
        maxMemAllocSize=settings.most_allocated,
        numSlices=1,
        numSubslicesPerSlice=2,
        timerResolution=settings.ticks_per_second,
        timestampValidBits=settings.timestamp_bits,
        kernelTimestampValidBits=32,
        name=b"Test driver",
    )
    properties.uuid.id[:] = device.to_bytes(16)


def zeDeviceGetComputeProperties(device, properties):
    fill(
        typed(s.DeviceComputeProperties, properties),
        **{f"maxGroupSize{axis}": 1024 for axis in "XYZ"},
        **{f"maxGroupCount{axis}": settings.most_groups for axis in "XYZ"},
        maxTotalGroupSize=1024,
        maxSharedLocalMemory=settings.local_bytes,
        numSubGroupSizes=2,
        subGroupSizes=(16, SUBGROUP),
    )


def zeDeviceGetModuleProperties(device, address):
    fill(
        properties := typed(s.DeviceModuleProperties, address),
        spirvVersionSupported=0x10002,
        flags=Ze.DEVICE_MODULE_FLAG_INT64_ATOMICS | Ze.DEVICE_MODULE_FLAG_FP64 * settings.float64,
        fp32flags=Ze.DEVICE_FP_FLAG_DENORM | Ze.DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT,
    )
    if properties.pNext:
        demand(Extension.FLOAT_ATOMICS_EXT in settings.extensions, "the driver has no such extension")
        sums = Ze.DEVICE_FP_ATOMIC_EXT_FLAG_GLOBAL_ADD | Ze.DEVICE_FP_ATOMIC_EXT_FLAG_LOCAL_ADD
        fill(typed(s.FloatAtomicExtProperties, properties.pNext), fp32Flags=sums)


def zeDeviceGetCommandQueueGroupProperties(device, count, groups):
    cooperative = Ze.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS * settings.cooperative
    for ordinal, slot in enumerate(slots(count, groups, s.CommandQueueGroupProperties, 2)):
        flags = (Ze.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE | cooperative) * (ordinal == COMPUTE_ORDINAL)
        fill(typed(type(slot), ctypes.addressof(slot)), flags=flags, numQueues=1)


def zeDeviceGetMemoryProperties(device, count, memories):
    for slot in slots(count, memories, s.DeviceMemoryProperties, 1):
        fill(typed(type(slot), ctypes.addressof(slot)), totalSize=settings.memory_bytes)


def zeDeviceGetMemoryAccessProperties(device, properties):
    kinds = "hostAllocCapabilities", "deviceAllocCapabilities", "sharedSingleDeviceAllocCapabilities"
    fill(
        typed(s.DeviceMemoryAccessProperties, properties),
        **dict.fromkeys(kinds, Ze.MEMORY_ACCESS_CAP_FLAG_RW),
    )


def zeContextCreateEx(driver, description, count, devices, result):
    typed(s.ContextDesc, description)
    Context(result, devices=handles(devices, count))

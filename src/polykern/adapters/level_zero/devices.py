"""Finding the drivers' devices, and what each can do."""

from __future__ import annotations

from ctypes import addressof, c_uint32, c_void_p
from typing import NamedTuple

from polykern.adapters.interface import DeviceInfo, uuid_text
from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import Extension, Ze
from polykern.adapters.level_zero.loader import Loader
from polykern.compiler.plan import Ability, Target
from polykern.errors import DriverError
from polykern.spec import DeviceType, Feature, ImageFormat

_INTEL = 0x8086
_SUBGROUP = 32
# No other library's. DLPack's type for oneAPI promises SYCL's context, device numbers and queues.
_DLPACK_TYPE = 1014
_TYPES: dict[int, DeviceType] = {
    Ze.DEVICE_TYPE_GPU: DeviceType.GPU,
    Ze.DEVICE_TYPE_CPU: DeviceType.CPU,
    Ze.DEVICE_TYPE_FPGA: DeviceType.FPGA,
}


class Driver(NamedTuple):
    handle: int
    api_version: int
    extensions: frozenset[str]
    release: tuple[bytes, int]  # its UUID and its version


class Device(NamedTuple):
    driver: Driver
    handle: int
    info: DeviceInfo
    properties: s.DeviceProperties
    compute: s.DeviceComputeProperties
    ordinal: int  # of the group of queues that runs kernels
    is_cooperative: bool
    identity: tuple[object, ...]  # all of it that a native binary depends on


def find(loader: Loader) -> tuple[list[Device], list[str]]:
    """Every device that runs SPIR-V, and why any driver failed: that hides no other's devices."""
    found, reasons = [], []
    for handle in loader.drivers():
        try:
            driver = _driver(loader, handle)
            found += [
                _device(loader, driver, each) for each in loader.listed("zeDeviceGet", c_void_p, handle)
            ]
        except DriverError as error:
            reasons.append(str(error))
    if usable := [device for device in found if device]:
        return usable, reasons
    raise DriverError(
        "; ".join(reasons) or f"the Level Zero driver finds no device{' that runs SPIR-V' if found else ''}"
    )


def _driver(loader: Loader, handle: int) -> Driver:
    loader.call("zeDriverGetApiVersion", handle, version := c_uint32())
    listed = loader.listed("zeDriverGetExtensionProperties", s.DriverExtensionProperties, handle)
    extensions = frozenset(extension.name.decode(errors="replace") for extension in listed)
    # Intel's drivers had in-order lists, which these events need, long before they claimed 1.7.
    if version.value < Ze.API_VERSION_1_7 and Extension.EVENT_POOL_COUNTER_BASED_EXP not in extensions:
        raise DriverError(
            f"the Level Zero driver is too old: update it (it has version {version.value >> 16}."
            f"{version.value & 0xFFFF} of the interface, without in-order command lists)"
        )
    properties = loader.filled("zeDriverGetProperties", handle, s.DriverProperties())
    return Driver(handle, version.value, extensions, (bytes(properties.uuid), properties.driverVersion))


def _device(loader: Loader, driver: Driver, handle: int) -> Device | None:
    properties = loader.filled("zeDeviceGetProperties", handle, s.DeviceProperties())
    if properties.type not in _TYPES:
        return None
    atomics = s.FloatAtomicExtProperties()
    extension = addressof(atomics) if Extension.FLOAT_ATOMICS_EXT in driver.extensions else None
    module = loader.filled("zeDeviceGetModuleProperties", handle, s.DeviceModuleProperties(pNext=extension))
    groups = loader.listed("zeDeviceGetCommandQueueGroupProperties", s.CommandQueueGroupProperties, handle)
    ordinals = [n for n, g in enumerate(groups) if g.flags & Ze.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE]
    if not ordinals or not module.spirvVersionSupported:
        return None
    compute = loader.filled("zeDeviceGetComputeProperties", handle, s.DeviceComputeProperties())
    access = loader.filled("zeDeviceGetMemoryAccessProperties", handle, s.DeviceMemoryAccessProperties())
    memories = loader.listed("zeDeviceGetMemoryProperties", s.DeviceMemoryProperties, handle)

    float_sums = Ze.DEVICE_FP_ATOMIC_EXT_FLAG_GLOBAL_ADD | Ze.DEVICE_FP_ATOMIC_EXT_FLAG_LOCAL_ADD
    subgroups = compute.subGroupSizes[: compute.numSubGroupSizes]
    abilities = {
        Ability.FLOAT64: module.flags & Ze.DEVICE_MODULE_FLAG_FP64,
        Ability.WIDE_ATOMICS: module.flags & Ze.DEVICE_MODULE_FLAG_INT64_ATOMICS,
        Ability.FLOAT_ATOMICS: atomics.fp32Flags & float_sums == float_sums,
        Ability.SUBNORMALS: module.fp32flags & Ze.DEVICE_FP_FLAG_DENORM,
        Ability.EXACT_DIVISION: module.fp32flags & Ze.DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT,
        Ability.SHUFFLES: properties.vendorId == _INTEL and _SUBGROUP in subgroups,
    }
    features = Feature.CONCURRENT_QUEUES | Feature.NATIVE_HANDLES
    if abilities[Ability.FLOAT64]:
        features |= Feature.FLOAT64
    if access.sharedSingleDeviceAllocCapabilities & Ze.MEMORY_ACCESS_CAP_FLAG_RW:
        features |= Feature.SHARED_MEMORY | Feature.PREFETCH
    kind = _TYPES[properties.type]
    info = DeviceInfo(
        name=properties.name.decode(errors="replace"),
        type=kind,
        target=Target.portable("spirv", kind is DeviceType.CPU, filter(abilities.get, abilities)),
        compute_units=max(properties.numSlices * properties.numSubslicesPerSlice, 1),
        memory_bytes=sum(memory.totalSize for memory in memories),
        max_local_size=compute.maxTotalGroupSize,
        max_local_shape=(compute.maxGroupSizeZ, compute.maxGroupSizeY, compute.maxGroupSizeX),
        local_memory_bytes=compute.maxSharedLocalMemory,
        is_host=False,
        dlpack_type=_DLPACK_TYPE,
        features=features,
        uuid=uuid_text(bytes(properties.uuid)),
        binary_format=ImageFormat.LEVEL_ZERO_NATIVE,
    )
    is_cooperative = groups[ordinals[0]].flags & Ze.COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS
    identity = driver.release, info.name, properties.deviceId, bytes(module.nativeKernelSupported)
    return Device(driver, handle, info, properties, compute, ordinals[0], bool(is_cooperative), identity)

"""What a device is, has and allows, and so which kind of memory it gets."""

from __future__ import annotations

import os
import re
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from polykern.adapters.interface import DeviceInfo, uuid_text
from polykern.adapters.opencl import api
from polykern.adapters.opencl.api import CL
from polykern.adapters.opencl.driver import Driver
from polykern.compiler.plan import Ability, Target
from polykern.errors import DriverError
from polykern.spec import DeviceType, Feature, ImageFormat

SETTING = "POLYKERN_OPENCL_MEMORY"

_OLDEST = 1, 2
_DLPACK_OPENCL = 4
_SUBGROUP_SIZE = 32
_NEEDS = {
    Ability.FLOAT64: {"cl_khr_fp64"},
    Ability.WIDE_ATOMICS: {"cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"},
    Ability.FLOAT_ATOMICS: {"cl_nv_compiler_options"},
    Ability.SHUFFLES: {"cl_intel_subgroups", "cl_intel_required_subgroup_size"},
}
_FLOAT32 = {Ability.SUBNORMALS: CL.FP_DENORM, Ability.EXACT_DIVISION: CL.FP_CORRECTLY_ROUNDED_DIVIDE_SQRT}


class Scheme(StrEnum):
    """The kinds of memory."""

    USM = "usm"
    SVM = "svm"
    BUFFERS = "buffers"


class Hardware(NamedTuple):
    """One device."""

    driver: Driver  # with its platform's extensions
    platform: int
    handle: int
    info: DeviceInfo
    scheme: Scheme
    identity: str  # what its binaries depend on
    from_il: str | None  # the entry point that takes SPIR-V
    runs_on_host: bool
    prefers_buffers: bool  # to addresses as arguments; OpenCL lets a buffer stand over SVM
    most_parameter_bytes: int
    most_allocation_bytes: int


def version_of(text: str, what: str) -> tuple[int, int]:
    """The numbers in "OpenCL 3.0 ...". An older driver would crash the loader, which calls what it lacks."""
    found = re.match(r"OpenCL (\d+)\.(\d+)", text)
    if not found or (version := (int(found[1]), int(found[2]))) < _OLDEST:
        raise DriverError(f"{what} is too old: it has {text!r}, and OpenCL 1.2 is needed")
    return version


def wanted_scheme() -> Scheme | None:
    if not (setting := os.environ.get(SETTING)):
        return None
    if setting not in tuple(Scheme):
        raise DriverError(f"{SETTING} must be one of {', '.join(Scheme)}, not {setting!r}")
    return Scheme(setting)


def describe(driver: Driver, platform: int, handle: int, wanted: Scheme | None) -> Hardware:
    """`DriverError` says why a device cannot be used."""
    number = partial(driver.number, "clGetDeviceInfo", handle)
    text = partial(driver.text, "clGetDeviceInfo", handle)
    name = text(CL.DEVICE_NAME)
    version = version_of(text(CL.DEVICE_VERSION), name)
    if not number(CL.DEVICE_AVAILABLE):
        raise DriverError(f"{name} is not available")
    if number(CL.DEVICE_ADDRESS_BITS) != 64 or not number(CL.DEVICE_ENDIAN_LITTLE):
        raise DriverError(f"{name} is not a 64-bit, little-endian device")
    extensions, kinds = set(text(CL.DEVICE_EXTENSIONS).split()), number(CL.DEVICE_TYPE)
    type = DeviceType.CPU if kinds & CL.DEVICE_TYPE_CPU else DeviceType.FPGA
    type = DeviceType.GPU if kinds & CL.DEVICE_TYPE_GPU else type
    abilities = _abilities(driver, handle, extensions)
    # Intel's CPU runtime takes twice as long to launch with USM as with buffers.
    is_intels_cpu = type is DeviceType.CPU and "Intel" in driver.text(
        "clGetPlatformInfo", platform, CL.PLATFORM_NAME
    )
    wanted = wanted or (Scheme.SVM if is_intels_cpu else None)
    scheme, is_coherent, has_shared = _memory(driver, handle, version, extensions, wanted)
    features = Feature.CONCURRENT_QUEUES | Feature.NATIVE_HANDLES
    features |= Feature.FLOAT64 * (Ability.FLOAT64 in abilities) | Feature.SHARED_MEMORY * has_shared
    x, y, z, *_ = *driver.numbers("clGetDeviceInfo", handle, CL.DEVICE_MAX_WORK_ITEM_SIZES), 1, 1
    most = number(CL.DEVICE_MAX_WORK_GROUP_SIZE)
    info = DeviceInfo(
        name=name,
        type=type,
        target=Target.portable("opencl_c", type is DeviceType.CPU, abilities),
        compute_units=number(CL.DEVICE_MAX_COMPUTE_UNITS),
        memory_bytes=number(CL.DEVICE_GLOBAL_MEM_SIZE),
        max_local_size=most,
        max_local_shape=(min(z, most), min(y, most), min(x, most)),
        local_memory_bytes=number(CL.DEVICE_LOCAL_MEM_SIZE),
        is_host=False,
        dlpack_type=_DLPACK_OPENCL,
        features=features,
        uuid=_uuid(driver, handle) if "cl_khr_device_uuid" in extensions else None,
        reaches_host_memory=is_coherent,
        opaque_alignment=max(number(CL.DEVICE_MEM_BASE_ADDR_ALIGN) // 8, 1),
        binary_format=ImageFormat.OPENCL_BINARY,
        is_simulated=text(CL.DRIVER_VERSION).startswith("Oclgrind"),
    )
    vendor = [
        driver.text("clGetPlatformInfo", platform, what) for what in (CL.PLATFORM_NAME, CL.PLATFORM_VERSION)
    ]
    from_il = None
    if version >= (2, 1) or "cl_khr_il_program" in extensions:
        symbol = "clCreateProgramWithIL" if version >= (2, 1) else "clCreateProgramWithILKHR"
        from_il = symbol if symbol in driver.addresses and "SPIR-V" in text(CL.DEVICE_IL_VERSION) else None
    return Hardware(
        driver=driver,
        platform=platform,
        handle=handle,
        info=info,
        scheme=scheme,
        identity=ascii((*vendor, name, text(CL.DEVICE_VERSION), text(CL.DRIVER_VERSION), sorted(extensions))),
        from_il=from_il,
        runs_on_host=bool(kinds & CL.DEVICE_TYPE_CPU),
        prefers_buffers=is_intels_cpu and scheme is Scheme.SVM,
        most_parameter_bytes=number(CL.DEVICE_MAX_PARAMETER_SIZE),
        most_allocation_bytes=number(CL.DEVICE_MAX_MEM_ALLOC_SIZE),
    )


def _abilities(driver: Driver, handle: int, extensions: set[str]) -> set[Ability]:
    float32 = driver.number("clGetDeviceInfo", handle, CL.DEVICE_SINGLE_FP_CONFIG)
    found = {ability for ability, needed in _NEEDS.items() if needed <= extensions}
    if Ability.SHUFFLES in found:
        sizes = driver.numbers("clGetDeviceInfo", handle, CL.DEVICE_SUB_GROUP_SIZES_INTEL)
        found -= set() if _SUBGROUP_SIZE in sizes else {Ability.SHUFFLES}
    return found | {ability for ability, flag in _FLOAT32.items() if float32 & flag}


def _memory(
    driver: Driver, handle: int, version: tuple[int, int], extensions: set[str], wanted: Scheme | None
) -> tuple[Scheme, bool, bool]:
    """The scheme; whether kernels reach the host's memory in it; and whether it has shared memory."""
    number = partial(driver.number, "clGetDeviceInfo", handle)
    has_usm = "cl_intel_unified_shared_memory" in extensions and api.USM.keys() <= driver.addresses.keys()
    if has_usm and wanted in (None, Scheme.USM):
        on_host, on_device, shared = (
            bool(number(what) & CL.UNIFIED_SHARED_MEMORY_ACCESS_INTEL)
            for what in (
                CL.DEVICE_HOST_MEM_CAPABILITIES_INTEL,
                CL.DEVICE_DEVICE_MEM_CAPABILITIES_INTEL,
                CL.DEVICE_SINGLE_DEVICE_SHARED_MEM_CAPABILITIES_INTEL,
            )
        )
        if on_device:
            return Scheme.USM, on_host, shared
    has_svm = version >= (2, 0) and api.SVM.keys() <= driver.addresses.keys()
    svm = number(CL.DEVICE_SVM_CAPABILITIES) if has_svm and wanted is not Scheme.BUFFERS else 0
    if svm & CL.DEVICE_SVM_FINE_GRAIN_BUFFER:
        return Scheme.SVM, True, True
    is_coarse = svm & CL.DEVICE_SVM_COARSE_GRAIN_BUFFER and wanted is Scheme.SVM
    return Scheme.SVM if is_coarse else Scheme.BUFFERS, False, False


def _uuid(driver: Driver, handle: int) -> str:
    return uuid_text(driver.data("clGetDeviceInfo", handle, CL.DEVICE_UUID_KHR))

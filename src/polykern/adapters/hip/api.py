"""HIP's runtime API: the entry points and numbers that `cuda_like` uses. A test holds them to its headers."""

from __future__ import annotations

from ctypes import POINTER, c_int, c_size_t, c_void_p, create_string_buffer
from typing import TYPE_CHECKING, NamedTuple

from polykern.adapters.cuda_like.api import Api, Graphs, Numbers, Symbols
from polykern.adapters.hip import rocm
from polykern.compiler.plan import Target
from polykern.spec import ImageFormat

if TYPE_CHECKING:
    from polykern.adapters.compilers import Compiler
    from polykern.adapters.cuda_like.driver import Driver
    from polykern.adapters.interface import Image


class Properties(NamedTuple):
    """A layout of `hipDeviceProp_t`, which alone tells a device's processor."""

    nbytes: int
    architecture: int  # the offset of `gcnArchName`


PROPERTIES = {
    "hipGetDevicePropertiesR0600": Properties(1472, 1160),
    "hipGetDeviceProperties": Properties(792, 396),  # before HIP 6
}


def _target(driver: Driver, index: int) -> Target:
    """Its code runs whichever way xnack and sramecc are set, so "gfx90a:sramecc+:xnack-" is gfx90a."""
    symbol, layout = next(item for item in PROPERTIES.items() if item[0] in driver.addresses)
    driver.call(symbol, properties := create_string_buffer(layout.nbytes), index)
    name = properties.raw[layout.architecture :].partition(b"\0")[0]
    return Target("amdgpu", name.decode(errors="replace").partition(":")[0])


def _loadable(image: Image, target: Target) -> bytes:
    if image.format != ImageFormat.AMDGPU_OBJECT:
        return image.data
    from polykern.adapters.hip import comgr

    return comgr.load().link(image.data, target.processor, image.name)


def _hiprtc(runtime_major: int) -> Compiler:
    from polykern.adapters.hip import hiprtc

    return hiprtc.load(runtime_major)


HIP = Api(
    name="HIP",
    files=lambda: rocm.files(rocm.RUNTIME, rocm.MAJORS),
    version_units=(10_000_000, 100_000),
    oldest_version=(5, 5),
    image_formats=(ImageFormat.AMDGPU_OBJECT, ImageFormat.AMDGPU_CODE_OBJECT, ImageFormat.OFFLOAD_BUNDLE),
    languages={"hip": _hiprtc},
    target=_target,
    dlpack_type=10,
    loadable=_loadable,
    most_threads_along_axis=2**32 - 1,
    symbols=Symbols(
        initialize="hipInit",
        version="hipRuntimeGetVersion",
        error_name="hipDrvGetErrorName",
        error_text="hipDrvGetErrorString",
        forget_error="hipGetLastError",
        count_devices="hipGetDeviceCount",
        get_device="hipDeviceGet",
        device_name="hipDeviceGetName",
        device_uuid="hipDeviceGetUuid",
        device_memory="hipDeviceTotalMem",
        device_attribute="hipDeviceGetAttribute",
        retain_context="",  # Its contexts are deprecated, and popping one leaves its device current.
        current_context="hipGetDevice",
        push_context="hipSetDevice",
        pop_context="hipSetDevice",
        allocate="hipMalloc",
        allocate_host="hipHostMalloc",
        allocate_shared="hipMallocManaged",
        free="hipFree",
        free_host="hipHostFree",
        copy="hipMemcpyAsync",
        prefetch="hipMemPrefetchAsync",
        pointer_attribute="hipPointerGetAttribute",
        load_module="hipModuleLoadDataEx",
        unload_module="hipModuleUnload",
        get_function="hipModuleGetFunction",
        get_global="hipModuleGetGlobal",
        function_attribute="hipFuncGetAttribute",
        set_function_attribute="",  # All local memory may be used without asking.
        launch="hipModuleLaunchKernel",
        launch_cooperative="hipModuleLaunchCooperativeKernel",
        create_stream="hipStreamCreateWithFlags",
        destroy_stream="hipStreamDestroy",
        query_stream="hipStreamQuery",
        stream_wait_event="hipStreamWaitEvent",
        create_event="hipEventCreateWithFlags",
        destroy_event="hipEventDestroy",
        record_event="hipEventRecord",
        query_event="hipEventQuery",
        elapsed_time="hipEventElapsedTime",
        is_capturing="hipStreamIsCapturing",
        exchange_capture_mode="hipThreadExchangeStreamCaptureMode",
    ),
    graphs=Graphs(
        begin_capture="hipStreamBeginCapture",
        end_capture="hipStreamEndCapture",
        capture_info="hipStreamGetCaptureInfo_v2",
        set_dependencies="hipStreamUpdateCaptureDependencies",
        add_child="hipGraphAddChildGraphNode",
        instantiate="hipGraphInstantiateWithFlags",
        launch_graph="hipGraphLaunch",
        destroy_graph="hipGraphDestroy",
        destroy_executable="hipGraphExecDestroy",
    ),
    own_parameters={
        "hipGetDevice": (POINTER(c_int),),
        "hipSetDevice": (c_int,),
        "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
        **dict.fromkeys(PROPERTIES, (c_void_p, c_int)),
    },
    optional=("hipGetDevicePropertiesR0600",),
    numbers=Numbers(
        error_invalid_value=1,
        error_out_of_memory=2,
        error_not_initialized=3,
        error_no_device=100,
        error_invalid_device=101,
        error_not_found=500,
        error_not_ready=600,
        device_attribute_max_threads_per_block=56,
        device_attribute_max_block_dim_x=26,
        device_attribute_max_block_dim_y=27,
        device_attribute_max_block_dim_z=28,
        device_attribute_max_grid_dim_x=29,
        device_attribute_max_grid_dim_y=30,
        device_attribute_max_grid_dim_z=31,
        device_attribute_max_shared_memory_per_block_optin=74,  # the plain limit, which HIP 5 has too
        device_attribute_managed_memory=24,
        device_attribute_concurrent_managed_access=9,
        device_attribute_multiprocessor_count=63,
        func_attribute_max_threads_per_block=0,
        func_attribute_shared_size_bytes=1,
        memhostalloc_portable=1,
        memhostalloc_devicemap=2,
        memhostalloc_coherent=0x40000000,  # or the environment decides when the host sees a fault record
        mem_attach_global=1,
        memcpy_default=4,
        pointer_attribute_device_ordinal=9,
        jit_error_log_buffer=5,
        jit_error_log_buffer_size_bytes=6,
        stream_non_blocking=1,
        stream_capture_mode_relaxed=2,
        stream_capture_status_none=0,
        stream_capture_status_active=1,
        stream_set_capture_dependencies=1,
        event_disable_timing=2,
        launch_param_end=3,
        launch_param_buffer_pointer=1,
        launch_param_buffer_size=2,
    ),
)

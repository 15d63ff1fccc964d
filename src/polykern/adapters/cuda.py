"""NVIDIA's driver API: the entry points and numbers that `cuda_like` uses. A test holds them to `cuda.h`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from polykern.adapters.cuda_like import tensor_maps
from polykern.adapters.cuda_like.api import Api, Graphs, Listing, Numbers, Symbols
from polykern.compiler.plan import Target
from polykern.native.tensor_maps import FEATURE
from polykern.spec import ImageFormat

if TYPE_CHECKING:
    from polykern.adapters.compilers import Compiler
    from polykern.adapters.cuda_like.driver import Driver


def _nvrtc(driver_major: int) -> Compiler:
    from polykern.adapters import nvrtc

    return nvrtc.load(driver_major)


def _target(driver: Driver, index: int) -> Target:
    numbers = CUDA.numbers
    major, minor = (
        numbers.device_attribute_compute_capability_major,
        numbers.device_attribute_compute_capability_minor,
    )
    processor = f"sm_{driver.attribute(index, major)}{driver.attribute(index, minor)}"
    has_maps = processor == "sm_90" and tensor_maps.ENCODE in driver.addresses
    return Target("ptx", processor, f"+{FEATURE}" * has_maps)


CUDA: Api = Api(
    name="CUDA",
    files=lambda: ["libcuda.so.1"],
    version_units=(1000, 10),
    oldest_version=(11, 0),
    image_formats=(ImageFormat.PTX, ImageFormat.CUBIN, ImageFormat.FATBIN),
    languages={"cuda": _nvrtc},
    target=_target,
    dlpack_type=2,
    own_parameters={tensor_maps.ENCODE: tensor_maps.PARAMETERS},
    optional=(tensor_maps.ENCODE,),  # since CUDA 12.0
    buffered_copy_bytes=64 << 10,
    fatal_statuses=(226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911),
    symbols=Symbols(
        initialize="cuInit",
        version="cuDriverGetVersion",
        error_name="cuGetErrorName",
        error_text="cuGetErrorString",
        forget_error="",
        count_devices="cuDeviceGetCount",
        get_device="cuDeviceGet",
        device_name="cuDeviceGetName",
        device_uuid="cuDeviceGetUuid",  # drivers before CUDA 11.4 lack its second version
        device_memory="cuDeviceTotalMem_v2",
        device_attribute="cuDeviceGetAttribute",
        retain_context="cuDevicePrimaryCtxRetain",
        current_context="cuCtxGetCurrent",
        push_context="cuCtxPushCurrent_v2",
        pop_context="cuCtxPopCurrent_v2",
        allocate="cuMemAlloc_v2",
        allocate_host="cuMemHostAlloc",
        allocate_shared="cuMemAllocManaged",
        free="cuMemFree_v2",
        free_host="cuMemFreeHost",
        copy="cuMemcpyAsync",
        prefetch="cuMemPrefetchAsync",  # drivers before CUDA 12.2 lack its second version
        pointer_attribute="cuPointerGetAttribute",
        load_module="cuModuleLoadDataEx",
        unload_module="cuModuleUnload",
        get_function="cuModuleGetFunction",
        get_global="cuModuleGetGlobal_v2",
        function_attribute="cuFuncGetAttribute",
        set_function_attribute="cuFuncSetAttribute",
        launch="cuLaunchKernel",
        launch_cooperative="cuLaunchCooperativeKernel",
        create_stream="cuStreamCreate",
        destroy_stream="cuStreamDestroy_v2",
        query_stream="cuStreamQuery",
        stream_wait_event="cuStreamWaitEvent",
        create_event="cuEventCreate",
        destroy_event="cuEventDestroy_v2",
        record_event="cuEventRecord",
        query_event="cuEventQuery",
        elapsed_time="cuEventElapsedTime",  # drivers before CUDA 12.8 lack its second version
        is_capturing="cuStreamIsCapturing",
        exchange_capture_mode="cuThreadExchangeStreamCaptureMode",
    ),
    graphs=Graphs(  # the versions that CUDA 11.4 has
        begin_capture="cuStreamBeginCapture_v2",
        end_capture="cuStreamEndCapture",
        capture_info="cuStreamGetCaptureInfo_v2",
        set_dependencies="cuStreamUpdateCaptureDependencies",
        add_child="cuGraphAddChildGraphNode",
        instantiate="cuGraphInstantiateWithFlags",
        launch_graph="cuGraphLaunch",
        destroy_graph="cuGraphDestroy",
        destroy_executable="cuGraphExecDestroy",
        update_executable="cuGraphExecKernelNodeSetParams",
        update_template="cuGraphKernelNodeSetParams",
        set_edges="cuStreamUpdateCaptureDependencies_v2",  # since CUDA 12.3
    ),
    listing=Listing(
        count_functions="cuModuleGetFunctionCount",
        list_functions="cuModuleEnumerateFunctions",
        function_name="cuFuncGetName",
        load_function="cuFuncLoad",
        parameter="cuFuncGetParamInfo",
    ),
    numbers=Numbers(
        error_invalid_value=1,
        error_out_of_memory=2,
        error_not_initialized=3,
        error_no_device=100,
        error_invalid_device=101,
        error_unsupported_ptx_version=222,
        error_not_found=500,
        error_not_ready=600,
        device_attribute_max_threads_per_block=1,
        device_attribute_max_block_dim_x=2,
        device_attribute_max_block_dim_y=3,
        device_attribute_max_block_dim_z=4,
        device_attribute_max_grid_dim_x=5,
        device_attribute_max_grid_dim_y=6,
        device_attribute_max_grid_dim_z=7,
        device_attribute_max_shared_memory_per_block_optin=97,
        device_attribute_managed_memory=83,
        device_attribute_concurrent_managed_access=89,
        device_attribute_multiprocessor_count=16,
        device_attribute_compute_capability_major=75,
        device_attribute_compute_capability_minor=76,
        func_attribute_max_threads_per_block=0,
        func_attribute_shared_size_bytes=1,
        func_attribute_max_dynamic_shared_size_bytes=8,
        memhostalloc_portable=1,
        memhostalloc_devicemap=2,
        mem_attach_global=1,
        pointer_attribute_device_ordinal=9,
        jit_error_log_buffer=5,
        jit_error_log_buffer_size_bytes=6,
        stream_non_blocking=1,
        stream_capture_mode_relaxed=2,
        stream_capture_status_none=0,
        stream_capture_status_active=1,
        stream_set_capture_dependencies=1,
        event_disable_timing=2,
        launch_param_end=0,
        launch_param_buffer_pointer=1,
        launch_param_buffer_size=2,
    ),
)

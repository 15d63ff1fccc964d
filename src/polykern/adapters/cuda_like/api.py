"""What differs between drivers that are shaped like CUDA's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from polykern.compiler.plan import Target
from polykern.spec import ImageFormat

if TYPE_CHECKING:
    from polykern.adapters.compilers import Compiler


class Symbols(NamedTuple):
    """The exported name of each entry point. All take only integers and pointers, and return a status."""

    initialize: str
    version: str
    error_name: str
    error_text: str
    count_devices: str
    get_device: str
    device_name: str
    device_uuid: str
    device_memory: str
    device_attribute: str
    retain_context: str
    current_context: str
    push_context: str
    pop_context: str
    allocate: str
    allocate_host: str
    allocate_shared: str
    free: str
    free_host: str
    copy: str
    prefetch: str
    pointer_attribute: str
    load_module: str
    unload_module: str
    get_function: str
    get_global: str
    function_attribute: str
    set_function_attribute: str
    launch: str
    launch_cooperative: str
    create_stream: str
    destroy_stream: str
    query_stream: str
    stream_wait_event: str
    create_event: str
    destroy_event: str
    record_event: str
    query_event: str
    elapsed_time: str


class Listing(NamedTuple):
    """The entry points that tell what a module holds. An older driver may lack them."""

    count_functions: str
    list_functions: str
    function_name: str
    load_function: str
    parameter: str


class Numbers(NamedTuple):
    """The driver's constants, each named as in CUDA's header, less the prefix."""

    error_invalid_value: int
    error_out_of_memory: int
    error_not_initialized: int
    error_no_device: int
    error_unsupported_ptx_version: int
    error_not_found: int
    error_not_ready: int
    device_attribute_max_threads_per_block: int
    device_attribute_max_block_dim_x: int
    device_attribute_max_block_dim_y: int
    device_attribute_max_block_dim_z: int
    device_attribute_max_grid_dim_x: int
    device_attribute_max_grid_dim_y: int
    device_attribute_max_grid_dim_z: int
    device_attribute_max_shared_memory_per_block_optin: int
    device_attribute_managed_memory: int
    device_attribute_concurrent_managed_access: int
    device_attribute_multiprocessor_count: int
    device_attribute_compute_capability_major: int
    device_attribute_compute_capability_minor: int
    func_attribute_max_threads_per_block: int
    func_attribute_shared_size_bytes: int
    func_attribute_max_dynamic_shared_size_bytes: int
    memhostalloc_portable: int
    memhostalloc_devicemap: int
    mem_attach_global: int
    pointer_attribute_device_ordinal: int
    jit_error_log_buffer: int
    jit_error_log_buffer_size_bytes: int
    stream_non_blocking: int
    event_disable_timing: int
    launch_param_end: int
    launch_param_buffer_pointer: int
    launch_param_buffer_size: int


class Api(NamedTuple):
    """One vendor's driver."""

    name: str
    library: str
    oldest_version: int  # 1000 * major + 10 * minor
    image_formats: tuple[ImageFormat, ...]
    languages: Mapping[str, Callable[[int], Compiler]]  # from the driver's version
    target: Callable[[int, int], Target]  # from a device's compute capability
    dlpack_type: int
    symbols: Symbols
    listing: Listing
    numbers: Numbers

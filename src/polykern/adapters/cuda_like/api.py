"""What differs between drivers that are shaped like CUDA's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.adapters.libraries import Prototype
from polykern.compiler.plan import Target
from polykern.spec import ImageFormat

if TYPE_CHECKING:
    from polykern.adapters.compilers import Compiler
    from polykern.adapters.cuda_like.driver import Driver
    from polykern.adapters.interface import Image


class Symbols(NamedTuple):
    """The exported name of each entry point, or "" where the driver needs none. All return a status."""

    initialize: str
    version: str
    error_name: str
    error_text: str
    forget_error: str  # which the driver keeps for the thread, where another library would find it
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
    is_capturing: str
    exchange_capture_mode: str


class Graphs(NamedTuple):
    """The entry points for graphs. An older driver makes none if it lacks one that has no default."""

    begin_capture: str
    end_capture: str
    capture_info: str
    set_dependencies: str
    add_child: str
    instantiate: str
    launch_graph: str
    destroy_graph: str
    destroy_executable: str
    update_executable: str = ""  # only if the driver promises that queued replays keep their parameters
    update_template: str = ""
    set_edges: str = ""  # `set_dependencies` with a kind for each, which `early_start` needs


class Listing(NamedTuple):
    """The entry points that tell what a module holds. An older driver may lack them."""

    count_functions: str
    list_functions: str
    function_name: str
    load_function: str
    parameter: str


class Numbers(NamedTuple):
    """The driver's constants, each named as in CUDA's header, less the prefix. Not all have the last few."""

    error_invalid_value: int
    error_out_of_memory: int
    error_not_initialized: int
    error_no_device: int
    error_invalid_device: int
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
    func_attribute_max_threads_per_block: int
    func_attribute_shared_size_bytes: int
    memhostalloc_portable: int
    memhostalloc_devicemap: int
    mem_attach_global: int
    pointer_attribute_device_ordinal: int
    jit_error_log_buffer: int
    jit_error_log_buffer_size_bytes: int
    stream_non_blocking: int
    stream_capture_mode_relaxed: int
    stream_capture_status_none: int
    stream_capture_status_active: int
    stream_set_capture_dependencies: int
    event_disable_timing: int
    launch_param_end: int
    launch_param_buffer_pointer: int
    launch_param_buffer_size: int
    error_unsupported_ptx_version: int | None = None
    func_attribute_max_dynamic_shared_size_bytes: int | None = None
    device_attribute_compute_capability_major: int | None = None
    device_attribute_compute_capability_minor: int | None = None
    memhostalloc_coherent: int | None = None
    memcpy_default: int | None = None  # the direction that a copy must be given


_INT, _SIZE, _HANDLE, _TEXT = map(POINTER, (c_int, c_size_t, c_void_p, c_char_p))
_LAUNCH = c_void_p, *[c_uint] * 7, c_void_p, _HANDLE

PARAMETERS: dict[str, tuple[Any, ...]] = {
    "initialize": (c_uint,),
    "version": (_INT,),
    "error_name": (c_int, _TEXT),
    "error_text": (c_int, _TEXT),
    "forget_error": (),
    "count_devices": (_INT,),
    "get_device": (_INT, c_int),
    "device_name": (c_char_p, c_int, c_int),
    "device_uuid": (c_void_p, c_int),
    "device_memory": (_SIZE, c_int),
    "device_attribute": (_INT, c_int, c_int),
    "retain_context": (_HANDLE, c_int),
    "current_context": (_HANDLE,),
    "push_context": (c_void_p,),
    "pop_context": (_HANDLE,),
    "allocate": (_HANDLE, c_size_t),
    "allocate_host": (_HANDLE, c_size_t, c_uint),
    "allocate_shared": (_HANDLE, c_size_t, c_uint),
    "free": (c_void_p,),
    "free_host": (c_void_p,),
    "copy": (c_void_p, c_void_p, c_size_t, c_void_p),
    "prefetch": (c_void_p, c_size_t, c_int, c_void_p),
    "pointer_attribute": (c_void_p, c_int, c_void_p),
    "load_module": (_HANDLE, c_void_p, c_uint, _INT, _HANDLE),
    "unload_module": (c_void_p,),
    "get_function": (_HANDLE, c_void_p, c_char_p),
    "get_global": (_HANDLE, _SIZE, c_void_p, c_char_p),
    "function_attribute": (_INT, c_int, c_void_p),
    "set_function_attribute": (c_void_p, c_int, c_int),
    "launch": (*_LAUNCH, _HANDLE),
    "launch_cooperative": _LAUNCH,
    "create_stream": (_HANDLE, c_uint),
    "destroy_stream": (c_void_p,),
    "query_stream": (c_void_p,),
    "stream_wait_event": (c_void_p, c_void_p, c_uint),
    "create_event": (_HANDLE, c_uint),
    "destroy_event": (c_void_p,),
    "record_event": (c_void_p, c_void_p),
    "query_event": (c_void_p,),
    "elapsed_time": (POINTER(c_float), c_void_p, c_void_p),
    "is_capturing": (c_void_p, _INT),
    "exchange_capture_mode": (_INT,),
    "begin_capture": (c_void_p, c_int),
    "end_capture": (c_void_p, _HANDLE),
    "capture_info": (c_void_p, _INT, POINTER(c_uint64), _HANDLE, POINTER(_HANDLE), _SIZE),
    "set_dependencies": (c_void_p, _HANDLE, c_size_t, c_uint),
    "set_edges": (c_void_p, _HANDLE, c_void_p, c_size_t, c_uint),
    "add_child": (_HANDLE, c_void_p, _HANDLE, c_size_t, c_void_p),
    "instantiate": (_HANDLE, c_void_p, c_uint64),
    "launch_graph": (c_void_p, c_void_p),
    "destroy_graph": (c_void_p,),
    "destroy_executable": (c_void_p,),
    "update_executable": (c_void_p, c_void_p, c_void_p),
    "update_template": (c_void_p, c_void_p),
    "count_functions": (_INT, c_void_p),
    "list_functions": (_HANDLE, c_uint, c_void_p),
    "function_name": (_TEXT, c_void_p),
    "load_function": (c_void_p,),
    "parameter": (c_void_p, c_size_t, _SIZE, _SIZE),
}
"""The types of each entry point's parameters, unless an `Api` has its own."""


class Api(NamedTuple):
    """One vendor's driver."""

    name: str
    files: Callable[[], Iterable[str]]  # where its library may be
    version_units: tuple[int, int]  # what the major and the minor version count for in the driver's number
    oldest_version: tuple[int, int]
    image_formats: tuple[ImageFormat, ...]
    languages: Mapping[str, Callable[[int], Compiler]]  # from the driver's major version
    target: Callable[[Driver, int], Target]  # of a device
    dlpack_type: int
    symbols: Symbols
    numbers: Numbers
    graphs: Graphs
    listing: Listing | None = None
    own_parameters: Mapping[str, tuple[Any, ...]] = {}  # by symbol
    optional: tuple[str, ...] = ()  # symbols that only some versions have
    loadable: Callable[[Image, Target], bytes] = lambda image, _: image.data
    buffered_copy_bytes: int = 0  # it sends this much pageable memory without waiting for the stream
    most_threads_along_axis: int | None = None  # in one grid
    fatal_statuses: tuple[int, ...] = ()  # after which the process cannot use the device

    @property
    def has_contexts(self) -> bool:
        """Otherwise a thread has a current device, whose number stands for the context."""
        return bool(self.symbols.retain_context)

    def prototypes(self) -> dict[str, Prototype]:
        roles = (
            self.symbols._asdict() | self.graphs._asdict() | (self.listing._asdict() if self.listing else {})
        )
        usual = {symbol: PARAMETERS[role] for role, symbol in roles.items() if symbol}
        return {symbol: (c_int, *types) for symbol, types in {**usual, **self.own_parameters}.items()}

"""polykern: write a kernel once in Python, and run it on the CPU or a GPU."""

from typing import TYPE_CHECKING

from polykern.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    BinaryError,
    BuildError,
    BundleError,
    CaptureError,
    CompileError,
    DeviceNotFoundError,
    DivisionByZeroError,
    DriverError,
    Error,
    ExchangeError,
    IntegerOverflowError,
    InternalError,
    KernelAssertionError,
    KernelNotImplementedError,
    KernelRuntimeError,
    KernelValueError,
    MissingPackageError,
    NameNotFoundError,
    OutOfBoundsError,
    OutOfMemoryError,
    RaceError,
)
from polykern.language.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from polykern.language.groups import (
    barrier,
    fence,
    group_all,
    group_any,
    group_broadcast,
    group_max,
    group_min,
    group_scan,
    group_sum,
    local_array,
    private_array,
    subgroup_all,
    subgroup_any,
    subgroup_broadcast,
    subgroup_id,
    subgroup_local_id,
    subgroup_max,
    subgroup_min,
    subgroup_scan,
    subgroup_shuffle,
    subgroup_shuffle_down,
    subgroup_shuffle_up,
    subgroup_shuffle_xor,
    subgroup_size,
    subgroup_sum,
)
from polykern.language.intrinsics import (
    Const,
    bitcast,
    clz,
    fma,
    global_id,
    global_size,
    group_count,
    group_id,
    local_id,
    local_size,
    mulhi,
    popcount,
    rsqrt,
)
from polykern.language.tiles import Packed, tile_arange, tile_full, tile_load, tile_matmul, tile_store
from polykern.runtime.array import Array
from polykern.runtime.creation import asarray, copy, empty, full, zeros
from polykern.runtime.devices import Device, device, devices
from polykern.runtime.kernel import Kernel, kernel
from polykern.runtime.queues import Event, Queue
from polykern.spec import Feature

# Where the names are that most programs need not import.
_ON_DEMAND = {
    "ForeignKernel": "runtime.programs",
    "LocalMemory": "runtime.programs",
    "Program": "runtime.programs",
    "aligned": "runtime.programs",
    "pointer": "runtime.programs",
    "Bundle": "runtime.bundles.loading",
    "Fused": "tensor.function",
    "fuse": "tensor.function",
    "pack": "tensor.packing",
    "dask_function": "interop.dask",
    "dask_plugin": "interop.dask",
    "worker_device": "runtime.workers",
    "Graph": "runtime.graphs.graph",
    "build_bundle": "runtime.bundles.building",
    "forbid_compiling": "compiler.permission",
    "load_bundle": "runtime.bundles.loading",
    "layers": "runtime",
    "profile": "runtime.layers",
    "jax_function": "interop.jax_functions",
    "torch_op": "interop.torch_operators",
    "random": "language.philox",
    "random_bits": "language.philox",
    "random_normal": "language.philox",
}

if TYPE_CHECKING:
    from polykern.compiler.permission import forbid_compiling
    from polykern.interop.dask import dask_function, dask_plugin
    from polykern.interop.jax_functions import jax_function
    from polykern.interop.torch_operators import torch_op
    from polykern.language.philox import random, random_bits, random_normal
    from polykern.runtime import layers
    from polykern.runtime.bundles.building import build_bundle
    from polykern.runtime.bundles.loading import Bundle, load_bundle
    from polykern.runtime.graphs.graph import Graph
    from polykern.runtime.layers import profile
    from polykern.runtime.programs import ForeignKernel, LocalMemory, Program, aligned, pointer
    from polykern.runtime.workers import worker_device
    from polykern.tensor.function import Fused, fuse
    from polykern.tensor.packing import pack
else:

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'polykern' has no attribute {name!r}")
        return getattr(__import__(f"polykern.{_ON_DEMAND[name]}", fromlist=[name]), name)

    def __dir__():
        return sorted({*globals(), *_ON_DEMAND})


__version__ = "0.1.0"

__all__ = [
    "ArgumentTypeError",
    "ArgumentValueError",
    "Array",
    "BinaryError",
    "BuildError",
    "Bundle",
    "BundleError",
    "CaptureError",
    "CompileError",
    "Const",
    "Device",
    "DeviceNotFoundError",
    "DivisionByZeroError",
    "DriverError",
    "Error",
    "Event",
    "ExchangeError",
    "Feature",
    "ForeignKernel",
    "Fused",
    "Graph",
    "IntegerOverflowError",
    "InternalError",
    "Kernel",
    "KernelAssertionError",
    "KernelNotImplementedError",
    "KernelRuntimeError",
    "KernelValueError",
    "LocalMemory",
    "MissingPackageError",
    "NameNotFoundError",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "Packed",
    "Program",
    "Queue",
    "RaceError",
    "__version__",
    "aligned",
    "asarray",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exchange",
    "atomic_load",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_store",
    "atomic_xor",
    "barrier",
    "bitcast",
    "build_bundle",
    "clz",
    "copy",
    "dask_function",
    "dask_plugin",
    "device",
    "devices",
    "empty",
    "fence",
    "fma",
    "forbid_compiling",
    "full",
    "fuse",
    "global_id",
    "global_size",
    "group_all",
    "group_any",
    "group_broadcast",
    "group_count",
    "group_id",
    "group_max",
    "group_min",
    "group_scan",
    "group_sum",
    "jax_function",
    "kernel",
    "layers",
    "load_bundle",
    "local_array",
    "local_id",
    "local_size",
    "mulhi",
    "pack",
    "pointer",
    "popcount",
    "private_array",
    "profile",
    "random",
    "random_bits",
    "random_normal",
    "rsqrt",
    "subgroup_all",
    "subgroup_any",
    "subgroup_broadcast",
    "subgroup_id",
    "subgroup_local_id",
    "subgroup_max",
    "subgroup_min",
    "subgroup_scan",
    "subgroup_shuffle",
    "subgroup_shuffle_down",
    "subgroup_shuffle_up",
    "subgroup_shuffle_xor",
    "subgroup_size",
    "subgroup_sum",
    "tile_arange",
    "tile_full",
    "tile_load",
    "tile_matmul",
    "tile_store",
    "torch_op",
    "worker_device",
    "zeros",
]

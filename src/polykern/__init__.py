"""polykern: write a kernel once in Python, and run it on the CPU or a GPU."""

from typing import TYPE_CHECKING

from polykern.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    BundleError,
    CompileError,
    DeviceNotFoundError,
    DivisionByZeroError,
    DriverError,
    Error,
    ExchangeError,
    IntegerOverflowError,
    InternalError,
    KernelAssertionError,
    KernelValueError,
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
from polykern.runtime.array import Array
from polykern.runtime.creation import asarray, copy, empty, full, zeros
from polykern.runtime.devices import Device, device, devices
from polykern.runtime.kernel import Kernel, kernel
from polykern.runtime.queues import Event, Queue
from polykern.spec import Feature

# Where the names are that most programs need not import.
_ON_DEMAND = {
    "Bundle": "runtime.bundles.loading",
    "build_bundle": "runtime.bundles.building",
    "forbid_compiling": "compiler.permission",
    "load_bundle": "runtime.bundles.loading",
    "layers": "runtime",
    "profile": "runtime.layers",
    "random": "language.philox",
    "random_bits": "language.philox",
    "random_normal": "language.philox",
}

if TYPE_CHECKING:
    from polykern.compiler.permission import forbid_compiling
    from polykern.language.philox import random, random_bits, random_normal
    from polykern.runtime import layers
    from polykern.runtime.bundles.building import build_bundle
    from polykern.runtime.bundles.loading import Bundle, load_bundle
    from polykern.runtime.layers import profile
else:

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'polykern' has no attribute {name!r}")
        return getattr(__import__(f"polykern.{_ON_DEMAND[name]}", fromlist=[name]), name)


__version__ = "0.1.0"

__all__ = [
    "ArgumentTypeError",
    "ArgumentValueError",
    "Array",
    "Bundle",
    "BundleError",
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
    "IntegerOverflowError",
    "InternalError",
    "Kernel",
    "KernelAssertionError",
    "KernelValueError",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "Queue",
    "RaceError",
    "__version__",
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
    "device",
    "devices",
    "empty",
    "fence",
    "fma",
    "forbid_compiling",
    "full",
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
    "kernel",
    "layers",
    "load_bundle",
    "local_array",
    "local_id",
    "local_size",
    "mulhi",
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
    "zeros",
]

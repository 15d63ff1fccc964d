"""polykern: write a kernel once in Python, and run it on the CPU or a GPU."""

from polykern.errors import (
    ArgumentTypeError,
    ArgumentValueError,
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

__version__ = "0.1.0"

__all__ = [
    "ArgumentTypeError",
    "ArgumentValueError",
    "Array",
    "CompileError",
    "Const",
    "Device",
    "DeviceNotFoundError",
    "DivisionByZeroError",
    "DriverError",
    "Error",
    "Event",
    "ExchangeError",
    "IntegerOverflowError",
    "InternalError",
    "Kernel",
    "KernelAssertionError",
    "KernelValueError",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "Queue",
    "__version__",
    "asarray",
    "bitcast",
    "clz",
    "copy",
    "device",
    "devices",
    "empty",
    "fma",
    "full",
    "global_id",
    "global_size",
    "group_count",
    "group_id",
    "kernel",
    "local_id",
    "local_size",
    "mulhi",
    "popcount",
    "rsqrt",
    "zeros",
]

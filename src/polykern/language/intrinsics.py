"""The operations that the compiler knows by identity. Those that need no work-item also run on the host."""

from __future__ import annotations

import math
import operator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, overload

import numpy as np

from polykern.errors import Error, IntegerOverflowError

if TYPE_CHECKING:
    Const: TypeAlias = Any
else:

    class Const:
        """Annotates a parameter whose value is compiled in: a number, tuple, dtype or function."""


RUNNING: ContextVar[Any] = ContextVar("work-item")
"""The work-item that the python device is running, if any. A debugger's prompt can ask for its ids."""


def only_in_kernels(name: str) -> NoReturn:
    raise Error(f"pk.{name} works only inside a kernel: run the kernel with .launch(global_size, ...)")


class _Geometry:
    """A property of the running work-item: along one dimension, or without one a tuple of all."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    @overload
    def __call__(self, dimension: None = None, /) -> tuple[int, ...]: ...
    @overload
    def __call__(self, dimension: int, /) -> int: ...
    def __call__(self, dimension: int | None = None, /) -> Any:
        along = getattr(RUNNING.get(None), self.__name__, None) or only_in_kernels(self.__name__)
        return along if dimension is None else along[dimension]

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"pk.{self.__name__}"


global_id = _Geometry("global_id")
global_size = _Geometry("global_size")
local_id = _Geometry("local_id")
local_size = _Geometry("local_size")
group_id = _Geometry("group_id")
group_count = _Geometry("group_count")


def rarely(condition: Any) -> bool:
    """For the library's own code: `if rarely(...)` keeps its arm out of the way of the usual path."""
    return bool(condition)


def halves(number: Any) -> tuple[np.uint32, np.uint32]:
    """For the library's own code: the low and the high 32 bits of an integer that fits in 64."""
    value = operator.index(number)
    if not -(2**63) <= value < 2**64:
        raise IntegerOverflowError(f"{value} does not fit in 64 bits")
    return np.uint32(value & 0xFFFFFFFF), np.uint32(value >> 32 & 0xFFFFFFFF)


def bitcast(value: Any, dtype: Any) -> Any:
    """The bits of a number, read as another type of the same size."""
    return np.asarray(value).view(dtype)[()]


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    from fractions import Fraction

    type = np.result_type(a, b, c, 0.0).type
    x, y, z = (float(type(value)) for value in (a, b, c))
    weak = not any(isinstance(value, np.generic) for value in (a, b, c))
    with np.errstate(all="ignore"):
        result = z if math.isinf(z) and math.isfinite(x) and math.isfinite(y) else x * y + z
        if all(map(math.isfinite, (x, y, z))) and (exact := Fraction(x) * Fraction(y) + Fraction(z)):
            result = float(exact) if abs(exact) < 2**1024 - 2**970 else math.inf if exact > 0 else -math.inf
            inexact = math.isfinite(result) and Fraction(result) != exact
            if type is not np.float64 and inexact and not bitcast(result, np.int64) & 1:
                # Rounding to odd makes the second rounding, to the narrower type, the only one that counts.
                result = math.nextafter(result, math.inf if exact > result else -math.inf)
        return result if weak else type(result)


def rsqrt(value: Any) -> Any:
    """`1 / sqrt(value)`."""
    with np.errstate(all="ignore"):
        if isinstance(value, np.generic) and value.dtype.kind not in "biu":
            return type(value)(1 / np.sqrt(np.float32(value) if value.itemsize < 4 else value))
        return float(1 / np.sqrt(float(value)))


def _unsigned(value: Any) -> tuple[int, int]:
    bits = 8 * np.asarray(value).itemsize
    return int(value) % (1 << bits), bits


def popcount(value: Any) -> int:
    """The number of set bits of an integer; a Python int counts as 64 bits wide."""
    return _unsigned(value)[0].bit_count()


def clz(value: Any) -> int:
    """The number of zero bits above an integer's highest set bit; a Python int counts as 64 bits wide."""
    pattern, bits = _unsigned(value)
    return bits - pattern.bit_length()


def mulhi(a: Any, b: Any) -> Any:
    """The high half of the double-width product of two integers."""
    dtype = np.result_type(a, b)
    high = int(dtype.type(a)) * int(dtype.type(b)) >> 8 * dtype.itemsize
    return dtype.type(high) if isinstance(a, np.generic) or isinstance(b, np.generic) else high

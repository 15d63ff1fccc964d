"""From the arguments of a launch to its signature and its words. Every refusal of one is made here."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    ConstType,
    NumpyScalar,
    PythonScalar,
    TupleType,
    overridden_by,
    word_count,
)
from polykern.errors import ArgumentTypeError, ArgumentValueError, IntegerOverflowError
from polykern.runtime.layout import integers
from polykern.runtime.views import View, advice_on_passing, check_addressable, view_of
from polykern.spec import MAX_ARRAY_DIMENSIONS, MAX_RANK, MAX_WORDS, Word

if TYPE_CHECKING:
    from polykern.adapters.interface import DeviceInfo
    from polykern.runtime.parameters import Parameter

_NUMBERS = float, int, complex, np.generic
_FLOATS, _FLOAT_BITS = struct.Struct("<df"), struct.Struct("<qi")  # a float64 and a float32


class Arguments:
    """The arguments of one launch. Arrays are known by the index of their first word."""

    def __init__(
        self, kernel: str, parameters: Sequence[Parameter], defaults: Sequence[Any], given: Sequence[Any]
    ) -> None:
        missing = len(parameters) - len(given)
        if not 0 <= missing <= len(defaults):
            least = f"{len(parameters) - len(defaults)} to " if defaults else ""
            raise ArgumentTypeError(
                f"kernel {kernel}({', '.join(p.name for p in parameters)}) takes {least}{len(parameters)} "
                f"argument{'' if len(parameters) == 1 else 's'} after the global size, and got {len(given)}"
            )
        self.defaults = defaults
        self.values = (*given, *defaults[len(defaults) - missing :])
        self.words = [0] * Word.ARGUMENTS
        self.views: dict[int, View] = {}
        self.names: dict[int, str] = {}
        types = []
        for (parameter, rule), value in zip(parameters, self.values, strict=True):
            name = f"argument {parameter!r}"
            types.append(self._add(rule(value, name) if rule else value, name))
        self.types = tuple(types)
        if len(self.words) > MAX_WORDS:
            raise ArgumentValueError(
                f"the arguments of kernel {kernel} take {len(self.words)} words, and the limit is "
                f"{MAX_WORDS}: put the numbers in an array"
            )

    def named_views(self) -> list[tuple[str, View]]:
        return [(self.names[first], view) for first, view in self.views.items()]

    def to_be_staged(self) -> dict[int, View]:
        return {first: view for first, view in self.views.items() if view.needs_staging}

    def set_size(self, size: tuple[int, ...]) -> None:
        self.words[Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + MAX_RANK] = (*size, 1, 1)[:MAX_RANK]

    def append(self, view: View, name: str) -> None:
        self.names[len(self.words)] = name
        self.place(len(self.words), view)

    def place(self, first: int, view: View) -> None:
        """Make a view the array whose words start here."""
        words = array_words(view)
        self.words[first : first + len(words)] = words
        self.views[first] = view

    def _add(self, value: Any, name: str) -> ArgumentType:
        if isinstance(value, ConstType):
            return value
        if method := overridden_by(type(value)):
            raise ArgumentTypeError(f"the class of {name} defines {method}, which a kernel would not call")
        if isinstance(value, _NUMBERS):
            scalar, words = scalar_words(value, name)
            self.words += words
            return scalar
        if isinstance(value, tuple) and not isinstance(value, View):
            fields = getattr(value, "_fields", None)
            if fields is None and type(value) is not tuple:
                value = tuple(value)
            names = [f"{name}.{f}" for f in fields] if fields else [f"{name}[{n}]" for n in range(len(value))]
            return TupleType(type(value), tuple(map(self._add, value, names)))
        view = view_of(value, name)
        if view is None:
            hint = advice_on_passing(value)
            raise ArgumentTypeError(f"{name} is {type(value).__name__}, not a number, array or tuple: {hint}")
        check_addressable(view, name)
        ndim = len(view.layout.shape)
        if ndim > MAX_ARRAY_DIMENSIONS:
            raise ArgumentValueError(f"{name} has {ndim} dimensions, and the limit is {MAX_ARRAY_DIMENSIONS}")
        self.append(view, name)
        return ArrayType(view.layout.dtype, ndim)


def array_words(view: View) -> list[int]:
    layout, address = view.layout, view.address
    return [address, address + layout.low, address + layout.high, *layout.words]


def scalar_words(value: int | float | complex | np.generic, name: str) -> tuple[ArgumentType, list[int]]:
    """A number's type, and its words as signed integers."""
    if isinstance(value, np.generic):
        scalar = NumpyScalar(value.dtype)
        if value.dtype.kind == "i":
            return scalar, [int(value)]
        count = word_count(scalar)
        return scalar, list(struct.unpack_from(f"{count}q", value.tobytes().ljust(8 * count, b"\0")))
    if isinstance(value, float):
        return PythonScalar.FLOAT, _float_words(value)
    if isinstance(value, complex):
        return PythonScalar.COMPLEX, _float_words(value.real) + _float_words(value.imag)
    if isinstance(value, bool):
        return PythonScalar.BOOL, [int(value)]
    if not -(2**63) <= value < 2**64:
        raise IntegerOverflowError(f"{name} does not fit in 64 bits")
    return (PythonScalar.INT, [int(value)]) if value < 2**63 else (PythonScalar.LARGE_INT, [value - 2**64])


def _float_words(value: float) -> list[int]:
    try:
        data = _FLOATS.pack(value, value)
    except OverflowError:
        data = _FLOATS.pack(value, math.copysign(math.inf, value))
    (bits, single), back = _FLOAT_BITS.unpack(data), _FLOATS.unpack(data)[1]
    odd = single - (abs(back) > abs(value)) | (back != value)
    return [bits, odd << 32 | single & 0xFFFFFFFF]


def checked_global_size(value: object) -> tuple[int, ...]:
    size = integers(value, "global_size, which comes before the kernel's arguments,")
    if not 1 <= len(size) <= MAX_RANK:
        raise ArgumentValueError(f"global_size {size} has {len(size)} dimensions, and needs 1 to {MAX_RANK}")
    if min(size) < 0:
        raise ArgumentValueError(f"global_size {value} is negative")
    if max(math.prod(size), *size) >= 2**63:
        raise ArgumentValueError(f"global_size {value} is too large: the limit is 2**63 - 1 work-items")
    return size


def checked_local_size(
    value: object, size: tuple[int, ...] | None, info: DeviceInfo | None, x_is_first: bool = False
) -> tuple[int, ...] | None:
    """A local size that divides the global size and suits the device, as far as those are known."""
    if value is None:
        return None
    local = integers(value, "local_size")
    if not 1 <= len(local) <= MAX_RANK or min(local) < 1:
        raise ArgumentValueError(f"local_size {value} must be 1 to {MAX_RANK} positive integers")
    if info and math.prod(local) > info.max_local_size:
        raise ArgumentValueError(
            f"local_size {value} makes groups of {math.prod(local)} work-items, "
            f"and the limit of {info.name} is {info.max_local_size}"
        )
    limits = info.max_local_shape[-len(local) :][:: -1 if x_is_first else 1] if info else local
    if info and any(length > limit for length, limit in zip(local, limits, strict=True)):
        raise ArgumentValueError(f"local_size {value} exceeds {limits}, the limit of {info.name}")
    if size and (len(size) != len(local) or any(n % length for n, length in zip(size, local, strict=True))):
        raise ArgumentValueError(
            f"local_size {value} does not divide global_size {size if len(size) > 1 else size[0]}"
        )
    return local

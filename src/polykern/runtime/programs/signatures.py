"""What a foreign kernel takes: the items of a signature, and their check against what its binary tells."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from polykern.adapters.slots import Slot
from polykern.compiler.signature import named_dtype
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.spec import ImageFormat, Passing

_POINTER_BYTES = 8
_MOST_ALIGNMENT = 4096
_WITH_LOCAL_PARAMETERS = ImageFormat.SPIRV, ImageFormat.OPENCL_BINARY, ImageFormat.LEVEL_ZERO_NATIVE
_KINDS = {Passing.POINTER: "a pointer", Passing.LOCAL_MEMORY: "local memory", Passing.BYTES: "a value"}

# As a demangled name spells them, on 64-bit Linux. A plain `char` may have either sign.
_C_TYPES = {
    "bool": "bool", "signed char": "int8", "unsigned char": "uint8", "short": "int16",
    "unsigned short": "uint16", "int": "int32", "unsigned int": "uint32", "long": "int64",
    "unsigned long": "uint64", "long long": "int64", "unsigned long long": "uint64", "float": "float32",
    "double": "float64", "__half": "float16", "__nv_bfloat16": "bfloat16", "__hip_bfloat16": "bfloat16",
}  # fmt: skip


class Pointer(NamedTuple):
    dtype: np.dtype[Any] | None
    read_only: bool

    def __repr__(self) -> str:
        return f"pk.pointer({self.dtype}{', read_only=True' if self.read_only else ''})"


class ByValue(NamedTuple):
    dtype: np.dtype[Any]
    alignment: int | None = None

    def __repr__(self) -> str:
        return f"pk.aligned({self.dtype}, {self.alignment})" if self.alignment else str(self.dtype)


class LocalMemory(int):
    """In a signature, local memory whose size each launch gives: in bytes, as an int or as one of these."""

    __slots__ = ()

    def __new__(cls, nbytes: SupportsIndex) -> LocalMemory:
        if not hasattr(nbytes, "__index__"):
            raise ArgumentTypeError(f"local memory is a number of bytes, not {type(nbytes).__name__}")
        return super().__new__(cls, operator.index(nbytes))

    def __repr__(self) -> str:
        return f"pk.LocalMemory({int(self)})"


Item: TypeAlias = Pointer | ByValue | type[LocalMemory]


def pointer(dtype: DTypeLike | None, *, read_only: bool = False) -> Pointer:
    """A parameter that takes a contiguous array of this dtype, or of any if that is `None`.

    Unless it is `read_only`, the kernel is taken to write the array.
    """
    return Pointer(None if dtype is None else _dtype(dtype), bool(read_only))


def aligned(dtype: DTypeLike, alignment: int) -> ByValue:
    """A parameter by value whose C type has `alignas(alignment)`."""
    if not isinstance(alignment, int) or alignment.bit_count() != 1 or not 0 < alignment <= _MOST_ALIGNMENT:
        raise ArgumentValueError(f"an alignment is a power of two up to {_MOST_ALIGNMENT}, not {alignment!r}")
    if (checked := _dtype(dtype)).itemsize % alignment:
        raise ArgumentValueError(
            f"{checked} has {checked.itemsize} bytes, and C pads a type to a multiple of its alignment, "
            f"{alignment}: give the dtype that itemsize"
        )
    return ByValue(checked, alignment)


def _dtype(value: Any) -> np.dtype[Any]:
    if value is None or any(value is cls for cls in (int, float, complex)):
        raise ArgumentTypeError(f"{value!r} has no C size: use a NumPy type such as np.int32 or np.float32")
    try:
        dtype = named_dtype(value)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{value!r} is no dtype, pk.pointer(dtype) or pk.LocalMemory") from None
    is_odd = dtype.kind in "SUTmM" or dtype.char in "gG" or dtype.subdtype or not dtype.itemsize
    if is_odd or dtype.hasobject or not dtype.isnative:
        raise ArgumentTypeError(f"a kernel cannot take dtype {dtype}")
    return dtype


def passing_of(item: Item) -> tuple[Passing, int, int]:
    """How an item is passed, with its size and its alignment."""
    if not isinstance(item, ByValue):
        return Passing.POINTER if isinstance(item, Pointer) else Passing.LOCAL_MEMORY, *(_POINTER_BYTES,) * 2
    dtype = item.dtype
    is_float = dtype in (np.float32, np.float64)
    passing = Passing.INTEGER if dtype.kind in "biu" else Passing.FLOAT if is_float else Passing.BYTES
    return passing, dtype.itemsize, item.alignment or dtype.alignment


def settled(
    kernel: str, given: Any, slots: Sequence[Slot] | None, spelled: Sequence[str] | None, format: ImageFormat
) -> tuple[Item, ...]:
    """A kernel's signature: the one given, checked, or else the one that its C++ types spell."""
    if slots is None or spelled is None or len(spelled) != len(slots):
        spelled = [slot.spelling for slot in slots or ()]
    if given is None:
        told: tuple[Item, ...] = tuple(filter(None, map(_item, slots or (), spelled)))
        if slots is None or len(told) < len(slots):
            raise ArgumentTypeError(
                f"kernel {kernel} needs a signature, such as [np.float32, pk.pointer(np.float32)]: "
                f"its binary does not tell {'its parameters' if slots is None else 'their types'}"
                + _sizes(", only that", slots)
            )
        return told
    if not isinstance(given, Sequence) or isinstance(given, str | bytes | Pointer | ByValue):
        raise ArgumentTypeError(f"a signature is a list with an item for each parameter, not {given!r}")
    items = tuple(
        i if isinstance(i, Pointer | ByValue) or i is LocalMemory else ByValue(_dtype(i)) for i in given
    )
    parameters = [
        (n, item)
        for n, item in enumerate(items)
        if item is not LocalMemory or format in _WITH_LOCAL_PARAMETERS
    ]
    if len(items) - len(parameters) > 1:
        raise ArgumentTypeError("a signature can have only one pk.LocalMemory: the kernel may divide it")
    if slots is None:
        return items
    if len(parameters) != len(slots):
        raise ArgumentTypeError(
            f"the signature has {len(parameters)} parameters, and kernel {kernel} has {len(slots)}"
            + _sizes(":", slots)
        )
    for (position, item), slot, spelling in zip(parameters, slots, spelled, strict=True):
        if difference := _difference(item, slot, spelling):
            shown = "pk.LocalMemory" if item is LocalMemory else repr(item)
            raise ArgumentTypeError(
                f"item {position} of the signature is {shown}, and that parameter of {kernel} {difference}"
            )
    return items


def _sizes(opening: str, slots: Sequence[Slot] | None) -> str:
    sizes = [slot.nbytes for slot in slots or ()]
    return f"{opening} its parameters take {', '.join(map(str, sizes))} bytes" if sizes and all(sizes) else ""


def _item(slot: Slot, spelling: str) -> Item | None:
    return LocalMemory if slot.passing is Passing.LOCAL_MEMORY else _told(spelling)


def _told(spelling: str) -> Pointer | ByValue | None:
    if not spelling.endswith("*"):
        return ByValue(named_dtype(_C_TYPES[spelling])) if spelling in _C_TYPES else None
    pointee = spelling[:-1].removesuffix(" volatile")
    name = _C_TYPES.get(pointee.removesuffix(" const"))
    return Pointer(named_dtype(name) if name else None, pointee.endswith(" const"))


def _difference(item: Item, slot: Slot, spelling: str) -> str | None:
    """How a parameter differs from an item. A 64-bit integer may stand for a pointer that is a mere word."""
    (passing, nbytes, _), told = passing_of(item), _told(spelling)
    if slot.passing and slot.passing is not (passing if passing in _KINDS else Passing.BYTES):
        return f"is {_KINDS[slot.passing]}"
    if not isinstance(item, Pointer | ByValue):
        return None
    if slot.nbytes not in (nbytes, None):
        return f"takes {slot.nbytes} bytes, not {nbytes}"
    if isinstance(item, ByValue) and len({item.alignment, slot.alignment} - {None}) > 1:
        return f"is aligned to {slot.alignment}"
    if passing is not Passing.BYTES and slot.is_float == (passing is not Passing.FLOAT):
        return "is a float" if slot.is_float else "is an integer or a pointer"
    if told is None or (isinstance(told, Pointer) and passing is Passing.INTEGER):
        return None
    is_either = item.dtype is None or told.dtype is None
    return None if type(item) is type(told) and (is_either or item.dtype == told.dtype) else f"is {spelling}"

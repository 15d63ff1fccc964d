"""The IR's scalar types. Each exists once, so `is` compares them."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np


class Type:
    """A scalar type, named as NumPy names it. `low` and `high` bound an integer or a bool."""

    __slots__ = ("bits", "high", "is_float", "is_integer", "is_signed", "kind", "low", "name")

    def __init__(self, name: str, kind: str, bits: int) -> None:
        self.name = name
        self.kind = kind
        self.bits = bits
        self.is_float = kind == "f"
        self.is_integer = kind in "iu"
        self.is_signed = kind == "i"
        self.low = -(1 << bits - 1) if self.is_signed else 0
        self.high = self.low + (1 << bits) - 1

    def __repr__(self) -> str:
        return self.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def precision(self) -> int:
        """The bits of a float's significand."""
        return _PRECISION[self.name]

    def holds(self, low: int, high: int) -> bool:
        """Whether every integer from `low` to `high` is a value of this type."""
        if self.is_float:
            return max(-low, high) <= 1 << self.precision
        return self.low <= low and high <= self.high

    def bits_of(self, number: Any) -> int:
        """A value of this type as it lies in memory, read as an unsigned integer."""
        return int.from_bytes(np.array(number, self.dtype).tobytes(), "little")

    def wrap(self, number: Any) -> Any:
        """The value of this type that a Python number becomes: rounded, or reduced to its low bits."""
        if not self.is_float:
            return (int(number) - self.low) % (1 << self.bits) + self.low
        code = _STRUCT_CODES[self.name]
        try:
            return struct.unpack(code, struct.pack(code, float(number)))[0]
        except OverflowError:
            return math.inf if number > 0 else -math.inf


_PRECISION = {"float32": 24, "float64": 53}
_STRUCT_CODES = {"float32": "<f", "float64": "<d"}

VOID = Type("void", "v", 1)
BOOL = Type("bool", "b", 1)
SIGNED = {bits: Type(f"int{bits}", "i", bits) for bits in (8, 16, 32, 64)}
UNSIGNED = {bits: Type(f"uint{bits}", "u", bits) for bits in (8, 16, 32, 64)}
I32, I64, U32, U64 = SIGNED[32], SIGNED[64], UNSIGNED[32], UNSIGNED[64]
F32, F64 = Type("float32", "f", 32), Type("float64", "f", 64)

_BY_NAME = {type.name: type for type in (BOOL, *SIGNED.values(), *UNSIGNED.values(), F32, F64)}


def from_dtype(dtype: np.dtype[Any]) -> Type | None:
    """The type of a NumPy dtype, if the IR has it."""
    return _BY_NAME.get(dtype.name) if dtype.isnative else None

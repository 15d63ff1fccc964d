"""The types of the language that the IR lacks, and the IR's types of which each is made."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.ir.types import UNSIGNED, from_dtype
from polykern.compiler.signature import named_dtype, scalars_in


class NarrowType(ir.Type):
    """A 16-bit float. It is held as its bits, and computed with as a float32."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        return named_dtype(self.name)

    @property
    def precision(self) -> int:
        return 11 if self is FLOAT16 else 8

    def wrap(self, number: Any) -> Any:
        with np.errstate(all="ignore"):
            return float(self.dtype.type(number if abs(number) < 2**63 else ir.F64.wrap(number)))


U16 = UNSIGNED[16]
FLOAT16, BFLOAT16 = NarrowType("float16", "f", 16), NarrowType("bfloat16", "f", 16)
COMPLEX = {ir.F32: ir.Type("complex64", "c", 64), ir.F64: ir.Type("complex128", "c", 128)}
"""The complex type for each type of part."""

_PARTS = {FLOAT16: (U16,), BFLOAT16: (U16,), **{type: (part, part) for part, type in COMPLEX.items()}}
_BY_NAME = {type.name: type for type in _PARTS}


@cache
def scalar_type(dtype: np.dtype[Any]) -> ir.Type | None:
    """The type of a dtype, if that is a number of the language."""
    return from_dtype(dtype) or (_BY_NAME.get(dtype.name) if dtype.isnative else None)


def is_complex(type: ir.Type) -> bool:
    return type.kind == "c"


def part_types(type: ir.Type) -> tuple[ir.Type, ...]:
    """The types of the IR's values that hold a number, in the order of memory."""
    return _PARTS.get(type, (type,))


def fields_of(dtype: np.dtype[Any]) -> Iterator[tuple[str, np.dtype[Any], int]]:
    """The name, dtype and byte offset of each field of a structured dtype."""
    for name in dtype.names or ():
        assert dtype.fields
        yield name, *dtype.fields[name][:2]


def storage_type(dtype: np.dtype[Any]) -> ir.Type:
    """The widest type of which every number in an element is a whole, aligned run."""
    scalars = [(scalar_type(scalar), alignment) for scalar, alignment in scalars_in(dtype)]
    size = math.gcd(*(alignment for _, alignment in scalars))
    first, *others = {part_types(type)[0] for type, _ in scalars if type}
    return first if not others and first.bytes == size else UNSIGNED[8 * size]

"""Every operation of the IR: what it takes, and what may be done with it."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Effect(IntEnum):
    """What limits the moving and removing of an operation."""

    PURE = 0  # may run anywhere, on any operands
    GUARDED = 1  # may run only where it stands, since it reads memory or can fault; removed if unused
    REQUIRED = 2  # runs even if unused


class Operation(NamedTuple):
    """`shape` gives the operands' types, a colon, and the result's type, one letter for each.

    T is any one type; N, I and F are T where that is a number, an integer or a float; L an integer or a
    bool. b is bool and v void; i is some integer, and ? anything. * stands for any more integers.
    """

    shape: str
    effect: Effect = Effect.PURE
    cost: int = 1  # roughly, in machine instructions


OPERATIONS: dict[str, Operation] = {
    # Integers wrap, unless `data` is `NO_WRAP`. On floats, `data` is True where the operation may be fused.
    **dict.fromkeys(("add", "sub", "mul"), Operation("NN:N")),
    **dict.fromkeys(("neg", "abs"), Operation("N:N")),
    # Arithmetic of Python ints. `data` is the site of its overflow, or None if it is known not to overflow.
    **dict.fromkeys(("exact_add", "exact_sub", "exact_mul"), Operation("II:I", Effect.GUARDED)),
    "saturating_add": Operation("II:I", cost=4),
    # The divisor is not zero. The first two round down and wrap; "quotient" is for unsigned types alone.
    **dict.fromkeys(("floor_divide", "modulo", "quotient"), Operation("II:I", Effect.GUARDED, 12)),
    **dict.fromkeys(("min", "max"), Operation("NN:N")),  # of floats: NaN wins, and -0.0 is less than 0.0
    "mulhi": Operation("II:I", cost=4),
    "mul_overflows": Operation("II:b", cost=4),
    **dict.fromkeys(("and", "or", "xor"), Operation("LL:L")),
    "not": Operation("L:L"),
    "rarely": Operation("b:b", cost=0),  # its operand, which is expected to be false
    # Only as many low bits of the amount count as it takes to name a bit. Signed shifts keep the sign.
    **dict.fromkeys(("shift_left", "shift_right"), Operation("II:I")),
    **dict.fromkeys(("popcount", "clz"), Operation("I:I", cost=4)),
    # With a NaN, "ne" is true and the others are false.
    **dict.fromkeys(("eq", "ne"), Operation("TT:b")),
    **dict.fromkeys(("lt", "le"), Operation("NN:b")),
    "below": Operation("II:b"),  # 0 <= a < b, where b is not negative
    "select": Operation("bTT:T"),
    "cast": Operation("?:T"),  # not to bool. Integers wrap; floats saturate to integers, NaN giving 0
    "to_integer": Operation("?:I"),  # a float, truncated; some value of the type if it does not fit
    "bitcast": Operation("?:N"),
    "divide": Operation("FF:F", cost=6),
    "sqrt": Operation("F:F", cost=6),  # `data` is True where these two may be approximate
    "rsqrt": Operation("F:F", cost=8),  # to 2 ULP
    "fma": Operation("FFF:F"),
    "copysign": Operation("FF:F", cost=2),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), Operation("F:F")),
    # `data` is a function's name in `language.maths`, and which of its results this is.
    "maths": Operation("F?:?", cost=30),
    # Exact conversions between float32 and the bits of a float16, rounding to nearest even.
    "from_half": Operation("i:F"),
    "to_half": Operation("?:I"),
    "to_bfloat16": Operation("?:I", cost=2),
    # `data` is a buffer. The offset counts its elements from the first, and lies within it.
    "load": Operation("i:T", Effect.GUARDED),
    "store": Operation("i?:v", Effect.REQUIRED),
    "allocate": Operation(":v", Effect.REQUIRED),  # a local or private buffer begins a new life, as zeros
    # These may treat an element as any type of its width, and an aligned pair of 16-bit ones as 32 bits.
    # They give what it held before.
    **dict.fromkeys(("atomic_add", "atomic_min", "atomic_max"), Operation("iN:N", Effect.REQUIRED, 20)),
    **dict.fromkeys(
        ("atomic_and", "atomic_or", "atomic_xor", "atomic_exchange"), Operation("iI:I", Effect.REQUIRED, 20)
    ),
    "atomic_cas": Operation("iII:I", Effect.REQUIRED, 20),
    "atomic_load": Operation("i:I", Effect.REQUIRED),
    "atomic_store": Operation("ii:v", Effect.REQUIRED),
    "fence": Operation(":v", Effect.REQUIRED),
    # The whole group runs these together. `data` is "add", "min" or "max"; a float's NaN wins the last two.
    "barrier": Operation(":v", Effect.REQUIRED),
    **dict.fromkeys(
        ("group_reduce", "group_scan", "subgroup_reduce", "subgroup_scan"),
        Operation("N:N", Effect.REQUIRED, 4),
    ),
    # The operand in the work-item with this number in the group. For "shuffle" that lies in the same
    # sub-group; or else within a sub-group's length of the group, and the result is arbitrary.
    **dict.fromkeys(("group_broadcast", "shuffle"), Operation("Ni:N", Effect.REQUIRED, 4)),
    # `data` is an accumulator and how it combines, as in an atomic. "total" reads it, and empties it.
    "accumulate": Operation("N:v", Effect.REQUIRED),
    "total": Operation(":N", Effect.REQUIRED),
    # See `tiles`. A window is an offset into the buffer in `data`, the strides of its rows and columns, how
    # many of each lie within the array, and the tile's shape. A load gives zeros for the rest.
    "tile_load": Operation("iiiiiii:T", Effect.GUARDED, 2),
    "tile_store": Operation("?iiiiiii:v", Effect.REQUIRED),
    "tile_index": Operation("iii:I"),  # along an axis of a tile of some shape
    "tile_transpose": Operation("T:T", cost=0),
    "tile_reduce": Operation("Niii:N", cost=4),  # along an axis of some shape. `data` is as for a group
    "tile_factor": Operation("iiiiiii:T"),
    "tile_product": Operation("??iiiiiii:F", Effect.GUARDED, 30),
    # Code that one target writes its own way. `data` is a `MachineCode`.
    "machine": Operation("*:v", Effect.REQUIRED, 100),
    # Unless the condition holds, the work-item faults at the site in `data`, and records the integers.
    "check": Operation("b*:v", Effect.REQUIRED),
    # The same, for a fault that matters only if the result, which is the first operand, is used.
    "checked": Operation("Tb*:T", Effect.GUARDED),
}

NO_WRAP = "no wrap"
"""Marks a signed sum that is known to fit wherever its result is used."""

NEXT_ITEM = "next item"
"""Marks the step of a loop over work-items, whose trips are independent."""

RETRY = "retry"
"""Marks a check that is no fault: the gang starts again in the copy of the kernel that hopes for nothing."""

SMALL = 700_000_000
"""Three such integers add up within 32 bits. As a conversion's `data`, it bounds the result's size."""

SYSTEM_WIDE = "system-wide"
"""Marks a fence that orders accesses for the host too."""

COMMUTATIVE = frozenset(
    {"add", "mul", "exact_add", "exact_mul", "min", "max", "and", "or", "xor", "eq", "ne"}
)
ATOMICS = frozenset(op for op in OPERATIONS if op.startswith("atomic_"))
ACCESSES = ATOMICS | {"load", "store"}
"""The operations whose `data` is a buffer, and whose first operand an offset into it."""
COMBINING = {f"atomic_{op}": op for op in ("add", "min", "max", "and", "or", "xor")}
"""The atomics that may be done in any order, with how each combines two values."""
WRITES = ACCESSES - {"load", "atomic_load"}
ALL_WRITES = WRITES | {"tile_store"}
"""Those of a kernel whose tiles are not lowered yet."""
COLLECTIVES = frozenset({"barrier", "shuffle", *(op for op in OPERATIONS if "group_" in op)})
TILE_OPERATIONS = frozenset(op for op in OPERATIONS if op.startswith("tile_"))
WRAPPING = {"exact_add": "add", "exact_sub": "sub", "exact_mul": "mul"}
"""The operation that gives the low bits of each exact one."""

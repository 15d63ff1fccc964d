"""The vocabulary of stored IR, which every later release must read. Add to it; never change what is here.

Stored IR is the frontend's, before any pass, as JSON. It names arguments and not words, so it outlives a
change of the launch's layout. Arguments are counted with tuples flattened, and without constants.

    kernel     {"name", "options", "locations", "sites", "buffers", "leaves", "body"}
    location   [file, line, function, text, start, end, an earlier location or null]
    site       [FaultKind, [piece...], location, [unsigned value...]]
    buffer     [name, type, space, its argument | its bytes in base 64 | its length]
    leaf       ["constant", type, an integer | a float in hexadecimal]
               ["argument", type, argument, which of its 64-bit parts]
               ["shape" | "stride", argument, dimension]
               ["address" | "low" | "high", argument]
               ["global_size" | "global_id" | "group_id" | "local_id", dimension]
    statement  [operation, type, [value...], detail]
               ["if", value, block, block]
               ["scope", [type...], block]
               ["loop", [initial value...], block, [following value...]]
               ["jump", how many scopes lie around its scope, [value...]]

A value is a number. The leaves come first; then each instruction, each loop's parameters (before its block)
and each scope's results (after its block), in the order written.
"""

from __future__ import annotations

from enum import Enum, auto

from polykern.compiler.ir.types import BOOL, F32, F64, SIGNED, UNSIGNED, VOID

MOST_VALUES = 1 << 20
MOST_NESTING = 200  # of blocks, and of the calls in a location
MOST_BUFFER_BYTES = 1 << 30

TYPES = {type.name: type for type in (VOID, BOOL, *SIGNED.values(), *UNSIGNED.values(), F32, F64)}


class Detail(Enum):
    """What an instruction stores besides its operands."""

    NONE = auto()  # null
    FLAG = auto()  # true if it may be fused or approximate, else false or null
    SITE = auto()  # the number of a site
    OVERFLOW = auto()  # the same, or null if it cannot overflow
    BUFFER = auto()  # the number of a buffer
    FUNCTION = auto()  # one of `MATHS`, and which of its results
    COMBINATION = auto()  # one of `COMBINATIONS`


_NAMES = {
    Detail.NONE: """neg abs saturating_add floor_divide modulo quotient min max mulhi mul_overflows and or xor
        not rarely shift_left shift_right popcount clz eq ne lt le below select cast to_integer bitcast fma
        copysign floor ceil trunc rint from_half to_half fence barrier group_broadcast shuffle
        to_bfloat16 tile_index tile_transpose tile_product""",
    Detail.FLAG: "add sub mul divide sqrt rsqrt",
    Detail.SITE: "check checked",
    Detail.OVERFLOW: "exact_add exact_sub exact_mul",
    Detail.BUFFER: """load store allocate atomic_add atomic_min atomic_max atomic_and atomic_or atomic_xor
        atomic_exchange atomic_cas atomic_load atomic_store tile_load tile_store tile_factor""",
    Detail.FUNCTION: "maths",
    Detail.COMBINATION: "group_reduce group_scan subgroup_reduce subgroup_scan tile_reduce",
}
STORED = {name: detail for detail, names in _NAMES.items() for name in names.split()}
"""Each has the meaning that `operations` gives it. If that changes, the reader must translate."""

_OPERANDS = {
    1: """exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
        erf erfc gamma lgamma frexp""",
    2: "logaddexp logaddexp2 pow hypot atan2 fmod remainder ldexp nextafter",
}
MATHS = {name: count for count, names in _OPERANDS.items() for name in names.split()}
COMBINATIONS = ("add", "min", "max")

"""The IR's pure operations as Python expressions. Integers are Python's, and floats are NumPy scalars."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.language import intrinsics
from polykern.language.maths import implementation

# An integer result of these is wrapped into its type.
_WRAPPED = {
    **dict.fromkeys(("add", "exact_add"), "{0} + {1}"),
    **dict.fromkeys(("sub", "exact_sub"), "{0} - {1}"),
    **dict.fromkeys(("mul", "exact_mul"), "{0} * {1}"),
    **dict.fromkeys(("floor_divide", "quotient"), "{0} // {1}"),
    "neg": "-{0}",
    "abs": "abs({0})",
    "not": "~{0}",
    "shift_left": "{0} << {1} % {type.bits}",
}
_PLAIN = {
    "saturating_add": "saturated({0} + {1}, {type.low}, {type.high})",
    "modulo": "{0} % {1}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "mulhi": "{0} * {1} >> {type.bits}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_right": "{0} >> {1} % {type.bits}",
    "popcount": "({0} % 2**{type.bits}).bit_count()",
    "clz": "{type.bits} - ({0} % 2**{type.bits}).bit_length()",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "below": "0 <= {0} < {1}",
    "select": "{1} if {0} else {2}",
    **dict.fromkeys(("rarely", "checked"), "{0}"),
    "to_integer": "saturated(float({0}), {type.low}, {type.high})",
    "divide": "{0} / {1}",
    "rsqrt": "1 / np.sqrt({0})",
    "fma": "fma({0}, {1}, {2})",
    "copysign": "np.copysign({0}, {1})",
    **{name: f"np.{name}({{0}})" for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    "from_half": "np.float32(np.uint16({0} & 0xFFFF).view(np.float16))",
    "to_bfloat16": "int(np.float32({0}).astype('bfloat16').view(np.{type}))",
    "to_half": "int(np.float16({0}).view(np.{type}))",
}


def _saturated(number: float, low: int, high: int) -> int:
    return 0 if math.isnan(number) else int(min(max(number, low), high))


NAMESPACE: dict[str, Any] = {
    "np": np,
    "fma": intrinsics.fma,
    "maths": implementation,
    "saturated": _saturated,
}
"""The names that the expressions use."""


def from_python(type: ir.Type, text: str) -> str:
    """Any number, as generated code holds one of this type."""
    return f"np.{type}({text})" if type.is_float else f"{'bool' if type is ir.BOOL else 'int'}({text})"


def to_numpy(type: ir.Type, text: str) -> str:
    return text if type.is_float else f"np.{type}({text})"


def wrapped(type: ir.Type, text: str) -> str:
    if type.is_float:
        return text
    mask = type.high - type.low
    return f"(({text}) + {-type.low} & {mask}) - {-type.low}" if type.low else f"({text}) & {mask}"


def exact(value: ir.Value, operands: Sequence[str]) -> str:
    """What an integer operation gives before it is wrapped."""
    return _WRAPPED[value.op].format(*operands, type=value.type)


def expression(value: ir.Value, operands: Sequence[str]) -> str:
    type, source, first = value.type, value.args[0].type, operands[0]
    match value.op:
        case "not" if type is ir.BOOL:
            return f"not {first}"
        case "min" | "max" if type.is_float:
            return f"np.{value.op}imum({first}, {operands[1]})"
        case "cast" if type.is_float:
            return f"np.{type}({to_numpy(source, first)})"
        case "cast" if source.is_float:
            return _PLAIN["to_integer"].format(first, type=type)
        case "cast":
            return wrapped(type, f"int({first})")
        case "bitcast":
            return from_python(type, f"{to_numpy(source, first)}.view(np.{type})")
        case "maths":
            name, result = value.data
            given = ", ".join(
                to_numpy(arg.type, text) for arg, text in zip(value.args, operands, strict=True)
            )
            call = f"maths({name!r}, {source.bits})({given})"
            return from_python(type, f"{call}[{result:d}]" if name == "frexp" else call)
        case op if op in _WRAPPED:
            return wrapped(type, exact(value, operands))
    return _PLAIN[value.op].format(*operands, type=type)

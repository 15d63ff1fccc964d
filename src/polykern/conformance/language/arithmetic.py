"""Every type of number, conversions, and the maths library."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import polykern as pk
from polykern.compiler.signature import named_dtype
from polykern.conformance.language.example import Example, apply, as_in_python, pairs

Results = tuple[Any, ...]

_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def _logic(a: Any, b: Any) -> Results:
    return a & b, a | b, a ^ b, not a, a and b, a or b, a < b


def _integer_operations(a: Any, b: Any) -> Results:
    divisor = b | 1
    arithmetic = a + b, a - b, a * b, a // divisor, a % divisor, abs(a), min(a, b), max(a, b)
    bits = a & b, a ^ ~b, a << (b & 7), a >> (b & 7), pk.popcount(a), pk.clz(a), pk.mulhi(a, b)
    return (*arithmetic, *bits, a < b, a == b)


def _integers(name: str) -> Example:
    low, high = int(np.iinfo(name).min), int(np.iinfo(name).max)
    values = sorted(v for v in {low, -7, -2, 0, 2, 7, high // 3, high} if v >= low)
    return as_in_python(_integer_operations, pairs(values, values, name))


def _float_operations(a: Any, b: Any) -> Results:
    return a + b, a - b, a * b, a / b, a * b + a, -a, abs(a), np.sqrt(a), np.floor(a), a if a < b else b


def _floats(name: str) -> Example:
    smallest = {"float16": 2.0**-24, "bfloat16": 2.0**-133, "float32": 2.0**-149, "float64": 2.0**-1074}
    values = 0.0, -0.0, smallest[name], 0.1, -2.5, 7, 60000, math.inf, math.nan
    return as_in_python(_float_operations, pairs(values, values, named_dtype(name)))


def _complex_operations(a: Any, b: Any) -> Results:
    return a + b, a - b, a * b, a / b, a.conjugate() * a.real, np.sqrt(a), np.exp(b)


def _complex(name: str) -> Example:
    values = 1 + 2j, -0.5 + 0.25j, 3 - 1j, -2j
    return as_in_python(_complex_operations, pairs(values, values, name), ulp=8)


def _python_integers(a: Any, b: Any) -> Results:
    m, n = int(a), int(b)
    return m * n, m // n, m % n, -m >> 3, (m * 0x9E3779B97F4A7C15) & 0xFFFFFFFF, m < np.uint64(2**63 + 5)


def _saturating(a: Any, b: Any) -> Results:
    return np.int8(a), np.uint16(a), np.int32(a), np.uint32(a), np.int64(a)


def _saturation() -> Example:
    values = math.nan, -math.inf, -1e30, -200.5, -0.9, 0.9, 200.5, 7e4, 2.0**31, 2.0**63, math.inf
    limits = [np.iinfo(name) for name in ("int8", "uint16", "int32", "uint32", "int64")]
    expected = [[0 if v != v else int(min(max(v, to.min), to.max)) for to in limits] for v in values]
    arguments = np.zeros(np.shape(expected), np.int64), pairs(values, [0], np.float32), _saturating
    return Example(apply, (len(values),), arguments, {0: expected})


def _conversions(a: Any, b: Any) -> Results:
    single = np.float32(a)
    widths = np.int8(a), np.uint16(a), np.int32(a), np.uint32(a)
    return (*widths, pk.bitcast(single, np.int32), pk.bitcast(np.float32(np.uint64(a)), np.int32))


def _rounding(a: Any, b: Any) -> Results:
    return round(a), math.floor(a), math.ceil(a), int(a), np.int32(a // b), np.int32(a % b * 4)


def _elementary(a: Any, b: Any) -> Results:
    return np.exp(a), np.expm1(a), np.log(b), np.log1p(b), b**a, np.sinh(a), np.tanh(a), np.cbrt(a)


def _trigonometric(a: Any, b: Any) -> Results:
    return np.sin(b), np.cos(b), np.tan(a), np.arctan2(a, b), np.arcsin(a / 8), np.hypot(a, b), math.erf(a)


def _maths(function: Callable[[Any, Any], Results], name: str) -> Example:
    """The library's 4 ULP, and one for the reference."""
    return as_in_python(function, pairs([-5.5, -1e-3, 0, 0.3, 2], [1e-4, 0.7, 3, 12345.678], name), ulp=5)


def _random(seed: Any, counter: Any) -> Results:
    uniform, normal = pk.random(seed, counter), pk.random_normal(seed, counter)
    return (*pk.random_bits(seed, counter), pk.bitcast(uniform, np.uint32), pk.bitcast(normal, np.uint32))


@pk.kernel
def _scalars(whole: Any, real: Any, values: Any) -> None:
    whole[0], whole[1], whole[2], whole[3] = values[0], values[1], values[2], values[3] - 2**63
    real[0], real[1], real[2], real[3] = values[4], values[5], values[6], values[7].imag


def _scalar_arguments() -> Example:
    whole = True, np.int8(-3), -(2**62), np.uint64(2**63 + 5)
    real = 0.1, np.float16(1.5), np.float32(-2.5), np.complex64(1 - 4j)
    arguments = np.zeros(4, np.int64), np.zeros(4, np.float32), (*whole, *real)
    return Example(_scalars, (1,), arguments, {0: [1, -3, -(2**62), 5], 1: [0.1, 1.5, -2.5, -4]})


_WIDE = -(2**63), -(2**40) - 1, -129, 0, 2**24 + 1, 2**32 + 7, 2**63 - 1

EXAMPLES: dict[str, Callable[[], Example]] = {
    "bool": lambda: as_in_python(_logic, pairs([0, 1], [0, 1], bool)),
    **{name: partial(_integers, name) for name in _INTEGERS},
    **{name: partial(_floats, name) for name in _FLOATS},
    **{name: partial(_complex, name) for name in ("complex64", "complex128")},
    "Python ints": lambda: as_in_python(
        _python_integers, pairs([-(2**31), -7, 0, 7, 2**31 - 1], [-2, 2, 2**31 - 1], np.int32), np.int64
    ),
    "scalar arguments": _scalar_arguments,
    "conversions": lambda: as_in_python(_conversions, pairs(_WIDE, [0], np.int64)),
    "saturation": _saturation,
    "rounding": lambda: as_in_python(
        _rounding, pairs([-2.5, -1.5, -0.25, 0.5, 1.5, 7.75], [-2, 0.5], np.float32), np.int64
    ),
    **{f"elementary {name}": partial(_maths, _elementary, name) for name in _FLOATS[2:]},
    **{f"trigonometric {name}": partial(_maths, _trigonometric, name) for name in _FLOATS[2:]},
    "random": lambda: as_in_python(_random, pairs([0, 2**40 + 1], range(5), np.int64), np.uint32),
}

"""The `cmath` module. Its functions keep a NumPy number's precision, as those of `math` do."""

from __future__ import annotations

import cmath
from collections.abc import Callable
from functools import partial
from typing import Any

from polykern.compiler.frontend import arithmetic, complex_numbers
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.functions import math_module
from polykern.compiler.frontend.functions.python_builtins import python_float
from polykern.compiler.frontend.numbers import any_kind_of, truth
from polykern.compiler.frontend.values import Complex, Operand, Tuple, weak


def _apply(name: str, context: Context, z: Operand, /) -> Operand:
    z = python_float(context, z) if any_kind_of(context, z).type.kind in "biu" else z
    return complex_numbers.apply(context, name, *complex_numbers.as_complex(context, z))


def _test(name: str, context: Context, z: Operand, /) -> Operand:
    return weak(truth(context, _apply(name, context, z)))


def _log(context: Context, z: Operand, base: Operand | None = None, /) -> Operand:
    result = _apply("log", context, z)
    return (
        result
        if base is None
        else arithmetic.binary(context, "truediv", result, _apply("log", context, base))
    )


def _rect(context: Context, r: Operand, phi: Operand, /) -> Operand:
    kind, (radius, angle) = math_module.as_floats(context, (r, phi))
    builder = context.builder
    real, imag = (builder.binary("mul", radius, arithmetic.maths(context, f, angle)) for f in ("cos", "sin"))
    on_axis = builder.binary("mul", angle, builder.binary("copysign", 1, radius))  # even if that is infinite
    return Complex(real, builder.select(builder.compare("eq", angle, 0), on_axis, imag), kind.weak)


HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{getattr(cmath, name): partial(_apply, name) for name in (*complex_numbers.FUNCTIONS, "phase")},
    **{getattr(cmath, name): partial(_test, name) for name in ("isnan", "isinf", "isfinite")},
    cmath.log: _log,
    cmath.polar: lambda context, z, /: Tuple((_apply("magnitude", context, z), _apply("phase", context, z))),
    cmath.rect: _rect,
}

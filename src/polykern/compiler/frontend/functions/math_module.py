"""The `math` module. Its functions keep a NumPy float's type, and give Python floats for other numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from polykern.compiler import ir
from polykern.compiler.frontend import arithmetic, prelude
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.functions import float_functions
from polykern.compiler.frontend.functions.python_builtins import python_float, to_int
from polykern.compiler.frontend.iteration import items_of
from polykern.compiler.frontend.numbers import Kind, as_integer, kind_of, promote, rounded, unchecked
from polykern.compiler.frontend.values import ONE, ZERO, Known, Number, Operand, Tuple, describe, weak
from polykern.spec import FaultKind

_UNARY = """
    sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    erf erfc gamma lgamma fabs degrees radians isnan isinf isfinite
"""
_USUAL_TOLERANCE = Known(1e-9)
_BINARY = "pow atan2 copysign fmod remainder nextafter"


def folds(function: object) -> bool:
    return getattr(function, "__self__", None) is math and function not in (
        math.factorial,
        math.comb,
        math.perm,
    )


def _float_kind(context: Context, operands: Sequence[Operand]) -> Kind:
    kinds = [kind for operand in operands if (kind := kind_of(context, operand)).type.is_float]
    return promote(context, [*kinds, Kind(context.float_type, weak=True)])


def as_floats(context: Context, operands: Sequence[Operand]) -> tuple[Kind, list[ir.Value]]:
    kind = _float_kind(context, operands)
    return kind, [unchecked(context, operand, kind.type) for operand in operands]


def apply(name: str, context: Context, *operands: Operand) -> Operand:
    result = float_functions.apply(context, name, _float_kind(context, operands), *operands)
    return weak(result.value) if isinstance(result, Number) and result.value.type is ir.BOOL else result


def _unary(name: str, context: Context, x: Operand, /) -> Operand:
    return apply(name, context, x)


def _binary(name: str, context: Context, x: Operand, y: Operand, /) -> Operand:
    return apply(name, context, x, y)


def _log(context: Context, x: Operand, base: Operand | None = None, /) -> Operand:
    if base is None:
        return apply("log", context, x)
    kind, values = as_floats(context, (x, base))
    logarithms = (arithmetic.maths(context, "log", value) for value in values)
    return rounded(context, context.builder.binary("divide", *logarithms), kind)


def _hypot(context: Context, first: Operand, /, *rest: Operand) -> Operand:
    return reduce(partial(apply, "hypot", context), rest, first if rest else apply("fabs", context, first))


def _dist(context: Context, p: Operand, q: Operand, /) -> Operand:
    first, second = items_of(context, p), items_of(context, q)
    if len(first) != len(second) or not first:
        context.fail("both points must have the same number of dimensions")
    pairs = (as_floats(context, pair) for pair in zip(first, second, strict=True))
    return _hypot(
        context, *(rounded(context, context.builder.binary("sub", *values), kind) for kind, values in pairs)
    )


def _rounded(op: str, context: Context, x: Operand, /) -> Operand:
    return to_int(context, x, rounding=op)


def _ldexp(context: Context, x: Operand, i: Operand, /) -> Operand:
    kind, (value,) = as_floats(context, (x,))
    return rounded(
        context, float_functions.ldexp(context, value, as_integer(context, i, "the exponent")), kind
    )


def _frexp(context: Context, x: Operand, /) -> Operand:
    kind, (value,) = as_floats(context, (x,))
    fraction, exponent = float_functions.frexp(context, value)
    return Tuple((rounded(context, fraction, kind), weak(context.builder.cast(exponent, ir.I64))))


def _modf(context: Context, x: Operand, /) -> Operand:
    kind, (value,) = as_floats(context, (x,))
    return Tuple(tuple(rounded(context, part, kind) for part in float_functions.modf(context, value)))


def _python_int(context: Context, operand: Operand) -> Operand:
    if kind_of(context, operand).type.is_float:
        context.fail(f"expected an integer here, not {describe(operand)}")
    return to_int(context, operand)


def _on_integers(
    function: Callable[..., Any], start: Operand, context: Context, /, *integers: Operand
) -> Operand:
    return reduce(partial(context.call, function), (_python_int(context, n) for n in integers), start)


def _natural(context: Context, operand: Operand) -> Operand:
    value = as_integer(context, operand, "the argument")
    context.check(
        context.builder.compare("ge", value, 0),
        FaultKind.VALUE,
        "expected a number that is not negative, not ",
        value,
    )
    return weak(value)


def _on_naturals(function: Callable[..., Any], context: Context, /, *integers: Operand) -> Operand:
    return context.call(function, *(_natural(context, n) for n in integers))


def _isclose(
    context: Context, a: Operand, b: Operand, *, rel_tol: Operand = _USUAL_TOLERANCE, abs_tol: Operand = ZERO
) -> Operand:
    numbers = (python_float(context, operand) for operand in (a, b, rel_tol, abs_tol))
    return weak(unchecked(context, context.call(prelude.is_close, *numbers), ir.BOOL))


def _ulp(context: Context, x: Operand, /) -> Operand:
    return context.call(prelude.ulp, apply("fabs", context, x))


def _fsum(context: Context, iterable: Operand, /) -> Operand:
    numbers = Tuple(tuple(python_float(context, item) for item in items_of(context, iterable)))
    return python_float(context, context.call(prelude.exact_total, numbers))


def _prod(context: Context, iterable: Operand, /, *, start: Operand = ONE) -> Operand:
    return reduce(partial(arithmetic.binary, context, "mul"), items_of(context, iterable), start)


HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{getattr(math, name): partial(_unary, name) for name in _UNARY.split()},
    **{getattr(math, name): partial(_binary, name) for name in _BINARY.split()},
    **{getattr(math, name): partial(_rounded, name) for name in ("floor", "ceil", "trunc")},
    math.log: _log,
    math.hypot: _hypot,
    math.dist: _dist,
    math.ldexp: _ldexp,
    math.frexp: _frexp,
    math.modf: _modf,
    math.isclose: _isclose,
    math.prod: _prod,
    math.fsum: _fsum,
    math.ulp: _ulp,
    math.gcd: partial(_on_integers, prelude.greatest_common_divisor, ZERO),
    math.lcm: partial(_on_integers, prelude.least_common_multiple, ONE),
    math.isqrt: partial(_on_naturals, prelude.isqrt),
    math.factorial: partial(_on_naturals, prelude.factorial),
    math.perm: partial(_on_naturals, prelude.perm),
    math.comb: partial(_on_naturals, prelude.comb),
}
if hasattr(math, "fma"):
    HANDLERS[math.fma] = lambda context, x, y, z, /: apply("fma", context, x, y, z)
if hasattr(math, "sumprod"):
    HANDLERS[math.sumprod] = lambda context, p, q, /: context.call(
        prelude.sum_of_products, Tuple(items_of(context, p)), Tuple(items_of(context, q))
    )

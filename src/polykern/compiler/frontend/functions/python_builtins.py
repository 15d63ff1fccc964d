"""Python's built-in functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from polykern.compiler import ir
from polykern.compiler.frontend import arithmetic, prelude
from polykern.compiler.frontend.comparisons import compare
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.iteration import items_of
from polykern.compiler.frontend.merging import choose, unify
from polykern.compiler.frontend.numbers import (
    LARGE_INT,
    TOO_LARGE,
    Kind,
    as_integer,
    as_large,
    kind_of,
    kind_or_none,
    promote,
    truth,
    unchecked,
)
from polykern.compiler.frontend.values import (
    NONE,
    ONE,
    ZERO,
    Known,
    Operand,
    Range,
    Tuple,
    View,
    Zip,
    describe,
    weak,
)
from polykern.spec import FaultKind


def to_int(context: Context, number: Operand = ZERO, /, *, rounding: str = "") -> Operand:
    """`int(number)`, after the IR operation `rounding` if it is a float."""
    builder, kind = context.builder, kind_of(context, number)
    if not kind.type.is_float:
        return as_large(context, number) if kind.type is ir.U64 else weak(unchecked(context, number, ir.I64))
    value = unchecked(context, number, kind.type)
    if rounding:
        value = builder.unary(rounding, value)
    site = context.site(
        FaultKind.OVERFLOW, f"cannot convert this float to an integer: it is infinite, or {TOO_LARGE}"
    )[0]
    context.check(builder.compare("eq", value, value), FaultKind.VALUE, "cannot convert float NaN to integer")
    fits = builder.and_(builder.compare("ge", value, -(2.0**63)), builder.compare("lt", value, 2.0**63))
    builder.emit("check", ir.VOID, (fits,), site)
    return weak(builder.emit("to_integer", ir.I64, (value,)))


def _float(context: Context, number: Operand = ZERO, /) -> Operand:
    return weak(unchecked(context, number, context.float_type))


def _bool(context: Context, operand: Operand = ZERO, /) -> Operand:
    return weak(truth(context, operand))


def _round(context: Context, number: Operand, ndigits: Operand = NONE) -> Operand:
    if not (isinstance(ndigits, Known) and ndigits.object is None):
        context.fail(
            "round() to a number of digits is not supported in kernels: write np.rint(x * 100) / 100"
        )
    return to_int(context, number, rounding="rint")


def _divmod(context: Context, a: Operand, b: Operand, /) -> Operand:
    return Tuple((arithmetic.binary(context, "floordiv", a, b), arithmetic.binary(context, "mod", a, b)))


def _extreme(name: str, context: Context, first: Operand, /, *rest: Operand) -> Operand:
    """Python's `min` and `max` keep the earlier of two numbers unless the later one beats it."""
    operands = (first, *rest) if rest else items_of(context, first)
    if not operands:
        context.fail(f"{name}() needs at least one number")

    def better(best: Operand, candidate: Operand) -> Operand:
        form = unify(context, (best, candidate))
        is_plain = isinstance(form, Kind) and form != LARGE_INT and form.type is not ir.BOOL
        if isinstance(form, Kind) and is_plain and all(_is_as(context, o, form) for o in (best, candidate)):
            old, new = (unchecked(context, operand, form.type) for operand in (best, candidate))
            if form.type.is_integer:
                return form.number(context.builder.binary(name, old, new))
            wins = context.builder.compare("lt" if name == "min" else "gt", new, old)
            return form.number(context.builder.select(wins, new, old))
        wins = truth(context, compare(context, "lt" if name == "min" else "gt", candidate, best))
        return choose(context, wins, lambda: candidate, lambda: best)

    return reduce(better, operands)


def _is_as(context: Context, operand: Operand, kind: Kind) -> bool:
    """Whether a number can be compared and chosen as this kind with no check."""
    own = kind_of(context, operand)
    return own == kind or (isinstance(operand, Known) and promote(context, (own, kind)) == kind)


def _len(context: Context, operand: Operand, /) -> Operand:
    match operand:
        case Tuple(items):
            return Known(len(items))
        case View() if operand.shape:
            return weak(operand.shape[0])
        case Range():
            return context.call(prelude.range_length, *map(weak, operand))
    context.fail(f"{describe(operand)} has no length")


def _range(context: Context, first: Operand, stop: Operand | None = None, step: Operand = ONE, /) -> Operand:
    ends = (ZERO, first, step) if stop is None else (first, stop, step)
    result = Range(*(as_integer(context, end, "an argument of range()") for end in ends))
    context.check(
        context.builder.compare("ne", result.step, 0), FaultKind.VALUE, "range() step must not be zero"
    )
    return result


def _enumerate(context: Context, iterable: Operand, start: Operand = ZERO) -> Operand:
    return Zip((_range(context, start, Known(ir.I64.high)), iterable))


def _zip(context: Context, *iterables: Operand, strict: Operand = ZERO) -> Operand:
    if (is_strict := truth(context, strict)) is not ir.FALSE:
        lengths = [_len(context, iterable) for iterable in iterables]
        for length in lengths[1:]:
            same = context.builder.or_(
                context.builder.not_(is_strict), truth(context, compare(context, "eq", length, lengths[0]))
            )
            context.check(same, FaultKind.VALUE, "the arguments of zip() differ in length")
    return Zip(iterables)


def _reversed(context: Context, sequence: Operand, /) -> Operand:
    if isinstance(sequence, Tuple):
        return Tuple(sequence.items[::-1])
    if not isinstance(sequence, Range):
        context.fail(f"reversed() takes a range or a tuple in kernels, not {describe(sequence)}: use [::-1]")
    start, _, step = map(weak, sequence)
    before = arithmetic.binary(context, "sub", start, step)
    last = arithmetic.binary(
        context, "add", before, arithmetic.binary(context, "mul", _len(context, sequence), step)
    )
    return _range(context, last, before, arithmetic.unary(context, "neg", step))


def _sum(context: Context, iterable: Operand, /, start: Operand = ZERO) -> Operand:
    return reduce(partial(arithmetic.binary, context, "add"), items_of(context, iterable), start)


def _any_or_all(op: str, context: Context, iterable: Operand, /) -> Operand:
    truths = (truth(context, item) for item in items_of(context, iterable))
    return weak(reduce(partial(context.builder.binary, op), truths, ir.constant(ir.BOOL, op == "and")))


def _type(context: Context, operand: Operand, /) -> Known:
    if isinstance(operand, Known | Tuple):
        return Known(type(operand.object) if isinstance(operand, Known) else operand.cls)
    kind = kind_or_none(context, operand) or context.fail(f"the type of {describe(operand)} is not available")
    return Known({"b": bool, "f": float}.get(kind.type.kind, int) if kind.weak else kind.type.dtype.type)


def _breakpoint(context: Context) -> Operand:
    context.breakpoint = context.breakpoint or context.location()
    return NONE


HANDLERS: dict[Any, Callable[..., Operand]] = {
    abs: lambda context, number, /: arithmetic.unary(context, "abs", number),
    all: partial(_any_or_all, "and"),
    any: partial(_any_or_all, "or"),
    bool: _bool,
    breakpoint: _breakpoint,
    divmod: _divmod,
    enumerate: _enumerate,
    float: _float,
    int: lambda context, number=ZERO, /: to_int(context, number),
    len: _len,
    max: partial(_extreme, "max"),
    min: partial(_extreme, "min"),
    pow: lambda context, base, exp: arithmetic.binary(context, "pow", base, exp),
    range: _range,
    reversed: _reversed,
    round: _round,
    sum: _sum,
    tuple: lambda context, iterable, /: Tuple(items_of(context, iterable)),
    type: _type,
    zip: _zip,
}
FOLDED = (float, int, min, max, round, ord)

"""Python's built-in functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import (
    arithmetic,
    array_prelude,
    complex_numbers,
    computed,
    names,
    operators,
    prelude,
)
from polykern.compiler.frontend.comparisons import compare
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import COMPLEX, NarrowType
from polykern.compiler.frontend.forms import unify
from polykern.compiler.frontend.functions import numpy_composites
from polykern.compiler.frontend.iteration import MAX_UNROLLED_ITEMS, items_of, iterator
from polykern.compiler.frontend.merging import choose
from polykern.compiler.frontend.numbers import (
    LARGE_INT,
    PYTHON_BOOL,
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
    AnyArray,
    Computed,
    Known,
    Operand,
    Range,
    Tile,
    Tuple,
    View,
    describe,
    is_none,
    is_record,
    is_string,
    weak,
)
from polykern.compiler.printing import Record
from polykern.spec import FaultKind

_SEQUENCE_METHODS = "__reversed__", "__len__", "__getitem__"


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


def python_float(context: Context, number: Operand = ZERO, /) -> Operand:
    return weak(unchecked(context, number, context.float_type))


def _complex(context: Context, real: Operand = ZERO, imag: Operand | None = None) -> Operand:
    return complex_numbers.construct(context, Kind(COMPLEX[context.float_type], weak=True), real, imag)


def _index(context: Context, number: Operand, /) -> Operand:
    if not ((kind := kind_of(context, number)).type.is_integer or kind == PYTHON_BOOL):
        context.fail(f"expected an integer here, not {describe(number)}")
    return to_int(context, number)


def _bool(context: Context, operand: Operand = ZERO, /) -> Operand:
    return weak(truth(context, operand))


def _round(context: Context, number: Operand, ndigits: Operand = NONE) -> Operand:
    kind = kind_of(context, number)
    if is_none(ndigits):
        return to_int(context, number, rounding="rint")
    if not kind.weak:
        return numpy_composites.round_to(context, number, ndigits)
    if kind.type.is_float:
        digits = numpy_composites.digits_of(context, ndigits, int(kind.type.precision / math.log2(5)))
        return python_float(context, context.call(prelude.round_exactly, number, Known(digits)))
    digits = numpy_composites.digits_of(context, ndigits)
    return context.call(prelude.round_to_multiple, to_int(context, number), Known(10 ** max(-digits, 0)))


def _divmod(context: Context, a: Operand, b: Operand, /) -> Operand:
    return Tuple((arithmetic.binary(context, "floordiv", a, b), arithmetic.binary(context, "mod", a, b)))


def _power(context: Context, base: Operand, exp: Operand, mod: Operand = NONE) -> Operand:
    if is_none(mod):
        return arithmetic.binary(context, "pow", base, exp)
    if not all((kind := kind_of(context, o)).weak and not kind.type.is_float for o in (base, exp, mod)):
        context.fail("pow() with a modulus takes Python ints: convert each argument with int()")
    context.check(truth(context, mod), FaultKind.VALUE, "the modulus of pow() cannot be 0")
    is_natural = truth(context, compare(context, "ge", exp, ZERO))
    context.check(is_natural, FaultKind.VALUE, "with a modulus, the exponent of pow() cannot be negative")
    return context.call(prelude.modular_power, base, exp, mod)


def _is_long_row(context: Context, operand: Operand) -> bool:
    """Whether it is a 1-d array that takes a loop, since its items cannot all be listed when compiling."""
    if not (isinstance(operand, AnyArray) and len(operand.shape) == 1):
        return False
    computed.require_fresh(context, operand)
    return operand.shape[0].op != "constant" or operand.shape[0].data > MAX_UNROLLED_ITEMS


def _extreme(name: str, context: Context, first: Operand, /, *rest: Operand) -> Operand:
    """Python's `min` and `max` keep the earlier of two numbers unless the later one beats it."""
    if not rest and _is_long_row(context, first):
        assert isinstance(first, AnyArray)
        has_items = context.builder.compare("gt", first.shape[0], 0)
        context.check(has_items, FaultKind.VALUE, f"{name}() of an empty array")
        return context.call(prelude.extreme_of, first, Known(min if name == "min" else max))
    operands = (first, *rest) if rest else items_of(context, first)
    if not operands:
        context.fail(f"{name}() needs at least one number")

    def better(best: Operand, candidate: Operand) -> Operand:
        form = unify(context, (best, candidate))
        is_plain = isinstance(form, Kind) and form != LARGE_INT and form.type is not ir.BOOL
        if (
            isinstance(form, Kind)
            and is_plain
            and not isinstance(form.type, NarrowType)
            and all(_is_as(context, o, form) for o in (best, candidate))
        ):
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
            return context.own_method(operand, "__len__") or Known(len(items))
        case View() | Computed() if operand.shape:
            return weak(operand.shape[0])
        case Tile():
            return Known(operand.shape[0])
        case View() if is_record(operand):
            return Known(len(operand.dtype.names or ()))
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
    return iterator(context, _range(context, start, Known(ir.I64.high)), iterable)


def _zip(context: Context, *iterables: Operand, strict: Operand = ZERO) -> Operand:
    if (is_strict := truth(context, strict)) is not ir.FALSE:
        lengths = [_len(context, iterable) for iterable in iterables]
        for length in lengths[1:]:
            same = context.builder.or_(
                context.builder.not_(is_strict), truth(context, compare(context, "eq", length, lengths[0]))
            )
            context.check(same, FaultKind.VALUE, "the arguments of zip() differ in length")
    return iterator(context, *iterables)


def _reversed(context: Context, sequence: Operand, /) -> Operand:
    if isinstance(sequence, Tuple):
        if any(
            context.class_attribute(sequence.cls, n) != getattr(tuple, n, None) for n in _SEQUENCE_METHODS
        ):
            context.fail(f"{sequence.cls.__name__} is a sequence of its own making: loop over a range")
        return iterator(context, Tuple(sequence.items[::-1]), is_bare=True)
    if isinstance(sequence, AnyArray) and sequence.shape:
        computed.require_fresh(context, sequence)
        return iterator(context, context.call(array_prelude.backwards, sequence), is_bare=True)
    if not isinstance(sequence, Range):
        context.fail(f"reversed() takes a range, a tuple or an array, not {describe(sequence)}")
    start, _, step = map(weak, sequence)
    before = arithmetic.binary(context, "sub", start, step)
    last = arithmetic.binary(
        context, "add", before, arithmetic.binary(context, "mul", _len(context, sequence), step)
    )
    return iterator(
        context, _range(context, last, before, arithmetic.unary(context, "neg", step)), is_bare=True
    )


def _sum(context: Context, iterable: Operand, /, start: Operand = ZERO) -> Operand:
    if _is_long_row(context, iterable):
        return context.call(prelude.sum_of, iterable, start)
    return reduce(partial(operators.binary, context, "add"), items_of(context, iterable), start)


def _any_or_all(op: str, context: Context, iterable: Operand, /) -> Operand:
    if _is_long_row(context, iterable):
        return context.call(prelude.holds_for, iterable, Known(op == "or"))
    truths = (truth(context, item) for item in items_of(context, iterable))
    return weak(reduce(partial(context.builder.binary, op), truths, ir.constant(ir.BOOL, op == "and")))


def _type(context: Context, operand: Operand, /) -> Known:
    if isinstance(operand, Tuple) and issubclass(operand.cls, Record):
        return Known(np.void if operand.cls.dtype.names else np.ndarray)
    if isinstance(operand, Known | Tuple):
        return Known(type(operand.object) if isinstance(operand, Known) else operand.cls)
    if isinstance(operand, AnyArray):
        return Known(np.void if is_record(operand) else np.ndarray)
    if isinstance(operand, Range) or is_string(operand):
        return Known(range if isinstance(operand, Range) else str)
    kind = kind_or_none(context, operand) or context.fail(f"the type of {describe(operand)} is not available")
    return Known(kind.cls)


def _isinstance(context: Context, operand: Operand, classes: Operand, /) -> Known:
    if isinstance(classes, Tuple):
        return Known(any(_isinstance(context, operand, cls).object for cls in classes.items))
    try:
        return Known(issubclass(_type(context, operand).object, getattr(classes, "object", None)))  # type: ignore[arg-type]
    except TypeError:
        context.fail(f"isinstance() takes a class or a tuple of classes, not {describe(classes)}")


def _getattr(context: Context, owner: Operand, name: Operand, /) -> Operand:
    if not (isinstance(name, Known) and isinstance(name.object, str)):
        context.fail("the name that getattr() takes must be a string that is known when compiling")
    return names.attribute(context, owner, name.object)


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
    float: python_float,
    complex: _complex,
    getattr: _getattr,
    isinstance: _isinstance,
    operator.index: _index,
    int: lambda context, number=ZERO, /: to_int(context, number),
    len: _len,
    max: partial(_extreme, "max"),
    min: partial(_extreme, "min"),
    pow: _power,
    range: _range,
    reversed: _reversed,
    round: _round,
    sum: _sum,
    tuple: lambda context, iterable, /: Tuple(items_of(context, iterable)),
    type: _type,
    zip: _zip,
}
FOLDED = (complex, float, int, min, max, round, ord)

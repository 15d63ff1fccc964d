"""The one type that a variable takes where paths meet, and how each path's value becomes it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.comparisons import bounds_of, compare, is_small, type_holding
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import COMPLEX, is_complex, part_types
from polykern.compiler.frontend.numbers import (
    LARGE_INT,
    Kind,
    any_kind_of,
    as_large,
    fits,
    kind_of,
    kind_or_none,
    out_of_range,
    parts_of,
    promote,
    truth,
    unchecked,
)
from polykern.compiler.frontend.values import (
    Closure,
    Computed,
    Known,
    LargeInt,
    Number,
    OneOf,
    Operand,
    Range,
    Tile,
    Tuple,
    Unusable,
    View,
    describe,
)
from polykern.compiler.signature import ConstType


class Fixed(NamedTuple):
    """The same on every path, so that nothing has to be passed at run time."""

    operand: Known | Closure | Unusable
    key: object


class TupleForm(NamedTuple):
    cls: type[tuple[Any, ...]]
    items: tuple[Form, ...]


class ViewForm(NamedTuple):
    buffers: tuple[ir.Buffer, ...]
    ndim: int
    dtype: np.dtype[Any]
    unit: int
    is_whole: bool


class TileForm(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]


class StringForm(NamedTuple):
    strings: tuple[str, ...]


Form: TypeAlias = Kind | Fixed | TupleForm | ViewForm | TileForm | StringForm | type[Range]
"""The type of a merged variable."""


def unify(context: Context, operands: Sequence[Operand], *, may_change: bool = False) -> Form:
    """The form that holds all these. With `may_change`, a known number does not stay known."""
    first = operands[0]
    for operand in operands:
        if isinstance(operand, Unusable):
            return Fixed(operand, None)
    kinds = [kind_or_none(context, operand) for operand in operands]
    if isinstance(first, Known | Closure) and not (may_change and kinds[0]):
        keys = set(map(_identity, operands))
        if len(keys) == 1 and None not in keys:
            return Fixed(first, keys.pop())
    if all(kinds):
        return _unify_numbers(context, operands)
    tuples = [o for o in operands if isinstance(o, Tuple)]
    if len(tuples) == len(operands) and len({(t.cls, len(t.items)) for t in tuples}) == 1:
        columns = zip(*(t.items for t in tuples), strict=True)
        items = tuple(unify(context, column, may_change=may_change) for column in columns)
        spoilt = (item for item in items if isinstance(item, Fixed) and isinstance(item.operand, Unusable))
        return next(spoilt, TupleForm(tuples[0].cls, items))
    views = [o for o in operands if isinstance(o, View)]
    if len(views) == len(operands) and len({(v.dtype, len(v.shape)) for v in views}) == 1:
        buffers = tuple(dict.fromkeys(buffer for view in views for buffer in view.buffers))
        unit = math.gcd(*(view.unit for view in views))
        return ViewForm(buffers, len(views[0].shape), views[0].dtype, unit, all(v.is_whole for v in views))
    tiles = [TileForm(kind_of(context, o.element), o.shape) for o in operands if isinstance(o, Tile)]
    if len(tiles) == len(operands) and len(set(tiles)) == 1:
        return tiles[0]
    if all(choices := [_as_one_of(operand).strings for operand in operands]):
        return StringForm(tuple(dict.fromkeys(string for strings in choices for string in strings)))
    if all(isinstance(operand, Range) for operand in operands):
        return Range
    seen = list(dict.fromkeys(map(describe, operands)))
    problem = (
        f"{seen[0]} on one path and {seen[1]} on another"
        if seen[1:]
        else f"{seen[0]} that depends on the path"
    )
    advice = "it must have one type when compiled"
    if any(isinstance(operand, Computed) for operand in operands):
        advice = "keep one array, and change it with += or `[:] =`"
    return Fixed(Unusable(f"is {problem}: {advice}"), None)


def _identity(operand: Operand) -> object:
    """What tells apart things that hold no run-time value; None for any other."""
    if isinstance(operand, Closure):
        defaults = tuple(map(_identity, operand.defaults.values()))
        return None if None in defaults else (operand.node, operand.frame, defaults)
    return ConstType(operand.object) if isinstance(operand, Known) else None


def _as_one_of(operand: Operand) -> OneOf:
    """The known strings that an operand may be: none, if it is anything else."""
    if isinstance(operand, OneOf):
        return operand
    strings = (operand.object,) if isinstance(operand, Known) and type(operand.object) is str else ()
    return OneOf(strings, ir.constant(ir.I64, 0))


def _unify_numbers(context: Context, operands: Sequence[Operand]) -> Kind:
    """NumPy's promotion, widened where that could not hold one of the integers."""
    kinds = [any_kind_of(context, operand) for operand in operands]
    kind = promote(context, kinds)
    # Whether a Python int of unknown size fits is checked when it gets there.
    settled = [
        bounds_of(context, operand)
        for operand, own in zip(operands, kinds, strict=True)
        if own.type.kind in "biu" and (isinstance(operand, Known) or not own.weak)
    ]
    if kind.type.kind in "fc" and any(own.type.kind in "fc" for own in kinds):
        real, widest = (
            (part_types(kind.type)[0], COMPLEX[ir.F64]) if is_complex(kind.type) else (kind.type, ir.F64)
        )
        known = [bounds[0] for bounds in settled if bounds[0] == bounds[1]]
        return kind if all(real.wrap(number) == number for number in known) else Kind(widest, kind.weak)
    if kind.weak or kind.type is ir.BOOL:
        return kind
    type = type_holding(min(low for low, _ in settled), max(high for _, high in settled), kind.type)
    return Kind(type) if type else LARGE_INT


def types_of(form: Form) -> list[ir.Type]:
    """The types of the values that carry a variable of this form."""
    match form:
        case Kind():
            return [ir.U64, ir.BOOL] if form == LARGE_INT else list(part_types(form.type))
        case TupleForm():
            return [type for item in form.items for type in types_of(item)]
        case ViewForm():
            return [ir.I64] * (2 + 2 * form.ndim)
        case TileForm():
            return types_of(form.kind)
        case StringForm():
            return [ir.I64]
        case Fixed():
            return []
    return [ir.I64] * 3


def flatten(context: Context, form: Form, operand: Operand) -> list[ir.Value]:
    """The values that carry an operand as this form."""
    if isinstance(form, Fixed):
        return []
    if isinstance(form, Kind):
        if form == LARGE_INT:
            return list(as_large(context, operand))
        if any_kind_of(context, operand).type.kind in "biu":
            real = part_types(form.type)[0] if is_complex(form.type) else form.type
            operand = Number(_keep_value(context, operand, real))
        return parts_of(context, operand, form.type)
    if isinstance(form, TupleForm) and isinstance(operand, Tuple):
        return [v for pair in zip(form.items, operand.items, strict=True) for v in flatten(context, *pair)]
    if isinstance(form, ViewForm) and isinstance(operand, View):
        view = in_units(context, operand, form.unit)
        choice = _renumbered(context, view.choice, view.buffers, form.buffers)
        return [choice, view.offset, *view.shape, *view.strides]
    if isinstance(form, TileForm) and isinstance(operand, Tile):
        return parts_of(context, operand.element, form.kind.type)
    if isinstance(form, StringForm):
        strings, choice = _as_one_of(operand)
        return [_renumbered(context, choice, strings, form.strings)]
    assert isinstance(operand, Range)
    return list(operand)


def _renumbered(
    context: Context, choice: ir.Value, own: Sequence[object], every: Sequence[object]
) -> ir.Value:
    """An index into some things, as an index into more of them."""
    if own == every[: len(own)]:
        return choice
    builder, result = context.builder, ir.constant(ir.I64, every.index(own[0]))
    for number, thing in enumerate(own[1:], 1):
        result = builder.select(builder.compare("eq", choice, number), every.index(thing), result)
    return result


def in_units(context: Context, view: View, unit: int) -> View:
    """The same view, counted in a unit that divides its own."""
    offset, *strides = (
        context.builder.binary("mul", n, view.unit // unit) for n in (view.offset, *view.strides)
    )
    return view._replace(offset=offset, strides=tuple(strides), unit=unit)


def _keep_value(context: Context, operand: Operand, type: ir.Type) -> ir.Value:
    """An integer as another type. One that would change faults instead, if the variable is used."""
    builder, value = context.builder, unchecked(context, operand, type)
    if type.holds(*bounds_of(context, operand)):
        return value
    if type.is_integer:
        same = fits(context, operand, type)
    elif isinstance(operand, Known):
        same = ir.constant(ir.BOOL, value.data == operand.object)
    else:
        back = Number(builder.cast(value, kind_of(context, operand).type))
        below_top = builder.compare("lt", value, back.value.type.high + 1)
        same = builder.and_(truth(context, compare(context, "eq", back, operand)), below_top)
        same = builder.or_(is_small(context, operand, type), same)
    hint = f", which this variable is on another path: convert it with np.{type}() or int()"
    return context.checked(value, same, *out_of_range(operand, type), hint)


def rebuild(form: Form, values: Iterator[ir.Value]) -> Operand:
    """The operand that the next values carry."""
    match form:
        case Kind():
            parts = [next(values) for _ in types_of(form)]
            return LargeInt(*parts) if form == LARGE_INT else form.number(*parts)
        case TileForm():
            return Tile(rebuild(form.kind, values), form.shape)
        case StringForm():
            return OneOf(form.strings, next(values))
        case Fixed():
            return form.operand
        case TupleForm():
            return Tuple(tuple(rebuild(item, values) for item in form.items), form.cls)
        case ViewForm():
            choice, offset, *rest = (next(values) for _ in types_of(form))
            return View(
                form.buffers,
                choice,
                offset,
                tuple(rest[: form.ndim]),
                tuple(rest[form.ndim :]),
                form.dtype,
                form.unit,
                form.is_whole,
            )
    return Range(next(values), next(values), next(values))


def merges_for(forms: Sequence[Form]) -> list[ir.Value]:
    return [ir.Value("merge", type) for form in forms for type in types_of(form)]

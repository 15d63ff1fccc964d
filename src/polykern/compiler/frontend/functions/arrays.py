"""NumPy's functions and methods of whole arrays: reductions, products, and making small arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from polykern.compiler.frontend import array_prelude, assignment, computed, elements, indexing
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.functions import tiles
from polykern.compiler.frontend.functions.numpy_scalars import as_dtype
from polykern.compiler.frontend.numbers import Kind, any_kind_of, kind_or_none, known_integer, promote
from polykern.compiler.frontend.values import (
    NONE,
    ONE,
    ZERO,
    AnyArray,
    Known,
    Operand,
    Tile,
    Tuple,
    View,
    describe,
    is_none,
    weak,
)
from polykern.language.groups import private_array
from polykern.spec import FaultKind

_LEFT = Known("left")
_ONLY_FUNCTIONS = "norm", "count_nonzero"

# For each reduction: its code, and the arguments that go before the array.
_REDUCTIONS: dict[str, tuple[Any, ...]] = {
    "sum": (array_prelude.total,),
    "prod": (array_prelude.product,),
    "mean": (array_prelude.mean,),
    "var": (array_prelude.variance,),
    "std": (array_prelude.deviation,),
    "norm": (array_prelude.norm,),
    "count_nonzero": (array_prelude.count_nonzero,),
    "min": (array_prelude.extreme, np.minimum),
    "max": (array_prelude.extreme, np.maximum),
    "argmin": (array_prelude.place_of_extreme, operator.lt),
    "argmax": (array_prelude.place_of_extreme, operator.gt),
    "any": (array_prelude.holds, np.logical_or, False),
    "all": (array_prelude.holds, np.logical_and, True),
}


def _as_array(context: Context, operand: Operand, name: str) -> AnyArray:
    array = _array(context, operand) if isinstance(operand, Tuple) else operand
    if not (isinstance(array, AnyArray) and computed.is_array(array)):
        context.fail(f"{name}() takes an array of numbers in a kernel, not {describe(operand)}")
    computed.require_fresh(context, array)
    return array


def _reduce(name: str, context: Context, a: Operand, axis: Operand = NONE, **options: Operand) -> Operand:
    if isinstance(a, Tile) and name in tiles.METHODS and options.keys() <= {"keepdims"}:
        return tiles.METHODS[name](context, a, axis, **options)
    array = _as_array(context, a, name)
    if unknown := sorted(options.keys() - ({"ddof"} if name in ("var", "std") else set())):
        context.fail(f"{name}() of {describe(a)} takes no {unknown[0]}= in a kernel")
    if not is_none(axis) and (array.shape[1:] or known_integer(context, axis, "an axis") not in (0, -1)):
        context.fail(f"in a kernel, {name}() makes one number of a whole array: index it, and give no axis")
    if name.endswith(("min", "max")):
        has_items = context.builder.compare("gt", indexing.size(context, array), 0)
        context.check(has_items, FaultKind.VALUE, f"{name}() of an empty array")
    function, *first = _REDUCTIONS[name]
    return context.call(function, *map(Known, first), array, *options.values())


def _norm(context: Context, x: Operand, *, axis: Operand = NONE) -> Operand:
    return _reduce("norm", context, x, axis)


def _cross(context: Context, a: Operand, b: Operand) -> Operand:
    left, right = (_as_array(context, operand, "cross") for operand in (a, b))
    if left.shape[1:] or right.shape[1:]:
        context.fail(f"in a kernel, cross() takes two 1-d arrays, not {describe(a)} and {describe(b)}")
    return context.call(array_prelude.cross, left, right)


def _product(context: Context, a: Operand, b: Operand, /) -> Operand:
    if isinstance(a, Tile) or isinstance(b, Tile):
        return tiles.multiply(context, a, b)
    left, right = (_as_array(context, operand, "dot") for operand in (a, b))
    outer = (*left.shape[:-1], *right.shape[1:])
    if left.shape[2:] or right.shape[2:] or any(n.op != "constant" or not n.data for n in outer):
        context.fail(
            f"the product of {describe(a)} and {describe(b)} would be an array whose shape is no constant: "
            "loop over the rows, copy them into np.zeros((3, 3)) or its like, or use pk.tile_matmul"
        )
    computed.require_length(context, left.shape[-1], right.shape[0])
    return context.call(array_prelude.matrix_product, left, right)


def _searchsorted(context: Context, a: Operand, v: Operand, side: Operand = _LEFT) -> Operand:
    array = _as_array(context, a, "searchsorted")
    if array.shape[1:] or not kind_or_none(context, v) or side not in (_LEFT, Known("right")):
        context.fail('in a kernel, searchsorted() takes a 1-d array, a number, and "left" or "right"')
    return context.call(array_prelude.place_in_order, array, v, Known(side != _LEFT))


# New arrays, which are private


def _numbers_in(context: Context, operand: Operand) -> Iterator[Kind]:
    if isinstance(operand, Tuple):
        for item in operand.items:
            yield from _numbers_in(context, item)
    else:
        yield Kind(any_kind_of(context, operand).type)


def _shape_of(context: Context, operand: Operand) -> tuple[Operand, ...]:
    if isinstance(operand, AnyArray):
        return tuple(map(weak, operand.shape))
    if not isinstance(operand, Tuple):
        return ()
    shapes = {_shape_of(context, item) for item in operand.items}
    if len(shapes) > 1:
        context.fail("the rows of an array must have one length")
    return Known(len(operand.items)), *next(iter(shapes), ())


def _full(context: Context, shape: Operand, fill_value: Operand, dtype: Operand = NONE) -> Operand:
    if is_none(dtype) and isinstance(fill_value, AnyArray):
        dtype = Known(fill_value.dtype)
    elif is_none(dtype):
        dtype = Known(
            promote(context, [*_numbers_in(context, fill_value)] or [Kind(context.float_type)]).type.dtype
        )
    array = context.call(private_array, shape, dtype)
    assert isinstance(array, View)
    if fill_value is not ZERO:
        assignment.assign(context, array, fill_value)
    return array


def _filled(number: Operand, context: Context, shape: Operand, dtype: Operand = NONE) -> Operand:
    return _full(context, shape, number, Known(context.float_type.dtype) if is_none(dtype) else dtype)


def _array(context: Context, object: Operand, dtype: Operand = NONE) -> Operand:
    if not isinstance(object, Tuple | AnyArray):
        context.fail(f"np.array() takes a tuple of numbers or an array in a kernel, not {describe(object)}")
    if isinstance(object, AnyArray) and computed.is_array(object) and not elements.is_short(object):
        return _astype(context, object, Known(object.dtype) if is_none(dtype) else dtype)
    if not is_none(dtype) and as_dtype(context, dtype).names:
        context.fail("np.array() makes no records in a kernel: use np.zeros, and assign to its elements")
    return _full(context, Tuple(_shape_of(context, object)), object, dtype)


def _astype(context: Context, array: AnyArray, dtype: Operand) -> Operand:
    return computed.apply(context, context.type_of(as_dtype(context, dtype)).dtype.type, [array])


def _fill(context: Context, array: AnyArray, value: Operand) -> Operand:
    if not (isinstance(array, View) and kind_or_none(context, value)):
        context.fail(f"cannot fill {describe(array)} with {describe(value)}")
    elements.write(context, array, value)
    return NONE


METHODS: dict[str, Callable[..., Operand]] = {
    **{name: partial(_reduce, name) for name in _REDUCTIONS if name not in _ONLY_FUNCTIONS},
    "dot": _product,
    "clip": lambda context, array, min=NONE, max=NONE: context.call(np.clip, array, min, max),
    "astype": _astype,
    "copy": lambda context, array: _array(context, array),
    "fill": _fill,
}
HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{getattr(np, name): partial(_reduce, name) for name in _REDUCTIONS if name != "norm"},
    np.amin: partial(_reduce, "min"),
    np.amax: partial(_reduce, "max"),
    np.linalg.norm: _norm,
    np.searchsorted: _searchsorted,
    np.cross: _cross,
    np.dot: _product,
    np.matmul: _product,
    np.array: _array,
    np.full: _full,
    np.empty: partial(_filled, ZERO),
    np.zeros: partial(_filled, ZERO),
    np.ones: partial(_filled, ONE),
}

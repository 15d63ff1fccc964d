"""Element-wise operations on arrays. No memory holds a result: each element is computed where it is used.

That gives NumPy's values as long as nothing has changed the operands, which `require_fresh` sees to.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import elements
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.numbers import any_kind_of, kind_or_none
from polykern.compiler.frontend.values import (
    AnyArray,
    Computed,
    Operand,
    Tile,
    Tuple,
    View,
    describe,
    has_more_parts,
)
from polykern.compiler.ir.operations import ALL_WRITES, ATOMICS
from polykern.errors import CompileError, Location
from polykern.spec import FaultKind

_ZERO, _ONE = ir.constant(ir.I64, 0), ir.constant(ir.I64, 1)
_MOST_OPERANDS = 4096


def is_array(operand: Operand) -> bool:
    """Whether it is an array of numbers with at least one dimension."""
    return isinstance(operand, AnyArray) and bool(operand.shape) and not operand.dtype.names


def opts_out(operand: Operand) -> bool:
    return isinstance(operand, Tuple) and getattr(operand.cls, "__array_ufunc__", True) is None


def views_in(array: Operand) -> Iterator[View]:
    if isinstance(array, View):
        yield array
    elif isinstance(array, Computed):
        for operand in array.operands:
            yield from views_in(operand)


def with_views(array: AnyArray, change: Callable[[View], View]) -> AnyArray:
    """The same computation on other parts of the same arrays."""
    if isinstance(array, View):
        return change(array)
    operands = (with_views(each, change) if isinstance(each, AnyArray) else each for each in array.operands)
    return array._replace(operands=tuple(operands))


def part(context: Context, array: AnyArray, choose: Callable[[View], View]) -> Operand:
    """What an index gives: a number's value, or else the part that it chooses."""
    chosen = with_views(array, choose)
    if chosen.shape:
        return chosen
    require_fresh(context, array)
    return _element(context, chosen)


def row(context: Context, array: AnyArray, position: ir.Value) -> Operand:
    return part(context, array, lambda view: elements.row(context, view, position))


def _element(context: Context, operand: Operand) -> Operand:
    if isinstance(operand, Computed):
        return context.call(operand.function, *(_element(context, each) for each in operand.operands))
    return elements.read(context, operand) if isinstance(operand, View) else operand


def apply(context: Context, function: Callable[..., Any], operands: Sequence[Operand]) -> Computed:
    """A function of numbers, on arrays and tuples that are broadcast together."""
    operands = [_as_operand(context, operand) for operand in operands]
    shape = common_shape(context, *(operand.shape for operand in operands if isinstance(operand, AnyArray)))
    operands = [broadcast(each, shape) if isinstance(each, AnyArray) else each for each in operands]
    result = Computed(function, tuple(operands), np.dtype(bool), len(context.locations), context.loops_begun)
    if has_more_parts(
        result, lambda each: each.operands if isinstance(each, Computed) else (), _MOST_OPERANDS
    ):
        context.fail(
            "this array's formula is too large: with each array in it written out, it passes the limit of "
            f"{_MOST_OPERANDS} operands. Store a step of it in an array"
        )
    with context.builder.nested():  # A trial, which is dropped, gives the type.
        sample = _element(context, with_views(result, lambda view: view.part(view.offset, (), ())))
    if not kind_or_none(context, sample):
        context.fail(f"{function.__name__}() has several results, so it takes only numbers: index the array")
    return result._replace(dtype=any_kind_of(context, sample).type.dtype)


def _as_operand(context: Context, operand: Operand) -> Operand:
    require_fresh(context, operand)
    if opts_out(operand):
        context.fail(
            f"NumPy's functions refuse {describe(operand)}, whose __array_ufunc__ is None: use tuple()"
        )
    if isinstance(operand, Tile):
        context.fail("a tile cannot meet an array: load the array as a tile, with pk.tile_load")
    if isinstance(operand, Tuple):
        return context.call(np.array, operand)
    if isinstance(operand, View) and operand.dtype.names:
        context.fail(f"expected numbers here, not {describe(operand)}: take one of its fields")
    return elements.read(context, operand) if isinstance(operand, View) else operand


def common_shape(context: Context, *shapes: Sequence[ir.Value]) -> tuple[ir.Value, ...]:
    """Only a length that is known to be 1 is stretched, so that strides stay what the passes expect."""
    lengths = []
    for column in itertools.zip_longest(*map(reversed, shapes), fillvalue=_ONE):
        others = [length for length in column if not is_one(length)] or [_ONE]
        lengths.append(chosen := next((length for length in others if length.op == "constant"), others[0]))
        for length in others:
            require_length(context, length, chosen)
    return tuple(reversed(lengths))


def is_one(length: ir.Value) -> bool:
    return length.op == "constant" and bool(length.data == 1)


def require_length(context: Context, length: ir.Value, wanted: ir.Value) -> None:
    message = "an axis of length ", length, " meets one of length ", wanted
    hint = ": a kernel broadcasts only missing axes, and those added with None"
    context.check(context.builder.compare("eq", length, wanted), FaultKind.VALUE, *message, hint)


def broadcast(array: AnyArray, shape: Sequence[ir.Value]) -> AnyArray:
    """To a shape that has been checked."""

    def stretch(view: View) -> View:
        own = [_ZERO if is_one(n) else stride for n, stride in zip(view.shape, view.strides, strict=True)]
        return view.part(view.offset, shape, [_ZERO] * (len(shape) - len(own)) + own)

    return with_views(array, stretch)


def may_alias(first: ir.Buffer, second: ir.Buffer) -> bool:
    return first is second or bool(first.words and second.words)


def require_fresh(context: Context, operand: Operand) -> None:
    """In a loop that began after the array was made, the stores later in that loop count too."""
    if isinstance(operand, Computed) and not (context.frame.is_library or context.delegate):
        test = partial(_require_unchanged, context, operand, context.location())
        test()
        if later := [number for number in context.after_loops if number > operand.loops_before]:
            context.after_loops[later[0]].append(test)


def _require_unchanged(context: Context, array: Computed, use: Location) -> None:
    buffers = [buffer for view in views_in(array) for buffer in view.buffers]
    is_shared = any(buffer.space in ("argument", "local") for buffer in buffers)
    for value, location in itertools.islice(context.locations.items(), array.made_after, None):
        if (is_shared and (value.op == "barrier" or value.op in ATOMICS)) or (
            value.op in ALL_WRITES and any(may_alias(value.data, buffer) for buffer in buffers)
        ):
            raise CompileError(
                f"this array is computed where it is used, and line {location.line} may have changed what it "
                "is computed from: use it before that, unpack it into numbers, or store it in an array",
                use,
            )

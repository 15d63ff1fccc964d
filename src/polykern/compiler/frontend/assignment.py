"""Assigning an array to an array. As in NumPy, the result is as if all were read before any is written."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import array_prelude, computed, elements
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.merging import branch
from polykern.compiler.frontend.numbers import truth
from polykern.compiler.frontend.values import AnyArray, Number, Operand, Tuple, View, describe, weak
from polykern.compiler.ir.nodes import address_word
from polykern.spec import FaultKind

_MOST_HELD = 64  # elements that are all read into variables, and then written


def assign(context: Context, target: View, source: Operand) -> None:
    """`target[...] = source`."""
    if not (isinstance(source, AnyArray) and source.shape and target.shape):
        return elements.write(context, target, source)
    if source.dtype.names and elements.is_short(target) and elements.is_short(source):
        return elements.write(context, target, source)
    computed.require_fresh(context, source)
    if len(source.shape) > len(target.shape):
        context.fail(f"cannot assign {describe(source)} to {describe(target)}")
    if source.dtype != target.dtype and {source.dtype.kind, target.dtype.kind} <= set("iu"):
        source = computed.apply(context, target.dtype.type, [source])  # An array's integers wrap.
    shape = computed.common_shape(context, target.shape, source.shape)
    for own, common in zip(target.shape, shape, strict=True):
        computed.require_length(context, own, common)
    target, stretched = target._replace(shape=shape), computed.broadcast(source, shape)
    if elements.is_short(target, _MOST_HELD) and not target.dtype.names:
        for place, number in _pairs(context, target, stretched):
            elements.write(context, place, number)
    else:
        _copy(context, target, stretched)


def update(context: Context, target: View, operand: Operand, result: Operand) -> None:
    """The second half of `target += operand` and its like."""
    if computed.is_array(target) and computed.opts_out(operand):
        context.fail(f"NumPy updates no array with {describe(operand)}, whose __array_ufunc__ is None")
    if isinstance(result, AnyArray) and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        context.fail(
            f"as in NumPy, {describe(target)} cannot be updated in place with {result.dtype}: assign the "
            "result, which converts it"
        )
    assign(context, target, result)


def _pairs(context: Context, target: View, source: Operand) -> list[tuple[View, Operand]]:
    if not isinstance(source, AnyArray):
        return [(target, source)]
    positions = (ir.constant(ir.I64, position) for position in range(target.shape[0].data))
    rows = ((elements.row(context, target, n), computed.row(context, source, n)) for n in positions)
    return [pair for row in rows for pair in _pairs(context, *row)]


def _copy(context: Context, target: View, source: AnyArray) -> None:
    """A test of whole arguments, which is the same for all work-items, usually spares them their own."""
    builder = context.builder
    pairs = {
        view: [(a, b) for a in target.buffers for b in view.buffers if computed.may_alias(a, b)]
        for view in computed.views_in(source)
        if view._replace(is_whole=False) != target._replace(is_whole=False)
    }

    def plainly() -> None:
        context.call(array_prelude.copy_elements, target, source)

    def carefully() -> None:
        forwards = _safe_direction(context, target, [view for view in pairs if pairs[view]])
        turned = (
            computed.with_views(a, lambda view: _turned(builder, view, forwards)) for a in (target, source)
        )
        context.call(array_prelude.copy_elements, *turned)

    tests = (_are_apart(context, *pair) for buffers in pairs.values() for pair in buffers)
    branch(context, reduce(builder.and_, tests, ir.TRUE), plainly, carefully)


def _are_apart(context: Context, first: ir.Buffer, second: ir.Buffer) -> ir.Value:
    if first is second or first in context.addresses or not (first.words and second.words):
        return ir.FALSE
    orders = (first.words, second.words), (second.words, first.words)
    builder = context.builder
    return builder.or_(*(builder.compare("le", address_word(a.high), address_word(b.low)) for a, b in orders))


def _safe_direction(context: Context, target: View, sources: Sequence[View]) -> ir.Value:
    """Whether to go forwards. It is a fault if neither way will do."""
    builder, shape = context.builder, Tuple(tuple(map(weak, target.shape)))
    buffers = list(dict.fromkeys(buffer for view in (target, *sources) for buffer in view.buffers))
    forwards = backwards = ir.TRUE
    for source in sources:
        layouts = (_layout(context, view, buffers) for view in (target, source))
        safe = context.call(array_prelude.safe_directions, shape, *layouts)
        assert isinstance(safe, Tuple)
        forwards = builder.and_(forwards, truth(context, safe.items[0]))
        backwards = builder.and_(backwards, truth(context, safe.items[1]))
    message = "this assignment may overwrite elements before it reads them: go through another array"
    context.check(builder.or_(forwards, backwards), FaultKind.VALUE, message)
    return forwards


def _layout(context: Context, view: View, buffers: Sequence[ir.Buffer]) -> Tuple:
    """A buffer that is no argument overlaps no other, so it gets an address that no memory has."""
    builder, start = context.builder, ir.constant(ir.I64, 0)
    for number, buffer in enumerate(view.buffers):
        own = context.addresses.get(buffer) or (
            address_word(buffer.words.address)
            if buffer.words
            else ir.constant(ir.I64, -(1 + buffers.index(buffer)) << 32)
        )
        start = builder.select(builder.compare("eq", view.choice, number), own, start)
    offset, *strides = (builder.binary("mul", count, view.unit) for count in (view.offset, *view.strides))
    address, size = builder.binary("add", start, offset), ir.constant(ir.I64, view.dtype.itemsize)
    return Tuple((Number(address), Tuple(tuple(map(Number, strides))), Number(size)))


def _turned(builder: ir.Builder, view: View, forwards: ir.Value) -> View:
    """The view, or else the view with every axis reversed."""
    last = view.offset
    for length, stride in zip(view.shape, view.strides, strict=True):
        last = builder.binary("add", last, builder.binary("mul", builder.binary("sub", length, 1), stride))
    strides = (builder.select(forwards, stride, builder.unary("neg", stride)) for stride in view.strides)
    return view.part(builder.select(forwards, view.offset, last), view.shape, strides)

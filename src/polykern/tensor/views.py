"""NumPy's functions that rearrange elements, on nodes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from polykern.errors import ArgumentValueError, CompileError
from polykern.runtime.layout import contiguous, integers
from polykern.tensor import nodes
from polykern.tensor.nodes import Node, Op, arranged, axes_of


def reshape(a: Node, /, shape: Any) -> Node:
    return nodes.reshaped(a, contiguous(a.dtype, a.shape).reshaped(integers(shape, "shape")).shape)


def ravel(a: Node) -> Node:
    return reshape(a, -1)


def transpose(a: Node, axes: Any = None) -> Node:
    order = axes_of(axes, len(a.shape))[:: -1 if axes is None else 1]
    if len(order) != len(a.shape):
        raise ArgumentValueError("axes don't match array")
    return arranged(a, order)


def swapaxes(a: Node, axis1: int, axis2: int) -> Node:
    (first,), (second,) = axes_of(axis1, len(a.shape)), axes_of(axis2, len(a.shape))
    return arranged(a, [{first: second, second: first}.get(axis, axis) for axis in range(len(a.shape))])


def moveaxis(a: Node, source: Any, destination: Any) -> Node:
    sources, places = axes_of(source, len(a.shape)), axes_of(destination, len(a.shape))
    if len(sources) != len(places):
        raise ArgumentValueError("`source` and `destination` arguments must have the same number of elements")
    moved, rest = (
        dict(zip(places, sources, strict=True)),
        (n for n in range(len(a.shape)) if n not in sources),
    )
    return arranged(a, [moved[place] if place in moved else next(rest) for place in range(len(a.shape))])


def expand_dims(a: Node, axis: Any) -> Node:
    rank = len(a.shape) + len(integers(axis, "axis"))
    new, own = axes_of(axis, rank), iter(range(len(a.shape)))
    return arranged(a, [None if place in new else next(own) for place in range(rank)])


def squeeze(a: Node, axis: Any = None) -> Node:
    dropped = [n for n in axes_of(axis, len(a.shape)) if axis is not None or a.shape[n] == 1]
    if any(a.shape[n] != 1 for n in dropped):
        raise ArgumentValueError("cannot select an axis to squeeze out which has size not equal to one")
    return arranged(a, [n for n in range(len(a.shape)) if n not in dropped])


def subscript(a: Node, /, *parts: Any) -> Node:
    if not all(part is None or part is ... or isinstance(part, slice | int | np.integer) for part in parts):
        raise CompileError("a fused function can index only with integers, slices, ... and None")
    shape = contiguous(a.dtype, a.shape).indexed(parts)[0].shape
    rest = [slice(None)] * (len(a.shape) - sum(part is not None and part is not ... for part in parts))
    whole = parts if ... in parts else (*parts, ...)
    entries = [entry for part in whole for entry in (rest if part is ... else [part])]
    is_new = [entry is None for entry in entries if entry is None or type(entry) is slice]
    if any(entry not in (None, slice(None)) for entry in entries):
        lengths = (length for length, new in zip(shape, is_new, strict=True) if not new)
        a = Node(Op.INDEX, [a], lengths, a.dtype, tuple(entry for entry in entries if entry is not None))
    own = iter(range(len(a.shape)))
    return arranged(a, [None if new else next(own) for new in is_new])


def parts_of_split(shape: nodes.Shape, indices_or_sections: Any, axis: Any = 0) -> list[tuple[slice, ...]]:
    """The subscripts that `np.split` takes."""
    (axis,), cuts = axes_of(axis, len(shape)), indices_or_sections
    if not isinstance(cuts, Sequence):
        if operator.index(cuts) < 1 or shape[axis] % cuts:
            raise ArgumentValueError("array split does not result in an equal division")
        cuts = [shape[axis] // cuts * n for n in range(1, cuts)]
    return [(*[slice(None)] * axis, slice(*ends)) for ends in zip([0, *cuts], [*cuts, None], strict=True)]


def concatenate(arrays: Sequence[Node], /, axis: Any = 0) -> Node:
    if axis is None:
        arrays, axis = list(map(ravel, arrays)), 0
    shape, dtype = list(arrays[0].shape), nodes.promoted(arrays)
    if not shape:
        raise ArgumentValueError("zero-dimensional arrays cannot be concatenated")
    (axis,) = axes_of(axis, len(shape))
    if len({(len(each.shape), *each.shape[:axis], *each.shape[axis + 1 :]) for each in arrays}) > 1:
        raise ArgumentValueError(
            "all the input array dimensions except for the concatenation axis must match exactly: "
            f"the shapes are {', '.join(str(each.shape) for each in arrays)}"
        )
    shape[axis] = sum(each.shape[axis] for each in arrays)
    return Node(
        Op.JOIN, [Node(Op.CAST, [each], each.shape, dtype, False) for each in arrays], shape, dtype, axis
    )


def stack(arrays: Sequence[Node], axis: Any = 0) -> Node:
    if len({each.shape for each in arrays}) > 1:
        raise ArgumentValueError("all input arrays must have the same shape")
    return concatenate([expand_dims(each, axis) for each in arrays], axis)

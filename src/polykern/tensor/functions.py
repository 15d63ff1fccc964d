"""NumPy's functions on nodes. Each takes what NumPy's own does, with nodes for the arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from polykern.compiler.signature import named_dtype
from polykern.errors import ArgumentTypeError, ArgumentValueError, CompileError, Error
from polykern.runtime.layout import contiguous, integers
from polykern.tensor import nodes
from polykern.tensor.nodes import DType, Node, Op, arranged, cast, computed, mapped, resolved, supported

_UFUNCS = """
    add subtract multiply divide floor_divide remainder fmod power float_power negative positive absolute
    fabs sign square reciprocal sqrt cbrt exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 sin cos
    tan arcsin arccos arctan arctan2 hypot sinh cosh tanh arcsinh arccosh arctanh degrees radians deg2rad
    rad2deg rint floor ceil trunc copysign heaviside minimum maximum fmin fmax isnan isinf isfinite signbit
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
"""
_IN_KERNELS = {**{name: f"np.{name}" for name in _UFUNCS.split()}, "erf": "math.erf", "erfc": "math.erfc"}
_BOOL = np.dtype(bool)


class NoSuchAxisError(Error, AxisError):
    """An axis that an array lacks."""


def literal(number: float) -> Node:
    return Node(Op.LITERAL, (), (), np.dtype(type(number)), number)


def ufunc(function: np.ufunc, *operands: Node) -> Node:
    """SciPy's `erf`, `erfc` and `expit` are known by their names."""
    name = function.__name__
    if function is np.matmul:
        return nodes.product(*operands)
    if name == "expit":
        return ufunc(np.reciprocal, ufunc(np.add, ufunc(np.exp, ufunc(np.negative, *operands)), literal(1)))
    if name not in _IN_KERNELS:
        raise CompileError(f"{name}() is not supported in a fused function")
    return mapped(_IN_KERNELS[name], operands, resolved(getattr(np, name, np.exp), operands))


def _where(condition: Node, x: Node, y: Node, /) -> Node:
    dtype = resolved(np.maximum, (x, y))[-1]
    return mapped("np.where", (condition, x, y), (_BOOL, dtype, dtype, dtype))


def _clip(
    a: Node,
    a_min: Node | None = None,
    a_max: Node | None = None,
    *,
    min: Node | None = None,
    max: Node | None = None,
) -> Node:
    for function, bound in (np.maximum, a_min or min), (np.minimum, a_max or max):
        a = ufunc(function, a, bound) if bound else a
    return a


def _dtype(dtype: Any) -> DType:
    try:
        name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        return supported(named_dtype(name), "the dtype")
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None


def _astype(x: Node, /, dtype: Any, *, copy: bool = True) -> Node:
    converted = cast(x, _dtype(dtype))
    return nodes.copied(x) if converted is x and copy else converted


def _dot(a: Node, b: Node) -> Node:
    if not (a.shape and b.shape):
        return ufunc(np.multiply, a, b)
    if b.shape[2:]:
        raise CompileError("np.dot with a stack of matrices is not supported in a fused function: use @")
    return nodes.product(a, b)


# Reductions


def _axes(axis: Any, rank: int) -> list[int]:
    axes = list(range(rank)) if axis is None else list(integers(axis, "axis"))
    for each in axes:
        if not -rank <= each < rank:
            raise NoSuchAxisError(each, rank)
    if len({each % rank for each in axes}) < len(axes):
        raise ArgumentValueError("duplicate value in 'axis'")
    return [each % rank for each in axes]


def _reduce(name: str, a: Node, axes: Sequence[int], dtype: DType) -> Node:
    total = cast(a, computed(dtype), rounds=False)
    for axis in sorted(axes, reverse=True):
        total = nodes.reduced(name, total, axis)
    return total


def _finished(total: Node, axes: Sequence[int], dtype: DType, keepdims: bool) -> Node:
    kept = [axis for axis in range(len(total.shape)) if keepdims or axis not in axes]
    return arranged(cast(total, dtype, rounds=False), kept)


def _sum(a: Node, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    own = a.dtype if nodes.is_float(a.dtype) else np.dtype(np.uint64 if a.dtype.kind == "u" else np.int64)
    result, axes = own if dtype is None else _dtype(dtype), _axes(axis, len(a.shape))
    return _finished(_reduce("max" if result == _BOOL else "sum", a, axes, result), axes, result, keepdims)


def _extreme(name: str, a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    axes = _axes(axis, len(a.shape))
    return _finished(_reduce(name, a, axes, a.dtype), axes, a.dtype, keepdims)


def _average(a: Node, axes: Sequence[int], dtype: DType, lost: float = 0) -> Node:
    count = Node(
        Op.LENGTH, (), (), np.dtype(float), float(max(math.prod(a.shape[axis] for axis in axes) - lost, 0))
    )
    return ufunc(np.divide, _reduce("sum", a, axes, dtype), count)


def _float_dtype(a: Node, dtype: Any) -> DType:
    return _dtype(dtype) if dtype is not None else a.dtype if nodes.is_float(a.dtype) else np.dtype(float)


def _mean(a: Node, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    axes, result = _axes(axis, len(a.shape)), _float_dtype(a, dtype)
    return _finished(_average(a, axes, result), axes, result, keepdims)


def _spread(
    root: bool, a: Node, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Node:
    axes, result = _axes(axis, len(a.shape)), _float_dtype(a, dtype)
    variance = _average(
        ufunc(np.square, ufunc(np.subtract, a, _average(a, axes, result))), axes, result, ddof
    )
    return _finished(ufunc(np.sqrt, variance) if root else variance, axes, result, keepdims)


# Views


def _reshape(a: Node, /, shape: Any) -> Node:
    return nodes.reshaped(a, contiguous(a.dtype, a.shape).reshaped(integers(shape, "shape")).shape)


def _transpose(a: Node, axes: Any = None) -> Node:
    order = _axes(axes, len(a.shape))[:: -1 if axes is None else 1]
    if len(order) != len(a.shape):
        raise ArgumentValueError("axes don't match array")
    return arranged(a, order)


def _swapaxes(a: Node, axis1: int, axis2: int) -> Node:
    (first,), (second,) = _axes(axis1, len(a.shape)), _axes(axis2, len(a.shape))
    return arranged(a, [{first: second, second: first}.get(axis, axis) for axis in range(len(a.shape))])


def _moveaxis(a: Node, source: Any, destination: Any) -> Node:
    sources, places = _axes(source, len(a.shape)), _axes(destination, len(a.shape))
    if len(sources) != len(places):
        raise ArgumentValueError("`source` and `destination` arguments must have the same number of elements")
    moved, rest = (
        dict(zip(places, sources, strict=True)),
        (n for n in range(len(a.shape)) if n not in sources),
    )
    return arranged(a, [moved[place] if place in moved else next(rest) for place in range(len(a.shape))])


def _expand_dims(a: Node, axis: Any) -> Node:
    rank = len(a.shape) + len(integers(axis, "axis"))
    new, own = _axes(axis, rank), iter(range(len(a.shape)))
    return arranged(a, [None if place in new else next(own) for place in range(rank)])


def _squeeze(a: Node, axis: Any = None) -> Node:
    dropped = [n for n in _axes(axis, len(a.shape)) if axis is not None or a.shape[n] == 1]
    if any(a.shape[n] != 1 for n in dropped):
        raise ArgumentValueError("cannot select an axis to squeeze out which has size not equal to one")
    return arranged(a, [n for n in range(len(a.shape)) if n not in dropped])


def subscript(a: Node, /, *parts: Any) -> Node:
    if not all(
        part is None or part is ... or type(part) is slice or isinstance(part, int | np.integer)
        for part in parts
    ):
        raise CompileError("a fused function can index only with integers, slices, ... and None")
    shape = contiguous(a.dtype, a.shape).indexed(parts)[0].shape
    if not all(part in (None, ..., slice(None)) for part in parts):
        return Node(Op.INDEX, [a], shape, a.dtype, parts)
    spare, own = len(shape) - sum(part is not ... for part in parts), iter(range(len(a.shape)))
    entries = [entry for part in parts for entry in ([part] * spare if part is ... else [part])]
    return arranged(a, [*(None if entry is None else next(own) for entry in entries), *own])


def parts_of_split(shape: nodes.Shape, indices_or_sections: Any, axis: Any = 0) -> list[tuple[slice, ...]]:
    """The subscripts that `np.split` takes."""
    (axis,), cuts = _axes(axis, len(shape)), indices_or_sections
    if not isinstance(cuts, Sequence):
        if operator.index(cuts) < 1 or shape[axis] % cuts:
            raise ArgumentValueError("array split does not result in an equal division")
        cuts = [shape[axis] // cuts * n for n in range(1, cuts)]
    return [(*[slice(None)] * axis, slice(*ends)) for ends in zip([0, *cuts], [*cuts, None], strict=True)]


VIEWS: dict[Any, Callable[..., Node]] = {
    np.reshape: _reshape,
    np.ravel: partial(_reshape, shape=-1),
    np.transpose: _transpose,
    np.matrix_transpose: partial(_swapaxes, axis1=-1, axis2=-2),
    np.swapaxes: _swapaxes,
    np.moveaxis: _moveaxis,
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
}
FUNCTIONS: dict[Any, tuple[Callable[..., Node], int]] = {
    np.where: (_where, 3),
    np.clip: (_clip, 3),
    np.astype: (_astype, 1),
    np.copy: (nodes.copied, 1),
    np.dot: (_dot, 2),
    np.sum: (_sum, 1),
    np.mean: (_mean, 1),
    np.var: (partial(_spread, False), 1),
    np.std: (partial(_spread, True), 1),
    **dict.fromkeys((np.max, np.amax), (partial(_extreme, "max"), 1)),
    **dict.fromkeys((np.min, np.amin), (partial(_extreme, "min"), 1)),
    **{function: (handler, 1) for function, handler in VIEWS.items()},
}
"""Each with how many of its first arguments may be arrays."""

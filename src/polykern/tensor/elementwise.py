"""NumPy's element-wise functions on nodes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from polykern.errors import ArgumentTypeError, ArgumentValueError, CompileError
from polykern.runtime.layout import contiguous, integers
from polykern.tensor import nodes
from polykern.tensor.nodes import DType, Node, Op, arranged, cast, is_float, is_narrow, literal, mapped

_UFUNCS = """
    add subtract multiply divide floor_divide remainder fmod power float_power negative positive absolute
    fabs sign square reciprocal sqrt cbrt exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 sin cos
    tan arcsin arccos arctan arctan2 hypot sinh cosh tanh arcsinh arccosh arctanh degrees radians deg2rad
    rad2deg rint floor ceil trunc copysign heaviside minimum maximum fmin fmax isnan isinf isfinite signbit
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
"""
_IN_KERNELS = {getattr(np, name): f"np.{name}" for name in _UFUNCS.split()}
_OF_SCIPY = {"erf": "math.erf", "erfc": "math.erfc", "expit": ""}
_DIVISIONS = np.floor_divide, np.remainder, np.fmod
BOOL = np.dtype(bool)


def is_supported(function: np.ufunc) -> bool:
    """Anyone can make a ufunc of any name."""
    of_scipy = (getattr(sys.modules.get("scipy.special"), name, None) for name in _OF_SCIPY)
    return function in _IN_KERNELS or function in of_scipy


def ufunc(function: np.ufunc, *operands: Node) -> Node:
    if not is_supported(function):
        raise CompileError(f"{function.__name__}() is not supported in a fused function")
    if function not in _IN_KERNELS:
        return _special(function, *operands)
    dtypes = nodes.resolved(function, operands)
    if dtypes[-1] == BOOL:
        operands = tuple(map(_as_numpy_has_it, operands, dtypes))
    elif is_float(dtypes[-1]):
        operands = tuple(map(_unrounded, operands))
    elif function in _DIVISIONS:
        return _integer_division(function, operands[0], operands[1], dtypes)
    elif function is np.reciprocal:
        raise CompileError("the reciprocal of integers is not supported in a fused function: write 1 / x")
    elif function is np.power:
        _require_natural(operands[1])
    return mapped(_IN_KERNELS[function], operands, dtypes)


def _special(function: np.ufunc, x: Node) -> Node:
    dtypes = nodes.resolved(function, [x])
    if name := _OF_SCIPY[function.__name__]:
        return mapped(name, [x], dtypes)
    exponential = ufunc(np.exp, ufunc(np.negative, cast(x, dtypes[0])))
    return ufunc(np.reciprocal, ufunc(np.add, exponential, literal(1)))


def _as_numpy_has_it(operand: Node, dtype: DType) -> Node:
    """A 16-bit float is rounded before it is tested, so that it equals itself whether stored or not."""
    if operand.python_class:
        return cast(operand, dtype) if is_narrow(dtype) else operand
    return operand if nodes.base_of(operand).op is Op.ARRAY else cast(operand, operand.dtype)


def _unrounded(operand: Node) -> Node:
    """Arithmetic takes a reduction of 16-bit floats in float32: once rounded, a maximum might be less."""
    inner = operand.inputs[0] if operand.op is Op.ARRANGE else operand
    if inner.op is Op.CAST and not inner.data and is_narrow(inner.dtype) and inner.inputs[0].op is Op.REDUCE:
        return inner.inputs[0] if inner is operand else arranged(inner.inputs[0], operand.data)
    return operand


def _integer_division(function: np.ufunc, a: Node, b: Node, dtypes: list[DType]) -> Node:
    """It gives 0 for a divisor of 0, as NumPy's does. A kernel's would raise, also for a tile's padding."""
    b = cast(b, dtypes[1])
    is_zero = ufunc(np.equal, b, literal(0))
    quotient = mapped(_IN_KERNELS[function], (a, where(is_zero, literal(1), b)), dtypes)
    return where(is_zero, literal(0), quotient)


def _require_natural(exponent: Node) -> None:
    if exponent.op is Op.LITERAL and exponent.data < 0:
        raise ArgumentValueError("Integers to negative integer powers are not allowed.")
    if exponent.dtype.kind == "i" and exponent.op not in (Op.LITERAL, Op.NUMBER):
        raise CompileError(
            "a fused function cannot raise integers to an array of signed powers: make the base a float"
        )


def where(condition: Node, x: Node, y: Node, /) -> Node:
    dtype = nodes.promoted((x, y))
    return mapped("np.where", (condition, x, y), (BOOL, dtype, dtype, dtype))


def clip(
    a: Node,
    a_min: Node | None = None,
    a_max: Node | None = None,
    *,
    min: Node | None = None,
    max: Node | None = None,
) -> Node:
    bounds = (np.maximum, a_min or min), (np.minimum, a_max or max)
    clipped = cast(a, nodes.promoted([a, *(bound for _, bound in bounds if bound)]), rounds=False)
    for function, bound in bounds:
        clipped = ufunc(function, clipped, bound) if bound else clipped
    return nodes.apart(clipped, a)


def rounded(a: Node, decimals: int = 0) -> Node:
    if decimals:
        raise CompileError("a fused function rounds only to whole numbers: scale the array first")
    return ufunc(np.rint, a) if is_float(a.dtype) or a.dtype == BOOL else nodes.copied(a)


def astype(x: Node, /, dtype: Any, *, copy: bool = True) -> Node:
    wanted = nodes.dtype_named(dtype)
    if wanted == x.dtype and (not is_narrow(wanted) or nodes.base_of(x).op is Op.ARRAY):
        return nodes.copied(x) if copy else x
    return cast(x, wanted)


def assigned(target: Node, value: Node) -> Node:
    """What `target += ...` and its like leave."""
    if value.shape != target.shape:
        raise ArgumentValueError(
            f"non-broadcastable output operand with shape {target.shape} "
            f"doesn't match the broadcast shape {value.shape}"
        )
    if not (is_float(target.dtype) or np.can_cast(nodes.computed(value.dtype), target.dtype, "same_kind")):
        raise ArgumentTypeError(f"Cannot cast a result from {value.dtype} to {target.dtype} in place")
    return cast(value, target.dtype, rounds=False)


def broadcast_to(array: Node, shape: Any) -> Node:
    lengths = contiguous(array.dtype, integers(shape, "shape")).shape
    if nodes.broadcast([array.shape, lengths]) != lengths:
        raise ArgumentValueError(f"cannot broadcast an array of shape {array.shape} to {lengths}")
    return Node(Op.REPEAT, [array], lengths, array.dtype, ())


def full_like(a: Node, fill_value: Node, dtype: Any = None, *, shape: Any = None) -> Node:
    value = cast(fill_value, a.dtype if dtype is None else nodes.dtype_named(dtype))
    lengths = broadcast_to(value, a.shape if shape is None else shape).shape
    return Node(Op.REPEAT, [value], lengths, value.dtype, tuple(nodes.arrays_of([a])))


def filled_like(number: int, a: Node, dtype: Any = None, *, shape: Any = None) -> Node:
    return full_like(a, literal(number), dtype, shape=shape)


def triangle(comparison: np.ufunc, m: Node, k: Node | None = None) -> Node:
    """Keeps the elements for which `comparison(column, row + k)` holds."""
    if not m.shape:
        raise ArgumentValueError("a triangle needs an array of at least one dimension")
    rows, columns = (Node(Op.INDICES, (), [n], np.dtype(np.int64)) for n in (m.shape[-1], *m.shape)[-2:])
    rows = arranged(rows, (0, None))
    is_kept = ufunc(comparison, columns, ufunc(np.add, rows, k) if k else rows)
    return where(is_kept, m, literal(False))

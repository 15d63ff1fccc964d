"""NumPy's reductions on nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from polykern.errors import CompileError
from polykern.tensor import nodes
from polykern.tensor.elementwise import BOOL, ufunc
from polykern.tensor.nodes import DType, Node, Op, arranged, axes_of, cast, computed, dtype_named, literal


def _reduce(name: str, a: Node, axes: Sequence[int], dtype: DType) -> Node:
    total = cast(a, computed(dtype), rounds=False)
    for axis in sorted(axes, reverse=True):
        total = nodes.reduced(name, total, axis)
    return total


def _finished(a: Node, total: Node, axes: Sequence[int], dtype: DType, keepdims: bool) -> Node:
    kept = [axis for axis in range(len(total.shape)) if keepdims or axis not in axes]
    return nodes.apart(arranged(cast(total, dtype, rounds=False), kept), a)


def summed(a: Node, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    own = a.dtype if nodes.is_float(a.dtype) else np.dtype(np.uint64 if a.dtype.kind == "u" else np.int64)
    result, axes = own if dtype is None else dtype_named(dtype), axes_of(axis, len(a.shape))
    if result == BOOL:
        return has_any(a, axis, keepdims=keepdims)
    return _finished(a, _reduce("sum", a, axes, result), axes, result, keepdims)


def extreme(name: str, a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    axes = axes_of(axis, len(a.shape))
    return _finished(a, _reduce(name, a, axes, a.dtype), axes, a.dtype, keepdims)


@lru_cache(maxsize=16)  # so that a mean and a variance share one
def _average(a: Node, axes: tuple[int, ...], dtype: DType, lost: float = 0) -> Node:
    count = float(max(math.prod(a.shape[axis] for axis in axes) - lost, 0))
    return ufunc(np.divide, _reduce("sum", a, axes, dtype), Node(Op.LENGTH, (), (), np.dtype(float), count))


def _float_dtype(a: Node, dtype: Any) -> DType:
    return (
        dtype_named(dtype) if dtype is not None else a.dtype if nodes.is_float(a.dtype) else np.dtype(float)
    )


def mean(a: Node, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Node:
    axes, result = axes_of(axis, len(a.shape)), _float_dtype(a, dtype)
    return _finished(a, _average(a, tuple(axes), result), axes, result, keepdims)


def spread(
    root: bool, a: Node, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Node:
    axes, result = axes_of(axis, len(a.shape)), _float_dtype(a, dtype)
    deviation = ufunc(np.subtract, a, _average(a, tuple(axes), result))
    variance = _average(ufunc(np.square, deviation), tuple(axes), result, ddof)
    return _finished(a, ufunc(np.sqrt, variance) if root else variance, axes, result, keepdims)


def has_any(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return ufunc(
        np.not_equal, summed(ufunc(np.not_equal, a, literal(False)), axis, keepdims=keepdims), literal(0)
    )


def has_all(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return ufunc(np.equal, summed(ufunc(np.logical_not, a), axis, keepdims=keepdims), literal(0))


def norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    axes, result = axes_of(axis, len(x.shape)), _float_dtype(x, None)
    if ord not in (None, 2 if len(axes) == 1 else "fro") or (axis is not None and len(axes) not in (1, 2)):
        raise CompileError(
            "a fused function has only the Euclidean norm of vectors and Frobenius's of matrices"
        )
    total = _reduce("sum", ufunc(np.square, cast(x, computed(result))), axes, result)
    return _finished(x, ufunc(np.sqrt, total), axes, result, keepdims)

"""The NumPy functions that a fused function may call. Each handler takes what NumPy's own function does,
with nodes for the arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polykern.tensor import elementwise, nodes, products, reductions, views
from polykern.tensor.nodes import Node


class Handler(NamedTuple):
    function: Callable[..., Node]
    arrays: tuple[int, ...] = (0,)  # the positions of the arguments that are arrays or numbers
    takes_sequence: bool = False  # of arrays, as its first argument


ARRAY_KEYWORDS = {"a", "a_max", "a_min", "array", "b", "fill_value", "k", "m", "max", "min", "x"}
HANDLERS: dict[Any, Handler] = {
    np.where: Handler(elementwise.where, (0, 1, 2)),
    np.clip: Handler(elementwise.clip, (0, 1, 2)),
    **dict.fromkeys((np.round, np.around), Handler(elementwise.rounded)),
    np.astype: Handler(elementwise.astype),
    np.copy: Handler(nodes.copied),
    np.broadcast_to: Handler(elementwise.broadcast_to),
    np.full_like: Handler(elementwise.full_like, (0, 1)),
    np.zeros_like: Handler(partial(elementwise.filled_like, 0)),
    np.ones_like: Handler(partial(elementwise.filled_like, 1)),
    np.tril: Handler(partial(elementwise.triangle, np.less_equal), (0, 1)),
    np.triu: Handler(partial(elementwise.triangle, np.greater_equal), (0, 1)),
    np.dot: Handler(products.dot, (0, 1)),
    np.outer: Handler(products.outer, (0, 1)),
    np.einsum: Handler(products.einsum, (1, 2)),
    np.sum: Handler(reductions.summed),
    np.mean: Handler(reductions.mean),
    np.var: Handler(partial(reductions.spread, False)),
    np.std: Handler(partial(reductions.spread, True)),
    **dict.fromkeys((np.max, np.amax), Handler(partial(reductions.extreme, "max"))),
    **dict.fromkeys((np.min, np.amin), Handler(partial(reductions.extreme, "min"))),
    np.any: Handler(reductions.has_any),
    np.all: Handler(reductions.has_all),
    np.linalg.norm: Handler(reductions.norm),
    np.concatenate: Handler(views.concatenate, takes_sequence=True),
    np.stack: Handler(views.stack, takes_sequence=True),
    np.reshape: Handler(views.reshape),
    np.ravel: Handler(views.ravel),
    np.transpose: Handler(views.transpose),
    np.matrix_transpose: Handler(partial(views.swapaxes, axis1=-1, axis2=-2)),
    np.swapaxes: Handler(views.swapaxes),
    np.moveaxis: Handler(views.moveaxis),
    np.expand_dims: Handler(views.expand_dims),
    np.squeeze: Handler(views.squeeze),
}
MAY_GIVE_VIEWS = {
    *(np.reshape, np.ravel, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.expand_dims),
    *(np.squeeze, np.broadcast_to),
}


def ufunc(function: np.ufunc, *operands: Node) -> Node:
    return products.matmul(*operands) if function is np.matmul else elementwise.ufunc(function, *operands)

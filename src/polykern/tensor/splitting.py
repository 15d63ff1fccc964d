"""Splits long reductions, and deep products with few outputs, into parts that run side by side.

A second node adds the parts up. Whether to split must not follow a batch's length, which would recompile.
"""

from __future__ import annotations

from collections.abc import Sequence

from polykern.tensor import nodes
from polykern.tensor.nodes import Node, Op, arranged, cast, is_transposed
from polykern.tensor.profiles import Limits

PART_MULTIPLE = 64  # of the length of parts, so that each starts as aligned as the first

_LONGEST_DEPTH = 1 << 14  # that is not split
_FEW_OUTPUTS, _FEW_COLUMNS = 1 << 17, 128
_SHORTEST_PART, _MOST_PARTS, _MOST_PARTIAL_SUMS = 512, 256, 1 << 20
_MOST_PARTS_OF_ROW = 2048
_LONGEST_COLUMN, _PART_OF_COLUMN = 1 << 11, 256


def split(results: Sequence[Node], limits: Limits) -> list[Node]:
    def in_parts(_: Node, node: Node) -> Node:
        if node.op is Op.REDUCE and not node.role:
            return _reduction_in_parts(node, limits)
        return _product_in_parts(node) if node.op is Op.PRODUCT and _is_deep(node) else node

    return nodes.rebuilt(results, in_parts)


def _reduction_in_parts(node: Node, limits: Limits) -> Node:
    """The first axis goes in parts however short it is, since it may be a batch."""
    (operand,), (name, axis, _) = node.inputs, node.data
    length, longest, part = operand.shape[axis], _LONGEST_COLUMN, _PART_OF_COLUMN
    if axis == len(node.shape) - 1:
        longest = max(limits.row, 2 * limits.row_part)
        part = limits.row_part * max(-(-length // (limits.row_part * _MOST_PARTS_OF_ROW)), 1)
    if axis and length <= longest:
        return node
    return nodes.reduced(name, nodes.reduced(name, operand, axis, part), axis)


def _is_deep(product: Node) -> bool:
    """Whether its tiles may be too few to share out. The depth of `x.T @ y` is the batch."""
    left, right = product.inputs
    if product.role or nodes.base_of(right).is_packed:
        return False
    if len(product.shape) == 2 and is_transposed(left) and not is_transposed(right):
        return product.size <= _FEW_OUTPUTS
    return left.shape[-1] > _LONGEST_DEPTH and product.shape[-1] <= _FEW_COLUMNS


def _turned(node: Node, levels: int = 4) -> Node:
    """A matrix's transpose, taken first, so that `2 * x.T` is stored as `x` lies."""
    if levels and node.op in nodes.ELEMENT_WISE and len(node.shape) == 2:
        operands = [_turned(each, levels - 1) for each in node.inputs]
        return Node(node.op, operands, node.shape[::-1], node.dtype, node.data)
    return arranged(node, [(), (0, None), (1, 0)][len(node.shape)])


def _product_in_parts(product: Node) -> Node:
    (left, right), wide = product.inputs, nodes.computed(product.dtype)
    left = arranged(_turned(left), (1, 0)) if is_transposed(left) else left
    depth = left.shape[-1]
    most = max(min(_MOST_PARTS, _MOST_PARTIAL_SUMS // max(product.size, 1)), 1)
    each = max(-(-depth // most), _SHORTEST_PART)
    each += -each % PART_MULTIPLE
    parts = Node(Op.PRODUCT, [left, right], (max(-(-depth // each), 1), *product.shape), wide, each)
    total = nodes.reduced("sum", parts, 0)
    return cast(arranged(total, range(1, len(total.shape))), product.dtype, rounds=False)

"""Finds reductions along short inner axes, as in pooling. Tiles that held those would be mostly padding."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.tensor import nodes
from polykern.tensor.nodes import Node, Op

_LONGEST = 16


def folded(results: Sequence[Node]) -> list[Node]:
    """The first axis may be a batch. The last is better held whole, unless a fold takes its result."""

    def fold(_: Node, node: Node) -> Node:
        if not (_is_short(node) and 0 < node.data[1] < len(node.shape) - 1):
            return node
        (operand,) = node.inputs
        if _is_short(operand) and operand.data[1]:
            operand = Node(Op.FOLD, operand.inputs, operand.shape, operand.dtype, operand.data)
        return Node(Op.FOLD, [operand], node.shape, node.dtype, node.data)

    return nodes.rebuilt(results, fold)


def _is_short(node: Node) -> bool:
    return node.op is Op.REDUCE and not node.role and node.inputs[0].shape[node.data[1]] <= _LONGEST

"""Moves slices and reshapes out from between operations, since they can be taken only of what is stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from polykern.runtime.layout import contiguous
from polykern.tensor import nodes
from polykern.tensor.nodes import ELEMENT_WISE, VIEWS, Node, Op, Shape, base_of, in_order, over

_MOST_MOVED = 32  # operations that one view passes


def rewritten(results: Sequence[Node]) -> list[Node]:
    users, all_nodes = nodes.users_of(results), in_order(results)
    if not (views := [node for node in all_nodes if node.op in (Op.RESHAPE, Op.INDEX)]):
        return list(results)
    epilogues = {region[-1]: region for view in views if (region := _epilogue(view, users))}
    shown = Counter(map(base_of, results))  # Results that are views of one array stay so.
    new: dict[Node, Node] = {}
    for node in all_nodes:
        made = over(node, [new[each] for each in node.inputs], node.shape) if node.inputs else node
        if node in epilogues:
            made = _reshaped_last(epilogues[node], new)
        elif node.op in (Op.RESHAPE, Op.INDEX) and shown[base_of(node)] <= (node in results):
            made = _viewed_first(made) or made
        new[node] = made
    return [new[result] for result in results]


def _is_in_memory(node: Node) -> bool:
    return (node.inputs[0] if node.op is Op.ARRANGE else node).op in (Op.ARRAY, Op.INDEX, Op.RESHAPE, Op.JOIN)


# A view of an element-wise function of stored arrays is that function of their views.


def _viewed_first(view: Node) -> Node | None:
    found: set[Node] = set()
    pending = [view.inputs[0]]
    while pending and len(found) <= _MOST_MOVED:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.inputs if node.op in ELEMENT_WISE and node.shape else ()
    if pending or view.inputs[0].op not in ELEMENT_WISE or not view.inputs[0].shape:
        return None
    taken: Callable[[Node, Node], Node | None] = _sliced if view.op is Op.INDEX else _reshaped
    new: dict[Node, Node] = {}
    for node in sorted(found, key=lambda node: node.serial):
        if not node.shape:
            new[node] = node
        elif node.op in ELEMENT_WISE:
            operands = [new[each] for each in node.inputs]
            new[node] = over(node, operands, nodes.broadcast([each.shape for each in operands]))
        elif _is_in_memory(node) and (leaf := taken(view, node)):
            new[node] = leaf
        else:
            return None
    return new[view.inputs[0]]


def _sliced(view: Node, leaf: Node) -> Node | None:
    """PyTorch has no views with negative steps."""
    parts, lengths = view.data[-len(leaf.shape) :], view.inputs[0].shape[-len(leaf.shape) :]
    if any(type(part) is slice and (part.step or 1) < 0 for part in parts):
        return None
    own = tuple(
        part if n == length else slice(None) if type(part) is slice else 0
        for part, n, length in zip(parts, leaf.shape, lengths, strict=True)
    )
    return Node(Op.INDEX, [leaf], contiguous(leaf.dtype, leaf.shape).indexed(own)[0].shape, leaf.dtype, own)


def _reshaped(view: Node, leaf: Node) -> Node | None:
    return _fitted(leaf, view.inputs[0].shape, view.shape)


def _fitted(operand: Node, old: Shape, new: Shape) -> Node | None:
    """What an operand that is broadcast to one shape becomes under another, if that takes no copy."""
    rank = len(operand.shape)
    if rank < len(old) and old[len(old) - rank :] == (new[len(new) - rank :] if rank <= len(new) else None):
        return operand
    if operand.shape == old and _is_in_memory(operand) and nodes.has_view(operand, new):
        return nodes.reshaped(operand, new)
    return None


# An element-wise function of a reshaped value can go into the kernel that gives that value.


def _epilogue(view: Node, users: Mapping[Node, Sequence[Node | None]]) -> list[Node]:
    """A reshape and the operations after it, of which only the last has other users."""
    source = view.inputs[0]
    if view.op is not Op.RESHAPE or source.op in (*VIEWS, Op.ARRAY, Op.JOIN) or len(users[source]) > 1:
        return []
    region, waiting, length = [view], set(users[view]), 0
    while None not in waiting and len(region) < _MOST_MOVED:
        node = min(filter(None, waiting), key=lambda node: node.serial)
        others = (each for each in node.inputs if each not in region)
        is_part = any(user and user.op is Op.JOIN for user in users[node])
        if is_part or node.op not in ELEMENT_WISE or node.shape != view.shape:
            break
        if not all(_fitted(each, view.shape, source.shape) for each in others):
            break
        region.append(node)
        waiting.remove(node)
        length = length if waiting else len(region)
        waiting.update(users[node])
    return region[:length]


def _reshaped_last(region: Sequence[Node], new: Mapping[Node, Node]) -> Node:
    view, *operations = region
    before = {view: (source := new[view.inputs[0]])}
    for node in operations:
        others = (new[each] for each in node.inputs)
        operands = [
            before.get(each)
            or _fitted(other, view.shape, source.shape)
            or nodes.reshaped(other, source.shape)
            for each, other in zip(node.inputs, others, strict=True)
        ]
        before[node] = over(node, operands, source.shape)
    return _viewed_first(last := nodes.reshaped(before[region[-1]], view.shape)) or last

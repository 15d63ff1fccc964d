"""Divides a function's nodes among kernels. A node is stored only where fusing it would not pay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain

from polykern.tensor.building import HEAVY, place_to_store, stage_of
from polykern.tensor.nodes import REDUCTIONS, VIEWS, Node, Op, Role, base_of, in_order
from polykern.tensor.profiles import Limits
from polykern.tensor.terms import Stage
from polykern.tensor.totals import peak_of

_NUMBERS = Op.NUMBER, Op.LITERAL, Op.LENGTH
_WITHOUT_KERNEL = Op.ARRAY, Op.JOIN
_MOST_OPERATIONS, _MOST_INPUT_WORDS = 120, 100  # of each operand of one node


def divide(results: Sequence[Node], limits: Limits) -> list[Stage]:
    """In the order in which to run them."""
    nodes = in_order(results)
    bases = [*results, *(node for node in nodes if node.op in (Op.RESHAPE, Op.INDEX))]
    stored = {base_of(node) for node in bases} | {node for node in nodes if node.op in _WITHOUT_KERNEL}
    stored.update(part for node in nodes if node.op is Op.JOIN for part in node.inputs)
    for split in (node for node in nodes if node.op is Op.PRODUCT and node.data):
        stored.update((split, *map(base_of, split.inputs)))
    required = set(stored)
    _bound_sizes(nodes, stored)
    stages = _rejoined(_settled(nodes, stored, limits), stored, required, limits)
    bounded = {_source(node.inputs[0]) for node in nodes if node.op in REDUCTIONS and node.data[0] != "sum"}
    softmaxes = (stage.value for stage in stages if any(map(peak_of, stage.value.walk())))
    beside = {term.node for value in softmaxes for term in value.walk() if not term.is_stored}
    return [replace(stage, bounded=bounded, beside_softmax=beside) for stage in stages]


def _settled(nodes: Sequence[Node], stored: set[Node], limits: Limits) -> list[Stage]:
    """Stores more nodes until every stage can be built, and none repeats another's heavy work."""
    built: dict[Node, tuple[Stage, list[Node]]] = {}  # each with what it computes, once for each term
    while True:
        before = set(stored)
        for node in reversed(nodes):
            if node in stored and node not in built and node.op not in _WITHOUT_KERNEL:
                stage = stage_of(node, stored, limits)
                built[node] = stage, [term.node for term in stage.value.walk() if not term.is_stored]
        _store_what_repeats(Counter(chain.from_iterable(own for _, own in built.values())), stored)
        if not (new := stored - before):
            return [built[node][0] for node in nodes if node in built]
        built = {node: pair for node, pair in built.items() if new.isdisjoint(pair[1][1:])}


def _rejoined(stages: Sequence[Stage], stored: set[Node], required: set[Node], limits: Limits) -> list[Stage]:
    """Puts a stage into its only reader, where later cuts have made an earlier one needless."""
    read = ({base_of(term.node) for term in stage.value.walk()} - {stage.node} for stage in stages)
    readers = Counter(chain.from_iterable(read))
    kept: dict[Node, Stage] = {}
    for stage in stages:
        for term in list(stage.value.walk()):
            if term.node in kept and readers[term.node] == 1 and term.node not in required:
                both = [each.node for own in (stage, kept[term.node]) for each in own.value.walk()]
                if not _is_too_large(both, stored):
                    fewer = stored - {term.node}
                    joined = stage_of(stage.node, fewer, limits)
                    heavy = [each.node for each in joined.value.walk() if each.inner]
                    if len(fewer) < len(stored) and len(heavy) == len(set(heavy)):
                        stage = joined
                        stored.remove(kept.pop(term.node).node)
        kept[stage.node] = stage
    return (
        _rejoined([*kept.values()], stored, required, limits) if len(kept) < len(stages) else [*kept.values()]
    )


def _source(node: Node) -> Node:
    """What gives a node's values."""
    while node.op in (Op.ARRANGE, Op.CAST):
        node = node.inputs[0]
    return node


def _is_read(node: Node, stored: Collection[Node]) -> bool:
    return node in stored or node.op in (Op.RESHAPE, Op.INDEX)


def _is_too_large(nodes: Collection[Node], stored: Collection[Node]) -> bool:
    """Whether one kernel would have too many operations or arguments."""
    words = sum(3 + 2 * len(n.shape) if _is_read(n, stored) else 2 * (n.op in _NUMBERS) for n in nodes)
    return len(nodes) > _MOST_OPERATIONS or words > _MOST_INPUT_WORDS


def _bound_sizes(nodes: Sequence[Node], stored: set[Node]) -> None:
    cones: dict[Node, set[Node]] = {}
    for node in nodes:
        cone = {node}.union(*(cones[each] for each in node.inputs))
        if node.op not in VIEWS and _is_too_large(cone, stored):
            stored.add(node)
        cones[node] = {node} if _is_read(node, stored) else cone


def _store_what_repeats(counts: Counter[Node], stored: set[Node]) -> None:
    repeated = sorted((node for node, count in counts.items() if count > 1), key=lambda node: -node.serial)
    if heavy := next((node for node in repeated if node.op in HEAVY and node.role is not Role.SWEPT), None):
        stored.add(place_to_store(heavy, repeated, stored))

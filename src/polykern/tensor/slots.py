"""Which of a call's arrays holds each node that a plan stores or reads. Temporaries take turns."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from polykern.runtime.layout import Layout, contiguous
from polykern.tensor.inputs import Library
from polykern.tensor.nodes import Node, Op
from polykern.tensor.placing import Placed
from polykern.tensor.plan import Plan

_ALIGNMENT = 256  # bytes, of the temporaries in one array


class Slot(NamedTuple):
    """An array among a call's values, and the byte of it at which a node starts."""

    number: int
    layout: Layout
    library: Library
    start: int = 0

    @staticmethod
    def of_input(array: Node) -> Slot:
        number, described = array.data
        return Slot(number, described.layout, described.library)


def slots_of(
    plan: Plan, count: int, own: Library, *, in_one_array: bool
) -> tuple[dict[Node, Slot], list[Slot]]:
    """With the arrays to make, which follow `count` inputs. Temporaries are of the `own` library, and may be
    `in_one_array` if that is polykern, which spares a short call some allocations."""
    results, homes = {placed.base for placed in plan.results}, _homes(plan)
    slots = {node: Slot.of_input(node) for node in homes if node.op is Op.ARRAY}
    made: list[Slot] = []
    starts, size = {}, 0
    for node, layout in {
        step.node: step.allocation for step in plan.steps if homes[step.node] is step.node
    }.items():
        if in_one_array and node not in results:
            starts[node], size = size, size + layout.high + -layout.high % _ALIGNMENT
        else:
            made.append(Slot(count + len(made), layout, plan.library if node in results else own))
            slots[node] = made[-1]
    if starts:
        made.append(Slot(count + len(made), contiguous(np.dtype(np.uint8), (size,)), own))
        slots |= {node: made[-1]._replace(start=start) for node, start in starts.items()}
    return {node: slots[home] for node, home in homes.items()}, made


def _homes(plan: Plan) -> dict[Node, Node]:
    """For each node, the first that had its memory."""
    results = {placed.base for placed in plan.results}
    layouts = {step.node: step.allocation for step in plan.steps}
    used = [[each.base for each in step.launch.arguments if isinstance(each, Placed)] for step in plan.steps]
    last_uses = {node: number for number, nodes in enumerate(used) for node in nodes}
    homes: dict[Node, Node] = {}
    idle: dict[Layout, list[Node]] = {}
    for number, (node, layout, _, _) in enumerate(plan.steps):
        if node not in homes:
            homes[node] = idle[layout].pop() if node not in results and idle.get(layout) else node
        for each in dict.fromkeys(used[number]):
            if each.op is Op.ARRAY:
                homes[each] = each
            elif last_uses[each] == number and each not in results:
                idle.setdefault(layouts[each], []).append(homes[each])
    return homes

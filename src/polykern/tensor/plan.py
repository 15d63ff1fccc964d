"""The allocations and launches that give a function's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from polykern.runtime.kernel import Kernel
from polykern.runtime.layout import Layout
from polykern.tensor import folding, inputs, source, splitting, stages, sweeping
from polykern.tensor.choosing import Choice, choices
from polykern.tensor.nodes import Node, arrays_of
from polykern.tensor.placing import Placed, Places
from polykern.tensor.profiles import profile_of
from polykern.tensor.rewriting import rewritten
from polykern.tensor.terms import Stage, Term
from polykern.tensor.text import Source, kernel_of

_MOST_HALVINGS = 4


class Launch(NamedTuple):
    """An argument is a view, the node of a number of the call, or a number."""

    source: Source
    kernel: Kernel
    arguments: Sequence[Placed | Node | float]


class Step(NamedTuple):
    """A concatenation has a step for each part. `others` have the tiles that another batch may take."""

    node: Node
    allocation: Layout
    launch: Launch
    others: Sequence[Launch]


Choose = Callable[["Plan", Stage, Sequence[Choice]], Choice]


class Plan:
    def __init__(self, results: Sequence[Node], choose: Choose | None = None, halvings: int = 0) -> None:
        self._given = results, choose, halvings
        self.device, self.library = inputs.home_of(arrays_of(results))
        self._profile = profile_of(self.device.info)
        for _ in range(halvings):
            self._profile = self._profile.halved()
        limits = self._profile.limits
        results = rewritten(splitting.split(folding.folded(sweeping.marked(results, limits)), limits))
        divided = stages.divide(results, limits)
        self._places = Places(results, divided)
        self.steps = [self._step(stage, choose) for stage in divided]
        self.results = [self._places.of(node) for node in results]

    def smaller(self) -> Plan | None:
        """The same with smaller tiles, unless that has been tried often enough."""
        results, choose, halvings = self._given
        return Plan(results, choose, halvings + 1) if halvings < _MOST_HALVINGS else None

    def _step(self, stage: Stage, choose: Choose | None) -> Step:
        self._places.merge_axes(stage)
        candidates = choices(stage, self._profile, self.device.info.compute_units)
        best = choose(self, stage, candidates) if choose and candidates[1:] else candidates[0]
        others = [self.launch(stage, choice) for choice in candidates if choice.lengths != best.lengths]
        whole = self._places.of(stage.node).base
        return Step(whole, self._places.allocations[whole], self.launch(stage, best), others)

    def launch(self, stage: Stage, choice: Choice) -> Launch:
        written = source.write(stage, choice)
        arguments = [
            (self._places.of_term(each, stage) if each.is_stored else each.node)
            if isinstance(each, Term)
            else each
            for each in written.arguments
        ]
        return Launch(written, kernel_of(written.name, written.text), arguments)

    def explain(self) -> str:
        names = {step.node: f"the result of kernel {n}" for n, step in enumerate(self.steps)}
        lines = [f"{len(self.steps)} kernel{'s' * (len(self.steps) != 1)} on {self.device}"]
        for number, (node, _, (written, _, arguments), _) in enumerate(self.steps):
            kind = "a result" if any(node is placed.base for placed in self.results) else "a temporary"
            lines += (
                "",
                f"# kernel {number} gives {kind} of {node.shape} {node.dtype}, over {written.global_size}",
            )
            for name, each in list(zip(written.parameters, arguments, strict=True))[1:]:
                if isinstance(each, Placed):
                    origin = names.get(each.base) or f"input {each.base.data[0]}"
                    lines.append(f"# {name}: {each.layout.shape} of {origin}")
                elif not isinstance(each, Node):
                    lines.append(f"# {name}: {each}")
            lines.append(written.text.rstrip())
        return "\n".join(lines)

"""Runs a plan on the arrays and numbers of one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polykern.interop import pytorch
from polykern.runtime import capturing
from polykern.tensor import inputs
from polykern.tensor.nodes import Node
from polykern.tensor.placing import Placed
from polykern.tensor.plan import Launch, Plan
from polykern.tensor.replays import Replays
from polykern.tensor.slots import Slot, slots_of

_SMALL_BYTES = 4 << 20  # Larger temporaries take their memory from the pool that the user's arrays do.


class Runner:
    """A call's *values* are its inputs and then the arrays that it makes."""

    def __init__(self, plan: Plan, count: int, *, is_for_capture: bool = False) -> None:
        """`count` is that of the inputs."""
        self.plan = plan
        self._count = count
        # Polykern's pool is the quicker, but only PyTorch's own temporaries are safe in its graphs.
        is_torchs = plan.library is inputs.PYTORCH and not plan.device.info.is_host
        is_small = all(layout.high <= _SMALL_BYTES for _, layout, _, _ in plan.steps)
        is_brief = plan.library is inputs.PYTORCH and is_small and len(plan.steps) > 1 and not is_for_capture
        self._in_capture = Runner(plan, count, is_for_capture=True) if is_torchs and is_brief else None
        own = inputs.PYTORCH if is_torchs and not is_brief else inputs.POLYKERN
        self._slots, made = slots_of(plan, count, own, in_one_array=is_brief)
        self._makers = [slot.library.maker(slot.layout, plan.device) for slot in made]
        self._launches = [self._prepared(step.launch) for step in plan.steps]
        self._results = list(map(self._getter, plan.results))
        self._gives_scalars = plan.library is inputs.NUMPY and not all(p.layout.shape for p in plan.results)
        self._replays = Replays.of(plan, self._slots)
        self._is_new = not is_for_capture

    def _getter(self, argument: Placed | Node | float) -> tuple[int | None, Any]:
        """A value's number, and how to take a view of it if that is needed; or None and a constant."""
        if not isinstance(argument, Placed):
            return (argument.data[0], None) if isinstance(argument, Node) else (None, argument)
        base, layout, offset = argument
        slot, whole, library, start = self._slots.get(base) or Slot.of_input(base)
        offset += start
        return slot, None if not offset and layout == whole else (library.view, layout, offset)

    def _prepared(self, launch: Launch) -> tuple[Launch, list[tuple[int | None, Any]]]:
        return launch, list(map(self._getter, launch.arguments))

    def __call__(self, values: list[Any]) -> list[Any]:
        if self._in_capture and pytorch.is_capturing():
            return self._in_capture(values)
        values += [make() for make in self._makers]
        if self._is_new and not capturing.thread.capture:
            self._compile_others(values)
        if not (self._replays and self._replays.run(values, self._calls)):
            for launch, getters in self._launches:
                launch.kernel.launch(launch.source.global_size, *_taken(getters, values))
        results = _taken(self._results, values)
        if self._gives_scalars and not capturing.thread.capture:
            return [each if each.shape else each[()] for each in results]
        return results

    def _calls(self, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [
            (launch.kernel, launch.source.global_size, *_taken(g, values)) for launch, g in self._launches
        ]

    def _compile_others(self, values: Sequence[Any]) -> None:
        """A launch of one tile compiles each. What it stores is overwritten."""
        for step in self.plan.steps:
            for launch, getters in map(self._prepared, step.others if step.node.size else ()):
                launch.kernel.launch((1,) * len(launch.source.global_size), *_taken(getters, values))
        self._is_new = False


def _taken(getters: Sequence[tuple[int | None, Any]], values: Sequence[Any]) -> list[Any]:
    return [
        how if slot is None else how[0](values[slot], how[1], how[2]) if how else values[slot]
        for slot, how in getters
    ]

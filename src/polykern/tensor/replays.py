"""A plan's launches as one graph, for calls whose arrays lie where those of earlier calls did.

In a loop they soon do, since allocators reuse memory. A graph here holds addresses alone, and no array.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from polykern.interop import dlpack, pytorch
from polykern.runtime import capturing, devices, ordering, torch_capture
from polykern.runtime.graphs.schedule import Ready
from polykern.runtime.graphs.stretch import Stretch
from polykern.runtime.locks import Guarded
from polykern.tensor import inputs
from polykern.tensor.nodes import Node, Op

if TYPE_CHECKING:
    from polykern.compiler.trace import Trace
    from polykern.runtime.pool import Block
    from polykern.runtime.streams import Stream
    from polykern.tensor.plan import Plan
    from polykern.tensor.slots import Slot

_SIGHTINGS = 3  # of the same addresses, before a graph is made for them
_MOST_REMEMBERED = 32


class Replays(Guarded):
    def __init__(self, plan: Plan, slots: Mapping[Node, Slot]) -> None:
        super().__init__()
        self._opened = plan.device.open()
        self._tensors: list[int] = []
        self._arrays: list[tuple[int, bool, bool]] = []  # with whether each is packed, and only read
        found = {slot.number: (node, slot.library) for node, slot in slots.items()}
        for slot, (node, library) in found.items():
            if node.is_packed or library is inputs.POLYKERN:
                self._arrays.append((slot, node.is_packed, node.op is Op.ARRAY))
            elif library is inputs.PYTORCH:
                self._tensors.append(slot)
        given = (argument for step in plan.steps for argument in step.launch.arguments)
        self._numbers = list({argument.data[0] for argument in given if isinstance(argument, Node)})
        self._is_complete = len(found) == len(self._tensors) + len(self._arrays)
        self._seen: OrderedDict[Hashable, int | tuple[Stretch, bool]] = OrderedDict()

    @staticmethod
    def of(plan: Plan, slots: Mapping[Node, Slot]) -> Replays | None:
        """None where launches are as fast, or where an address does not identify memory."""
        info, replays = plan.device.info, Replays(plan, slots)
        homes = (node.data[1].device for node in slots if node.op is Op.ARRAY)
        is_in_place = info.is_host or (info.dlpack_type in (dlpack.CUDA, dlpack.ROCM) and all(homes))
        is_worthwhile = replays._tensors or (plan.steps[1:] and not info.is_host)
        is_whole = replays._is_complete and all(step.node.size for step in plan.steps)
        return replays if is_in_place and is_worthwhile and is_whole and not info.target.is_source else None

    def run(self, values: Sequence[Any], calls: Callable[[Sequence[Any]], Sequence[tuple[Any, ...]]]) -> bool:
        """Whether it has queued the launches. `calls` gives each as a kernel and what its `launch` takes."""
        opened = self._opened
        if capturing.thread.capture or devices.observer or opened.abandoned:
            return False
        stream = opened.streams.default
        if self._tensors and not opened.is_host:
            stream = opened.streams.borrow(pytorch.current_stream(values[self._tensors[0]]), transient=False)
        else:
            torch_capture.check(stream, "this call")
        parts: list[Any] = [stream]
        read: list[Block] = []
        written: list[Block] = []
        for slot in self._tensors:  # In Python 3.11 a comprehension is a call.
            parts.append(values[slot].data_ptr())
        for slot, is_packed, is_read in self._arrays:
            array = values[slot].blocks if is_packed else values[slot]
            parts.append(array._address)
            (read if is_read else written).append(array._block)
        for slot in self._numbers:
            parts.append(repr(values[slot]))
        with self._lock:
            if isinstance(known := self._seen.get(key := tuple(parts), 0), int):
                is_due = known + 1 >= _SIGHTINGS and not pytorch.is_capturing()
                self._note(key, _recorded(stream, calls(values)) if is_due else known + 1)
                return False
            return ordering.run_if_in_order(stream, read, written, _replay, stream, *known)

    def _note(self, key: Hashable, entry: int | tuple[Stretch, bool]) -> None:
        self._seen[key] = entry
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.popitem(last=False)


def _recorded(stream: Stream, calls: Sequence[tuple[Any, ...]]) -> tuple[Stretch, bool]:
    """With whether any launch can fault."""
    work = []
    for kernel, *given in calls:
        launch = kernel._dispatcher.checked(tuple(given), {})
        words, family = tuple(launch.arguments.words), launch.family
        work.append(Ready(family.load(cast("Trace", launch.trace), stream.opened, words), words))
    after = [(number - 1,)[:number] for number in range(len(work))]
    return Stretch(stream, work, after.__getitem__, range(len(work))), any(
        each.program.plan.sites for each in work
    )


def _replay(stream: Stream, stretch: Stretch, can_fault: bool) -> None:
    if not stream.opened.is_host:
        stream.note_replay(can_fault)
    stretch.run(1)

"""Chooses a product's tiles by timing the likeliest, on arrays of zeros that are made for it."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

from polykern import store
from polykern.errors import LocalMemoryError
from polykern.runtime import capturing, creation
from polykern.runtime.devices import Device
from polykern.tensor.choosing import Choice
from polykern.tensor.nodes import Node
from polykern.tensor.packing import pack
from polykern.tensor.placing import Placed
from polykern.tensor.plan import Launch, Plan
from polykern.tensor.terms import Stage

_MOST_TRIED = 8
_ROUNDS = 5
_LEAST_SECONDS = 2e-3  # of one timing


def fastest(plan: Plan, stage: Stage, candidates: Sequence[Choice]) -> Choice:
    device, tried = plan.device, candidates[:_MOST_TRIED]
    launches = [plan.launch(stage, choice) for choice in tried]
    key = "tuning", device.name, device.info.compute_units, [_described(launch) for launch in launches]
    known = {str(number).encode(): choice for number, choice in enumerate(tried)}
    if best := known.get(store.read(*key) or b""):
        return best
    if capturing.thread.capture or not stage.node.size:
        return tried[0]
    arrays = {each: _zeros(each, device) for each in launches[0].arguments if isinstance(each, Placed)}
    times = [math.inf] * len(tried)
    for turn in range(_ROUNDS):
        for number, launch in enumerate(launches):
            done = f"{turn * len(tried) + number + 1}/{_ROUNDS * len(tried)}"
            print(
                f"\rpolykern: tuning a product of {stage.node.shape}: {done}",
                end="",
                file=sys.stderr,
                flush=True,
            )
            times[number] = min(times[number], _seconds(launch, arrays, device))
    print(f", {min(times) * 1e6:,.1f} µs", file=sys.stderr)
    store.write(str(number := times.index(min(times))).encode(), *key)
    return tried[number]


def _described(launch: Launch) -> tuple[object, ...]:
    arguments = (
        each.layout[:3] if isinstance(each, Placed) else 0 if isinstance(each, Node) else each
        for each in launch.arguments
    )
    return launch.source.text, *arguments


def _zeros(placed: Placed, device: Device) -> Any:
    layout = placed.layout
    if placed.base.is_packed:
        return pack(creation.zeros(layout.shape, layout.dtype, device=device))
    room = creation.zeros((layout.high - layout.low) // layout.dtype.itemsize, layout.dtype, device=device)
    return room._moved(layout, -layout.low)


def _seconds(launch: Launch, arrays: dict[Placed, Any], device: Device) -> float:
    """Of one launch. They run as a graph, since a GPU may be faster than the launches come."""
    arguments = [
        arrays[each]
        if isinstance(each, Placed)
        else (each.data[1] or each.dtype.type)(1)
        if isinstance(each, Node)
        else each
        for each in launch.arguments
    ]
    queue, count = device.default_queue, 1
    try:
        launch.kernel.launch(launch.source.global_size, *arguments)
    except LocalMemoryError:
        return math.inf
    with queue.capture(fuse=False) as graph:
        launch.kernel.launch(launch.source.global_size, *arguments)
    graph.replay()
    queue.wait()
    while True:
        start = time.perf_counter()
        graph.replay(count)
        queue.wait()
        if (seconds := time.perf_counter() - start) > _LEAST_SECONDS:
            return seconds / count
        count *= 4

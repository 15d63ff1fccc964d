"""Capturing commands and replaying them, fused and not."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import (
    LENGTH,
    assign,
    full,
    gather,
    increment,
    numbers,
    saxpy,
    slow_assign,
    store,
)
from polykern.conformance.harness import case, cases_for, equal, expect, raises
from polykern.conformance.programs import foreign_add

_FUSING = {"fused": True, "unfused": False}


@pk.kernel
def _rotate(target: Any, source: Any) -> None:
    i = pk.global_id(0)
    target[i] = source[(i + 1) % len(source)]


@cases_for(_FUSING)
def capture_runs_nothing_and_replay_runs_all(device: pk.Device, fuse: bool) -> None:
    x, y, z, queue = (
        pk.asarray(numbers(LENGTH), device=device),
        full(device, 1),
        full(device, 0),
        device.queue(),
    )
    with queue.capture(fuse=fuse) as graph:
        saxpy.launch(LENGTH, 2, x, y, queue=queue)
        pk.copy(z, y)
        increment.launch(LENGTH, z)
        _rotate.launch(LENGTH, x, z)
        y[::2].fill(3)
    equal(y, 1)
    expected = [numbers(LENGTH), np.ones(LENGTH, np.int32)]
    for n in 1, 0, 3:
        graph.replay(n)
        for _ in range(n):
            expected[1] += 2 * expected[0]
            expected[0] = np.roll(expected[1] + 1, -1)
            expected[1][::2] = 3
        equal(x, expected[0])
        equal(y, expected[1])


@cases_for(_FUSING)
def independent_commands_meet_again(device: pk.Device, fuse: bool) -> None:
    sources, rows, total = full(device, 7), [full(device, 0) for _ in range(4)], full(device, 0)
    queue = device.queue()
    with queue.capture(fuse=fuse) as graph:
        for number, row in enumerate(rows):
            slow_assign(row, sources, queue)
            increment.launch(LENGTH - number, row)
        for row in rows:
            saxpy.launch(LENGTH // 2, 1, row[::2], total)
        sources.fill(1)
    graph.replay(2)
    equal(total[: LENGTH // 2 - 1], 4 * 8 + 4 * 2)


@case
def a_replay_is_ordered_with_other_queues(device: pk.Device) -> None:
    x, y = full(device, 0), full(device, 0)
    with device.queue().capture() as graph:
        _rotate.launch(LENGTH, y, x)
    for value, queue in enumerate([None, None, device.queue(), device.default_queue]):
        slow_assign(x, full(device, value), device.queue())
        graph.replay(queue=queue)
        increment.launch(LENGTH, y, queue=device.queue())
        equal(y, value + 1)


@cases_for(_FUSING)
def each_replay_has_the_arguments_of_its_time(device: pk.Device, fuse: bool) -> None:
    ones, x, y, queue = full(device, 1), full(device, 0), full(device, 0), device.queue()
    with queue.capture(fuse=fuse) as graph:
        slow_assign(ones, ones, queue)
        for _ in range(3):
            saxpy.launch(LENGTH, 1, ones, x)
            _rotate.launch(LENGTH, y, x)
    for a in range(5):
        graph.update(a=a)
        graph.replay()
    graph[1].update(a=100)
    graph.replay()
    equal(y, 3 * 10 + 108)
    y.fill(0)
    graph.swap(x, y)
    graph.replay()
    equal(x, 108)
    graph.replace(x, z := full(device, 0))
    graph.replay()
    equal(z, 216)
    equal(x, 108)


@case
def a_wrong_update_changes_nothing(device: pk.Device) -> None:
    x, y = full(device, 1), full(device, 0)
    with device.queue().capture() as graph:
        saxpy.launch(LENGTH, 2, x, y)
    with raises(TypeError, "'a' of saxpy was captured as Python int"):
        graph.update(x=y, a=0.5)
    with raises(ValueError, "shape"):
        graph.update(a=7, x=x[1:])
    with raises(TypeError, "dtype"):
        graph.replace(x, pk.zeros(LENGTH, np.float32, device=device))
    with raises(LookupError, "no .*parameter 'b'"):
        graph.update(b=1)
    with raises(ValueError, "does not use"):
        graph.replace(full(device, 0), x)
    graph.replay()
    equal(y, 2)


@cases_for(_FUSING)
def a_fault_names_its_own_kernel_and_line(device: pk.Device, fuse: bool) -> None:
    x, y, table, queue = full(device, 0), full(device, 0), full(device, 5), device.queue()
    with queue.capture(fuse=fuse) as graph:
        increment.launch(LENGTH, x)
        gather.launch(LENGTH, y, table, 0)
        increment.launch(LENGTH, y)
    before = queue.record()
    graph.update(index=LENGTH)
    with raises(IndexError, r"kernel gather, .*= source\[index\]"):
        graph.replay(2)
        queue.wait()
    before.wait()
    graph.update(index=1)
    graph.replay()
    equal(y, 6)


@cases_for(_FUSING)
def a_graph_keeps_its_arrays_and_outlives_nothing_early(device: pk.Device, fuse: bool) -> None:
    result, queue = full(device, 0), device.queue()
    with queue.capture(fuse=fuse) as graph:
        between = pk.zeros(LENGTH, np.int32, device=device)
        store.launch(LENGTH, between, 4)
        (collector := threading.Thread(target=gc.collect)).start()
        collector.join()
        saxpy.launch(LENGTH, 2, between, result)
    source = full(device, 1)
    with queue.capture(fuse=fuse) as outer:
        slow_assign(source, source, queue)
        graph.replay(2)
        saxpy.launch(LENGTH, 1, source, result)
    del between, source, queue
    device.release_memory()
    others = [full(device, 9) for _ in range(4)]
    graph.replay()
    outer.replay()
    del graph, outer
    device.release_memory()
    equal(result, 8 + 17)
    for other in others:
        equal(other, 9)


@case
def foreign_kernels_and_native_commands_replay(device: pk.Device) -> None:
    add, x, y, queue = foreign_add(device), full(device, 0), full(device, 0), device.queue()
    with queue.capture() as graph:
        increment.launch(LENGTH, x)
        add.launch(LENGTH, 10, x)
        queue.native_command(lambda handle: None, writes=[x])
        assign.launch(LENGTH, y, x)
    graph.replay(2)
    graph[1].update({0: 100})
    graph.replay()
    equal(y, 123)


_REFUSED: dict[str, Callable[[pk.Queue, Any], object]] = {
    "a wait": lambda queue, x: queue.wait(),
    "a wait for the device": lambda queue, x: queue.device.wait(),
    "an event": lambda queue, x: queue.record(),
    "a callback": lambda queue, x: queue.call(print),
    "a read-back": lambda queue, x: x.numpy(),
    "a NumPy view": lambda queue, x: np.asarray(x),
    "an upload": lambda queue, x: pk.asarray(numbers(4), device=queue.device),
}


@cases_for(_REFUSED)
def capture_refuses(device: pk.Device, action: Callable[[pk.Queue, Any], object]) -> None:
    x, queue = full(device, 0), device.queue()
    with raises(RuntimeError, "cannot be part of a graph"), queue.capture() as graph:
        increment.launch(LENGTH, x)
        action(queue, x)
    with raises(RuntimeError, "incomplete"):
        graph.replay()
    increment.launch(LENGTH, x, queue=queue)
    equal(x, 1)


@case
def host_arrays_are_used_in_place_or_refused(device: pk.Device) -> None:
    host, queue = np.zeros(LENGTH, np.int32), device.queue()
    with queue.capture() as graph:
        if device.info.is_host:
            increment.launch(LENGTH, host, queue=queue)
        else:
            with raises(RuntimeError, "argument 'x' is on the host"):
                increment.launch(LENGTH, host, queue=queue)
    graph.replay(3)
    equal(host, 3 * device.info.is_host)
    expect(len(graph) == device.info.is_host, "only a launch that was taken to count")

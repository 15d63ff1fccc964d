"""Dropping things that queued work still needs."""

from __future__ import annotations

from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import LENGTH, MEMORY_KINDS, full, increment, slow_assign
from polykern.conformance.harness import case, cases_for, equal, expect


@case
def an_event_outlives_its_queue(device: pk.Device) -> None:
    queue, x = device.queue(), full(device, 0)
    start = queue.record()
    slow_assign(x, full(device, 1), queue)
    end = queue.record()
    del queue
    end.wait()
    equal(x, 1)
    del x
    device.release_memory()  # Nothing remembers the queue now, and making another destroys it.
    device.queue().wait()
    expect(start.done and end.done and end.seconds_since(start) > 0, "events that still tell their times")


@case
def a_dropped_queue_finishes_its_work(device: pk.Device) -> None:
    x = full(device, 0)
    slow_assign(x, full(device, 1), device.queue())
    for _ in range(200):
        increment.launch(LENGTH, x, queue=device.queue())
    equal(x, 201)


@case
def a_dropped_event_still_orders(device: pk.Device) -> None:
    first, second, x = device.queue(), device.queue(), full(device, 0, "host")
    seen = np.asarray(x)
    slow_assign(x, full(device, 1), first)
    second.wait_for(first.record())
    second.wait()
    equal(seen, 1)


@cases_for(MEMORY_KINDS)
def queued_work_keeps_its_arguments(device: pk.Device, memory: str) -> None:
    queue, target, copied = device.queue(), full(device, 0), full(device, 0)
    slow_assign(target, full(device, 5, memory), queue)
    pk.copy(copied, full(device, 6, memory), queue=queue)
    others = [full(device, 9, memory) for _ in range(4)]
    for array, expected in zip((*others, target, copied), (9, 9, 9, 9, 5, 6), strict=True):
        equal(array, expected)


@cases_for(MEMORY_KINDS)
def freeing_under_a_running_kernel(device: pk.Device, memory: str) -> None:
    target = full(device, 0)
    slow_assign(target, full(device, 5, memory), device.queue())
    device.release_memory()
    equal(full(device, 9, memory), 9)
    equal(target, 5)


@case
def a_dropped_output_is_not_written_in_its_next_life(device: pk.Device) -> None:
    slow_assign(full(device, 0), full(device, 5), device.queue())
    successors = [full(device, 9) for _ in range(3)]
    device.wait()
    for array in successors:
        equal(array, 9)


@case
def the_source_of_a_copy_may_be_reused_on_return(device: pk.Device) -> None:
    queue, x, y = device.queue(), full(device, 0), full(device, 0)
    slow_assign(y, x, queue)
    source = np.full(LENGTH, 3, np.int32)
    pk.copy(x, source, queue=queue)
    source[:] = 4
    equal(x, 3)
    equal(y, 0)


@case
def a_view_keeps_its_memory(device: pk.Device) -> None:
    view = full(device, 1)[50:]
    device.release_memory()
    full(device, 2)
    equal(view, 1)


@case
def a_dropped_kernel_still_runs(device: pk.Device) -> None:
    def double(x: Any) -> None:
        x[pk.global_id(0)] *= 2

    queue, x = device.queue(), full(device, 0)
    slow_assign(x, full(device, 3), queue)
    pk.kernel(double).launch(LENGTH, x, queue=queue)
    equal(x, 6)

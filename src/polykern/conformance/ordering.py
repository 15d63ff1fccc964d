"""The order of work within a queue, and between queues, devices and threads."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import (
    LENGTH,
    MEMORY_KINDS,
    assign,
    full,
    increment,
    other_devices,
    slow_assign,
    store,
)
from polykern.conformance.harness import case, cases_for, equal, expect


@case
def a_queue_is_in_order(device: pk.Device) -> None:
    queue, x, y, z = device.queue(), full(device, 1), full(device, 0), full(device, 0)
    slow_assign(y, x, queue)
    pk.copy(z, y, queue=queue)
    increment.launch(LENGTH, z, queue=queue)
    pk.copy(x, z, queue=queue)
    equal(x, 2)


@case
def a_wait_finishes_the_work(device: pk.Device) -> None:
    queue, x = device.queue(), full(device, 0, "host")
    seen = np.asarray(x)
    for value, wait in enumerate((queue.wait, lambda: queue.record().wait(), device.wait), 1):
        slow_assign(x, full(device, value), queue)
        wait()
        equal(seen, value)


@case
def an_event_is_done_only_after_its_work(device: pk.Device) -> None:
    queue, x = device.queue(), full(device, 0, "host")
    seen = np.asarray(x)
    slow_assign(x, full(device, 1), queue)
    event = queue.record()
    expect(not event.done or seen.all(), "an event that is done to have no work left before it")
    event.wait()
    expect(event.done, "an event to be done after a wait")


@case
def events_tell_the_time(device: pk.Device) -> None:
    queue, x, y = device.queue(), full(device, 1), full(device, 0)
    events = [queue.record()]
    for _ in range(2):
        slow_assign(y, x, queue)
        events.append(queue.record())
    first, middle, last = events
    expect(0 < middle.seconds_since(first) < last.seconds_since(first), "later events to have later times")


def _wait_for_an_event(device: pk.Device, waiting: pk.Queue) -> None:
    queue = device.queue()
    slow_assign(full(device, 0), full(device, 1), queue)
    event = queue.record()
    waiting.wait_for(event)
    waiting.wait()
    expect(event.done, f"a queue of {waiting.device} to wait for the event of {device}")


@case
def a_queue_waits_for_anothers_event(device: pk.Device) -> None:
    _wait_for_an_event(device, device.queue())
    _wait_for_an_event(device, device.default_queue)


@case
def devices_wait_for_each_others_events(device: pk.Device) -> None:
    for other in other_devices(device):
        _wait_for_an_event(device, other.queue())
        _wait_for_an_event(other, device.queue())


@cases_for(MEMORY_KINDS)
def an_array_is_ordered_between_queues(device: pk.Device, memory: str) -> None:
    first, second, third = (device.queue() for _ in range(3))
    for value in range(1, 4):  # The later rounds meet the native launcher.
        source, x, y, z = (full(device, v, memory) for v in (value, 0, 0, 0))
        slow_assign(x, source, first)
        slow_assign(y, x[::-1], second)
        assign.launch(LENGTH, z, x, queue=third)
        store.launch(LENGTH, x, -1, queue=first)
        increment.launch(LENGTH, x, queue=third)
        for array, expected in (x, 0), (z, value), (y, value):
            equal(np.asarray(array), expected)


@case
def a_copy_to_another_device_follows_the_writer(device: pk.Device) -> None:
    for other in other_devices(device):
        x, there, back = full(device, 0), full(other, 0), full(device, 0)
        slow_assign(x, full(device, 3), device.queue())
        pk.copy(there, x)
        increment.launch(LENGTH, there, queue=other.queue())
        pk.copy(back, there)
        equal(back, 4)


@case
def eight_threads_with_their_own_queues(device: pk.Device) -> None:
    shared, barrier = full(device, 0), threading.Barrier(8)
    rounds = 2 if device.info.target.is_source else 50
    ordered = not device.info.is_host  # The host runs launches of several threads at once.

    def work(number: int) -> None:
        barrier.wait()
        queue, own = device.queue(), full(device, number)
        for _ in range(rounds):
            increment.launch(LENGTH, own, queue=queue)
            if ordered:
                increment.launch(LENGTH, shared, queue=queue)
        equal(own, number + rounds)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    equal(shared, 8 * rounds * ordered)

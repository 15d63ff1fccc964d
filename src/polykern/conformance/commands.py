"""Host callbacks and native commands, in a queue's order."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import LENGTH, full, increment, slow_assign
from polykern.conformance.harness import case, equal, expect, raises, require
from polykern.spec import Feature

_PATIENCE_SECONDS = 60  # only a device that is stuck waits this long


def _times_ten(x: Any) -> None:
    x *= 10


def _fail() -> None:
    raise pk.ArgumentValueError("the callback failed")


@case
def a_callback_runs_between_its_neighbours(device: pk.Device) -> None:
    queue, x = device.queue(), full(device, 0, "host")
    slow_assign(x, full(device, 3), queue)
    queue.call(_times_ten, x)
    increment.launch(LENGTH, x, queue=queue)
    equal(x, 31)


@case
def a_callbacks_arrays_are_ordered_with_other_queues(device: pk.Device) -> None:
    x = full(device, 0, "host")
    slow_assign(x, full(device, 3), device.queue())
    device.queue().call(_times_ten, x)
    increment.launch(LENGTH, x, queue=device.queue())
    equal(x, 31)


@case
def a_callbacks_error_is_raised_once(device: pk.Device) -> None:
    queue = device.queue()
    with raises(ValueError, "the callback failed"):
        queue.call(_fail)
        queue.wait()
    queue.wait()


@case
def a_queue_that_is_held_up_holds_up_no_other(device: pk.Device) -> None:
    require(device, Feature.CONCURRENT_QUEUES)
    held, free, x, y = device.queue(), device.queue(), full(device, 0), full(device, 0)
    go = threading.Event()
    held.call(go.wait, _PATIENCE_SECONDS)
    try:
        increment.launch(LENGTH, x, queue=held)
        event = held.record()
        increment.launch(LENGTH, y, queue=free)
        equal(y, 1)
        expect(not event.done, "the queue to wait for its callback")
    finally:
        go.set()
    equal(x, 1)


@case
def a_native_command_is_ordered_by_its_arrays(device: pk.Device) -> None:
    """The adapter's own copy stands in for another library's call."""
    queue, x, y = device.queue(), full(device, 0), full(device, 0)

    def command(handle: int) -> int:
        target, source = (array._polykern_view().place() for array in (y, x))
        device.open().context.copy(handle, target, source, x.nbytes)
        return handle

    slow_assign(x, full(device, 3), device.queue())
    equal(queue.native_command(command, reads=[x], writes=[y]), queue.native)
    x.fill(9)
    increment.launch(LENGTH, y, queue=device.queue())
    equal(y, np.full(LENGTH, 4, np.int32))

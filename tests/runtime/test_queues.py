"""Ordering, lifetimes and faults."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.kernels import assign, gather, increment, slow_assign, trips

import polykern as pk


def full(device, value, **keywords):
    return pk.full(64, value, np.int32, device=device, **keywords)


def only(array):
    (value,) = np.unique(np.asarray(array))
    return value


def test_events(async_device):
    queue, x, y = async_device.queue(), full(async_device, 1), full(async_device, 0)
    slow_assign.launch(64, y, x, 1, queue=queue)
    start = queue.record()
    slow_assign.launch(64, y, x, trips(async_device), queue=queue)
    end = queue.record()
    assert not end.done
    del queue
    assert end.seconds_since(start) > 0
    assert start.done and end.done


def test_the_hosts_events_are_done_at_once():
    queue = pk.device("cpu").queue()
    start, end = queue.record(), queue.record()
    queue.wait_for(start)
    queue.wait()
    assert end.done and end.seconds_since(start) >= 0


def test_readers_do_not_wait_for_each_other(fake):
    first, second = fake.queue(), fake.queue()
    x, y, z = full(fake, 1), full(fake, 0), full(fake, 0)
    assign.launch(64, y, x, queue=first)
    event = first.record()
    assign.launch(64, z, x, queue=second)
    assert only(z) == 1 and not event.done


def test_dropped_queues_and_events_are_destroyed(fake):
    x = full(fake, 0)
    for _ in range(300):
        queue = fake.queue()
        increment.launch(64, x, queue=queue)
        queue.record()
        queue.wait()
    context = fake.open().context
    assert only(x) == 300 and len(context.queues) < 50 and len(context.events) < 50


@pytest.mark.parametrize("shared", ["input", "output"])
def test_an_array_lets_go_of_dropped_queues_once_their_work_is_done(any_device, shared):
    x, streams = full(any_device, 1), any_device.open().streams
    outputs = [full(any_device, 0) for _ in range(100)] if shared == "input" else [x] * 100
    before = len(streams.all())
    while outputs:
        queue = any_device.queue()
        assign.launch(64, outputs.pop(), x, queue=queue)
        queue._stream.flush()
        queue._stream.drain()
        any_device.release_memory()
    assert len(streams.all()) < before + 30 and only(x) == 1


def test_a_dropped_queues_reading_still_comes_before_a_write(async_device):
    x, outputs = full(async_device, 1), [full(async_device, 0) for _ in range(4)]
    for output in outputs:
        slow_assign.launch(64, output, x, trips(async_device), queue=async_device.queue())
    x.fill(2)
    assert only(x) == 2 and list(map(only, outputs)) == [1] * 4


def test_a_dropped_queues_fault_reaches_a_read_back_through_other_queues(fake):
    x, y = full(fake, 1), full(fake, 0)
    gather.launch(64, y, x, 64, queue=fake.queue())
    for _ in range(10):
        increment.launch(64, y, queue=(queue := fake.queue()))
        queue._stream.drain()
    with pytest.raises(IndexError, match="kernel gather"):
        y.numpy()


def test_a_later_launch_raises_a_fault_instead_of_running(async_device, python_launches):
    x, y = full(async_device, 1), full(async_device, 0)
    increment.launch(64, x)
    gather.launch(64, y, x, 64)
    async_device.default_queue._stream.drain()
    with pytest.raises(IndexError, match="kernel gather"):
        increment.launch(64, x)
    assert only(x) == 2


def test_a_refused_submit_is_raised(fake, monkeypatch, python_launches):
    x = full(fake, 0)
    increment.launch(64, x)
    with monkeypatch.context() as patch:
        patch.setattr(fake.open().context, "status", 7)
        for launch in increment.launch, increment._dispatcher:
            with pytest.raises(pk.DriverError, match="status 7"):
                launch(64, x)
    assert only(x) == 1


def test_an_interrupted_wait_keeps_host_memory(fake, monkeypatch):
    def interrupted(queue):
        raise KeyboardInterrupt

    x = full(fake, 0)
    with monkeypatch.context() as patch:
        patch.setattr(fake.open().context, "wait", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pk.copy(x, np.full(64, 3, np.int32))
    gc.collect()
    reuse = [np.full(64, 4, np.int32) for _ in range(20)]
    assert only(x) == 3


def test_a_fault_on_the_host_reaches_the_thread_that_launched_it():
    def work(number):
        x, seen = np.zeros(20_000), []
        for _ in range(30):
            try:
                gather.launch(x.size, np.empty_like(x), x, x.size + number if number % 2 else 0)
            except IndexError as error:
                seen.append(str(x.size + number) in str(error))
        return seen

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[], [True] * 30] * 4

"""Ordering, lifetimes and faults."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.kernels import assign, gather, increment, slow_assign, store, trips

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


def test_waiting_for_an_event(async_device):
    first, second = async_device.queue(), async_device.queue()
    x, y = full(async_device, 1), full(async_device, 0)
    for waiting in second, pk.device("fake:1").queue(), pk.device("cpu").default_queue:
        slow_assign.launch(64, y, x, trips(async_device), queue=first)
        event = first.record()
        waiting.wait_for(event)
        waiting.wait()
        assert event.done


def test_bad_events_and_queues(fake):
    with pytest.raises(TypeError, match=r"queue\.record"):
        fake.default_queue.wait_for(None)
    with pytest.raises(ValueError, match="share no clock"):
        fake.default_queue.record().seconds_since(pk.device("cpu").default_queue.record())
    with pytest.raises(TypeError, match=r"device\.queue\(\), and is Device"):
        increment.launch(1, np.zeros(1), queue=fake)


@pytest.mark.parametrize("memory", ["device", "host", "shared"])
def test_an_array_is_ordered_between_queues(async_device, memory, python_launches):
    first, second, third = (async_device.queue() for _ in range(3))
    for value in range(1, 4):  # The later rounds meet the native launcher.
        source, x, y, z = (full(async_device, v, memory=memory) for v in (value, 0, 0, 0))
        slow_assign.launch(64, x, source, trips(async_device), queue=first)
        slow_assign.launch(64, y, x[::-1], trips(async_device), queue=second)
        assign.launch(64, z, x, queue=third)
        store.launch(64, x, -1, queue=first)
        increment.launch(64, x, queue=third)
        assert (only(x), only(z), only(y)) == (0, value, value)


def test_readers_do_not_wait_for_each_other(fake):
    first, second = fake.queue(), fake.queue()
    x, y, z = full(fake, 1), full(fake, 0), full(fake, 0)
    assign.launch(64, y, x, queue=first)
    event = first.record()
    assign.launch(64, z, x, queue=second)
    assert only(z) == 1 and not event.done


def test_queued_work_keeps_its_arguments(async_device):
    queue, target, copied = async_device.queue(), full(async_device, 0), full(async_device, 0)
    slow_assign.launch(64, target, full(async_device, 5), trips(async_device), queue=queue)
    pk.copy(copied, full(async_device, 6, memory="host"), queue=queue)
    others = [full(async_device, 9, memory=memory) for memory in ("device", "host") for _ in range(3)]
    assert [only(array) for array in (*others, target, copied)] == [9] * 6 + [5, 6]


def test_the_source_of_a_copy_may_be_reused_on_return(async_device):
    queue, x, y = async_device.queue(), full(async_device, 0), full(async_device, 0)
    slow_assign.launch(64, y, x, trips(async_device), queue=queue)
    source = np.full(64, 3, np.int32)
    pk.copy(x, source, queue=queue)
    source[:] = 4
    assert (only(x), only(y)) == (3, 0)


def test_memory_is_freed_only_after_its_work(async_device):
    target = full(async_device, 0)
    slow_assign.launch(64, target, full(async_device, 5), trips(async_device), queue=async_device.queue())
    async_device.release_memory()
    assert only(target) == 5


def test_dropped_queues_and_events_are_destroyed(fake):
    x = full(fake, 0)
    for _ in range(300):
        queue = fake.queue()
        increment.launch(64, x, queue=queue)
        queue.record()
        queue.wait()
    context = fake.open().context
    assert only(x) == 300 and len(context.queues) < 50 and len(context.events) < 50


@pytest.mark.parametrize("wait", ["queue", "event", "numpy", "copy", "device", "downstream"])
def test_a_fault_is_raised_once_by_what_covers_it(async_device, wait):
    queue, other = async_device.queue(), async_device.queue()
    x, y, z = (full(async_device, v) for v in (1, 0, 0))
    waits = {
        "queue": queue.wait,
        "event": lambda: queue.record().wait(),
        "numpy": y.numpy,
        "copy": lambda: pk.copy(np.empty(64, np.int32), y, queue=other),
        "device": async_device.wait,
        "downstream": lambda: (assign.launch(64, z, y, queue=other), z.numpy()),
    }
    for index in 64, 65, 66:
        gather.launch(64, y, x, 0, queue=queue)
        gather.launch(64, y, x, index, queue=queue)
        with pytest.raises(IndexError, match=f"(?s){index}.*kernel gather.*kernels.py"):
            waits[wait]()
        waits[wait]()
        gather.launch(64, y, x, 0, queue=queue)
        assert only(y) == 1


def test_a_fault_belongs_to_its_queue(async_device):
    queue, other = async_device.default_queue, async_device.queue()
    x, y, z = (full(async_device, v) for v in (1, 0, 0))
    before = queue.record()
    gather.launch(64, y, x, 64)
    gather.launch(64, z, x, 0, queue=other)
    other.wait()
    before.wait()
    assert only(z) == 1
    with pytest.raises(IndexError):
        queue.wait()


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


def test_eight_threads_with_their_own_queues(any_device):
    shared, barrier = full(any_device, 0), threading.Barrier(8)

    def work(number):
        queue, own = any_device.queue(), full(any_device, number)
        barrier.wait()
        for _ in range(50):
            increment.launch(64, own, queue=queue)
            if not any_device.info.is_host:
                increment.launch(64, shared, queue=queue)
        return only(own)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(50, 58))
    assert only(shared) == (0 if any_device.info.is_host else 400)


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

"""Host callbacks, and the CPU's queues: both rest on a queue's backlog."""

import gc
import threading
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from runtime.kernels import assign, gather, increment, slow_assign, store, trips

import polykern as pk
from polykern.runtime import backlog


def full(device, value, memory="device"):
    return pk.full(64, value, np.int32, device=device, memory=memory)


def only(array):
    (value,) = np.unique(np.asarray(array))
    return value


@contextmanager
def held_up(queue):
    """Nothing that is queued within this can run before its end."""
    gate, opened = threading.Event(), []
    queue.call(lambda: opened.append(gate.wait(20)))
    try:
        yield
        assert not opened, "something waited for the queue"
    finally:
        gate.set()


def test_a_callback_runs_between_its_neighbours(any_device):
    for queue in any_device.queue(), any_device.default_queue:
        x, seen = full(any_device, 0, "host"), []

        def double(values, factor, seen=seen):
            seen.append(only(values))
            values *= factor

        slow_assign.launch(64, x, full(any_device, 1), trips(any_device), queue=queue)
        for _ in range(3):
            queue.call(double, x, 2)
            increment.launch(64, x, queue=queue)
        assert (only(x), seen) == (15, [1, 3, 7])


def test_a_callbacks_arrays_are_ordered_with_other_queues(any_device):
    if not any_device.info.reaches_host_memory:
        pytest.skip("a launch stages the array, and so waits for it")
    first, second = any_device.queue(), any_device.queue()
    x = full(any_device, 0, "host")
    with held_up(first):
        store.launch(64, x, 5, queue=first)
        second.call(lambda values: np.negative(values, values), x)
        increment.launch(64, x, queue=first)
    assert only(x) == -4


def test_thousands_of_launches_behind_a_slow_callback(any_device, python_launches):
    queue, x = any_device.queue(), full(any_device, 0)
    for _ in range(3):
        increment.launch(64, x, queue=queue)
    with held_up(queue):
        for _ in range(3000):
            increment.launch(64, x, queue=queue)
        end = queue.record()
        assert not end.done
    end.wait()
    assert only(x) == 3003
    python_launches.clear()
    increment.launch(64, x, queue=None if any_device.info.is_host else queue)
    increment.launch(64, x, queue=None if any_device.info.is_host else queue)
    assert len(python_launches) < 2 and only(x) == 3005


def test_a_caller_far_ahead_is_held_back(any_device, monkeypatch):
    monkeypatch.setattr(backlog, "_MOST_STEPS", 8)
    queue, seen = any_device.queue(), []
    queue.call(time.sleep, 0.05)
    for number in range(100):
        queue.call(seen.append, number)
        assert number - len(seen) < 10
    queue.wait()
    assert seen == list(range(100))


def test_queues_run_beside_each_other(any_device):
    first, second = any_device.queue(), any_device.queue()
    x, y, z = full(any_device, 1), full(any_device, 0), full(any_device, 0)
    with held_up(first):
        assign.launch(64, y, x, queue=first)
        assign.launch(64, z, x, queue=second)
        assert only(z) == 1 == x.numpy()[0]
    assert only(y) == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x, y: assign.launch(64, y, x),
        lambda x, y: assign.launch(64, y, x, queue=x.device.queue()),
        lambda x, y: pk.copy(y, x),
        lambda x, y: pk.copy(y[::-1], x, queue=x.device.queue()),
        lambda x, y: y.fill(x[0].item()),
        lambda x, y: y.__setitem__(..., x),
        lambda x, y: pk.copy(y, pk.asarray(x, device="fake:1")),
        lambda x, y: pk.copy(y, pk.asarray(pk.asarray(x, np.float32), np.int32)),
    ],
)
def test_every_use_follows_work_behind_a_callback(any_device, use, python_launches):
    queue = any_device.queue()
    for value in 1, 2, 3:  # The later rounds meet the native launcher.
        x, y = full(any_device, 0), full(any_device, 0)
        use(x, y)
        queue.call(time.sleep, 0.01)
        x.fill(value, queue=queue)
        use(x, y)
        x.fill(-1)
        assert (only(y), only(x)) == (value, -1)


def test_a_launch_with_a_host_array_is_finished_on_return(any_device, python_launches):
    queue, x, y = any_device.queue(), full(any_device, 0), np.zeros(64, np.int32)
    for value in 1, 2, 3:  # The later rounds meet the native launcher.
        queue.call(time.sleep, 0.01)
        store.launch(64, x, value, queue=queue)
        assign.launch(64, y, x, queue=queue)
        assert only(y) == value
        queue.call(lambda: (time.sleep(0.01), y.fill(10)))
        increment.launch(64, y, queue=queue)
        assert only(y) == 11


def test_work_on_a_shared_array_is_not_left_behind_a_callback(any_device):
    queue, x, seen = any_device.queue(), full(any_device, 0), []
    x.__dlpack__()
    queue.call(lambda: (time.sleep(0.02), seen.append(1)))
    store.launch(64, x, 4, queue=queue)
    assert seen and not queue._stream.backlog


def test_a_backlog_keeps_what_it_needs_and_no_longer(any_device):
    queue, target, source = any_device.queue(), full(any_device, 0), full(any_device, 5)
    with held_up(queue):
        assign.launch(64, target, source, queue=queue)
        queue.call(function := lambda: None)
        dropped = weakref.ref(function)
        del source, function, queue
        others = [full(any_device, 9) for _ in range(3)]
    any_device.wait()
    gc.collect()
    assert [only(array) for array in (target, *others)] == [5, 9, 9, 9] and not dropped()


@pytest.mark.parametrize("wait", ["queue", "event", "numpy", "device", "downstream"])
def test_an_exception_is_raised_once_like_a_fault(any_device, wait):
    queue, other, x = any_device.queue(), any_device.queue(), full(any_device, 0)
    with held_up(queue):
        before = queue.record()
        queue.call(lambda: {}["first"])
        queue.call(lambda: {}["second"])
        increment.launch(64, x, queue=queue)
        other.wait_for(after := queue.record())
    before.wait()
    waits = dict(queue=queue.wait, event=after.wait, numpy=x.numpy, device=any_device.wait)
    queue._stream.flush()
    with pytest.raises(KeyError, match="first"):
        waits.get(wait, other.wait)()
    any_device.wait()
    assert only(x) == 1


def test_a_kernels_fault_behind_a_callback(any_device):
    queue, x, y = any_device.queue(), full(any_device, 1), full(any_device, 0)
    with held_up(queue):
        increment.launch(64, x, queue=queue)
        before = queue.record()
        gather.launch(64, y, x, 64, queue=queue)
        queue.call(lambda: None)
    queue._stream.flush()
    before.wait()
    with pytest.raises(IndexError, match="kernel gather"):
        increment.launch(64, x, queue=queue)
    assert only(x) == 2


def test_a_callback_that_would_wait_for_itself_raises(any_device):
    queue, other, x = any_device.queue(), any_device.queue(), full(any_device, 0)
    for waiting in queue.wait, other.wait, x.numpy:
        with held_up(queue):
            queue.call(waiting)
            increment.launch(64, x, queue=queue)
            other.wait_for(queue.record())
        with pytest.raises(pk.Error, match="cannot wait for its own queue"):
            queue.wait()
        any_device.wait()


def test_a_native_command_that_would_wait_for_a_callback_raises(async_device):
    queue = async_device.queue()
    with held_up(queue), pytest.raises(pk.Error, match="native command cannot wait"):
        async_device.default_queue.native_command(lambda _: queue.wait())


def test_printing_on_a_queue(any_device, capsys):
    @pk.kernel
    def show(x):
        print(x[pk.global_id(0)])

    queue, x = any_device.queue(), full(any_device, 0)
    queue.call(time.sleep, 0.01)
    increment.launch(64, x, queue=queue)
    show.launch(1, x, queue=queue)
    assert capsys.readouterr().out == "1\n"


def test_a_callback_may_queue_work(any_device):
    queue, x, y = any_device.queue(), full(any_device, 0), np.zeros(64, np.int32)
    queue.call(lambda: (increment.launch(64, x, queue=queue), increment.launch(64, y)))
    queue.wait()
    assert only(x) == only(y) == 1


def test_a_queue_waits_for_another_device_without_the_caller(any_device):
    first, second, seen = pk.device("fake:1").queue(), any_device.queue(), []
    with held_up(first):
        first.call(seen.append, 1)
        second.wait_for(first.record())
        second.call(seen.append, 2)
    second.wait()
    assert seen == [1, 2]


def test_events_time_a_callback(any_device):
    queue = any_device.queue()
    start = queue.record()
    start.wait()
    queue.call(time.sleep, 0.02)
    assert queue.record().seconds_since(start) >= 0.019


def test_bad_callbacks(fake):
    with pytest.raises(TypeError, match="expected a function"):
        fake.default_queue.call(3)
    with pytest.raises(ValueError, match="argument 1 is in device memory"):
        fake.default_queue.call(print, 0, full(fake, 0))
    with pytest.raises(ValueError, match="the queue is on fake:0 and argument 0 is on native_cpu:0"):
        fake.default_queue.call(print, full("cpu", 0))


def test_the_python_device_stays_on_the_callers_thread(monkeypatch):
    monkeypatch.delenv("ONEAPI_DEVICE_SELECTOR", raising=False)
    seen = []
    pk.device("python").queue().call(lambda: seen.append(threading.get_ident()))
    assert seen == [threading.get_ident()]


def test_ctrl_c_fork_and_exit(script):
    result = script("""
        import signal, threading, time, warnings
        warnings.simplefilter("ignore")

        @pk.kernel
        def spin(x, step):
            i = pk.global_id(0)
            while x[i] < 1:
                x[i] += step

        queue, x = pk.device("cpu").queue(), pk.zeros(64, np.int32)
        spin.launch(64, x, 0, queue=queue)
        queue.call(print, "dropped")
        end = queue.record()
        if not (child := os.fork()):
            try:
                queue.wait()
            except pk.Error as error:
                spin.launch(64, x, 1, queue=queue)
                print(error, x[0].item(), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            queue.wait()
        except KeyboardInterrupt:
            print("interrupted")
        try:
            end.wait()
        except pk.Error as error:
            print(error)
        spin.launch(64, x, 1, queue=queue)
        print(x[0].item())
        queue.call(time.sleep, 0.1)
        queue.call(print, "last")
        queue.call(int, "never raised")
        del queue
    """)
    assert result.stdout.splitlines() == [
        "work queued before a fork does not run in the child 1",
        "interrupted",
        "Ctrl-C stopped this queue's work before it was done",
        "1",
        "last",
    ]
    assert "ValueError" in result.stderr and "'never raised'" in result.stderr

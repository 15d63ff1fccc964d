"""Capturing and replaying: bad input, threads, processes, layers, bundles and other libraries' arrays."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bundles import shipped
from bundles.bundling import target_of
from graphs.capturing import N, add, arrays, captured, increment, like, rotate, scale

import polykern as pk


@pk.kernel
def chatter(x):
    print(x[pk.global_id(0)])


def refused(queue, x, event):
    host = np.zeros(N, np.float32)
    return [
        *(queue.wait, queue.device.wait, queue.record, event.wait, lambda: queue.wait_for(event)),
        *(x.numpy, x[0].item, lambda: bool(x[0]), lambda: np.asarray(x), lambda: pickle.dumps(x)),
        lambda: pk.copy(pk.empty(N, np.float32, device="mock:1"), x),
        lambda: pk.copy(x, pk.zeros(N, np.float32, device="mock:1")),
        lambda: pk.asarray(x, device="mock:1"),
        lambda: pk.asarray(x, np.int32),
        lambda: increment.launch(N, x, queue=queue.device.queue()),
        lambda: chatter.launch(1, x),
        lambda: queue.capture().__enter__(),
        *(
            []
            if queue.device.info.is_host
            else [
                lambda: add.launch(N, x, x, host),
                lambda: increment.launch(N, host),
                lambda: pk.copy(host, x),
                lambda: x.__setitem__(..., host),
            ]
        ),
    ]


def check_refusals(device):
    (x,), queue = arrays(device, 1), device.queue()
    before = x.numpy()
    for action in refused(queue, x, queue.record()):
        with pytest.raises(pk.CaptureError), queue.capture() as graph:
            increment.launch(N, x)
            action()
        with pytest.raises(pk.CaptureError, match="incomplete"):
            graph.replay()
    increment.launch(N, x, queue=queue)
    assert np.array_equal(x.numpy(), before + 1)


def test_what_cannot_be_captured_is_refused_and_leaves_the_queue_usable(device):
    check_refusals(device)


def test_the_same_on_an_asynchronous_device(mock):
    check_refusals(mock)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_ends_the_capture(device, error):
    x = pk.zeros(N, np.float32, device=device)
    with pytest.raises(error), device.default_queue.capture() as graph:
        increment.launch(N, x)
        raise error
    for call in graph.replay, graph.explain, graph.finalize, graph.to_dot, graph.update:
        with pytest.raises(pk.CaptureError, match=f"ended with {error.__name__}"):
            call()
    increment.launch(N, x)
    assert (x.numpy() == 1).all() and "incomplete" in repr(graph)


def test_an_error_that_is_caught_leaves_the_rest_of_the_capture(device):
    x = pk.zeros(N, np.float32, device=device)
    with device.default_queue.capture() as graph:
        increment.launch(N, x)
        for call in x.numpy, lambda: increment.launch(N), graph.replay, graph.explain:
            with pytest.raises(pk.Error):
                call()
        increment.launch(0, x)
        increment.launch(N, x)
    graph.replay()
    assert (x.numpy() == 2).all()


def test_misuse_of_a_graph(device):
    queue = device.default_queue
    with queue.capture() as empty:
        pass
    empty.replay(2**62)
    assert empty.explain().startswith("0 commands in 0 steps")
    for call, error, message in [
        (queue.capture().replay, RuntimeError, "has not been captured"),
        (empty.__enter__, RuntimeError, "captured once"),
        (lambda: queue.capture(fuse="no"), TypeError, "True or False"),
        (lambda: empty.replay(-1), ValueError, "-1 times"),
        (lambda: empty.replay(1.0), TypeError, "whole number"),
        (lambda: empty.replay(queue), TypeError, "whole number"),
        (lambda: empty.replay(queue=device), TypeError, "queue"),
        (lambda: empty.replay(queue=pk.device("mock:1").queue()), ValueError, "the queue on mock:1"),
        (lambda: pickle.dumps(empty), TypeError, "cannot be pickled"),
        (lambda: copy.copy(empty), TypeError, "cannot be pickled"),
    ]:
        with pytest.raises(error, match=message) as raised:
            call()
        assert isinstance(raised.value, pk.Error)


def test_arrays_that_are_made_during_capture_are_made_anew_by_each_replay(device, fuse):
    (x,) = arrays(device, 1)
    with device.default_queue.capture(fuse=fuse) as graph:
        count, twin = pk.zeros(N, np.float32, device=device), x.copy()
        increment.launch(N, count)
        twin[1:] = twin[:-1]
        twin[0] = 7
    graph.replay(np.int64(3))
    assert (count.numpy() == 1).all() and twin.numpy().tolist() == [7, *x.numpy()[:-1]]


def test_an_assignment_reads_its_source_at_each_replay(cpu):
    x, host = pk.zeros(N, np.float32), np.zeros((), np.float32)
    with cpu.default_queue.capture() as graph:
        x[:] = host
        with pytest.raises(TypeError, match="float64 into float32"):
            x[:] = np.zeros(N)
    host[...] = 4
    graph.replay()
    assert (x.numpy() == 4).all()


def test_globals_are_frozen_as_scalars_are(device):
    amount = 1

    @pk.kernel
    def bump(x):
        x[pk.global_id(0)] += amount

    x = pk.zeros(N, np.float32, device=device)
    with device.default_queue.capture() as graph:
        bump.launch(N, x)
        amount = 10
        bump.launch(N, x)
    amount = 100
    bump.launch(N, x)
    graph.replay()
    assert (x.numpy() == 111).all()


def test_a_graph_within_a_graph_is_fused_with_it_and_is_a_copy(device):
    (x,) = arrays(device, 1)
    inner, before = captured(device, scale.launch, N, x, x, 2.0), x.numpy()
    outer = captured(device, lambda: (inner.replay(2), increment.launch(N, x)))
    inner.update(a=0.0)
    outer.replay()
    assert "3 commands in 1 step" in outer.explain() and np.array_equal(x.numpy(), 4 * before + 1)


def test_other_threads_and_devices_go_on_during_a_capture(device):
    (x, y), other = arrays(device, 2), pk.zeros(N, np.float32, device="mock:1")
    before = y.numpy()
    with ThreadPoolExecutor(1) as pool, device.default_queue.capture() as graph:
        increment.launch(N, x)
        seen = pool.submit(lambda: (increment.launch(N, y), y.numpy())[1]).result()
        increment.launch(N, other)
        assert (other.numpy() == 1).all()
    assert len(graph) == 1 and np.array_equal(seen, before + 1)


@pk.kernel
def count(x, amount):
    pk.atomic_add(x, pk.global_id(0), amount)


def test_a_capture_that_another_thread_leaves_ends_on_its_own_thread(device):
    def capturing():
        with device.default_queue.capture() as graph:
            increment.launch(N, x)
            yield graph

    x, steps = pk.zeros(N, np.float32, device=device), capturing()
    graph = next(steps)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, steps).result()
    increment.launch(N, x)
    graph.replay(2)
    assert (x.numpy() == 3).all()


def test_threads_capture_update_and_replay_at_once(device):
    shared_count, barrier = pk.zeros(N, np.int32, device=device), threading.Barrier(6)
    shared = captured(device, lambda: [count.launch(n, shared_count, 1) for n in (N, N, 1)])

    def work(number):
        x, queue = pk.zeros(N, np.int32, device=device), device.queue()
        with queue.capture() as own:
            barrier.wait()
            count.launch(N, x, number)
            increment.launch(N, x)
        for _ in range(20):
            own.replay()
            shared.update(amount=1, x=shared_count)
            shared.replay(2, queue=queue if number % 2 else None)
        return x.numpy()[0]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [20 * (number + 1) for number in range(6)]
    assert shared_count.numpy()[:2].tolist() == [720, 480]


def test_a_queue_with_its_own_thread_replays_later_with_the_arguments_of_the_call(cpu):
    queue, gate, x = cpu.queue(), threading.Event(), pk.zeros(N, np.int32)
    with queue.capture() as graph:
        count.launch(N, x, 0)
    queue.call(gate.wait)
    for amount in 1, 10, 100:
        graph.update(amount=amount)
        graph.replay(2)
    del graph
    gate.set()
    assert (x.numpy() == 222).all()


def test_a_replay_with_numpy_arrays_is_finished_on_return(cpu):
    x, queue = np.zeros(1 << 16, np.int32), cpu.queue()
    with queue.capture() as graph:
        increment.launch(x.size, x)
    graph.replay(100)
    assert (x == 100).all()


def test_tensors_are_used_in_place_and_their_versions_bumped(cpu):
    torch = pytest.importorskip("torch")
    out, x, other = torch.zeros(N), torch.ones(N), torch.full((N,), 5.0)
    graph = captured(cpu, lambda: (scale.launch(N, out, x, 2.0), increment.launch(N, out)))
    assert out._version == 0
    graph.replay()
    assert (out == 3).all() and out._version > 0 and x._version == 0
    graph.swap(out, x)
    graph.replay()
    assert (x == 7).all() and x._version > 0
    x.set_(other)
    with pytest.raises(ValueError, match="other memory"):
        graph.replay()


def test_a_profile_sees_each_step(device):
    out, x = arrays(device, 2)
    graph = captured(
        device, lambda: (increment.launch(N, x), scale.launch(N, x, x, 1.0), rotate.launch(N, out, x))
    )
    before = x.numpy()
    graph.replay()
    with pk.profile() as profile:
        graph.replay(3)
        during = captured(device, increment.launch, N, x)
    graph.replay()
    during.replay()
    assert {row.name: row.calls for row in profile.kernels} == {"increment+scale": 3, "rotate": 3}
    assert np.array_equal(x.numpy(), before + 6)


def test_a_failed_launch_ends_a_replay_and_a_graph_leaks_nothing(mock):
    with pk.layers.Leaks() as report:
        x = pk.zeros(N, np.int32, device=mock)
        graph = captured(mock, lambda y: (increment.launch(N, y), add.launch(N, like(y), y, y)), x)
        with pk.layers.Failure("launch", pk.DriverError("lost"), skip=2), pytest.raises(pk.DriverError):
            graph.replay(5)
        graph.replay()
        assert (x.numpy() == 3).all()
        del x, graph
    assert not report.leaks


def test_bundled_kernels_are_fused_unless_compiling_is_forbidden(device, tmp_path):
    pk.build_bundle({"saxpy": shipped.saxpy}, tmp_path / "one.pkb", target_of(device))
    saxpy, (x, y) = pk.load_bundle(tmp_path / "one.pkb").saxpy, arrays(device, 2)
    expected = y.numpy() + 8 * x.numpy()
    graphs = [captured(device, lambda: [saxpy.launch(N, x, y, 2.0) for _ in "ab"]) for _ in range(2)]
    with pk.forbid_compiling():
        graphs[0].replay()
    graphs[1].replay()
    assert "forbids compiling" in graphs[0].explain() and "1 step" in graphs[1].explain()
    assert np.array_equal(y.numpy(), expected)


def test_a_fused_graph_still_takes_updates_once_compiling_is_forbidden(device):
    out, x, other = arrays(device, 3)

    @pk.kernel
    def triple(x, out):
        out[pk.global_id(0)] = 3 * x[pk.global_id(0)] + 17

    graph = captured(device, lambda: (triple.launch(N, x, out), triple.launch(N, out, out)))
    graph.finalize()
    with pk.forbid_compiling():
        graph[0].update(x=other)
        graph.replay()
    assert np.array_equal(out.numpy(), 9 * other.numpy() + 68)


def test_the_python_device_replays_each_kernel_in_python():
    device = pk.device("python")
    x = pk.zeros(4, np.float32, device=device)
    graph = captured(device, lambda: (x.fill(1), increment.launch(4, x), scale.launch(4, x, x, 2.0)))
    graph.replay(2)
    assert (x.numpy() == 4).all() and "runs each kernel's source" in graph.explain()


PROGRAM = """
        from graphs.capturing import *
"""


def test_ctrl_c_ends_a_long_replay(script):
    source = """
        import contextlib, signal

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        cpu = pk.device("cpu")
        for queue in cpu.default_queue, cpu.queue():
            x = pk.zeros(N, np.int64)
            with queue.capture() as graph:
                increment.launch(N, x)
                increment.launch(1, x)
            graph.replay()
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                graph.replay(2**60)
                queue.wait()
            except KeyboardInterrupt:
                with contextlib.suppress(pk.Error):  # A queue's own thread tells once that it was stopped.
                    queue.wait()
                x.fill(0)
                graph.replay(2)
                print(x.numpy()[:2])
    """
    assert script(PROGRAM + source).stdout == "[4 2]\n" * 2


def test_after_a_fork_the_cpu_replays_and_a_driver_raises(script):
    source = """
        x, y = np.zeros(1 << 20), pk.zeros(N, device="mock")
        with pk.device("cpu").queue().capture() as graph:
            increment.launch(x.size, x)
        other = captured(y.device, increment.launch, N, y)
        graph.replay(), other.replay()
        if os.fork() == 0:
            graph.replay(2)
            try:
                other.replay()
            except pk.Error as error:
                print(x[-1], "fork" in str(error))
            sys.exit()
        assert os.wait()[1] == 0
    """
    result = script(PROGRAM + source, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (result.stdout, result.stderr) == ("3.0 True\n", "")


def test_graphs_in_globals_and_cycles_leave_a_clean_exit(script, device):
    source = f"""
        graphs = []
        for device in pk.device("{device}"), pk.device("mock"):
            (x,), queue = arrays(device, 1), device.queue()
            with queue.capture() as graph:
                increment.launch(N, x)
                rotate.launch(N, like(x), x)
            graph.replay(1000)
            graphs += graph, graphs
        unfinished = queue.capture().__enter__()
        increment.launch(N, x)
    """
    assert script(PROGRAM + source).stderr == ""

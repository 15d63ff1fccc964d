"""Layers in code."""

import gc
import io
import json
import sys
import threading

import leaks
import numpy as np
import pytest
from runtime.kernels import gather, increment, slow_assign

import polykern as pk
from polykern import layers
from polykern.runtime.dispatcher import Dispatcher
from polykern.runtime.layers import timing

HOSTILE = 'π "{0}%s" [bold]\x1b[2J\n'


@pytest.fixture
def mock():
    device = pk.device("mock")
    yield device
    device.wait()


@pytest.fixture(params=[*map(str, pk.devices()), "mock:0"])
def any_device(request):
    device = pk.device(request.param)
    yield device
    device.wait()


def new_kernel(name, constant):
    """One that no cache has."""

    def add(x):
        x[pk.global_id(0)] += constant

    add.__name__ = add.__qualname__ = name
    return pk.kernel(add)


def spans(path, kind):
    return [event for event in json.loads(path.read_text()) if event.get("cat") == kind]


def test_a_layer_sees_launches_that_were_native_and_leaves_nothing_behind(any_device):
    x, launch, context = pk.zeros(8, device=any_device), increment.launch, any_device.open().context

    def calls_into_python():
        frames = []
        sys.setprofile(lambda frame, event, _: frames.append(frame.f_code) if event == "call" else None)
        launch(8, x)
        sys.setprofile(None)
        return Dispatcher.__call__.__code__ in frames

    for _ in range(3):
        launch(8, x)
    assert not calls_into_python()
    with layers.Hook("allocate"):
        assert not calls_into_python()
    seen = []
    with layers.Hook("launch", after=lambda call: seen.append((call.kernel, call.device))):
        assert calls_into_python()
        for _ in range(100):  # Python specializes a call that repeats.
            launch(8, x)
    assert not calls_into_python() and any_device.open().context is context
    assert seen == [("increment", any_device)] * 101 and x.numpy().tolist() == [107] * 8


def test_a_profile(any_device, capsys):
    kernel, values = new_kernel("fresh", 1001), np.zeros(100, np.int32)
    with pk.profile() as profile:
        x = pk.asarray(values, device=any_device)
        for queue in None, any_device.queue(), any_device.queue():
            kernel.launch(100, x, queue=queue)
    increment.launch(100, x)
    (row,), (copy,) = profile.kernels, profile.copies
    assert (row.name, row.device, row.calls) == ("fresh", str(any_device), 3)
    assert 0 < row.shortest <= row.longest < row.seconds
    assert (copy.name, copy.nbytes) == ("host to host" if any_device.info.is_host else "host to device", 400)
    assert {"read_source", "load"} <= {row.step for row in profile.compiles if row.name == "fresh"}
    assert capsys.readouterr().out == f"{profile}\n" and "fresh" in str(profile)


def test_a_profile_counts_a_compile_and_work_behind_a_callback(mock):
    x, go = pk.zeros(8, device=mock), threading.Event()
    with pk.profile(show=False) as profile:
        (queue := mock.queue()).call(go.wait)
        new_kernel("late", 1002).launch(8, x, queue=queue)
        go.set()
    assert [row.name for row in profile.kernels] == ["late"]
    assert {row.step for row in profile.compiles} == {"read_source", "compile", "load"}


def test_a_profile_leaves_a_fault_to_its_queue(mock):
    x = pk.zeros(8, device=mock)
    with pk.profile(show=False) as profile:
        gather.launch(8, x, x, 8)
    assert profile.kernels[0].calls == 1
    with pytest.raises(IndexError):
        mock.wait()


def test_ctrl_c_leaves_a_profile_without_waiting(mock):
    x = pk.zeros(8, device=mock)
    with pytest.raises(KeyboardInterrupt), pk.profile(show=False):
        increment.launch(8, x)
        event = mock.default_queue.record()
        raise KeyboardInterrupt
    assert not event.done


def test_a_trace_has_a_track_for_each_queue(any_device, tmp_path):
    x, y, z = (pk.zeros(64, np.int32, device=any_device) for _ in range(3))
    first, second = any_device.queue(), any_device.queue()
    with layers.Trace(path := tmp_path / "trace.json"):
        slow_assign.launch(64, y, x, 200_000, queue=first)
        slow_assign.launch(64, z, y, 200_000, queue=second)
        z.numpy()
    one, two = sorted(spans(path, "kernel"), key=lambda span: span["ts"] + span["dur"])
    assert one["name"] == "slow_assign" and one["args"] == {"global_size": [64], "device": str(any_device)}
    assert one["pid"] == two["pid"] and one["tid"] != two["tid"] and one["ts"] > 0 < one["dur"]
    names = {
        (e["pid"], e.get("tid")): e["args"]["name"] for e in json.loads(path.read_text()) if e["ph"] == "M"
    }
    assert names[one["pid"], None] == str(any_device)
    assert names[one["pid"], one["tid"]] == f"queue {first.native:#x}"
    assert [span["args"]["nbytes"] for span in spans(path, "copy")] == [256]


def test_an_empty_trace_is_valid_and_a_layer_can_be_used_again(tmp_path):
    with (trace := layers.Trace(path := tmp_path / "trace.json")):
        with pytest.raises(ValueError, match="already on"):
            trace.start()
    assert not spans(path, "kernel")
    with trace:
        increment.launch(1, np.zeros(1))
    assert len(spans(path, "kernel")) == 1


def test_a_trace_that_cannot_be_written_fails_no_launch(tmp_path):
    with pytest.raises(FileNotFoundError):
        layers.Trace(tmp_path / "missing" / "trace.json").start()
    x = np.zeros(1)
    with pytest.raises(OSError, match="No space"), layers.Trace(tmp_path / "trace.json") as trace:
        trace._file.close()
        trace._file = type("Full", (io.BytesIO,), {"write": raising(OSError(28, "No space left"))})()
        for _ in range(300):
            increment.launch(1, x)
    assert x[0] == 300


def raising(error):
    def function(*arguments):
        raise error

    return function


def test_threads_share_a_trace(mock, tmp_path):
    def work():
        queue, x = mock.queue(), pk.empty(8, device=mock)
        for _ in range(50):
            increment.launch(8, x, queue=queue)
        queue.wait()

    with layers.Trace(path := tmp_path / "trace.json"):
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len(spans(path, "kernel")) == 200


def test_nvtx_ranges_are_balanced(tmp_path, monkeypatch):
    nvtx, ranges = pytest.importorskip("nvtx"), []

    class Recorded(nvtx.annotate):
        def __new__(cls, *arguments, **keywords):
            return object.__new__(cls)

        def __init__(self, message, domain):
            self.message, self.real = message, real(message, domain=domain)

        def __enter__(self):
            ranges.append(self.message)
            self.real.__enter__()

        def __exit__(self, *raised):
            ranges.append("end")
            return self.real.__exit__(*raised)

    real, x = nvtx.annotate, np.zeros(1)
    gather.launch(1, x, x, 0)
    monkeypatch.setattr(nvtx, "annotate", Recorded)
    with pytest.raises(IndexError), layers.Trace(tmp_path / "trace.json"):
        gather.launch(1, x, x, 1)
    assert ranges[-2:] == ["launch gather", "end"] and ranges.count("end") * 2 == len(ranges)


def test_names_stay_text(mock, tmp_path):
    kernel, log = new_kernel(HOSTILE, 1003), io.StringIO()
    with pk.profile(show=False) as profile, layers.Log(log), layers.Trace(path := tmp_path / "trace.json"):
        kernel.launch(1, pk.empty(1, device=mock))
    assert profile.kernels[0].name == spans(path, "kernel")[0]["name"] == HOSTILE
    for output in str(profile), log.getvalue():
        assert r'π "{0}%s" [bold]\x1b[2J\n' in output and "\x1b" not in output


def test_memory_is_bounded_on_a_long_run(mock, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_MOST_PENDING", 16)
    monkeypatch.setattr("polykern.runtime.layers.timeline._MOST_BARS", 16)
    x, events = pk.zeros(8, device=mock), mock.open().context.events
    before = len(events)

    def work():
        for _ in range(384):
            increment.launch(8, x)
        assert len(events) < before + 100

    with pk.profile(show=False) as profile, layers.Trace(path := tmp_path / "trace.json"), layers.Leaks():
        assert leaks.grows_by_less(30_000, work)
    assert len(events) <= before
    assert profile.kernels[0].calls == len(spans(path, "kernel")) == x.numpy()[0]


def test_leaks_are_found_with_their_lines(any_device, capsys):
    earlier = pk.empty(1000, np.uint8, device=any_device)
    pk.empty(1000, np.uint8, device=any_device)  # The pool now has a block of this size.
    with layers.Leaks() as report:
        line = sys._getframe().f_lineno
        kept = [pk.empty(1000, np.uint8, device=any_device)[1:] for _ in range(3)]
        queue = any_device.queue()
        event = queue.record()
        increment.launch(8, pk.zeros(8, device=any_device), queue=any_device.queue())
        increment.launch(8, np.zeros(8), queue=queue)
        cycle = [pk.empty(8, device=any_device, memory="host"), queue.record()]
        cycle.append(cycle)
        del cycle, earlier
    assert sorted((leak.line - line, leak.kind, leak.objects, leak.nbytes) for leak in report.leaks) == [
        (1, "device memory", 3, 3072),
        (2, "queue", 1, 0),
        (3, "event", 1, 0),
    ]
    assert f"{__file__}:{line + 1}" in capsys.readouterr().err
    with layers.Hook("allocate", after=lambda call: kept.append(None)):
        for _ in range(5):
            pk.empty(1000, np.uint8, device=any_device)
    assert len(kept) == 4, "the pool is on again"


def test_the_log(mock):
    x, log = pk.zeros(8, np.int32, device=mock), io.StringIO()
    increment.launch(8, x)
    with layers.Log(log):
        increment.launch(4, x)
        x.numpy()
        with pytest.raises(MemoryError):
            pk.empty(1 << 40, np.uint8, device=mock)
    lines, queue = log.getvalue().splitlines(), mock.default_queue.native
    assert lines[0] == f"polykern: mock:0 launch(increment, global_size=(4,), queue={queue})"
    assert f"copy(queue={queue}, destination=host 0x" in lines[1] and lines[1].endswith("nbytes=32)")
    assert f"allocate(nbytes={1 << 40}, kind=device) raised OutOfMemoryError" in lines[-1]


def program(device, constant):
    """Uses nearly every operation, and gives its result."""
    first, second = device.queue(), device.queue()
    x = pk.asarray(np.arange(300, dtype=np.int32), device=device)
    start = first.record()
    new_kernel("step", constant).launch(300, x, queue=first)
    increment.launch(300, x, queue=second)
    end = second.record()
    assert end.seconds_since(start) >= 0 and end.done
    return (x.numpy() - constant).tolist()


FAILING = (
    "allocate copy read_source compile load prepare launch make_queue record order_after wait wait_event"
)


@pytest.mark.parametrize("operation", [*FAILING.split(), "is_done", "seconds_between"])
def test_a_failure_of_any_operation_is_raised_and_the_device_stays_usable(mock, operation):
    gc.collect()
    mock.release_memory()
    constant = 2000 + sorted(layers.OPERATIONS).index(operation)
    with layers.Failure(operation) as failure, pytest.raises(pk.Error, match=f"{operation} was made to fail"):
        program(mock, constant)
    assert failure.failures and program(mock, constant) == list(range(1, 301))


def test_a_failure_chooses_its_calls(mock):
    x, error, raised = pk.zeros(1, device=mock), pk.DriverError("lost"), []
    with layers.Failure("launch", error, skip=2, times=2, device="mock:0"):
        for _ in range(6):
            increment.launch(1, np.zeros(1))
            try:
                increment.launch(1, x)
            except pk.DriverError as caught:
                raised.append((caught, x.item()))
    assert raised == [(error, 2)] * 2 and x.item() == 4


def test_the_pool_tries_again_after_one_failed_allocation(mock):
    gc.collect()
    mock.wait()
    mock.release_memory()
    with layers.Failure("allocate", times=1) as failure:
        assert pk.full(5, 3, device=mock).numpy().tolist() == [3] * 5
    assert failure.failures == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: layers.Hook("alocate"), ValueError, "no operation; choose from allocate"),
        (lambda: layers.Failure("copy", pk.DriverError), TypeError, "must be an exception"),
        (lambda: layers.Failure("copy", times=-1), ValueError, "times"),
        (lambda: layers.Failure("copy", device="mock:5"), LookupError, "mock:5"),
    ],
)
def test_bad_hooks(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_pytorch_can_capture_a_graph_under_a_profile(device):
    torch = (
        pytest.importorskip("torch") if device.info.dlpack_type == 2 else pytest.skip("needs CUDA streams")
    )
    x, graph = torch.zeros(8, device=f"cuda:{device.index}"), torch.cuda.CUDAGraph()
    with pk.profile(show=False) as profile:
        increment.launch(8, x)
        with torch.cuda.graph(graph):
            increment.launch(8, x)
        graph.replay()
    assert x.tolist() == [2] * 8 and profile.kernels[0].calls == 1


def test_a_log_refuses_a_path_at_once():
    with pytest.raises(TypeError, match="open text file"):
        layers.Log("calls.txt")

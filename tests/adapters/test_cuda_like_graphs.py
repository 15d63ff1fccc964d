"""The cuda and hip adapters' graphs against stand-in drivers: what a replay launches, and each error path."""

import ctypes
import subprocess
from array import array

import numpy as np
import pytest
import toolkit
from adapters import stand_in, stand_in_graphs
from adapters.images import SUBMIT
from adapters.test_cuda_like import PLAN, context, driver, load, prepare  # noqa: F401
from programs.conftest import stand_in_gpu  # noqa: F401

import polykern as pk
from polykern.adapters import BACKENDS
from polykern.adapters.cuda_like import early_start
from polykern.adapters.interface import Image, Place
from polykern.adapters.recordings import Command
from polykern.runtime import variants
from polykern.runtime.graphs.stretch import Stretch
from polykern.spec import MemoryKind, Word

# ruff: noqa: F811

PTX = b".version 7.0\n.target sm_80\n.visible .entry k() {\nld.global.nc.b32 %r, [%d];\n}"
LARGE = 1 << 20
only_cuda = pytest.mark.parametrize("driver", [stand_in.StandIn], indirect=True)


def command(submitter, mark, *after, size=64, plan=PLAN):
    return Command(submitter, plan, array("q", [0, 0, 0, size, 1, 1, 0, 0, 0, mark, 0]), after)


def chain(submitter, count=2, **changes):
    return [command(submitter, n, *range(n)[-1:], **changes) for n in range(count)]


def replayed(context, recording, stream=0):
    """The mark of each launch."""
    context.stand_in.launches.clear()
    assert SUBMIT(recording.submitter.function)(recording.submitter.state, stream, None) == 0
    return [launch.words[Word.ARGUMENTS] for launch in context.stand_in.launches]


def launching(submitter, mark):
    words = command(submitter, mark).words
    return lambda stream: SUBMIT(submitter.function)(submitter.state, stream, words.buffer_info()[0])


def is_clean(driver):
    return not ({"graph", "executable"} & set(driver.live.values()) or driver.captures or driver.contexts)


def test_each_command_follows_just_its_own_dependencies(driver, context):
    k = prepare(context)
    native = context.record_native(launching(k, 3))
    commands = [command(k, 0), command(k, 1, 0), command(k, 2), command(k, 4, 1, 3)]
    commands.insert(3, Command(native.submitter, None, array("q", [0]), (2,), native))
    recording = context.record_commands(0, commands)
    assert not driver.launches
    assert replayed(context, recording, queue := context.make_queue()) == [2, 3, 0, 1, 4]
    assert {launch.stream for launch in driver.launches} == {queue}
    assert replayed(context, native) == [3]
    recording.release()
    native.release()
    assert is_clean(driver)


def test_one_launch_and_an_old_driver_get_no_graph(driver, context):
    assert context.record_commands(0, chain(prepare(context), 1)) is None
    driver.absent = {driver.api.graphs.instantiate}
    old = BACKENDS[driver.backend]().open(0)
    old.stand_in = driver
    assert old.record_commands(0, chain(prepare(old))) is None
    assert old.record_native(pytest.fail) is None


@pytest.mark.parametrize("role", ["begin_capture", "capture_info", "set_dependencies", "instantiate"])
def test_a_refusal_leaves_the_commands_to_plain_launches(driver, context, role):
    commands = [command(k := prepare(context), 0), command(k, 1, size=LARGE)]
    driver.failures = {getattr(driver.api.graphs, role): stand_in.OUT_OF_MEMORY}
    assert context.record_commands(0, commands) is None
    assert is_clean(driver) and not driver.launches and not getattr(driver, "last_error", 0)
    driver.failures = {}
    assert replayed(context, context.record_commands(0, commands)) == [1, 0]


def test_a_native_command_that_fails(driver, context):
    def waits(stream):
        getattr(driver, driver.symbols.query_stream)(stream)

    with pytest.raises(ZeroDivisionError):
        context.record_native(lambda stream: 1 / 0)
    with (
        pytest.raises(pk.CaptureError, match=r"native command cannot be part .*ERROR_901"),
        context.current(),
    ):
        context.record_native(waits)
    assert is_clean(driver)
    assert replayed(context, context.record_native(launching(prepare(context), 7))) == [7]


def test_updates(driver, context):
    recording = context.record_commands(0, chain(k := prepare(context)))
    assert not recording.update(1, command(prepare(context), 5))
    assert recording.update(1, command(k, 9)) == (driver.backend == "cuda")
    expected = [0, 9 if driver.backend == "cuda" else 1]
    assert replayed(context, recording) == expected
    outer = context.record_native(lambda stream: replayed(context, recording, stream))
    assert replayed(context, outer) == expected
    driver.failures = {driver.api.graphs.update_executable: stand_in.INVALID_VALUE}
    assert not recording.update(1, command(k, 10))


def test_a_split_grid_replays_whole_and_is_not_updated(driver, context):
    k, size = prepare(context, local_size=(1,)), 2**31 + 5
    recording = context.record_commands(0, chain(k, size=size))
    assert replayed(context, recording) == [0, 0, 1, 1]
    assert sum(launch.grid[0] for launch in driver.launches) == 2 * size
    assert not recording.update(0, command(k, 2, size=size))


def test_another_librarys_capture_is_not_spoiled(driver, context):
    stream, host = context.make_queue(), np.zeros(1)
    before = context.record(0, False)
    context.call(driver.api.graphs.begin_capture, stream, stand_in_graphs.GLOBAL)
    memory = context.allocate(8, MemoryKind.DEVICE)
    driver.busy_queries = 3
    context.order_after(stream, before)
    assert not driver.busy_queries
    context.wait_event(inside := context.record(stream, False))
    context.order_after(stream, inside)
    places = Place(memory, 0), Place(None, host.ctypes.data)
    for ends in places, places[::-1]:
        with pytest.raises(pk.CaptureError, match="being captured"):
            context.copy(stream, *ends, 8)
    with pytest.raises(pk.CaptureError, match="being captured"):
        context.wait(stream)
    context.call(driver.api.graphs.end_capture, stream, ctypes.byref(ctypes.c_void_p()))
    context.order_after(0, inside)
    assert context.is_done(inside)


@only_cuda
def test_only_small_launches_in_a_row_start_early(driver, context):
    k = context.prepare(program := load(context, PTX), PLAN)
    commands = [*chain(k, 3), command(k, 3, 2, size=LARGE), command(k, 4, 3), command(k, 5, 2, 4)]
    recording = context.record_commands(0, commands)
    assert driver.edges == [bytes([1, 0, 1, 0, 0, 0, 0, 0])] * 2
    assert recording.update(1, command(k, 9)) and replayed(context, recording) == [0, 9, 2, 3, 4, 5]
    assert list(driver.live.values()).count("module") == 2
    context.release_program(program)
    assert "module" not in driver.live.values()


@only_cuda
def test_small_launches_alone_are_put_in_a_row(driver, context):
    k = context.prepare(load(context, PTX), PLAN)
    assert replayed(context, context.record_commands(0, [command(k, n) for n in range(4)])) == [0, 1, 2, 3]
    assert len(driver.edges) == 3


@only_cuda
@pytest.mark.parametrize("obstacle", ["processor", "driver", "load"])
def test_none_starts_early_where_it_cannot(driver, obstacle):
    driver.limits["compute_capability_major"] = 8 if obstacle == "processor" else 9
    driver.absent = {driver.api.graphs.set_edges} if obstacle == "driver" else set()
    context = BACKENDS["cuda"]().open(0)
    context.stand_in = driver
    k = context.prepare(load(context, PTX), PLAN)
    driver.failures = {driver.symbols.load_module: stand_in.INVALID_PTX} if obstacle == "load" else {}
    assert replayed(context, context.record_commands(0, chain(k))) == [0, 1]
    assert not driver.edges


@pk.kernel
def mirror(target, source, a):
    i = pk.global_id(0)
    target[i] = source[len(source) - 1 - i] + a


def test_a_twin_waits_before_it_loads(tmp_path):
    x = np.zeros(64, np.float32)
    text = mirror.explain(x, x.copy(), 1.0, target="sm_90")
    ptx = text[text.index(".version") : text.rindex("}") + 1].encode()
    twin = early_start.twin(ptx)
    assert b".nc" in ptx and b".nc" not in twin
    assert twin.index(b"griddepcontrol.wait") < twin.index(b"ld.") < twin.index(b"ret;")
    (tmp_path / "twin.ptx").write_bytes(twin)
    subprocess.run([toolkit.ptxas(), "-arch=sm_90", "twin.ptx"], cwd=tmp_path, check=True)


class AnyEntry(stand_in.StandIn):
    def _cuModuleLoadDataEx(self, result, *_):
        self._make("module", result)

    def _cuModuleGetFunction(self, result, module, name):
        stand_in.put(result, module + 1)


def captured(device, lengths):
    """A pair of launches for each length, which follow no other pair."""
    with device.default_queue.capture(fuse=False) as graph:
        for length in lengths:
            x, y = (pk.empty(length, np.int64, device=device) for _ in range(2))
            mirror.launch(length, x, y, 1)
            mirror.launch(length, y, x, 2)
    return graph


def seen(driver):
    """Each launch's size and scalar."""
    launches, driver.launches = driver.launches, []
    return [(launch.words[Word.GLOBAL_SIZE], launch.words[-1]) for launch in launches]


@pytest.mark.parametrize("driver", [AnyEntry], indirect=True)
def test_many_replays_are_unrolled_in_order(driver, stand_in_gpu):
    graph, once = captured(stand_in_gpu, [8, LARGE]), [(LARGE, 1), (LARGE, 2), (8, 1), (8, 2)]
    graph.replay(163)
    assert seen(driver) == once * 163
    assert len(driver.called("cuGraphLaunch")) == 10 + 3
    graph.update(a=5)
    graph.replay(20)
    assert seen(driver) == [(size, 5) for size, _ in once] * 20


@pytest.mark.parametrize("driver", [AnyEntry], indirect=True)
def test_a_recording_that_takes_no_update_gives_way_while_updates_last(driver, stand_in_gpu):
    graph = captured(stand_in_gpu, [8])
    graph.finalize()
    driver.failures = {"cuGraphExecKernelNodeSetParams": stand_in.INVALID_VALUE}
    for a in range(3, 40):
        graph.update(a=a)
        graph.replay()
        assert seen(driver) == [(8, a)] * 2
    assert len(driver.called("cuGraphInstantiateWithFlags")) == 1 and not driver.called("cuGraphLaunch")
    for _ in range(20):
        graph.replay()
    assert seen(driver) == [(8, 39)] * 40 and driver.called("cuGraphLaunch")
    driver.failures = {"cuGraphLaunch": 719}
    with pytest.raises(pk.DriverError, match="ERROR_719"):
        graph.replay()


@pytest.mark.parametrize("driver", [AnyEntry], indirect=True)
def test_interrupted_replays_are_still_followed(driver, stand_in_gpu, monkeypatch):
    def interrupted(stretch, repeats, run=Stretch.run):
        run(stretch, 1)
        raise KeyboardInterrupt

    monkeypatch.setattr(Stretch, "run", interrupted)
    x, y = (pk.empty(8, np.int64, device=stand_in_gpu) for _ in range(2))
    queue = stand_in_gpu.queue()
    with queue.capture() as graph:
        mirror.launch(8, x, y, 1)
    with pytest.raises(KeyboardInterrupt):
        graph.replay(2)
    mirror.launch(8, y, x, 1)
    assert driver.called("cuEventRecord")[-1][1] == queue.native


@pytest.mark.parametrize("driver", [AnyEntry], indirect=True)
def test_unloading_waits_for_another_librarys_capture_to_end(driver, stand_in_gpu):
    opened, queue = stand_in_gpu.open(), stand_in_gpu.queue()
    module = variants.Module(opened, Image(PLAN.format, PTX, "k")).handle
    opened.context.call("cuStreamBeginCapture_v2", queue.native, stand_in_graphs.GLOBAL)
    variants._unload()
    assert module in driver.live
    opened.context.call("cuStreamEndCapture", queue.native, ctypes.byref(ctypes.c_void_p()))
    variants._unload()
    assert module not in driver.live

"""Tests that need the test driver in their own process. `test_adapter.py` runs them."""

import ctypes
import gc
import os
import pickle
import signal
import threading
import time
import warnings
from array import array

import numpy as np
import pytest
from level_zero import sources
from ze_driver import commands, discovery, memory, modules, state
from ze_driver.state import calls, settings

import polykern as pk
from polykern.adapters.interface import Submit
from polykern.adapters.level_zero import events
from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import APPEND_LISTS, LAUNCH_WITH_ARGUMENTS, Result, Ze
from polykern.adapters.recordings import Command
from polykern.conformance.fixtures import LENGTH, full, increment, saxpy, slow_assign, store
from polykern.runtime import variants

ONE_CALL = LAUNCH_WITH_ARGUMENTS not in settings.lacks
LAUNCH = LAUNCH_WITH_ARGUMENTS if ONE_CALL else "zeCommandListAppendLaunchKernel"
HAS_LOGS = os.environ["ZE_ENABLE_HANDLE_LIFETIME"] == "0"


@pytest.fixture(autouse=True)
def no_violation(device):
    yield
    found, state.violations[:] = state.violations[:], []
    assert not found
    assert not [symbol for symbol in state.calls_without_gil if symbol.startswith("zeCommandList")]


@pytest.fixture
def program(device):
    return pk.Program.from_binary(sources.module(), device)


@pytest.fixture
def loader(device):
    return device.open().context._loader


def calls_of(action):
    before = calls.copy()
    action()
    return dict(calls - before)


def ones(device, count=1024):
    return pk.asarray(np.ones(count, np.float32), device=device)


def nonzero(value):
    """A kernel that no cache has."""

    def put(x):
        x[pk.global_id(0)] = value

    return pk.kernel(put)


def unload():
    gc.collect()
    variants._unload()


def test_the_driver_wants_a_wait_however_soon_the_work_was_done(device, loader):
    x, queue = full(device, 0), device.default_queue
    event = queue.record()
    time.sleep(0.05)
    assert loader.status("zeMemFree", device.native, x.native)
    assert loader.status("zeEventHostReset", event.native)
    assert loader.status("zeCommandListAppendBarrier", queue.native, event.native, 0, None)
    assert len(state.violations) == 3
    state.violations.clear()


# Launches


@pytest.mark.parametrize("foreign", [False, True])
def test_a_repeated_launch_makes_one_call(device, program, foreign):
    kernel, x, y = program.kernel("saxpy") if foreign else saxpy, ones(device), ones(device)
    for _ in range(2):
        kernel.launch(1024, 1.0, x, y)
    assert calls_of(lambda: kernel.launch(1024, 1.0, x, y)) == {LAUNCH: 1}
    changed = {} if ONE_CALL else {"zeKernelSetArgumentValue": 1}
    assert calls_of(lambda: kernel.launch(1024, 10.0, x, y)) == {LAUNCH: 1, **changed}
    assert (y.numpy() == 14).all()


def test_the_group_size_is_set_when_it_changes(device, program):
    kernel, x, y = program.kernel("saxpy"), ones(device), ones(device)
    kernel.launch(1024, 1.0, x, y)
    changed = {} if ONE_CALL else {"zeKernelSetGroupSize": 1}
    assert calls_of(lambda: kernel.launch(1024 - 32, 1.0, x, y)) == {LAUNCH: 1, **changed}
    assert y.numpy()[[991, 992]].tolist() == [3, 2]


def test_a_freed_argument_is_set_again(device):
    for value in range(4):  # The same address comes back, for another allocation.
        x = pk.empty(1 << 16, np.int32, device=device)
        store.launch(x.size, x, value)
        assert (x.numpy() == value).all()
        del x
        device.release_memory()


def test_groups_fit_the_kernels_registers(device, monkeypatch):
    kernel, x = nonzero(771), pk.zeros(100_000, np.int32, device=device)
    monkeypatch.setattr(settings, "most_threads", 64)
    kernel.launch(x.size, x)
    assert (x.numpy() == 771).all()
    with pytest.raises(ValueError, match="at most 64"):
        pk.Program.from_binary(sources.module(), device).kernel("nothing").launch(128, local_size=128)


def test_too_many_groups(device, program):
    with pytest.raises(ValueError, match="too many groups"):
        program.kernel("nothing").launch(2**33, local_size=1)
    with pytest.raises(ValueError, match="too many groups"):
        pk.kernel(lambda: None).launch(2**50, queue=device.default_queue)


def test_threads_share_a_kernel_and_a_queue(device):
    arrays = [pk.zeros(LENGTH * n, np.float32, device=device) for n in range(1, 7)]
    x = ones(device)

    def work(y):
        for _ in range(100):
            saxpy.launch(y.size, float(y.size), x, y)
            device.default_queue.record()
            time.sleep(0)

    threads = [threading.Thread(target=work, args=(y,)) for y in arrays]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert all((y.numpy() == 100 * y.size).all() for y in arrays)


@pytest.mark.parametrize("wait", [pk.Queue.wait, lambda queue: queue.record().wait()])
def test_ctrl_c_interrupts_a_wait(device, wait):
    queue, x = device.queue(), full(device, 6)
    with commands.held_up(queue.native):
        increment.launch(LENGTH, x, queue=queue)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
            wait(queue)
    assert (x.numpy() == 7).all()


def test_a_forked_child_never_calls_the_driver(device):
    x, other = full(device, 0), pk.device("level_zero:1")
    for _ in range(3):
        increment.launch(LENGTH, x)
    event = device.default_queue.record()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        before, refused = calls.copy(), 0
        try:
            for action in lambda: increment.launch(LENGTH, x), x.numpy, event.wait, other.queue:
                with pytest.raises(pk.DriverError, match="fork"):
                    action()
                refused += 1
            del x, event, action
            gc.collect()
        finally:
            os._exit(refused != 4 or calls != before)
    assert os.waitpid(child, 0)[1] == 0
    assert (x.numpy() == 3).all()


def test_two_devices(device):
    other = pk.device("level_zero:1")
    x, y = full(device, 5), full(other, 0)
    pk.copy(y, x)
    increment.launch(LENGTH, y)
    assert (y.numpy() == 6).all() and other.info.uuid != device.info.uuid and other.native != device.native


# Memory


@pytest.mark.parametrize("kind", ["device", "host", "shared"])
def test_an_array_above_4_gib(device, kind):
    x = pk.empty(5 << 30, np.uint8, device=device, memory=kind)
    ends = x[:: x.size - 1]
    ends.fill(3)
    increment.launch(2, ends)
    assert ends.numpy().tolist() == [4, 4] and x[-1].item() == 4
    del x, ends
    device.release_memory()


def test_memory_runs_out_when_it_is_allocated(device):
    kept = pk.empty(10 << 30, np.uint8, device=device)
    device.release_memory()
    count = len(memory.allocations)
    for nbytes in 10 << 30, 1 << 61:
        with pytest.raises(MemoryError, match="cannot allocate"):
            pk.empty(nbytes, np.uint8, device=device)
    assert len(memory.allocations) <= count and kept.size


def test_prefetch(device):
    x = full(device, 2, "shared")
    assert calls_of(x.prefetch) == {"zeCommandListAppendMemoryPrefetch": 1}
    assert not calls_of(lambda: x.prefetch("host"))
    assert (np.asarray(x) == 2).all()


# Events


def test_events_are_reused(device):
    first, second, x = device.queue(), device.queue(), full(device, 0)
    pools = calls["zeEventPoolCreate"]
    for _ in range(20 * events.POOL_EVENTS):
        increment.launch(LENGTH, x, queue=first)
        second.wait_for(first.record())
        second.wait()
    assert calls["zeEventPoolCreate"] <= pools + 1


def test_an_event_is_not_reset_while_a_queue_waits_for_it(device):
    first, second = device.queue(), device.queue()
    with commands.held_up(second.native):
        with commands.held_up(first.native):
            second.wait_for(first.record())
        pool = device.open().context._events
        for _ in range(len(pool._stamps) + 1):
            first.record().wait()


def test_the_host_may_run_far_ahead(device):
    queue = device.queue()
    with commands.held_up(queue.native):
        assert calls_of(lambda: all(queue.record() for _ in range(3000)))["zeEventQueryStatus"] < 4 * 3000


@pytest.mark.parametrize("wraps", [0, 1, 3])
def test_timestamps_wrap(device, monkeypatch, wraps):
    period, rate, queue = 1 << settings.timestamp_bits, settings.ticks_per_second, device.queue()
    (probe := queue.record()).wait()
    now = ctypes.c_uint64.from_address(device.open().context._events._stamps[probe.native]).value
    monkeypatch.setattr(settings, "clock_offset", -(now + 60 * rate) % period)  # a minute before it wraps
    start, later = queue.record(), 120 + wraps * period / rate
    settings.clock_offset += round(later * rate)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda real=time.monotonic: real() + later)
        end = queue.record()
    assert later <= end.seconds_since(start) < later + 30
    assert start.seconds_since(end) == -end.seconds_since(start)


# Native handles


def test_a_users_command_list_and_memory(device, loader):
    loader.call("zeDeviceGet", discovery.DRIVER, ctypes.c_uint32(1), handle := ctypes.c_void_p())
    wanted = s.CommandQueueDesc(ordinal=1, flags=Ze.COMMAND_QUEUE_FLAG_IN_ORDER, mode=2)
    own = loader.create("zeCommandListCreateImmediate", device.native, handle, wanted)
    loader.call("zeCommandListReset", own)
    address = loader.create("zeMemAllocDevice", device.native, s.DeviceMemAllocDesc(), 256, 64, handle)
    queue = pk.Queue.from_native(own, device, own=True)
    x, y = pk.Array.from_native(address, LENGTH, np.int32, device, own=True), full(device, 8)
    assert x.native == address >= 2**63 and queue.native == own

    rest = x.native, y.native, x.nbytes, None, 0, None
    queue.native_command(
        lambda own: loader.call("zeCommandListAppendMemoryCopy", own, *rest), reads=[y], writes=[x]
    )
    increment.launch(LENGTH, x, queue=queue)
    assert (x.numpy() == 9).all()
    del x, y, queue
    device.wait()
    device.release_memory()
    gc.collect()
    for _ in range(2):
        device.queue().wait()
        device.wait()
    assert not memory.holding(address) and own not in state.live


def test_a_users_event(device, loader):
    wanted = s.EventPoolDesc(flags=Ze.EVENT_POOL_FLAG_HOST_VISIBLE, count=1)
    pool = loader.create(
        "zeEventPoolCreate", device.native, wanted, 1, ctypes.c_void_p(discovery.FIRST_DEVICE)
    )
    host = Ze.EVENT_SCOPE_FLAG_HOST
    handle = loader.create("zeEventCreate", pool, s.EventDesc(signal=host, wait=host))
    first, second, x = device.queue(), device.queue(), full(device, 0, "host")
    seen = np.asarray(x)
    slow_assign(x, full(device, 4), first)
    loader.call("zeCommandListAppendBarrier", first.native, handle, 0, None)
    second.wait_for(event := pk.Event.from_native(handle, device, own=True))
    second.wait()
    assert (seen == 4).all()
    with pytest.raises(ValueError, match="tell the time"):
        event.seconds_since(first.record())
    del event
    gc.collect()
    assert handle not in state.live and not commands.EventPool.of(pool).taken


def test_a_null_queue_is_refused(device):
    with pytest.raises(ValueError, match="null"):
        pk.Queue.from_native(0, device)


# Programs


def test_arguments_of_every_kind(device, program):
    packed, vector = np.dtype([("tag", "i1"), ("weight", "i8")]), np.dtype([("v", "f4", 4)])
    kernel = program.kernel("by_value", [pk.pointer(np.float64), sources.MIXED, np.uint8, vector, packed])
    out = pk.zeros(1, np.float64, device=device)
    for n in range(3):
        kernel.launch(1, out, (1, 0.5, (0, 0, 20 + n)), 200, ((0, 0, 3000, 0),), (0, 40000))
        assert out.item() == 43221.5 + n
    flag = pk.zeros(1, np.int32, device=device)
    for maybe in flag, None, flag:
        program.kernel("is_null").launch(1, flag, maybe)
        assert flag.item() == (maybe is None)


def test_local_memory(device, program):
    kernel, x = program.kernel("reverse"), pk.asarray(np.arange(64, dtype=np.int32), device=device)
    for size in 8, 32:
        expected = x.numpy().reshape(-1, size)[:, ::-1].ravel() + 100
        kernel.launch(64, 4 * size, x, 4 * size, local_size=size)
        assert (x.numpy() == expected).all()
    with pytest.raises(ValueError, match="limit of 65536 bytes"):
        kernel.launch(64, 40_000, x, 40_000, local_size=8)


@pytest.mark.parametrize("native", [False, True])
def test_a_demanded_group_size(device, program, native):
    loaded = pk.Program.from_binary(program.binary, device) if native else program
    kernel, x = loaded.kernel("fixed", [pk.pointer(np.uint32)]), np.zeros((4, 8), np.uint32)
    for wrong in None, (2, 4):
        with pytest.raises(ValueError, match=r"groups of \(4, 2, 1\)"):
            kernel.launch((8, 4), x, local_size=wrong)
    kernel.launch((8, 4), x, local_size=(4, 2))
    assert (x == np.tile([[0, 1, 2, 3], [10, 11, 12, 13]], (2, 2))).all()


def test_variables(device, program):
    launches, steps = program.variable("launches", np.int32), program.variable("steps", np.int16)
    program.kernel("step_by").launch(3, 1)
    assert launches.item() == 60 and steps.numpy().tolist() == [1, 20, 300]
    with pytest.raises(ValueError, match="read-only"):
        steps.fill(0)


def test_a_cooperative_launch(device, program):
    kernel, x, y = program.kernel("saxpy", cooperative=True), ones(device, 4096), ones(device, 4096)
    assert "zeCommandListAppendLaunchCooperativeKernel" in calls_of(lambda: kernel.launch(2048, 1.0, x, y))
    with pytest.raises(ValueError, match="more groups than the device can run at once"):
        kernel.launch(4096, 1.0, x, y)
    assert y.numpy()[[2047, 2048]].tolist() == [2, 1]


def test_foreign_kernels_may_follow_addresses(device, program):
    program.kernel("nothing").launch(1)
    assert modules.Kernel.all()[-1].indirect == 7


def test_a_native_binary_goes_out_and_comes_back(device, program):
    loaded = pickle.loads(pickle.dumps(pk.Program.from_binary(program.binary, device)))
    assert loaded.kernel_names == program.kernel_names and modules.builds[-1] == Ze.MODULE_FORMAT_NATIVE
    signature, y = program.kernel("saxpy").signature, ones(device)
    loaded.kernel("saxpy", signature).launch(1024, 2.0, ones(device), y)
    assert (y.numpy() == 3).all() and loaded.variable("steps", np.int16).numpy().tolist() == [1, 20, 300]
    with pytest.raises(TypeError, match="has 2 parameters, and kernel saxpy has 3"):
        loaded.kernel("saxpy", signature[:2])
    with pytest.raises(LookupError, match="no variable 'absent'"):
        loaded.variable("absent", np.int32)
    with pytest.raises(pk.BinaryError, match="INVALID_NATIVE_BINARY" + ".*\n.*another device" * HAS_LOGS):
        pk.Program.from_binary(program.binary[:-1], device)


def test_built_modules_are_kept_on_disk(device, monkeypatch, tmp_path):
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pk.store, "_hash_source", pk.store._fingerprint)

    def formats():
        start = len(modules.builds)
        pk.Program.from_binary(sources.module(), device).kernel("nothing").launch(1)
        return modules.builds[start:]

    native, spirv = Ze.MODULE_FORMAT_NATIVE, Ze.MODULE_FORMAT_IL_SPIRV
    assert [formats(), formats()] == [[spirv], [native]]
    monkeypatch.setattr(settings, "release", 2)  # It now refuses what it built before.
    assert [formats(), formats()] == [[native, spirv], [native]]


def test_unresolved_symbols_are_named(device):
    unload()
    count = len(modules.Module.all())
    for _ in range(2):
        with pytest.raises(pk.BinaryError, match="does not define" + "(?s:.*)elsewhere" * HAS_LOGS):
            pk.Program.from_binary(sources.unresolved(), device)
    assert len(modules.Module.all()) == count


def test_a_failed_build_gives_the_drivers_log(device, monkeypatch):
    kernel, x = nonzero(772), full(device, 0)
    with monkeypatch.context() as patch:
        patch.setattr(modules.opencl, "build", lambda *_: (False, b"out of registers"))
        with pytest.raises(
            pk.BinaryError, match="cannot build put.*BUILD_FAILURE" + "\nout of reg" * HAS_LOGS
        ):
            kernel.launch(LENGTH, x)
    kernel.launch(LENGTH, x)
    assert (x.numpy() == 772).all()


def test_nothing_leaks(device):
    table = np.arange(LENGTH, dtype=np.int32)
    table.flags.writeable = False

    def counts(value):
        def look_up(x):
            x[pk.global_id(0)] = table[pk.global_id(0)] + value

        pk.kernel(look_up).launch(LENGTH, x := full(device, 0))
        assert (x.numpy() == table + value).all()
        pk.Program.from_binary(sources.module(), device).variable("launches", np.int32)
        variants._families.clear()
        del x
        unload()
        device.release_memory()
        return len(memory.allocations), *(
            len(kind.all()) for kind in (modules.Module, modules.Kernel, modules.Log)
        )

    assert counts(1) == counts(2)


# Recordings


@pytest.fixture
def record(device, program, monkeypatch):
    """Records `y += x` for each (x, y, earlier commands), and gives a function that replays them."""
    context, queue, recordings = device.open().context, device.default_queue.native, []

    def record(launches, **options):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(variants.Program, "submit", lambda self, _, words: found.append((self, words)))
            for x, y, _ in launches:
                program.kernel("saxpy", **options).launch(x.size, 1.0, x, y)
        listed = [
            Command(each.submitter, each.plan, array("q", words), after)
            for (each, words), (*_, after) in zip(found, launches, strict=True)
        ]
        if not (recording := context.record_commands(queue, listed)):
            return None
        recordings.append(recording)
        submit = Submit(recording.submitter.function)
        return lambda: submit(recording.submitter.state, queue, None)

    yield record
    device.wait()
    for recording in recordings:
        recording.release()
    assert not commands.RegularList.all()


if ONE_CALL:

    @pytest.mark.parametrize("length", [2, 40])
    def test_a_replay_is_one_submission(device, record, length):
        x, y = ones(device), ones(device)
        replay = record([(x, y, (n - 1,) if n else ()) for n in range(length)])
        assert y.numpy()[0] == 1
        for turn in range(5):
            reuse = dict.fromkeys(("zeEventHostSynchronize", "zeEventHostReset") if turn >= 2 else (), 1)
            assert calls_of(replay) == {APPEND_LISTS: 1, **reuse}
            assert (y.numpy() == 1 + (turn + 1) * length).all()

    def test_only_dependent_launches_are_kept_apart(device, record):
        a, b, c, d = (ones(device) for _ in range(4))
        replay = record([(a, b, ()), (b, d, (0,)), (a, c, ()), (c, d, (1, 2))])
        assert list(map(len, commands.RegularList.all()[0].stages)) == [3, 2, 2, 0]  # with barriers
        assert not replay() and (d.numpy() == 5).all()

    def test_a_list_is_not_queued_while_it_runs(device, record):
        x, y = ones(device), ones(device)
        replay = record([(x, y, ()), (y, x, (0,))])
        with commands.held_up(device.default_queue.native):
            made = calls_of(lambda: [replay() for _ in range(5)])
        assert (made[APPEND_LISTS], made[LAUNCH]) == (2, 6)
        assert (x.numpy()[0], y.numpy()[0]) == (144, 89)

    def test_a_replay_fails_or_does_without(device, record, monkeypatch):
        x, y = ones(device), ones(device)
        replay = record([(x, y, ()), (x, y, (0,))])
        monkeypatch.setitem(settings.failures, APPEND_LISTS, Result.ERROR_DEVICE_LOST)
        assert replay() == Result.ERROR_DEVICE_LOST
        settings.failures[APPEND_LISTS] = Result.ERROR_UNSUPPORTED_FEATURE
        assert not replay() and calls_of(replay) == {LAUNCH: 2} and (y.numpy() == 5).all()

    @pytest.mark.parametrize("symbol", ["zeCommandListCreate", LAUNCH, "zeCommandListClose"])
    def test_a_failed_recording_leaves_nothing(device, record, monkeypatch, symbol):
        launches = [(ones(device), ones(device), ())] * 2
        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setitem(settings.failures, symbol, Result.ERROR_OUT_OF_DEVICE_MEMORY)
            record(launches)


def test_what_is_not_recorded(device, record):
    launches = [(ones(device), ones(device), ()) for _ in range(2)]
    assert not record(launches, cooperative=True) and bool(record(launches)) == ONE_CALL


# Failures


@pytest.mark.parametrize(
    "symbol",
    [
        "zeCommandListCreateImmediate",
        "zeModuleCreate",
        "zeModuleGetProperties",
        "zeKernelCreate",
        "zeKernelGetProperties",
        *(() if ONE_CALL else ("zeKernelSetArgumentValue", "zeKernelSetGroupSize")),
        LAUNCH,
        "zeCommandListAppendWriteGlobalTimestamp",
        "zeCommandListAppendBarrier",
        "zeEventQueryStatus",
        "zeCommandListAppendMemoryCopy",
        "zeCommandListHostSynchronize",
    ],
)
def test_a_failed_call_is_named_and_can_be_tried_again(device, monkeypatch, symbol):
    x, value = full(device, 0), 1000 + sum(symbol.encode())
    kernel = nonzero(value)

    def work():
        kernel.launch(LENGTH, x, queue=(queue := device.queue()))
        queue.record().wait()
        return x.numpy()

    with monkeypatch.context() as patch, pytest.raises(pk.DriverError, match="ZE_RESULT_ERROR_DEVICE_LOST"):
        patch.setitem(settings.failures, symbol, Result.ERROR_DEVICE_LOST)
        work()
    assert (work() == value).all()

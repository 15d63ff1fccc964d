"""The cuda and hip adapters against stand-in drivers: call order, geometry and every error path."""

import ctypes
import itertools
import math
import os
import signal
import threading

import numpy as np
import pytest
from adapters import stand_in
from adapters.images import SUBMIT

from polykern import errors
from polykern.adapters import BACKENDS
from polykern.adapters.interface import Image, Place
from polykern.compiler.guards import ALWAYS
from polykern.compiler.plan import Plan
from polykern.spec import Feature, ImageFormat, MemoryKind, Word

PLAN = Plan(ImageFormat.PTX, "k", "blur", 1, Word.ARGUMENTS + 2, ALWAYS, (), 1, 10, False)


@pytest.fixture(params=[stand_in.StandIn, stand_in.HipStandIn], ids=lambda kind: kind.backend)
def driver(request, monkeypatch):
    return request.param().install(monkeypatch)


@pytest.fixture
def context(driver):
    opened = BACKENDS[driver.backend]().open(0)
    opened.stand_in = driver
    return opened


def load(context, image=None, format=None):
    own = context.stand_in
    return context.load(Image(format or own.format, image or own.image, PLAN.kernel_name))


def prepare(context, **changes):
    return context.prepare(load(context), PLAN._replace(**changes))


def launch(context, *size, queue=0, **changes):
    submitter = prepare(context, rank=len(size), **changes)
    words = np.array([11, 12, 13, *(*size, 1, 1)[:3], 0, 0, 0, -5, 1 << 62], np.int64)
    return SUBMIT(submitter.function)(submitter.state, queue, words.ctypes.data)


def test_listing_devices_opens_no_context(driver):
    adapter = BACKENDS[driver.backend]()
    assert not driver.calls
    first, second = adapter.devices()
    assert (first.name, second.name) == ("Stand-in 0", "Stand-in 1")
    assert first.target == driver.target
    assert (first.memory_bytes, first.compute_units, first.max_local_size) == (80 << 30, 132, 1024)
    assert first.max_local_shape == (64, 1024, 1024)
    assert driver.calls[0] == (driver.symbols.initialize, 0)
    assert not driver.called(driver.symbols.retain_context or driver.symbols.push_context)


def test_identity_features_and_addresses(driver, context):
    driver.limits["concurrent_managed_access"] = 0
    adapter = BACKENDS[driver.backend]()
    info = adapter.devices()[1]
    assert info.uuid == "01020304-0506-0708-090a-0b0c0d0e0f10"
    assert Feature.SHARED_MEMORY in info.features and Feature.PREFETCH not in info.features
    memory = context.allocate(64, MemoryKind.SHARED)
    assert (adapter.locate(memory.handle), adapter.locate(64)) == (1, None)
    for to_host in False, True:
        context.prefetch(7, Place(memory, 8), 16, to_host)
    assert driver.called(driver.symbols.prefetch) == [[memory.handle + 8, 16, to, 7] for to in (0, 2**32 - 1)]
    with (second := adapter.open(1)).current():
        assert driver.contexts == [second.native] == [driver.context_of(1)]
    assert not driver.contexts


def test_a_missing_or_broken_driver(driver, monkeypatch, tmp_path):
    monkeypatch.undo()
    files = [str(tmp_path / f"libdriver.so.{major}") for major in (2, 1)]
    adapter = type(BACKENDS[driver.backend]())(driver.api._replace(files=lambda: files))
    with pytest.raises(
        errors.DriverError, match=rf"{driver.api.name} driver is not installed.*libdriver\.so\.2"
    ):
        adapter.devices()
    (tmp_path / "libdriver.so.1").write_text("broken")
    with pytest.raises(errors.DriverError, match=r"cannot be loaded.*libdriver\.so\.1"):
        adapter.devices()


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        ({"initialize": 100}, "finds no device"),
        ({"initialize": 101}, "finds no device"),
        ({"initialize": 3}, "fork"),
        ({"initialize": 803}, r"did not start: reason 803 \(ERROR_803\)"),
        ({"initialize": 34, "error_name": 34}, "did not start: 34"),
    ],
)
def test_a_driver_that_does_not_start_says_why(driver, failures, message):
    driver.failures = {getattr(driver.symbols, role): status for role, status in failures.items()}
    with pytest.raises(errors.DriverError, match=message):
        BACKENDS[driver.backend]().devices()


def test_an_old_or_empty_driver_says_so(driver):
    version, versions = {"cuda": (10_020, r"10\.2, and 11\.0"), "hip": (50_422_804, r"5\.4, and 5\.5")}[
        driver.backend
    ]
    for attribute, value, message in [
        ("device_count", 0, "finds no device"),
        ("version", version, f"too old: it supports {versions} is needed"),
        ("absent", {driver.symbols.allocate_shared}, f"too old.*{driver.symbols.allocate_shared}"),
    ]:
        setattr(driver, attribute, value)
        with pytest.raises(errors.DriverError, match=message):
            BACKENDS[driver.backend]().devices()


@pytest.mark.parametrize("index", [None, 1, 2])
def test_current_context_is_left_alone(driver, index):
    driver.device_count, own = 3, driver.context_of(1)
    context = BACKENDS[driver.backend]().open(1)
    context.stand_in = driver
    driver.contexts[:] = current = [] if index is None else [driver.context_of(index)]
    context.wait(context.make_queue())
    assert launch(context, 100) == 0
    driver.failures = {driver.symbols.launch: 701, driver.symbols.create_stream: 1}
    assert launch(context, 100) == 701
    with pytest.raises(errors.DriverError, match=driver.symbols.create_stream):
        context.make_queue()
    assert driver.contexts == current
    pushed = driver.called(driver.symbols.push_context)
    assert pushed[:1] == ([] if index == 1 else [[own]])


def test_nothing_is_called_or_popped_if_the_context_cannot_be_made_current(driver):
    context = BACKENDS[driver.backend]().open(1)
    driver.failures = {driver.symbols.push_context: 709}
    with pytest.raises(errors.DriverError, match="ERROR_709"):
        context.make_queue()
    symbols = driver.symbols
    watched = symbols.push_context, symbols.create_stream, symbols.pop_context
    assert [symbol for symbol, *_ in driver.calls if symbol in watched] == [symbols.push_context]


def test_first_launches_from_eight_new_threads(driver, context):
    results = []
    threads = [
        threading.Thread(target=lambda: results.append((launch(context, 1000), driver.contexts)))
        for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [(0, [])] * 8
    assert len(driver.launches) == 8


@pytest.mark.parametrize("kind", MemoryKind)
def test_memory_round_trip(driver, context, kind):
    memory, queue = context.allocate(100, kind), context.make_queue()
    assert memory.host_address == (None if kind == MemoryKind.DEVICE else memory.handle)
    source, result = np.arange(20, dtype=np.uint8), np.zeros(10, np.uint8)
    context.copy(queue, Place(memory, 30), Place(None, source.ctypes.data), 20)
    context.copy(queue, Place(None, result.ctypes.data), Place(memory, 35), 10)
    assert result.tolist() == list(range(5, 15))
    context.free(memory, kind)
    context.free(context.allocate(0, kind), kind)
    context.release_queue(queue)
    assert not driver.live


@pytest.mark.parametrize("nbytes", [1 << 40, (1 << 64) + 8])
def test_out_of_memory(context, nbytes):
    with pytest.raises(errors.OutOfMemoryError, match=f"{nbytes:,} bytes of device memory"):
        context.allocate(nbytes, MemoryKind.DEVICE)


def test_queues_and_events(driver, context):
    queue = context.make_queue()
    assert driver.called(driver.symbols.create_stream)[0][1] == driver.numbers.stream_non_blocking
    start, end, untimed = (context.record(queue, timed) for timed in (True, True, False))
    assert [flags for _, flags in driver.called(driver.symbols.create_event)] == [0, 0, 2]
    context.order_after(queue, untimed)
    driver.busy_queries = 50
    assert not context.is_done(end)
    context.wait_event(end)
    assert driver.busy_queries == 0
    assert context.is_done(end)
    assert context.seconds_between(start, end) == 0.25
    for event in start, end, untimed:
        context.release_event(event)
    assert context.record(queue, False) == untimed
    context.release_event(untimed)
    with pytest.raises(errors.DriverError, match=driver.symbols.record_event):
        context.record(12345, False)
    assert driver.live == {queue: "stream"}


def test_a_wait_reports_failed_work(driver, context):
    driver.failures = {driver.symbols.query_stream: 700}
    with pytest.raises(errors.DriverError, match="queued work failed: reason 700") as caught:
        context.wait(0)
    assert ("The device is lost" in str(caught.value)) == (driver.backend == "cuda")


@pytest.mark.parametrize("operation", ["wait", "read back"])
def test_ctrl_c_interrupts_a_wait(driver, context, operation, monkeypatch):
    """The signal comes while the wait sleeps: the stand-in's callbacks would swallow its exception."""
    memory, result = context.allocate(8, MemoryKind.DEVICE), ctypes.c_int64()
    driver.busy_queries = 1 << 60
    monkeypatch.setattr("time.sleep", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        if operation == "wait":
            context.wait(0)
        else:
            context.copy(0, Place(None, ctypes.addressof(result)), Place(memory, 0), 8)
    assert driver.contexts == []


def test_failed_loads_say_why_and_leak_nothing(driver, context):
    reason = {"cuda": r"Missing \.version", "hip": "ERROR_209"}[driver.backend]
    with pytest.raises(errors.DriverError, match=rf"(?s)cannot load blur.*{reason}"):
        load(context, b"garbage")
    with pytest.raises(errors.DriverError, match="cannot load a CPU_OBJECT"):
        load(context, format=ImageFormat.CPU_OBJECT)
    program = load(context)
    with pytest.raises(errors.DriverError, match=driver.symbols.get_function):
        context.prepare(program, PLAN._replace(entry="other"))
    with pytest.raises(errors.ArgumentValueError, match=r"\(32, 64\).*at most 1024 work-items"):
        context.prepare(program, PLAN._replace(rank=2, local_size=(32, 64)))
    context.release_program(program)
    driver.failures = {driver.symbols.load_module: 222}
    with pytest.raises(
        errors.DriverError, match="too old to load blur" if driver.backend == "cuda" else "ERROR_222"
    ):
        load(context)
    assert not driver.live


def test_the_words_are_the_parameters(driver, context):
    assert launch(context, 1 << 20, queue=1 << 45, items_per_unit=4) == 0
    words = [11, 12, 13, 1 << 20, 1, 1, 0, 0, 0, -5, 1 << 62]
    assert driver.launches == [((1024, 1, 1), (256, 1, 1), 1 << 45, words)]


@pytest.mark.parametrize(
    ("size", "local_size", "grid", "block"),
    [
        ((1,), None, (1, 1, 1), (1, 1, 1)),
        ((8192,), None, (256, 1, 1), (32, 1, 1)),
        ((4096, 4096), None, (64, 1024, 1), (64, 4, 1)),
        ((4096, 320), None, (10, 512, 1), (32, 8, 1)),
        ((2, 1 << 20), None, (8192, 1, 1), (128, 2, 1)),
        ((850_000, 3), None, (1, 10_000, 1), (3, 85, 1)),
        ((640_000, 1, 1), None, (1, 1, 10_000), (1, 1, 64)),
        ((2048,), (1024,), (2, 1, 1), (1024, 1, 1)),
        ((6, 20, 70), (2, 5, 7), (10, 4, 3), (7, 5, 2)),
    ],
)
def test_geometry(driver, context, size, local_size, grid, block):
    assert launch(context, *size, local_size=local_size) == 0
    assert [launched[:2] for launched in driver.launches] == [(grid, block)]


@pytest.mark.parametrize("most_threads", [1024, 96])
def test_every_shape_is_covered_with_little_waste(driver, context, most_threads):
    driver.most_threads = most_threads
    for size in itertools.product([1, 3, 70], [1, 9, 1001], [1, 2, 33, 129, 257, 5000]):
        assert launch(context, *size, items_per_unit=2) == 0
        grid, block, _, _ = driver.launches.pop()
        threads = -(-size[2] // 2), size[1], size[0]
        assert grid == tuple(-(-t // b) for t, b in zip(threads, block, strict=True))
        assert math.prod(grid) * math.prod(block) < 2 * math.prod(threads), size


@pytest.mark.parametrize("groups", [(70_000,), (70_000, 70_000), (70_000, 70_000, 70_000), (3, 1, 2**32 + 5)])
def test_a_grid_past_the_limits_is_split(driver, context, groups):
    assert launch(context, *groups, local_size=(1,) * len(groups)) == 0
    spans = [
        [(start, min(most, count - start)) for start in range(0, count, most)]
        for count, most in zip((*groups[::-1], 1, 1), (2**31 - 1, 65535, 65535), strict=False)
    ]
    origins = slice(Word.GROUP_ORIGIN, Word.ARGUMENTS)
    found = [tuple(zip(part.words[origins], part.grid, strict=True)) for part in driver.launches]
    assert sorted(found) == sorted(itertools.product(*spans))


def test_a_split_launch_stops_at_its_first_failure(driver, context):
    driver.failures = {driver.symbols.launch: 719}
    status = launch(context, 70_000, 70_000, 1, local_size=(1, 1, 1))
    assert len(driver.called(driver.symbols.launch)) == 1
    assert str(context.error(status)).startswith("the launch failed: reason 719 (ERROR_719)")


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_is_refused_and_never_reaches_the_driver(driver):
    adapter = BACKENDS[driver.backend]()
    context = adapter.open(0)
    context.stand_in = driver
    submitter, queue = prepare(context), context.make_queue()
    if (child := os.fork()) == 0:
        code = 1
        try:
            driver.calls.clear()
            words = np.ones(PLAN.words, np.int64)
            status = SUBMIT(submitter.function)(submitter.state, queue, words.ctypes.data)
            assert "forked" in str(context.error(status))
            for operation in context.make_queue, adapter.devices, lambda: adapter.open(1):
                with pytest.raises(errors.Error, match="forked"):
                    operation()
            context.release_queue(queue)
            code = len(driver.calls)
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert launch(context, 10) == 0

"""The cuda adapter against cuda.h and a stand-in driver: call order, geometry and every error path."""

import ctypes
import itertools
import math
import os
import re
import signal
import threading

import numpy as np
import pytest
from adapters import stand_in
from adapters.images import SUBMIT

from polykern import errors
from polykern.adapters import BACKENDS
from polykern.adapters.cuda import CUDA
from polykern.adapters.cuda_like import driver as driver_module
from polykern.adapters.cuda_like.layout import CALL_ARGUMENTS
from polykern.adapters.interface import Image, Place
from polykern.compiler.guards import ALWAYS
from polykern.compiler.plan import Plan, Target, Variant
from polykern.spec import Feature, ImageFormat, MemoryKind, Word

PLAN = Plan(ImageFormat.PTX, "k", "blur", 1, Word.ARGUMENTS + 2, ALWAYS, (), 1, 10, False)


@pytest.fixture
def cuda(monkeypatch):
    stand_in.header()
    library = stand_in.StandIn()
    monkeypatch.setattr(driver_module, "CDLL", {"libcuda.so.1": library}.get)
    return library


@pytest.fixture
def context(cuda):
    return BACKENDS["cuda"]().open(0)


def load(context, image=b".version 7.8", **changes):
    return context.load(Image.of(Variant(image, PLAN._replace(**changes))))


def prepare(context, **changes):
    return context.prepare(load(context), PLAN._replace(**changes))


def launch(context, *size, queue=0, **changes):
    submitter = prepare(context, rank=len(size), **changes)
    words = np.array([11, 12, 13, *(*size, 1, 1)[:3], 0, 0, 0, -5, 1 << 62], np.int64)
    return SUBMIT(submitter.function)(submitter.state, queue, words.ctypes.data)


@pytest.mark.parametrize("symbol", [*CUDA.symbols, *CUDA.listing])
def test_symbol_is_the_headers_version(symbol):
    plain = re.sub(r"_v\d$", "", symbol)
    renamed = re.search(rf"#define {plain}\s+(?:\w+\()?(\w+)", stand_in.header())
    assert symbol == (renamed[1] if renamed and plain not in stand_in.FIRST_VERSIONS else plain)
    assert len(stand_in.parameter_types(symbol)) <= CALL_ARGUMENTS or symbol.startswith("cuLaunch")


@pytest.mark.parametrize(("name", "value"), CUDA.numbers._asdict().items())
def test_number_is_the_headers(name, value):
    prefix = "CUDA_" if name.startswith("error") else "CU_"
    suffix = "_AS_INT" if name.startswith("launch_param") else ""
    assert stand_in.number(prefix + name.upper() + suffix) == value


def test_listing_devices_opens_no_context(cuda):
    adapter = BACKENDS["cuda"]()
    assert not cuda.calls
    first, second = adapter.devices()
    assert (first.name, second.name) == ("Stand-in 0", "Stand-in 1")
    assert first.target == Target("ptx", "sm_90")
    assert (first.memory_bytes, first.compute_units, first.max_local_size) == (80 << 30, 132, 1024)
    assert first.max_local_shape == (64, 1024, 1024)
    assert cuda.calls[0] == ("cuInit", 0)
    assert not cuda.called("cuDevicePrimaryCtxRetain")


def test_identity_features_and_addresses(cuda, context):
    cuda.limits["CONCURRENT_MANAGED_ACCESS"] = 0
    adapter = BACKENDS["cuda"]()
    info = adapter.devices()[1]
    assert info.uuid == "01020304-0506-0708-090a-0b0c0d0e0f10"
    assert Feature.SHARED_MEMORY in info.features and Feature.PREFETCH not in info.features
    memory = context.allocate(64, MemoryKind.SHARED)
    assert (adapter.locate(memory.handle), adapter.locate(64)) == (1, None)
    for to_host in False, True:
        context.prefetch(7, Place(memory, 8), 16, to_host)
    assert cuda.called("cuMemPrefetchAsync") == [[memory.handle + 8, 16, to, 7] for to in (0, 2**32 - 1)]
    with context.current():
        assert cuda.contexts == [context.native] == [1000]
    assert not cuda.contexts


def test_missing_driver(tmp_path):
    adapter = type(BACKENDS["cuda"]())(CUDA._replace(library=str(tmp_path / "libcuda.so.1")))
    with pytest.raises(errors.DriverError, match=r"CUDA driver is not installed.*libcuda\.so\.1"):
        adapter.devices()


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("absent", {"cuMemAllocManaged"}, "too old.*cuMemAllocManaged"),
        ("version", 10_020, r"too old: it supports 10\.2, and 11\.0 is needed"),
        ("failures", {"cuInit": 100}, "finds no device"),
        ("device_count", 0, "finds no device"),
        ("failures", {"cuInit": 3}, "fork"),
        ("failures", {"cuInit": 803}, r"did not start: reason 803 \(ERROR_803\)"),
        ("failures", {"cuInit": 34, "cuGetErrorName": 34}, "did not start: 34"),
    ],
)
def test_unusable_driver_says_why(cuda, attribute, value, message):
    setattr(cuda, attribute, value)
    with pytest.raises(errors.DriverError, match=message):
        BACKENDS["cuda"]().devices()


@pytest.mark.parametrize("current", [[], [77], [1001], [1000]])
def test_current_context_is_left_alone(cuda, context, current):
    cuda.contexts[:] = current
    context.wait(context.make_queue())
    assert launch(context, 100) == 0
    cuda.failures = {"cuLaunchKernel": 701, "cuStreamCreate": 1}
    assert launch(context, 100) == 701
    with pytest.raises(errors.DriverError, match="cuStreamCreate"):
        context.make_queue()
    assert cuda.contexts == current
    assert {c for (c,) in cuda.called("cuCtxPushCurrent_v2")} == (set() if current == [1000] else {1000})


def test_nothing_is_called_or_popped_if_the_context_cannot_be_made_current(cuda, context):
    cuda.failures = {"cuCtxPushCurrent_v2": 709}
    with pytest.raises(errors.DriverError, match="ERROR_709"):
        context.make_queue()
    assert cuda.calls[-3][0] == "cuCtxPushCurrent_v2"


def test_first_launches_from_eight_new_threads(cuda, context):
    results = []
    threads = [
        threading.Thread(target=lambda: results.append((launch(context, 1000), cuda.contexts)))
        for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [(0, [])] * 8
    assert len(cuda.launches) == 8


@pytest.mark.parametrize("kind", MemoryKind)
def test_memory_round_trip(cuda, context, kind):
    memory, queue = context.allocate(100, kind), context.make_queue()
    assert memory.host_address == (None if kind == MemoryKind.DEVICE else memory.handle)
    source, result = np.arange(20, dtype=np.uint8), np.zeros(10, np.uint8)
    context.copy(queue, Place(memory, 30), Place(None, source.ctypes.data), 20)
    context.copy(queue, Place(None, result.ctypes.data), Place(memory, 35), 10)
    assert result.tolist() == list(range(5, 15))
    context.free(memory, kind)
    context.free(context.allocate(0, kind), kind)
    context.release_queue(queue)
    assert not cuda.live


@pytest.mark.parametrize("nbytes", [1 << 40, (1 << 64) + 8])
def test_out_of_memory(context, nbytes):
    with pytest.raises(errors.OutOfMemoryError, match=f"{nbytes:,} bytes of device memory"):
        context.allocate(nbytes, MemoryKind.DEVICE)


def test_queues_and_events(cuda, context):
    queue = context.make_queue()
    assert cuda.called("cuStreamCreate")[0][1] == stand_in.number("CU_STREAM_NON_BLOCKING")
    start, end, untimed = (context.record(queue, timed) for timed in (True, True, False))
    assert [flags for _, flags in cuda.called("cuEventCreate")] == [0, 0, 2]
    context.order_after(queue, untimed)
    cuda.busy_queries = 50
    assert not context.is_done(end)
    context.wait_event(end)
    assert cuda.busy_queries == 0
    assert context.is_done(end)
    assert context.seconds_between(start, end) == 0.25
    for event in start, end, untimed:
        context.release_event(event)
    with pytest.raises(errors.DriverError, match="cuEventRecord"):
        context.record(12345, False)
    assert cuda.live == {queue: "stream"}


def test_a_wait_reports_failed_work(cuda, context):
    cuda.failures = {"cuStreamQuery": 700}
    with pytest.raises(errors.DriverError, match="queued work failed: reason 700"):
        context.wait(0)


@pytest.mark.parametrize("operation", ["wait", "read back"])
def test_ctrl_c_interrupts_a_wait(cuda, context, operation, monkeypatch):
    """The signal comes while the wait sleeps: the stand-in's callbacks would swallow its exception."""
    memory, result = context.allocate(8, MemoryKind.DEVICE), ctypes.c_int64()
    cuda.busy_queries = 1 << 60
    monkeypatch.setattr("time.sleep", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        if operation == "wait":
            context.wait(0)
        else:
            context.copy(0, Place(None, ctypes.addressof(result)), Place(memory, 0), 8)
    assert cuda.contexts == []


def test_failed_loads_say_why_and_leak_nothing(cuda, context):
    with pytest.raises(errors.DriverError, match=r"(?s)cannot load blur.*Missing \.version"):
        load(context, b"garbage")
    with pytest.raises(errors.DriverError, match="cannot load a CPU_OBJECT"):
        load(context, format=ImageFormat.CPU_OBJECT)
    program = load(context)
    with pytest.raises(errors.DriverError, match="cuModuleGetFunction"):
        context.prepare(program, PLAN._replace(entry="other"))
    with pytest.raises(errors.ArgumentValueError, match=r"\(32, 64\).*at most 1024 work-items"):
        context.prepare(program, PLAN._replace(rank=2, local_size=(32, 64)))
    context.release_program(program)
    cuda.failures = {"cuModuleLoadDataEx": 222}
    with pytest.raises(errors.DriverError, match="too old to load blur"):
        load(context)
    assert not cuda.live


def test_the_words_are_the_parameters(cuda, context):
    assert launch(context, 1 << 20, queue=1 << 45, items_per_unit=4) == 0
    words = [11, 12, 13, 1 << 20, 1, 1, 0, 0, 0, -5, 1 << 62]
    assert cuda.launches == [((1024, 1, 1), (256, 1, 1), 1 << 45, words)]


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
def test_geometry(cuda, context, size, local_size, grid, block):
    assert launch(context, *size, local_size=local_size) == 0
    assert [launched[:2] for launched in cuda.launches] == [(grid, block)]


@pytest.mark.parametrize("most_threads", [1024, 96])
def test_every_shape_is_covered_with_little_waste(cuda, context, most_threads):
    cuda.most_threads = most_threads
    for size in itertools.product([1, 3, 70], [1, 9, 1001], [1, 2, 33, 129, 257, 5000]):
        assert launch(context, *size, items_per_unit=2) == 0
        grid, block, _, _ = cuda.launches.pop()
        threads = -(-size[2] // 2), size[1], size[0]
        assert grid == tuple(-(-t // b) for t, b in zip(threads, block, strict=True))
        assert math.prod(grid) * math.prod(block) < 2 * math.prod(threads), size


@pytest.mark.parametrize("groups", [(70_000,), (70_000, 70_000), (70_000, 70_000, 70_000), (3, 1, 2**32 + 5)])
def test_a_grid_past_the_limits_is_split(cuda, context, groups):
    assert launch(context, *groups, local_size=(1,) * len(groups)) == 0
    spans = [
        [(start, min(most, count - start)) for start in range(0, count, most)]
        for count, most in zip((*groups[::-1], 1, 1), (2**31 - 1, 65535, 65535), strict=False)
    ]
    origins = slice(Word.GROUP_ORIGIN, Word.ARGUMENTS)
    found = [tuple(zip(part.words[origins], part.grid, strict=True)) for part in cuda.launches]
    assert sorted(found) == sorted(itertools.product(*spans))


def test_a_split_launch_stops_at_its_first_failure(cuda, context):
    cuda.failures = {"cuLaunchKernel": 719}
    status = launch(context, 70_000, 70_000, 1, local_size=(1, 1, 1))
    assert len(cuda.called("cuLaunchKernel")) == 1
    assert str(context.error(status)) == "the launch failed: reason 719 (ERROR_719)"


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_is_refused_and_never_reaches_the_driver(cuda):
    adapter = BACKENDS["cuda"]()
    context = adapter.open(0)
    submitter, queue = prepare(context), context.make_queue()
    if (child := os.fork()) == 0:
        code = 1
        try:
            cuda.calls.clear()
            words = np.ones(PLAN.words, np.int64)
            status = SUBMIT(submitter.function)(submitter.state, queue, words.ctypes.data)
            assert "forked" in str(context.error(status))
            for operation in context.make_queue, adapter.devices, lambda: adapter.open(1):
                with pytest.raises(errors.Error, match="forked"):
                    operation()
            context.release_queue(queue)
            code = len(cuda.calls)
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert launch(context, 10) == 0

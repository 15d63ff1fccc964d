"""The cuda adapter on a real GPU, with PTX written by hand."""

import ctypes
import signal

import numpy as np
import pytest
from adapters.images import SUBMIT

from polykern import errors
from polykern.adapters import BACKENDS
from polykern.adapters.interface import Image, Place
from polykern.compiler.guards import ALWAYS
from polykern.compiler.plan import Plan, Variant
from polykern.spec import ImageFormat, MemoryKind

# A launch of rank 3 whose work-items wait for word 10 nanoseconds, then count themselves in word 9's array.
INDEX = """
    mov.u32 %r0, %ctaid.{0}; mov.u32 %r1, %ntid.{0}; mov.u32 %r2, %tid.{0};
    ld.param.u64 %d1, [w{1}]; cvt.u64.u32 %d2, %r0; add.u64 %d1, %d1, %d2;
    cvt.u64.u32 %d2, %r1; cvt.u64.u32 %d3, %r2; mad.lo.u64 %d1, %d1, %d2, %d3;
    ld.param.u64 %d2, [w{2}]; setp.ge.u64 %p, %d1, %d2; @%p ret;
    mad.lo.u64 %d0, %d0, %d2, %d1;"""
PTX = f""".version 6.3
.target sm_50
.address_size 64
.visible .entry k({", ".join(f".param .u64 w{n}" for n in range(11))}) {{
    .reg .b32 %r<3>; .reg .b64 %d<4>; .reg .pred %p;
    mov.u64 %d0, 0; {INDEX.format("z", 8, 3)} {INDEX.format("y", 7, 4)} {INDEX.format("x", 6, 5)}
    ld.param.u64 %d1, [w10]; mov.u64 %d2, %globaltimer; add.u64 %d1, %d1, %d2;
WAIT: mov.u64 %d2, %globaltimer; setp.lt.u64 %p, %d2, %d1; @%p bra WAIT;
    ld.param.u64 %d1, [w9]; mad.lo.u64 %d1, %d0, 4, %d1; red.add.u32 [%d1], 1;
    ret;
}}""".encode()
PLAN = Plan(ImageFormat.PTX, "k", "count", 3, 11, ALWAYS, (), 1, 10, False)


@pytest.fixture(scope="module")
def context():
    adapter = BACKENDS["cuda"]()
    try:
        adapter.devices()
    except errors.DriverError as error:
        pytest.skip(str(error))
    return adapter.open(0)


def launch(context, queue, size, memory, nanoseconds=0, local_size=None):
    submitter = context.prepare(
        context.load(Image.of(Variant(PTX, PLAN))), PLAN._replace(local_size=local_size)
    )
    words = np.array([0, 0, 0, *size, 0, 0, 0, context.word(memory, 0), nanoseconds], np.int64)
    assert SUBMIT(submitter.function)(submitter.state, queue, words.ctypes.data) == 0


@pytest.mark.parametrize("kind", MemoryKind)
@pytest.mark.parametrize(
    ("size", "local_size"),
    [
        ((1, 1, 1), None),
        ((1, 1, 100_003), None),
        ((7, 333, 131), None),
        ((4_300_000, 1, 1), None),
        ((2, 70_000, 3), (1, 1, 1)),
        ((140_000, 3, 4), (2, 3, 2)),
    ],
)
def test_every_work_item_runs_once(context, size, local_size, kind):
    counts, queue = np.zeros(np.prod(size) + 1, np.uint32), context.make_queue()
    memory = context.allocate(counts.nbytes, kind)
    context.copy(queue, Place(memory, 0), Place(None, counts.ctypes.data), counts.nbytes)
    launch(context, queue, size, memory, local_size=local_size)
    context.copy(queue, Place(None, counts.ctypes.data), Place(memory, 0), counts.nbytes)
    context.wait(queue)
    assert (counts[:-1] == 1).all()
    assert counts[-1] == 0
    context.free(memory, kind)
    context.release_queue(queue)


def test_events_order_and_time_work_and_a_wait_is_interruptible(context):
    first, second, memory = context.make_queue(), context.make_queue(), context.allocate(4, MemoryKind.HOST)
    count = ctypes.c_uint32.from_address(memory.host_address)
    count.value = 0
    start = context.record(first, True)
    launch(context, first, (1, 1, 1), memory, 10**9)
    end = context.record(first, True)
    context.order_after(second, end)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        context.wait(second)
    signal.signal(signal.SIGALRM, previous)
    assert not context.is_done(end)
    context.wait(second)
    assert count.value == 1
    assert context.seconds_between(start, end) > 0.99


def test_errors_are_in_the_drivers_words(context):
    with pytest.raises(errors.DriverError, match=r"(?s)INVALID_PTX.*line \d+"):
        context.load(Image(PLAN.format, PTX.replace(b"red.add", b"red.nonsense"), "k"))
    with pytest.raises(errors.DriverError, match="too old"):
        context.load(Image(PLAN.format, PTX.replace(b"6.3", b"99.9"), "k"))
    with pytest.raises(errors.OutOfMemoryError):
        context.allocate(1 << 50, MemoryKind.DEVICE)


def test_the_current_context_is_left_alone(context):
    def current():
        handle = ctypes.c_void_p()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(handle)) == 0
        return handle.value

    before = current()
    launch(context, 0, (1, 1, 1), context.allocate(4, MemoryKind.DEVICE))
    context.wait(0)
    assert current() == before

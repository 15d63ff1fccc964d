"""Work that PyTorch's graph would miss is refused. PyTorch is the real one, told that it has the fake GPU."""

import ctypes
import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.kernels import increment

import polykern as pk
from polykern.interop import dlpack
from polykern.runtime import launcher

CurrentStream = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_int64)
)


@pytest.fixture
def pytorch(fake, monkeypatch):
    """Its state on this thread, and `start`."""
    torch = pytest.importorskip("torch")
    state = SimpleNamespace(stream=0, is_capturing=False, index=0, asked=set())

    @CurrentStream
    def current_stream(type, index, result):
        state.asked.add((type, index))
        result[0] = state.stream if index == state.index else 0
        return 0

    table = SimpleNamespace(current_stream=ctypes.cast(current_stream, ctypes.c_void_p).value)
    monkeypatch.setattr(dlpack, "exchange_table", lambda _: table)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.index)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda index: state.stream * (index == state.index), False
    )
    state.start = lambda: setattr(torch.cuda, "_initialized", True)
    yield state
    gc.unfreeze()  # or the kernels of test modules would not be found
    for table in [each for each in gc.get_objects() if issubclass(type(each), launcher.Table)]:
        table.forget()  # They may call `current_stream`.


def new_kernel():
    """The launcher has learned nothing of it."""
    return pk.kernel(increment.__wrapped__)


def test_whatever_has_no_queue_is_refused_and_does_not_run(fake, pytorch):
    x, y, kernel = pk.zeros((1, 4), device=fake), pk.zeros((1, 4), device=fake), new_kernel()
    row, pinned = x[0], pk.zeros((1, 4), device=fake, memory="host")
    function = pk.fuse(lambda x: x - x.max(axis=0))
    with fake.default_queue.capture() as graph:
        kernel.launch(4, row)
    pytorch.start()
    works = [lambda: kernel.launch(4, row), graph.replay, lambda: pk.copy(y, x), lambda: pk.copy(y, pinned)]
    works += [x.copy, lambda: y.fill(1), lambda: pk.zeros(4, device=fake), lambda: function(x)]
    for work in works * 5:
        work()
    pytorch.stream, pytorch.is_capturing = 77, True
    for work in works:
        with pytest.raises(pk.CaptureError, match=r"missing from it.*queue=pk.Queue.from_native"):
            work()
    assert row.numpy().tolist() == [10] * 4


@pytest.mark.parametrize("was_imported", [False, True])
def test_a_launch_that_was_native_before_pytorch_started(fake, pytorch, python_launches, was_imported):
    x, kernel = pk.zeros(4, device=fake), new_kernel()
    with pytest.MonkeyPatch.context() as patch:
        if not was_imported:
            patch.delitem(sys.modules, "torch.cuda")
        python_launches.clear()
        for _ in range(5):
            kernel.launch(4, x)
    assert len(python_launches) == 1
    pytorch.start()
    pytorch.stream, pytorch.is_capturing = 77, True
    with pytest.raises(pk.CaptureError):
        kernel.launch(4, x)
    pytorch.stream, pytorch.is_capturing = 0, False
    python_launches.clear()
    for _ in range(5):
        kernel.launch(4, x)
    assert len(python_launches) == 1 and pytorch.asked == {(dlpack.ROCM, 0)}
    assert x.numpy().tolist() == [10] * 4


def test_what_misses_nothing_goes_on(fake, pytorch):
    other, kernel, queue = pk.device("fake:1"), new_kernel(), fake.queue()
    x, y, host = pk.zeros(4, device=fake), pk.zeros(4, device=other), np.zeros(4)
    with queue.capture() as graph:
        kernel.launch(4, x)
    pytorch.start()
    pytorch.stream = queue.native
    for _ in range(3):
        kernel.launch(4, x)  # PyTorch is on another stream, but captures nothing.
    pytorch.is_capturing = True
    for _ in range(3):
        kernel.launch(4, x, queue=fake.default_queue)
        graph.replay()  # on the very stream
        kernel.launch(4, y)
        kernel.launch(4, host)
    assert (x.numpy()[0], y.numpy()[0], host[0]) == (9, 3, 3) and (dlpack.ROCM, 1) in pytorch.asked

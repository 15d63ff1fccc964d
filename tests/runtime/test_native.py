"""Native handles, native commands and `__cuda_array_interface__`, with the mock driver as the other party."""

import gc
import time
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.fake import Poisoned
from runtime.kernels import assign, increment, store

import polykern as pk
from polykern.interop import dlpack
from polykern.runtime.layout import contiguous
from polykern.spec import MemoryKind

INT = np.dtype(np.int32)


def full(device, value):
    return pk.full(64, value, INT, device=device)


def at(address):
    return contiguous(INT, (64,)).over(address, None)


@pytest.fixture
def driver(fake):
    return fake.open().context


@pytest.mark.parametrize("own", [False, True])
def test_a_queue_is_destroyed_only_if_owned(fake, driver, own, python_launches):
    handle, x = driver.make_queue(), full(fake, 0)
    for _ in range(3):
        increment.launch(64, x, queue=fake.queue())
    fake.wait()
    queue = pk.Queue.from_native(handle, fake, own=own)
    for _ in range(3):
        driver.put(handle, lambda: at(x.native).__imul__(2))
        increment.launch(64, x, queue=queue)
        assert queue.native == handle
    assert x.numpy()[0] == 31
    driver.put(handle, lambda: at(x.native).fill(7))
    queue.wait()
    assert at(x.native)[0] == 7
    if not own:
        driver.release_queue(handle)  # Its owner may do so once the calls that were given it have returned.
    del queue
    x.fill(1)
    fake.wait()
    gc.collect()
    fake.queue()
    assert handle not in driver.queues


@pytest.mark.parametrize("own", [False, True])
def test_an_event_is_destroyed_only_if_owned(fake, driver, own):
    stream, seen, queue = driver.make_queue(), [], fake.queue()
    driver.put(stream, lambda: seen.append(1))
    event = pk.Event.from_native(handle := driver.record(stream, False), fake, own=own)
    queue.wait_for(event)
    assert not event.done and event.native == handle
    queue.wait()
    assert event.done and seen
    del event
    assert (handle in driver.events) != own


@pytest.mark.parametrize("own", [False, True])
def test_memory_is_freed_only_if_owned_and_after_its_work(fake, driver, own):
    queue, y, address = fake.queue(), full(fake, 0), driver.allocate(256, MemoryKind.DEVICE).handle
    driver.put(queue.native, lambda: np.copyto(at(address), np.arange(64)))
    x = pk.Array.from_native(address, 64, INT, fake, own=own, queue=queue)
    assert x[2:].native == address + 8
    assign.launch(64, y, x[::-1], queue=fake.queue())
    del x
    assert address in driver.sizes and y.numpy().tolist() == list(range(64))[::-1]
    fake.wait()
    assert (address in driver.sizes) != own


def test_an_array_keeps_its_owner():
    owner = Poisoned(np.arange(6, dtype=INT))
    x = pk.Array.from_native(
        owner.values.ctypes.data, (3, 2), INT, "cpu", strides=(4, 12), owner=owner, writable=False
    )
    del owner
    assert x.numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(ValueError, match="read-only"):
        x.fill(0)


def test_handles_wait_for_callbacks(fake, driver):
    queue, x = fake.queue(), full(fake, 0)
    for value, wait in enumerate(
        [
            lambda: driver.wait(queue.native),
            lambda: (event := queue.record(), driver.wait_event(event.native)),
        ],
        1,
    ):
        queue.call(time.sleep, 0.02)
        store.launch(64, x, value, queue=queue)
        wait()
        assert at(x._address)[0] == value


@pytest.mark.parametrize("fails", [False, True])
def test_a_native_command_is_ordered_and_keeps_its_arrays(fake, driver, fails):
    first, second, third = (fake.queue() for _ in range(3))
    x, y = full(fake, 1), full(fake, 0)
    first.call(time.sleep, 0.02)
    increment.launch(64, x, queue=first)

    def command(stream):
        source, target = x.native, y.native
        driver.put(stream, lambda: np.multiply(at(source), 10, at(target)))
        return 1 / (not fails) * stream

    if fails:
        with pytest.raises(ZeroDivisionError):
            second.native_command(command, reads=[x], writes=[y])
    else:
        assert second.native_command(command, reads=[x], writes=[y]) == second.native
    x = None
    gc.collect()
    assert full(fake, -1).numpy()[0] == -1
    increment.launch(64, y, queue=third)
    assert y.numpy()[0] == 21


def test_a_native_command_on_the_host_runs_in_its_turn():
    queue, x = pk.device("cpu").queue(), full("cpu", 0)
    queue.call(time.sleep, 0.02)
    increment.launch(64, x, queue=queue)
    assert x.device.default_queue.native_command(lambda _: int(at(x.native)[0]), reads=[x]) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: pk.Queue.from_native("1", d), TypeError, "must be an integer"),
        (lambda d: pk.Queue.from_native(-1, d), ValueError, "cannot be -1"),
        (lambda d: pk.Queue.from_native(5, "cpu"), ValueError, "no native queues"),
        (lambda d: pk.Queue.from_native(0, d, own=True), ValueError, "default one"),
        (lambda d: pk.Queue.from_native((q := d.queue()).native, q.device, own=True), ValueError, "already"),
        (lambda d: pk.Event.from_native(0, d), ValueError, "null"),
        (lambda d: pk.Array.from_native(0, 4, INT, d), ValueError, "null"),
        (lambda d: pk.Array.from_native(65, 4, INT, d, own=True), ValueError, "misaligned"),
        (lambda d: pk.Array.from_native(64, -4, INT, d), ValueError, "negative"),
        (lambda d: pk.Array.from_native(64, 4, INT, d, strides=(4, 4)), ValueError, "do not match"),
        (lambda d: pk.Array.from_native(64, 4, INT, "cpu", own=True), ValueError, "owner="),
        (lambda d: pk.Array.from_native(64, 4, INT, "cpu", queue=d.queue()), ValueError, "the queue is on"),
        (lambda d: d.queue().native_command(None), TypeError, "expected a function"),
        (lambda d: d.queue().native_command(id, reads=full(d, 0)), TypeError, "list or tuple"),
        (lambda d: d.queue().native_command(id, reads=[1]), TypeError, r"reads\[0\] must be an array"),
        (lambda d: d.queue().native_command(id, writes=[np.zeros(1)]), ValueError, "on the host"),
        (lambda d: d.queue().native_command(id, writes=[full("fake:1", 0)]), ValueError, "is on fake:1"),
    ],
)
def test_bad_input(fake, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(fake)
    assert isinstance(caught.value, pk.Error)


@pytest.fixture
def as_cuda(fake, driver, monkeypatch):
    """The mock device passes for CUDA's, and is the only one."""
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "fake:0")
    monkeypatch.setattr(fake, "info", fake.info._replace(dlpack_type=dlpack.CUDA))
    monkeypatch.setattr(fake._adapter, "locate", lambda address: 0 if address > 4096 else None)
    return fake


def exporter(owner, **changes):
    interface = {**owner.values.__array_interface__, **changes}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=owner)


def test_an_interface_comes_in_on_its_stream(as_cuda, driver):
    stream, values, y = driver.make_queue(), np.zeros(128, INT)[::2], full(as_cuda, 0)
    driver.put(stream, lambda: values.fill(3))
    assign.launch(64, y, exporter(Poisoned(values), stream=stream), queue=as_cuda.queue())
    assert y.numpy().tolist() == [3] * 64


def test_an_interface_without_a_stream_is_written_on_return(as_cuda):
    owner = Poisoned(np.zeros(64, INT))
    increment.launch(64, exporter(owner))
    assert owner.values.tolist() == [1] * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stream": 0}, "ambiguous"),
        ({"version": 4}, "version is 4"),
        ({"mask": 1}, "mask"),
        ({"shape": None}, "cannot be used"),
        ({"shape": (-1,)}, "negative"),
        ({"strides": (4, 4)}, "cannot be used"),
        ({"typestr": "|O"}, "object"),
        ({"data": (64, False)}, "not in the memory"),
        ({"data": (0, False)}, "not in the memory"),
        ({"data": (8192, True)}, "read-only"),
    ],
)
def test_bad_interfaces(as_cuda, changes, message):
    with pytest.raises(pk.Error, match=message):
        increment.launch(64, exporter(Poisoned(np.zeros(64, INT)), **changes))


def test_an_interface_goes_out_on_the_default_stream(as_cuda, driver):
    queue, x = as_cuda.queue(), full(as_cuda, 0)
    queue.call(time.sleep, 0.02)
    increment.launch(64, x, queue=queue)
    interface = x.__cuda_array_interface__
    driver.wait(0)
    assert (interface["stream"], interface["strides"], at(interface["data"][0])[0]) == (1, None, 1)
    records = pk.empty((4, 6), np.dtype([("a", "u1"), ("b", "f8")], align=True), device=as_cuda)[:, ::2]
    back = pk.asarray(SimpleNamespace(__cuda_array_interface__=records.__cuda_array_interface__))
    assert (back.dtype, back.strides, back.native) == (records.dtype, records.strides, records.native)
    assert not hasattr(pk.empty(1, "bfloat16", device=as_cuda), "__cuda_array_interface__")
    with pytest.raises(BufferError, match="reversed"):
        x[::-1].__cuda_array_interface__  # noqa: B018


def test_other_devices_have_no_cuda_interface(fake):
    assert not any(hasattr(full(device, 0), "__cuda_array_interface__") for device in (fake, "cpu"))

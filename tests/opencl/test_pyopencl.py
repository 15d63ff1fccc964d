"""Buffers, arrays, queues and events, to PyOpenCL and from it."""

import gc
import importlib.util

import numpy as np
import pytest
import toolkit

import polykern as pk
from polykern.conformance.fixtures import LENGTH, assign, full, gather, increment, slow_assign
from polykern.interop.pyopencl import to_pyopencl


@pytest.fixture
def cl():
    if not importlib.util.find_spec("pyopencl"):
        toolkit.missing("PyOpenCL is not installed: pip install pyopencl")
    import pyopencl.array

    return pyopencl


@pytest.fixture
def theirs(cl, opencl):
    """A queue of PyOpenCL's, in the device's context."""
    return cl.CommandQueue(cl.Context.from_int_ptr(opencl.native))


def test_their_arrays_are_used_in_place_on_their_queue(cl, opencl, theirs):
    values = np.arange(12, dtype=np.int32).reshape(3, 4)
    x, y = cl.array.to_device(theirs, values), cl.array.to_device(theirs, np.zeros((4, 3), np.int32))
    for _ in range(3):
        increment.launch(2, x[1, 1::2])
    values[1, 1::2] += 3
    assign.launch((4, 3), y, x.T)
    assert (y.get() == values.T).all()
    own = pk.asarray(y)
    assert own.device is opencl and (own.numpy() == values.T).all()
    pk.copy(
        own, pk.full((4, 3), 5, np.int32, device=opencl), queue=pk.Queue.from_native(theirs.int_ptr, opencl)
    )
    pk.copy(back := pk.empty((4, 3), np.int32, device=opencl), y)
    assert (y.get() == 5).all() and (back.numpy() == 5).all()
    increment.launch(0, cl.array.empty(theirs, 0, np.int32))


def test_their_queue_is_ordered_with_another(cl, opencl, theirs):
    x = cl.array.to_device(theirs, np.zeros(LENGTH, np.int32))
    slow_assign(x, full(opencl, 7), opencl.queue())
    assert (x.get() == 7).all()


def test_a_fault_on_their_queue_is_raised_once(cl, opencl, theirs):
    x = cl.array.to_device(theirs, np.zeros(4, np.int32))
    for index in 4, 5:
        gather.launch(1, x[:1], x, index)
        with pytest.raises(IndexError, match=str(index)):
            opencl.wait()
        opencl.wait()


def test_their_buffers_and_sub_buffers(cl, opencl, theirs):
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffer = cl.Buffer(theirs.context, flags, hostbuf=np.zeros(2048, np.int32))
    increment.launch(1, buffer)
    whole = pk.Array.from_native(buffer.int_ptr, 2048, np.int32, opencl)
    part = pk.Array.from_native((sub := buffer[4096:]).int_ptr, 1024, np.int32, opencl)
    assert whole[1024:]._polykern_view().overlaps(part._polykern_view())
    with pytest.raises(ValueError, match="bytes 0 to 4100 of a buffer of 4096"):
        pk.Array.from_native(sub.int_ptr, 1025, np.int32, opencl)
    del sub
    increment.launch(1024, part)
    opencl.wait()
    cl.enqueue_copy(theirs, result := np.empty(2048, np.int32), buffer)
    assert result.tolist() == [1] + [0] * 1023 + [1] * 1024
    with pytest.raises(ValueError, match="read-only"):
        increment.launch(1, cl.Buffer(theirs.context, cl.mem_flags.READ_ONLY, 4))


def test_no_reference_to_their_buffer_is_left(cl, opencl, theirs):
    buffer = cl.Buffer(theirs.context, cl.mem_flags.READ_WRITE, 64)
    given = cl.Buffer.from_int_ptr(buffer.int_ptr)
    references = buffer.reference_count
    for own in False, True:
        if own:
            opencl.open().context._driver.call("clRetainMemObject", given.int_ptr)
        x = pk.Array.from_native(given.int_ptr, 16, np.int32, opencl, own=own)
        assert buffer.reference_count > references
        del x
        opencl.wait()
        gc.collect()
        assert buffer.reference_count == references


@pytest.mark.parametrize("opencl", ["pocl", "intel", "intel-usm", "intel-buffers"], indirect=True)
def test_our_arrays_go_out(cl, opencl):
    x = full(opencl, 0)
    slow_assign(x, full(opencl, 3), opencl.queue())
    tail = to_pyopencl(x[5:])
    assert (tail.get() == 3).all()
    tail.set(np.arange(LENGTH - 5, dtype=np.int32))
    increment.launch(LENGTH - 5, tail)
    assert x.numpy().tolist() == [3] * 5 + list(range(1, LENGTH - 4))
    last = tail[-2:]
    del x, tail
    gc.collect()
    full(opencl, 9)
    assert last.get().tolist() == [LENGTH - 6, LENGTH - 5]
    with pytest.raises(TypeError, match="on an OpenCL device"):
        to_pyopencl(pk.zeros(1))


def test_our_handles_go_out(cl, opencl):
    queue, x = opencl.queue(), pk.zeros(2048, np.int32, device=opencl)

    def write(handle):
        target = cl.Buffer.from_int_ptr(x[1024:].native)
        cl.enqueue_copy(cl.CommandQueue.from_int_ptr(handle), target, np.full(1024, 4, np.int32))

    queue.native_command(write, writes=[x])
    increment.launch(2048, x, queue=queue)
    cl.Event.from_int_ptr((event := queue.record()).native).wait()
    assert event.done and x.numpy().tolist() == [1] * 1024 + [5] * 1024
    with pytest.raises(ValueError, match="starts 4 bytes into its buffer"):
        _ = x[1:].native


def test_their_events_come_in(cl, opencl, theirs):
    queue, gate = opencl.queue(), cl.UserEvent(theirs.context)
    queue.wait_for(pk.Event.from_native(gate.int_ptr, opencl))
    after = queue.record()
    try:
        assert not after.done
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    after.wait()
    pk.Event.from_native((marker := cl.enqueue_marker(theirs)).int_ptr, opencl).wait()
    borrowed = pk.Queue.from_native(theirs.int_ptr, opencl)
    with pytest.raises(ValueError, match="CL_QUEUE_PROFILING_ENABLE"):
        borrowed.record().seconds_since(pk.Event.from_native(marker.int_ptr, opencl))


def test_what_cannot_come_in(cl, use):
    device = use("pocl")
    context = cl.Context.from_int_ptr(device.native)
    other = cl.CommandQueue(cl.Context(context.devices))
    unordered = cl.CommandQueue(context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    with pytest.raises(ValueError, match=r"not of the context .* device\.native"):
        increment.launch(1, cl.array.empty(other, 1, np.int32))
    with pytest.raises(ValueError, match="out of order"):
        pk.Queue.from_native(unordered.int_ptr, device)
    with pytest.raises(ValueError, match="cannot be null"):
        pk.Queue.from_native(0, device)
    with pytest.raises(ValueError, match="which is not opencl:"):
        pk.Queue.from_native(device.default_queue.native, use("intel"))


def test_a_program_that_made_its_own_context_keeps_it(cl, use, script):
    use("pocl")
    script(
        """
        import pyopencl as cl, pyopencl.array
        from polykern.conformance.fixtures import increment
        (platform,) = (each for each in cl.get_platforms() if "Portable" in each.name)
        queue = cl.CommandQueue(cl.Context(platform.get_devices()))
        x = cl.array.to_device(queue, np.arange(3))
        increment.launch(3, x)
        assert x.get().tolist() == [1, 2, 3] and pk.asarray(x).device.native == queue.context.int_ptr
        """
    )

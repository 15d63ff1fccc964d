"""Sizes, arguments, faults and host memory, where OpenCL differs from the other backends."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from opencl import drivers

import polykern as pk
from polykern.conformance.fixtures import gather, increment, saxpy, slow_assign


@pk.kernel
def mark_ends(out):
    ids, sizes = pk.global_id(), pk.global_size()
    if ids[-1] >= sizes[-1] - 2 and ids[0] >= sizes[0] - 2:
        pk.atomic_add(out, 0, 1)
        pk.atomic_max(out, 1, max(ids))


@pk.kernel
def number_groups(out):
    if max(pk.local_id()) == 0:
        out[max(pk.group_id())] = max(pk.group_count())


@pk.kernel
def add_all(out, values):
    out[0] = sum(values)


@pytest.fixture
def spy(monkeypatch):
    """Gives a list of the arguments with which generated code calls one of a device's entry points."""
    kept = []

    def spy(device, field, count, note=lambda *arguments: arguments):
        state, calls = device.open().context._device, []
        prototype = ctypes.PYFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * count)
        if real := getattr(state, field):
            kept.append(prototype(lambda *given: calls.append(note(*given)) or prototype(real)(*given)))
            monkeypatch.setattr(state, field, ctypes.cast(kept[-1], ctypes.c_void_p).value)
        return calls

    yield spy
    monkeypatch.undo()


@pytest.mark.parametrize("axis", range(3))
def test_70000_groups_along_each_dimension(opencl, axis):
    size, group = [1, 1, 1], [1, 1, 1]
    size[axis], group[axis] = 140_000, 2
    out = pk.zeros(70_000, np.int32, device=opencl)
    number_groups.launch(tuple(size), out, local_size=tuple(group))
    assert (out.numpy() == 70_000).all()


@pytest.mark.parametrize("name", drivers.USUAL)
def test_more_work_items_than_32_bits_count(use, name):
    out = pk.zeros(2, np.int64, device=use(name))
    mark_ends.launch(2**31 + 77, out)
    assert out.numpy().tolist() == [2, 2**31 + 76]


def test_only_changed_arguments_are_set(opencl, spy):
    x, y, z = (pk.full(16, 1, np.float32, device=opencl) for _ in range(3))
    saxpy.launch(16, 1.0, x, y)
    saxpy.launch(16, 1.0, x, y)
    values, addresses = spy(opencl, "set_value", 4), spy(opencl, "set_address", 3)
    counts = []
    for a, target in (1.0, y), (2.0, y), (2.0, z), (2.0, z):
        saxpy.launch(16, a, x, target)
        counts.append(len(values) + len(addresses))
    assert counts == [0, 1, 2, 2]
    assert (y.numpy() == 6).all() and (z.numpy() == 5).all()


def test_memory_that_is_freed_and_allocated_again_is_set_again(opencl):
    for value in range(20):
        x = pk.full(1000, value, np.int32, device=opencl)
        increment.launch(1000, x)
        assert (x.numpy() == value + 1).all()
        del x
        opencl.release_memory()


def test_threads_never_mix_their_arguments(opencl):
    def work(number):
        queue, x, y = opencl.queue(), *(pk.full(8, v, np.int32, device=opencl) for v in (1, 0))
        for _ in range(500):
            saxpy.launch(8, number, x, y, queue=queue)
        return y.numpy().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[500 * number] * 8 for number in range(8)]


def test_a_cpu_gets_few_shapes_of_group(use, spy):
    device = use("intel")
    x = pk.zeros(1 << 20, np.int32, device=device)
    shapes = spy(device, "enqueue", 9, lambda *given: ctypes.c_size_t.from_address(given[5]).value)
    sizes = [*range(1, 300), *range(301, 1 << 20, 30_011)]
    for size in sizes:
        increment.launch(size, x)
    assert len(set(shapes)) <= 4 and int(x.numpy().sum()) == sum(sizes)


def test_too_many_bytes_of_parameters(use, monkeypatch):
    context = (device := use("pocl")).open().context
    out, values = pk.zeros(1, np.int64, device=device), tuple(np.arange(200))
    with monkeypatch.context() as patch:
        patch.setattr(context, "_hardware", context._hardware._replace(runs_on_host=False))
        with pytest.raises(ValueError, match=r"add_all take 16\d\d bytes, and the limit of .* is 1024"):
            add_all.launch(1, out, values)
    add_all.launch(1, out, values)
    assert out.item() == sum(range(200))


def test_too_large_an_allocation_names_the_limit(opencl):
    with pytest.raises(MemoryError, match="the limit of one allocation is"):
        pk.empty(2**39, np.uint8, device=opencl)


def test_a_fault_record_is_fetched_by_waits_and_only_after_launches_that_can_fault(plain, monkeypatch):
    x, y = (pk.zeros(8, np.int32, device=plain) for _ in range(2))
    indices = pk.zeros(8, np.int32, device=plain)

    @pk.kernel
    def indirect(target, source, indices):
        target[pk.global_id(0)] = source[indices[pk.global_id(0)]]

    plain.wait()
    context, copies = plain.open().context, []
    real = context.copy
    monkeypatch.setattr(context, "copy", lambda *arguments: copies.append(real(*arguments)))
    for kernel, arguments, expected in (increment, [x], 0), (indirect, [y, x, indices], 1):
        for _ in range(50):
            kernel.launch(8, *arguments)
        assert not copies
        plain.wait()
        plain.wait()
        assert len(copies) == expected


def test_a_fault_that_several_events_have_fetched_is_raised_once(plain):
    queue, (x, y) = plain.queue(), (pk.zeros(64, np.int32, device=plain) for _ in range(2))
    for index in 64, 65:
        slow_assign(y, x, queue)
        before = queue.record()
        gather.launch(8, y, x, index, queue=queue)
        events = []
        with pytest.raises(IndexError, match=str(index)):
            for _ in range(3):
                events.append(queue.record())
                gather.launch(8, y, x, 99, queue=queue)
            before.wait()
            events[0].wait()
        for waited in *events, queue:
            waited.wait()


def test_host_memory_is_staged_even_once_launches_are_native(plain):
    x, pinned = pk.zeros(8, np.int32, device=plain), pk.zeros(8, np.int32, device=plain, memory="host")
    for _ in range(3):
        increment.launch(8, x)
    pk.copy(pinned, x)
    seen = np.asarray(pinned)
    for _ in range(3):
        increment.launch(4, pinned[::2])
    assert seen.tolist() == [6, 3] * 4
    with pytest.raises(ValueError, match="has no shared memory"):
        pk.empty(1, device=plain, memory="shared")


def test_work_items_that_part_ways_and_then_read_one_element(opencl):
    """Intel's vectorizer for CPUs gave some of them another arm's value."""

    def choose(x, i, a):
        if x[i] & 1:
            return (a, x[i]) if i % 3 else (int(x[a]), x[i])
        if i % 2 and i % 3:
            return int(x[a]), np.int32(-7)
        return int(x[i]), x[i]

    @pk.kernel
    def kernel(x, out, a):
        i = pk.global_id(0)
        first, second = choose(x, i, a)
        out[i] = first * 21 + np.int64(second) * 23

    x = np.random.default_rng(0).integers(0, 80, 64, np.int32)
    expected = [first * 21 + second * 23 for first, second in (choose(x, i, 1) for i in range(len(x)))]
    kernel.launch(len(x), x, out := np.zeros(len(x), np.int64), 1, queue=opencl.default_queue)
    assert out.tolist() == expected


def test_a_loop_with_a_test_of_the_id_in_a_group_that_is_not_full(opencl):
    """Intel's vectorizer for CPUs gave all its work-items the first one's answer."""

    @pk.kernel
    def kernel(out, trips):
        i, total = pk.global_id(0), np.int64(7)
        for j in range(trips, 2 * trips + 2):
            if i % 3:
                total += 25
        out[i] = total

    kernel.launch(37, out := np.zeros(37, np.int64), 3, queue=opencl.default_queue)
    assert out.tolist() == [132 if i % 3 else 7 for i in range(37)]

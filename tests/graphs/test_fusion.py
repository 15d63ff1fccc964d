"""What is fused, what is not and why, which stores are dropped, and the faults of fused kernels."""

import weakref

import numpy as np
import pytest
from graphs.capturing import N, add, arrays, captured, checked, increment, like, rotate, scale, shifted

import polykern as pk
from polykern.compiler import ir


def accesses(graph):
    """The loads and stores of a graph's only step."""
    (step,) = graph._scheduled().structure.steps
    ops = [value.op for value in ir.instructions(step.fused.trace.kernel.body)]
    return ops.count("load"), ops.count("store")


@pytest.mark.parametrize("shape", [(N,), (5, 24), (3, 4, 16)])
def test_a_chain_with_fills_and_copies_is_one_pass_over_memory(device, shape):
    def step(out, x):
        first, second, third = like(x), like(x), like(x)
        first.fill(2)
        pk.copy(second, x)
        scale.launch(shape, third, second, 3.0)
        add.launch(shape, second, third, first)
        increment.launch(shape, second)
        pk.copy(out, second)

    assert "6 commands in 1 step" in checked(device, step, shape)
    assert accesses(captured(device, step, *arrays(device, 2, shape))) == (1, 1)


@pytest.mark.parametrize(("shape", "steps"), [((12, 8), 1), ((12, 7), 2), (7, 1)])
def test_a_fill_is_fused_unless_its_rows_are_short(device, shape, steps):
    assert f"in {steps} step" in checked(device, lambda x: (x.fill(2), increment.launch(shape, x)), shape)


def test_a_chain_in_place_stores_once(device):
    graph = captured(device, lambda x: [increment.launch(N, x) for _ in range(8)], *arrays(device, 1))
    assert accesses(graph) == (1, 1)
    assert "fused increment (8 times) over 96" in graph.explain()


@pk.kernel
def laplacian(out, u):
    y, x = pk.global_id()
    out[y, x] = u[y, x + 1] + u[y + 2, x + 1] + u[y + 1, x] + u[y + 1, x + 2] - 4 * u[y + 1, x + 1]


@pk.kernel
def total(out, x):
    pk.atomic_add(out, 0, x[pk.global_id(0)])


@pk.kernel
def group_totals(out, x):
    value = pk.group_sum(x[pk.global_id(0)])
    if pk.local_id(0) == 0:
        out[pk.group_id(0)] = value


@pk.kernel
def double_flat(x, width):
    row, column = pk.global_id()
    x[row * width + column] *= 2


@pk.kernel
def running_sums(rows):
    i = pk.global_id(0)
    for j in range(1, rows.shape[1]):
        rows[i, j] += rows[i, j - 1]


@pk.kernel
def running_sums_flat(x, width):
    i = pk.global_id(0)
    for j in range(1, width):
        x[i * width + j] += x[i * width + j - 1]


@pk.kernel
def clip(x, limit):
    i = pk.global_id(0)
    if x[i] < limit:
        return
    x[i] = limit


@pk.kernel
def gather(out, x, index):
    i = pk.global_id(0)
    out[i] = x[int(index[i])]


@pk.kernel
def strided_increment(x):
    for i in range(pk.global_id(0), len(x), pk.global_size(0)):
        x[i] += 1


@pk.kernel
def fenced(x):
    x[pk.global_id(0)] += 1
    pk.fence()


def a_stencil_and_an_update(new, u):
    u, new = u.reshape(8, 12), new.reshape(8, 12)[1:-1, 1:-1]
    laplacian.launch(new.shape, change := like(new), u)
    add.launch(new.shape, new, u[1:-1, 1:-1], change)


def a_chain_and_a_sum(out, x):
    add.launch(N, between := like(x), x, x)
    total.launch(N, out, between)


def a_chain_and_group_sums(out, x):
    increment.launch(N, x)
    group_totals.launch(N, out, x, local_size=32)


def flat_indices(x):
    double_flat.launch((8, 12), x, 12)
    increment.launch((8, 12), x.reshape(8, 12))


def loops_over_rows(x):
    running_sums.launch(8, x.reshape(8, 12))
    running_sums.launch(8, x.reshape(8, 12)[:, ::-1])


def an_early_return(x):
    clip.launch(N, x, 4.0)
    increment.launch(N, x)


def a_gather_from_what_is_only_read(out, x, index):
    increment.launch(N, index)
    gather.launch(N, out, x, index)


def a_shift_that_a_view_undoes(out, x):
    increment.launch(N - 2, x[2:])
    shifted.launch(N - 2, out, x, 2)


def interleaved_views(x):
    increment.launch(N // 2, x[::2])
    increment.launch(N // 2, x[::-2])


FUSED = [a_stencil_and_an_update, a_chain_and_a_sum, a_chain_and_group_sums, flat_indices, loops_over_rows]
FUSED += an_early_return, a_gather_from_what_is_only_read, a_shift_that_a_view_undoes, interleaved_views


@pytest.mark.parametrize("step", FUSED)
def test_these_are_fused(device, step):
    assert "2 commands in 1 step" in checked(device, step)


READS, WRITES = "may read an element of x that another work-item of increment writes", "may write an element"
APART = {
    "a neighbour's result": (lambda out, x: (increment.launch(N, x), rotate.launch(N, out, x)), READS),
    "a neighbour's input": (lambda out, x: (rotate.launch(N, out, x), increment.launch(N, x)), WRITES),
    "a shift": (lambda out, x: (increment.launch(9, x), shifted.launch(9, out, x, 8)), READS),
    "a reversed view": (lambda out, x: (increment.launch(N, x), scale.launch(N, out, x[::-1], 2.0)), READS),
    "a gather": (lambda out, x, at: (increment.launch(N, x), gather.launch(N, out, x, at)), READS),
    "a transpose": (
        lambda x: [increment.launch((8, 8), v) for v in (x[:64].reshape(8, 8), x[:64].reshape(8, 8).T)],
        READS,
    ),
    "rows that overlap": (
        lambda x: (double_flat.launch((8, 4), x, 4), double_flat.launch((8, 4), x, 5)),
        "another work-item of double_flat",
    ),
    "a sum that is read": (
        lambda out, x: (total.launch(N, x, out), increment.launch(N, x)),
        "another work-item of total writes",
    ),
    "sizes": (lambda x: (increment.launch(N, x), increment.launch(9, x)), "its global size is 9, not 96"),
    "groups": (
        lambda out, x: [group_totals.launch(N, out, x, local_size=n) for n in (32, 16)],
        "its local size is 16, not 32",
    ),
    "a fence": (lambda x: (increment.launch(N, x), fenced.launch(N, x)), "pk.fence()"),
}


@pytest.mark.parametrize(("step", "reason"), APART.values(), ids=APART)
def test_these_are_not_and_explain_says_why(device, step, reason):
    text = checked(device, step)
    assert "2 commands in 2 steps" in text and reason in text and "follows step 0" in text


def test_a_launch_passes_a_step_that_it_does_not_depend_on(device):
    def step(out, x):
        increment.launch(N, x)
        out[:1].fill(0)
        total.launch(N, out[1:], x)

    assert "fused increment, total" in checked(device, step)


def test_nothing_passes_a_native_command_that_names_no_array(cpu):
    x, seen = np.zeros(N), []
    with cpu.default_queue.capture() as graph:
        increment.launch(N, x)
        cpu.default_queue.native_command(lambda _: seen.append(x[0]))
        increment.launch(N, x)
    graph.replay(2)
    assert seen == [1, 3]


def test_a_long_chain_is_cut_into_a_few_kernels(device):
    text = checked(device, lambda x: [increment.launch(N, x) for _ in range(400)])
    assert "would be too large" in text and text.count("fused increment") in range(2, 5)


def test_a_product_is_rounded_before_the_next_kernel_adds_to_it(device):
    x = pk.full(N, 1 + 2.0**-12, np.float32, device=device)
    y, out = pk.full(N, -1 - 2.0**-11, np.float32, device=device), like(x)
    with device.default_queue.capture() as graph:
        scale.launch(N, between := like(x), x, 1 + 2.0**-12)
        add.launch(N, out, between, y)
    del between
    graph.replay()
    assert "1 step" in graph.explain() and not out.numpy().any()


# Dropped stores


def through(between, out, x):
    scale.launch(N, between, x, 2.0)
    add.launch(N, out, between, x)


def test_only_what_nothing_else_can_see_is_dropped(device):
    out, x, kept = arrays(device, 3)
    assert "sees them: out" in captured(device, lambda: through(like(x), out, x)).explain()
    base = pk.zeros(2 * N, np.float32, device=device)
    view = base[:N]
    graphs = captured(device, through, kept, out, x), captured(device, through, base[:N], out, x)
    del base
    for graph, seen in zip(graphs, (kept, view), strict=True):
        graph.replay()
        assert np.array_equal(seen.numpy(), 2 * x.numpy())


def test_what_another_graph_uses_is_stored(device):
    out, x, between = arrays(device, 3)
    first, second = captured(device, through, between, out, x), captured(device, pk.copy, out, between)
    del between
    first.replay()
    second.replay()
    assert np.array_equal(out.numpy(), 2 * x.numpy())


def test_what_the_next_replay_or_step_reads_is_stored(device):
    out, x = arrays(device, 2)
    count = pk.zeros(N, np.float32, device=device)
    graph = captured(device, lambda c: (increment.launch(N, c), pk.copy(out, c)), count)
    del count
    graph.replay(3)
    assert (out.numpy() == 3).all()
    graph = captured(device, lambda t: (through(t, out, x), rotate.launch(N, out, t)), like(x))
    graph.replay()
    assert np.array_equal(out.numpy(), 2 * np.roll(x.numpy(), -1))


@pk.kernel
def tile_copy(out, x):
    pk.tile_store(out, (0, 0), pk.tile_load(x, (0, 0), (16, 16)))


@pk.kernel
def tile_square(out, x):
    pk.tile_store(out, (0, 0), pk.tile_matmul(x, x, (0, 0), (16, 16)))


@pytest.mark.parametrize("reader", [tile_copy, tile_square])
def test_what_a_tile_reads_is_stored(device, reader):
    def step(out, x):
        scale.launch(x.shape, first := like(x), x, 2.0)
        add.launch(x.shape, second := like(x), first, x)
        reader.launch(1, out, second)
        increment.launch(x.shape, x)

    text = checked(device, step, (16, 16))
    assert "fused scale, add, increment" in text and "a kernel with tiles" in text


def test_what_was_given_out_by_address_is_stored(device):
    out, x, between = arrays(device, 3)
    graph, address = captured(device, through, between, out, x), between.native
    del between
    graph.replay()
    device.wait()
    assert np.array_equal(pk.Array.from_native(address, N, np.float32, device).numpy(), 2 * x.numpy())


def _torch(x):
    return pytest.importorskip("torch").from_dlpack(x)


@pytest.mark.parametrize("make", [lambda: np.zeros(N, np.float32), lambda: pk.zeros(N, np.float32)])
@pytest.mark.parametrize("share", [np.asarray, np.from_dlpack, lambda x: x[:], pk.asarray, _torch])
def test_what_the_host_shares_is_stored(cpu, make, share):
    between, out, x = make(), *arrays(cpu, 2)
    graph, shared = captured(cpu, through, between, out, x), share(between)
    del between
    graph.replay()
    assert np.array_equal(np.from_dlpack(shared), 2 * x.numpy())


def test_numpy_arrays_are_dropped_only_if_they_own_their_memory_alone(cpu, tmp_path):
    out, x = np.zeros(N, np.float32), np.ones(N, np.float32)
    assert "never stored" in captured(cpu, lambda: through(np.empty_like(x)[::-1], out, x)).explain()
    buffer, weakly = bytearray(4 * N), np.zeros_like(x)
    mapped = np.memmap(tmp_path / "file", np.float32, "w+", shape=N)
    graphs = [captured(cpu, through, each, out, x) for each in (np.frombuffer(buffer, "f"), mapped, weakly)]
    weakly, mapped = weakref.ref(weakly), None
    for graph in graphs:
        graph.replay()
    for stored in np.frombuffer(buffer, "f"), np.fromfile(tmp_path / "file", "f"), weakly():
        assert (stored == 2).all()


def test_an_update_cannot_show_that_stores_were_dropped(device):
    out, x, other = arrays(device, 3)

    def step():
        scale.launch(N, between := pk.empty(N + 1, np.float32, device=device), x, 2.0)
        shifted.launch(N, out, between, 0)

    graph = captured(device, step)
    graph.replay()
    for update in (
        lambda: graph.update(by=1),
        lambda: graph[0].update(out=pk.zeros(N + 1, "f", device=device)),
    ):
        with pytest.raises(ValueError, match="keep a reference"):
            update()
    graph[1].update(out=other)
    graph.update(a=3.0)
    graph.replay()
    assert np.array_equal(other.numpy(), 3 * x.numpy())


# Faults


@pk.kernel
def cube(out, n):
    out[pk.global_id(0)] = n * n * n


@pk.kernel
def low_bits(out, x):
    i = pk.global_id(0)
    out[i] = x[i] & 255


@pk.kernel
def share_out(out, n):
    out[pk.global_id(0)] = 12 // n


@pk.kernel
def insist(out, n):
    assert n > 0, "n is too small"
    out[pk.global_id(0)] = n


@pytest.mark.parametrize(
    ("kernel", "dtype", "bad", "error", "line"),
    [
        (cube, np.int64, 2**22, OverflowError, r"n \* n \* n"),
        (cube, np.int16, 32, OverflowError, r"n \* n \* n"),
        (share_out, np.int32, 0, ZeroDivisionError, "12 // n"),
        (insist, np.int32, 0, AssertionError, "assert n > 0"),
    ],
)
@pytest.mark.parametrize("rest", ["reads its low bits", "overwrites it", "ignores it"])
def test_a_dropped_store_still_faults_at_its_own_line(device, kernel, dtype, bad, error, line, rest):
    (out,) = arrays(device, 1, dtype=dtype)

    def step(between):
        increment.launch(N, out)
        kernel.launch(N, between, 2)
        if rest == "overwrites it":
            between.fill(1)
        low_bits.launch(N, out, out if rest == "ignores it" else between)

    graph = captured(device, step, like(out))
    assert "1 step" in graph.explain() and "never stored" in graph.explain()
    graph.update(n=bad)
    with pytest.raises(error, match=rf"(?s)kernel {kernel.__name__},.*test_fusion.py.*{line}"):
        graph.replay(3)
        device.wait()
    graph.update(n=2)
    graph.replay()
    device.wait()


def test_a_dropped_store_out_of_bounds_names_its_own_array(device):
    out, x = arrays(device, 2)
    graph = captured(device, lambda: (increment.launch(N, out), scale.launch(N, like(x[1:]), x, 2.0)))
    with pytest.raises(IndexError, match=r"(?s)out.*95.*kernel scale, work-item 95"):
        graph.replay()
        device.wait()


def test_two_kernels_names_for_one_array_stay_their_own(device):
    out, x = arrays(device, 2)
    graph = captured(device, lambda: (scale.launch(N, out, x, 2.0), shifted.launch(N, x[:N], x, 0)))
    graph[1].update(out=like(x), by=1)
    with pytest.raises(IndexError, match=r"(?s)kernel shifted, work-item 95.*x\[i \+ by\]"):
        graph.replay()
        device.wait()


def loops_over_flat_rows(x):
    running_sums_flat.launch(8, x, 12)
    running_sums_flat.launch(8, x, 12)


def loops_that_stride_over_the_grid(x):
    strided_increment.launch(32, x)
    strided_increment.launch(32, x)


@pytest.mark.parametrize("step", [loops_over_flat_rows, loops_that_stride_over_the_grid])
def test_an_index_that_a_loop_changes_may_be_any_in_its_dimension(device, step):
    assert "2 steps" in checked(device, step)

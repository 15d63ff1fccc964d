"""A kernel over Dask arrays gives what one launch over the whole arrays gives, however they are chunked."""

import pickle
import subprocess
import sys
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
import pytest

import polykern as pk

RAGGED = (7, 0, 1, 12, 3, 0, 17)
LINE = np.random.default_rng(0).integers(-99, 99, 40).astype(np.float64)
GRID = np.random.default_rng(1).integers(-99, 99, (13, 11)).astype(np.float64)


@pytest.fixture(autouse=True)
def one_thread():
    """Any window that is not local is refused, unless a test allows it."""
    with dask.config.set({"scheduler": "synchronous", "array.chunk-size": "1KiB"}):
        yield


def lazy(array, chunks):
    """Its chunks are read-only, so nothing can write them."""
    frozen = array.copy()
    frozen.flags.writeable = False
    chunked = da.from_array(frozen, chunks)
    return chunked.map_blocks(lambda block: np.broadcast_to(block, block.shape), dtype=array.dtype)


def whole(kernel, shape, *inputs, size=None, dtype=np.float64, **keywords):
    out = np.zeros(shape, dtype)
    kernel.launch(size or shape, out, *inputs, **keywords)
    return out


def chunks_read(array, source):
    """The most chunks of a source that one chunk of an array needs."""
    graphs = (array.dask.cull({key}) for key in dask.core.flatten(array.__dask_keys__()))
    return max(sum(key[0] == source.name for key in graph) for graph in graphs)


@pk.kernel
def coordinates(y, x):
    i = pk.global_id(0)
    y[i] = x[i] + 1000 * i + len(x) * pk.global_size(0) + y.size + pk.random_bits(7, i)[0] % 5


@pk.kernel
def clamped(y, x):
    i = pk.global_id(0)
    y[i] = x[max(i - 2, 0)] - 3 * x[min(i + 1, x.shape[0] - 1)]


@pk.kernel
def guarded(y, x):
    i = pk.global_id(0)
    if i == 0 or i == len(x) - 1:
        return
    y[i] = x[i - 1] - 2 * x[i] + x[i + 1]


@pk.kernel
def periodic(y, x):
    i, n = pk.global_id(0), len(x)
    y[i] = x[(i - 3) % n] + 2 * x[i] + 4 * x[(i + 1) % n]


@pk.kernel
def looped(y, x, radius=2):
    i = pk.global_id(0)
    for j in range(max(i - radius, 0), min(i + radius + 1, len(x))):
        y[i] += x[j]


@pk.kernel
def sliced(y, x):
    i = pk.global_id(0)
    for value in x[i : min(i + 3, len(x))]:
        y[i] += value


@pk.kernel
def backwards(y, x):
    i = pk.global_id(0)
    y[len(y) - 1 - i] = x[i]


@pk.kernel(boundscheck=False)
def unchecked(y, x):
    i = pk.global_id(0)
    y[i] = x[i - 1] if i > 0 else -1


@pk.kernel
def from_the_end(y, x):
    i = pk.global_id(0)
    y[i] = x[i] - x[-1]


@pk.kernel
def chosen(y, x):
    i = pk.global_id(0)
    row = x[1:] if i % 2 else y[:0] if i < 0 else x[::2]
    y[i] = row[i // 2]


@pytest.mark.parametrize(
    "kernel",
    [coordinates, clamped, guarded, periodic, looped, sliced, backwards, unchecked, from_the_end, chosen],
    ids=lambda kernel: kernel.__name__,
)
def test_lines(kernel):
    function, expected = pk.dask_function(kernel, outputs={"y": "x"}), whole(kernel, 40, LINE)
    for chunks in (RAGGED,), 1, -1:
        np.testing.assert_array_equal(function(lazy(LINE, chunks)).compute(), expected)


@pytest.mark.parametrize(
    ("kernel", "most"),
    [
        (coordinates, 1),
        (backwards, 1),
        (unchecked, 2),
        (clamped, 3),
        (guarded, 3),
        (periodic, 3),
        (looped, 3),
    ],
)
def test_a_block_needs_only_its_neighbours(kernel, most):
    x = lazy(LINE, 4)
    y = pk.dask_function(kernel, outputs={"y": "x"})(x)
    assert y.chunks == x.chunks and chunks_read(y, x) == most


@pk.kernel
def blur(y, x, weights):
    i, j = pk.global_id()
    rows, columns = weights.shape
    for a in range(rows):
        for b in range(columns):
            p, q = i + a - rows // 2, (j + b - columns // 2) % x.shape[1]
            if 0 <= p < x.shape[0]:
                y[i, j] += weights[a, b] * x[p, q]


@pytest.mark.parametrize("halo", [None, 2, (1, 2), 50])
def test_a_stencil_with_a_table(halo):
    weights, x = np.arange(15.0).reshape(3, 5), lazy(GRID, ((4, 0, 1, 8), (2, 2, 2, 2, 3)))
    y = pk.dask_function(blur, outputs={"y": "x"}, halo=halo)(x, weights)
    expected = whole(blur, GRID.shape, GRID, weights)
    weights[:] = 0
    np.testing.assert_array_equal(y.compute(), expected)


@pk.kernel
def by_rows(y, x):
    i = pk.global_id(0)
    y[i] = 2 * x[i] + x[max(i - 1, 0)]


def test_whole_rows():
    y = pk.dask_function(by_rows, outputs={"y": "x"}, size=lambda x: len(x))(lazy(GRID, (4, 5)))
    assert y.chunks == ((4, 4, 4, 1), (11,))
    np.testing.assert_array_equal(y.compute(), whole(by_rows, GRID.shape, GRID, size=13))


@pk.kernel
def product(c, a, b):
    i, j = pk.global_id()
    for k in range(a.shape[1]):
        c[i, j] += a[i, k] * b[j, k]


def test_axes_in_any_order_and_other_chunks():
    function = pk.dask_function(product, outputs={"c": lambda a, b: ((a.shape[0], b.shape[0]), a.dtype)})
    c = function(lazy(GRID, (5, 4)), b=lazy(GRID[:7], (3, 6)))
    assert c.chunks == ((5, 5, 3), (3, 3, 1))
    np.testing.assert_array_equal(c.compute(), GRID @ GRID[:7].T)


@pk.kernel
def resample(up, down, x):
    i = pk.global_id(0)
    down[i] = x[2 * i] + x[2 * i + 1]
    for n in range(4):
        up[4 * i + n + 1] = x[2 * i + n // 2]


def test_several_outputs_of_other_shapes():
    outputs = {"down": lambda x: (x.size // 2, np.float32), "up": lambda x: (2 * x.size + 3, x.dtype)}
    down, up = pk.dask_function(resample, outputs=outputs)(lazy(LINE, (RAGGED,)))
    assert down.dtype == np.float32 and min(down.npartitions, up.npartitions) > 3
    np.testing.assert_array_equal(down.compute(), LINE[::2] + LINE[1::2])
    np.testing.assert_array_equal(up.compute(), np.pad(LINE.repeat(2), (1, 2)))


class Scaling(NamedTuple):
    factor: float
    offsets: np.ndarray


@pk.kernel
def update(y, x, a: float, scaling, function: pk.Const, mean, bias: pk.Const = 0):
    i = pk.global_id(0)
    y[i] += function(a * x[i]) + scaling.factor * scaling.offsets[i] + mean + bias


def test_every_kind_of_argument():
    y, x = lazy(LINE, 9), lazy(LINE[::-1].astype(">f8"), 6)
    function = pickle.loads(pickle.dumps(pk.dask_function(update, outputs={"y": "y"})))
    updated = function(y, x, y.max().astype(np.int32), Scaling(np.float32(2), y), abs, y.sum())
    expected = 3 * LINE + abs(LINE.max() * LINE[::-1]) + LINE.sum()
    for _ in range(2):
        np.testing.assert_array_equal(updated.compute(), expected)
    with pytest.raises(TypeError, match="bias is compiled in"):
        function(y, x, 1, Scaling(2.0, y), abs, 0, y.sum())


@pk.kernel
def fields(y, x):
    i = pk.global_id(0)
    y[i] = x[max(i - 1, 0)].z * x[i].pair[1] + x[i].small


def test_records_and_complex_numbers():
    x = np.zeros(40, [("small", np.uint8), ("z", np.complex64), ("pair", np.float32, 2)])
    x["small"], x["z"], x["pair"][:, 1] = np.arange(40), LINE + 1j, LINE[::-1]
    y = pk.dask_function(fields, outputs={"y": (40, np.complex128)})(lazy(x, (RAGGED,)))
    np.testing.assert_array_equal(y.compute(), whole(fields, 40, x, dtype=np.complex128))


@pk.kernel
def tally(counts, rows, x):
    i, j = pk.global_id()
    pk.atomic_add(counts, int(x[i, j]) % 8, 1)
    pk.atomic_add(rows, i, x[i, j])


def test_sums_are_made_in_parts():
    x = lazy(GRID, (4, 5))
    function = pk.dask_function(tally, outputs={"counts": (8, np.int32), "rows": "rows"}, size="x")
    counts, rows = function(np.ones(13), x)
    assert counts.dtype == np.int32 and rows.chunks == x.chunks[:1]
    np.testing.assert_array_equal(counts.compute(), np.bincount(GRID.astype(int).ravel() % 8))
    np.testing.assert_array_equal(rows.compute(), GRID.sum(1) + 1)


@pk.kernel
def group_sums(sums, x):
    total = pk.group_sum(x[pk.group_id(0) * pk.local_size(0) + pk.local_id(0)])
    if pk.local_id(0) == 0:
        sums[pk.group_id(0)] = total + pk.group_count(0)


def test_groups_are_never_cut():
    function = pk.dask_function(group_sums, outputs={"sums": (10, np.float64)}, size="x", local_size=4)
    sums = function(lazy(LINE, (RAGGED,)))
    assert sums.npartitions > 2
    np.testing.assert_array_equal(sums.compute(), LINE.reshape(10, 4).sum(1) + 10)


@pk.kernel
def ramp(y, n):
    y[pk.global_id(0)] = pk.global_id(0) * 3


def test_a_kernel_without_inputs_makes_more_than_fits_anywhere():
    y = pk.dask_function(ramp, outputs={"y": lambda n: (n, np.int64)}, chunks=((5, 2**40, 4),))(2**40 + 9)
    assert y[:2].compute().tolist() == [0, 3] and y[-2:].compute().tolist() == [
        3 * 2**40 + 21,
        3 * 2**40 + 24,
    ]


def test_large_blocks():
    x = da.arange(2_500_000.0, chunks=1_200_000)
    y = pk.dask_function(guarded, outputs={"y": "x"})(x * x)
    assert (y.sum().compute(), y[0].compute()) == (2 * (x.size - 2), 0)


def test_empty_arrays():
    y = pk.dask_function(clamped, outputs={"y": "x"})(lazy(LINE[:0], 4))
    assert y.compute().shape == (0,)


@pk.kernel
def gather(y, x, steps):
    i = pk.global_id(0)
    y[i] = x[(i + steps[i]) % len(x)]  # wherever


def test_a_halo_bounds_what_depends_on_data_and_is_checked():
    x, steps = np.arange(400.0), np.random.default_rng(2).integers(-3, 4, 400)
    steps[[0, -1]] = -3, 3
    inputs = lazy(x, 10), lazy(steps, 10)
    with pytest.raises(ValueError, match=r"would hold 3\.1\d kiB of x.*give halo="):
        pk.dask_function(gather, outputs={"y": "x"})(*inputs)
    y = pk.dask_function(gather, outputs={"y": "x"}, halo=3)(*inputs)
    np.testing.assert_array_equal(y.compute(), whole(gather, 400, x, steps))
    with pytest.raises(IndexError, match=r"(?s)array x is beyond its block's halo.*# wherever"):
        pk.dask_function(gather, outputs={"y": "x"}, halo=2)(*inputs).compute()
    with pytest.raises(IndexError, match="beyond its block's halo"):
        pk.dask_function(clamped, outputs={"y": "x"}, halo=1)(inputs[0]).compute()
    with dask.config.set({"array.chunk-size": "1MiB"}):
        y = pk.dask_function(gather, outputs={"y": "x"})(inputs[0], lazy(steps * 50, 10))
    np.testing.assert_array_equal(y.compute(), whole(gather, 400, x, steps * 50))


@pytest.mark.parametrize("boundscheck", [True, False])
def test_an_access_beyond_the_halo_names_its_own_line(boundscheck):
    @pk.kernel(boundscheck=boundscheck)
    def windowed(y, x):
        i = pk.global_id(0)
        y[i] = x[i]
        y[i] += x[i : i + 4].sum()  # too far

    with pytest.raises(IndexError, match=r"(?s)beyond its block's halo.*in windowed\n.*# too far"):
        pk.dask_function(windowed, outputs={"y": "x"}, halo=2)(da.ones(40, chunks=10)).compute()


@pk.kernel
def scatter(y, x):
    y[int(x[pk.global_id(0)])] = pk.global_id(0)


def test_writes_that_cannot_be_split_are_one_task_or_refused():
    order = np.random.default_rng(3).permutation(400).astype(float)
    function = pk.dask_function(scatter, outputs={"y": "x"})
    with pytest.raises(ValueError, match="may write anywhere in y"):
        function(lazy(order, 10))
    np.testing.assert_array_equal(function(lazy(order, 200)).compute(), order.argsort())


@pk.kernel
def overrun(y, x):
    i, j = pk.global_id()
    y[i, j] = x[i, j + (i == 9)]  # past the row


def test_a_fault_is_told_as_in_one_launch():
    with pytest.raises(IndexError) as expected:
        whole(overrun, GRID.shape, GRID)
    with pytest.raises(IndexError) as caught:
        pk.dask_function(overrun, outputs={"y": "x"})(lazy(GRID, 4)).compute()
    assert str(caught.value) == str(expected.value) and "work-item (9, 10)" in str(caught.value)


@pk.kernel
def chatty(y, x):
    i = pk.global_id(0)
    if i == 33:
        print(f"x[{i}] is {x[i]:.1f}")


def test_printing(capsys):
    pk.dask_function(chatty, outputs={"y": "x"})(lazy(LINE, 8)).compute()
    assert capsys.readouterr().out == f"x[33] is {LINE[33]:.1f}\n"


def test_a_bundled_kernel(tmp_path):
    kernel = pk.kernel(clamped.__wrapped__)
    kernel.example(40, LINE.copy(), LINE)
    pk.build_bundle({"clamped": kernel}, tmp_path / "one.pkb", targets=[])
    y = pk.dask_function(pk.load_bundle(tmp_path / "one.pkb").clamped, outputs={"y": "x"})(lazy(LINE, 6))
    np.testing.assert_array_equal(y.compute(), whole(clamped, 40, LINE))


GAIN = 2


@pk.kernel
def amplified(y, x, more=0):
    y[pk.global_id(0)] = GAIN * x[pk.global_id(0)] + more


def test_names_follow_what_is_computed_and_a_graph_keeps_its_kernel(monkeypatch):
    function, x = pk.dask_function(amplified, outputs={"y": "x"}), lazy(LINE, 8)
    first = function(x)
    assert function(x).name == first.name
    others = [function(x, 1), function(x, 1.0), function(x + 1), function(x.rechunk(5))]
    monkeypatch.setitem(globals(), "GAIN", 3)
    second = function(x)
    assert len({each.name for each in (first, second, *others)}) == 6
    np.testing.assert_array_equal((second - first).compute(), LINE)


@pytest.mark.parametrize(
    ("make", "settings", "error", "message"),
    [
        (lambda x: x[x > 0], {}, ValueError, "compute_chunk_sizes"),
        (lambda x: da.ma.masked_less(x, 0), {}, TypeError, "masked"),
        (lambda x: dask.delayed(LINE), {}, TypeError, "pass a Dask array"),
        (lambda x: x.astype(object), {}, TypeError, "object"),
        (lambda x: x.map_blocks(lambda b: b[1:], dtype=float), {}, ValueError, r"shape \(7,\): correct"),
        (lambda x: x.map_blocks(np.float32, dtype=float), {}, ValueError, "it is float32"),
        (lambda x: x, {"halo": -1}, ValueError, "halo is a number of elements"),
        (lambda x: x, {"halo": 1.5}, TypeError, "halo must be an integer"),
        (lambda x: x, {"halo": (1, 1)}, ValueError, "one entry for each dimension"),
        (lambda x: x, {"chunks": (3, 3)}, ValueError, "does not suit the size"),
        (lambda x: x, {"outputs": {"x": "y"}}, ValueError, "writes to 'y', which is an input"),
    ],
)
def test_bad_input(make, settings, error, message):
    with pytest.raises(error, match=message) as caught:
        pk.dask_function(amplified, **{"outputs": {"y": "x"}} | settings)(make(lazy(LINE, 8))).compute()
    assert isinstance(caught.value, pk.Error)


def test_without_dask_it_says_what_to_install():
    program = """
import sys
sys.modules["dask"] = sys.modules["distributed"] = None
from polykern import *
for use in dask_plugin, lambda: dask_function(None, outputs={}):
    try:
        use()
    except ImportError as error:
        print(error)
print(worker_device().info.is_host)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.count("pip install 'polykern[dask]'") == 2 and "True" in done.stdout, done.stderr

"""A fused function is called as the plain one is, and sees all that the plain one would."""

import copy
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import polykern as pk
from polykern.tensor import function as fused_module
from tests.tensor import models
from tests.tensor.checking import agree, calls_of, check, normal, on

SCALE = 2.0


@pk.fuse
def doubled(x, *, by=2):
    """Twice."""
    return x * by


class Pair(NamedTuple):
    first: object
    second: object


def test_numpy_arrays_give_numpy_arrays_and_scalars():
    x = np.arange(6.0).reshape(2, 3)
    x.flags.writeable = False
    result, total, view = pk.fuse(lambda x: (x + 1, x.sum(), x.T[1:]))(x)
    assert (type(result), result.tolist()) == (np.ndarray, (x + 1).tolist())
    assert (type(total), total) == (np.float64, 15)
    assert view.tolist() == x.T[1:].tolist()
    assert np.shares_memory(view, x)
    assert not view.flags.writeable


def test_buffers_lists_and_mapped_files(tmp_path):
    file = np.memmap(tmp_path / "numbers", np.float32, "w+", shape=3)
    file[:] = 1, 2, 3
    result = pk.fuse(lambda a, b: a * b + [10, 20, 30])(file, memoryview(np.ones(3, np.float32)))
    np.testing.assert_array_equal(result, np.array([11.0, 22, 33]), strict=True)


def test_host_arrays_join_those_of_a_device(device):
    x, w, b = normal((5, 7), (7, 3), 3)
    result = pk.fuse(models.layer)(x, on(device, w), b)
    assert result.device is device
    agree(result, models.layer, x, w, b)


def test_globals_closures_and_attributes_are_read_at_every_call(device, monkeypatch):
    class Model:
        @pk.fuse
        def forward(self, x):
            return self.activation(x * self.gain + offset) * SCALE

    model, x = Model(), np.arange(-2, 3, dtype=np.float32)
    for turn in range(6):
        monkeypatch.setitem(globals(), "SCALE", turn / 2)
        model.gain, model.activation = on(device, x + turn), (np.abs, np.negative)[turn % 2]
        offset = (turn, np.float32(turn), np.full(5, turn, np.float32))[turn % 3]
        result = model.forward(on(device, x))
        assert result.numpy().tolist() == (model.activation(x * (x + turn) + turn) * SCALE).tolist()


def test_containers_keywords_and_plain_values(device):
    @pk.fuse
    def function(pair, *, table, name):
        return {name: [Pair(pair.first + table["b"][0], None), pair.second * 2], "rows": len(pair.first)}

    x = on(device, np.ones(2, np.float32))
    result = function(Pair(x, 3), table={"b": [x]}, name="key")
    assert result["key"][0].first.numpy().tolist() == [2, 2]
    assert (result["key"][0].second, result["key"][1], result["rows"]) == (None, 6, 2)
    assert pk.fuse(lambda: None)() is None
    assert doubled(4) == 8
    copies = pk.fuse(lambda x, a, b: (a, b, copy.copy(a), copy.copy(b), x + a))(x, [1, 2], {3: 4})
    assert list(map(type, copies)) == [list, dict, list, dict, pk.Array]


def test_a_fused_function_within_another_is_part_of_it(device):
    def outer(x):
        y = x + 1
        pk.fuse(lambda z: z.__iadd__(1))(y)
        return doubled(doubled(y), by=3)

    with calls_of("launch") as launches:
        result = pk.fuse(outer)(on(device, np.ones(3, np.float32)))
    assert (result.numpy().tolist(), len(launches)) == ([18] * 3, 1)


def test_results_share_memory_only_where_numpys_do():
    def function(x):
        y = x + 1
        same = x + x, x + x, x.copy(), x.copy(), np.zeros_like(x), np.zeros_like(x)
        return y, y.T, y[1:], x, *same, +x, x.sum(()), x.clip(), x.astype(x.dtype), x.flatten(), y.copy()

    x = np.ones((2, 3))
    found, right = pk.fuse(function)(x), function(x)
    for arrays in found, right:
        assert [[np.shares_memory(a, b) for b in (x, *arrays)] for a in arrays] == [
            [np.shares_memory(a, b) for b in (x, *right)] for a in right
        ]
    assert all(map(np.array_equal, found, right))


def test_one_array_twice_and_then_two(device):
    fused, (a, b) = pk.fuse(lambda a, b: a - 2 * b), (on(device, np.full(3, n, np.int32)) for n in (1, 5))
    assert [fused(*pair).numpy()[0] for pair in ((a, a), (a, b), (b, b), (b, a))] == [-1, -9, -5, 3]


def test_repeated_calls_whose_arrays_are_reused(device):
    def function(x, w, scale):
        return models.softmax(x @ w * scale, 0)

    fused, (x, w) = pk.fuse(function), normal((9, 20), (20, 12))
    given = on(device, x), on(device, w)
    for turn in range(30):
        pk.copy(given[0], x := np.roll(x, 1))
        agree(fused(*given, 0.5 + turn // 10), function, x, w, 0.5 + turn // 10)


def test_threads(device):
    fused, (w, b) = pk.fuse(models.mlp), normal((24, 24), 24)
    parameters = on(device, w), on(device, b)

    def work(seed):
        (x,) = normal((1 + seed % 3, 24), seed=seed)
        agree(fused(on(device, x), *parameters * 3), models.mlp, x, w, b, w, b, w, b)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(100)))


def test_within_a_capture(device):
    def function(x, w):
        return models.softmax(x @ w, 0)

    (x, w), queue = normal((9, 20), (20, 12)), device.queue()
    given = on(device, x), on(device, w)
    with queue.capture() as graph:
        result = pk.fuse(function)(*given)
    for _ in range(3):
        pk.copy(given[0], x := x[::-1] + 1)
        graph.replay()
        check(device, function, w.T.copy(), w)
        agree(result, function, x, w)


def test_a_captured_sum_of_a_numpy_array_is_an_array():
    x = np.ones(5)
    with pk.device("cpu").queue().capture() as graph:
        total = pk.fuse(np.sum)(x)
    x += 1
    graph.replay()
    pk.device("cpu").wait()
    assert total == 10


def test_pickling_and_copying(device):
    x, w, b = normal((5, 7), (7, 3), 3)
    assert copy.deepcopy(doubled) is doubled
    for function in models.layer, functools.partial(models.layer):
        fused, packed = pickle.loads(pickle.dumps((pk.fuse(function), pk.pack(w, device=device))))
        agree(fused(on(device, x), packed, b), models.layer, x, w, b)


def test_it_looks_like_its_function():
    assert (doubled.__name__, doubled.__doc__, str(inspect.signature(doubled))) == (
        "doubled",
        "Twice.",
        "(x, *, by=2)",
    )


def test_no_array_outlives_a_call():
    fused, x = pk.fuse(lambda x: (x.T + 1)[1:].reshape(-1) * x.sum()), np.ones((3, 4))
    gc.disable()
    try:
        references = weakref.ref(x), weakref.ref(fused(x))
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_what_it_remembers_is_bounded(monkeypatch):
    monkeypatch.setattr(fused_module, "_MOST_NODES", 100)
    fused = pk.fuse(lambda x: x + 1)
    for length in range(1, 200):
        assert fused(np.ones(length, np.float32)).sum() == 2 * length
    assert len(fused._known) < 110


def test_importing_polykern_loads_none_of_it():
    code = "import polykern, sys; sys.exit(any(name.startswith('polykern.tensor') for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

"""Choosing the python device, and what sets it apart from the compiled ones."""

import functools
import gc
import math
import pickle
import subprocess
import sys
import threading
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import define


@pytest.mark.parametrize(
    "selector", [None, "cpu", "gpu", "*:*", "*:cpu", "*:0", "!cuda:*", "*:*;!native_cpu:*"]
)
def test_no_wildcard_chooses_it(selector):
    pk.device("python")
    assert "python" not in [device.backend for device in pk.devices(selector)]


@pytest.mark.parametrize("selector", ["python", "PYTHON", "python:0", "python:*", "python:cpu"])
def test_its_name_chooses_it(selector):
    assert str(pk.device(selector)) == "python:0"
    assert pickle.loads(pickle.dumps(pk.device(selector))) is pk.device("python")


def test_a_compiled_launch_imports_none_of_it():
    script = (
        "import sys, polykern as pk\npk.zeros(4, float, device=pk.devices()[-1]).fill(1)\n"
        "print([m for m in sys.modules if m == 'greenlet' or 'polykern' in m and '.python.' in m])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_arrays_choose_it():
    @pk.kernel
    def kernel(x):
        x[pk.global_id(0)] += x[0]

    x = pk.asarray(np.ones(3), device="python")
    with pytest.raises(pk.RaceError):
        kernel.launch(3, x)
    assert "Assembly" in kernel.explain(x)


def test_breakpoint_needs_the_python_device(device, run, monkeypatch):
    def plain(out):
        out[0] = 1

    def kernel(out):
        out[0] = 1
        breakpoint()

    kernel.__name__ = plain.__name__  # They then compile to the same code.
    pk.kernel(plain).launch(1, np.zeros(1), queue=device.default_queue)
    with pytest.raises(pk.CompileError, match=r"(?s)pk.device\(\"python\"\).*breakpoint\(\)\n +\^"):
        pk.kernel(kernel).launch(1, np.zeros(1), queue=device.default_queue)
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_code.co_name))
    run(kernel, 1, np.zeros(1))
    assert stops == ["kernel"]


def test_kernels_with_equal_ir_keep_their_own_source(run, monkeypatch):
    names = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: names.extend(sys._getframe(1).f_locals))
    for name in "ab":
        run(define(f"def kernel(out):\n    {name} = 1\n    breakpoint()"), 1, np.zeros(1))
    assert [name for name in names if name != "out"] == ["a", "b"]


def test_nothing_of_a_kernel_is_stored(run, monkeypatch):
    from polykern.runtime import cache

    for name in "load_variants", "store_variants":
        monkeypatch.delattr(cache, name)
    out = np.zeros(1)
    run(define("def kernel(out):\n    out[0] = 1"), 1, out)
    assert out[0] == 1


def test_an_array_that_outlives_its_launch_cannot_be_read(run, monkeypatch):
    kept = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: kept.append(sys._getframe(1).f_locals["x"]))
    run(define("def kernel(x):\n    breakpoint()"), 1, np.zeros(1))
    with pytest.raises(pk.Error, match="has finished"):
        kept[0][0]


@pytest.mark.parametrize("index", [0, 9])
def test_a_launch_keeps_no_argument_alive(run, index):
    def kernel(x, index):
        pk.barrier()
        x[index + pk.global_id(0)] = 1
        pk.barrier()

    x = np.zeros(2)
    reference = weakref.ref(x)
    try:
        run(kernel, 2, x, index, local_size=2)
    except IndexError:
        pass
    del x
    gc.collect()
    assert reference() is None


def test_indices_are_checked_whatever_the_options(run):
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        run(define("def kernel(x):\n    x[4] = 1"), 1, np.zeros(8)[:4], boundscheck=False)


def test_numpys_error_state_is_neither_used_nor_changed(run):
    out = np.zeros(2, np.float32)
    with np.errstate(all="raise"):
        run(define("def kernel(x):\n    x[1] = 1 / x[0]"), 1, out)
        assert np.geterr()["divide"] == "raise"
    assert out[1] == math.inf


def test_threads_launch_at_once():
    @pk.kernel
    def kernel(total):
        pk.atomic_add(total, 0, pk.group_sum(1))

    total, queue = np.zeros(1, int), pk.device("python").default_queue
    keywords = dict(local_size=8, queue=queue)
    threads = [threading.Thread(target=kernel.launch, args=(512, total), kwargs=keywords) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total[0] == 4 * 512 * 8


@pytest.mark.parametrize("size", [1, 5, 32, 33, 100, 1024])
def test_group_operations_give_the_bits_of_strict_compiled_code(device, run, size):
    def kernel(x, out):
        i = pk.global_id(0)
        v = x[i]
        out[i, 0:4] = pk.group_sum(v), pk.group_scan(v), pk.subgroup_sum(v), pk.subgroup_scan(v)
        out[i, 4:8] = pk.group_min(v), pk.subgroup_max(v), pk.group_any(v > 2), pk.subgroup_all(v > -1)
        out[i, 8:11] = pk.subgroup_shuffle_xor(v, 5), pk.subgroup_shuffle_up(v, 3), pk.group_broadcast(v, 0)

    x = np.random.default_rng(size).normal(size=size).astype(np.float32)
    expected, out = np.zeros((2, size, 11), np.float32)
    pk.kernel(kernel, strict=True).launch(size, x, expected, local_size=size, queue=device.default_queue)
    run(kernel, size, x, out, local_size=size)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("float_type", [np.float32, np.float64])
def test_merges_round_as_compiled_code_does(device, run, float_type):
    def either(flag, first, second):
        if flag:
            return first
        return second

    def kernel(single, double, out):
        i = pk.global_id(0)
        nested = carried = left = 0.1
        if i < 6:
            if i == 0:
                nested = single[i]
        else:
            nested = double[i]
        for j in range(i):
            if j == 2:
                carried = carried * single[j]
                continue
            if j == 4:
                left = single[j]
                break
        chosen = (i % 2 and 0.1) or (i % 3 and single[i]) or double[i]
        assigned = 0.1
        if i > 2 and (assigned := single[i]) > 0:
            pass
        out[i] = nested, carried, left, chosen, assigned, either(i % 2, 0.1, single[i]), 0.1 * i + 0.7

    given = np.full(8, 0.3, np.float32), np.full(8, 0.7)
    expected, out = np.zeros((2, 8, 7))
    compiled = pk.kernel(kernel, strict=True, float_type=float_type)
    compiled.launch(8, *given, expected, queue=device.default_queue)
    run(kernel, 8, *given, out, float_type=float_type)
    np.testing.assert_array_equal(out, expected)


class Interval(NamedTuple):
    low: int
    high: int

    def __add__(self, other):
        breakpoint()
        return Interval(self.low + other.low, self.high + other.high)

    def __bool__(self):
        breakpoint()
        return 0 <= self.low < self.high

    @property
    def length(self):
        breakpoint()
        return self.high - self.low

    @classmethod
    def around(cls, centre, /, *rest, radius=1):
        breakpoint()
        return cls(centre - radius - sum(rest), centre + radius)


def test_every_kind_of_helper_has_a_frame(run, monkeypatch):
    wide = functools.partial(Interval.around, radius=5)

    def kernel(out, n):
        total = Interval.around(n, 1, 2) + wide(n)
        out[0] = (total or Interval(n, n + 2)).length
        if Interval.around(n):
            out[1] = sum(Interval(0, j).length for j in range(n))

    stops, out = [], np.zeros(2)
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1).f_code.co_name))
    run(kernel, 1, out, 3)
    assert out.tolist() == [2, 3]
    assert stops == [
        "around",
        "around",
        "__add__",
        "__bool__",
        "length",
        "around",
        "__bool__",
        *["length"] * 3,
    ]


def test_print_writes_at_once(run, monkeypatch, capsys):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(capsys.readouterr().out))
    run(define("def kernel():\n    print('item', pk.global_id(0))\n    breakpoint()"), 2)
    assert seen == ["item 0\n", "item 1\n"]


def test_records_race_by_field(run):
    def kernel(points, other):
        if pk.global_id(0):
            points[1].x = 1
        elif other:
            points[1].y = 2
        else:
            points[0] = points[1]

    points = np.zeros(2, [("tag", "u1"), ("x", "f8"), ("y", "f2")])
    run(kernel, 2, points, True)
    assert points[1].tolist() == (0, 1, 2)
    with pytest.raises(pk.RaceError, match="element 1 of array points"):
        run(kernel, 2, points, False)

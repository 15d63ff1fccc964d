"""A kernel as a function: its outputs' shapes, and which of them must start as zeros."""

import numpy as np
import pytest

import polykern as pk
from polykern.interop.functional import Functional, Shaped

ROWS, COLUMNS = 6, 10


def each_element(x, y):
    i, j = pk.global_id()
    y[i, j] = x[i, j]


def either_way(x, y):
    i, j = pk.global_id()
    if x[i, j] > 0:
        y[i, j] = 1
        return
    y[i, j] = 2


def one_way(x, y):
    i, j = pk.global_id()
    if x[i, j] > 0:
        y[i, j] = 1


def another_element_each_way(x, y):
    i, j = pk.global_id()
    if x[i, j] > 0:
        y[i, j] = 1
    else:
        y[ROWS - 1 - i, j] = 1


def read_first(x, y):
    i, j = pk.global_id()
    y[i, j] += x[i, j]


def transposed(x, y):
    j, i = pk.global_id()
    y[i, j] = x[i, j]


def along_rows(x, y):
    i = pk.global_id(0)
    for j in range(x.shape[1]):
        if x[i, j] > 0:
            y[i, j] = 1
            continue
        y[i, j] = 2


def rows_cut_short(x, y):
    i = pk.global_id(0)
    for j in range(x.shape[1]):
        y[i, j] = 1
        if x[i, j] > 0:
            break


def all_but_a_column(x, y):
    i = pk.global_id(0)
    for j in range(1, x.shape[1]):
        y[i, j] = 1


def every_other_column(x, y):
    i = pk.global_id(0)
    for j in range(0, x.shape[1], 2):
        y[i, j] = 1


def behind_the_loop(x, y):
    i, j = pk.global_id(0), 0
    while j < x.shape[1] - 1:
        j += 1
    y[i, j] = 1


def rows_shared_by_groups(x, y):
    i = pk.group_id(0)
    for j in range(pk.local_id(0), x.shape[1], pk.local_size(0)):
        y[i, j] = pk.local_id(0)


def stripes(x, y):
    """Each row has only some of the columns."""
    i = pk.local_id(0)
    for j in range(i, x.shape[1], pk.local_size(0)):
        y[i, j] = 1


def shared_out_twice(x, y):
    for i in range(pk.local_id(0), x.shape[0], pk.local_size(0)):
        for j in range(pk.local_id(0), x.shape[1], pk.local_size(0)):
            y[i, j] = 1


def diagonal(x, y):
    i = pk.global_id(0)
    y[i, i] = 1


@pytest.mark.parametrize(
    ("function", "size", "local_size", "is_zeroed"),
    [
        (each_element, (ROWS, COLUMNS), None, False),
        (each_element, (ROWS, COLUMNS - 1), None, True),
        (each_element, (0, COLUMNS), None, True),
        (either_way, (ROWS, COLUMNS), None, False),
        (one_way, (ROWS, COLUMNS), None, True),
        (another_element_each_way, (ROWS, COLUMNS), None, True),
        (read_first, (ROWS, COLUMNS), None, True),
        (transposed, (COLUMNS, ROWS), None, False),
        (along_rows, ROWS, None, False),
        (rows_cut_short, ROWS, None, True),
        (all_but_a_column, ROWS, None, True),
        (every_other_column, ROWS, None, True),
        (behind_the_loop, ROWS, None, True),
        (rows_shared_by_groups, 4 * ROWS, 4, False),
        (stripes, ROWS, ROWS, True),
        (shared_out_twice, 2, 2, True),
        (diagonal, ROWS, None, True),
    ],
)
def test_an_output_starts_as_zeros_unless_the_launch_overwrites_it(function, size, local_size, is_zeroed):
    functional = Functional(kernel := pk.kernel(function), {"y": "x"}, size, local_size)
    x = np.random.default_rng(0).standard_normal((ROWS, COLUMNS))
    assert functional.prepare({"x": x, **functional.shapes({"x": x})}).zeroed == (
        {"y"} if is_zeroed else set()
    )
    kernel.launch(size, x, y := np.full_like(x, np.nan), local_size=local_size)
    assert np.isnan(y).any() == is_zeroed


@pk.kernel
def first(x, y, count=3):
    for j in range(count):
        y[pk.global_id(0), j] = x[pk.global_id(0), j]


def test_an_integer_can_decide_whether_an_output_is_overwritten():
    functional, x = Functional(first, {"y": "x"}, lambda x: len(x)), Shaped((3, 4), np.float32)
    for count, zeroed in (3, {"y"}), (4, set()):
        prepared = functional.prepare({"x": x, "y": x, "count": count})
        assert prepared.zeroed == zeroed and "count" in prepared.consulted


def test_the_ways_to_describe_an_output():
    x = np.ones((2, 3), np.float32)
    for like, expected in [
        ("x", ((2, 3), np.float32)),
        ((5, np.int8), ((5,), np.int8)),
        (lambda x, count: ((x.shape[0], count), x.dtype), ((2, 3), np.float32)),
        (lambda x: x.T, ((3, 2), np.float32)),
    ]:
        functional = Functional(first, {"y": like})
        shaped = functional.shapes(functional.bind([x], {}))["y"]
        assert (shaped.shape, shaped.dtype) == expected


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Functional(each_element, {"y": "x"}), "under @pk.kernel"),
        (lambda: Functional(first, {}), r"first\(x, y, count\) are its outputs"),
        (lambda: Functional(first, {"z": "x"}), "no parameter 'z'"),
        (lambda: Functional(first, {"y": "z"}), "names 'z', and can name only x, count"),
        (lambda: Functional(first, {"y": "x"}, size=lambda n: n), "size names 'n'"),
        (lambda: Functional(first, {"y": "x"}).bind([1, 2, 3], {}), r"takes \(x, count\), and got 3"),
        (lambda: Functional(first, {"y": "x"}).bind([1], {"x": 1}), "and got 1 by position, x"),
        (lambda: Functional(first, {"y": "count"}).shapes({"count": 1}), "'count', which is no array"),
        (lambda: Functional(first, {"y": lambda: 3}).shapes({}), r"give \(shape, dtype\)"),
        (lambda: Functional(first, {"y": "x"}).sizes({"y": np.ones(())}), "give size="),
        (
            lambda: Functional(first, {"x": "y"}, 2).prepare({"x": np.eye(3), "y": np.eye(3), "count": 1}),
            "writes to 'y', which is an input",
        ),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(pk.Error, match=message):
        mistake()

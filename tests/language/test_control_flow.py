"""Branches, loops, helpers and tuples, with work-items that take different paths, against the oracle."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import check, launch

SIZE = 37
CASES = []


def case(function):
    """Register a function of an id, an int32 array and a scalar. It gives a number or a tuple of them."""
    CASES.append(function)
    return function


class Vector(NamedTuple):
    x: float
    y: float = 2.0

    def dot(self, other):
        return self.x * other.x + self.y * other.y

    @property
    def length(self):
        return math.sqrt(self.dot(self))

    @staticmethod
    def diagonal(size):
        return Vector(size, size)

    @classmethod
    def unit(cls):
        return cls(1.0, 0.0)

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(factor * self.x, factor * self.y)

    def __neg__(self):
        return -1 * self


class Card(NamedTuple):
    """Its own comparisons and truth replace a tuple's."""

    rank: int
    suit: int

    def __lt__(self, other):
        return self.suit < other.suit

    def __eq__(self, other):
        return self.suit == other.suit

    def __bool__(self):
        return self.rank > 3


class Ring(NamedTuple):
    """Its own indexing and length replace a tuple's."""

    first: int
    second: int

    def __getitem__(self, index):
        return self.first + index

    def __len__(self):
        return 7


def scaled(value, /, factor=3, *, offset=0.5):
    return value * factor + offset


def total(first, *rest):
    for value in rest:
        first += value
    return first


def find(x, wanted):
    for position in range(len(x)):
        if x[position] == wanted:
            return position, True
    return -1, False


def apply_twice(function, value):
    return function(function(value))


def optional(value, other=None):
    return value if other is None else value - other


@case
def branches(i, x, step):
    if i % 2:
        result = 1
    elif x[i] > 3:
        result = 2
        if i > 20:
            return 7
    elif step > 0:
        result = 3
    else:
        result = 4
    return result


@case
def nested_early_returns(i, x, step):
    if i % 3:
        if x[i] > 4:
            return x[0]
        return 77
    return x[1]


@case
def collatz(i, x, step):
    n, trips = i + 1, 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        trips += 1
    return trips


@case
def break_and_continue(i, x, step):
    s = 0
    for j in range(100):
        if j % 3 == i % 3:
            continue
        if j > i:
            break
        s += j
    return s, j


@case
def loop_else(i, x, step):
    for j in range(2, i):
        if i % j == 0:
            factor = j
            break
    else:
        factor = -1
    k = i
    while k > 10:
        k -= 4
        if k == 13:
            break
    else:
        k += 100
    return factor, k


@case
def inner_else_acts_on_the_outer_loop(i, x, step):
    s = 0
    for j in range(i):
        for k in range(j):
            if j * k == 12:
                break
            s += 1
        else:
            continue
        break
    return s


@case
def step_given_at_launch(i, x, step):
    trips = last = 0
    for last in range(88, 0, step):
        trips += 1
    assert trips == 11
    return trips, last


@case
def ranges_near_the_ends_of_int64(i, x, step):
    trips = 0
    for _ in range(2**63 - 1 - i, 2**63 - 1, 5):
        trips += 1
    for _ in range(-(2**63) + i, -(2**63), step):
        trips += 100
    for _ in range(-(2**63), 2**63 - 1, 2**62 + i):
        trips += 1000
    return trips


@case
def assigning_in_a_loop_does_not_change_its_trips(i, x, step):
    s, n = 0, i % 7
    for j in range(n):
        j *= 10
        n += 1
        s += j
    return s, n


@case
def a_uniform_value_that_a_divergent_loop_leaves(i, x, step):
    j = 0
    while True:
        j += 2
        if j > x[i]:
            break
    return j, x[j]


@case
def variables_rotate(i, x, step):
    a, b, c = 0, 1, 2
    for _ in range(i):
        a, b, c = b, c, a + b
    return a, b, c


@case
def short_circuits_guard_what_follows(i, x, step):
    far = i * 100_000
    return far < len(x) and x[far] > 0, i == 0 or 100 // i > 4, x[i - 1] if i else -1, 0 < i <= 9 // i


@case
def and_and_or_give_an_operand(i, x, step):
    return i % 3 and i, i % 3 or -5, (i and i - 1) or step, not i % 2


@case
def a_chain_evaluates_each_operand_once(i, x, step):
    count = 0
    inside = 3 < (count := count + 1) * i <= (count := count + 20) != i
    return inside, count


@case
def walrus(i, x, step):
    s = 0
    while (i := i // 2) > 0:
        if (value := x[i]) > 2:
            s += value
    return s, i


@case
def iterating(i, x, step):
    s = 0
    for value in x[i : i + 3]:
        s += value
    for j, value in enumerate(x[:i], start=2):
        s += j * value
    for j, (a, b, c) in enumerate(zip(x[i:], x[::-1], range(5), strict=False)):
        s += a * b - c * j
    for a, b in (1, 2), (i, 0.5), (3, step):
        if a == 5:
            break
        s += a * b
    for j in reversed(range(1, i, 3)):
        s = s / 2 + j
    return s


@case
def calls(i, x, step):
    return scaled(i), scaled(i, 2), scaled(x[i], offset=i, factor=step), total(i), total(1, *(i, 2), x[i])


@case
def early_returns(i, x, step):
    position, found = find(x, i % 13)
    return position, found, optional(i), optional(i, other=step)


@case
def lambdas_and_nested_functions(i, x, step):
    def shifted(value, by=step):
        return value + by + i

    double = lambda value: 2 * value
    step = 1000  # too late for the default
    i += 1  # but not for the body
    return shifted(1), apply_twice(double, i), apply_twice(lambda v: shifted(v, 2), 0), apply_twice(abs, -i)


@case
def tuples(i, x, step):
    t = (i, 2, step) + (7,) * 2
    (a, b), c = t[:2], t[-1]
    [d, e] = t[::-1][1:3]
    return a + b + c, d - e, t[i % len(t)], ((1, 2), (3, 4), (5, i))[i % 3][i % 2], (*t, 0.5)[i % 6]


@case
def a_long_tuple_at_a_run_time_index(i, x, step):
    return (2, 3, 5, 7, 11, 13, 17, 19, 23, 2**40)[i % 10], (0.1, 1, 2, 3, 4, 5, 6, 7, 8, 9.5)[i % 10]


@case
def tuples_merge(i, x, step):
    best = (0, -1)
    for j in range(i):
        if (x[j], j) > best:
            best = x[j], j
    return best


@case
def named_tuples(i, x, step):
    v = Vector(y=i * 0.5, x=1.0) if i % 2 else Vector(3.0)
    for _ in range(i % 4):
        v += 2 * Vector.diagonal(0.25) + Vector.unit()
    first, second = -v
    return v.length, v.dot(v._replace(x=step)), first, second, v[1]


@case
def a_named_tuples_own_comparisons(i, x, step):
    first, second = Card(i, 1), Card(5, i % 3)
    return first < second, first == second, 1 if first else 0


@case
def a_named_tuples_own_indexing(i, x, step):
    return Ring(i, -1)[1], len(Ring(i, i))


@case
def statements_without_effect(i, x, step):
    """A docstring."""
    declared: int  # noqa: F842
    value: float = i
    a = b = value + 1
    pass
    ...
    return a, b


@case
def constant_conditions_hide_what_would_not_compile(i, x, step):
    if x.ndim == 2:
        return x[i, i]
    return x.ndim > 1 and x.shape[1]


@pytest.mark.parametrize("body", CASES, ids=lambda function: function.__name__)
def test_against_the_oracle(device, body):
    def kernel(out, x, step):
        i = pk.global_id(0)
        result = body(i, x, step)
        if type(result) is tuple:
            for position, value in enumerate(result):
                out[position, i] = value
        else:
            out[0, i] = result

    check(device, kernel, SIZE, np.zeros((5, SIZE)), np.arange(SIZE, dtype=np.int32) * 7 % 11, -8)


@pytest.mark.parametrize("size", [(1,), (130,), (3, 17), (2, 3, 5), (70, 1), (1, 1, 33)], ids=str)
def test_every_work_item_runs_once(device, size):
    def kernel(out):
        ids = pk.global_id()
        for dimension in range(len(ids)):
            out[ids] = (out[ids] * 10 + pk.global_size(dimension)) * 1000 + pk.global_id(dimension)

    check(device, kernel, size, np.zeros([extent + 1 for extent in size], np.int64))


@pytest.mark.parametrize("size", [(1_000_003,), (1009, 997), (101, 103, 67), (300_001, 3)], ids=str)
@pytest.mark.compiled_only("a million work-items")
def test_a_launch_that_is_shared_between_cores(device, size):
    @pk.kernel
    def kernel(out):
        out[pk.global_id()] += sum(pk.global_id()) + 1

    out = np.zeros(size, np.int32)
    for _ in range(3):
        launch(device, kernel, size, out)
    assert (out == 3 * (sum(np.indices(size, sparse=True)) + 1)).all()


def test_groups_have_ids(device):
    def kernel(out):
        row, column = pk.global_id()
        out[row, column] = (*pk.local_id(), *pk.group_id(), *pk.local_size(), *pk.group_count())

    check(device, kernel, (4, 15), np.zeros((4, 15, 8), np.int32), local_size=(2, 5))


def test_a_merged_variable_takes_the_promotion(device):
    def kernel(x, bytes, out):
        i = pk.global_id(0)
        s, count, wide = 0, np.int32(0), np.int8(1)
        for j in range(i):
            s += x[j]
            count += bytes[j]
            wide = wide + count
        assert (type(s), type(count), type(wide)) == (np.float32, np.int32, np.int32)
        assert type(1 if i else 0.5) is float
        assert type(max(x[i], 0)) is np.float32
        out[i] = s, count, wide

    x, out = np.full(4, 0.1, np.float32), np.ones((4, 3))
    launch(device, pk.kernel(kernel), 4, x, np.full(4, 200, np.uint8), out)
    assert out.T.tolist() == [[0, *np.cumsum(x)[:3].tolist()], [0, 200, 400, 600], [1, 201, 601, 1201]]


def test_a_merge_never_changes_an_integer(device):
    def kernel(bytes, signed, huge, singles, out):
        i = pk.global_id(0)
        out[0, i] = bytes[i] if i else -1
        out[1, i] = bytes[i] if i else 1000
        out[2, i] = huge[i] if i else signed[i]
        out[3, i] = int(singles[i] if i else 2**24 + 1)
        out[4, i] = int(singles[i] if i else signed[i] // 1024)
        unused = bytes[i] if i else i - 5

    arrays = np.uint8([1, 255]), np.int64([-(2**62) - 1025, 0]), np.uint64([0, 2**62 + 1]), np.float32([0, 2])
    check(device, kernel, 2, *arrays, np.zeros((5, 2), np.int64))


@pytest.mark.compiled_only("millions of trips")
def test_a_long_loop_is_not_cut_short(device):
    @pk.kernel
    def kernel(out, trips):
        i, s = pk.global_id(0), 0
        for j in range(trips):
            s += j * i
        out[i] = s

    out = np.zeros(3, np.int64)
    launch(device, kernel, 3, out, 300_000)
    assert out.tolist() == [i * sum(range(300_000)) for i in range(3)]

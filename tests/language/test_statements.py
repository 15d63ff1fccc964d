"""`match`, `raise`, lists that are used at once, and callables other than plain functions."""

import functools
import math
import operator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import check, compiled_for_gpus, define, launch  # noqa: F401

pytestmark = pytest.mark.usefixtures("compiled_for_gpus")


class Colour(IntEnum):
    RED = 1
    BLUE = 2


class Point(NamedTuple):
    x: int
    y: int

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    def __call__(self, t):
        return self.x + t * self.y


def test_match_on_values(device):
    def kernel(out, x):
        i = pk.global_id(0)
        for trip in range(x[i] % 3 + 1):
            match x[i] + trip:
                case 0 | -1:
                    result = 0.5
                case Colour.RED:
                    continue
                case Colour.BLUE if i > 2:
                    break
                case n if n % 2:
                    result = n
                case (4 | 6) as n:
                    result = -n
                case _:
                    result = x[i]
            out[i] += result
        match "odd" if i % 2 else "even":
            case "neither":
                out[i] = 0
            case "odd":
                out[i] += 100

    check(device, kernel, 12, np.zeros(12), np.array([-1, 0, 2, 1, 2, 3, 4, 5, 6, 7, 8, 9], np.int32))


def test_match_on_structure(device):
    def classify(subject):
        isinstance = len = 1000  # A pattern needs neither.
        y = -7
        match subject:
            case None:
                return 1
            case True:
                return 2
            case Point(0, y) | Point(y, 0):
                return 10 + y
            case Point(x=x, y=y) if x > y:
                return 20 + x
            case (1, (a, b), _):
                return a * b
            case [first, *_, last] if first == last:
                return 30
            case int(n):
                return n + isinstance
            case np.float32() | float():
                return 4
        return y

    def kernel(out, x):
        i, j = pk.global_id()
        for k, subject in enumerate((None, i > j, Point(i, j), (i, (j, 5), j), (), i, x[i], x)):
            out[i, j, k] = classify(subject)

    check(device, kernel, (3, 3), np.zeros((3, 3, 8)), np.ones(3, np.float32))


@pytest.mark.parametrize(
    "cls",
    "ValueError IndexError OverflowError ZeroDivisionError AssertionError TypeError RuntimeError "
    "NotImplementedError Exception".split(),
)
def test_raise(device, cls):
    kernel = pk.kernel(
        define(f"""
        def kernel(x):
            i = pk.global_id(0)
            if x[i] < 0:
                raise {cls}(f"element {{i}} is {{x[i]}}")
            x[i] += 1
        """)
    )
    launch(device, kernel, 2, x := np.array([1, 2, -3]))
    with pytest.raises(eval(cls), match=r"(?s)element 2 is -3.*line 4") as caught:
        launch(device, kernel, 3, x)
    assert isinstance(caught.value, pk.Error) and x[2] == -3


def test_a_path_that_raises_binds_nothing_and_returns_nothing(device):
    def find(row, wanted):
        for position, item in enumerate(row):
            if item == wanted:
                return position, row[position:]
        raise ValueError

    def refuse():
        raise NotImplementedError()

    def kernel(out, x, limit):
        i = pk.global_id(0)
        if i < 2:
            scale = np.float32(2)
        elif i < 5:
            scale = 3
        elif limit:
            raise RuntimeError("far")
        else:
            raise TypeError("too far")
        for k in range(limit):
            if k * k > i:
                root = k
                break
        else:
            raise OverflowError("no root")
        if i == limit:
            refuse()
        position, rest = find(x, i)
        out[i] = scale * position + root + len(rest)

    x = np.array([3, 1, 0, 2, 9])
    check(device, kernel, 4, np.zeros(4), x, 9)
    kernel = pk.kernel(kernel, strict=True)
    for size, limit, error in (5, 9, ValueError), (1, 1, OverflowError), (4, 3, NotImplementedError):
        with pytest.raises(error):
            launch(device, kernel, size, np.zeros(5), x, limit)


def test_a_barrier_may_follow_a_raise(device):
    @pk.kernel
    def kernel(x):
        i = pk.global_id(0)
        if x[i] < 0:
            raise ValueError("negative")
        x[i] = pk.group_sum(x[i])

    launch(device, kernel, 8, x := np.arange(8), local_size=4)
    assert x.tolist() == [6] * 4 + [22] * 4
    with pytest.raises(ValueError, match="negative"):
        launch(device, kernel, 8, np.arange(8) - 1, local_size=4)


def test_lists_that_are_used_at_once(device):
    def kernel(out, x):
        i = pk.global_id(0)
        for k, (step, weight) in enumerate([(0, 0.5), (1, x[i])]):
            out[i, k] = weight * (i + step in [1, 3]) + (i not in {0, 2})
        for step in [*range(2), i]:
            out[i, 2] += step
        [a, b] = [min([i, 2]), sum([k * x[i] for k in [1, 2, i] if k != 2])]
        out[i, 3] = (
            a
            + b
            + math.prod([v + 1 for v in (i, 2)])
            + sum(p * q for p, q in zip([1, i], [3, 4], strict=True))
        )
        out[i, 4:] = [i, any([i > 2, i < 1])]
        out[i, 4:] *= np.array([k + i for k in range(2)])

    check(device, kernel, 4, np.zeros((4, 6)), np.arange(4.0))


def test_generators_that_are_used_at_once(device):
    def kernel(out, x):
        i = pk.global_id(0)
        a, b = (k * i for k in (1, 2))
        out[i, :2] = Point(*(v + a for v in Point(b, 1))) + Point(*[i - k for k in range(2)])
        out[i, 2:4] = [x[k] * i for k in range(2)]
        for v in [x[k] for k in (i, 0)]:
            out[i, 4] += v
        out[i, 5] = min(abs(v - 2) for v in x[: i + 1]) + max(-1 - k for k in range(4) if k >= i)
        out[i, 6] = max(x[j] - k for j in range(i + 1) for k in range(j + 1))

    check(device, kernel, 4, np.zeros((4, 7)), np.array([5, -3, 2, 8], np.float32))
    with pytest.raises(ValueError, match=r"max\(\) of no items"):
        launch(device, pk.kernel(kernel, strict=True), 5, np.zeros((5, 7)), np.ones(5, np.float32))


def test_the_operator_module(device):
    def kernel(out, x, combine: pk.Const):
        i = pk.global_id(0)
        out[i, 0] = combine(x[i], 3) + operator.neg(i) + operator.lt(i, 2) + operator.and_(i, 2)
        out[i, 1] = functools.reduce(operator.add, (Point(i, 1), Point(2, 3), Point(4, i))).y
        out[i, 2] = functools.reduce(lambda a, b: 2 * a + b, range(3), x[i]) + operator.matmul(x, x)
        out[i, 3] = operator.not_(i) + operator.contains((1, 2), i) + getattr(Point(i, 5), Point._fields[1])

    check(device, kernel, 4, np.zeros((4, 4)), np.arange(4) - 2, operator.floordiv)


def test_methods_of_objects_are_inlined_and_their_attributes_watched(device):
    class Line:
        def __init__(self, slope):
            self.slope = slope

        def at(self, t, offset=0):
            return self.slope * t + offset

        def __call__(self, t):
            return self.at(t, offset=1)

    line = Line(2)
    bound, shifted = line.at, Point(1, 2).__add__

    @pk.kernel
    def kernel(out):
        i = pk.global_id(0)
        out[i] = line.at(i), bound(i), line(i), shifted(Point(i, i))(10)

    def result():
        launch(device, kernel, 2, out := np.zeros((2, 4)))
        return out[1].tolist()

    assert result() == [2, 2, 3, 32]
    line.slope = 5
    assert result() == [5, 5, 6, 32]
    line.at = lambda t, offset=0: -t
    assert result() == [-1, 5, -1, 32]

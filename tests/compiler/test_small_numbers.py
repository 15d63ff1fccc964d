"""Integers that are computed narrowly while they are small, on both sides of where they stop being so."""

import math

import numpy as np
import pytest
from groups.grouping import run
from language.oracle import check, define

import polykern as pk

random = np.random.default_rng(5)


def floats(dtype, *large):
    x = random.uniform(-300, 300, 333).astype(dtype)
    x[random.choice(x.size, len(large), replace=False)] = large
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_of_any_size_become_ints(device, dtype):
    def convert(x, table, out):
        i = pk.global_id(0)
        whole = int(x[i])
        out[i, 0] = whole + whole + whole + table[whole % len(table)]
        out[i, 1] = min(max(round(x[i]), -100), 100) - math.floor(x[i]) // 7

    for large in (), (699_999_999, -699_999_999), (7e8, -7e8, 2.0**31, -(2.0**31), 1e18):
        check(device, convert, 333, floats(dtype, *large), np.arange(11), np.zeros((333, 2), np.int64))


@pytest.mark.parametrize(
    ("bad", "error"), [(np.nan, ValueError), (np.inf, OverflowError), (1e30, OverflowError)]
)
def test_floats_that_are_no_ints(device, bad, error):
    @pk.kernel
    def clamp(x, out):
        out[pk.global_id(0)] = min(max(int(x[pk.global_id(0)]), 0), 255)

    x = np.zeros(200, np.float32)
    x[77] = bad
    with pytest.raises(error, match="work-item 77"):
        run(device, clamp, 200, x, np.zeros(200, np.uint8))


@pytest.mark.parametrize("in_place", [False, True])
def test_nothing_is_done_twice_for_a_large_float(device, in_place):
    @pk.kernel
    def count(x, source, target, calls, out):
        i = pk.global_id(0)
        own = pk.private_array(2, np.int64)
        own[i & 1] += 1
        target[i] = source[i] + 1
        out[i] = int(x[i]) + own[i & 1]
        for _ in range(2):
            pk.atomic_add(calls, 0, 1)
            out[i] += int(x[i] * 4)

    x = floats(np.float64, 3e8, 1e12, -1e12)
    source, calls, out = (pk.zeros(n, np.int64, device=device) for n in (333, 1, 333))
    target = source if in_place else pk.zeros(333, np.int64, device=device)
    count.launch(333, pk.asarray(x, device=device), source, target, calls, out)
    assert (target.numpy() == 1).all()
    assert calls.numpy()[0] == 2 * 333
    np.testing.assert_array_equal(out.numpy(), x.astype(np.int64) + 1 + 2 * (4 * x).astype(np.int64))


def test_nothing_is_done_twice_in_an_arm_that_turns_out_to_leave(device):
    def count(x, calls, out):
        i = pk.global_id(0)
        if x[i] > 0:
            out[i] = int(x[i])
        else:
            calls[i] += 1
            if i >= 0:
                return
        out[i] += 1

    check(device, count, 333, floats(np.float32, 3e9, 1e12, 1e12), *np.zeros((2, 333), np.int64))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_quotients_just_under_and_at_a_whole_number(device, dtype):
    @pk.kernel
    def divide(dividends, divisors, out):
        i, j = pk.global_id()
        out[0, i, j] = dividends[i, j] // divisors[i, j]
        out[1, i, j] = dividends[i, j] // divisors[i, 0]
        out[2, i, j] = dividends[i, j] % 10

    top = np.iinfo(dtype).max
    tops = [n for n in (top, 2**49, 2**48 - 1, 2**32, 2**32 - 1, 1000) if n <= top]
    pairs = [(n, d) for n in tops for d in (1, 2, 3, 10, 49, math.isqrt(n), n // 3, n - 1, n)]
    near = [[max((n // d - j // 3) * d + (j % 3 - 1), 0) for j in range(96)] for n, d in pairs]
    dividends = np.array([[min(a, n) for a in row] for row, (n, _) in zip(near, pairs, strict=True)], dtype)
    divisors = np.array([[d] * 96 for _, d in pairs], dtype)
    if np.iinfo(dtype).min:
        dividends[:, 64:] *= -1
    out = run(device, divide, dividends.shape, dividends, divisors, np.zeros((3, *divisors.shape), dtype))[-1]
    np.testing.assert_array_equal(out, [dividends // divisors, dividends // divisors, dividends % 10])


def test_a_counter_that_is_bounded_by_its_square(device):
    def factor(numbers, out):
        i, trial = pk.global_id(0), 2
        while trial * trial <= numbers[i] and numbers[i] % trial:
            trial += 1
        out[i] = trial

    numbers = np.arange(-3, 60, dtype=np.int32)
    check(device, factor, numbers.size, numbers, np.zeros(numbers.size, np.int64))
    assert "overflow" not in pk.kernel(factor).explain(numbers, np.zeros(63, np.int64))


@pytest.mark.parametrize("wrap", ["& (len(keys) - 1)", "% len(keys)"])
def test_a_slot_that_wraps_around_needs_no_check(device, wrap):
    probe = define(f"""
        def kernel(keys, starts, out):
            i = pk.global_id(0)
            slot = int(starts[i]) {wrap}
            while keys[slot]:
                slot = (slot + 1) {wrap}
            out[i] = slot
    """)
    keys, starts, out = np.array([1, 1, 0, 1, 1, 1, 1, 1]), np.arange(-20, 20), np.zeros(40, np.int64)
    check(device, probe, 40, keys, starts, out)
    assert "Checks kept:\n  none" in pk.kernel(probe).explain(keys, starts, out)
    with pytest.raises((IndexError, ZeroDivisionError)):
        run(device, pk.kernel(probe), 40, keys[:0], starts, out)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "formula",
    [
        "(77 * a + 179 * b) >> 8",
        "(a * b + 127) // 255",
        "min(abs(128 * a - 128 * b), 300) ^ ~a",
        "(129 * a - 129 * b) >> 3",
        "a * 257 if a * 200 > b * 201 else -b",
        "(a * 258 + b) >> 16",
    ],
)
def test_arithmetic_on_bytes_at_the_ends_of_16_bits(device, dtype, formula):
    kernel = define(f"""
        def kernel(x, y, out):
            i = pk.global_id(0)
            a, b = int(x[i]), int(y[i])
            out[i] = {formula}
    """)
    x, y = (
        np.array(np.meshgrid(*[[0, 1, 2, 100, 126, 127, 128, 129, 254, 255]] * 2))
        .reshape(2, -1)
        .astype(dtype)
    )
    check(device, kernel, 100, x, y, np.zeros(100, np.int32))

"""Operators and built-ins that are easiest to say in the kernel language itself."""

from __future__ import annotations

from typing import Any

import numpy as np


def modulo(a: Any, b: Any) -> Any:
    """Python's `%` on floats: the result has the divisor's sign."""
    rest = np.fmod(a, b)
    if rest == 0:
        return np.copysign(rest, b)
    return rest + b if (b < 0) != (rest < 0) else rest


def floor_divide(a: Any, b: Any) -> Any:
    """Python's `//` on floats, which agrees with `%` where `floor(a / b)` would not."""
    rest = np.fmod(a, b)
    quotient = (a - rest) / b
    if rest != 0 and (b < 0) != (rest < 0):
        quotient -= 1
    whole = np.floor(quotient)
    if quotient - whole > 0.5:
        whole += 1
    return a / b if b == 0 else np.copysign(whole, a / b) if quotient == 0 else whole


def integer_power(base: Any, exponent: Any) -> Any:
    result = base**0
    while exponent > 0:
        if exponent & 1:
            result *= base
        exponent >>= 1
        if exponent > 0:
            base *= base
    return result


def greatest_common_divisor(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return abs(a)


def sign(value: Any, one: Any) -> Any:
    return one if value > 0 else 0 - one if value < 0 else 0 * one if value == 0 else value


def minimum(a: Any, b: Any) -> Any:
    """NumPy's: a NaN on either side is the result."""
    return a if a < b or a != a else b


def maximum(a: Any, b: Any) -> Any:
    return a if a > b or a != a else b


def fmin(a: Any, b: Any) -> Any:
    """NumPy's: a NaN on one side is ignored."""
    return a if a < b or b != b else b


def fmax(a: Any, b: Any) -> Any:
    return a if a > b or b != b else b


def clamp_slice_end(end: Any, length: Any, backwards: Any) -> Any:
    """One end of a slice, as `slice.indices` adjusts it."""
    if end < 0:
        return max(end + length, -1 if backwards else 0)
    return min(end, length - 1 if backwards else length)


def range_length(start: Any, stop: Any, step: Any) -> Any:
    if step > 0:
        return max((stop - start - 1) // step + 1, 0)
    return max((start - stop - 1) // -step + 1, 0)


def least_common_multiple(a: Any, b: Any) -> Any:
    return a * b if a == 0 or b == 0 else abs(a // greatest_common_divisor(a, b) * b)


def isqrt(n: Any) -> Any:
    """One bit of the root at a time, from the highest."""
    root, bit = 0, 1 << 62
    while bit > 0:
        if n >= root + bit:
            n -= root + bit
            root += 2 * bit
        root >>= 1
        bit >>= 2
    return root


def perm(n: Any, k: Any = None) -> Any:
    count = n if k is None else k
    if count > n:
        return 0
    result = 1
    for factor in range(n - count, n):
        result *= factor + 1
    return result


def factorial(n: Any) -> Any:
    return perm(n)


def comb(n: Any, k: Any) -> Any:
    if k > n:
        return 0
    result = 1
    for done in range(min(k, n - k)):
        common = greatest_common_divisor(result, done + 1)  # dividing first avoids a needless overflow
        result = result // common * ((n - done) // ((done + 1) // common))
    return result


def is_close(a: Any, b: Any, relative: Any, absolute: Any) -> Any:
    if np.isinf(a) or np.isinf(b):
        return a == b
    return abs(a - b) <= max(relative * max(abs(a), abs(b)), absolute)


def heaviside(x: Any, at_zero: Any) -> Any:
    return at_zero if x == 0 else x if x != x else 1.0 if x > 0 else 0.0


def truncated_remainder(a: Any, b: Any) -> Any:
    """NumPy's `fmod` on integers: the result has the dividend's sign."""
    rest = a % b
    return rest - b if rest != 0 and (a < 0) != (b < 0) else rest

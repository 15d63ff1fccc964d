"""Operators and built-ins that are easiest to say in the kernel language itself."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from polykern.language.atomics import atomic_cas, atomic_load
from polykern.language.intrinsics import bitcast, fma
from polykern.language.maths.formats import exact_sum

_TPFLAGS_SEQUENCE = 1 << 5  # What sequence patterns look for. Only later releases of NumPy set it.
_SEQUENCES = tuple(cls for cls in (tuple, range, np.ndarray) if cls.__flags__ & _TPFLAGS_SEQUENCE)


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


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    size = abs(modulus)
    result, base = 1 % size, base % size
    while exponent > 0:
        if exponent & 1:
            result = modular_product(result, base, size)
        base = modular_product(base, base, size)
        exponent >>= 1
    return result % modulus


def modular_product(a: Any, b: Any, modulus: Any) -> Any:
    """Of two remainders. By doubling, where their product could pass 64 bits."""
    if modulus <= 1 << 32:
        return a * b % modulus
    total = 0
    while b > 0:
        if b & 1:
            total = total - (modulus - a) if total >= modulus - a else total + a
        a = a - (modulus - a) if a >= modulus - a else a + a
        b >>= 1
    return total


def is_integer(number: Any) -> Any:
    return bool(number % 1 == 0)


def fill(view: Any, number: Any) -> None:
    for position in range(len(view)):
        view[position] = number


def is_in_range(number: Any, start: Any, stop: Any, step: Any) -> Any:
    is_between = start <= number < stop if step > 0 else stop < number <= start
    return is_between and number % step == start % step


def sum_of(row: Any, total: Any) -> Any:
    for item in row:
        total = total + item
    return total


def extreme_of(row: Any, better: Any) -> Any:
    best = row[0]
    for item in row:
        best = better(best, item)
    return best


def holds_for(row: Any, deciding: Any) -> Any:
    """`any` if one true item decides, and `all` if one false item does."""
    for item in row:
        if bool(item) == deciding:
            return deciding
    return not deciding


def is_singleton(subject: Any, constant: Any) -> Any:
    """`subject is constant`, for None, True and False."""
    return subject is None if constant is None else isinstance(subject, bool) and subject == constant


def is_sequence_of(subject: Any, count: Any, or_more: Any) -> Any:
    return isinstance(subject, _SEQUENCES) and (len(subject) >= count if or_more else len(subject) == count)


def matched_items(subject: Any) -> Any:
    return subject if isinstance(subject, np.ndarray) else tuple(subject)


def matched_argument(subject: Any, cls: Any, position: Any) -> Any:
    if position == 0 and cls in (bool, int, float, str, tuple):
        return subject
    return getattr(subject, cls.__match_args__[position])


def greatest_common_divisor(a: Any, b: Any) -> Any:
    while b != 0:
        a, b = b, a % b
    return abs(a)


def sign(value: Any, one: Any) -> Any:
    zero = value if value.dtype.name == "bfloat16" else 0 * one  # Only ml_dtypes keeps a zero's sign.
    return one if value > 0 else 0 - one if value < 0 else zero if value == 0 else value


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


# Rounding


def round_by_scaling(x: Any, digits: Any) -> Any:
    """NumPy's `round`, with its rounding errors."""
    scale = 10.0 ** abs(digits)
    return np.rint(x * scale) / scale if digits >= 0 else np.rint(x / scale) * scale


def round_exactly(x: Any, digits: Any) -> Any:
    """Python's `round`. The scale is exact, and the error of scaling decides what only looks like a tie."""
    scale = 10.0 ** abs(digits)
    scaled = x * scale if digits >= 0 else x / scale
    error = fma(x, scale, -scaled) if digits >= 0 else fma(-scaled, scale, x)
    whole = np.rint(scaled)
    if abs(scaled - whole) == 0.5 and error != 0:
        whole = np.copysign(scaled + np.copysign(0.5, error), x)
    if not abs(scaled) < 2 / np.finfo(whole.dtype).eps:
        return x
    return whole / scale if digits >= 0 else whole * scale


def round_to_multiple(n: Any, step: Any) -> Any:
    quotient, rest = divmod(n, step)
    return (quotient + (2 * rest + (quotient & 1) > step)) * step


def fma_to_odd(a: Any, b: Any, c: Any) -> Any:
    """For an exact product. The last bit is set if any was lost, so that rounding again does no harm."""
    total, error = exact_sum(a * b, c)
    bits = bitcast(total, np.int32 if total.itemsize == 4 else np.int64)
    is_inexact = abs(error) > 0
    return bitcast(bits - (is_inexact & ((error < 0) != (total < 0))) | is_inexact, total.dtype)


def exact_total(numbers: Any) -> Any:
    """`math.fsum`: Shewchuk's partial sums, which do not overlap, added from the greatest down."""
    partials: Any = ()
    for number in numbers:
        lesser: Any = ()
        for partial in partials:
            number, error = exact_sum(number, partial)
            lesser += (error,)
        partials = (*lesser, number)
    total = error = below = 0.0
    for partial in partials[::-1]:
        if error == 0:
            total, error = exact_sum(total, partial)
        elif below == 0:
            below = partial
    if below != 0 and (below < 0) == (error < 0) and (total + 2 * error) - total == 2 * error:
        total += 2 * error  # What looked like a tie is none.
    return total if math.isfinite(total) else sum(numbers)


def sum_of_products(left: Any, right: Any) -> Any:
    """`math.sumprod`, which for Python floats rounds only the total."""
    total = sum(a * b for a, b in zip(left, right, strict=True))
    if type(total) is not float:
        return total
    terms: Any = ()
    for a, b in zip(left, right, strict=True):
        terms += float(a) * b, fma(float(a), b, -float(a) * b)
    return exact_total(terms) if math.isfinite(total) else total


# Neighbouring floats


def next_narrow(a: Any, b: Any) -> Any:
    """`nextafter` for 16-bit floats."""
    if a != a or b != b:
        return a + b
    if a == b:
        return b
    if a == 0:
        return bitcast(bitcast(b, np.uint16) & 0x8000 | 1, a.dtype)
    bits = bitcast(a, np.uint16)
    return bitcast(bits + 1 if (a < b) == (a > 0) else bits - 1, a.dtype)


def ulp(size: Any) -> Any:
    above = math.nextafter(size, math.inf)
    return size if size == math.inf else size - math.nextafter(size, 0) if above == math.inf else above - size


def spacing(x: Any) -> Any:
    """The step away from zero, but for float16 the step up. Only ml_dtypes counts -0.0 as negative."""
    goes_down = np.signbit(x) if x.dtype.name == "bfloat16" else x < 0 and type(x) is not np.float16
    return np.nextafter(x, type(x)(-math.inf) if goes_down else math.inf) - x if np.isfinite(x) else x - x


# The rest of NumPy's functions


def is_close_to(a: Any, b: Any, relative: Any, absolute: Any, equal_nan: Any) -> Any:
    is_near = abs(a - b) <= absolute + relative * abs(b) and np.isfinite(b)
    return is_near or a == b or (bool(equal_nan) and a != a and b != b)


def replace_specials(x: Any, nan: Any, highest: Any, lowest: Any) -> Any:
    return nan if x != x else highest if x == math.inf else lowest if x == -math.inf else x


def sinc(x: Any) -> Any:
    angle = math.pi * x
    return 1 if angle == 0 else np.sin(angle) / angle


def in_degrees_if(angle: Any, wanted: Any) -> Any:
    return angle * (180 / math.pi) if wanted else angle


# Atomics on 16-bit floats. No order of their bits as integers lets a NaN of either sign win.


def least(a: Any, b: Any) -> Any:
    return a if a < b or a != a or (a == b and np.signbit(a)) else b


def greatest(a: Any, b: Any) -> Any:
    return a if a > b or a != a or (a == b and np.signbit(b)) else b


def update_by_swapping(element: Any, combine: Any, value: Any) -> Any:
    old = atomic_load(element, ())
    while True:
        bits, new = bitcast(old, np.uint16), combine(old, value)
        if bitcast(new, np.uint16) == bits:
            return old
        old = atomic_cas(element, (), old, new)
        if bitcast(old, np.uint16) == bits:
            return old

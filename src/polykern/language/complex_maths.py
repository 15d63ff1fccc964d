"""Functions of complex numbers, in the kernel language. Each gives a number, or the parts of one.

The branch cuts and special values are those of C and NumPy. No step overflows where the result would not.
"""

import math
from typing import Any

import numpy as np

from polykern.language.intrinsics import fma, rarely

Parts = tuple[Any, Any]

_LARGE_EXPONENT = 80.0  # exp of this is finite in float32, and has left exp of its negative far behind
_MOST_MULTIPLIED = 100  # a smaller whole exponent is taken by repeated squaring


def _parts(z: Any) -> Parts:
    """As NumPy floats, so that the compiler keeps to the number's precision."""
    return np.positive(z.real), np.positive(z.imag)


def magnitude(z: Any) -> Any:
    return np.hypot(z.real, z.imag)


def phase(z: Any) -> Any:
    return np.arctan2(z.imag, z.real)


def isnan(z: Any) -> Any:
    return np.isnan(z.real) | np.isnan(z.imag)


def isinf(z: Any) -> Any:
    return np.isinf(z.real) | np.isinf(z.imag)


def isfinite(z: Any) -> Any:
    return np.isfinite(z.real) & np.isfinite(z.imag)


def divide(z: Any, w: Any) -> Parts:
    """Smith's method. Python divides at the end, where NumPy multiplies by a reciprocal."""
    (a, b), (c, d) = _parts(z), _parts(w)
    if rarely(c == 0 and d == 0):
        return a / abs(c), b / abs(c)
    is_wide = abs(c) >= abs(d)
    larger, smaller = (c, d) if is_wide else (d, c)
    ratio = smaller / larger
    divisor = larger + smaller * ratio
    real, imag = (a + b * ratio, b - a * ratio) if is_wide else (a * ratio + b, b * ratio - a)
    if type(z) is complex:
        return real / divisor, imag / divisor
    return real * (1 / divisor), imag * (1 / divisor)


def power(z: Any, w: Any) -> Any:
    kind, size = type(z), abs(w.real)
    if w == 0:
        return kind(1)
    if rarely(z == 0):
        return kind(0) if w.real > 0 else kind(math.nan, math.nan)
    if w.imag == 0 and size < _MOST_MULTIPLIED and size == np.floor(size):
        if kind is not complex and (w.real == 1 or w.real == 2 or w.real == 3):
            return z if w.real == 1 else z * z if w.real == 2 else z * (z * z)
        result, count = kind(1), np.int32(size)
        for _ in range(7):
            if count & 1:
                result *= z
            count >>= 1
            if count == 0:
                break
            z *= z
        return 1 / result if w.real < 0 else result
    return kind(*exp(w * kind(*log(z))))


def _scaled(z: Any) -> tuple[Any, Any, Any]:
    """The parts times 4**-k, and k, such that their hypotenuse is neither subnormal nor near overflow."""
    x, y = _parts(z)
    limits, real, larger = np.finfo(x.dtype), type(x), max(abs(x), abs(y))
    if rarely(larger > limits.max / 4):
        return x / 4, y / 4, real(1)
    if rarely(larger < limits.tiny * 4):
        return x * 4.0**30, y * 4.0**30, real(-30)
    return x, y, real(0)


def sqrt(z: Any) -> Parts:
    x, y, k = _scaled(z)
    larger = np.sqrt((abs(x) + np.hypot(x, y)) / 2) * (2 if k > 0 else 2.0**-30 if k < 0 else type(x)(1))
    smaller = abs(z.imag) / (2 * larger)
    if rarely(np.isinf(y) or larger == 0):
        return abs(y), y
    return (smaller, np.copysign(larger, y)) if x < 0 else (larger, np.copysign(smaller, y))


def log(z: Any) -> Parts:
    x, y, k = _scaled(z)
    size = np.hypot(x, y)
    if 0.75 < size < 1.25:
        # x*x + y*y - 1 cancels here, so the products' rounding errors are kept.
        a, b = max(abs(x), abs(y)), min(abs(x), abs(y))
        first, second = a * a, b * b
        total = first + second
        lost = (second - (total - first)) + (fma(a, a, -first) + fma(b, b, -second))
        return np.log1p((total - 1) + lost) / 2, phase(z)
    return np.log(size) + k * math.log(4), phase(z)


def log10(z: Any) -> Parts:
    real, imag = log(z)
    return real * math.log10(math.e), imag * math.log10(math.e)


def exp(z: Any) -> Parts:
    x, y = _parts(z)
    is_large = x > _LARGE_EXPONENT
    first = np.exp(x / 2 if is_large else x)
    second = first if is_large else 1
    if rarely(np.isinf(x) and not np.isfinite(y)):
        return first, first if x < 0 else y - y
    return first * np.cos(y) * second, y if y == 0 else first * np.sin(y) * second


def _hyperbolic(x: Any, y: Any, is_sine: bool) -> Parts:
    """sinh or cosh of x + iy."""
    cosine, sine = np.cos(y), np.sin(y)
    if rarely(abs(x) > _LARGE_EXPONENT):
        scale = np.exp(abs(x) / 2)
        even, odd = scale / 2, np.copysign(scale / 2, x)
        if np.isinf(x) and not np.isfinite(y):
            return scale, sine
    else:
        scale, even, odd = type(x)(1), np.cosh(x), np.sinh(x)
    first, second = (odd, even) if is_sine else (even, odd)
    if rarely(x == 0 and not np.isfinite(y)):
        return (x, sine) if is_sine else (cosine, x)
    imag = second * sine * scale if y != 0 else y if is_sine else y * np.copysign(1, x)
    return first * cosine * scale, imag


def _tanh(x: Any, y: Any) -> Parts:
    """Kahan's formula."""
    tangent = np.tan(y)
    secant_squared = 1 + tangent * tangent
    if rarely(abs(x) > _LARGE_EXPONENT / 4):
        small = 4 * tangent / secant_squared * np.exp(-2 * abs(x))
        return np.copysign(1, x), 0 if np.isinf(x) and not np.isfinite(y) else small
    odd = np.sinh(x)
    divisor = 1 + secant_squared * odd * odd
    real = secant_squared * np.sqrt(1 + odd * odd) * odd / divisor
    return x if x == 0 else real, y if y == 0 else tangent / divisor


def sinh(z: Any) -> Parts:
    return _hyperbolic(*_parts(z), is_sine=True)


def cosh(z: Any) -> Parts:
    return _hyperbolic(*_parts(z), is_sine=False)


def tanh(z: Any) -> Parts:
    return _tanh(*_parts(z))


def sin(z: Any) -> Parts:
    x, y = _parts(z)
    real, imag = _hyperbolic(-y, x, is_sine=True)
    return imag, -real


def cos(z: Any) -> Parts:
    x, y = _parts(z)
    return _hyperbolic(-y, x, is_sine=False)


def tan(z: Any) -> Parts:
    x, y = _parts(z)
    real, imag = _tanh(-y, x)
    return imag, -real

"""Operations on whole arrays, said in the kernel language. Each also takes a computed array."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from polykern.language.maths.formats import exact_sum

_BLOCK = 64  # terms that are added one after another


def fold(array: Any, combine: Any, result: Any) -> Any:
    for item in array:
        result = combine(result, item) if array.ndim == 1 else fold(item, combine, result)
    return result


def _widened(array: Any) -> Any:
    """In the type in which it is summed: 64 bits for integers, and at least 32 for floats."""
    if array.dtype.kind in ("b", "i", "u"):
        return array.astype(np.uint64 if array.dtype.kind == "u" else np.int64)
    return array.astype(np.float32) if array.itemsize < 4 else array


def _inexact(array: Any) -> Any:
    return array * 1.0 if array.dtype.kind in ("b", "i", "u") else array


def _like(number: Any, array: Any) -> Any:
    """A 16-bit float array's result, rounded."""
    return number if array.itemsize > 2 or array.dtype.kind in ("b", "i", "u") else number.astype(array.dtype)


def _wide_sum(array: Any) -> Any:
    """The errors of adding up blocks are kept, so that a long sum is as good as NumPy's pairwise one."""
    result = lost = zero = array.dtype.type(0)
    if array.dtype.kind in ("i", "u") or (array.ndim == 1 and len(array) <= _BLOCK):
        return fold(array, operator.add, zero)
    for start in range(0, len(array), _BLOCK if array.ndim == 1 else 1):
        if array.ndim == 1:
            part = zero
            for position in range(start, min(start + _BLOCK, len(array))):
                part += array[position]
        else:
            part = _wide_sum(array[start])
        result, error = exact_sum(result, part)
        lost += error
    return result + lost if np.isfinite(lost) else result


def total(array: Any) -> Any:
    return _like(_wide_sum(_widened(array)), array)


def product(array: Any) -> Any:
    wide = _widened(array)
    return _like(fold(wide, operator.mul, wide.dtype.type(1)), array)


def mean(array: Any) -> Any:
    return _like(_wide_sum(_widened(_inexact(array))) / array.size, array)


def _squares(array: Any) -> Any:
    return _wide_sum(np.real(array) ** 2 + np.imag(array) ** 2 if array.dtype.kind == "c" else array * array)


def variance(array: Any, ddof: Any = 0) -> Any:
    wide = _widened(_inexact(array))
    spread = _squares(wide - mean(wide))
    return _like(spread / type(spread)(max(array.size - ddof, 0)), array)


def deviation(array: Any, ddof: Any = 0) -> Any:
    return np.sqrt(variance(array, ddof))


def norm(array: Any) -> Any:
    return _like(np.sqrt(_squares(_widened(_inexact(array)))), array)


def dot(left: Any, right: Any) -> Any:
    common = (left * right).dtype
    return _wide_sum(_widened(left.astype(common)) * _widened(right.astype(common))).astype(common)


def matrix_product(left: Any, right: Any) -> Any:
    if left.ndim == 2:
        return np.array([_items_of_product(row, right) for row in left])
    return np.array(_items_of_product(left, right)) if right.ndim == 2 else dot(left, right)


def _items_of_product(row: Any, right: Any) -> Any:
    return tuple(dot(row, column) for column in right.T) if right.ndim == 2 else dot(row, right)


def cross(left: Any, right: Any) -> Any:
    (a, b, c), (x, y, z) = left, right
    return np.array((b * z - c * y, c * x - a * z, a * y - b * x))


def _first(array: Any) -> Any:
    return array[0] if array.ndim == 1 else _first(array[0])


def extreme(better: Any, array: Any) -> Any:
    return fold(array, better, _first(array))


def place_of_extreme(beats: Any, array: Any) -> Any:
    """The first of equal elements wins, and so does the first NaN."""

    def step(state: Any, item: Any) -> Any:
        best, place, count = state
        wins = (beats(item, best) | (item != item)) & (best == best)
        return item if wins else best, count if wins else place, count + 1

    return fold(array, step, (_first(array), np.int64(0), np.int64(0)))[1]


def holds(combine: Any, start: Any, array: Any) -> Any:
    return fold(array, combine, np.bool_(start))


def count_nonzero(array: Any) -> Any:
    return total(array != 0)


def backwards(array: Any) -> Any:
    return array[::-1]


def place_in_order(array: Any, number: Any, follows_equals: Any) -> Any:
    """`np.searchsorted`, to which NaN is the greatest number. NumPy compares in a type that holds both."""
    number = np.array((number,))[0]
    low, high = 0, len(array)
    while low < high:
        middle = low + (high - low) // 2
        a, b = (number, array[middle]) if follows_equals else (array[middle], number)
        if (a < b or (b != b and a == a)) != follows_equals:
            low = middle + 1
        else:
            high = middle
    return np.int64(low)


def copy_elements(target: Any, source: Any) -> None:
    for position in range(len(target)):
        if target.ndim == 1:
            target[position] = source[position]
        else:
            copy_elements(target[position], source[position])


# Overlap. A layout is an array's address, its strides and its itemsize, in bytes and as int64.


def _bounds(shape: Any, layout: Any) -> Any:
    low, strides, size = layout
    high = low + size
    for length, stride in zip(shape, strides, strict=True):
        low += min((length - 1) * stride, 0)
        high += max((length - 1) * stride, 0)
    return low, high


def _rises(shape: Any, layout: Any, sign: Any) -> Any:
    """Whether each element lies beyond the one before it, in one direction."""
    _, strides, extent = layout
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length > 1 and sign * stride < extent:
            return False
        extent += (length - 1) * sign * stride
    return True


def safe_directions(shape: Any, target: Any, source: Any) -> Any:
    """Whether going forwards reads each element of the source before it is written; and backwards."""
    (low, high), (source_low, source_high) = _bounds(shape, target), _bounds(shape, source)
    distance, is_alike = source[0] - target[0], target[1:] == source[1:]
    if high <= source_low or source_high <= low or 0 in shape or (is_alike and distance == 0):
        return True, True
    period = max(math.gcd(*target[1], *source[1]), 1)
    if target[2] <= distance % period <= period - source[2]:  # They interleave, as two columns do.
        return True, True
    for sign in 1, -1:
        if is_alike and _rises(shape, target, sign):
            return bool(sign * distance > 0), bool(sign * distance < 0)
    return False, False

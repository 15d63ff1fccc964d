"""Interval arithmetic for the IR's integers and bools."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from polykern.compiler import ir
from polykern.compiler.ir.operations import WRAPPING

Interval: TypeAlias = tuple[int, int]
"""The lowest and the highest value."""


def whole(type: ir.Type) -> Interval:
    return type.low, type.high


def hull(intervals: Iterable[Interval]) -> Interval:
    lows, highs = zip(*intervals, strict=True)
    return min(lows), max(highs)


def meet(first: Interval, second: Interval) -> Interval:
    """The intersection. Only unreachable code has an empty one, and there the first will do."""
    low, high = max(first[0], second[0]), min(first[1], second[1])
    return (low, high) if low <= high else first


def add(first: Interval, second: Interval) -> Interval:
    return first[0] + second[0], first[1] + second[1]


def negate(interval: Interval) -> Interval:
    return -interval[1], -interval[0]


def multiply(first: Interval, second: Interval) -> Interval:
    corners = first[0] * second[0], first[0] * second[1], first[1] * second[0], first[1] * second[1]
    return min(corners), max(corners)


def unwrapped(value: ir.Value, operands: Sequence[Interval]) -> Interval | None:
    """The bounds that a result would have if it neither wrapped nor overflowed; None if nothing is known."""
    first, last, bits = operands[0], operands[-1], value.type.bits
    match WRAPPING.get(value.op, value.op):
        case "add" | "saturating_add":
            return add(first, last)
        case "sub":
            return add(first, negate(last))
        case "mul":
            return multiply(first, last)
        case "neg":
            return negate(first)
        case "abs":
            return max(first[0], -first[1], 0), max(-first[0], first[1])
        case "min":
            return min(first[0], last[0]), min(first[1], last[1])
        case "max":
            return max(first[0], last[0]), max(first[1], last[1])
        case "cast" | "checked" if not value.args[0].type.is_float:
            return first
        case "to_integer" if value.data:
            return -value.data, value.data
        case "group_reduce" if value.data != "add":
            return first
        case "select":
            return hull(operands[1:]) if first == (0, 1) else operands[2 - first[0]]
        case "not":
            return add(negate(first), (-1, -1) if value.type.is_signed else (value.type.high,) * 2)
        case "and" | "or" | "xor":
            return _bitwise(value, first, last)
        case "shift_left" | "shift_right":
            low, high = last if last[0] >= 0 and last[1] < bits else (0, bits - 1)
            if value.op == "shift_left":
                return multiply(first, (1 << low, 1 << high))
            return min(first[0] >> low, first[0] >> high), max(first[1] >> low, first[1] >> high)
        case "floor_divide" | "quotient":
            divisors = [d for d in (*last, 1, -1) if d and last[0] <= d <= last[1]] or [1]
            return hull((dividend // divisor,) * 2 for dividend in first for divisor in divisors)
        case "modulo":
            high = min(last[1] - 1, first[1]) if first[0] >= 0 else last[1] - 1
            return min(last[0] + 1, 0), max(high, 0)
        case "mulhi":
            low, high = multiply(first, last)
            return low >> bits, high >> bits
        case "popcount" | "clz":
            return 0, bits
        case "eq" | "ne" | "lt" | "le" | "below" if not value.args[0].type.is_float:
            return _compare(value.op, first, last)
    return None


def _bitwise(value: ir.Value, first: Interval, second: Interval) -> Interval:
    if value.type is ir.BOOL and value.op != "xor":
        pick = min if value.op == "and" else max
        return pick(first[0], second[0]), pick(first[1], second[1])
    if value.op == "and" and (highs := [high for low, high in (first, second) if low >= 0]):
        return 0, min(highs)
    ones = (1 << max((n if n >= 0 else ~n).bit_length() for n in (*first, *second))) - 1
    return 0 if first[0] >= 0 and second[0] >= 0 else ~ones, ones


def _compare(op: str, left: Interval, right: Interval) -> Interval:
    """A bool's interval is whether it must be true, and whether it may be."""
    if op == "lt":
        return left[1] < right[0], left[0] < right[1]
    if op == "le":
        return left[1] <= right[0], left[0] <= right[1]
    if op == "below":
        return left[0] >= 0 and left[1] < right[0], left[1] >= 0 and left[0] < right[1]
    must, may = left[0] == left[1] == right[0] == right[1], left[0] <= right[1] and right[0] <= left[1]
    return (must, may) if op == "eq" else (not may, not must)

"""Small pieces of control flow that passes build."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polykern.compiler.ir.builder import Builder, Operand
from polykern.compiler.ir.nodes import FALSE, TRUE, Buffer, Scope, Value, constant
from polykern.compiler.ir.operations import WRAPPING
from polykern.compiler.ir.types import UNSIGNED, VOID, Type

_LARGEST_DISPLACEMENT = 1 << 20  # less than the room that a small buffer leaves
_LARGEST_FACTOR = 256


@contextmanager
def when(builder: Builder, condition: Value) -> Iterator[None]:
    """Build code that runs only if the condition holds."""
    with builder.nested() as block:
        yield
    if condition is TRUE:
        builder.block += block
    elif condition is not FALSE:
        builder.branch(condition, block, [])


@contextmanager
def counting(
    builder: Builder, start: Value, stop: Operand, step: Operand, mark: str | None = None
) -> Iterator[Value]:
    """Build the body of a loop upwards over numbers that cannot overflow; gives the counter."""
    end, counter = Scope(), Value("merge", start.type)
    with builder.nested() as around:
        with builder.nested(repeats=True) as body:
            with when(builder, builder.compare("ge", counter, stop)):
                builder.jump(end)
            yield counter
            following = builder.binary("add", counter, step, mark)
        builder.loop([counter], [start], body, [following])
    builder.close(end, around, [])


def displaced(offset: Value) -> tuple[Value, int] | None:
    """An offset as a value and a constant. Added after the extension to 64 bits, that lets neighbours share
    a register."""
    is_sum = offset.op == "add" and offset.args[1].op == "constant"
    if is_sum and abs(offset.args[1].data) < _LARGEST_DISPLACEMENT:
        return offset.args[0], offset.args[1].data
    return None


def without_constants(builder: Builder, value: Value, depth: int = 4) -> tuple[Value, int]:
    """A sum built anew without its constant terms, and their total."""
    if value.op not in ("add", "sub") or not depth:
        return value, 0
    first, total = without_constants(builder, value.args[0], depth - 1)
    sign = 1 if value.op == "add" else -1
    if value.args[1].op == "constant":
        return first, total + sign * value.args[1].data
    second, more = without_constants(builder, value.args[1], depth - 1)
    return builder.binary(value.op, first, second), total + sign * more


def distance(start: Value, end: Value) -> int | None:
    """`end - start`, if they are sums that differ only in their constant terms."""
    builder = Builder()
    (first, low), (second, high) = (without_constants(builder, value) for value in (start, end))
    return high - low if first is second else None


def known_factor(value: Value, depth: int = 8) -> int:
    """A power of two that an integer is a multiple of, as its low bits show."""
    factors = (known_factor(arg, depth - 1) for arg in value.args)
    match WRAPPING.get(value.op, value.op) if depth else "":
        case "constant":
            return math.gcd(value.data, _LARGEST_FACTOR)
        case "mul":
            return min(math.prod(factors), _LARGEST_FACTOR)
        case "add" | "sub":
            return min(factors)
        case "and":
            return max(factors)
        case "cast" if value.args[0].type.is_integer:
            return next(factors)
    return 1


def load(builder: Builder, buffer: Buffer, offset: Value) -> Value:
    return builder.emit("load", buffer.type, (offset,), buffer)


def store(builder: Builder, buffer: Buffer, offset: Value, value: Value) -> None:
    builder.emit("store", VOID, (offset, value), buffer)


def swapping(
    builder: Builder, buffer: Buffer, offset: Value, type: Type, change: Callable[[Value], Value]
) -> Value:
    """Change the bits at an offset atomically, by compare-and-swap. Gives what they were."""
    end, seen = Scope(), Value("merge", type)
    with builder.nested() as around:
        first = builder.emit("atomic_load", type, (offset,), buffer)
        with builder.nested(repeats=True) as trip:
            wanted = change(seen)
            with when(builder, builder.compare("eq", wanted, seen)):
                builder.jump(end, [seen])
            found = builder.emit("atomic_cas", type, (offset, seen, wanted), buffer)
            with when(builder, builder.compare("eq", found, seen)):
                builder.jump(end, [seen])
        builder.loop([seen], [first], trip, [found])
    return builder.close(end, around, [Value("merge", type)])[0]


def add_by_swapping(builder: Builder, buffer: Buffer, offset: Value, addend: Value) -> Value:
    """An atomic sum of floats. Gives what the element held."""

    def add(bits: Value) -> Value:
        total = builder.binary("add", builder.emit("bitcast", addend.type, (bits,)), addend)
        return builder.emit("bitcast", bits.type, (total,))

    before = swapping(builder, buffer, offset, UNSIGNED[addend.type.bits], add)
    return builder.emit("bitcast", addend.type, (before,))


def barrier(builder: Builder) -> None:
    builder.emit("barrier", VOID, ())


def identity(op: str, type: Type) -> Value:
    """The value that "add", "min", "max", "and", "or" or "xor" combines with another to give that one."""
    if type.is_float:
        return constant(type, {"add": -0.0, "min": math.inf, "max": -math.inf}[op])
    return constant(type, {"min": type.high, "max": type.low, "and": -1}.get(op, 0))

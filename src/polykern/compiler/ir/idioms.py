"""Small pieces of control flow that passes build."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from polykern.compiler.ir.builder import Builder, Operand
from polykern.compiler.ir.nodes import FALSE, TRUE, Buffer, Scope, Value, constant
from polykern.compiler.ir.types import VOID, Type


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
def counting(builder: Builder, start: Value, stop: Operand, step: Operand) -> Iterator[Value]:
    """Build the body of a loop upwards over numbers that cannot overflow; gives the counter."""
    end, counter = Scope(), Value("merge", start.type)
    with builder.nested() as around:
        with builder.nested(repeats=True) as body:
            with when(builder, builder.compare("ge", counter, stop)):
                builder.jump(end)
            yield counter
            following = builder.binary("add", counter, step)
        builder.loop([counter], [start], body, [following])
    builder.close(end, around, [])


def load(builder: Builder, buffer: Buffer, offset: Value) -> Value:
    return builder.emit("load", buffer.type, (offset,), buffer)


def store(builder: Builder, buffer: Buffer, offset: Value, value: Value) -> None:
    builder.emit("store", VOID, (offset, value), buffer)


def barrier(builder: Builder) -> None:
    builder.emit("barrier", VOID, ())


def identity(op: str, type: Type) -> Value:
    """The value that "add", "min", "max", "and", "or" or "xor" combines with another to give that one."""
    if type.is_float:
        return constant(type, {"add": -0.0, "min": math.inf, "max": -math.inf}[op])
    return constant(type, {"min": type.high, "max": type.low, "and": -1}.get(op, 0))

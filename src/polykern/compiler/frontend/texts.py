"""Strings and `print`. A device formats nothing: it records numbers, and the host runs Python's own code."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.numbers import any_kind_of, to_bits
from polykern.compiler.frontend.values import (
    Complex,
    Known,
    LargeInt,
    Narrow,
    Number,
    OneOf,
    Operand,
    Text,
    Tuple,
    View,
    describe,
    is_string,
)
from polykern.compiler.printing import Call, Constant, Record, Scalar, Template
from polykern.spec import Record as FaultRecord

_CONVERSIONS: dict[int, Callable[[object], str]] = {ord("s"): str, ord("r"): repr, ord("a"): ascii}

_LONGEST = 1 << 20  # characters


def _join(*strings: str) -> str:
    return "".join(strings)


def _tuple(cls: type[tuple[Any, ...]], *items: Any) -> Any:
    if issubclass(cls, Record):
        return np.array(list(items) if cls.dtype.shape else items, cls.dtype.base)[()]
    return tuple.__new__(cls, items)


def _large_int(low: np.uint64, negative: np.bool_) -> int:
    return int(low) - 2**64 * bool(negative)


def template(context: Context, operand: Operand, words: list[ir.Value]) -> Template:
    """How the host rebuilds an operand. What it needs from the device is appended to `words`."""

    def call(function: Callable[..., Any], *arguments: Operand) -> Template:
        return Call(function, tuple(template(context, argument, words) for argument in arguments))

    match operand:
        case Known(object):
            return Constant(object)
        case Text(function, arguments):
            return call(function, *arguments)
        case OneOf(strings, choice):
            return call(operator.getitem, Known(strings), Number(choice))
        case Tuple(items, cls):
            return call(_tuple, Known(cls), *items)
        case LargeInt(low, negative):
            return call(_large_int, Number(low), Number(negative))
        case Complex(real, imag, weak=True):
            return call(complex, Number(real), Number(imag))
        case Complex(real, imag):
            return call(any_kind_of(context, operand).type.dtype.type, operand._replace(weak=True))
        case Number(value, weak=True):
            return call(np.generic.item, Number(value))
        case Number(value) | Narrow(_, value):
            words.append(context.builder.cast(to_bits(context.builder, value), ir.U64))
            return Scalar(any_kind_of(context, operand).type.dtype)
    hint = ": use its elements" if isinstance(operand, View) else ""
    context.fail(f"{describe(operand)} cannot be made into text in a kernel{hint}")


def text(context: Context, function: Callable[..., str], *arguments: Operand) -> Operand:
    """The string that a function gives. A trial on zeros makes a wrong format a CompileError."""
    result = Text(function, arguments)
    words: list[ir.Value] = []
    try:
        example = template(context, result, words).value(itertools.repeat(0))
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        context.fail(f"this text cannot be formatted: {error}")
    if isinstance(example, str) and len(example) > _LONGEST:
        context.fail(f"this string is too large: the limit is {_LONGEST} characters")
    return result if words else Known(example)


def joined(context: Context, parts: Sequence[Operand]) -> Operand:
    return text(context, _join, *parts)


def field(context: Context, value: Operand, conversion: int, specification: Operand) -> Operand:
    """`{value!conversion:specification}` in an f-string."""
    if conversion in _CONVERSIONS:
        value = text(context, _CONVERSIONS[conversion], value)
    return text(context, format, value, specification)


def binary(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    """An operator with a string on its left."""
    if op == "add" and is_string(right):
        return joined(context, (left, right))
    if op not in ("mod", "mul"):
        context.fail(f"this operator does not apply to a string and {describe(right)}")
    return text(context, getattr(operator, op), left, right)


def fault_message(context: Context, message: Operand) -> list[str | ir.Value]:
    """The message of an `assert` or a `raise`, as the pieces of a fault's."""
    pieces = _pieces(context, message)
    if sum(not isinstance(piece, str) for piece in pieces) > (
        most := FaultRecord.LENGTH - FaultRecord.VALUES
    ):
        context.fail(f"the message of an assert or a raise can show at most {most} numbers")
    return pieces


def _pieces(context: Context, message: Operand) -> list[str | ir.Value]:
    match message:
        case Known(object):
            return [str(object)]
        case Number(value) if value.type.is_integer:
            return [value]
        case LargeInt(low, ir.FALSE):
            return [low]
        case Text(function, parts) if function is _join or function is str:
            return [piece for part in parts for piece in _pieces(context, part)]
        case Text(function, (shown, Known("" | "d"))) if function is format:
            return _pieces(context, shown)
        case Text(function, (Number(_, weak=True) as shown,)) if function is repr:
            return _pieces(context, shown)
        case Tuple(items, cls) if cls is tuple and all(isinstance(i, Number) and i.weak for i in items):
            separated = [piece for item in items for piece in (", ", *_pieces(context, item))]
            return ["(", *separated[1:], ",)" if len(items) == 1 else ")"]
    context.fail(
        "the message of an assert or a raise must be a string, or an f-string of integers with no format: "
        "print() anything else before it"
    )

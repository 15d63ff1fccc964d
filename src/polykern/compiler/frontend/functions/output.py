"""`print`, and the functions that make strings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from polykern.compiler import ir
from polykern.compiler.frontend import texts
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.merging import branch
from polykern.compiler.frontend.values import NONE, Known, Operand, describe, is_none, is_string
from polykern.compiler.ir import places
from polykern.compiler.printing import OUTPUT_NAME, OUTPUT_WORDS, Header
from polykern.compiler.signature import ArrayWords, total_words
from polykern.spec import MAX_WORDS


def _line(separator: str | None, end: str | None, *objects: object) -> str:
    return (" " if separator is None else separator).join(map(str, objects)) + ("\n" if end is None else end)


def _print(
    context: Context, *operands: Operand, sep: Operand = NONE, end: Operand = NONE, flush: Operand = NONE
) -> Operand:
    for operand in sep, end:
        if not (is_none(operand) or is_string(operand)):
            context.fail(f"sep and end must be strings, not {describe(operand)}")
    line = texts.text(context, _line, sep, end, *operands)
    if context.printer:
        context.printer(line)
        return NONE
    words = [ir.constant(ir.U64, len(context.prints)), _work_item(context)]
    context.prints.append(texts.template(context, line, words))
    _append(context, words)
    return NONE


def _work_item(context: Context) -> ir.Value:
    builder, number = context.builder, ir.constant(ir.I64, 0)
    for dimension in range(context.signature.rank):
        before = builder.binary("mul", number, places.global_size(dimension))
        number = builder.binary("add", before, places.global_id(dimension))
    return builder.cast(number, ir.U64)


def _append(context: Context, words: list[ir.Value]) -> None:
    builder = context.builder
    layout = ArrayWords.at(total_words(context.signature), 1)
    if layout.strides.stop > MAX_WORDS:
        context.fail("this kernel has too many arguments to print: put its numbers in an array")
    output = context.output = context.output or ir.Buffer(OUTPUT_NAME, ir.U64, layout)

    def update(op: str, field: Header, value: ir.Value) -> ir.Value:
        return builder.emit(f"atomic_{op}", ir.U64, (ir.constant(ir.I64, field), value), output)

    def write() -> None:
        for n, word in enumerate(words):
            offset = builder.binary("add", builder.cast(start, ir.I64), n)
            context.located("store", ir.VOID, (offset, word), output)

    def drop() -> None:
        update("min", Header.END, start)
        update("add", Header.DROPPED, ir.constant(ir.U64, 1))

    start = update("add", Header.NEXT, ir.constant(ir.U64, len(words)))
    branch(context, builder.compare("le", start, max(OUTPUT_WORDS - len(words), 0)), write, drop)


def _formatted(pattern: str, names: tuple[str, ...], *objects: object) -> str:
    return pattern.format(*objects[len(names) :], **dict(zip(names, objects, strict=False)))


def format_method(pattern: str, context: Context, /, *operands: Operand, **named: Operand) -> Operand:
    return texts.text(context, _formatted, Known(pattern), Known(tuple(named)), *named.values(), *operands)


def _text(function: Callable[..., str], context: Context, /, *operands: Operand) -> Operand:
    return texts.text(context, function, *operands)


HANDLERS: dict[Any, Callable[..., Operand]] = {
    print: _print,
    **{function: partial(_text, function) for function in (str, repr, ascii, format, bin, oct, hex)},
}

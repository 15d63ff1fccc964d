"""The `operator` module, and `functools.reduce`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from polykern.compiler.frontend import operators
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.iteration import items_of
from polykern.compiler.frontend.numbers import truth
from polykern.compiler.frontend.values import Operand, weak

_FAMILIES: dict[Callable[..., Operand], str] = {
    operators.unary: "pos neg invert abs",
    operators.binary: "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor",
    operators.compare: "eq ne lt le gt ge",
}


def _handler(apply: Callable[..., Operand], op: str) -> Callable[..., Operand]:
    if apply is operators.unary:
        return lambda context, a, /: apply(context, op, a)
    return lambda context, a, b, /: apply(context, op, a, b)


def _reduce(
    context: Context, function: Operand, iterable: Operand, initial: Operand | None = None, /
) -> Operand:
    items = (*([initial] if initial else []), *items_of(context, iterable))
    if not items:
        context.fail("reduce() of no items needs an initial value")
    return functools.reduce(partial(context.call_operand, function), items)


_OTHERS: dict[Any, Callable[..., Operand]] = {
    operator.contains: lambda context, a, b, /: weak(operators.contains(context, a, b)),
    operator.truth: lambda context, a, /: weak(truth(context, a)),
    operator.not_: lambda context, a, /: weak(context.builder.not_(truth(context, a))),
    functools.reduce: _reduce,
}
HANDLERS: dict[Any, Callable[..., Operand]] = {
    **{getattr(operator, f"__{op}__"): _handler(f, op) for f, ops in _FAMILIES.items() for op in ops.split()},
    **_OTHERS,
}

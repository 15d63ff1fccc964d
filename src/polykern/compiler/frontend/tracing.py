"""Reads a kernel for one signature, or a function of the library for given types."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

from polykern.compiler import ir
from polykern.compiler.frontend.agreement import check_agreement
from polykern.compiler.frontend.arguments import argument
from polykern.compiler.frontend.calls import call, call_function
from polykern.compiler.frontend.constants import lift
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.numbers import unchecked
from polykern.compiler.frontend.values import Number, Operand, Tuple, View
from polykern.compiler.ir.nodes import written_arrays
from polykern.compiler.ir.text import digest
from polykern.compiler.signature import (
    ArrayWords,
    Options,
    Signature,
    placed,
    total_words,
)
from polykern.compiler.trace import Trace
from polykern.errors import CompileError


def trace(
    function: Callable[..., Any],
    signature: Signature,
    options: Options,
    context: Context | None = None,
    numbers: Mapping[int, Any] | None = None,
) -> Trace:
    """A caller that wants to look at the context afterwards supplies a new one.

    `numbers` are 0-d arrays, by their first words, whose elements the kernel gets instead. Each has the two
    types to which that is converted in turn.
    """
    assert isinstance(function, FunctionType)
    context = context or Context(signature, options, call)
    names = function.__code__.co_varnames
    arguments = launch_arguments(context, names)
    with nesting_limit():
        if numbers:
            arguments = [_loaded(context, each, numbers) for each in arguments]
        call_function(context, function, arguments, {})
        if not context.uses_groups:
            signature = signature._replace(local_size=None)
        body, output = context.builder.block, context.output
        words = output.words.strides.stop if output and output.words else total_words(signature)
        kernel = ir.Kernel(function.__name__, signature.rank, words, options, body, signature.local_size)
        check_agreement(kernel, context.locations)
        identity = digest(kernel, "breakpoint" if context.breakpoint else "")
    return Trace(
        kernel,
        signature,
        options,
        identity,
        tuple(context.watches.values()),
        written_arrays(body) - {total_words(signature)},  # not the array of `print`
        context.uses_groups,
        names[: len(arguments)],
        context.locations,
        function,
        context.breakpoint,
        tuple(context.prints),
    )


def _number_in(array: Any, own: Any, wanted: Any) -> Any:
    return wanted(own(array[()]))


def _loaded(context: Context, operand: Operand, numbers: Mapping[int, Any]) -> Operand:
    match operand:
        case Tuple(items, cls):
            return Tuple(tuple(_loaded(context, item, numbers) for item in items), cls)
        case View(buffers=(ir.Buffer(words=ArrayWords(address=first)),)) if first in numbers:
            types = (lift(context, type, "a type") for type in numbers[first])
            return call(context, lift(context, _number_in, "a function"), [operand, *types])
    return operand


def launch_arguments(context: Context, names: Sequence[str]) -> list[Operand]:
    """What stands for each argument of the launch."""
    pairs = zip(placed(context.signature.arguments), names, strict=False)
    return [argument(context, type, first, name) for (type, first), name in pairs]


@contextmanager
def nesting_limit() -> Iterator[None]:
    """The compiler recurses as the kernel nests, so Python's recursion limit is its own."""
    try:
        yield
    except RecursionError:
        raise CompileError(
            "the kernel's expressions, branches and calls are nested too deeply for Python's recursion limit "
            f"({sys.getrecursionlimit()}): flatten them, or raise it with sys.setrecursionlimit"
        ) from None


class Routine(NamedTuple):
    """A function as IR, ready to be copied into a kernel."""

    parameters: Sequence[ir.Value]
    body: ir.Block
    results: Sequence[ir.Value]


def trace_library_function(function: Callable[..., Any], types: Sequence[ir.Type]) -> Routine:
    """Read a function that takes NumPy scalars of these types, and returns one or a tuple of them."""
    assert isinstance(function, FunctionType)
    context = Context(Signature(1, ()), Options(), call)
    parameters = [ir.Value("merge", type) for type in types]
    result = call_function(context, function, [Number(parameter) for parameter in parameters], {})
    items = result.items if isinstance(result, Tuple) else (result,)
    results = [
        item.value if isinstance(item, Number) else unchecked(context, item, types[0]) for item in items
    ]
    return Routine(parameters, context.builder.block, results)

"""Reads a kernel for one signature, or a function of the library for given types."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

from polykern.compiler import ir
from polykern.compiler.frontend.agreement import check_agreement
from polykern.compiler.frontend.calls import call, call_function
from polykern.compiler.frontend.context import Context, Note
from polykern.compiler.frontend.numbers import unchecked
from polykern.compiler.frontend.values import LargeInt, Number, Operand, Tuple, View
from polykern.compiler.ir.nodes import word
from polykern.compiler.ir.operations import WRITES
from polykern.compiler.ir.text import render
from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    ArrayWords,
    ConstType,
    NumpyScalar,
    Options,
    PythonScalar,
    Signature,
    TupleType,
    placed,
    total_words,
)
from polykern.compiler.trace import Trace
from polykern.errors import CompileError


def trace(
    function: Callable[..., Any], signature: Signature, options: Options, journal: list[Note] | None = None
) -> Trace:
    assert isinstance(function, FunctionType)
    context = Context(signature, options, call)
    context.journal = journal
    names = function.__code__.co_varnames
    arguments = launch_arguments(context, names)
    with nesting_limit():
        call_function(context, function, arguments, {})
        if not context.uses_groups:
            signature = signature._replace(local_size=None)
        body, words = context.builder.block, total_words(signature)
        kernel = ir.Kernel(function.__name__, signature.rank, words, options, body, signature.local_size)
        check_agreement(kernel, context.locations)
        text = render(kernel, complete=True) + "\nbreakpoint" * bool(context.breakpoint)
    stores = (value for value in ir.instructions(kernel.body) if value.op in WRITES and value.data.words)
    return Trace(
        kernel,
        signature,
        options,
        hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest(),
        tuple(context.watches.values()),
        frozenset(store.data.words.address for store in stores),
        context.uses_groups,
        names[: len(arguments)],
        context.locations,
        function,
        context.breakpoint,
    )


def launch_arguments(context: Context, names: Sequence[str]) -> list[Operand]:
    """What stands for each argument of the launch."""
    pairs = zip(placed(context.signature.arguments), names, strict=False)
    return [_argument(context, type, first, name) for (type, first), name in pairs]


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


def _argument(context: Context, type: ArgumentType, first: int, name: str) -> Operand:
    match type:
        case ArrayType(dtype, ndim):
            words = ArrayWords.at(first, ndim)
            buffer = ir.Buffer(name, context.type_of(dtype, f"the array {name}"), words)
            shape = tuple(word(ir.I64, index, low=0) for index in words.shape)
            strides = tuple(word(ir.I64, index) for index in words.strides)
            zero = ir.constant(ir.I64, 0)
            return View((buffer,), zero, zero, shape, strides, is_whole=True)
        case NumpyScalar(dtype):
            return Number(word(context.type_of(dtype, f"the argument {name}"), first))
        case TupleType(cls, items):
            labels = [f".{field}" for field in getattr(cls, "_fields", ())] or [
                f"[{n}]" for n in range(len(items))
            ]
            pairs = zip(placed(items, first), labels, strict=True)
            return Tuple(tuple(_argument(context, *item, name + label) for item, label in pairs), cls)
        case ConstType():
            return context.lift(type.value, name)
        case PythonScalar.LARGE_INT:
            return LargeInt(word(ir.U64, first), ir.FALSE)
        case PythonScalar.FLOAT:
            return Number(
                unchecked(context, Number(word(ir.F64, first), weak=True), context.float_type), weak=True
            )
    return Number(word(ir.BOOL if type is PythonScalar.BOOL else ir.I64, first), weak=True)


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

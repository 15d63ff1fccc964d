"""The functions that the compiler knows by identity. Each module beside this one lists a family of them.

A handler takes the context and then the call's own arguments.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from polykern.compiler.frontend import computed
from polykern.compiler.frontend.constants import lift
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.functions import (
    arrays,
    atomics,
    cmath_module,
    groups,
    intrinsics,
    math_module,
    number_methods,
    numpy_composites,
    numpy_scalars,
    operator_module,
    output,
    python_builtins,
    tiles,
)
from polykern.compiler.frontend.tiles import call_for_each
from polykern.compiler.frontend.values import AnyArray, Known, Operand, Tile

_HANDLERS: dict[Any, Callable[..., Operand]] = {
    **python_builtins.HANDLERS,
    **math_module.HANDLERS,
    **cmath_module.HANDLERS,
    **numpy_scalars.HANDLERS,
    **numpy_composites.HANDLERS,
    **output.HANDLERS,
    **intrinsics.HANDLERS,
    **groups.HANDLERS,
    **atomics.HANDLERS,
    **tiles.HANDLERS,
    **arrays.HANDLERS,
    **operator_module.HANDLERS,
}
_ON_ARRAYS = {abs, divmod, pow, *numpy_scalars.HANDLERS, *numpy_composites.HANDLERS}
_ON_TILES = {*_ON_ARRAYS, *math_module.HANDLERS, *intrinsics.HANDLERS}


def call(
    context: Context, function: Any, arguments: Sequence[Operand], keywords: Mapping[str, Operand]
) -> Operand | None:
    """The result of calling a known function; None if it is not one."""
    if (folded := _fold(context, function, arguments, keywords)) is not None:
        return folded
    handler = _handler(function)
    if not handler:
        return None
    apply = partial(_apply, context, handler, function.__name__)
    is_class = numpy_scalars.is_scalar_class(function)
    if (is_class or function in _ON_ARRAYS) and any(map(computed.is_array, arguments)):
        if keywords:
            context.fail(f"with an array, {function.__name__}() takes no keywords in a kernel")
        return computed.apply(context, function, arguments)
    if is_class or function in _ON_TILES:
        return call_for_each(context, apply, arguments, keywords)
    return apply(arguments, keywords)


def call_method(
    context: Context, name: str, arguments: Sequence[Operand], keywords: Mapping[str, Operand]
) -> Operand:
    """The result of a method of the number, array or tile that is the first argument."""
    handlers = tiles.METHODS if isinstance(arguments[0], Tile) else number_methods.HANDLERS
    handlers = arrays.METHODS if isinstance(arguments[0], AnyArray) else handlers
    return _apply(context, handlers[name], name, arguments, keywords)


def _apply(
    context: Context,
    handler: Callable[..., Operand],
    name: str,
    arguments: Sequence[Operand],
    keywords: Mapping[str, Operand],
) -> Operand:
    try:
        return handler(context, *arguments, **keywords)
    except TypeError:
        try:
            inspect.signature(handler).bind(context, *arguments, **keywords)
        except TypeError as error:
            context.fail(f"wrong arguments for {name}() in a kernel: {error}")
        raise


def _handler(function: Any) -> Callable[..., Operand] | None:
    if isinstance(pattern := getattr(function, "__self__", None), str) and function.__name__ == "format":
        return partial(output.format_method, pattern)
    if isinstance(function, type) and (handler := numpy_scalars.class_handler(function)):
        return handler
    return _HANDLERS.get(function) if isinstance(function, Hashable) else None


def _fold(
    context: Context, function: Any, arguments: Sequence[Operand], keywords: Mapping[str, Operand]
) -> Operand | None:
    """Python's own answer for constants, unless it raises: the kernel then faults, or follows IEEE."""
    if keywords or not (math_module.folds(function) or any(function is f for f in python_builtins.FOLDED)):
        return None
    known = [argument.object for argument in arguments if isinstance(argument, Known)]
    if len(known) < len(arguments):
        return None
    try:
        return lift(context, function(*known), "this constant")
    except (ArithmeticError, ValueError, TypeError):
        return None

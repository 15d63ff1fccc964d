"""Calls: Python functions are inlined, and the functions that the compiler knows are looked up."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType

from polykern.compiler.frontend import functions, tiles
from polykern.compiler.frontend.constants import lift
from polykern.compiler.frontend.context import Context, Frame
from polykern.compiler.frontend.merging import Join
from polykern.compiler.frontend.names import assigned_names
from polykern.compiler.frontend.source import FunctionNode, is_fixed, is_kernel, source_of
from polykern.compiler.frontend.statements import Statements
from polykern.compiler.frontend.values import NONE, Closure, Known, Method, Operand, Tuple, Unusable, describe

MAX_CALL_DEPTH = 40
_RANDOM = "polykern.language.philox"
_NO_KEYWORDS: Mapping[str, Operand] = {}


def call(
    context: Context,
    callee: Operand,
    arguments: Sequence[Operand],
    keywords: Mapping[str, Operand] = _NO_KEYWORDS,
) -> Operand:
    context.note("call", (callee, arguments, keywords))
    match callee:
        case Closure(node, parent, defaults):
            frame = Frame(parent.function, parent.source, node, context.location(), parent)
            return _inline(context, frame, _bind(context, frame, arguments, keywords, defaults.get))
        case Method(Tuple() as owner, "_replace"):
            return _named_tuple(
                context,
                owner.cls,
                (),
                dict(zip(_fields(owner.cls), owner.items, strict=True)) | dict(keywords),
            )
        case Method(Tuple() as owner, name):
            return call(context, Known(getattr(owner.cls, name)), (owner, *arguments), keywords)
        case Method(number, name):
            return functions.call_method(context, name, (number, *arguments), keywords)
        case Known(object) if (result := functions.call(context, object, arguments, keywords)) is not None:
            return result
        case Known(type() as cls) if issubclass(cls, tuple) and _fields(cls):
            return _named_tuple(context, cls, arguments, keywords)
        case Known(FunctionType() as function) if function.__module__ == _RANDOM:
            inline = functools.partial(call_function, context, function)
            return tiles.call_for_each(context, inline, arguments, keywords)
        case Known(FunctionType() as function) if _is_plain(function):
            return call_function(context, function, arguments, keywords)
        case Known(MethodType() as method):
            first = lift(context, method.__self__, f"the owner of {method.__name__}")
            return call(context, Known(method.__func__), (first, *arguments), keywords)
        case Known(object) if type(object) is functools.partial:
            return _call_partial(context, object, arguments, keywords)
        case Known(object) if is_kernel(object):
            return call_function(context, object.__wrapped__, arguments, keywords)
        case Known() | Tuple() if own := _call_method_of(context, callee):
            return call_function(context, own, (callee, *arguments), keywords)
        case Known(object) if callable(object):
            name = getattr(object, "__name__", type(object).__name__)
            context.fail(
                f"{name}() cannot be called in a kernel: only plain Python functions can, and the "
                "built-in, math and NumPy functions in the language reference"
            )
    context.fail(f"{describe(callee)} cannot be called")


def _call_method_of(context: Context, callee: Known | Tuple) -> FunctionType | None:
    cls = callee.cls if isinstance(callee, Tuple) else type(callee.object)
    own = context.class_attribute(cls, "__call__")
    is_users = isinstance(own, FunctionType) and not (is_fixed(own.__module__) or issubclass(cls, type))
    return own if isinstance(own, FunctionType) and is_users else None


def _call_partial(
    context: Context,
    partial: functools.partial[object],
    arguments: Sequence[Operand],
    keywords: Mapping[str, Operand],
) -> Operand:
    for name, value in partial.keywords.items():
        context.watch(partial.keywords, name, value)
    first = [lift(context, value, "an argument of this partial") for value in partial.args]
    named = {name: lift(context, value, name) for name, value in partial.keywords.items()}
    return call(context, Known(partial.func), (*first, *arguments), {**named, **keywords})


def _is_plain(function: FunctionType) -> bool:
    return not is_fixed(function.__module__) or function.__module__.startswith("polykern")


def call_function(
    context: Context, function: FunctionType, arguments: Sequence[Operand], keywords: Mapping[str, Operand]
) -> Operand:
    caller = context.location() if context.frames else None
    source = source_of(function, caller)
    frame = Frame(function, source, source.node, caller, None)
    if not frame.is_library and caller:
        context.watch(function, "__code__", function.__code__)

    def default(name: str) -> Operand | None:
        found = inspect.signature(function, follow_wrapped=False).parameters[name].default
        if found is inspect.Parameter.empty:
            return None
        if name in (function.__kwdefaults__ or ()):
            context.watch(function, "__kwdefaults__", function.__kwdefaults__)
            context.watch(function.__kwdefaults__, name, found)
        else:
            context.watch(function, "__defaults__", function.__defaults__)
        return lift(context, found, name)

    return _inline(context, frame, _bind(context, frame, arguments, keywords, default))


def _bind(
    context: Context,
    frame: Frame,
    arguments: Sequence[Operand],
    keywords: Mapping[str, Operand],
    default: Callable[[str], Operand | None],
) -> dict[str, Operand]:
    declared = frame.node.args
    positional = [parameter.arg for parameter in (*declared.posonlyargs, *declared.args)]
    named = [parameter.arg for parameter in (*declared.args, *declared.kwonlyargs)]
    bound = dict(zip(positional, arguments, strict=False))
    if declared.kwarg:
        context.fail(f"{frame.name}() takes **{declared.kwarg.arg}, which is not supported in kernels")
    if declared.vararg:
        bound[declared.vararg.arg] = Tuple(tuple(arguments[len(positional) :]))
    elif len(arguments) > len(positional):
        context.fail(
            f"{frame.name}() takes {len(positional)} positional arguments, but {len(arguments)} were given"
        )
    for name in keywords:
        if name not in named or name in bound:
            context.fail(
                f"{frame.name}() got {'two values for' if name in named else 'an unexpected'} argument {name}"
            )
    bound |= keywords
    for name in (*positional, *named):
        if name not in bound:
            bound[name] = default(name) or context.fail(f"{frame.name}() is missing its argument {name}")
    return bound


def _inline(context: Context, frame: Frame, variables: dict[str, Operand]) -> Operand:
    node: FunctionNode = frame.node
    if any(outer.node is node for outer in context.frames if not outer.is_library):
        context.fail(f"{frame.name}() calls itself, and recursion is not supported in kernels: use a loop")
    if len(context.frames) >= MAX_CALL_DEPTH:
        context.fail(f"calls are nested more than {MAX_CALL_DEPTH} deep, which is the limit")
    body = (
        node.body
        if isinstance(node, ast.FunctionDef)
        else [ast.copy_location(ast.Return(node.body), node.body)]
    )
    frame.variables = variables
    if context.delegate and not frame.is_library:
        return context.delegate(frame)
    frame.local_names = frozenset(assigned_names(body))
    calling, context.node = context.node, node
    context.frames.append(frame)
    context.note("enter")
    with Join(context, keeps_variables=False) as frame.exits["return"]:
        Statements(context, call).run(body)
        frame.exits["return"].arrive(NONE)
    context.note("leave", frame.exits["return"].result)
    context.frames.pop()
    context.node = calling
    end = frame.exits["return"]
    if frame.caller and not end.scope.jumps:
        context.fail(f"{frame.name}() never returns: its loop needs a break or a return")
    if frame.caller and isinstance(end.result, Unusable):
        context.fail(f"the result of {frame.name}() {end.result.reason}")
    return end.result


def _fields(cls: type) -> tuple[str, ...]:
    return getattr(cls, "_fields", ())


def _named_tuple(
    context: Context,
    cls: type[tuple[object, ...]],
    arguments: Sequence[Operand],
    keywords: Mapping[str, Operand],
) -> Tuple:
    if "_fields" not in next(vars(base) for base in cls.__mro__ if "__new__" in vars(base)):
        context.fail(f"{cls.__name__} defines __new__, which is not supported in kernels: call a function")
    try:
        built = cls(*arguments, **keywords)
    except TypeError as error:
        context.fail(str(error))
    given = {id(operand) for operand in (*arguments, *keywords.values())}
    pairs = zip(_fields(cls), built, strict=True)
    return Tuple(tuple(item if id(item) in given else lift(context, item, name) for name, item in pairs), cls)  # type: ignore[misc]

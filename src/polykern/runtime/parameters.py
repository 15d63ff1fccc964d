"""A kernel's parameters: their defaults, and what their annotations demand of an argument."""

from __future__ import annotations

import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from polykern.compiler.signature import ConstType
from polykern.errors import ArgumentTypeError, Error, IntegerOverflowError
from polykern.language.intrinsics import Const
from polykern.runtime.array import Array
from polykern.runtime.views import View, advice_on_passing, view_of

Rule: TypeAlias = Callable[[Any, str], Any]
"""Takes an argument and its name, and gives it converted or raises."""

# What each Python type accepts; the argument becomes that type.
_PYTHON_NUMBERS: dict[type, tuple[type, ...]] = {
    bool: (bool, np.bool_),
    int: (int, np.integer),
    float: (int, float, np.integer, np.floating),
    complex: (int, float, complex, np.number),
}
# The Python numbers that convert to each kind of NumPy scalar.
_CONVERTIBLE: dict[str, tuple[type, ...]] = {
    "b": (bool,),
    "i": (int,),
    "u": (int,),
    "c": (int, float, complex),
}


class Parameter(NamedTuple):
    name: str
    rule: Rule | None


def enclosing_names(function: types.FunctionType) -> dict[str, Any]:
    """The local names that a function's postponed annotations use, from the frame that is defining it."""
    names = re.findall(r"\w+", " ".join(t for t in function.__annotations__.values() if isinstance(t, str)))
    frame: types.FrameType | None = sys._getframe(1)
    while names and frame:
        code = frame.f_code
        if any(constant is function.__code__ for constant in code.co_consts):
            # Reading a function's locals keeps them all alive until it returns, so it is done only if needed.
            local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}.intersection(names)
            return {name: frame.f_locals[name] for name in local if name in frame.f_locals}
        frame = frame.f_back
    return {}


def annotation_scope(function: types.FunctionType, enclosing: dict[str, Any]) -> dict[str, Any]:
    """The usual names are known even if they were imported only for type checking."""
    return {"np": np, "npt": npt, "NDArray": npt.NDArray, **function.__globals__, **enclosing}


def parameters_of(function: types.FunctionType, enclosing: dict[str, Any]) -> tuple[Parameter, ...]:
    code, scope = function.__code__, annotation_scope(function, enclosing)
    parameters = []
    for name in code.co_varnames[: code.co_argcount]:
        annotation = function.__annotations__.get(name, Any)
        try:
            parameters.append(Parameter(name, rule_of(annotation, scope)))
        except Exception as error:
            raise ArgumentTypeError(
                f"the annotation of {name!r} in kernel {function.__name__} cannot be enforced: {error}"
            ) from None
    return tuple(parameters)


def resolved(annotation: Any, scope: dict[str, Any]) -> Any:
    """An annotation with its strings, aliases and `Annotated` taken off."""
    origin = typing.get_origin(annotation)
    if isinstance(annotation, str | typing.ForwardRef):
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        return resolved(eval(text, scope), scope)
    if origin is typing.Annotated:
        return resolved(annotation.__origin__, scope)
    if hasattr(origin or annotation, "__value__"):
        value = (origin or annotation).__value__
        return resolved(value[typing.get_args(annotation)] if origin else value, scope)
    return resolved(annotation.__supertype__, scope) if isinstance(annotation, typing.NewType) else annotation


def rule_of(annotation: Any, scope: dict[str, Any]) -> Rule | None:
    annotation = resolved(annotation, scope)
    cls = typing.get_origin(annotation) or annotation
    parts = [resolved(part, scope) for part in typing.get_args(annotation)]
    if cls is Any or cls is object or isinstance(cls, typing.TypeVar):
        return None
    if cls is Const:
        return lambda value, _: ConstType(value)
    if cls in (typing.Union, types.UnionType):
        return _either([rule_of(part, scope) for part in parts if part is not types.NoneType])
    if cls is Array or cls is np.ndarray:
        return _array(*array_demands(cls, parts))
    if cls is tuple and parts:
        return _tuple([rule_of(part, scope) for part in parts if part is not ...], repeated=... in parts)
    if cls in _PYTHON_NUMBERS:
        return lambda value, name: _python_number(cls, value, name)
    if isinstance(cls, type) and issubclass(cls, np.generic):
        return lambda value, name: numpy_scalar(cls, value, name)
    if isinstance(cls, type) and hasattr(cls, "__dlpack__"):
        return _array((), None)
    if isinstance(cls, type) and issubclass(cls, tuple | int | float | bytes | bytearray | memoryview):
        return lambda value, name: _instance(value, name, cls, cls.__name__)
    raise TypeError(
        f"{annotation!r} is no number, array or tuple; use pk.Const for a value that is compiled in"
    )


def array_demands(cls: type, parts: list[Any]) -> tuple[tuple[type, ...], int | None]:
    """The scalar types and the number of dimensions that `cls[parts]` allows, as far as it says."""
    if cls is Array:
        return _scalar_types(parts[0]) if parts else (), None
    lengths = typing.get_args(parts[0]) if parts else ()
    elements = typing.get_args(parts[1]) if len(parts) > 1 else ()
    ndim = len(lengths) if lengths and ... not in lengths else None
    return _scalar_types(elements[0]) if elements else (), ndim


def _scalar_types(annotation: Any) -> tuple[type, ...]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return tuple(cls for part in typing.get_args(annotation) for cls in _scalar_types(part))
    cls = typing.get_origin(annotation) or annotation
    return (cls,) if isinstance(cls, type) and cls is not Any else ()


def _mismatch(name: str, expected: str, found: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} is annotated as {expected}, and is {found}")


def _instance(value: Any, name: str, accepted: type | tuple[type, ...], expected: str) -> Any:
    if not isinstance(value, accepted):
        raise _mismatch(name, expected, type(value).__name__)
    return value


def _python_number(cls: type, value: Any, name: str) -> Any:
    try:
        return cls(_instance(value, name, _PYTHON_NUMBERS[cls], cls.__name__))
    except OverflowError:
        raise IntegerOverflowError(f"{name} is too large for a float") from None


def numpy_scalar(cls: type[np.generic], value: Any, name: str) -> Any:
    expected = f"np.{cls.__name__}"
    is_concrete = cls.__name__ in np.sctypeDict and cls is not np.void
    if isinstance(value, np.generic) or not is_concrete:
        if not isinstance(value, np.generic) or not _same(value.dtype, cls):
            raise _mismatch(name, expected, type(value).__name__)
        return value
    _instance(value, name, _CONVERTIBLE.get(np.dtype(cls).kind, (int, float)), expected)
    try:
        with np.errstate(over="raise", under="ignore"):
            return np.array(value, cls)[()]
    except (OverflowError, FloatingPointError):
        raise IntegerOverflowError(f"{name} is {value}, which does not fit in {expected}") from None


def _same(dtype: np.dtype[Any], cls: type) -> bool:
    """Whether a dtype belongs to a scalar type; `long` and `long long` are both `np.int64`."""
    return issubclass(dtype.type, cls) or issubclass(np.dtype(dtype.str).type, cls)


def _array(elements: tuple[type, ...], ndim: int | None) -> Rule:
    """Any kind of array will do, so that one kernel serves every device."""

    def check(value: Any, name: str) -> View:
        view = view_of(value, name)
        if view is None:
            raise _mismatch(
                name, "an array", f"{type(value).__name__}: {advice_on_passing(value, 'pass one')}"
            )
        if elements and not any(_same(view.layout.dtype, cls) for cls in elements):
            expected = " or ".join(cls.__name__ for cls in elements)
            raise _mismatch(name, f"an array of {expected}", f"one of {view.layout.dtype}")
        if ndim is not None and len(view.layout.shape) != ndim:
            raise _mismatch(name, f"a {ndim}-dimensional array", f"one of shape {view.layout.shape}")
        return view

    return check


def _tuple(rules: list[Rule | None], *, repeated: bool) -> Rule:
    def check(value: Any, name: str) -> Any:
        _instance(value, name, tuple, "a tuple")
        each = rules * len(value) if repeated else rules
        if len(value) != len(each):
            raise _mismatch(name, f"a tuple of {len(each)}", f"one of {len(value)}")
        items = [r(v, f"{name}[{n}]") if r else v for n, (r, v) in enumerate(zip(each, value, strict=True))]
        return value._make(items) if hasattr(value, "_make") else tuple(items)

    return check


def _either(rules: list[Rule | None]) -> Rule | None:
    """The first member of a union that takes the argument as it is, else the first that can convert it."""

    def check(value: Any, name: str) -> Any:
        outcomes = []
        for rule in filter(None, rules):
            try:
                outcomes.append(rule(value, name))
            except Error as error:
                outcomes.append(error)
        # Only the argument's type decides, never its value.
        best = min(outcomes, key=lambda o: (isinstance(o, ArgumentTypeError), type(o) is not type(value)))
        if isinstance(best, Error):
            raise best
        return best

    return check if all(rules) else None

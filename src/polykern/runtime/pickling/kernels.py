"""What a pickled kernel holds, and how it knows the types that it brought among its arguments."""

from __future__ import annotations

import enum
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from polykern.compiler.signature import Options
from polykern.runtime.dispatcher import Dispatcher
from polykern.runtime.kernel import Kernel
from polykern.runtime.launch import Launch
from polykern.runtime.pickling import contents, parcels


def reduce_contents(dispatcher: Dispatcher) -> tuple[Any, ...]:
    """A postponed annotation needs the objects that it names."""
    function = dispatcher.function
    annotations = {name: each for name, each in function.__annotations__.items() if name != "return"}
    scope = function.__globals__ | dispatcher._enclosing
    postponed = (
        each if isinstance(each, str) else repr(each) * ("'" in repr(each)) for each in annotations.values()
    )
    names = sorted(set(re.findall(r"(?<![.\w])\w+", " ".join(postponed))) & scope.keys())
    for name, each in annotations.items():
        if isinstance(each, str) and "." in each:  # A module of the user's brings only what code reads.
            with suppress(Exception):
                annotations[name] = eval(each, scope)
    return _new_kernel, (function, dispatcher.options, annotations, {name: scope[name] for name in names})


def _new_kernel(
    function: FunctionType, options: Options, annotations: dict[str, Any], scope: dict[str, Any]
) -> Kernel:
    function.__annotations__ = function.__annotations__ or annotations
    kernel = Kernel(function, options)
    kernel._dispatcher._enclosing = scope
    return kernel


def kernel_of(dispatcher: Dispatcher) -> Kernel:
    """A `launch` may have outlived its kernel."""
    function = dispatcher.function
    named = contents.named(function.__module__, function.__qualname__)
    if isinstance(named, Kernel) and named._dispatcher is dispatcher:
        return named
    kernel = Kernel(function, dispatcher.options)
    kernel._dispatcher._enclosing = dispatcher._enclosing
    return kernel


def _likeness(cls: type) -> Hashable:
    """What the copies of a class have in common, however they were pickled or imported."""
    methods = {
        (name, method.__code__)
        for base in cls.__mro__
        for name, attribute in vars(base).items()
        for method in contents.methods_in(attribute)
    }
    members = cls.__members__.items() if issubclass(cls, enum.Enum) else ()
    constants = {
        (name, repr(value))
        for name, value in vars(cls).items()
        if isinstance(value, int | float | str | tuple) and not name.startswith("_")
    }
    parts = getattr(cls, "_fields", ()), tuple((name, repr(member.value)) for name, member in members)
    return cls.__qualname__, *parts, frozenset(methods), frozenset(constants)


class Arrived(Dispatcher):
    """An unpickled kernel has its own copies of the user's classes and functions. An argument that came
    another way has other copies, which `is`, `==` and annotations would take for strangers."""

    def __init__(self, kernel: Kernel, functions: Sequence[FunctionType], classes: Sequence[type]) -> None:
        plain, self._kernel = kernel._dispatcher, kernel
        super().__init__(plain.function, plain.options)
        self._enclosing = plain._enclosing
        self._classes = list(classes)
        self._functions = list(functions)

    def reduced(self, kernel: Kernel | None) -> tuple[Any, ...]:
        return super().reduced(self._kernel)

    def checked(self, given: tuple[Any, ...], keywords: dict[str, Any]) -> Launch | None:
        return super().checked(given[:1] + self._own(given[1:]), keywords)

    def _own(self, value: Any) -> Any:
        if isinstance(value, type):
            return self._own_class(value)
        if isinstance(value, FunctionType):
            alike = [each for each in self._functions if each.__code__ == value.__code__]
            with suppress(Exception):  # One that cannot be pickled is no copy.
                if alike and value not in alike:
                    digest = parcels.digest_of(value, "")
                    return next((each for each in alike if parcels.digest_of(each, "") == digest), value)
        elif isinstance(value, enum.Enum):
            return self._own_class(type(value))(value.value)
        elif isinstance(value, tuple):
            cls, items = self._own_class(type(value)), tuple(map(self._own, value))
            if cls is not type(value) or any(new is not old for new, old in zip(items, value, strict=True)):
                return tuple.__new__(cls, items)
        return value

    def _own_class(self, cls: type) -> Any:
        alike = [each for each in self._classes if each.__qualname__ == cls.__qualname__]
        return cls if cls in alike else next((c for c in alike if _likeness(c) == _likeness(cls)), cls)

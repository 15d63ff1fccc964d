"""`@pk.fuse`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from polykern.errors import ArgumentTypeError, LocalMemoryError
from polykern.tensor.containers import as_arguments, mapped, traced_in
from polykern.tensor.nodes import Node, in_order
from polykern.tensor.plan import Plan
from polykern.tensor.running import Runner
from polykern.tensor.shortcuts import Shortcuts
from polykern.tensor.traced import Call, Traced

Parameters = ParamSpec("Parameters")
Others = ParamSpec("Others")
Result = TypeVar("Result")

_MOST_NODES = 1 << 14  # remembered for one function, with the plans that they lead to
_LEAST_CALLS = 16  # that are remembered, however large the function


class Fused(Generic[Parameters, Result]):
    """A function of arrays that runs as fused kernels. `@pk.fuse` makes one."""

    __wrapped__: Callable[Parameters, Result]

    def __init__(self, function: Callable[Parameters, Result], tune: bool = False) -> None:
        if not callable(function) or not isinstance(tune, bool):
            raise ArgumentTypeError("@pk.fuse takes a function, and tune=True or False by keyword")
        functools.update_wrapper(self, function, updated=())
        self._tunes = tune
        self._most_nodes = _MOST_NODES
        self._known: dict[Hashable, Node] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._shortcuts = Shortcuts(function)
        if "IPython" in sys.modules:
            from polykern import notebook

            notebook.follow_reloads()

    def _polykern_become(self, new: Self) -> None:
        """For `%autoreload`."""
        vars(self).update(vars(new))

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if outer := Call.running.call:  # It is part of another fused function.
            return self.__wrapped__(*as_arguments(args, outer.traced), **as_arguments(kwargs, outer.traced))
        shortcut, place, arguments = self._shortcuts.find(args, kwargs)
        if shortcut:
            try:
                arrays = shortcut.runner(arguments + shortcut.numbers)
                return tuple(arrays) if shortcut.gives_tuple else arrays[0]  # type: ignore[return-value]
            except LocalMemoryError:  # in a variant that earlier calls did not need
                pass
        returned, runner, given = self._trace(args, kwargs)
        runner, arrays = self._run(runner, given)
        is_tuple = type(returned) is tuple
        if place and all(type(each) is Traced for each in (returned if is_tuple else [returned])):
            self._shortcuts.note(place, arguments, given, runner, is_tuple)
        if type(returned) is not Traced:
            return mapped(returned, lambda each: arrays.pop(0) if type(each) is Traced else each)  # type: ignore[no-any-return]
        return arrays[0]  # type: ignore[no-any-return]

    def _run(self, runner: Runner, given: list[Any]) -> tuple[Runner, list[Any]]:
        """Only the compiler can tell whether tiles fit in local memory. If not, smaller ones replace them."""
        try:
            return runner, runner(given[:])
        except LocalMemoryError:
            if not (plan := runner.plan.smaller()):
                raise
        smaller = Runner(plan, len(given))
        self._runners.update({key: smaller for key, each in self._runners.copy().items() if each is runner})
        return self._run(smaller, given)

    def explain(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> str:
        """The kernels that a call with these arguments launches, in the kernel language."""
        return self._trace(args, kwargs)[1].plan.explain()

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Runner, list[Any]]:
        """What the function returns, what computes the arrays in that, and the inputs that it has met."""
        if len(self._known) > self._most_nodes:
            self._known, self._runners = {}, {}
        with Call(self._known) as call:
            returned: Any = self.__wrapped__(
                *as_arguments(args, call.traced), **(kwargs and as_arguments(kwargs, call.traced))
            )
            results = (
                [call.operand(returned)] if type(returned) is Traced else call.results(traced_in(returned))
            )
        if not (runner := self._runners.get(key := (len(call.inputs), *results))):
            from polykern.tensor import tuning

            plan = Plan(results, tuning.fastest if self._tunes else None)
            runner = self._runners[key] = Runner(plan, len(call.inputs))
            self._most_nodes = max(self._most_nodes, _LEAST_CALLS * len(in_order(results)))
        return returned, runner, call.inputs

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Fused[Concatenate[Any, Others], Result], instance: object, owner: type | None = None
    ) -> Callable[Others, Result]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        from polykern.runtime.pickling import parcels

        function = self.__wrapped__
        is_plain = isinstance(function, types.FunctionType)
        return parcels.reduce(self, function) if is_plain else self._polykern_contents()

    def __dask_tokenize__(self) -> object:
        from polykern.runtime.pickling import parcels

        return parcels.token(self.__reduce__())

    def _polykern_contents(self) -> tuple[Any, ...]:
        return Fused, (self.__wrapped__, self._tunes)

    def __repr__(self) -> str:
        return f"<pk.fuse of {self.__wrapped__!r}>"


@overload
def fuse(function: Callable[Parameters, Result], /, *, tune: bool = ...) -> Fused[Parameters, Result]: ...
@overload
def fuse(*, tune: bool = ...) -> Callable[[Callable[Parameters, Result]], Fused[Parameters, Result]]: ...
def fuse(function: Callable[..., Any] | None = None, /, *, tune: bool = False) -> Any:
    """Run a function of NumPy expressions as fused kernels, on the device that its arrays are on.

    With `tune`, the tiles of its products are chosen by timing some on arrays of their own.
    """
    return functools.partial(Fused, tune=tune) if function is None else Fused(function, tune)

"""What instrumented code calls. The functions in `HOOKS` are hidden from debuggers."""

from __future__ import annotations

import ast
import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from types import MethodType
from typing import Any

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend.values import Known, Method, Number, Operand, Tuple, View
from polykern.compiler.script import Array, WorkItem
from polykern.compiler.targets.python import replay
from polykern.compiler.targets.python.instances import Instance, Merge, Point, is_converted
from polykern.compiler.targets.python.operands import Zipped
from polykern.errors import Error
from polykern.language.intrinsics import RUNNING
from polykern.native.visibility import hidden, visible


class Step:
    """One operation of the source. It runs in the nearest instance in which `anchor` was read."""

    __slots__ = ("anchor", "details", "replay")

    def __init__(self, anchor: ast.AST, replay: Callable[..., replay.Operation], *details: object) -> None:
        self.anchor = anchor
        self.replay = replay
        self.details = details


def _return_to(item: WorkItem, node: ast.AST) -> Instance:
    """Nothing marks the end of a call or a loop: the next operation finds its own instance further up."""
    instance: Instance | None = item.instance
    while instance and node not in instance.notes:
        instance = instance.parent
    if not instance:
        raise Error("this code was left out when the kernel was compiled, since its constants rule it out")
    item.instance = instance
    return instance


def operate(step: Step, /, *operands: object, **keywords: object) -> Any:
    item = RUNNING.get()
    operation = item.instance.operations.get(step)
    if operation is None:
        instance = _return_to(item, step.anchor)
        if step not in instance.operations:
            instance.operations[step] = step.replay(instance, *step.details)
        operation = instance.operations[step]
    return operation(item, *operands, *keywords.values())


def fetch(step: Step, *inputs: object) -> tuple[tuple[object, ...], object]:
    """The first half of `x[i] += v`."""
    return inputs, operate(step, *inputs)


def update(step: Step, fetched: tuple[tuple[object, ...], object], value: object) -> None:
    operate(step, *fetched[0], value, fetched[1])


class _Stores:
    """`stores[step, array, index] = value` can stand wherever a target can."""

    __setitem__ = hidden(lambda key, value: operate(*key, value))


def decide(step: Step, *operands: object) -> object:
    """An operation whose last operand may be needed again at once, as `b` is in `a < b < c`."""
    result = operate(step, *operands)
    RUNNING.get().kept = operands[-1]
    return result


def kept() -> object:
    return RUNNING.get().kept


# Calls


def callee(step: Step, function: Any) -> Any:
    """What to call in place of a function: a helper's instrumented form, or the operation that it names."""
    instance = _return_to(RUNNING.get(), step.anchor)
    entered = instance.helper(step.anchor)
    if entered is None:
        return hidden(lambda *given, **keywords: operate(step, function, *given, **keywords))
    if entered.frame.parent:  # defined in the kernel, and so instrumented with it
        return function
    helper = instance.reading.functions[entered.frame.function]
    is_method = isinstance(instance.calls[step.anchor][0][0], Method)
    return MethodType(helper, function.__self__) if is_method else helper


def enters(step: Step, node: ast.AST) -> bool:
    """Whether a call enters this definition."""
    return _return_to(RUNNING.get(), step.anchor).entered[step.anchor][0].frame.node is node


def enter(step: Step) -> dict[str, object]:
    """Follows a call's arguments, as its last `**`."""
    item = RUNNING.get()
    item.instance = _return_to(item, step.anchor).helper(step.anchor) or item.instance
    return {}


def leave(step: Step, result: object) -> object:
    item = RUNNING.get()
    entered = _return_to(item, step.anchor).helper(step.anchor)
    return _returned(item, entered, result) if entered else result


def invoke(item: WorkItem, entered: Instance, function: Any, /, *given: object, **keywords: object) -> object:
    """Call a helper from within an operation."""
    item.instance = entered
    return _returned(item, entered, visible(function)(*given, **keywords))


def _returned(item: WorkItem, entered: Instance, result: object) -> object:
    assert entered.returned
    return _converted(item, entered, entered.returned, result, entered.returned.result)


# Loops


def iterate(node: ast.For, iterable: object, *after: object) -> Iterator[object]:
    item = RUNNING.get()
    instance = _return_to(item, node.iter)
    # This form of `iter` swallows the StopIteration, at which a debugger would stop.
    return map(itemgetter(0), iter(hidden(_items(item, instance, node, iterable).__next__), None))


def _items(item: WorkItem, outer: Instance, node: ast.For, iterable: object) -> Iterator[tuple[object]]:
    states = zip(*_counters(iterable), strict=False)
    for trip in outer.trips.get(node) or itertools.repeat(outer):
        item.instance = trip
        if (state := next(states, None)) is None:
            return
        if node not in trip.operations:
            trip.operations[node] = replay.item(outer, trip, node)
        yield (trip.operations[node](item, iterable, state),)


def _counters(iterable: Any) -> Iterator[Iterable[int]]:
    if isinstance(iterable, Zipped):
        for part in iterable.parts:
            yield from _counters(part)
    else:
        yield iterable if isinstance(iterable, range) else range(len(iterable))


# Merges


def _merge_at(item: WorkItem, point: Point) -> tuple[Instance, Merge] | None:
    instance: Instance | None = item.instance
    while instance and point not in instance.merges:
        instance = instance.parent
    return (instance, instance.merges[point]) if instance else None


def _merge_variables(point: Point) -> None:
    """Give the calling frame's variables the types that they have once the paths have met."""
    item, frame = RUNNING.get(), sys._getframe(1)
    if found := _merge_at(item, point):
        (instance, merge), variables = found, frame.f_locals
        for name, operand in merge.variables.items():
            variables[name] = _converted(item, instance, merge, variables[name], operand)
        if sys.version_info < (3, 13):  # Until then, `f_locals` is a copy.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


class _Merges:
    """`merges[point]` is no call, because Python 3.13.0 miscompiles calls that belong to no line."""

    __getitem__ = hidden(_merge_variables)


def merged(point: Point, value: object, *after: object) -> object:
    """An expression's value, in the type that it has once the paths have met."""
    item = RUNNING.get()
    found = _merge_at(item, point)
    return _converted(item, *found, value, found[1].result) if found else value


def _converted(
    item: WorkItem, instance: Instance, merge: Merge, value: Any, operand: Operand | None
) -> object:
    if not is_converted(operand):
        return value
    match operand:
        case Known(number):
            return number
        case Tuple(items, cls):
            pairs = zip(value, items, strict=True)
            return tuple.__new__(cls, (_converted(item, instance, merge, *pair) for pair in pairs))
        case View() if isinstance(value, np.ndarray):  # compiled in, and so far only named
            table = np.array(value, order="C")
            return Array(item.table("", table.tobytes()), table.dtype, 0, table.shape, table.strides)
        case Number(own) if own in instance.reading.deferred:  # the same on every path
            return value
        case View():
            return value
    assert operand
    key = id(operand), type(value), isinstance(value, int) and ir.I64.holds(value, value)
    if key not in instance.operations:
        instance.operations[key] = replay.conversion(instance, merge.note.node, value, operand)
    return instance.operations[key](item, value)


def first(value: object, *after: object) -> object:
    return value


_FUNCTIONS = operate, fetch, update, decide, kept, callee, enters, enter, leave, iterate, merged, first
HOOKS = type(
    "Hooks", (), {"stores": _Stores(), "merges": _Merges(), **{f.__name__: hidden(f) for f in _FUNCTIONS}}
)

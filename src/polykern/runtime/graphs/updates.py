"""Gives a graph's commands other arguments. Nothing here changes a command: each function makes new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from polykern.compiler.signature import ArgumentType, PythonScalar, placed
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime.arguments import Arguments, array_words
from polykern.runtime.graphs.commands import Command, Keepers, Launched, check_in_place, check_launchable
from polykern.runtime.layout import Layout
from polykern.runtime.views import View, check_addressable, view_of
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.runtime.devices import Device
    from polykern.runtime.parameters import Parameter

NewValue: TypeAlias = tuple[int, int, Any]  # a command's index, a parameter's position, and the value

_ANY_ADDRESS = 1 << 60  # NumPy tells whether arrays share a byte without reading one


class _Converted(NamedTuple):
    """A value for one parameter. Its arrays, with their names, go by their first words among its own."""

    type: ArgumentType
    words: tuple[int, ...]
    views: Mapping[int, tuple[View, str]]

    @staticmethod
    def of(value: Any, parameter: Parameter, kernel: str) -> _Converted:
        given, start = Arguments(kernel, [parameter], (), [value]), Word.ARGUMENTS
        views = {first - start: (view, given.names[first]) for first, view in given.views.items()}
        return _Converted(given.types[0], tuple(given.words[start:]), views)


class Updater:
    def __init__(self, device: Device, keepers: Keepers) -> None:
        self._device, self._keepers = device, keepers
        self._firsts: dict[int, list[int]] = {}  # the first word of each of a command's parameters

    def with_arguments(self, commands: Sequence[Command], values: Iterable[NewValue]) -> dict[int, Launched]:
        """The commands that change, by their indices."""
        changed: dict[int, Launched] = {}
        converted: dict[tuple[Parameter, int], _Converted] = {}
        for index, position, value in values:
            command = changed.get(index) or commands[index]
            assert isinstance(command, Launched)
            parameter, captured = command.parameters[position], command.types[position]
            if not (new := converted.get(key := (parameter, id(value)))):
                new = converted[key] = _Converted.of(value, parameter, command.name)
            if new.type != captured:
                raise _wrong_type(f"argument {parameter.name!r} of {command.name}", captured, new.type, value)
            if index not in self._firsts:
                self._firsts[index] = [first for _, first in placed(command.types)]
            first, words = self._firsts[index][position], command.words
            command = command.given(
                words[:first] + new.words + words[first + len(new.words) :], command.views
            )
            if new.views:
                command = self._with_views(command, {first + n: each for n, each in new.views.items()})
            changed[index] = command
        for command in changed.values():
            check_launchable(command)
        return changed

    def _with_views(self, command: Launched, views: Mapping[int, tuple[View, str]]) -> Launched:
        kept = dict(command.views)
        for first, (view, name) in views.items():
            self._check(kept[first], view, name)
            if first in command.written and not view.writable:
                raise ArgumentValueError(f"{name} is read-only, and {command.name} writes to it")
            kept[first] = self._keepers.kept(view)
        return with_arrays(command, kept)

    def _check(self, old: View, new: View, name: str) -> None:
        if new.layout.dtype != old.layout.dtype:
            raise ArgumentTypeError(
                f"{name} has dtype {new.layout.dtype}, and the graph's has {old.layout.dtype}"
            )
        if new.layout.shape != old.layout.shape:
            raise ArgumentValueError(
                f"{name} has shape {new.layout.shape}, and the graph's has {old.layout.shape}"
            )
        if new.device not in (None, self._device):
            raise ArgumentValueError(f"{name} is on {new.device}, and the graph on {self._device}")
        check_in_place(new, name, self._device)

    def replaced(
        self, commands: Sequence[Command], pairs: Sequence[tuple[View, View]]
    ) -> dict[int, Launched]:
        """The commands that change when each pair's first array, and its views, give way to the second."""
        moves = [_Move(old, new, self._check) for old, new in pairs]
        if len(pairs) > 1 and pairs[0][0].overlaps(pairs[0][1]) and _share(*pairs[0]):
            raise ArgumentValueError("arrays that overlap cannot be swapped")
        changed = {}
        for index, command in enumerate(commands):
            views = {
                first: (moved, "the new array")
                for first, view in command.views.items()
                for move in moves
                if (moved := move.of(view))
            }
            if views and not isinstance(command, Launched):
                raise ArgumentValueError(f"{command.name} uses that array by its address: capture it again")
            if views and isinstance(command, Launched):
                changed[index] = self._with_views(command, views)
                check_launchable(changed[index])
        if not changed:
            raise ArgumentValueError("the graph does not use that array")
        return changed


def with_arrays(command: Launched, views: Mapping[int, View]) -> Launched:
    words = list(command.words)
    for first, view in views.items():
        own = array_words(view)
        words[first : first + len(own)] = own
    return command.given(tuple(words), views)


def _wrong_type(what: str, captured: ArgumentType, given: ArgumentType, value: Any) -> ArgumentTypeError:
    from polykern.compiler.report import describe

    hint = ": give float(...) of it" * (captured is PythonScalar.FLOAT and isinstance(value, Real))
    return ArgumentTypeError(
        f"{what} was captured as {describe(captured)}, and cannot become {describe(given)}{hint}"
    )


def overlap_alike(before: Sequence[Command], after: Sequence[Command]) -> bool:
    """Whether arrays have only moved, and any that overlap, before or after, have moved together."""
    moves = set()
    for old_command, new_command in zip(before, after, strict=True):
        for first, old in old_command.views.items():
            layout, new = old.layout, new_command.views[first]
            if layout is not new.layout and layout != new.layout:
                return False
            moves.add((old.address + layout.low, old.address + layout.high, new.address - old.address))
    for each in moves, [(low + shift, high + shift, shift) for low, high, shift in moves]:
        end, last = -1, 0
        for low, high, shift in sorted(each):
            if low < end and shift != last:
                return False
            end, last = max(end, high), shift
    return True


def array_view(value: Any) -> View:
    view = view_of(value, "the array")
    if view is None:
        raise ArgumentTypeError(f"expected an array, not {type(value).__name__}")
    check_addressable(view, "the array")
    return view


class _Move:
    def __init__(self, old: View, new: View, check: Callable[[View, View, str], None]) -> None:
        check(old, new, "the new array")
        self.old, self.new = old, new

    def of(self, view: View) -> View | None:
        """What a view becomes, if it is the old array or a part of it."""
        old, new, layout = self.old, self.new, view.layout
        if not (layout.size and view.overlaps(old)):
            return None
        if view.address == old.address and layout[:3] == old.layout[:3]:
            return new
        if not _lies_within(layout, view.address - old.address, old.layout):
            if _share(view, old):
                raise ArgumentValueError("the graph uses an array that is only partly within that one")
            return None
        if _long_strides(new.layout) != _long_strides(old.layout):
            raise ArgumentValueError(
                "the graph uses a view of that array, so the new one needs the same strides"
            )
        return new.moved(layout, view.address - old.address)


def _share(first: View, second: View) -> bool:
    other = second.layout.over(_ANY_ADDRESS + second.address - first.address, None)
    return bool(np.shares_memory(first.layout.over(_ANY_ADDRESS, None), other))


def _long_strides(layout: Layout) -> list[tuple[int, int]]:
    return [
        (stride, length) for stride, length in zip(layout.strides, layout.shape, strict=True) if length > 1
    ]


def _lies_within(part: Layout, offset: int, whole: Layout) -> bool:
    """Whether the part's start and steps, as indices of the whole's bytes, stay within its shape."""
    axes = [(1, whole.dtype.itemsize)]
    for stride, length in sorted((abs(stride), length) for stride, length in _long_strides(whole) if stride):
        if stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0], axes[-1][1] * length
        else:
            axes.append((stride, length))
    start = offset + part.low - whole.low
    walks = [(start, 1), (1, part.dtype.itemsize - 1), *((abs(s), n - 1) for s, n in _long_strides(part))]
    for stride, length in reversed(axes):
        if sum(distance // stride * count for distance, count in walks) >= length:
            return False
        walks = [(distance % stride, count) for distance, count in walks]
    return start >= 0

"""Gives a graph's commands other arguments. Nothing here changes a command: each function makes new ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from polykern.compiler.signature import placed
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime.arguments import Arguments, array_words
from polykern.runtime.graphs.commands import Command, Keepers, Launched, check_in_place, check_launchable
from polykern.runtime.views import View, check_addressable, view_of

if TYPE_CHECKING:
    from polykern.runtime.devices import Device


class Updater:
    def __init__(self, device: Device, keepers: Keepers) -> None:
        self._device, self._keepers = device, keepers

    def with_arguments(self, command: Launched, values: Mapping[int, Any]) -> Launched:
        """`values` go by the parameters' positions."""
        from polykern.compiler.report import describe

        words, firsts = list(command.words), [first for _, first in placed(command.types)]
        views: dict[int, tuple[View, str]] = {}
        for position, value in values.items():
            parameter, first, captured = (
                command.parameters[position],
                firsts[position],
                command.types[position],
            )
            given = Arguments(command.name, [parameter], (), [value])
            if given.types[0] != captured:
                raise ArgumentTypeError(
                    f"argument {parameter.name!r} of {command.name} was captured as {describe(captured)}, "
                    f"and cannot become {describe(given.types[0])}"
                )
            start = next(placed(given.types))[1]
            words[first : first + len(given.words) - start] = given.words[start:]
            views |= {first + word - start: (view, given.names[word]) for word, view in given.views.items()}
        return self._with_views(command._replace(words=tuple(words)), views)

    def _with_views(self, command: Launched, views: Mapping[int, tuple[View, str]]) -> Launched:
        words, kept = list(command.words), dict(command.views)
        for first, (view, name) in views.items():
            self._check(kept[first], view, name)
            if first in command.written and not view.writable:
                raise ArgumentValueError(f"{name} is read-only, and {command.name} writes to it")
            own = array_words(view)
            words[first : first + len(own)], kept[first] = own, self._keepers.kept(view)
        command = command._replace(words=tuple(words), views=kept)
        check_launchable(command)
        return command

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
        self, commands: Sequence[Command], pairs: Sequence[tuple[Any, Any]]
    ) -> tuple[dict[int, Launched], bool]:
        """The commands that change when each pair's first array, and its views, give way to the second.

        Also gives whether arrays overlap exactly where they did before.
        """
        moves = [_Move(_array(old), _array(new), self._check) for old, new in pairs]
        changed, keeps_overlaps = {}, all(move.old.layout == move.new.layout for move in moves)
        ends = [view for move in moves for view in (move.old, move.new)]
        if len(moves) > 1 and moves[0].old.overlaps(moves[0].new):
            if moves[0].old.layout.is_dense:
                raise ArgumentValueError("arrays that overlap cannot be swapped")
            keeps_overlaps = False
        for index, command in enumerate(commands):
            views = {}
            for first, view in command.views.items():
                if moved := next(filter(None, (move.of(view) for move in moves)), None):
                    views[first] = moved, "the new array"
                elif keeps_overlaps and any(map(view.overlaps, ends)):
                    keeps_overlaps = False
            if views and not isinstance(command, Launched):
                raise ArgumentValueError(f"{command.name} uses that array by its address: capture it again")
            if views and isinstance(command, Launched):
                changed[index] = self._with_views(command, views)
        if not changed:
            raise ArgumentValueError("the graph does not use that array")
        return changed, keeps_overlaps


def _array(value: Any) -> View:
    view = view_of(value, "the array")
    if view is None:
        raise ArgumentTypeError(f"expected an array, not {type(value).__name__}")
    check_addressable(view, "the array")
    return view


class _Move:
    def __init__(self, old: View, new: View, check: Callable[[View, View, str], None]) -> None:
        check(old, new, "the new array")
        self.old, self.new = old, new
        self._low, self._high = old.address + old.layout.low, old.address + old.layout.high

    def of(self, view: View) -> View | None:
        """What a view becomes, if it is the old array or a part of it."""
        old, new, layout = self.old, self.new, view.layout
        if not self._low <= view.address + layout.low < view.address + layout.high <= self._high:
            return None
        is_whole = view.address == old.address and layout[1:3] == old.layout[1:3]
        if is_whole and layout.dtype == old.layout.dtype:
            return new
        if not (is_whole or old.layout.is_dense):
            return None
        if new.layout.strides != old.layout.strides:
            raise ArgumentValueError(
                "the graph uses a view of that array, so the new one needs the same strides"
            )
        return new.moved(layout, view.address - old.address)

"""Which conditions hold where, and which comparisons of integers they imply."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from polykern.compiler import ir


class Path:
    """A condition that was found true or false on the way to a statement, and the path up to there."""

    __slots__ = ("before", "condition", "truth")

    def __init__(self, before: Path | None, condition: ir.Value, truth: bool) -> None:
        self.before = before
        self.condition = condition
        self.truth = truth


class Case(NamedTuple):
    """One way in which a scope's result gets its value. `start` is the path to the scope itself."""

    value: ir.Value
    path: Path | None
    start: Path | None

    def conditions(self) -> Iterator[Path]:
        path = self.path
        while path and path is not self.start:
            yield path
            path = path.before


class Fact(NamedTuple):
    """`left op right`, for op "lt", "le", "eq" or "ne"."""

    op: str
    left: ir.Value
    right: ir.Value


class Paths:
    """`to` has the path to each instruction, and `cases` the cases of each scope's result."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.to: dict[ir.Value, Path | None] = {}
        self.cases: dict[ir.Value, list[Case]] = {}
        self._starts: dict[ir.Scope, Path | None] = {}
        self._block(kernel.body, None)

    def _block(self, block: ir.Block, path: Path | None) -> None:
        for statement in block:
            match statement:
                case ir.Value():
                    self.to[statement] = path
                case ir.If():
                    self._block(statement.then, Path(path, statement.condition, True))
                    otherwise = Path(path, statement.condition, False)
                    self._block(statement.otherwise, otherwise)
                    if ir.terminates(statement.then):
                        path = otherwise
                case ir.Scope():
                    self._starts[statement] = path
                    self._block(statement.body, path)
                case ir.Loop():
                    self._block(statement.body, path)
                case ir.Jump():
                    for result, value in zip(statement.scope.results, statement.values, strict=True):
                        self.cases.setdefault(result, []).append(
                            Case(value, path, self._starts[statement.scope])
                        )

    def implied(
        self, condition: ir.Value, truth: bool, bounds: Callable[[ir.Value], tuple[int, int]]
    ) -> Iterator[Fact]:
        """What follows from a condition. It sees through `and`, `or` and helpers that return early."""
        pending, seen = [(condition, truth)], set()
        while pending:
            condition, truth = pending.pop()
            if condition in seen:
                continue
            seen.add(condition)
            args = condition.args
            yield Fact("eq", condition, ir.TRUE if truth else ir.FALSE)
            match condition.op:
                case "not":
                    pending.append((args[0], not truth))
                case "and" | "or" if truth == (condition.op == "and"):
                    pending += ((arg, truth) for arg in args)
                case "select" if (known := bounds(args[0]))[0] == known[1]:
                    pending.append((args[2 - known[0]], truth))
                case "merge":
                    opposite = ir.FALSE if truth else ir.TRUE
                    possible = [case for case in self.cases.get(condition, ()) if case.value is not opposite]
                    if len(possible) == 1:
                        pending.append((possible[0].value, truth))
                        pending += ((path.condition, path.truth) for path in possible[0].conditions())
                case "lt" | "le" | "eq" | "ne" if args[0].type.is_integer:
                    yield (
                        Fact(condition.op, *args)
                        if truth
                        else Fact(_OPPOSITES[condition.op], *reversed(args))
                    )
                case "below" if truth:
                    yield Fact("le", ir.constant(args[0].type, 0), args[0])
                    yield Fact("lt", *args)


_OPPOSITES = {"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}

"""Keeps in registers what a work-item has stored or loaded, and removes the stores that nothing sees.

Each access to an argument has a *cell*: equal cells are the same bytes for one work-item.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.ir.operations import ATOMICS, COLLECTIVES, WRITES
from polykern.compiler.ir.rewriter import Rewriter

_ORDERING = COLLECTIVES | {"fence"}  # behind these, other work-items' stores may be seen
_MAY_BE_A_PRODUCT = "mul", "select", "merge"


class Cells(NamedTuple):
    of: Mapping[ir.Value, int]
    overlapping: Sequence[frozenset[int]]  # for each: those that may share a byte with it, and itself
    exact: frozenset[int]  # those that are one element, which differs between work-items


def forward_stores(kernel: ir.Kernel, cells: Cells) -> tuple[ir.Kernel, Cells]:
    forwarding = _Forwarding(cells)
    return forwarding.rewrite(kernel), cells._replace(of=forwarding.cell_of)


class _Forwarding(Rewriter):
    def __init__(self, cells: Cells) -> None:
        super().__init__()
        self.cell_of: dict[ir.Value, int] = {}
        self._cells = cells
        self._held: dict[int, ir.Value] = {}
        self._held_at: dict[ir.Jump, dict[int, ir.Value]] = {}

    def _forget(self, value: ir.Value) -> None:
        if value.op in _ORDERING:
            self._held = {}
        elif value.op in WRITES | ATOMICS and value in self._cells.of:
            changed = self._cells.overlapping[self._cells.of[value]]
            self._held = {cell: held for cell, held in self._held.items() if cell not in changed}

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder, cell = self.builder, self._cells.of.get(old)
        self._forget(old)
        if cell is None:
            return super().instruction(old, args)
        if old.op == "load" and (held := self._held.get(cell)) and held.type is old.type:
            if held.type.is_float and held.op in _MAY_BE_A_PRODUCT:  # It must stay rounded as it was stored.
                held = builder.emit("bitcast", ir.types.UNSIGNED[held.type.bits], (held,))
            return builder.emit("bitcast", old.type, (held,))
        builder.forget_memory()
        new = super().instruction(old, args)
        self.cell_of[new] = cell
        if cell in self._cells.exact and old.op not in ATOMICS:
            self._held[cell] = args[1] if old.op == "store" else new
        return new

    def jump(self, old: ir.Jump) -> None:
        self._leave(self.scopes[old.scope], list(map(self.value, old.values)))

    def _leave(self, scope: ir.Scope, values: Sequence[ir.Value]) -> None:
        self._held_at[self.builder.jump(scope, values)] = dict(self._held)

    def _land(self, scope: ir.Scope, body: ir.Block, merges: Sequence[ir.Value]) -> None:
        """What is held on every way to a scope's end becomes one more of its results."""
        first, *others = [self._held_at[jump] for jump in scope.jumps] or [{}]
        cells = [c for c, held in first.items() if all(c in o and o[c].type is held.type for o in others)]
        for jump in scope.jumps:
            jump.values = [*jump.values, *(self._held_at[jump][cell] for cell in cells)]
        fresh = [ir.Value("merge", value.type) for value in (*merges, *map(first.__getitem__, cells))]
        results = self.builder.close(scope, body, fresh)
        self.replacements.update(zip(merges, results, strict=False))
        self._held = dict(zip(cells, results[len(merges) :], strict=True))

    def scope(self, old: ir.Scope) -> None:
        scope = self.scopes[old] = ir.Scope()
        self._land(scope, self.nested(old.body), old.results)

    def if_(self, old: ir.If) -> None:
        builder, before, condition = self.builder, self._held, self.value(old.condition)
        if condition.op == "constant":
            return super().if_(old)
        if ir.terminates(old.then) and not old.otherwise:
            self._held = dict(before)
            super().if_(old)
            self._held = before
            return None
        end, arms = ir.Scope(), []
        for arm in old.then, old.otherwise:
            self._held = dict(before)
            with builder.nested() as copy:
                self.block(arm)
                if not builder.terminated:
                    self._leave(end, [])
            arms.append(copy)
        with builder.nested() as body:
            builder.branch(condition, *arms)
        return self._land(end, body, ())

    def loop(self, old: ir.Loop) -> None:
        for value in ir.instructions(old.body):
            self._forget(value)
        super().loop(old)


def unseen_stores(kernel: ir.Kernel, cells: Cells, unread: Collection[int]) -> set[ir.Value]:
    """Those that are overwritten before any read, and those to the arrays at the `unread` words."""
    unseen = {v for v in cells.of if v.op == "store" and v.data.words.address in unread}
    behind: dict[ir.Scope, frozenset[int]] = {}

    def overwritten(block: ir.Block, cells_behind: frozenset[int]) -> frozenset[int]:
        """The cells that are written, and not read first, on every way on from the start of a block."""
        dead = cells_behind
        for statement in reversed(block):
            match statement:
                case ir.Value() if statement.op in _ORDERING:
                    dead = frozenset()
                case ir.Value(op="store") if (cell := cells.of.get(statement)) is not None:
                    unseen.update([statement] * (cell in dead))
                    dead |= cells.exact & {cell}
                case ir.Value() if statement in cells.of:
                    dead -= cells.overlapping[cells.of[statement]]
                case ir.If():
                    dead = overwritten(statement.then, dead) & overwritten(statement.otherwise, dead)
                case ir.Scope():
                    behind[statement] = dead
                    dead = overwritten(statement.body, dead)
                case ir.Loop():
                    dead = overwritten(statement.body, frozenset())
                case ir.Jump():
                    dead = behind[statement.scope]
        return dead

    overwritten(kernel.body, frozenset())
    return unseen

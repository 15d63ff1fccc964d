"""Along which dimensions of the launch each value, and the reaching of each statement, may differ.

The answer is an int with two bits for each dimension: within a group, and from group to group. It concerns
the work-items that reach a statement together: a loop's counter does not vary, even if work-items leave the
loop at different times. What they take out of it then does.
"""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.ir.operations import ATOMICS, OPERATIONS, Effect
from polykern.spec import MAX_RANK

WITHIN_GROUP = (1 << MAX_RANK) - 1
ACROSS_GROUPS = WITHIN_GROUP << MAX_RANK
EVERYWHERE = WITHIN_GROUP | ACROSS_GROUPS
_ANY_WORK_ITEMS_OWN = frozenset(
    {"group_scan", "subgroup_scan", "subgroup_reduce", "shuffle", "accumulate", *ATOMICS}
)


def within_group(dimension: int) -> int:
    return 1 << dimension


def across_groups(dimension: int) -> int:
    return 1 << MAX_RANK + dimension


class Variance:
    """`of(value)`; `scopes`, for the jumps to each; `control`, for jumps and instructions with effects."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.values: dict[ir.Value, int] = {}
        self.scopes: dict[ir.Scope, int] = {}
        self.control: dict[ir.Value | ir.Jump, int] = {}
        self._enclosing: list[tuple[ir.Scope | None, int]] = []  # scopes and `If`s, outermost first
        self._left: dict[ir.Scope, int] = {}  # for each open scope, how the jumps to it so far varied
        self._left_by_loop: dict[ir.Loop, dict[ir.Scope, int]] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(kernel.body)

    def of(self, value: ir.Value) -> int:
        if value.serial or not value.op.endswith("_id"):
            return self.values.get(value, 0)
        inner, outer = within_group(value.data.number), across_groups(value.data.number)
        return inner if value.op == "local_id" else outer if value.op == "group_id" else inner | outer

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Value():
                    self._instruction(statement)
                case ir.If():
                    self._enclosing.append((None, self.of(statement.condition)))
                    self._block(statement.then)
                    self._block(statement.otherwise)
                    self._enclosing.pop()
                case ir.Scope():
                    self._scope(statement)
                case ir.Loop():
                    self._loop(statement)
                case ir.Jump():
                    self._jump(statement)

    def _instruction(self, value: ir.Value) -> None:
        dimensions = 0
        for arg in value.args:
            dimensions |= self.of(arg)
        space = value.data.space if value.op in ("load", "store") else ""
        if value.op in _ANY_WORK_ITEMS_OWN or space == "private":
            dimensions = EVERYWHERE
        elif value.op in ("group_reduce", "group_broadcast", "total"):
            dimensions = ACROSS_GROUPS
        self.values[value] = dimensions | (ACROSS_GROUPS if space == "local" else 0)
        if OPERATIONS[value.op].effect is Effect.REQUIRED:
            self._note_control(value)

    def _note_control(self, statement: ir.Value | ir.Jump) -> None:
        control = 0
        for scope, own in self._enclosing:
            control |= self._left[scope] if scope else own
        self.control[statement] = control

    def _scope(self, scope: ir.Scope) -> None:
        self._enclosing.append((scope, 0))
        self._left[scope] = 0
        self._block(scope.body)
        self._enclosing.pop()
        self.scopes[scope] = self._left.pop(scope)
        for result in scope.results:
            self.values[result] = self.of(result) | self.scopes[scope]

    def _loop(self, loop: ir.Loop) -> None:
        self._merge(loop.parameters, loop.initial)
        for scope, dimensions in self._left_by_loop.get(loop, {}).items():
            self._left[scope] |= dimensions  # an earlier trip may have taken any jump in the body
        before = dict(self._left)
        self._block(loop.body)
        self._left_by_loop[loop] = dict(self._left)
        self._changed |= self._merge(loop.parameters, loop.following) or self._left != before

    def _jump(self, jump: ir.Jump) -> None:
        self._note_control(jump)
        self._merge(jump.scope.results, jump.values)
        for scope, dimensions in reversed(self._enclosing):
            if scope is jump.scope:
                break
            self._left[jump.scope] |= self._left[scope] if scope else dimensions

    def _merge(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> bool:
        grew = False
        for merge, value in zip(merges, values, strict=True):
            if self.of(value) & ~self.of(merge):
                self.values[merge] = self.of(merge) | self.of(value)
                grew = True
        return grew

"""Along which dimensions of the launch each value, and the reaching of each statement, may differ.

A set of dimensions is an int, with one bit for each. The answer concerns the work-items that reach a
statement together: a loop's counter does not vary, even if work-items leave the loop at different times.
What they take out of it then does.
"""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler import ir


class Variance:
    """`of(value)`; `scopes`, whose jumps are taken apart; `control`, for instructions with no result."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.values: dict[ir.Value, int] = {}
        self.scopes: dict[ir.Scope, int] = {}
        self.control: dict[ir.Value, int] = {}
        self._enclosing: list[tuple[ir.Scope | None, int]] = []  # scopes and `If`s, outermost first
        self._left: dict[ir.Scope, int] = {}  # for each open scope, how the jumps to it so far varied
        self._left_by_loop: dict[ir.Loop, dict[ir.Scope, int]] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._block(kernel.body)

    def of(self, value: ir.Value) -> int:
        return 1 << value.data.number if value.op == "global_id" else self.values.get(value, 0)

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
        self.values[value] = dimensions
        if value.type is ir.VOID:
            control = 0
            for scope, own in self._enclosing:
                control |= self._left[scope] if scope else own
            self.control[value] = control

    def _scope(self, scope: ir.Scope) -> None:
        before = self.scopes.setdefault(scope, 0)
        self._enclosing.append((scope, before))
        self._left[scope] = 0
        self._block(scope.body)
        self._enclosing.pop()
        self.scopes[scope] |= self._left.pop(scope)
        # A jump through this scope to an outer one has seen only what was known of it before.
        self._changed |= self.scopes[scope] != before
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
        self._merge(jump.scope.results, jump.values)
        for scope, dimensions in reversed(self._enclosing):
            if scope is jump.scope:
                break
            self._left[jump.scope] |= dimensions

    def _merge(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> bool:
        grew = False
        for merge, value in zip(merges, values, strict=True):
            if self.of(value) & ~self.of(merge):
                self.values[merge] = self.of(merge) | self.of(value)
                grew = True
        return grew

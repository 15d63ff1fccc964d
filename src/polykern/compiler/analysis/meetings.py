"""The places where a whole group is known to be together, and which of them each statement leads to."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.ir.nodes import blocks_of, exits


class Meetings:
    """A meeting is a barrier, a branch that decides which barrier comes next, or a loop with either.

    The language makes such branches uniform. Between two meetings, every path leads to the same place.
    """

    def __init__(self, body: ir.Block) -> None:
        self.places: set[ir.Statement] = set()
        self.around: set[ir.Statement] = set()  # the meetings, and whatever contains one
        self.ahead: dict[ir.Statement, ir.Statement | None] = {}  # the next meeting, if there is any
        self._behind: dict[ir.Scope, ir.Statement | None] = {}
        self._block(body, None)

    def _block(self, block: ir.Block, following: ir.Statement | None) -> ir.Statement | None:
        for statement in reversed(block):
            following = self.ahead[statement] = self._first(statement, following)
            if following is statement:
                self.places.add(statement)
            inner = (s for nested in blocks_of(statement) for s in nested)
            if following is statement or not self.around.isdisjoint(inner):
                self.around.add(statement)
        return following

    def _first(self, statement: ir.Statement, following: ir.Statement | None) -> ir.Statement | None:
        match statement:
            case ir.Jump():
                return self._behind[statement.scope]
            case ir.Scope():
                self._behind[statement] = following
                return self._block(statement.body, None)
            case ir.If():
                then, otherwise = (self._block(arm, following) for arm in blocks_of(statement))
                return then if then is otherwise else statement
            case ir.Loop():
                ways_out = {self._behind[scope] for scope in exits(statement.body)} or {None}
                waits = any(value.op == "barrier" for value in ir.instructions(statement.body))
                first = statement if waits or len(ways_out) > 1 else ways_out.pop()
                self._block(statement.body, first)
                return first
        return statement if statement.op == "barrier" else following

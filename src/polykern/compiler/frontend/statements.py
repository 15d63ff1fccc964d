"""Reads statements."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.frontend import indexing, loops
from polykern.compiler.frontend.expressions import Expressions, unsupported
from polykern.compiler.frontend.iteration import Iteration, State, items_of
from polykern.compiler.frontend.merging import branch
from polykern.compiler.frontend.names import assigned_names
from polykern.compiler.frontend.numbers import kind_or_none
from polykern.compiler.frontend.values import NONE, UNBOUND, Known, Number, Operand, View, describe
from polykern.spec import FaultKind

MAX_INSTRUCTIONS = 100_000


class Statements(Expressions):
    """Runs statements on the current frame."""

    def run(self, body: Sequence[ast.stmt]) -> None:
        context = self.context
        for statement in body:
            if context.builder.terminated:
                break
            context.node = statement
            context.note("statement")
            if context.builder.count > MAX_INSTRUCTIONS:
                context.fail(
                    f"the kernel is too large: with its helpers inlined it passes the limit of "
                    f"{MAX_INSTRUCTIONS} operations. Replace repeated calls by a loop, or split the kernel"
                )
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        context = self.context
        match node:
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self._refuse_narrow_sum(target, node.value, value)
                    self._assign(target, value)
            case ast.AugAssign():
                self._update(node)
            case ast.AnnAssign():
                if node.value:
                    self._assign(node.target, self.evaluate(node.value))
            case ast.If():
                branch(
                    context,
                    self.condition(node.test),
                    lambda: self.run(node.body),
                    lambda: self.run(node.orelse),
                )
            case ast.For() | ast.While():
                self._loop(node)
            case ast.Return():
                self._return(self.evaluate(node.value) if node.value else NONE)
            case ast.Break() | ast.Continue():
                context.frame.exits[type(node).__name__.lower()].arrive()
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assert():
                self._assert(node)
            case ast.FunctionDef() if not node.decorator_list:
                context.frame.variables[node.name] = self.closure(node)
            case ast.Pass():
                pass
            case _:
                unsupported(context, node)

    def _return(self, value: Operand) -> None:
        context = self.context
        if context.frame.caller is None and not context.frame.is_library and not indexing.is_none(value):
            context.fail("a kernel cannot return a value: store it in an array argument")
        context.frame.exits["return"].arrive(value)

    def _assert(self, node: ast.Assert) -> None:
        holds = self.condition(node.test)
        message = (
            self.evaluate(node.msg) if node.msg else Known(f"assertion failed: {ast.unparse(node.test)}")
        )
        if not (isinstance(message, Known) and isinstance(message.object, str)):
            self.context.fail("the message of an assert must be a plain string")
        self.context.check(holds, FaultKind.ASSERTION, message.object)

    def _assign(self, target: ast.expr, value: Operand) -> None:
        context = self.context
        outer, context.node = context.node, target
        context.note("assign", value)
        match target:
            case ast.Name():
                context.frame.variables[target.id] = value
            case ast.Subscript():
                indexing.write(context, self._place(target), value)
            case ast.Tuple() | ast.List():
                self._unpack(target.elts, value)
            case _:
                context.fail("only names and array elements can be assigned in kernels")
        context.node = outer

    def _place(self, target: ast.Subscript) -> View:
        owner = self.evaluate(target.value)
        if not isinstance(owner, View):
            self.context.fail(f"cannot assign to an item of {describe(owner)}: only arrays can be changed")
        return indexing.subscript(self.context, owner, self.indices(target.slice))

    def _unpack(self, targets: Sequence[ast.expr], value: Operand) -> None:
        context = self.context
        if any(isinstance(target, ast.Starred) for target in targets):
            context.fail("a starred target makes a list, which is not supported in kernels: slice the tuple")
        if isinstance(value, View) and value.shape:
            items = tuple(indexing.read(context, row) for row in indexing.rows(context, value, len(targets)))
        elif kind_or_none(context, value):
            context.fail(f"cannot unpack {describe(value)}")
        else:
            items = items_of(context, value)
        if len(items) != len(targets):
            context.fail(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self._assign(target, item)

    def _update(self, node: ast.AugAssign) -> None:
        context, target = self.context, node.target
        if isinstance(target, ast.Subscript):
            context.node = target
            place = self._place(target)
            old = indexing.read(context, place)
            context.node = node
            indexing.write(context, place, self.operate(node.op, old, self.evaluate(node.value)))
        else:
            value = self.operate(node.op, self.evaluate(target), self.evaluate(node.value))
            self._refuse_narrow_sum(target, ast.BinOp(target, node.op, node.value), value)
            self._assign(target, value)

    def _refuse_narrow_sum(self, target: ast.expr, source: ast.expr, value: Operand) -> None:
        """`s = 0`, then `s += x[j]` in a loop, would make `s` as narrow as `x`, which nobody means."""
        frame = self.context.frame
        if not (
            isinstance(target, ast.Name)
            and target.id in frame.weak_at_loop_entry
            and isinstance(value, Number)
        ):
            return
        old, type = kind_or_none(self.context, frame.variables.get(target.id, UNBOUND)), value.value.type
        if old and old.weak and type.bits in (8, 16) and _accumulates(source, target.id):
            start = "np.float32(0)" if type.is_float else "np.int32(0)"
            self.context.fail(
                f"{target.id} starts as a Python number, so adding {type} values makes it {type} too, and it "
                f"would soon overflow: start it as {start}"
            )

    def _loop(self, node: ast.For | ast.While) -> None:
        context = self.context
        context.node = node.iter if isinstance(node, ast.For) else node
        iteration = Iteration(context, self.evaluate(node.iter) if isinstance(node, ast.For) else None)

        def test(state: State) -> ir.Value:
            return iteration.goes_on(state) if isinstance(node, ast.For) else self.condition(node.test)

        def body(state: State) -> None:
            if isinstance(node, ast.For):
                context.note("item", state)
                self._assign(node.target, iteration.item(state))
            self.run(node.body)

        assigned = assigned_names([node.target if isinstance(node, ast.For) else node.test, *node.body])
        loops.loop(context, loops.LoopParts(iteration, assigned, test, body, lambda: self.run(node.orelse)))
        context.note("break")


def _accumulates(node: ast.expr, name: str) -> bool:
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult)):
        return False
    sides = node.left, node.right
    return any((isinstance(side, ast.Name) and side.id == name) or _accumulates(side, name) for side in sides)

"""Reads statements."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence

from polykern.compiler import ir
from polykern.compiler.frontend import assignment, computed, elements, indexing, loops, patterns, texts
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.expressions import OPERATORS, Expressions, unsupported
from polykern.compiler.frontend.iteration import Iteration, State, unpacked
from polykern.compiler.frontend.merging import branch
from polykern.compiler.frontend.names import assigned_names
from polykern.compiler.frontend.numbers import kind_or_none
from polykern.compiler.frontend.values import NONE, UNBOUND, Computed, Known, Operand, View, describe, is_none
from polykern.spec import FaultKind

MAX_INSTRUCTIONS = 30_000  # a statement counts as one too, since it may build none
_ASSIGNMENTS = ast.Assign, ast.AugAssign, ast.AnnAssign
_EXCEPTIONS: dict[type, FaultKind] = {
    ValueError: FaultKind.VALUE,
    IndexError: FaultKind.INDEX,
    OverflowError: FaultKind.OVERFLOW,
    ZeroDivisionError: FaultKind.ZERO_DIVISION,
    AssertionError: FaultKind.ASSERTION,
    TypeError: FaultKind.TYPE,
    RuntimeError: FaultKind.RUNTIME,
    NotImplementedError: FaultKind.NOT_IMPLEMENTED,
    Exception: FaultKind.OTHER,
}


class Statements(Expressions):
    """Runs statements on the current frame."""

    _has_list = False  # whether what is being assigned was written as a list

    def run(self, body: Sequence[ast.stmt]) -> None:
        context = self.context
        for statement in body:
            if context.builder.terminated:
                break
            context.node = statement
            context.note("statement")
            context.statements_read += 1
            if context.builder.count + context.statements_read > MAX_INSTRUCTIONS:
                context.fail(
                    f"the kernel is too large: with its helpers inlined it passes the limit of "
                    f"{MAX_INSTRUCTIONS} operations. Replace repeated calls by a loop, or split the kernel"
                )
            watched = context.frame.weak_at_loop_entry if isinstance(statement, _ASSIGNMENTS) else ()
            before = {name: context.frame.variables.get(name, UNBOUND) for name in watched}
            self._statement(statement)
            for name in sorted(before):
                _refuse_narrow_sum(context, name, before[name])

    def _statement(self, node: ast.stmt) -> None:
        context = self.context
        match node:
            case ast.Assign():
                if all(isinstance(target, ast.Subscript | ast.Attribute) for target in node.targets):
                    self.once(node.value, nested=True)
                elif not any(isinstance(target, ast.Name) for target in node.targets):
                    self.once(node.value, at_once=not node.targets[1:])
                value = self.evaluate(node.value)
                self._has_list = isinstance(node.value, ast.List | ast.ListComp) and not isinstance(
                    node.targets[0], ast.Tuple | ast.List
                )
                for target in node.targets:
                    self._assign(target, value)
                self._has_list = False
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
                if not sys.flags.optimize:
                    self._assert(node)
            case ast.FunctionDef() if not node.decorator_list:
                context.frame.variables[node.name] = self.closure(node)
            case ast.Raise(ast.Call(args=[ast.Constant(str() as message)])) if context.frame.is_library:
                context.fail(message)  # The library raises only for what is known when compiling.
            case ast.Raise():
                self._raise(node)
            case ast.Match():
                if part := patterns.unsupported_part(node):
                    context.node = ast.copy_location(ast.Pass(), part)
                    unsupported(context, part)
                self.run(patterns.as_branches(node))
            case ast.Pass():
                pass
            case _:
                unsupported(context, node)

    def _return(self, value: Operand) -> None:
        context = self.context
        if context.frame.caller is None and not context.frame.is_library and not is_none(value):
            context.fail("a kernel cannot return a value: store it in an array argument")
        context.frame.exits["return"].arrive(value)

    def _assert(self, node: ast.Assert) -> None:
        context, holds = self.context, self.condition(node.test)
        given = node.msg or ast.Constant(default_message(node))

        def check() -> None:
            message = texts.fault_message(context, self.evaluate(given))
            context.check(holds, FaultKind.ASSERTION, *message)

        if isinstance(given, ast.Constant):
            check()
        else:  # The message is evaluated only on failure.
            branch(context, holds, lambda: None, check)

    def _raise(self, node: ast.Raise) -> None:
        context, made = self.context, node.exc
        given = [*made.args, *made.keywords] if isinstance(made, ast.Call) else []
        if (
            not made
            or node.cause
            or given[1:]
            or any(isinstance(g, ast.keyword | ast.Starred) for g in given)
        ):
            context.fail('in a kernel, raise takes a class and at most a message: raise ValueError("why")')
        cls = self.evaluate(made.func if isinstance(made, ast.Call) else made)
        kind = next((kind for own, kind in _EXCEPTIONS.items() if cls[0] is own), None)
        if not (kind and isinstance(cls, Known)):
            names = ", ".join(own.__name__ for own in _EXCEPTIONS)
            context.fail(f"a kernel cannot raise {describe(cls)}: use one of {names}")
        written = message_of(node)
        message = self.evaluate(written) if written else Known(default_message(node))
        context.note("raise", kind)
        context.check(ir.FALSE, kind, *texts.fault_message(context, message))
        context.joins[-1].abandon()

    def _assign(self, target: ast.expr, value: Operand) -> None:
        context = self.context
        outer, context.node = context.node, target
        context.note("assign", value)
        match target:
            case ast.Name():
                context.frame.variables[target.id] = value
            case ast.Subscript() | ast.Attribute():
                place = self._place(target)
                if self._has_list and place.dtype.names:
                    context.fail("a list cannot be assigned to records: use a tuple")
                assignment.assign(context, place, value)
            case ast.Tuple() | ast.List():
                self._unpack(target.elts, value)
            case _:
                context.fail("only names and array elements can be assigned in kernels")
        context.node = outer

    def _place(self, target: ast.Subscript | ast.Attribute) -> View:
        context, owner = self.context, self.evaluate(target.value)
        if isinstance(target, ast.Attribute):
            if not (isinstance(owner, View) and target.attr in (owner.dtype.names or ())):
                context.fail("only names and array elements, or their fields, can be assigned in kernels")
            return elements.field(context, owner, target.attr)
        _refuse_computed(context, owner)
        if not isinstance(owner, View):
            context.fail(f"cannot assign to an item of {describe(owner)}: only arrays can be changed")
        return indexing.subscript(context, owner, self.indices(target.slice))

    def _unpack(self, targets: Sequence[ast.expr], value: Operand) -> None:
        context = self.context
        if any(isinstance(target, ast.Starred) for target in targets):
            context.fail("a starred target makes a list, which is not supported in kernels: slice the tuple")
        if kind_or_none(context, value):
            context.fail(f"cannot unpack {describe(value)}")
        items = unpacked(context, value, len(targets))
        if len(items) != len(targets):
            context.fail(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self._assign(target, item)

    def _update(self, node: ast.AugAssign) -> None:
        context, target = self.context, node.target
        if isinstance(target, ast.Subscript | ast.Attribute):
            context.node = target
            place = self._place(target)
            old = elements.read(context, place)
            context.node = node
            operand = self.evaluate(self.once(node.value, nested=True))
            assignment.update(context, place, operand, self.operate(node.op, old, operand))
        else:
            old = self.evaluate(target)
            _refuse_computed(context, old)
            is_array = computed.is_array(old)
            operand = self.evaluate(self.once(node.value, nested=True) if is_array else node.value)
            in_place = context.own_method(old, f"__i{OPERATORS[type(node.op)]}__", operand)
            if isinstance(old, View) and is_array:
                assignment.update(context, in_place := old, operand, self.operate(node.op, old, operand))
            self._assign(target, in_place or self.operate(node.op, old, operand))

    def _loop(self, node: ast.For | ast.While) -> None:
        context = self.context
        context.node = node.iter if isinstance(node, ast.For) else node
        iteration = Iteration(
            context, self.evaluate(self.once(node.iter)) if isinstance(node, ast.For) else None
        )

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


def message_of(node: ast.Assert | ast.Raise) -> ast.expr | None:
    if isinstance(node, ast.Assert):
        return node.msg
    return node.exc.args[0] if isinstance(node.exc, ast.Call) and node.exc.args else None


def default_message(node: ast.Assert | ast.Raise) -> str:
    return (
        f"assertion failed: {ast.unparse(node.test)}" if isinstance(node, ast.Assert) else ast.unparse(node)
    )


def _refuse_computed(context: Context, operand: Operand) -> None:
    if isinstance(operand, Computed):
        context.fail(
            "a computed array has no memory, and cannot be changed: compute a new one, or first store it in "
            "an argument or in np.zeros(length)"
        )


def _refuse_narrow_sum(context: Context, name: str, before: Operand) -> None:
    """`s = 0`, then `s += x[j]` in a loop, would make `s` as narrow as `x`, which nobody means."""
    after = context.frame.variables.get(name, UNBOUND)
    old, new = kind_or_none(context, before), kind_or_none(context, after)
    if old and new and old.weak and new.type.bits in (8, 16) and _is_term(context, before, after):
        start = "np.float32(0)" if new.type.is_float else "np.int32(0)"
        name = "the sum" if context.frame.is_library else name
        context.fail(
            f"{name} starts as a Python number, so adding {new.type} values makes it {new.type} too, and it "
            f"would soon overflow: start it as {start}"
        )


def _is_term(context: Context, term: Operand, total: Operand) -> bool:
    """Whether one number went into another through sums and products alone."""
    seen, pending = set(), [total]
    while pending:
        operand = pending.pop()
        if id(operand) not in seen:
            seen.add(id(operand))
            pending += context.terms.get(id(operand), ())
    return id(term) in seen

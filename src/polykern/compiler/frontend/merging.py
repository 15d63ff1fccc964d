"""Branches, and the places where their paths meet again and hand over their variables."""

from __future__ import annotations

from collections.abc import Callable

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.forms import flatten, merges_for, rebuild, types_of, unify
from polykern.compiler.frontend.values import (
    NONE,
    UNBOUND,
    Operand,
    Unusable,
)
from polykern.compiler.ir.nodes import insert_before

RESULT = ""
"""The name under which a path hands over an expression's value or a function's result."""


class Join:
    """`with Join(context) as join:` builds code in which every path ends with `join.arrive()`, or leaves
    for another join. Afterwards the frame's variables are the merged ones, and `result` the merged result.
    """

    def __init__(self, context: Context, *, keeps_variables: bool = True) -> None:
        self.context = context
        self.scope = ir.Scope()
        self.result: Operand = UNBOUND
        self._keeps_variables = keeps_variables
        self._before = dict(context.frame.variables) if keeps_variables else {}
        self._arrivals: dict[ir.Jump, dict[str, Operand]] = {}
        self._node = context.node
        self._nested = context.builder.nested()

    def arrive(self, result: Operand | None = None) -> None:
        """End the current path here, unless it has ended."""
        if not self.context.builder.terminated:
            variables = dict(self.context.frame.variables) if self._keeps_variables else {}
            if result is not None:
                variables[RESULT] = result
            self._arrivals[self.context.builder.jump(self.scope)] = variables

    def abandon(self) -> None:
        """End a path that has faulted. It arrives, so that control stays uniform, but has no say in types."""
        if not self.context.builder.terminated:
            self.context.builder.jump(self.scope)

    def __enter__(self) -> Join:
        self._body = self._nested.__enter__()
        self.context.joins.append(self)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._nested.__exit__(None, None, None)
        self.context.joins.pop()
        if error is None:
            self.context.node = self._node
            variables = self._merge()
            has_faulted = bool(self.scope.jumps) and self._arrivals.keys().isdisjoint(self.scope.jumps)
            self.result = NONE if has_faulted else variables.pop(RESULT, UNBOUND)
            if self._keeps_variables:
                self.context.frame.variables = variables
                if has_faulted:
                    self.context.joins[-1].abandon()

    def _merge(self) -> dict[str, Operand]:
        context, jumps = self.context, self.scope.jumps
        paths = [self._arrivals[jump] for jump in jumps if jump in self._arrivals]
        if not jumps or jumps == self._body[-1:]:
            context.builder.close(self.scope, self._body, [])
            return paths[0] if paths else self._before
        variables = {
            name: self._before.get(name, UNBOUND) for path in paths or [self._before] for name in path
        }
        forms = {
            name: unify(context, [path.get(name, UNBOUND) for path in paths])
            for name, before in variables.items()
            if any(path.get(name, UNBOUND) is not before for path in paths)
        }
        conversions: dict[ir.Statement, ir.Block] = {}
        for jump in jumps:
            if (path := self._arrivals.get(jump)) is None:
                jump.values = [ir.constant(type, 0) for form in forms.values() for type in types_of(form)]
                continue
            with context.builder.apart() as conversions[jump]:
                jump.values = [
                    v for name, form in forms.items() for v in flatten(context, form, path.get(name, UNBOUND))
                ]
        if any(conversions.values()):
            insert_before(self._body, conversions)
        results = iter(context.builder.close(self.scope, self._body, merges_for(list(forms.values()))))
        return variables | {name: rebuild(form, results) for name, form in forms.items()}


def branch(
    context: Context,
    condition: ir.Value,
    then: Callable[[], Operand | None],
    otherwise: Callable[[], Operand | None],
) -> Operand | None:
    """Run one of two pieces of code, and merge the variables and the results."""
    context.note("branch", condition)
    if condition.op == "constant":
        return then() if condition.data else otherwise()
    frame, arms = context.frame, []
    before = frame.variables
    with Join(context) as join:
        for arm in then, otherwise:
            frame.variables = dict(before)
            with context.builder.nested() as block:
                join.arrive(arm())
            arms.append(block)
        context.builder.branch(condition, *arms)
    context.note("merge", join.result)
    return join.result


def choose(
    context: Context, condition: ir.Value, then: Callable[[], Operand], otherwise: Callable[[], Operand]
) -> Operand:
    """The value of one of two expressions."""
    result = branch(context, condition, then, otherwise)
    assert result is not None
    if isinstance(result, Unusable):
        context.fail(f"this value {result.reason}")
    return result

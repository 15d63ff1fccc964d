"""Generator expressions that go straight into a built-in function. Each is read as a function with loops."""

from __future__ import annotations

import ast
import math
from typing import Any, TypeAlias

import numpy as np

from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.patterns import implied
from polykern.compiler.frontend.source import FunctionNode
from polykern.compiler.frontend.values import Known, Operand

Comprehension: TypeAlias = ast.GeneratorExp | ast.ListComp

# Each pattern has the parameters after the first iterable, the step for each item, and the end.
_Pattern: TypeAlias = tuple[str, str, str]
_REDUCED: dict[Any, _Pattern] = {
    sum: ("start=0", "start = start + ITEM", "return start"),
    any: ("", "if ITEM: return True", "return False"),
    all: ("", "if not ITEM: return False", "return True"),
}
_EXTREMES: dict[Any, _Pattern] = {
    function: (
        "start=False, seen=False",  # A Python bool takes the type of any number that it merges with.
        f"if True: item = ITEM; start, seen = {name}(start, item) if seen else item, True",
        f"if seen: return start\n raise ValueError('{name}() of no items')",
    )
    for function, name in ((min, "min"), (max, "max"))
}
_COLLECTED = ("start=()", "start = (*start, ITEM)", "return start")
_COLLECTORS = (tuple, min, max, math.prod, math.fsum)
_IMPLIED = {"min": min, "max": max, "ValueError": ValueError}
# These are names that no user's code can hold.
_PRIVATE = {"first": "the iterable", "start": "the total", "item": "the item", "seen": "any item"}


def is_reduced(function: FunctionNode) -> bool:
    """Whether a generator's function gives the call's result. If not, it gives a tuple of the items."""
    return vars(function)["pattern"] is not _COLLECTED


def is_taken_by(callee: Operand, node: Comprehension) -> bool:
    """A list comprehension does as well as a generator where the callee is sure to take every item."""
    takers = (sum, np.array) if isinstance(node, ast.ListComp) else _REDUCED
    return isinstance(callee, Known) and any(callee.object is f for f in (*takers, *_COLLECTORS))


def as_function(context: Context, callee: Operand, node: Comprehension, *, counts: bool) -> ast.FunctionDef:
    """A function of the first iterable. `counts` says that `min` and `max` may as well list the items."""
    assert isinstance(callee, Known)
    if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
        context.fail(":= in a generator expression is not supported in kernels: use a for loop")
    patterns = _REDUCED if counts else _REDUCED | _EXTREMES
    return _function(node, patterns.get(callee.object, _COLLECTED))


def as_tuple(node: Comprehension) -> ast.expr:
    """`tuple(node)`, which is kept on the node."""
    call = ast.copy_location(ast.Call(implied(tuple), [node], []), node)
    kept: ast.expr = vars(node).setdefault("as_tuple", ast.fix_missing_locations(call))
    return kept


def _function(node: Comprehension, pattern: _Pattern) -> ast.FunctionDef:
    """It is kept on the node, so that each reading of the generator meets the same tree."""
    made: dict[object, ast.FunctionDef] = vars(node).setdefault("functions", {})
    if pattern in made:
        return made[pattern]
    parameters, step, result = pattern
    function = ast.parse(f"def generator(first, {parameters}):\n {step}\n {result}").body[0]
    assert isinstance(function, ast.FunctionDef)
    _Filling(node).visit(function)
    statement = function.body[0]
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            statement = ast.copy_location(ast.If(test, [statement], []), test)
        source = clause.iter
        if clause is node.generators[0]:
            source = ast.copy_location(ast.Name(_PRIVATE["first"], ast.Load()), source)
        if pattern is _COLLECTED:  # Only a loop over a tuple is sure to be unrolled.
            source = ast.copy_location(ast.Tuple([ast.Starred(source, ast.Load())], ast.Load()), source)
        statement = ast.copy_location(ast.For(clause.target, source, [statement], []), node)
    function.name, function.body[0] = "<genexpr>", statement
    vars(function)["pattern"] = pattern
    return made.setdefault(pattern, function)


class _Filling(ast.NodeTransformer):
    """Places the generator's item in a pattern, and points the rest of that at the generator."""

    def __init__(self, generator: Comprehension) -> None:
        self._generator = generator

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Name):
            if node.id == "ITEM":
                return self._generator.elt
            if node.id in _IMPLIED:
                return ast.copy_location(implied(_IMPLIED[node.id]), self._generator)
            node.id = _PRIVATE[node.id]
        elif isinstance(node, ast.arg):
            node.arg = _PRIVATE[node.arg]
        return self.generic_visit(ast.copy_location(node, self._generator))

"""Generator expressions that go straight into a built-in function. Each is read as a function with loops."""

from __future__ import annotations

import ast
import math
from typing import Any, TypeAlias

import numpy as np

from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.values import Known, Operand

Comprehension: TypeAlias = ast.GeneratorExp | ast.ListComp

# For each function: the parameters after the first iterable, the step for each item, and the result.
_REDUCED: dict[Any, tuple[str, str, str]] = {
    sum: ("start=0", "start = start + ITEM", "start"),
    any: ("", "if ITEM: return True", "False"),
    all: ("", "if not ITEM: return False", "True"),
}
_COLLECTED = ("start=()", "start = (*start, ITEM)", "start")
_COLLECTORS = (tuple, min, max, math.prod, math.fsum)
_PRIVATE = {"first": "the iterable", "start": "the total"}  # names that no user's code can hold


def is_reduced(callee: Operand) -> bool:
    """Whether the generator's function gives the call's result. If not, it gives a tuple of the items."""
    return isinstance(callee, Known) and any(callee.object is function for function in _REDUCED)


def as_function(context: Context, callee: Operand, node: Comprehension) -> ast.FunctionDef | None:
    """A function of the generator's first iterable; None if the callee takes no generator.

    A list comprehension does as well, where the callee is sure to take every item.
    """
    takers = (sum, np.array) if isinstance(node, ast.ListComp) else _REDUCED
    if not (isinstance(callee, Known) and any(callee.object is f for f in (*takers, *_COLLECTORS))):
        return None
    if any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node)):
        context.fail(":= in a generator expression is not supported in kernels: use a for loop")
    return _function(node, _REDUCED.get(callee.object, _COLLECTED))


def _function(node: Comprehension, pattern: tuple[str, str, str]) -> ast.FunctionDef:
    """It is kept on the node, so that each reading of the generator meets the same tree."""
    made: dict[object, ast.FunctionDef] = vars(node).setdefault("functions", {})
    if pattern in made:
        return made[pattern]
    parameters, step, result = pattern
    function = ast.parse(f"def generator(first, {parameters}):\n {step}\n return {result}").body[0]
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
    return made.setdefault(pattern, function)


class _Filling(ast.NodeTransformer):
    """Places the generator's item in a pattern, and points the rest of that at the generator."""

    def __init__(self, generator: Comprehension) -> None:
        self._generator = generator

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Name):
            if node.id == "ITEM":
                return self._generator.elt
            node.id = _PRIVATE[node.id]
        elif isinstance(node, ast.arg):
            node.arg = _PRIVATE[node.arg]
        return self.generic_visit(ast.copy_location(node, self._generator))

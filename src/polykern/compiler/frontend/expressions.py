"""Reads expressions."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from polykern.compiler import ir
from polykern.compiler.frontend import (
    computed,
    generators,
    indexing,
    names,
    operators,
    texts,
    tiles,
)
from polykern.compiler.frontend.constants import lift, limit_items
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.indexing import Index
from polykern.compiler.frontend.iteration import is_counted, unpacked
from polykern.compiler.frontend.merging import choose
from polykern.compiler.frontend.numbers import kind_or_none, truth, unchecked
from polykern.compiler.frontend.patterns import Implied
from polykern.compiler.frontend.source import FunctionNode
from polykern.compiler.frontend.values import (
    NONE,
    AnyArray,
    Closure,
    Known,
    Number,
    Operand,
    Slice,
    Tile,
    Tuple,
    View,
    describe,
    is_none,
    weak,
)

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.MatMult: "matmul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.UAdd: "pos",
    ast.USub: "neg",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}

_UNSUPPORTED: dict[type[ast.AST], tuple[str, str]] = {
    ast.List: ("a list that is kept", "use a tuple"),
    ast.ListComp: ("a list comprehension", "use a for loop"),
    ast.GeneratorExp: ("a generator expression on its own", "wrap it in tuple(), or use a for loop"),
    ast.Dict: ("a dict", "use a NamedTuple"),
    ast.DictComp: ("a dict", "use a NamedTuple"),
    ast.Set: ("a set", "use a tuple"),
    ast.SetComp: ("a set", "use a tuple"),
    ast.Yield: ("yield", "return a tuple, or store into an array"),
    ast.YieldFrom: ("yield", "return a tuple, or store into an array"),
    ast.Try: ("try", "test the condition with if"),
    ast.With: ("with", "move it out of the kernel"),
    ast.MatchMapping: ("a mapping pattern", "match a NamedTuple"),
    ast.MatchStar: ("a starred name in a pattern", "write *_, and slice the tuple"),
    ast.NamedExpr: (":= in the guard of a case", "assign before the match"),
    ast.Global: ("global", "store the result in an array argument"),
    ast.Nonlocal: ("nonlocal", "return the new value"),
    ast.Import: ("import", "import at the top of the file"),
    ast.ImportFrom: ("import", "import at the top of the file"),
    ast.ClassDef: ("a class definition", "define a NamedTuple outside the kernel"),
    ast.Delete: ("del", "leave it out"),
}

# The functions that only go through their first argument, or through each, as all of NumPy's do.
_READ_FIRST = (enumerate, reversed, sum, min, max, any, all, len, tuple, math.prod, math.fsum)
_READ_EACH = (zip, math.dist)


def unsupported(context: Context, node: ast.AST) -> NoReturn:
    what, advice = _UNSUPPORTED.get(type(node), ("this syntax", "move it out of the kernel"))
    context.fail(f"{what} is not supported in kernels: {advice}")


def arity(callee: Operand, node: ast.Call) -> int | None:
    """In `Vector(*row)`, how long the row must be; None in any other call."""
    cls = callee.object if isinstance(callee, Known) and len(node.args) == 1 and not node.keywords else None
    is_fixed = isinstance(cls, type) and issubclass(cls, tuple) and getattr(cls, "_field_defaults", 0) == {}
    return len(getattr(cls, "_fields", ())) if is_fixed else None


Call = Callable[[Context, Operand, Sequence[Operand], Mapping[str, Operand]], Operand]


class Expressions:
    """Evaluates expressions in Python's order. Each leaves `context.node` at itself before it operates."""

    def __init__(self, context: Context, call: Call) -> None:
        self.context = context
        self._call = call
        self._as_tuples: set[ast.expr] = set()

    def once(self, node: ast.expr, *, nested: bool = False, at_once: bool = False) -> ast.expr:
        """Say that only an expression's items will be used. A list then differs in nothing from a tuple, and
        nor does a generator whose items are all taken `at_once`."""
        if isinstance(node, ast.ListComp) or (at_once and isinstance(node, ast.GeneratorExp)):
            self._as_tuples.add(node)
        if isinstance(node, ast.List):
            self._as_tuples.add(node)
            for item in node.elts if nested else ():
                self.once(item, nested=True)
        return node

    def evaluate(self, node: ast.expr) -> Operand:
        context = self.context
        outer, context.node = context.node, node
        result = self._evaluate(node)
        if isinstance(result, Tuple) and not isinstance(node, ast.Name):
            limit_items(context, result, lambda each: each.items if isinstance(each, Tuple) else ())
        context.note("value", result)
        if isinstance(result, Number) and result.value.type is ir.F64 and result.value.serial:
            context.locations.setdefault(result.value, context.location())
        context.node = outer
        return result

    def _evaluate(self, node: ast.expr) -> Operand:
        context = self.context
        match node:
            case Implied():
                return Known(node.object)
            case ast.Name():
                return names.look_up(context, node.id)
            case ast.Constant():
                return lift(context, node.value, "this constant")
            case ast.BinOp():
                left = self.evaluate(node.left)
                right = self.once(node.right, nested=True) if computed.is_array(left) else node.right
                return self.operate(node.op, left, self.evaluate(right))
            case ast.Attribute():
                return names.attribute(context, self.evaluate(node.value), node.attr)
            case ast.Subscript():
                return self._subscript(self.evaluate(node.value), node.slice)
            case ast.Call():
                return self._invoke(self.evaluate(node.func), node)
            case ast.JoinedStr():
                return texts.joined(context, [self.evaluate(part) for part in node.values])
            case ast.FormattedValue():
                value = self.evaluate(node.value)
                specification = self.evaluate(node.format_spec) if node.format_spec else Known("")
                return texts.field(context, value, node.conversion, specification)
            case ast.UnaryOp(ast.Not()):
                return weak(self.condition(node))
            case ast.UnaryOp():
                return operators.unary(context, OPERATORS[type(node.op)], self.evaluate(node.operand))
            case ast.Compare():
                return self._chain(self.evaluate(node.left), node.ops, node.comparators)
            case ast.BoolOp():
                return self._short_circuit(node.op, node.values, self.evaluate)
            case ast.IfExp():
                test = self.condition(node.test)
                return choose(
                    context, test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse)
                )
            case ast.Tuple():
                return Tuple(self._spread(node.elts))
            case ast.List() | ast.Set() if node in self._as_tuples:
                return Tuple(self._spread(node.elts))
            case ast.ListComp() | ast.GeneratorExp() if node in self._as_tuples:
                return self.evaluate(generators.as_tuple(node))
            case ast.Slice():
                return Slice(
                    *(self.evaluate(end) if end else NONE for end in (node.lower, node.upper, node.step))
                )
            case ast.NamedExpr():
                value = self.evaluate(node.value)
                context.frame.variables[node.target.id] = value
                return value
            case ast.Lambda():
                return self.closure(node)
        unsupported(context, node)

    def operate(self, op: ast.operator, left: Operand, right: Operand) -> Operand:
        return operators.binary(self.context, OPERATORS[type(op)], left, right)

    def condition(self, node: ast.expr) -> ir.Value:
        """An expression's truth. The operands of `and` and `or` then need no common type."""
        context = self.context
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return context.builder.not_(self.condition(node.operand))
        outer, context.node = context.node, node
        if isinstance(node, ast.BoolOp):
            result = truth(
                context, self._short_circuit(node.op, node.values, lambda n: weak(self.condition(n)))
            )
        else:
            result = truth(context, self.evaluate(node))
        context.node = outer
        return result

    def closure(self, node: FunctionNode) -> Closure:
        arguments = node.args
        positional = [*arguments.posonlyargs, *arguments.args]
        pairs = [
            *zip(positional[len(positional) - len(arguments.defaults) :], arguments.defaults, strict=True),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        return Closure(
            node, self.context.frame, {p.arg: self.evaluate(default) for p, default in pairs if default}
        )

    def indices(self, node: ast.expr) -> list[Index]:
        indices: list[Index] = []
        for entry in node.elts if isinstance(node, ast.Tuple) else [node]:
            operands = self._spread([entry])
            if entry is node and isinstance(operands[0], Tuple):
                operands = operands[0].items
            indices += (Index(operand, indexing.is_negative_literal(entry)) for operand in operands)
        return indices

    def _invoke(self, callee: Operand, node: ast.Call) -> Operand:
        context = self.context
        match node.args:
            case [ast.GeneratorExp() | ast.ListComp() as first, *rest] if generators.is_taken_by(
                callee, first
            ):
                clause, *inner = first.generators
                source, others = self.evaluate(self.once(clause.iter)), self._spread(rest)
                keywords = self._keywords(node)
                if callee == Known(sum) and list(keywords) == ["start"]:
                    others, keywords = (*others, *keywords.values()), {}
                counts = bool(others or keywords) or (is_counted(source) and not (clause.ifs or inner))
                function = generators.as_function(context, callee, first, counts=counts)
                if generators.is_reduced(function):
                    return self._call(context, self.closure(function), (source, *others), keywords)
                items = self._call(context, self.closure(function), (source,), {})
                return self._call(context, callee, (items, *others), keywords)
        if isinstance(callee, Known) and any(isinstance(argument, ast.List) for argument in node.args):
            is_numpys = (
                isinstance(callee.object, np.ufunc)
                or str(getattr(callee.object, "__module__", "")).split(".")[0] == "numpy"
            )
            reads_each = is_numpys or any(callee.object is f for f in _READ_EACH)
            for argument in node.args[: None if reads_each else any(callee.object is f for f in _READ_FIRST)]:
                self.once(argument, nested=is_numpys)
        return self._call(context, callee, self._spread(node.args, arity(callee, node)), self._keywords(node))

    def _subscript(self, owner: Operand, index: ast.expr) -> Operand:
        context = self.context
        if isinstance(owner, AnyArray):
            indices = self.indices(index)
            if isinstance(owner, View) and any(map(indexing.is_ellipsis, indices)):
                return indexing.subscript(context, owner, indices)
            return computed.part(context, owner, lambda view: indexing.subscript(context, view, indices))
        if isinstance(owner, Tuple):
            position = Index(self.evaluate(index), indexing.is_negative_literal(index))
            own = context.own_method(owner, "__getitem__", position.operand)
            return own or indexing.tuple_item(context, owner, position)
        if isinstance(owner, Tile):
            return tiles.subscript(context, owner, self.indices(index))
        context.fail(f"{describe(owner)} cannot be indexed")

    def _spread(self, nodes: Sequence[ast.expr], count: int | None = None) -> tuple[Operand, ...]:
        operands: list[Operand] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                operands += unpacked(self.context, self.evaluate(self.once(node.value, at_once=True)), count)
            else:
                operands.append(self.evaluate(node))
        return tuple(operands)

    def _keywords(self, node: ast.Call) -> dict[str, Operand]:
        if any(keyword.arg is None for keyword in node.keywords):
            self.context.fail("** in a call is not supported in kernels: name each argument")
        return {keyword.arg or "": self.evaluate(keyword.value) for keyword in node.keywords}

    def _short_circuit(
        self, op: ast.boolop, nodes: Sequence[ast.expr], evaluate: Callable[[ast.expr], Operand]
    ) -> Operand:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        return self._unless_decided(
            first, isinstance(op, ast.Or), lambda: self._short_circuit(op, nodes[1:], evaluate)
        )

    def _unless_decided(self, first: Operand, deciding: bool, rest: Callable[[], Operand]) -> Operand:
        """`first` if its truth is the deciding one, else the rest."""
        context = self.context
        test, kind = truth(context, first), kind_or_none(context, first)
        if kind and kind.type is ir.BOOL:
            first = kind.number(unchecked(context, Known(deciding), ir.BOOL))
        return choose(context, test if deciding else context.builder.not_(test), lambda: first, rest)

    def _chain(self, left: Operand, ops: Sequence[ast.cmpop], nodes: Sequence[ast.expr]) -> Operand:
        if (
            isinstance(ops[0], ast.In | ast.NotIn)
            and isinstance(nodes[0], ast.List | ast.Set)
            and not ops[1:]
        ):
            self._as_tuples.add(nodes[0])
        right = self.evaluate(nodes[0])
        first = self._compare(ops[0], left, right)
        return (
            self._unless_decided(first, False, lambda: self._chain(right, ops[1:], nodes[1:]))
            if ops[1:]
            else first
        )

    def _compare(self, op: ast.cmpop, left: Operand, right: Operand) -> Operand:
        context = self.context
        if isinstance(op, ast.In | ast.NotIn):
            found = operators.contains(context, right, left)
            return weak(found if isinstance(op, ast.In) else context.builder.not_(found))
        if not isinstance(op, ast.Is | ast.IsNot):
            return operators.compare(context, OPERATORS[type(op)], left, right)
        if isinstance(left, Known) and isinstance(right, Known):
            return Known((left.object is right.object) == isinstance(op, ast.Is))
        if not (is_none(left) or is_none(right)):
            context.fail("`is` compares only with None in kernels: use ==")
        return Known(isinstance(op, ast.IsNot))

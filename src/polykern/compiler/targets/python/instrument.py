"""Copies a function's syntax tree with its operations and merges turned into calls of hooks.

The copy keeps the function's names, globals and positions. It reaches the hooks through its code's constants,
so that a debugger shows no variable but the user's.
"""

from __future__ import annotations

import ast
import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, TypeVar

from polykern.compiler.frontend.generators import Comprehension, as_tuple, is_reduced
from polykern.compiler.frontend.patterns import Implied, as_branches
from polykern.compiler.frontend.source import FunctionNode, Source
from polykern.compiler.frontend.statements import message_of
from polykern.compiler.frontend.values import Known, Tuple
from polykern.compiler.targets.python import replay
from polykern.compiler.targets.python.hooks import HOOKS, Step
from polykern.compiler.targets.python.instances import Point, Reading

Node = TypeVar("Node", bound=ast.AST)

_POSITION = ("lineno", "col_offset", "end_lineno", "end_col_offset")


def instrument(reading: Reading) -> dict[FunctionType, FunctionType]:
    """The kernel and each of its helpers, instrumented."""
    copier = _Copier(reading)
    sources = {instance.frame.function: instance.frame.source for instance in reading.instances}
    return {function: copier.function(function, source) for function, source in sources.items()}


def _with(node: Node, **fields: object) -> Node:
    """The frontend shares the original tree, so it is never changed."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _placed(node: Node, like: ast.AST | None) -> Node:
    """Give new syntax a position. With none, it belongs to no line, and debuggers do not stop at it."""
    if not hasattr(node, "lineno"):
        vars(node).update({name: getattr(like, name, -1) for name in _POSITION})
        if isinstance(node, ast.Attribute):  # CPython moves a method's call to the last line of its name
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
        for child in ast.iter_child_nodes(node):
            _placed(child, like) if child._fields else None
    return node


def _inputs(node: ast.expr) -> list[ast.expr]:
    """The expressions on whose values an operation works."""
    if not isinstance(node, ast.Subscript):
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    entries = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return [node.value, *(entry.value if isinstance(entry, ast.Starred) else entry for entry in entries)]


class _Copier:
    def __init__(self, reading: Reading) -> None:
        self._instances = reading.by_node()
        self._objects: dict[str, object] = {}
        self._generators: dict[object, FunctionNode] = {}
        self._loops: list[ast.stmt] = []
        self._merged: dict[Point, set[str]] = defaultdict(set)
        for instance in reading.instances:
            for point, merge in instance.merges.items():
                self._merged[point].update(merge.variables)

    def function(self, function: FunctionType, source: Source) -> FunctionType:
        original = function.__code__
        code = self._compiled(self._definition(source.node), original).replace(
            co_qualname=original.co_qualname
        )
        cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
        result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        result.__kwdefaults__ = function.__kwdefaults__
        return result

    def _compiled(self, node: FunctionNode, like: CodeType) -> CodeType:
        """The definition is compiled inside another, which supplies its free variables and is never run."""
        module = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
        body: list[ast.stmt] = [_placed(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node]
        if isinstance(node, ast.FunctionDef) and node.name not in like.co_freevars:
            body.insert(0, _placed(ast.Global([node.name]), node))
        module.body = [_with(module.body[0], body=body)]
        code = compile(module, like.co_filename, "exec", dont_inherit=True)
        for _ in range(2):
            code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
        linked: CodeType = self._linked(code)
        return linked

    def _linked(self, constant: Any) -> Any:
        if isinstance(constant, CodeType):
            if marks := [each for each in constant.co_consts if each in self._generators]:
                return self._compiled(self._generators[marks[0]], constant)
            return constant.replace(co_consts=self._linked(constant.co_consts))
        if type(constant) is tuple:
            return tuple(map(self._linked, constant))
        return self._objects.get(constant, constant) if isinstance(constant, str) else constant

    def _object(self, value: object) -> ast.Constant:
        """A string that `_linked` replaces."""
        self._objects[name := f"\0polykern {id(value)}"] = value
        return ast.Constant(name)

    def _hook(self, name: str, *arguments: object, keywords: Sequence[ast.keyword] = ()) -> ast.Call:
        given = [each if isinstance(each, ast.expr) else self._object(each) for each in arguments]
        return ast.Call(ast.Attribute(self._object(HOOKS), name, ast.Load()), given, list(keywords))

    def _operate(self, step: Step, inputs: Sequence[ast.expr]) -> ast.Call:
        return self._hook("operate", step, *map(self._expression, inputs))

    def _is_always(self, node: ast.AST, event: str, test: Callable[[Any], bool]) -> bool:
        return all(test(instance.notes[node].get(event)) for instance in self._instances[node])

    def _definition(self, node: FunctionNode) -> FunctionNode:
        def bare(parameter: ast.arg | None) -> ast.arg | None:
            return parameter and _with(parameter, annotation=None)

        def default(value: ast.expr | None) -> ast.expr | None:
            return value and self._expression(value)

        old = node.args
        parameters = _with(
            old,
            **{name: list(map(bare, getattr(old, name))) for name in ("posonlyargs", "args", "kwonlyargs")},
            **{name: list(map(default, getattr(old, name))) for name in ("defaults", "kw_defaults")},
            vararg=bare(old.vararg),
        )
        if isinstance(node, ast.Lambda):
            return _with(node, args=parameters, body=self._expression(node.body))
        return _with(node, args=parameters, body=self._block(node.body), returns=None, type_params=[])

    # Merges

    def _merge(self, point: Point) -> list[ast.expr]:
        """An expression that converts the variables, if any may need it."""
        merges = ast.Attribute(self._object(HOOKS), "merges", ast.Load())
        return [ast.Subscript(merges, self._object(point), ast.Load())] if self._merged.get(point) else []

    def _merge_statements(self, like: ast.AST | None, *points: Point) -> list[ast.stmt]:
        return [_placed(ast.Expr(each), like) for point in points for each in self._merge(point)]

    def _joined(self, point: Point, value: ast.expr, *, is_condition: bool = False) -> ast.expr:
        variables = self._merge(point)
        if is_condition or point not in self._merged:
            return self._hook("first", value, *variables) if variables else value
        return self._hook("merged", point, value, *variables)

    # Statements

    def _block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        """What the frontend never read cannot run, and stays as it is."""
        return [
            _placed(new, old)
            for old in body
            for new in (self._statement(old) if self._instances[old] else [old])
        ]

    def _statement(self, node: ast.stmt) -> Iterator[ast.stmt]:
        match node:
            case ast.Assign():
                yield self._assignment(node.targets, self._expression(node.value))
            case ast.AnnAssign(target, value=ast.expr() as value):
                yield self._assignment([target], self._expression(value))
            case ast.AnnAssign(ast.Name()):
                yield node
            case ast.AnnAssign():
                yield ast.Pass()
            case ast.AugAssign(ast.Name() as target):
                inputs = [_with(target, ctx=ast.Load()), node.value]
                yield ast.Assign(
                    [target], self._operate(Step(node, replay.update_name, node, target), inputs)
                )
            case ast.AugAssign(target):
                inputs = _inputs(target)
                step = Step(node, replay.expression, target, inputs)
                old = _placed(self._hook("fetch", step, *map(self._expression, inputs)), target)
                step = Step(node, replay.update, node, inputs)
                yield ast.Expr(self._hook("update", step, old, self._expression(node.value)))
            case ast.If():
                test, body, otherwise = (
                    self._condition(node.test),
                    self._block(node.body),
                    self._block(node.orelse),
                )
                yield _with(node, test=test, body=body, orelse=otherwise)
                yield from self._merge_statements(None, (node, 0))
            case ast.For() | ast.While():
                yield from self._loop(node)
            case ast.Continue():
                yield from self._merge_statements(
                    node, (self._loops[-1], "continue"), (self._loops[-1], "repeat")
                )
                yield node
            case ast.Return(ast.expr() as value) | ast.Expr(value):
                yield _with(node, value=self._expression(value))
            case ast.Assert() if not sys.flags.optimize:
                yield ast.If(ast.UnaryOp(ast.Not(), self._condition(node.test)), [self._failure(node)], [])
            case ast.Raise():
                yield self._failure(node)
            case ast.Match():
                yield from self._block(as_branches(node))
            case ast.FunctionDef():
                yield self._definition(node)  # type: ignore[misc]
            case _:
                yield node

    def _failure(self, node: ast.Assert | ast.Raise) -> ast.stmt:
        message = message_of(node)
        return ast.Expr(self._operate(Step(node, replay.failure, node), [message] if message else []))

    def _assignment(self, targets: Sequence[ast.expr], value: ast.expr) -> ast.stmt:
        new = list(map(self._target, targets))
        if not any(isinstance(target, ast.Tuple | ast.List) for target in targets):
            return ast.Assign(new, value)
        step = Step(targets[0], replay.unpacking, targets)
        return ast.Assign([ast.Tuple(new, ast.Store())], self._hook("operate", step, value))

    def _target(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name):
            return node
        if isinstance(node, ast.Tuple | ast.List):
            return _with(node, elts=list(map(self._target, node.elts)))
        inputs = _inputs(node)
        key = [self._object(Step(node, replay.store, node, inputs)), *map(self._expression, inputs)]
        stores = ast.Attribute(self._object(HOOKS), "stores", ast.Load())
        return _placed(ast.Subscript(stores, ast.Tuple(key, ast.Load()), ast.Store()), node)

    def _loop(self, node: ast.For | ast.While) -> Iterator[ast.stmt]:
        self._loops.append(node)
        body = self._block(node.body) + self._merge_statements(None, (node, "continue"), (node, "repeat"))
        self._loops.pop()
        new = _with(node, body=body, orelse=self._block(node.orelse))
        if isinstance(node, ast.While):
            yield from self._merge_statements(node, (node, "entry"))
            yield _with(new, test=self._condition(node.test))
        else:
            items = self._hook("iterate", node, self._expression(node.iter), *self._merge((node, "entry")))
            yield _with(new, target=self._target(node.target), iter=_placed(items, node.iter))
        yield from self._merge_statements(None, (node, "break"))

    # Expressions

    def _expression(self, node: ast.expr) -> ast.expr:
        return _placed(self._copy(node), node) if self._instances[node] else node

    def _copy(self, node: ast.expr) -> ast.expr:
        match node:
            case Implied():
                return self._object(node.object)
            case ast.Name() | ast.Constant():
                return node
            case ast.Attribute(owner) if self._is_always(owner, "value", lambda o: isinstance(o, Known)):
                return _with(node, value=self._expression(owner))
            case ast.Call():
                return self._call(node)
            case ast.UnaryOp(ast.Not()):
                return self._condition(node)
            case ast.Compare():
                return self._chain(node, 0, self._expression(node.left))
            case ast.BoolOp():
                return self._short_circuit(node, 0, is_condition=False)
            case ast.IfExp():
                arms = map(self._expression, (node.body, node.orelse))
                return self._joined((node, 0), ast.IfExp(self._condition(node.test), *arms))
            case ast.Tuple() | ast.List() | ast.Set():
                return ast.Tuple(self._spread(node, node.elts), ast.Load())
            case ast.ListComp() | ast.GeneratorExp():
                return self._expression(as_tuple(node))
            case ast.Slice():
                return ast.Slice(
                    *(end and self._expression(end) for end in (node.lower, node.upper, node.step))
                )
            case ast.NamedExpr():
                return _with(node, value=self._expression(node.value))
            case ast.Lambda():
                return self._definition(node)  # type: ignore[return-value]
        return self._operate(Step(node, replay.expression, node, _inputs(node)), _inputs(node))

    def _condition(self, node: ast.expr) -> ast.expr:
        """Truth is CPython's to decide, unless a tuple's class may."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _with(node, operand=self._condition(node.operand))
        if isinstance(node, ast.BoolOp):
            return _placed(self._short_circuit(node, 0, is_condition=True), node)
        if self._may_be_tuple(node):
            return _placed(self._operate(Step(node, replay.truth, node, node), [node]), node)
        return self._expression(node)

    def _may_be_tuple(self, node: ast.expr) -> bool:
        return not self._is_always(node, "value", lambda operand: not isinstance(operand, Tuple))

    def _short_circuit(self, node: ast.BoolOp, position: int, *, is_condition: bool) -> ast.expr:
        first = (self._condition if is_condition else self._expression)(node.values[position])
        if position == len(node.values) - 1:
            return first
        rest = self._short_circuit(node, position + 1, is_condition=is_condition)
        both: ast.expr = ast.BoolOp(node.op, [first, rest])
        if not is_condition and self._may_be_tuple(given := node.values[position]):
            test, kept = (
                self._hook("decide", Step(given, replay.truth, node, given), first),
                self._hook("kept"),
            )
            both = ast.IfExp(test, kept, rest) if isinstance(node.op, ast.Or) else ast.IfExp(test, rest, kept)
        return self._joined((node, position), both, is_condition=is_condition)

    def _chain(self, node: ast.Compare, link: int, left: ast.expr) -> ast.expr:
        step, right = Step(node, replay.comparison, node, link), self._expression(node.comparators[link])
        if link == len(node.ops) - 1:
            return self._hook("operate", step, left, right)
        first = self._hook("decide", step, left, right)
        rest = self._chain(node, link + 1, self._hook("kept"))
        return self._joined((node, link), ast.BoolOp(ast.And(), [first, rest]))

    def _spread(self, node: ast.expr, entries: Sequence[ast.expr]) -> list[ast.expr]:
        def items(starred: ast.Starred) -> ast.expr:
            step = Step(node, replay.items, node, starred.value)
            return _placed(ast.Starred(self._operate(step, [starred.value]), ast.Load()), node)

        return [items(each) if isinstance(each, ast.Starred) else self._expression(each) for each in entries]

    def _call(self, node: ast.Call) -> ast.expr:
        """A helper is called straight from its caller's frame, which is then the next one up."""
        function, step = self._expression(node.func), Step(node, replay.call, node)
        if self._is_always(node.func, "value", lambda o: isinstance(o, Known) and o.object is breakpoint):
            return _with(node, func=function)
        keywords = [_with(keyword, value=self._expression(keyword.value)) for keyword in node.keywords]
        if node.args and isinstance(node.args[0], Comprehension):
            return self._call_on_generator(node, node.args[0], function, keywords)
        given = self._spread(node, node.args)
        if not any(instance.helper(node) for instance in self._instances[node]):
            return self._hook("operate", step, function, *given, keywords=keywords)
        return self._enter(step, self._hook("callee", step, function), given, keywords)

    def _enter(
        self, step: Step, function: ast.expr, given: list[ast.expr], keywords: Sequence[ast.keyword] = ()
    ) -> ast.expr:
        last = ast.keyword(None, self._hook("enter", step))
        return self._hook("leave", step, ast.Call(function, given, [*keywords, last]))

    def _call_on_generator(
        self, node: ast.Call, generator: Comprehension, callee: ast.expr, keywords: list[ast.keyword]
    ) -> ast.expr:
        """The frontend reads a generator as a function, and which one depends on the callee."""
        step, (clause, *others) = Step(node, replay.call, node, 1), generator.generators
        source, rest = self._expression(clause.iter), self._spread(node, node.args[1:])
        result = None
        for definition in dict.fromkeys(each.entered[node][0].frame.node for each in self._instances[node]):
            # An expression can hold no `def`. This lambda captures the same variables, and gets its code.
            mark = self._object(definition)
            self._generators[mark.value] = self._definition(definition)
            body = _with(generator, generators=[_with(clause, iter=_placed(mark, generator)), *others])
            function = ast.Lambda(definition.args, body)
            if is_reduced(definition):
                call = self._enter(step, function, [source, *rest, *(keyword.value for keyword in keywords)])
            else:
                items = self._enter(step, function, [source])
                call = self._hook("operate", step, callee, items, *rest, keywords=keywords)
            result = ast.IfExp(self._hook("enters", step, definition), call, result) if result else call
        assert result
        return result

"""Has the frontend read one operation again, on operands that a running kernel supplies.

Each public function gives a Python function of the work-item and those operands.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from polykern.compiler import ir
from polykern.compiler.analysis.demand import EXACT
from polykern.compiler.frontend import calls
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.iteration import Iteration, items_of
from polykern.compiler.frontend.merging import flatten, rebuild, unify
from polykern.compiler.frontend.source import is_fixed
from polykern.compiler.frontend.statements import Statements
from polykern.compiler.frontend.tracing import launch_arguments
from polykern.compiler.frontend.values import NONE, Known, LargeInt, Number, Operand, Tuple, weak
from polykern.compiler.targets.python.emitter import Emitter
from polykern.compiler.targets.python.instances import Instance
from polykern.compiler.targets.python.operands import Operands
from polykern.errors import Location

Operation: TypeAlias = Callable[..., Any]

_PYTHON_TYPES = {bool: ir.BOOL, int: ir.I64, float: ir.F64}


class _Replay(Statements):
    """Takes the values of the `inputs` from the function's parameters, and evaluates whatever else it meets."""

    def __init__(self, instance: Instance, node: ast.AST, inputs: Sequence[ast.expr] = ()) -> None:
        trace = instance.reading.trace
        super().__init__(Context(trace.signature, trace.options, self._call_method), calls.call)
        frame = copy.copy(instance.frame)
        frame.variables = {}
        self.context.frames.append(frame)
        self.context.node = self._node = node
        self.overflows = set(instance.overflows)
        self._instance = instance
        self._emitter = Emitter(self._location, self.overflows)
        self._operands = Operands(self._emitter)
        self._parameters: list[str] = []
        self._methods = iter(instance.calls.get(node, ()))
        self._custom: dict[ir.Value, Callable[[], str]] = {}
        self._given = {each: self.parameter(instance.notes[each]["value"]) for each in inputs}

    def parameter(self, operand: Operand) -> Operand:
        self._parameters.append(f"a{len(self._parameters)}")
        return self._operands.take(operand, self._parameters[-1])

    def evaluate(self, node: ast.expr) -> Operand:
        return self._given[node] if node in self._given else super().evaluate(node)

    def finish(self, result: Operand | None = None) -> Operation:
        races = self._instance.races.get(self._location(), ()) if self._instance.races else ()
        checks = [value for check in races for value in (check.args[0], check) if value.serial]
        stores = any(value.op == "store" for value in ir.instructions(self.context.builder.block))
        self._emitter.block([*checks * stores, *self.context.builder.block], self._custom)
        return self._emitter.function(self._parameters, lambda: self._operands.give(result or NONE))

    def _location(self) -> Location:
        self.context.node = self._node
        return self.context.location()

    def _call_method(self, context: Context, callee: Operand, arguments: Sequence[Operand]) -> Operand:
        """An operator or a property that the user has defined runs as a call, which can be stepped into."""
        if isinstance(callee, Known) and is_fixed(callee.object.__module__):
            return calls.call(context, callee, arguments)
        from polykern.compiler.targets.python.hooks import invoke

        entered, call = next(self._methods), ir.Value("call", ir.VOID)
        assert entered.returned and entered.returned.result
        name, constant = self._emitter.spell(call), self._emitter.constant
        context.builder.block.append(call)
        self._custom[call] = lambda: (
            f"{name} = {constant(invoke)}(item, {constant(entered)}, {', '.join(map(self._operands.give, arguments))})"
        )
        return self._operands.take(entered.returned.result, name)


class _Unpacking(_Replay):
    """Leaves the assignments themselves to CPython."""

    def shaped(self, target: ast.expr, value: Operand) -> Operand:
        """The value, as tuples that are nested as the target is."""
        self._found: list[Operand] = []
        self._assign(target, value)
        return self._found[0]

    def _assign(self, target: ast.expr, value: Operand) -> None:
        outer, self._found = self._found, []
        if isinstance(target, ast.Tuple | ast.List):
            super()._assign(target, value)
            value = Tuple(tuple(self._found))
        self._found = [*outer, value]


def arguments(root: Instance) -> Operation:
    replay = _Replay(root, root.frame.node)
    return replay.finish(Tuple(tuple(launch_arguments(replay.context, root.reading.trace.parameters))))


def expression(instance: Instance, node: ast.expr, inputs: Sequence[ast.expr]) -> Operation:
    replay = _Replay(instance, node, inputs)
    return replay.finish(replay.evaluate(node))


def comparison(instance: Instance, node: ast.Compare, link: int) -> Operation:
    inputs = [node.left, *node.comparators][link : link + 2]
    replay = _Replay(instance, node, inputs)
    return replay.finish(replay._compare(node.ops[link], *map(replay.evaluate, inputs)))


def call(instance: Instance, node: ast.Call) -> Operation:
    """It takes the callee, the positional arguments and then the values of the keywords."""
    callee, positional, keywords = instance.notes[node]["call"]
    replay = _Replay(instance, node)
    callee, *positional = map(replay.parameter, (callee, *positional))
    keywords = {name: replay.parameter(operand) for name, operand in keywords.items()}
    return replay.finish(calls.call(replay.context, callee, positional, keywords))


def items(instance: Instance, node: ast.expr, starred: ast.expr) -> Operation:
    replay = _Replay(instance, node, [starred])
    return replay.finish(Tuple(items_of(replay.context, replay.evaluate(starred))))


def store(instance: Instance, target: ast.expr, inputs: Sequence[ast.expr]) -> Operation:
    replay = _Replay(instance, target, inputs)
    replay._assign(target, replay.parameter(instance.notes[target]["assign"]))
    return replay.finish()


def update(instance: Instance, node: ast.AugAssign, inputs: Sequence[ast.expr]) -> Operation:
    """It takes the inputs of the target, the target's value as it was read earlier, and the right side."""

    class Update(_Replay):
        def operate(self, op: ast.operator, left: Operand, right: Operand) -> Operand:
            return super().operate(op, self.parameter(left), right)

    if isinstance(node.target, ast.Name):
        replay = _Replay(instance, node, [node.target, node.value])
        return replay.finish(replay.operate(node.op, *map(replay.evaluate, (node.target, node.value))))
    replay = Update(instance, node, [*inputs, node.value])
    replay._update(node)
    return replay.finish()


def unpacking(instance: Instance, targets: Sequence[ast.expr]) -> Operation:
    """Gives a tuple with one value for each target."""
    replay = _Unpacking(instance, targets[0])
    value = replay.parameter(instance.notes[targets[0]]["assign"])
    return replay.finish(Tuple(tuple(replay.shaped(target, value) for target in targets)))


def failure(instance: Instance, node: ast.Assert, inputs: Sequence[ast.expr]) -> Operation:
    class Failure(_Replay):
        def condition(self, node: ast.expr) -> ir.Value:
            return ir.FALSE

    replay = Failure(instance, node, inputs)
    replay._assert(node)
    return replay.finish()


def item(outer: Instance, trip: Instance, node: ast.For) -> Operation:
    """It takes the iterable and its counters."""
    replay = _Unpacking(trip, node.iter)
    iteration = Iteration(replay.context, replay.parameter(outer.notes[node.iter]["value"]))
    counters = replay.parameter(Tuple(tuple(map(Number, trip.notes[node]["item"]))))
    return replay.finish(replay.shaped(node.target, iteration.item(list(values_in(counters)))))


def conversion(instance: Instance, node: ast.AST, sample: Any, merged: Operand) -> Operation:
    """From a number like `sample` to the type of a merged operand."""
    replay = _Replay(instance, node)
    context = replay.context
    if isinstance(sample, np.generic):
        source: Operand = Number(ir.Value("merge", context.type_of(sample.dtype)))
    elif isinstance(sample, int) and not ir.I64.holds(sample, sample):
        source = LargeInt(ir.Value("merge", ir.U64), ir.Value("merge", ir.BOOL))
    else:
        type = next(type for cls, type in _PYTHON_TYPES.items() if isinstance(sample, cls))
        source = weak(ir.Value("merge", type))
    form = unify(context, [merged], may_change=True)
    result = rebuild(form, iter(flatten(context, form, replay.parameter(source))))
    if any(instance.reading.demand.get(value, 0) == EXACT or not value.serial for value in values_in(merged)):
        replay.overflows.update(v.data for v in ir.instructions(context.builder.block) if v.op == "checked")
    return replay.finish(result)


def values_in(part: object) -> Iterator[ir.Value]:
    """The IR's values in an operand."""
    if isinstance(part, ir.Value):
        yield part
    elif isinstance(part, tuple) and not isinstance(part, Known):
        for inner in part:
            yield from values_in(inner)

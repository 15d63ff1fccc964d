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
from polykern.compiler.analysis.demand import EXACT, demanded_bits
from polykern.compiler.frontend import calls, numbers
from polykern.compiler.frontend.context import Context, Frame
from polykern.compiler.frontend.dtypes import COMPLEX
from polykern.compiler.frontend.expressions import arity
from polykern.compiler.frontend.forms import flatten, merges_for, rebuild, unify
from polykern.compiler.frontend.iteration import Iteration, unpacked
from polykern.compiler.frontend.numbers import LARGE_INT, Kind
from polykern.compiler.frontend.statements import Statements, default_message
from polykern.compiler.frontend.tracing import launch_arguments
from polykern.compiler.frontend.values import NONE, Number, Operand, Text, Tuple, weak
from polykern.compiler.ir.tiles import uses_tiles
from polykern.compiler.plan import Site
from polykern.compiler.script import WorkItem
from polykern.compiler.targets.python.emitter import Emitter
from polykern.compiler.targets.python.instances import Instance
from polykern.compiler.targets.python.operands import Operands
from polykern.compiler.targets.python.tiles import without_tiles
from polykern.spec import FaultKind

Operation: TypeAlias = Callable[..., Any]

_PYTHON_TYPES = {bool: ir.BOOL, int: ir.I64, float: ir.F64, complex: COMPLEX[ir.F64]}


class _Replay(Statements):
    """Takes the `inputs` from the function's parameters, and evaluates whatever else it meets.

    `entered` are the calls of the user's functions that the operation makes, in order.
    """

    def __init__(self, instance: Instance, node: ast.AST, inputs: Sequence[ast.expr] = ()) -> None:
        trace = instance.reading.trace
        context = Context(trace.signature, trace.options, calls.call)
        super().__init__(context, calls.call)
        context.frames.append(copy.copy(instance.frame))
        context.node, context.frame.variables = node, {}
        context.delegate, context.printer = self._delegate, self._print
        self.entered = [each for each in instance.entered.get(node, ()) if each.after is not node]
        self._instance = instance
        self._location = context.location()
        self._emitter = Emitter(self._location)
        self._operands = Operands(context, self._emitter, instance.reading.deferred)
        self._parameters: list[str] = []
        self._given = {each: self.parameter(instance.notes[each]["value"]) for each in inputs}

    def parameter(self, operand: Operand) -> Operand:
        self._parameters.append(f"a{len(self._parameters)}")
        return self._operands.take(operand, self._parameters[-1])

    def evaluate(self, node: ast.expr) -> Operand:
        return self._given[node] if node in self._given else super().evaluate(node)

    def finish(self, result: Operand = NONE, original: Operand | None = None) -> Operation:
        """`original` is the result in the whole kernel, whose uses decide whether an overflow matters."""
        reading, emitter, body = self._instance.reading, self._emitter, self.context.builder.block
        pairs = list(_paired(result, original))
        for own, other in pairs:
            if other in reading.deferred:
                self._operands.defer(own)
        if any(value.op == "store" for value in ir.instructions(body)):
            checks = self._instance.races.get(self._location, ())
            body = [*(value for check in checks for value in (check.args[0], check) if value.serial), *body]
        returned, code = self._operands.give(result), reading.trace.kernel._replace(body=body)
        if uses_tiles(body):
            code, pairs = without_tiles(code, emitter), []
        every = [(value, EXACT) for value in self._operands.given]
        emitter.live = demanded_bits(code, results=every)
        wanted = [(own, reading.demand[other]) for own, other in pairs if other in reading.demand]
        demand = demanded_bits(code, past_checks=True, results=wanted if original else every)
        emitter.exact = {value for value, bits in demand.items() if bits == EXACT}
        return emitter.function(self._parameters, code.body, returned)

    def _run(self, line: str) -> None:
        """Run a line of Python here. A fence stands for it, since that is neither moved nor dropped."""
        self._emitter.lines_for[self.context.builder.emit("fence", ir.VOID, ())] = line

    def _print(self, line: Operand) -> None:
        self._run(f"print({self._operands.give(line)}, end='')")

    def _delegate(self, frame: Frame) -> Operand:
        """A function of the user's, such as an operator or a property, is called, and can be stepped into."""
        from polykern.compiler.targets.python.hooks import invoke

        entered, constant, give = self.entered.pop(0), self._emitter.constant, self._operands.give
        functions, declared = entered.reading.functions, frame.node.args
        function = (
            self._operands.closures[frame.node] if frame.parent else constant(functions[frame.function])
        )
        given = [give(frame.variables[each.arg]) for each in (*declared.posonlyargs, *declared.args)]
        given += [f"*{give(frame.variables[declared.vararg.arg])}"] if declared.vararg else []
        given += [f"{each.arg}={give(frame.variables[each.arg])}" for each in declared.kwonlyargs]
        name = constant(None)
        self._run(f"{name} = {constant(invoke)}(item, {constant(entered)}, {', '.join([function, *given])})")
        assert entered.returned and entered.returned.result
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


class _Update(_Replay):
    def operate(self, op: ast.operator, left: Operand, right: Operand) -> Operand:
        return super().operate(op, self.parameter(left), right)


def arguments(root: Instance) -> Operation:
    replay = _Replay(root, root.frame.node)
    return replay.finish(Tuple(tuple(launch_arguments(replay.context, root.reading.trace.parameters))))


def expression(instance: Instance, node: ast.expr, inputs: Sequence[ast.expr]) -> Operation:
    replay = _Replay(instance, node, inputs)
    return replay.finish(replay.evaluate(node), instance.notes.get(node, {}).get("value"))


def comparison(instance: Instance, node: ast.Compare, link: int) -> Operation:
    inputs = [node.left, *node.comparators][link : link + 2]
    replay = _Replay(instance, node, inputs)
    replay.entered = [each for each in replay.entered if each.after is inputs[1]]
    result = replay._compare(node.ops[link], *map(replay.evaluate, inputs))
    return replay.finish(result, None if node.ops[1:] else instance.notes[node]["value"])


def truth(instance: Instance, node: ast.expr, operand: ast.expr) -> Operation:
    replay = _Replay(instance, node, [operand])
    replay.entered = [each for each in instance.entered.get(node, ()) if each.after is operand]
    return replay.finish(weak(numbers.truth(replay.context, replay.evaluate(operand))))


def call(instance: Instance, node: ast.Call, position: int = 0) -> Operation:
    """It takes the callee, the arguments and the keywords' values. A generator's own call comes first."""
    callee, positional, keywords = instance.calls[node][position]
    replay = _Replay(instance, node)
    del replay.entered[:position]
    callee, *positional = map(replay.parameter, (callee, *positional))
    keywords = {name: replay.parameter(operand) for name, operand in keywords.items()}
    return replay.finish(
        calls.call(replay.context, callee, positional, keywords), instance.notes[node]["value"]
    )


def items(instance: Instance, node: ast.expr, starred: ast.expr) -> Operation:
    replay = _Replay(instance, node, [starred])
    count = arity(instance.notes[node.func]["value"], node) if isinstance(node, ast.Call) else None
    return replay.finish(Tuple(unpacked(replay.context, replay.evaluate(starred), count)))


def store(instance: Instance, target: ast.expr, inputs: Sequence[ast.expr]) -> Operation:
    replay = _Replay(instance, target, inputs)
    replay._assign(target, replay.parameter(instance.notes[target]["assign"]))
    return replay.finish()


def update(instance: Instance, node: ast.AugAssign, inputs: Sequence[ast.expr]) -> Operation:
    """Takes the target's inputs, the right side, and the target's value as it was before that ran."""
    replay = _Update(instance, node, [*inputs, node.value])
    replay._update(node)
    return replay.finish()


def update_name(instance: Instance, node: ast.AugAssign, target: ast.Name) -> Operation:
    replay = _Replay(instance, node, [target, node.value])
    replay._update(node)
    return replay.finish(replay.context.frame.variables[target.id], instance.notes[target]["assign"])


def unpacking(instance: Instance, targets: Sequence[ast.expr]) -> Operation:
    """Gives a tuple with one value for each target."""
    replay = _Unpacking(instance, targets[0])
    value = replay.parameter(instance.notes[targets[0]]["assign"])
    return replay.finish(Tuple(tuple(replay.shaped(target, value) for target in targets)))


def failure(instance: Instance, node: ast.Assert | ast.Raise) -> Operation:
    """It takes the message, if there is one."""
    location = instance.frame.source.locate(node, instance.frame.name, instance.frame.caller)
    plain, kind = default_message(node), instance.notes[node].get("raise", FaultKind.ASSERTION)

    def fail(item: WorkItem, message: object = plain) -> None:
        raise item.fault(Site(kind, (str(message),), location))

    return fail


def item(outer: Instance, trip: Instance, node: ast.For) -> Operation:
    """It takes the iterable and its counters."""
    replay = _Unpacking(trip, node.iter)
    iteration = Iteration(replay.context, replay.parameter(outer.notes[node.iter]["value"]))
    counters = Tuple(tuple(map(Number, trip.notes[node]["item"])))
    state = [own for own, _ in _paired(replay.parameter(counters), counters)]
    return replay.finish(replay.shaped(node.target, iteration.item(state)))


def conversion(instance: Instance, node: ast.AST, sample: Any, merged: Operand) -> Operation:
    """From a number like `sample` to the type of a merged operand."""
    replay = _Replay(instance, node)
    context = replay.context
    if isinstance(sample, np.generic):
        kind = Kind(context.type_of(sample.dtype))
    elif isinstance(sample, int) and not ir.I64.holds(sample, sample):
        kind = LARGE_INT
    else:
        kind = Kind(next(type for cls, type in _PYTHON_TYPES.items() if isinstance(sample, cls)), weak=True)
    source = rebuild(kind, iter(merges_for([kind])))
    form = unify(context, [merged], may_change=True)
    result = rebuild(form, iter(flatten(context, form, replay.parameter(source))))
    return replay.finish(result, merged)


def _paired(first: object, second: object) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The IR's values that stand at the same places in two operands."""
    if isinstance(first, ir.Value) and isinstance(second, ir.Value):
        yield first, second
    elif isinstance(first, tuple) and isinstance(second, tuple) and not isinstance(first, Text):
        for parts in zip(first, second, strict=False):
            yield from _paired(*parts)

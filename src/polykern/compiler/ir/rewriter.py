"""The base of every pass: builds a kernel anew, and lets a subclass change what it meets on the way."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.compiler.ir.builder import Builder
from polykern.compiler.ir.nodes import (
    FALSE,
    TRUE,
    Block,
    If,
    Jump,
    Kernel,
    Loop,
    Scope,
    Value,
    instructions,
    terminates,
)
from polykern.compiler.ir.types import Type


class Rewriter:
    """Copies IR through a `Builder`, so that whatever a change makes foldable is folded."""

    def __init__(self, builder: Builder | None = None) -> None:
        self.builder = builder or Builder()
        self.replacements: dict[Value, Value] = {}
        self.scopes: dict[Scope, Scope] = {}
        self.loop_depth = 0

    def rewrite(self, kernel: Kernel) -> Kernel:
        self.block(kernel.body)
        return kernel._replace(body=self.builder.block)

    def rewrite_if(self, kernel: Kernel, *ops: str) -> Kernel:
        """Rewrite only a kernel that has one of these operations."""
        return self.rewrite(kernel) if any(value.op in ops for value in instructions(kernel.body)) else kernel

    # What passes override

    def leaf(self, old: Value) -> Value:
        return old

    def instruction(self, old: Value, args: tuple[Value, ...]) -> Value:
        """Build what replaces an instruction, given what replaces its operands."""
        return self.builder.emit(old.op, old.type, args, old.data)

    def keeps(self, old: Value) -> bool:
        """Whether an instruction or merge is copied at all."""
        return True

    def merge_type(self, old: Value) -> Type:
        return old.type

    def passed(self, merge: Value, old: Value) -> Value:
        """What replaces a value that is passed to a merge."""
        return self.value(old)

    def trip(self, old: Loop) -> None:
        """Build the body of a loop that repeats."""
        self.block(old.body)

    # The copy

    def value(self, old: Value) -> Value:
        return self.replacements[old] if old.serial else self.leaf(old)

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Value):
                if self.keeps(statement):
                    self.replacements[statement] = self.instruction(
                        statement, tuple(map(self.value, statement.args))
                    )
                continue
            match statement:
                case If():
                    self.if_(statement)
                case Scope():
                    self.scope(statement)
                case Loop():
                    self.loop(statement)
                case Jump():
                    self.jump(statement)
            if self.builder.terminated:
                return

    def nested(self, block: Block) -> Block:
        with self.builder.nested() as copy:
            self.block(block)
        return copy

    def if_(self, old: If) -> None:
        condition = self.value(old.condition)
        if condition is TRUE or condition is FALSE:
            self.block(old.then if condition is TRUE else old.otherwise)
        else:
            self.builder.branch(condition, self.nested(old.then), self.nested(old.otherwise))

    def jump(self, old: Jump) -> None:
        self.builder.jump(self.scopes[old.scope], self._pass(old.scope.results, old.values))

    def scope(self, old: Scope) -> None:
        scope = self.scopes[old] = Scope()
        body = self.nested(old.body)
        kept = [result for result in old.results if self.keeps(result)]
        results = self.builder.close(
            scope, body, [Value("merge", self.merge_type(result)) for result in kept]
        )
        self.replacements.update(zip(kept, results, strict=True))

    def loop(self, old: Loop) -> None:
        repeats = not terminates(old.body)
        counters: dict[object, Value] = {}
        changing: list[tuple[Value, Value, Value]] = []
        for parameter, first, following in zip(old.parameters, old.initial, old.following, strict=True):
            if self.keeps(parameter):
                self.replacements[parameter] = start = self.passed(parameter, first)
                if not repeats or following is parameter or following is first:
                    continue
                # Counters that start and step alike, as those of `zip` do, are one counter.
                steps = (
                    following.args[:1] == (parameter,)
                    and following.args[-1].op == "constant"
                    and len(following.args) == 2
                )
                key = (start, following.op, following.args[1:], following.data) if steps else parameter
                if key not in counters:
                    counters[key] = Value("merge", self.merge_type(parameter))
                    changing.append((parameter, start, following))
                self.replacements[parameter] = counters[key]
        if not repeats:
            self.block(old.body)
            return
        parameters = [self.replacements[parameter] for parameter, _, _ in changing]
        initial = [start for _, start, _ in changing]
        with self.builder.nested(repeats=True) as body:
            self.loop_depth += 1
            self.trip(old)
            self.loop_depth -= 1
            after = (
                initial if self.builder.terminated else [self.passed(p, value) for p, _, value in changing]
            )
        self.builder.loop(parameters, initial, body, after)

    def _pass(self, merges: Sequence[Value], values: Sequence[Value]) -> list[Value]:
        return [self.passed(m, value) for m, value in zip(merges, values, strict=True) if self.keeps(m)]


class InPlace(Rewriter):
    """Copies a piece of a kernel within it: what the piece does not define stays as it is."""

    def value(self, old: Value) -> Value:
        return self.replacements.get(old, old)

    def jump(self, old: Jump) -> None:
        self.builder.jump(self.scopes.get(old.scope, old.scope), [self.value(value) for value in old.values])

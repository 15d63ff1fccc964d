"""How values differ between the lanes of a gang: neighbouring work-items along the last dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.variance import EVERYWHERE, WITHIN_GROUP, Variance, within_group
from polykern.compiler.ir.nodes import inputs_of_merges, operands_of
from polykern.compiler.ir.operations import WRAPPING

LONGEST_SHUFFLED_STEP = 4  # up to here, a gang loads whole vectors and picks its elements out
LONGEST_RECORD = 32  # elements of an array's last dimensions that count as one work-item's fields
_LONGEST_STEP = 1 << 12
_USUALLY_KEEP_STEP = ("merge", "select", "min", "max", "abs", "and", "modulo", "cast")
_ROUND, _SCALE = {"shift_right", "quotient"}, {"mul", "fma", "divide", "floor", "ceil", "trunc", "rint"}
_KEEP_ORDER = {"add", "sub", "min", "max", "cast", "to_integer", *_ROUND}


class Lanes:
    """A value is uniform, or affine (each lane is the one before plus a step), or varies freely.

    `steps` has the affine ones; a step that is known only at run time is None. `likely` has values that are
    usually affine, such as a clamped index, which the code can find out as it runs.
    """

    def __init__(self, kernel: ir.Kernel) -> None:
        self._variance = Variance(kernel)
        self._dimension = within_group(kernel.dimensions[-1])
        self.steps: dict[ir.Value, int | None] = {}
        self.likely: dict[ir.Value, int] = {}
        self._used = {value for statement in ir.walk(kernel.body) for value in operands_of(statement)}
        inputs = inputs_of_merges(kernel.body)
        pending = [iter(kernel.body)]
        while pending:
            statement = next(pending[-1], None)
            if statement is None:
                pending.pop()
            elif isinstance(statement, ir.Value):
                self._classify(statement, inputs)
            elif isinstance(statement, ir.If):
                pending.append(iter((*statement.then, *statement.otherwise)))
            elif isinstance(statement, ir.Scope):
                pending.append(iter((*statement.body, *statement.results)))
            elif isinstance(statement, ir.Loop):
                pending.append(iter((*statement.parameters, *statement.body)))

    def varies(self, value: ir.Value) -> bool:
        return bool(self._variance.of(value) & self._dimension)

    def varies_along(self, value: ir.Value, dimension: int) -> bool:
        return bool(self._variance.of(value) & within_group(dimension))

    def is_same_everywhere(self, value: ir.Value, *, in_group: bool) -> bool:
        """Whether a value is the same in the whole launch, or in a whole group."""
        return not self._variance.of(value) & (WITHIN_GROUP if in_group else EVERYWHERE)

    def is_used(self, value: ir.Value) -> bool:
        return value in self._used

    def is_masked(self, scope: ir.Scope) -> bool:
        """Whether the lanes of a gang may reach a scope's end at different times."""
        return bool(self._variance.scopes[scope] & self._dimension)

    def is_scalar(self, value: ir.Value) -> bool:
        """Whether a gang needs no vector for a value."""
        return not self.varies(value) or not value.serial or value in self.steps

    def step(self, value: ir.Value) -> int | None:
        """The step that a value has, or usually has, if that is known."""
        if not self.varies(value):
            return 0
        return 1 if not value.serial else self.steps.get(value, self.likely.get(value))

    def butterfly(self, offset: ir.Value) -> tuple[ir.Value, ir.Value] | None:
        """The id and the uniform distance, if an offset is `id ^ distance`."""
        offset = _uncast(offset)
        for own, distance in (offset.args, offset.args[::-1]) if offset.op == "xor" else ():
            if (
                _uncast(own).op in ("global_id", "local_id")
                and self.varies(own)
                and not self.varies(distance)
            ):
                return _uncast(own), distance
        return None

    def rises_slowly(self, offset: ir.Value) -> bool:
        """Whether an offset is an id that is scaled and rounded, as where a picture is enlarged."""
        value, is_rounded = offset, False
        while not self.is_scalar(value):
            varying = [arg for arg in value.args if self.varies(arg)]
            if len(varying) != 1 or value.op not in (_KEEP_ORDER | _SCALE if is_rounded else _KEEP_ORDER):
                return False
            is_rounded |= value.op in _ROUND or varying[0].type.is_float
            value = varying[0]
        return is_rounded and self.step(offset) is None

    def _classify(self, value: ir.Value, inputs: Mapping[ir.Value, Sequence[ir.Value]]) -> None:
        if not (value.type.is_integer and self.varies(value)):
            return
        if value.op == "merge" and (start := self._start_of_counter(value, inputs)):
            self.steps[value] = self.step(start)
            return
        step = self._linear_step(value)
        if step is not None and abs(step) > _LONGEST_STEP:
            step = None
        if self.is_linear(value) and all(map(self.is_scalar, value.args)):
            self.steps[value] = step
        elif (guess := step if self.is_linear(value) else self._guess(value, inputs)) is not None:
            self.likely[value] = guess

    def _start_of_counter(
        self, merge: ir.Value, inputs: Mapping[ir.Value, Sequence[ir.Value]]
    ) -> ir.Value | None:
        """The affine start of a loop's parameter that changes alike in every lane, and so stays affine."""
        start, following = inputs[merge][0], inputs[merge][-1]
        is_counter = (
            following.op in ("add", "sub")
            and following.args[0] is merge
            and not self.varies(following.args[1])
        )
        return start if is_counter and self.is_scalar(start) and self.step(start) is not None else None

    def is_linear(self, value: ir.Value) -> bool:
        """Whether a value is affine when its operands are, since wrapping does not disturb it."""
        match WRAPPING.get(value.op, value.op):
            case "add" | "sub" | "neg":
                return True
            case "mul":
                return not all(map(self.varies, value.args))
            case "shift_left":
                return not self.varies(value.args[1])
            case "cast":
                return value.args[0].type.is_integer and value.type.bits <= value.args[0].type.bits
        return False

    def _linear_step(self, value: ir.Value) -> int | None:
        steps = [step for step in map(self.step, value.args) if step is not None]
        if not self.is_linear(value) or len(steps) < len(value.args):
            return None
        op, last = WRAPPING.get(value.op, value.op), value.args[-1]
        if op not in ("mul", "shift_left"):
            return {"sub": steps[0] - steps[-1], "neg": -steps[0]}.get(op, sum(steps))
        if last.op == "constant":
            return int(steps[0] * last.data if op == "mul" else steps[0] << last.data % value.type.bits)
        return None if any(steps) else 0

    def _guess(self, value: ir.Value, inputs: Mapping[ir.Value, Sequence[ir.Value]]) -> int | None:
        if value.op in ("quotient", "floor_divide", "shift_right"):
            divisor = value.args[1]
            is_small = divisor.op == "constant" and divisor.data < (5 if value.op == "shift_right" else 32)
            return (
                0
                if self.step(value.args[0]) in (0, 1) and not self.varies(divisor) and not is_small
                else None
            )
        if value.op not in _USUALLY_KEEP_STEP or (
            value.op == "and" and value.args[1].op == "constant" and value.args[1].data < 31
        ):
            return None
        sources = inputs.get(value) or value.args[value.op == "select" :]
        steps = [
            self.step(source) for source in sources if source.serial < value.serial and source.type.is_integer
        ]
        if 1 in steps:
            return 1
        return 0 if set(steps) == {0} and value.op not in ("select", "merge") else None


def _uncast(value: ir.Value) -> ir.Value:
    """What a value was before conversions that keep every id and offset of a modest launch."""
    while value.op == "cast" and value.type.bits >= 32 and value.args[0].type in (ir.I32, ir.I64):
        value = value.args[0]
    return value

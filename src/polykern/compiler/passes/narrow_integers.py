"""Computes 64-bit integers in 32 bits where that gives the same; lowers division while ranges are known.

A GPU has no 64-bit integer unit, and a vector register holds half as many of them.
"""

from __future__ import annotations

from collections.abc import Iterator

from polykern.compiler import ir
from polykern.compiler.analysis import intervals
from polykern.compiler.analysis.demand import EXACT, RING, demanded_bits
from polykern.compiler.analysis.intervals import Interval
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.analysis.prover import Prover
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.guards import Condition, all_of
from polykern.compiler.ir.idioms import without_constants
from polykern.compiler.ir.operations import ACCESSES, NO_WRAP, WRAPPING
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes import divisions
from polykern.compiler.passes.settings import Settings

_ON_WHOLE_VALUES = (
    "eq",
    "ne",
    "lt",
    "le",
    "below",
    "min",
    "max",
    "abs",
    "floor_divide",
    "modulo",
    "shift_right",
    "cast",
)
_LONGEST_COUNT = 1 << 30
_LARGEST_FACTOR = 1 << 12


def narrow_integers(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    return _Narrowing(kernel, settings).rewrite(kernel)


def _is_wide(type: ir.Type) -> bool:
    return type is ir.I64 or type is ir.U64


def _narrow_type(*bounds: Interval) -> ir.Type | None:
    low, high = intervals.hull(bounds)
    return ir.I32 if ir.I32.holds(low, high) else ir.U32 if ir.U32.holds(low, high) else None


class _Narrowing(Rewriter):
    """A narrowed value extends to the old one, unless only its low bits are demanded."""

    def __init__(self, kernel: ir.Kernel, settings: Settings) -> None:
        super().__init__()
        self._small = kernel.small
        self._ranges = Ranges(kernel)
        self._lanes = Lanes(kernel) if settings.runs_gangs else None
        self._steps: set[ir.Value] = set()
        self._wide_steps: set[ir.Value] = set()  # If they were narrowed, their loops would not look counted.
        self._counters: set[ir.Value] = set()
        self._demand = demanded_bits(kernel, enough=self._enough)
        if narrow := set(self._products_that_fit(kernel, settings)):
            self._ranges = Ranges(kernel, narrow)
            self._demand = demanded_bits(kernel, enough=self._enough)

    def _products_that_fit(self, kernel: ir.Kernel, settings: Settings) -> Iterator[ir.Value]:
        """Ranges cannot tell that `i * width + j` fits in 32 bits, but the launch can."""
        prover = Prover(kernel, self._ranges)
        for value, bits in list(self._demand.items()):
            if (
                bits > 32
                and value.op in WRAPPING
                and not value.data
                and not _narrow_type(self._ranges.of(value))
            ):
                polynomial = prover.polynomial(value)
                fits = all_of(prover.at_least_zero(p + ir.I32.high, value) for p in (polynomial, -polynomial))
                if _is_about_sizes(fits) and settings.assumptions.wish(fits):
                    yield value

    def _stays_wide(self, value: ir.Value) -> bool:
        return self._lanes is not None and self._lanes.is_scalar(value)

    def _enough(self, value: ir.Value) -> int:
        is_narrowed = _is_wide(value.type) and self._works_on_low_bits(value) and not self._stays_wide(value)
        return 32 if is_narrowed and _narrow_type(self._ranges.of(value)) else EXACT

    def _works_on_low_bits(self, value: ir.Value) -> bool:
        if value.op == "shift_left":
            low, high = self._ranges.operands[value][1]
            return low >= 0 and high < 32
        if value.op == "saturating_add":
            return value in self._ranges.faithful
        is_plain = value.op in RING and value.data is None
        return (
            is_plain
            or value.op in ("select", "merge")
            or (value.op == "cast" and not value.args[0].type.is_float)
        )

    def keeps(self, old: ir.Value) -> bool:
        return old in self._demand

    def merge_type(self, old: ir.Value) -> ir.Type:
        if not _is_wide(old.type) or self._stays_wide(old):
            return old.type
        return _narrow_type(self._ranges.of(old)) or (ir.I32 if self._demand[old] <= 32 else old.type)

    def passed(self, merge: ir.Value, old: ir.Value) -> ir.Value:
        return self.builder.cast(self.value(old), self.merge_type(merge))

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        builder, op = self.builder, old.op
        if op in ACCESSES:
            rest = (
                builder.cast(arg, before.type) for arg, before in zip(args[1:], old.args[1:], strict=True)
            )
            return builder.emit(op, old.type, (self._offset(old, args[0]), *rest), old.data)
        if op == "check":
            return builder.emit(op, old.type, args, old.data)
        bounds = self._ranges.operands.get(old, [])
        narrow = self._computing_type(old, bounds)
        if op == "saturating_add" and old in self._ranges.faithful:
            op = "add"
        elif op in WRAPPING and not old.data:
            op = WRAPPING[op]
        args = tuple(
            builder.cast(arg, narrow if narrow and _is_wide(before.type) else before.type)
            for arg, before in zip(args, old.args, strict=True)
        )
        if op == "add" and narrow is ir.I32 and old in self._steps:
            return builder.binary(op, args[0], args[1], NO_WRAP)
        if op in ("floor_divide", "modulo"):
            return divisions.divide(builder, op, args[0], args[1], bounds)
        return builder.emit(op, narrow if narrow and _is_wide(old.type) else old.type, args, old.data)

    def loop(self, old: ir.Loop) -> None:
        """Told that a counter's sums do not wrap, LLVM can count the trips and fold steps into addresses."""
        for parameter, following in zip(old.parameters, old.following, strict=True):
            if not (self.keeps(parameter) and self._ranges.steps.get(parameter)):
                continue
            if _is_wide(self.merge_type(parameter)):
                self._wide_steps.add(following)
            if following in self._ranges.faithful and not self._lanes:
                bounds = self._ranges.of(following), *self._ranges.operands[following]
                if _narrow_type(*bounds) is ir.I32:
                    self._steps.add(following)
                if max(map(abs, self._ranges.of(parameter))) <= _LONGEST_COUNT:
                    self._counters.add(parameter)
        super().loop(old)

    def _computing_type(self, old: ir.Value, bounds: list[Interval]) -> ir.Type | None:
        """The 32-bit type in which an instruction can work instead of a 64-bit one."""
        has_wide = _is_wide(old.type) or (old.args and _is_wide(old.args[0].type))
        if self._stays_wide(old) or old in self._wide_steps or not has_wide:
            return None
        if _is_wide(old.type) and self._works_on_low_bits(old):
            return narrow if (narrow := self.merge_type(old)).bits == 32 else None
        if (
            old.op not in _ON_WHOLE_VALUES
            or old.args[0].type.is_float
            or (old.op == "cast" and not old.type.is_float)
        ):
            return None
        if old.op == "shift_right":
            low, high = bounds[1]
            if low < 0 or high >= 32:
                return None
            if (
                old.args[1].op == "constant"
                and self._demand[old] + high <= 32
                and not _narrow_type(bounds[0])
            ):
                return ir.U32
        if old.type.is_float:
            return _narrow_type(self._ranges.of(old.args[0]))
        return _narrow_type(*bounds, *[self._ranges.of(old)] * _is_wide(old.type))

    def _offset(self, access: ir.Value, offset: ir.Value) -> ir.Value:
        """An offset with its constant part added last, where a target can fold it into the address."""
        if access.data not in self._small or self._stays_wide(access.args[0]):
            return self.builder.cast(offset, ir.I64)
        variable, constant = without_constants(self.builder, self.builder.cast(offset, ir.I32))
        counters = (self.replacements.get(counter) for counter in self._counters)
        if (
            variable.op == "add"
            and abs(constant) <= _LARGEST_FACTOR
            and any(c in variable.args for c in counters)
        ):
            variable = self.builder.binary("add", variable.args[0], variable.args[1], NO_WRAP)
        return self.builder.binary("add", variable, constant)


def _is_about_sizes(condition: Condition) -> bool:
    """Whether a condition holds for all but huge launches. One from a hash would flip with every size."""
    terms = (term for term in condition.terms if term[1])
    mild = all(abs(factor) <= _LARGEST_FACTOR and len(set(words)) == len(words) for factor, words in terms)
    return mild and all(map(_is_about_sizes, condition.parts))

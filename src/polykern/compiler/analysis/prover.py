"""Turns a claim about a work-item's integers into a condition on the launch that makes it true.

A claim is `polynomial >= 0`. Its atoms are the launch's words, and after them the values that are no
polynomial of others, each after those that it is computed from. The latest atom is replaced by each of its
bounds in turn (from its definition, or from a condition on the way), until only words are left.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple, TypeAlias

from polykern.compiler import ir
from polykern.compiler.analysis import intervals
from polykern.compiler.analysis.intervals import Interval
from polykern.compiler.analysis.paths import Case, Path
from polykern.compiler.analysis.polynomials import ARITHMETIC, Polynomial
from polykern.compiler.analysis.ranges import Ranges
from polykern.compiler.guards import ALWAYS, NEVER, Condition, all_of, any_of, at_least_zero, is_multiple
from polykern.compiler.ir.nodes import defined_in
from polykern.compiler.ir.places import global_size
from polykern.spec import MAX_RANK, MAX_WORDS, Word

_STEPS = 120  # for one claim
_MOST_TERMS = 12
_MOST_CASES = 6
_LONGEST_TILE = 1 << 20
_UNLIKELY_SIZE = 2**29  # a condition that needs a size this large is not worth testing
_FIRST_VALUE = MAX_WORDS  # within a level, leaves come first
_LEVEL_BITS = 64
_ONE = Polynomial.number(1)


class _Known(NamedTuple):
    """That a polynomial is at least zero; or, with `nonzero`, that it is not zero."""

    polynomial: Polynomial
    nonzero: bool = False


class _Bound(NamedTuple):
    """That `factor * atom + rest >= 0`, if `provided` is at least zero too and the condition holds."""

    factor: Polynomial
    rest: Polynomial
    provided: Polynomial | None = None
    condition: Condition = ALWAYS


Knowledge: TypeAlias = Mapping[int, tuple[_Known, ...]]
"""What is known on a path, listed under the latest atom of each polynomial."""


class Prover:
    def __init__(self, kernel: ir.Kernel, ranges: Ranges) -> None:
        self._ranges = ranges
        self._local_size = (1,) * kernel.rank if kernel.is_team else kernel.local_size or ()
        self._atoms: dict[int, ir.Value] = {}
        self._polynomials: dict[ir.Value, Polynomial] = {}
        self._knowledge: dict[Path | None, Knowledge] = {None: {}}
        self._steps = 0
        self._levels: dict[ir.Value, int] = {}
        for value in sorted(defined_in(kernel.body), key=lambda value: value.serial):
            sources = value.args or [case.value for case in ranges.paths.cases.get(value, ())]
            self._levels[value] = max(map(self._level, sources), default=0)
        divisions = (
            value for value in ir.instructions(kernel.body) if value.op in ("floor_divide", "modulo")
        )
        self._divisions = {(value.op, value.args): value for value in divisions}
        for dimension in range(kernel.rank):
            self.polynomial(global_size(dimension))

    def at_least_zero(self, claim: Polynomial, where: ir.Value) -> Condition:
        """A condition under which the claim holds at an instruction."""
        self._steps = _STEPS
        return self._prove(claim, self._known_on(self._ranges.paths.to[where]))

    def holds(self, condition: ir.Value, where: ir.Value) -> Condition:
        """A condition under which a bool is true at an instruction."""
        low, high = self._ranges.of(condition)
        if low == high:
            return ALWAYS if low else NEVER
        if condition.op in ("and", "or"):
            return (all_of if condition.op == "and" else any_of)(
                self.holds(arg, where) for arg in condition.args
            )
        if condition.op not in ("lt", "le", "ne", "eq", "below") or not condition.args[0].type.is_integer:
            return NEVER
        left, right = map(self.polynomial, condition.args)
        claims = {
            "le": [right - left],
            "eq": [right - left, left - right],
            "below": [left, right - left - 1],
            "lt": [right - left - 1],
            "ne": [left - right - 1, right - left - 1],
        }[condition.op]
        return (any_of if condition.op == "ne" else all_of)(
            self.at_least_zero(claim, where) for claim in claims
        )

    # Values as polynomials

    def polynomial(self, value: ir.Value) -> Polynomial:
        if value not in self._polynomials:
            expanded = self.expand(value)
            self._polynomials[value] = (
                expanded if expanded and len(expanded.terms) <= _MOST_TERMS else self._atom(value)
            )
        return self._polynomials[value]

    def expand(self, value: ir.Value) -> Polynomial | None:
        """A value in terms of its operands; for a Python int, before its own overflow is checked."""
        if value.op == "constant":
            return Polynomial.number(value.data)
        op = "add" if value.op == "saturating_add" else value.op
        if value not in self._ranges.faithful or op not in (*ARITHMETIC, "cast", "checked"):
            return None
        if op not in ARITHMETIC:
            return self.polynomial(value.args[0])
        result = ARITHMETIC[op](*map(self.polynomial, value.args))
        return result if all(len(atoms) <= 4 for atoms in result.terms) else None

    def in_values(self, polynomial: Polynomial) -> list[tuple[int, list[ir.Value]]]:
        """Each term's coefficient and factors."""
        return [(number, [self._atoms[atom] for atom in atoms]) for number, atoms in polynomial.listed()]

    def _atom(self, value: ir.Value) -> Polynomial:
        if value.op == "word" and value.type is not ir.U64:  # a condition reads words as signed
            atom = value.data.number
        else:
            within = (
                _FIRST_VALUE + value.serial
                if value.serial
                else value.data.number + MAX_RANK * (value.op == "local_id")
            )
            atom = (self._level(value) << _LEVEL_BITS) + MAX_WORDS + within
        self._atoms[atom] = value
        return Polynomial.atom(atom)

    def _level(self, value: ir.Value) -> int:
        """What is computed from the launch alone comes before the ids, wherever it stands, and so on inwards.

        A condition then bounds its innermost atom: `i < n // 2` is about `i`.
        """
        if value in self._ranges.initial or not value.serial:
            return value.serial or int(value.op.endswith("_id"))
        return self._levels[value]

    def _interval(self, polynomial: Polynomial) -> Interval:
        total = 0, 0
        for atoms, coefficient in polynomial.terms.items():
            factors = (self._ranges.of(self._atoms[atom]) for atom in atoms)
            total = intervals.add(total, reduce(intervals.multiply, factors, (coefficient, coefficient)))
        return total

    # What is known

    def _known_on(self, path: Path | None) -> Knowledge:
        missing = []
        while path not in self._knowledge:
            assert path
            missing.append(path)
            path = path.before
        known = self._knowledge[path]
        for step in reversed(missing):
            known = self._knowledge[step] = self._with(known, step.condition, step.truth)
        return known

    def _with(self, known: Knowledge, condition: ir.Value, truth: bool) -> Knowledge:
        extended = dict(known)
        for op, left, right in self._ranges.paths.implied(condition, truth, self._ranges.of):
            if left.type is not ir.BOOL:
                gap = self.polynomial(right) - self.polynomial(left) - (op == "lt")
                new = (_Known(gap), _Known(-gap)) if op == "eq" else (_Known(gap, op == "ne"),)
                extended[gap.latest] = (*new, *extended.get(gap.latest, ())[:6])
        return extended

    def _bounds(self, atom: int, known: Knowledge) -> Iterator[_Bound]:
        """Lower bounds have a positive factor, and upper bounds a negative one."""
        value = self._atoms[atom]
        for polynomial, nonzero in known.get(atom, ()):
            factor, rest = polynomial.split(atom)
            if not nonzero:
                yield _Bound(factor, rest)
                yield from self._last_whole_step(value, factor, rest)
            else:
                yield from (_Bound(factor, rest - 1, polynomial), _Bound(-factor, -rest - 1, -polynomial))
        yield from self._bounds_by_definition(value)
        low, high = self._ranges.of(value)
        yield from (_Bound(_ONE, Polynomial.number(-low)), _Bound(-_ONE, Polynomial.number(high)))

    def _last_whole_step(self, value: ir.Value, factor: Polynomial, rest: Polynomial) -> Iterator[_Bound]:
        """In `range(0, n, 16)`, the counter stays a whole step under `n` if that is a multiple of 16."""
        low, high = self._ranges.steps.get(value) or (0, 0)
        if 1 < low == high <= _LONGEST_TILE and factor.constant == -1:
            length = rest + 1 - self.polynomial(self._ranges.initial[value])
            if length.latest < MAX_WORDS and (whole := is_multiple(length.listed(), low)) != NEVER:
                yield _Bound(factor, rest + 1 - low, condition=whole)

    def _bounds_by_definition(self, value: ir.Value) -> Iterator[_Bound]:
        if value.op in ("global_id", "group_id"):
            size = self._local_size[value.data.number] if value.op == "group_id" else 1
            yield _Bound(
                Polynomial.number(-size), Polynomial.atom(Word.GLOBAL_SIZE + value.data.number) - size
            )
        elif step := self._ranges.steps.get(value):
            start = self.polynomial(self._ranges.initial[value])
            if step[0] >= 0 or step[1] <= 0:
                yield _Bound(_ONE, -start) if step[0] >= 0 else _Bound(-_ONE, start)
        elif value in self._ranges.initial:
            yield from self._kept_by_wrapping(self._ranges.initial[value], self._ranges.following[value])
        elif value.op in ("or", "xor") and min(self._ranges.of(arg)[0] for arg in value.args) >= 0:
            yield _Bound(-_ONE, self.polynomial(value.args[0]) + self.polynomial(value.args[1]))
        elif (
            value.op in ("min", "max", "and", "modulo", "floor_divide", "shift_right")
            and value in self._ranges.faithful
        ):
            first, second = map(self.polynomial, value.args)
            other = self._divisions.get(
                ({"modulo": "floor_divide", "floor_divide": "modulo"}.get(value.op, ""), value.args)
            )
            if (
                other and other.serial < value.serial and other in self._ranges.faithful
            ):  # a == b * (a // b) + a % b
                own, theirs = (second, _ONE) if value.op == "floor_divide" else (_ONE, second)
                rest = theirs * self.polynomial(other) - first
                yield from (_Bound(own, rest), _Bound(-own, -rest))
            if value.op == "shift_right" and second.constant is None:
                yield _Bound(-_ONE, first, first)
            elif value.op in ("floor_divide", "shift_right"):
                divisor = (
                    second
                    if value.op == "floor_divide"
                    else Polynomial.number(1 << value.args[1].data % value.type.bits)
                )
                yield from (_Bound(-divisor, first, divisor), _Bound(divisor, divisor - first - 1, divisor))
            elif value.op == "modulo":
                yield from (_Bound(-_ONE, second - 1, second), _Bound(_ONE, Polynomial([]), second))
            for operand in (first, second) if value.op in ("min", "max", "and") else ():
                yield (
                    _Bound(_ONE, -operand)
                    if value.op == "max"
                    else _Bound(-_ONE, operand, operand if value.op == "and" else None)
                )
                if value.op == "and":
                    yield _Bound(_ONE, Polynomial([]), operand)

    def _kept_by_wrapping(self, first: ir.Value, following: ir.Value) -> Iterator[_Bound]:
        """Of a loop's parameter that starts as `a & mask` and goes on as `b & mask`, or likewise with `%`."""
        if first.op == following.op in ("and", "modulo"):
            ends = ([v.args[1]] if v.op == "modulo" else v.args for v in (first, following))
            for end in map(self.polynomial, set.intersection(*map(set, ends))):
                highest = end - (first.op == "modulo")
                yield _Bound(-_ONE, highest, highest)

    def _cases(self, value: ir.Value, known: Knowledge) -> list[tuple[Polynomial, Knowledge]]:
        """The polynomials of which an atom equals one, each with what is known when it does."""
        if value.op in ("min", "max"):
            return [(self.polynomial(arg), known) for arg in value.args]
        if value.op == "abs" and value in self._ranges.faithful:
            operand = self.polynomial(value.args[0])
            signed = (operand, -operand)
            return [(p, {**known, p.latest: (_Known(p), *known.get(p.latest, ()))}) for p in signed]
        cases = self._ranges.paths.cases.get(value, [])
        if value.op == "select":
            cases = [
                Case(value.args[2 - truth], Path(None, value.args[0], truth), None) for truth in (True, False)
            ]
        return [
            (
                self.polynomial(case.value),
                reduce(lambda k, p: self._with(k, p.condition, p.truth), case.conditions(), known),
            )
            for case in (cases if len(cases) <= _MOST_CASES else ())
        ]

    # The search

    def _prove(self, claim: Polynomial, known: Knowledge) -> Condition:
        low, high = self._interval(claim)
        self._steps -= 1
        if low >= 0 or high < 0 or self._steps < 0:
            return ALWAYS if low >= 0 else NEVER
        atom = claim.latest
        if atom < MAX_WORDS:
            return any_of(self._on_launch(claim, known))
        factor, rest = claim.split(atom)
        return any_of(self._without(atom, factor, rest, known))

    def _on_launch(self, claim: Polynomial, known: Knowledge) -> Iterator[Condition]:
        """The claim itself, or that a condition on the way fails, so that the claim is never needed."""
        if claim.terms.get((), 0) > -_UNLIKELY_SIZE:
            yield at_least_zero(claim.listed())
        for atom in {atom for atoms in claim.terms for atom in atoms}:
            for polynomial, nonzero in known.get(atom, ()):
                if not nonzero:
                    follows = self._interval(claim - polynomial)[0] >= 0
                    yield ALWAYS if follows else at_least_zero(polynomial.listed()).negated()

    def _without(
        self, atom: int, factor: Polynomial, rest: Polynomial, known: Knowledge
    ) -> Iterator[Condition]:
        """Conditions of which each proves `factor * atom + rest >= 0`."""
        if factor.latest == atom:
            return
        sign, signed = self._sign(factor, known)
        others = {key: entries for key, entries in known.items() if key != atom} if atom in known else known
        for bound in self._bounds(atom, known) if signed != NEVER else ():
            if bound.factor.latest == atom or _likely_sign(bound.factor) != sign:
                continue
            scale, size = (bound.factor, factor) if sign > 0 else (-bound.factor, -factor)
            # Scaled, the claim and the bound differ by no multiple of the atom. Being an integer, the claim
            # need only exceed -1.
            is_alike = scale.terms == size.terms
            left = rest - bound.rest if is_alike else (rest + 1) * scale - bound.rest * size - 1
            proof = self._prove(left, known)
            if proof != NEVER:
                provided = self._prove(bound.provided, others) if bound.provided else ALWAYS
                yield all_of((signed, provided, bound.condition, self._prove(scale - 1, known), proof))
        if cases := self._cases(self._atoms[atom], known):
            yield all_of(self._prove(factor * value + rest, then) for value, then in cases)

    def _sign(self, factor: Polynomial, known: Knowledge) -> tuple[int, Condition]:
        sign = _likely_sign(factor)
        return sign, self._prove(factor if sign > 0 else -factor, known)


def _likely_sign(polynomial: Polynomial) -> int:
    """The sign that a polynomial has when its atoms are large, as sizes are."""
    leading = max(polynomial.terms, key=lambda atoms: (len(atoms), atoms), default=())
    return 1 if polynomial.terms.get(leading, 0) > 0 else -1

"""Conditions on a launch's words, under which a specialized variant of a kernel may run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Term: TypeAlias = tuple[int, tuple[int, ...]]
"""A coefficient, times the product of the words at these indices (read as signed integers)."""


class Condition(NamedTuple):
    """`sum`: the terms add up to at least zero. `all`, `any`: of the conditions in `parts`."""

    kind: Literal["sum", "all", "any"]
    terms: tuple[Term, ...] = ()
    parts: tuple[Condition, ...] = ()

    def holds(self, words: Sequence[int]) -> bool:
        if self.kind == "sum":
            return sum(c * math.prod(words[w] for w in factors) for c, factors in self.terms) >= 0
        results = (part.holds(words) for part in self.parts)
        return all(results) if self.kind == "all" else any(results)

    def negated(self) -> Condition:
        if self.kind == "sum":
            return at_least_zero([(-c, factors) for c, factors in self.terms] + [(-1, ())])
        return (any_of if self.kind == "all" else all_of)(part.negated() for part in self.parts)

    @staticmethod
    def from_json(data: Any) -> Condition:
        kind, terms, parts = data
        return Condition(kind, tuple((c, tuple(f)) for c, f in terms), tuple(map(Condition.from_json, parts)))


ALWAYS = Condition("all")
NEVER = Condition("any")


def at_least_zero(terms: Iterable[Term]) -> Condition:
    """The condition that a polynomial is not negative, in one form for all ways of writing it."""
    sums: dict[tuple[int, ...], int] = {}
    for coefficient, factors in terms:
        key = tuple(sorted(factors))
        sums[key] = sums.get(key, 0) + coefficient
    if not any(c for factors, c in sums.items() if factors):
        return ALWAYS if sums.get((), 0) >= 0 else NEVER
    return Condition("sum", tuple((c, factors) for factors, c in sorted(sums.items()) if c))


def all_of(parts: Iterable[Condition]) -> Condition:
    return _combine("all", parts, NEVER)


def any_of(parts: Iterable[Condition]) -> Condition:
    return _combine("any", parts, ALWAYS)


def _combine(kind: Literal["all", "any"], parts: Iterable[Condition], decisive: Condition) -> Condition:
    kept: dict[Condition, None] = {}
    for part in parts:
        if part == decisive:
            return decisive
        kept.update(dict.fromkeys(part.parts if part.kind == kind else (part,)))
    return next(iter(kept)) if len(kept) == 1 else Condition(kind, parts=tuple(kept))

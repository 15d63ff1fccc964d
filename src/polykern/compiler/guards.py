"""Conditions on a launch's words, under which a specialized variant of a kernel may run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from polykern.spec import OPAQUE

Term: TypeAlias = tuple[int, tuple[int, ...]]
"""A coefficient, times the product of the words at these indices (read as signed integers)."""


class Condition(NamedTuple):
    """`all`, `any`: of the conditions in `parts`. `sum`: the terms add up to at least zero; or, given a
    `modulus`, to a multiple of it if that is positive, and to no multiple if it is negative."""

    kind: Literal["sum", "all", "any"]
    terms: tuple[Term, ...] = ()
    parts: tuple[Condition, ...] = ()
    modulus: int = 0

    def holds(self, words: Sequence[int]) -> bool:
        if self.kind == "sum":
            total = sum(c * math.prod(words[w] for w in factors) for c, factors in self.terms)
            return (total % self.modulus == 0) == (self.modulus > 0) if self.modulus else total >= 0
        results = (part.holds(words) for part in self.parts)
        return all(results) if self.kind == "all" else any(results)

    def negated(self) -> Condition:
        if self.modulus:
            return self._replace(modulus=-self.modulus)
        if self.kind == "sum":
            return at_least_zero([(-c, factors) for c, factors in self.terms] + [(-1, ())])
        return (any_of if self.kind == "all" else all_of)(part.negated() for part in self.parts)

    @staticmethod
    def from_json(data: Any) -> Condition:
        kind, terms, parts, modulus = data
        return Condition(
            kind, tuple((c, tuple(f)) for c, f in terms), tuple(map(Condition.from_json, parts)), modulus
        )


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


def between(word: int, low: int, high: int) -> Condition:
    """Both ends count."""
    return all_of([at_least_zero([(-low, ()), (1, (word,))]), at_least_zero([(high, ()), (-1, (word,))])])


def is_multiple(terms: Iterable[Term], modulus: int) -> Condition:
    """The condition that a polynomial, with no two terms alike, is a multiple of a positive number."""
    left = tuple(
        sorted(((c % modulus, factors) for c, factors in terms if c % modulus), key=lambda term: term[1])
    )
    if not any(factors for _, factors in left):
        return NEVER if left else ALWAYS
    return Condition("sum", left, modulus=modulus)


def is_address(word: int) -> Condition:
    """That a pointer's word is not opaque."""
    return at_least_zero([(OPAQUE - 1, ()), (-1, (word,))])


def all_of(parts: Iterable[Condition]) -> Condition:
    return _combine("all", parts, NEVER)


def any_of(parts: Iterable[Condition]) -> Condition:
    return _combine("any", parts, ALWAYS)


def _combine(kind: Literal["all", "any"], parts: Iterable[Condition], decisive: Condition) -> Condition:
    """Of sums that differ only in their constant, one says it all."""
    kept: dict[object, Condition] = {}
    pick = min if kind == "all" else max
    for part in parts:
        if part == decisive:
            return decisive
        for member in part.parts if part.kind == kind else (part,):
            key = tuple(term for term in member.terms if term[1] and not member.modulus) or member
            kept[key] = pick(kept.get(key, member), member, key=_constant_term)
    return next(iter(kept.values())) if len(kept) == 1 else Condition(kind, parts=tuple(kept.values()))


def _constant_term(condition: Condition) -> int:
    return sum(coefficient for coefficient, factors in condition.terms[:1] if not factors)


class Assumptions:
    """What one variant takes for granted. A pass wishes for a condition, and the launch at hand decides.

    A wish that is denied is recorded too, so that a later launch which could grant it gets its own variant
    and not this slower one. With no launch, every wish is denied; a word that is None grants any wish on it.
    """

    def __init__(self, words: Sequence[int | None] | None) -> None:
        self._words = words
        self._decided: list[Condition] = []

    def wish(self, condition: Condition) -> bool:
        if condition in (ALWAYS, NEVER) or self._words is None:
            return condition == ALWAYS
        try:
            granted = condition.holds(cast(Sequence[int], self._words))
        except TypeError:
            granted = True
        self._decided.append(condition if granted else condition.negated())
        return granted

    def finds(self, condition: Condition) -> bool:
        """A wish for what few launches have, which is denied unless the one at hand shows it."""
        return self._words is not None and None not in self._words and self.wish(condition)

    @property
    def guard(self) -> Condition:
        return all_of(self._decided)

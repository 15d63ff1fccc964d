"""Which variants a bundle stores. No launch is at hand, so there are several, which assume less and less."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from polykern.compiler import build
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP
from polykern.compiler.guards import ALWAYS, NEVER, Assumptions, Condition, all_of
from polykern.compiler.plan import Ability
from polykern.errors import CompileError

if TYPE_CHECKING:
    from polykern.compiler.plan import Target, Variant
    from polykern.compiler.trace import Trace
    from polykern.runtime.bundles.examples import Example

Policy: TypeAlias = Callable[[Condition], bool]
"""Says whether a variant may assume a condition."""

_AMPLE = 1 << 24  # a bound on sizes that few launches reach


class _Granting(Assumptions):
    """A wish that is denied leaves no mark on the guard: the order of the variants says which is better."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(None)
        self.policy = policy
        self.answers: dict[Condition, bool] = {}

    def wish(self, condition: Condition) -> bool:
        if condition in (ALWAYS, NEVER):
            return condition == ALWAYS
        return self.answers.setdefault(condition, self.policy(condition))

    @property
    def guard(self) -> Condition:
        return all_of(condition for condition, granted in self.answers.items() if granted)


def least_able(trace: Trace, target: Target) -> Target:
    """A portable target without the abilities that the kernel does not need, so that more devices suit it."""
    for ability in filter(target.has, (Ability.FLOAT64, Ability.WIDE_ATOMICS)):
        with suppress(CompileError):
            build.build(trace, lesser := target.without(ability), None)
            target = lesser
    return target


def variants_for(trace: Trace, target: Target, examples: Sequence[Example]) -> list[Variant]:
    """From the one that assumes most to the general one. A launch runs the first whose guard holds."""
    rungs = zip(*map(_policies, examples), strict=True)
    tried: list[_Granting] = []
    variants: dict[Condition, Variant] = {}
    for policy in (*(policy for rung in rungs for policy in rung), lambda _: False):
        if not any(all(policy(wish) == answer for wish, answer in t.answers.items()) for t in tried):
            tried.append(_Granting(policy))
            variant = build.build(trace, target, tried[-1])
            variants.setdefault(variant.plan.guard, variant)
    return sorted(variants.values(), key=lambda variant: variant.plan.guard == ALWAYS)


def _policies(example: Example) -> tuple[Policy, ...]:
    indices = range(len(example.words))
    strides = [example.strides.get(word) for word in indices]
    unit_strides = [1 if example.strides.get(word) == 1 else _AMPLE for word in indices]

    def as_given(wish: Condition) -> bool:
        return all(example.words[w] is not None for w in short_rows(wish)) and _grants(example.words, wish)

    def laid_out(wish: Condition) -> bool:
        return as_given(wish) if short_rows(wish) else _grants(strides, wish)

    def short_rows(wish: Condition) -> list[int]:
        """That a row is short is part of a layout, and only a real example can tell."""
        words = (part.terms[1][1][0] for part in _sums(wish) if _is_tight(part))
        return [word for word in words if word not in example.strides]

    def is_plain(part: Condition) -> bool:
        if part.modulus:
            return False
        if all(word in example.strides for _, factors in part.terms for word in factors):
            return part.holds(unit_strides)
        return any(not factors and coefficient >= _AMPLE for coefficient, factors in part.terms)

    return (
        laid_out,  # all that a launch with the example's layout could grant
        as_given,  # what the example itself grants
        lambda wish: laid_out(wish) and not any(part.modulus for part in _sums(wish)),  # odd sizes, addresses
        lambda wish: all(map(is_plain, _sums(wish))),  # arrays that overlap, and indices that need checks
    )


def _is_tight(part: Condition) -> bool:
    match part.terms:
        case (limit, ()), (-1, (_,)):
            return 1 < limit <= LONGEST_SHUFFLED_STEP
    return False


def _grants(words: Sequence[int | None], wish: Condition) -> bool:
    return Assumptions(words).wish(wish)


def _sums(condition: Condition) -> Iterator[Condition]:
    if condition.kind == "sum":
        yield condition
    for part in condition.parts:
        yield from _sums(part)

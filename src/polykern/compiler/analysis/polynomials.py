"""Polynomials with integer coefficients over numbered atoms."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable

from polykern.compiler.guards import Term


class Polynomial:
    """Immutable. `terms` maps the sorted atoms of each product to its coefficient."""

    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[Term]) -> None:
        sums: dict[tuple[int, ...], int] = {}
        for coefficient, atoms in terms:
            sums[atoms] = sums.get(atoms, 0) + coefficient
        self.terms = {atoms: coefficient for atoms, coefficient in sums.items() if coefficient}

    @staticmethod
    def number(number: int) -> Polynomial:
        return Polynomial([(number, ())])

    @staticmethod
    def atom(atom: int) -> Polynomial:
        return Polynomial([(1, (atom,))])

    def listed(self) -> list[Term]:
        return [(coefficient, atoms) for atoms, coefficient in self.terms.items()]

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial(self.listed() + ([(other, ())] if isinstance(other, int) else other.listed()))

    def __neg__(self) -> Polynomial:
        return Polynomial((-coefficient, atoms) for atoms, coefficient in self.terms.items())

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        pairs = ((mine, theirs) for mine in self.terms.items() for theirs in other.terms.items())
        return Polynomial((c * d, tuple(sorted(a + b))) for (a, c), (b, d) in pairs)

    @property
    def latest(self) -> int:
        """The highest atom, or -1."""
        return max((atoms[-1] for atoms in self.terms if atoms), default=-1)

    @property
    def constant(self) -> int | None:
        return self.terms.get((), 0) if self.latest < 0 else None

    def split(self, atom: int) -> tuple[Polynomial, Polynomial]:
        """`factor` and `rest`, where this is `factor * atom + rest` and the atom is the latest."""
        factor = Polynomial((c, atoms[:-1]) for atoms, c in self.terms.items() if atoms[-1:] == (atom,))
        return factor, Polynomial((c, atoms) for atoms, c in self.terms.items() if atoms[-1:] != (atom,))


ARITHMETIC: dict[str, Callable[..., Polynomial]] = {
    **dict.fromkeys(("add", "exact_add"), operator.add),
    **dict.fromkeys(("sub", "exact_sub"), operator.sub),
    **dict.fromkeys(("mul", "exact_mul"), operator.mul),
    "neg": operator.neg,
}
"""The operations of the IR that make a polynomial of polynomials, as long as the result does not wrap."""

"""Which totals of a row one sweep can give together.

A total may need another: a softmax's sum needs the maximum, and its product with the values needs both. As
a rule that takes another sweep. But a sum of `exp(x - maximum)` can follow a running maximum, if it fades
whenever that rises, and a factor that is the same all along the row can wait until the end.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from polykern.tensor.nodes import Op, computed, is_float
from polykern.tensor.terms import Axis, Term

_LINEAR_IN = {"np.multiply": (0, 1), "np.divide": (0,)}


class Total(NamedTuple):
    """A reduction or a product, whose `operand` is taken a tile at a time."""

    term: Term
    operand: Term
    needs: set[Term]  # the totals that must be complete before it starts
    peak: Term | None = None  # the maximum that it follows
    factors: Sequence[tuple[str, Term]] = ()  # each with the function that applies it at the end


def together(terms: Sequence[Term], known: Collection[Term]) -> list[Total]:
    """Of the totals along one axis, all that the next sweep can give, each after those that it relies on."""
    found: dict[Term, Total] = {}
    for term in sorted((term for term in terms if term not in known), key=lambda term: term.node.serial):
        ways = [Total(term, term.operands[0], _totals_in(term.operands[:1]))]
        if term.does(Op.PRODUCT) or term.node.data[0] == "sum":
            ways += (way for way in _ways(ways[0]._replace(needs=set()), term.inner) if way.peak in found)
        for way in ways:
            at_the_end = _totals_in([factor for _, factor in way.factors]) - set(found)
            if all(need in known for need in way.needs | at_the_end):
                found.setdefault(term, way)
    return list(found.values())


def _totals_in(terms: Sequence[Term]) -> set[Term]:
    return {each for term in terms for each in term.walk() if each.is_total}


def _ways(total: Total, axis: Axis | None) -> Iterator[Total]:
    """Those in which its operand is a multiple of one `exp(x - maximum)`."""
    term, name = total.operand, total.operand.function
    if (peak := peak_of(term)) and peak.inner is axis:
        yield total._replace(peak=peak)
    is_cast = term.does(Op.CAST) and is_float(term.node.dtype)
    for side in (0,) if is_cast else _LINEAR_IN.get(name, ()):
        before, operand, after = term.operands[:side], term.operands[side], term.operands[side + 1 :]
        others = before + after
        for way in _ways(total._replace(operand=operand), axis):
            if is_cast and _loses_range(term) and not peak_of(_unchanged(way.operand)):
                continue  # Only a bare power is sure to fit, without its factors and before it has faded.
            if others and axis not in others[0].axes:
                yield way._replace(factors=(*way.factors, (name, others[0])))
            else:
                rest = (
                    term if way.operand is operand else replace(term, operands=(*before, way.operand, *after))
                )
                yield way._replace(operand=rest, needs=way.needs | _totals_in(others))


def _loses_range(cast: Term) -> bool:
    return cast.node.dtype.name == "float16" != cast.operands[0].node.dtype.name


def peak_of(term: Term) -> Term | None:
    """If it is `exp(x - x.max())`, the maximum."""
    if term.function == "np.exp" and (exponent := _unchanged(term.operands[0])).function == "np.subtract":
        x, peak = map(_unchanged, exponent.operands)
        is_maximum = peak.does(Op.REDUCE) and peak.node.data[0] == "max" and is_float(peak.node.dtype)
        if is_maximum and _unchanged(peak.operands[0]) is x:
            return peak
    return None


def _unchanged(term: Term) -> Term:
    """What it is, but for casts that change no value in a kernel."""
    while (
        term.does(Op.CAST)
        and not term.node.data
        and computed(term.node.dtype) == computed(term.operands[0].node.dtype)
    ):
        term = term.operands[0]
    return term

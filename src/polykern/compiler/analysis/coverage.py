"""Which arrays a launch overwrites whole and never reads, so that they need no initial value.

A *cell* is an array and an offset into it, as a sum of multiples of variables that each count from zero to
a known extent: the ids, and the counters of loops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from polykern.compiler import ir
from polykern.compiler.analysis.polynomials import ARITHMETIC, Polynomial
from polykern.compiler.guards import Term
from polykern.compiler.ir.nodes import escapes
from polykern.spec import Word

_DEEPEST = 24
_SUMS = "add", "exact_add", "saturating_add"

Cells: TypeAlias = frozenset[tuple[ir.Buffer, frozenset[Term]]]


class Coverage(NamedTuple):
    overwritten: frozenset[int]  # arrays, each as the index of its first word
    consulted: frozenset[int]  # the words on which that depends


def coverage(kernel: ir.Kernel, words: Sequence[int]) -> Coverage:
    """It holds unless a work-item faults."""
    walk = _Walk(kernel, words)
    read = {v.data for v in ir.instructions(kernel.body) if v.op != "store" and isinstance(v.data, ir.Buffer)}
    whole = (
        buffer.words.address
        for buffer, terms in walk.block(kernel.body, frozenset()) or ()
        if buffer.words
        and buffer not in read
        and walk.count(Polynomial(terms)) * buffer.type.bytes
        == words[buffer.words.high] - words[buffer.words.address]
    )
    return Coverage(frozenset(whole), frozenset(walk.consulted))


class _Walk:
    """Finds the cells that every work-item stores to, whichever way it goes."""

    def __init__(self, kernel: ir.Kernel, words: Sequence[int]) -> None:
        self.consulted: set[int] = set()
        self._local_size, self._words = kernel.local_size, words
        self._atoms: dict[object, int] = {}
        self._extents: list[int] = []
        self._known: dict[ir.Value, Polynomial | None] = {}
        self._shared_out: list[set[int]] = []  # for each open loop, the variables that its counter starts at
        self._landing: dict[ir.Scope, Cells] = {}

    def count(self, offset: Polynomial) -> int:
        """How many numbers it takes, if those are all from zero up; else 0."""
        count = 1
        for factor, atoms in sorted(offset.listed()):
            if len(atoms) != 1 or factor != count:
                return 0
            count *= self._extents[atoms[0]]
        return count

    def block(self, block: Sequence[ir.Statement], cells: Cells) -> Cells | None:
        """Those that have been stored to at the end of a block, or None if nothing gets there."""
        for statement in block:
            if (following := self._statement(statement, cells)) is None:
                return None
            cells = following
        return cells

    def _statement(self, statement: ir.Statement, cells: Cells) -> Cells | None:
        match statement:
            case ir.Value(op="store") if offset := self._polynomial(statement.args[0]):
                if self._is_free(offset):
                    return cells | {(statement.data, frozenset(offset.listed()))}
            case ir.If():
                arms = [self.block(arm, cells) for arm in (statement.then, statement.otherwise)]
                reached = [arm for arm in arms if arm is not None]
                return frozenset.intersection(*reached) if reached else None
            case ir.Scope():
                self.block(statement.body, cells)
                return self._landing.get(statement)
            case ir.Jump():
                self._landing[statement.scope] = cells & self._landing.get(statement.scope, cells)
                return None
            case ir.Loop():
                return self._loop(statement, cells)
        return cells

    def _loop(self, loop: ir.Loop, cells: Cells) -> Cells | None:
        """One that counts to a known end stores what each trip does. Its work-items may share the trips."""
        first = next((n for n, s in enumerate(loop.body) if not isinstance(s, ir.Value)), None)
        exit, rest = (None, []) if first is None else (loop.body[first], loop.body[first + 1 :])
        if isinstance(exit, ir.If) and exit.condition.op == "le" and not (exit.otherwise or escapes(rest)):
            stop, counter = exit.condition.args
            if counter in loop.parameters and ir.terminates(exit.then):
                position = loop.parameters.index(counter)
                start, following = self._polynomial(loop.initial[position]), loop.following[position]
                adds = following.op in _SUMS and following.args[0] is counter
                step, end = self._number(following.args[1]) if adds else None, self._number(stop)
                if start and end and step and end > 0 and self.count(start) == step and self._is_free(start):
                    key = len(self._shared_out), frozenset(start.listed())
                    self._known[counter] = self._variable(key, end)
                    self._shared_out.append({atom for atoms in start.terms for atom in atoms})
                    each_trip = self.block(rest, frozenset())
                    self._shared_out.pop()
                    self._known = {v: p for v, p in self._known.items() if v.serial < counter.serial}
                    return self.block(exit.then, cells | (each_trip or frozenset()))
        self.block(loop.body, cells)
        return None

    def _is_free(self, polynomial: Polynomial) -> bool:
        """Whether its variables are independent of the open loops' counters."""
        return not any(used.intersection(atoms) for used in self._shared_out for atoms in polynomial.terms)

    def _variable(self, key: object, extent: int) -> Polynomial:
        if (key, extent) not in self._atoms:
            self._atoms[key, extent] = len(self._extents)
            self._extents.append(extent)
        return Polynomial.atom(self._atoms[key, extent]) if extent > 1 else Polynomial.number(0)

    def _number(self, value: ir.Value) -> int | None:
        polynomial = self._polynomial(value)
        return polynomial.constant if polynomial else None

    def _polynomial(self, value: ir.Value, depth: int = _DEEPEST) -> Polynomial | None:
        if value not in self._known:
            self._known[value] = self._expanded(value, depth) if depth and value.type is ir.I64 else None
        return self._known[value]

    def _expanded(self, value: ir.Value, depth: int) -> Polynomial | None:
        match op := value.op:
            case "constant":
                return Polynomial.number(value.data)
            case "word":
                self.consulted.add(value.data.number)
                return Polynomial.number(self._words[value.data.number])
            case "global_id" | "group_id" | "local_id":
                d = value.data.number
                length = self._local_size[d] if self._local_size else 1
                group = self._variable(("group", d), self._words[Word.GLOBAL_SIZE + d] // length)
                local = self._variable(("local", d), length)
                return {"group_id": group, "local_id": local}.get(
                    op, group * Polynomial.number(length) + local
                )
            case "checked":
                return self._polynomial(value.args[0], depth - 1)
            case _ if op in ARITHMETIC:
                if all(operands := [self._polynomial(arg, depth - 1) for arg in value.args]):
                    return result if self._fits(result := ARITHMETIC[op](*operands)) else None
        return None

    def _fits(self, polynomial: Polynomial) -> bool:
        """Whether it is linear, and cannot have wrapped."""
        most = sum(abs(c) * math.prod(self._extents[a] for a in atoms) for c, atoms in polynomial.listed())
        return most < 2**63 and all(len(atoms) <= 1 for atoms in polynomial.terms)

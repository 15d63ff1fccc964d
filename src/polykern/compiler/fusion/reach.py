"""Which bytes each access of a launch may touch, as a function of the work-item's ids.

The launch is at hand, so its sizes, strides and integers are known. An index that is no sum of multiples of
the ids may be any in its dimension.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polykern.compiler import ir
from polykern.compiler.analysis.polynomials import ARITHMETIC, Polynomial
from polykern.compiler.ir import folding
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, WRAPPING, Effect
from polykern.compiler.signature import ArrayType, ArrayWords, flattened
from polykern.compiler.trace import Trace
from polykern.spec import MAX_RANK, MAX_WORDS, Word

_FIRST_ID = MAX_WORDS  # Atoms are the array's strides, then the ids, then whatever is unknown.
_UNKNOWN = _FIRST_ID + MAX_RANK
_DEEPEST = 24
_MOST_WORK = 2000  # for NumPy's search for a shared byte
_MOST_KNOWN = 64  # an integer that is updated at each replay would add one each time
_FAR = 1 << 61


class Reach(NamedTuple):
    """Work-item `ids` touches `nbytes` bytes from `start + sum(steps * ids)`, plus any sum of `spread`."""

    start: int
    steps: tuple[int, ...]
    spread: tuple[tuple[int, int], ...]  # lengths and strides
    nbytes: int
    low: int  # these two bound the whole array
    high: int

    def moved(self, address: int) -> Reach:
        start, steps, spread, nbytes, low, high = self
        return Reach(start + address, steps, spread, nbytes, low + address, high + address)


class Reaches:
    """One trace's accesses to its arguments. `consulted` are the words that their reach depends on."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.accesses = [v for v in ir.instructions(trace.kernel.body) if v.op in ACCESSES and v.data.words]
        self.arguments = list(flattened(trace.signature.arguments))
        self.consulted: set[int] = set()
        self.consulted_in: Callable[[Sequence[int]], object] = itemgetter(Word.GLOBAL_SIZE)
        self._itemsizes = {word: t.dtype.itemsize for t, word in self.arguments if isinstance(t, ArrayType)}
        self._known: dict[object, list[Reach]] = {}

    def of(self, words: Sequence[int]) -> list[Reach]:
        """One for each access."""
        relative = self._known.get(self.consulted_in(words))
        if relative is None:
            arrays = dict.fromkeys(access.data.words for access in self.accesses)
            offsets = {array: _Offsets(array, words, self.trace.signature.rank) for array in arrays}
            relative = [
                offsets[a.data.words].reach(a, self._itemsizes[a.data.words.address]) for a in self.accesses
            ]
            self.consulted = {word for each in offsets.values() for word in each.consulted}
            self.consulted_in = itemgetter(*sorted({Word.GLOBAL_SIZE, *self.consulted}))
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[self.consulted_in(words)] = relative
        pairs = zip(relative, self.accesses, strict=True)
        return [reach.moved(words[access.data.words.address]) for reach, access in pairs]


class _Offsets:
    """Offsets into one array, as polynomials."""

    def __init__(self, array: ArrayWords, words: Sequence[int], rank: int) -> None:
        self._array, self._words = array, words
        self._size = words[Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + rank]
        self._polynomials: dict[ir.Value, Polynomial] = {}
        self.consulted = {*array.shape, *array.strides, *range(Word.GLOBAL_SIZE, Word.GLOBAL_SIZE + rank)}

    def reach(self, access: ir.Value, itemsize: int) -> Reach:
        """Counted from the array's address."""
        array, words, nbytes = self._array, self._words, access.data.type.bytes
        lengths = {stride: words[length] for length, stride in zip(array.shape, array.strides, strict=True)}
        ends = [max(length - 1, 0) * words[stride] * itemsize for stride, length in lengths.items()]
        bounds = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + itemsize
        terms = self._polynomial(access.args[0], _DEEPEST).terms
        unknown = {atoms[0] for atoms in terms if not _is_affine(atoms)}
        start, steps = 0, [0] * len(self._size)
        for atoms, factor in terms.items():
            if not atoms or atoms[0] not in unknown:
                factor *= nbytes * (words[atoms[0]] if atoms and atoms[0] < _FIRST_ID else 1)
                if not atoms or atoms[-1] < _FIRST_ID:
                    start += factor
                elif self._size[atoms[-1] - _FIRST_ID] > 1:
                    steps[atoms[-1] - _FIRST_ID] += factor
        is_far = abs(start) + sum(abs(step) * n for step, n in zip(steps, self._size, strict=True)) >= _FAR
        if is_far or not unknown <= lengths.keys() or any(_has_two_strides(atoms) for atoms in terms):
            start, steps, unknown, nbytes = 0, [0] * len(steps), set(lengths), itemsize
        spread = tuple((lengths[stride], words[stride] * itemsize) for stride in sorted(unknown))
        return Reach(start, tuple(steps), spread, nbytes, *bounds)

    def _polynomial(self, value: ir.Value, depth: int) -> Polynomial:
        if value not in self._polynomials:
            known = self._expanded(value, depth) if depth and not value.type.is_float else None
            self._polynomials[value] = known or Polynomial.atom(_UNKNOWN + len(self._polynomials))
        return self._polynomials[value]

    def _expanded(self, value: ir.Value, depth: int) -> Polynomial | None:
        op, type = WRAPPING.get(value.op, value.op), value.type
        if op == "word" and value.data.number in self._array.strides:
            return Polynomial.atom(value.data.number)
        if op == "word":
            self.consulted.add(value.data.number)
            return Polynomial.number(type.wrap(self._words[value.data.number]))
        if op == "constant":
            return Polynomial.number(value.data)
        if op == "global_id":
            return Polynomial.atom(_FIRST_ID + value.data.number)
        if op not in OPERATIONS or op in ACCESSES or OPERATIONS[op].effect is Effect.REQUIRED:
            return None
        operands = [
            self._polynomial(arg, depth - 1) for arg in (value.args[:1] if op == "checked" else value.args)
        ]
        numbers = [operand.constant for operand in operands]
        if op == "checked":
            return operands[0]
        if op == "select" and numbers[0] is not None:
            return operands[1 if numbers[0] else 2]
        if None not in numbers:
            constants = tuple(ir.constant(arg.type, n) for arg, n in zip(value.args, numbers, strict=True))
            folded = folding.evaluate(op, type, constants)
            return None if folded is None else Polynomial.number(type.wrap(folded))
        if op in ARITHMETIC:
            result = ARITHMETIC[op](*operands)
        elif op == "cast" and self._fits(operands[0], value.args[0].type):
            result = operands[0]
        else:
            return None
        # An offset is known to lie within its array, so wrapping in 64 bits cannot have changed it.
        return (
            result if len(result.terms) <= _DEEPEST and (type is ir.I64 or self._fits(result, type)) else None
        )

    def _fits(self, polynomial: Polynomial, type: ir.Type) -> bool:
        if not all(
            len(atoms) == 1 and _FIRST_ID <= atoms[0] < _UNKNOWN for atoms in polynomial.terms if atoms
        ):
            return False
        ends = [c * (self._size[atoms[0] - _FIRST_ID] - 1) for atoms, c in polynomial.terms.items() if atoms]
        start = polynomial.terms.get((), 0)
        return type.holds(start + sum(min(end, 0) for end in ends), start + sum(max(end, 0) for end in ends))


def _is_affine(atoms: tuple[int, ...]) -> bool:
    """Whether a term is a number, a stride, or a stride times an id."""
    return not atoms or (atoms[0] < _FIRST_ID and len(atoms) <= 2 and atoms[-1] < _UNKNOWN)


def _has_two_strides(atoms: tuple[int, ...]) -> bool:
    return len(atoms) > 1 and atoms[1] < _FIRST_ID


def may_overlap(first: Reach, second: Reach) -> bool:
    """Whether one work-item's two accesses may touch the same byte."""
    if first.high <= second.low or second.high <= first.low:
        return False
    if first.steps != second.steps or first.spread or second.spread:
        return True
    return -second.nbytes < second.start - first.start < first.nbytes


def may_collide(first: Reach, second: Reach, size: tuple[int, ...]) -> bool:
    """Whether one work-item's access may touch a byte that another's does."""
    if first.high <= second.low or second.high <= first.low or max(size) == 1:
        return False
    return _may_collide(second.start - first.start, first[1:4], second[1:4], size)


@lru_cache(maxsize=4096)
def _may_collide(
    distance: int, first: tuple[Any, ...], second: tuple[Any, ...], size: tuple[int, ...]
) -> bool:
    (steps, spread, nbytes), (other_steps, *other) = first, second
    if steps != other_steps:
        mine, theirs = ([*zip(size, each, strict=True)] for each in (steps, other_steps))
        return _share((0, [*mine, *spread], nbytes), (distance, [*theirs, *other[0]], other[1]))
    # The ids differ by anything along all dimensions but one, and along that by anything but zero.
    for chosen, length in enumerate(size):
        rest = [(n, step) for d, (n, step) in enumerate(zip(size, steps, strict=True)) if d != chosen]
        start, walks = -sum((n - 1) * step for n, step in rest), [(2 * n - 1, step) for n, step in rest]
        for step in (steps[chosen], -steps[chosen]) if length > 1 else ():
            if _share((start + step, [(length - 1, step), *walks, *spread], nbytes), (distance, *other)):
                return True
    return False


def _share(*regions: tuple[Any, ...]) -> bool:
    """NumPy solves this for any strides. It reads no memory, so the arrays need have none."""
    try:
        first, second = (_as_array(*region) for region in regions)
        return bool(np.shares_memory(first, second, _MOST_WORK))  # type: ignore[arg-type]
    except (ValueError, OverflowError, np.exceptions.TooHardError):
        return True


def _as_array(start: int, walks: Sequence[tuple[int, int]], nbytes: int) -> np.ndarray[Any, Any]:
    shape, strides = zip((1, 0), *(walk for walk in walks if walk[1]), strict=True)
    interface = {"version": 3, "data": (2 * _FAR + start, True), "typestr": f"V{nbytes}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"shape": shape, "strides": strides}))

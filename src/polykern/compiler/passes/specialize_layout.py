"""Assumes what nearly every launch has: modest sizes, a unit stride, positive divisors and steps.

Later passes then find that most arithmetic cannot overflow and fits in 32 bits. Only records get an exact
size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import LONGEST_RECORD, LONGEST_SHUFFLED_STEP
from polykern.compiler.guards import Assumptions, Condition, all_of, at_least_zero, between
from polykern.compiler.ir.nodes import operands_of, word
from polykern.compiler.ir.operations import SMALL, TILE_OPERATIONS
from polykern.compiler.ir.places import global_id, global_size, group_id, local_id
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.passes.settings import Settings
from polykern.compiler.signature import ArrayWords
from polykern.spec import Word

SMALL_SPAN = 2**30 - 2**24  # in elements; an offset and a loop's counter still add up within 32 bits


def specialize_layout(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    assumptions = settings.assumptions
    leaves = dict.fromkeys(
        v for s in ir.walk(kernel.body) for v in operands_of(s) if v.op == "word" and v.type.is_integer
    )
    words = {leaf.data.number: leaf for leaf in leaves}
    highest = _highest_factors(kernel)
    buffers = list(
        dict.fromkeys(v.data for v in ir.instructions(kernel.body) if isinstance(v.data, ir.Buffer))
    )
    windows = (value for value in ir.instructions(kernel.body) if value.op in TILE_OPERATIONS)
    tiled = {arg.data.number for value in windows for arg in value.args if arg.op == "word"}
    new: dict[ir.Value, ir.Value] = {}
    for layout in filter(None, (buffer.words for buffer in buffers)):
        likely = [stride for stride in layout.strides[::-1] if stride in tiled]
        likely += *layout.strides[-1:], *layout.strides[:1]
        ends = [stride for stride in dict.fromkeys(likely) if stride in words]
        if unit := next((stride for stride in ends if assumptions.wish(_is_unit(stride, layout))), None):
            new[words[unit]] = ir.constant(ir.I64, 1)
        if unit and unit == layout.strides[-1]:
            records = _records(layout, highest, assumptions)
            new |= {words[stride]: ir.constant(ir.I64, size) for stride, size in records}
        for stride in layout.strides:
            words.pop(stride, None)

    sizes = [global_size(d) for d in range(kernel.rank)]
    sizes += (leaf for leaf in words.values() if leaf.type is ir.I64 and leaf.data.low == 0)
    spans = [_span_is_small(buffer) for buffer in buffers if buffer.words]
    small = [buffer for buffer in buffers if not buffer.words]
    if assumptions.wish(
        all_of([*spans, *(at_least_zero([(SMALL, ()), (-1, (s.data.number,))]) for s in sizes)])
    ):
        small, kernel = buffers, kernel._replace(is_modest=True)
        new |= {size: word(ir.I64, size.data.number, size.data.low, SMALL) for size in sizes}
        new |= {global_id(d): global_id(d, SMALL) for d in range(kernel.rank)}
        new |= {group_id(d, n): group_id(d, n, SMALL) for d, n in enumerate(kernel.local_size or ())}
    for index, leaf in words.items():
        is_scalar = index >= Word.ARGUMENTS and leaf.data.low < -SMALL
        if is_scalar and assumptions.wish(between(index, -SMALL, SMALL)):
            new[leaf] = word(leaf.type, index, -SMALL, SMALL)
    _assume_positive([*_divisors_and_steps(kernel), *_masked_lengths(kernel)], new, assumptions)
    return _Substitution(new, kernel.local_size).rewrite(kernel._replace(small=frozenset(small)))


def _highest_factors(kernel: ir.Kernel) -> dict[int, float]:
    """The highest constant by which each word is multiplied; infinity if any factor is not one."""
    highest: dict[int, float] = {}
    for value in ir.instructions(kernel.body):
        for number, arg in enumerate(value.args):
            if arg.op == "word":
                other = value.args[1 - number] if value.op == "mul" else None
                factor = 1 if not other else other.data if other.op == "constant" else math.inf
                highest[arg.data.number] = max(highest.get(arg.data.number, 0), factor)
    return highest


def _records(
    layout: ArrayWords, highest: Mapping[int, float], assumptions: Assumptions
) -> Iterator[tuple[int, int]]:
    """The strides, with their values, around last dimensions that only constants index: `position[i, 2]`."""
    size = 1
    for inner, outer in pairwise(layout.strides[::-1]):
        least = highest.get(inner, 0) + 1
        if outer not in highest or not 1 < least <= LONGEST_RECORD // size:
            return
        lengths = range(int(least), int(least + -least % LONGEST_SHUFFLED_STEP) + 1)
        size *= next((n for n in lengths if assumptions.wish(between(outer, size * n, size * n))), 0)
        if not size:
            return
        yield outer, size


def _is_unit(stride: int, layout: ArrayWords) -> Condition:
    """A stack of one matrix has a first stride of 1 too, and is to share the variant of longer stacks."""
    if layout.strides[2:] and stride == layout.strides[0]:
        return all_of([between(stride, 1, 1), at_least_zero([(-2, ()), (1, (layout.shape[0],))])])
    return between(stride, 1, 1)


def _span_is_small(buffer: ir.Buffer) -> Condition:
    assert buffer.words
    return at_least_zero(
        [(SMALL_SPAN * buffer.type.bytes, ()), (1, (buffer.words.low,)), (-1, (buffer.words.high,))]
    )


def _divisors_and_steps(kernel: ir.Kernel) -> Iterable[ir.Value]:
    operations = ("floor_divide", "modulo", "saturating_add")
    operands = (value.args[1] for value in ir.instructions(kernel.body) if value.op in operations)
    return dict.fromkeys(operand.args[0] if operand.op == "cast" else operand for operand in operands)


def _masked_lengths(kernel: ir.Kernel) -> Iterable[ir.Value]:
    """Each `n` of a `& (n - 1)`."""
    masks = (mask for value in ir.instructions(kernel.body) if value.op == "and" for mask in value.args)
    differences = (mask.args[0] if mask.op == "cast" else mask for mask in masks)
    return dict.fromkeys(value.args[0] for value in differences if value.op in ("sub", "exact_sub"))


def _assume_positive(
    values: Iterable[ir.Value], new: dict[ir.Value, ir.Value], assumptions: Assumptions
) -> None:
    for value in values:
        if value.op == "word" and value.type.is_signed and value.data.low < 1:
            index, _, high = new.get(value, value).data
            if assumptions.wish(at_least_zero([(-1, ()), (1, (index,))])):
                new[value] = word(value.type, index, 1, high)


class _Substitution(Rewriter):
    def __init__(self, leaves: dict[ir.Value, ir.Value], local_size: tuple[int, ...] | None) -> None:
        super().__init__()
        self._local_size = local_size
        self._leaves = {_identity(old): new for old, new in leaves.items()}

    def leaf(self, old: ir.Value) -> ir.Value:
        if old.op == "global_id" and self._local_size:  # one set of ids, so that proofs can relate them
            dimension, size = old.data.number, self._local_size[old.data.number]
            start = self.builder.binary("exact_mul", self.leaf(group_id(dimension, size)), size)
            return self.builder.binary("exact_add", start, local_id(dimension, size))
        return old if old.op == "constant" else self._leaves.get(_identity(old), old)


def _identity(leaf: ir.Value) -> tuple[str, ir.Type, int]:
    return leaf.op, leaf.type, leaf.data.number

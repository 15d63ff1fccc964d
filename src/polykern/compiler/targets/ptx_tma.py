"""Which operands of a product Hopper's copy engine (TMA) can fetch, and their tensor maps."""

from __future__ import annotations

from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.guards import Condition, all_of, any_of, between, is_multiple
from polykern.compiler.ir.idioms import known_factor
from polykern.compiler.tiling.storage import ONE, ZERO, Matrix
from polykern.compiler.tiling.team import Multiplication, Tiling
from polykern.native.tensor_maps import ELEMENT_BYTES, MOST_DIMENSIONS, MOST_MAPS, TensorMap

STEP = 64  # of depth, in one fetch

_ALIGNMENT = 16  # bytes, of all that the copy engine reads


class Fetch(NamedTuple):
    """How the copy engine gets a step of one operand: as boxes side by side, unless its rows run in depth."""

    map: TensorMap
    runs_along_depth: bool
    length: int
    others: tuple[ir.Value, ...]  # the coordinates beyond the matrix's own
    batch_axis: int | None  # among those

    @property
    def bytes(self) -> int:
        return self.length * STEP * ELEMENT_BYTES


def fetches(product: Multiplication, tiling: Tiling, maps_so_far: int) -> list[Fetch] | None:
    """None unless both operands are whole matrices of arguments that the kernel does not write."""
    found = [_fetch(matrix, product.depth) for matrix in (product.a, product.b)]
    both = [fetch for fetch in found if fetch]
    if len(both) < 2 or maps_so_far + 2 > MOST_MAPS:
        return None
    aliasing = Aliasing(tiling.assumptions)
    are_unchanged = all(aliasing.apart(matrix.buffer, tiling.written) for matrix in (product.a, product.b))
    return (
        both
        if are_unchanged and tiling.assumptions.wish(all_of(_is_fit(fetch.map) for fetch in both))
        else None
    )


def _fetch(matrix: Matrix, depth: ir.Value) -> Fetch | None:
    words, along_depth = matrix.buffer.words, matrix.depth_stride is ONE
    if not words or matrix.is_in_panels or len(words.shape) > MOST_DIMENSIONS:
        return None
    unit, stride = (matrix.depth_stride, matrix.outer_stride)[:: 1 if along_depth else -1]
    extents = (depth, matrix.extent)[:: 1 if along_depth else -1]
    terms = _terms(matrix.offset)
    if unit is not ONE or terms is None or any(value.op != "word" for value in (stride, *extents)):
        return None
    if matrix.batch_stride is not ZERO:
        terms = {matrix.batch_stride: ZERO} | terms
    strides = [stride.data.number, *(each.data.number if each.op == "word" else -1 for each in terms)]
    if len(set(strides)) < len(strides) or not set(strides) <= set(words.strides):
        return None
    width = STEP if along_depth or matrix.length % STEP == 0 else STEP // 2
    if not along_depth and (matrix.length % width or known_factor(matrix.first) * ELEMENT_BYTES < _ALIGNMENT):
        return None
    lengths = (
        *(extent.data.number for extent in extents),
        *(words.shape[words.strides.index(s)] for s in strides[1:]),
    )
    described = TensorMap(
        width, -matrix.length if along_depth else STEP, words.address, lengths, tuple(strides)
    )
    return Fetch(
        described,
        along_depth,
        matrix.length,
        tuple(terms.values()),
        None if matrix.batch_stride is ZERO else 0,
    )


def _terms(offset: ir.Value) -> dict[ir.Value, ir.Value] | None:
    """An offset as an index for each of some strides, which is how subscripts build it."""
    if offset is ZERO or offset.op == "word":
        return {} if offset is ZERO else {offset: ONE}
    if offset.op == "mul":
        index, stride = offset.args[:: -1 if offset.args[1].op == "constant" else 1]
        return {stride: index}
    parts = [_terms(arg) for arg in offset.args] if offset.op == "add" else [None, None]
    first, second = parts
    return None if first is None or second is None or first.keys() & second.keys() else first | second


def _is_fit(described: TensorMap) -> Condition:
    def is_aligned(elements: int) -> Condition:
        return is_multiple([(ELEMENT_BYTES, (elements,))], _ALIGNMENT)

    conditions = [is_multiple([(1, (described.address,))], _ALIGNMENT)]
    conditions += (between(extent, 1, 2**31 - 2**10) for extent in described.extents)
    # A dimension of one element has no stride. It counts as fit if more rows like it would be, so that a
    # batch of one shares its variant with the others.
    row, *lengths = described.extents
    for length, stride in zip(lengths, described.strides, strict=True):
        is_single = all_of([between(length, 1, 1), is_aligned(row)])
        conditions += between(stride, 1, 2**38), any_of([is_aligned(stride), is_single])
    return all_of(conditions)

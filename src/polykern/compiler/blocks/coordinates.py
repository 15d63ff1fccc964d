"""An access has only an offset, which is a sum of indices times strides. This takes that sum apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.ir.nodes import inputs_of_merges
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.signature import ArrayType, Signature, flattened


class Term(NamedTuple):
    """The product of a number, some values and, unless `axis` is None, the stride of an axis."""

    axis: int | None
    number: int
    factors: tuple[ir.Value, ...]


class _OpaqueError(Exception):
    pass


class Coordinates:
    """The terms of each access to an argument. Arrays are known by the index of their first word.

    Those in `opaque` have an access that cannot be taken apart: to a tile, or to a row chosen at run time.
    """

    def __init__(self, kernel: ir.Kernel, signature: Signature) -> None:
        self.types = {w: type for type, w in flattened(signature.arguments) if isinstance(type, ArrayType)}
        self.terms: dict[ir.Value, list[Term]] = {}
        self.opaque: set[int] = set()
        accesses = [v for v in ir.instructions(kernel.body) if isinstance(v.data, ir.Buffer) and v.data.words]
        accesses = [access for access in accesses if access.data.words.address in self.types]  # not `print`'s
        self._strides = {word for access in accesses for word in access.data.words.strides}
        self._strided = self._depending_on_strides(kernel)
        for access in accesses:
            try:
                self.terms[access] = self._terms_of(access)
            except _OpaqueError:
                self.opaque.add(access.data.words.address)

    def step(self, access: ir.Value) -> int:
        """How many of its buffer's elements make one of the array's."""
        return int(self.types[access.data.words.address].dtype.itemsize // access.data.type.bytes)

    def _depending_on_strides(self, kernel: ir.Kernel) -> set[ir.Value]:
        inputs: dict[ir.Value, Sequence[ir.Value]] = {
            value: value.args
            for value in ir.instructions(kernel.body)
            if not isinstance(value.data, ir.Buffer)
        }
        inputs |= inputs_of_merges(kernel.body)
        found = {
            a for args in inputs.values() for a in args if a.op == "word" and a.data.number in self._strides
        }
        count = -1
        while count != (count := len(found)):
            for value, args in inputs.items():
                if not found.isdisjoint(args):
                    found.add(value)
        return found

    def _terms_of(self, access: ir.Value) -> list[Term]:
        if access.op not in ACCESSES:
            raise _OpaqueError
        terms, step = list(self._expanded(access.args[0], access.data.words.strides)), self.step(access)
        if any(term.axis is not None and term.number % step for term in terms):
            raise _OpaqueError
        return [term if term.axis is None else term._replace(number=term.number // step) for term in terms]

    def _expanded(self, value: ir.Value, strides: range) -> Iterator[Term]:
        if value.op == "word" and value.data.number in strides:
            yield Term(strides.index(value.data.number), 1, ())
        elif value not in self._strided:
            yield Term(None, value.data, ()) if value.op == "constant" else Term(None, 1, (value,))
        elif value.op in ("add", "sub", "neg"):
            for position, operand in enumerate(value.args, 1):
                sign = -1 if value.op != "add" and position == len(value.args) else 1
                yield from (t._replace(number=sign * t.number) for t in self._expanded(operand, strides))
        elif value.op == "mul" and not self._strided.issuperset(value.args):
            strided, other = value.args if value.args[0] in self._strided else value.args[::-1]
            (by,) = self._expanded(other, strides)
            for axis, number, factors in self._expanded(strided, strides):
                yield Term(axis, number * by.number, factors + by.factors)
        else:
            raise _OpaqueError


def summed(rewriter: Rewriter, terms: Sequence[Term], axis: int | None) -> ir.Value:
    """The index along an axis, in a rewriter's copy; for no axis, the offset within an element."""
    builder, total = rewriter.builder, ir.constant(ir.I64, 0)
    for term in terms:
        if term.axis == axis:
            factors = map(rewriter.value, term.factors)
            product = reduce(
                lambda a, b: builder.binary("mul", a, b), factors, ir.constant(ir.I64, term.number)
            )
            total = builder.binary("add", total, product)
    return total


def axes_of(types: Mapping[int, ArrayType]) -> Iterator[tuple[int, int]]:
    """Each array with each of its axes."""
    return ((first, axis) for first, type in types.items() for axis in range(type.ndim))


def remainder_in(terms: Sequence[Term], axis: int) -> ir.Value | None:
    """The instruction `i % n`, if that is the whole index along an axis."""
    match [term for term in terms if term.axis == axis]:
        case [Term(_, 1, (index,))] if index.op == "modulo":
            return index
    return None

"""The kernel for one block of a launch. More words say where the block and its windows lie in the whole."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, cast

from polykern.compiler import ir
from polykern.compiler.blocks.coordinates import Coordinates, remainder_in, summed
from polykern.compiler.ir.nodes import word
from polykern.compiler.ir.operations import ACCESSES
from polykern.compiler.ir.rewriter import Rewriter
from polykern.compiler.plan import Site
from polykern.compiler.signature import ArrayType, ArrayWords, Signature, flattened
from polykern.compiler.trace import Trace
from polykern.errors import Location
from polykern.spec import FaultKind, Word

LONGEST = 1 << 56
_APART = 48


class Window(NamedTuple):
    """An axis of which a block holds a part. A window that runs over an end goes on at the other."""

    array: int
    axis: int
    is_cyclic: bool  # see `Reach`
    is_checked: bool  # it may not hold all that the block touches


class Parts(NamedTuple):
    """What a block has only a part of."""

    split: tuple[int, ...]  # the dimensions along which there are several blocks
    windows: tuple[Window, ...]
    locations: tuple[Location | None, ...]  # of each of the kernel's `accesses`, if a window is checked

    @staticmethod
    def of(trace: Trace, split: Sequence[int], windows: Collection[Window]) -> Parts:
        checked = accesses(trace.kernel) if any(window.is_checked for window in windows) else ()
        return Parts(tuple(split), tuple(windows), tuple(map(trace.locations.get, checked)))


def apart(trace: Trace, signature: Signature) -> Trace:
    """The kernel for arrays that overlap no others, as a block's outputs do not: it asks for no address."""
    arrays = (word for type, word in flattened(signature.arguments) if isinstance(type, ArrayType))
    addresses = {
        number: ir.constant(ir.I64, (array << _APART) + (number == ArrayWords.at(array, 0).high))
        for array in arrays
        for number in range(array, ArrayWords.at(array, 0).shape.start)
    }

    class Placer(Rewriter):
        def leaf(self, old: ir.Value) -> ir.Value:
            return addresses.get(old.data.number, old) if old.op == "word" else old

    kernel = (placer := Placer()).rewrite(trace.kernel)
    pairs = reversed(placer.replacements.items())  # Of equal loads, the first stays.
    locations = {new: trace.locations[old] for old, new in pairs if old in trace.locations}
    return trace._replace(kernel=kernel, locations=locations)


def accesses(kernel: ir.Kernel) -> list[ir.Value]:
    """In an order that storing the kernel keeps."""
    return [value for value in ir.instructions(kernel.body) if value.op in ACCESSES]


def words_for(
    origins: Sequence[int], sizes: Sequence[int], starts: Sequence[int], lengths: Sequence[int]
) -> Iterator[int]:
    """For each split dimension, where the block starts and the whole size; then the same for each window."""
    for pair in *zip(origins, sizes, strict=True), *zip(starts, lengths, strict=True):
        yield from pair


def shifted(kernel: ir.Kernel, signature: Signature, first: int, parts: Parts) -> ir.Kernel:
    """`words_for` start at word `first`."""
    return _Shifter(kernel, signature, first, parts).rewrite(kernel)


class _Shifter(Rewriter):
    def __init__(self, kernel: ir.Kernel, signature: Signature, first: int, parts: Parts) -> None:
        super().__init__()
        self._kernel, self._coordinates = kernel, Coordinates(kernel, signature)
        self._origins: dict[int, ir.Value] = {}
        self._windows: dict[tuple[int, int], tuple[Window, ir.Value]] = {}  # each with its start
        self._wholes: dict[int, ir.Value] = {}  # for the words that hold only the block's own lengths
        self._locations = dict(zip(accesses(kernel), parts.locations, strict=False))
        for dimension in parts.split:
            self._origins[dimension] = word(ir.I64, first, 0, LONGEST)
            self._wholes[Word.GLOBAL_SIZE + dimension] = word(ir.I64, first + 1, 1, LONGEST)
            first += 2
        for window in parts.windows:
            shape = ArrayWords.at(window.array, self._coordinates.types[window.array].ndim).shape
            self._windows[window[:2]] = window, word(ir.I64, first, -LONGEST, 2 * LONGEST)
            self._wholes[shape[window.axis]] = word(ir.I64, first + 1, 0, LONGEST)
            first += 2
        self._windowed = {window.array for window in parts.windows}

    def leaf(self, old: ir.Value) -> ir.Value:
        if old.op == "word":
            return self._wholes.get(old.data.number, old)
        if old.op not in ("global_id", "group_id") or not (origin := self._origins.get(old.data.number)):
            return old
        if old.op == "group_id" and self._kernel.local_size:
            origin = self.builder.binary("floor_divide", origin, self._kernel.local_size[old.data.number])
        return self.builder.binary("exact_add", old, origin)

    def instruction(self, old: ir.Value, args: tuple[ir.Value, ...]) -> ir.Value:
        if old in self._coordinates.terms and old.data.words.address in self._windowed:
            builder, step = self.builder, self._coordinates.step(old)
            offset = ir.constant(ir.I64, 0)
            for axis, stride in enumerate(old.data.words.strides):
                offset = builder.binary(
                    "add", offset, builder.binary("mul", self._index(old, axis), word(ir.I64, stride))
                )
            inner = summed(self, self._coordinates.terms[old], None)
            args = builder.binary("add", builder.binary("mul", offset, step), inner), *args[1:]
        return super().instruction(old, args)

    def _index(self, access: ir.Value, axis: int) -> ir.Value:
        """Within the window."""
        builder, terms = self.builder, self._coordinates.terms[access]
        index = summed(self, terms, axis)
        if (key := (access.data.words.address, axis)) not in self._windows:
            return index
        window, start = self._windows[key]
        if window.is_cyclic and (remainder := remainder_in(terms, axis)):
            return builder.binary("sub", self.value(remainder.args[0]), start)
        inside = builder.binary("sub", index, start)
        if window.is_checked:
            number = access.data.words.shape[axis]
            held, length = word(ir.I64, number, low=0), self._wholes[number]
            ahead = builder.select(
                builder.compare("lt", inside, held), inside, builder.binary("sub", inside, length)
            )
            inside = builder.select(
                builder.compare("lt", inside, 0), builder.binary("add", inside, length), ahead
            )
            message = (
                f" along axis {axis} of array {access.data.name} is beyond its block's halo: raise halo="
            )
            site = Site(FaultKind.INDEX, ("index ", message), cast(Location, self._locations[access]))
            builder.emit("check", ir.VOID, (builder.compare("below", inside, held), index), site)
        return inside

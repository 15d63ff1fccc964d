"""Which lanes of a gang are running, and the vector unit that they run on."""

from __future__ import annotations

from typing import NamedTuple

from polykern.native.builder import I1, I32, Function, Type, Value, constant, constants, integer, vector


class VectorUnit(NamedTuple):
    """What a processor's vectors can do. The same code is right on any of them."""

    bits: int
    registers: int
    mask_registers: bool = False  # with them come masked accesses of every width, gathers and scatters
    masked_words: bool = False  # masked accesses of 32- and 64-bit elements
    converts_64_bits: bool = True  # between floats and 64-bit integers


class Masks:
    """Builds masks of one gang, and tracks the current one.

    Without mask registers a mask is a vector of integers, all ones or all zeros, as wide as the data that
    it mostly selects: LLVM would otherwise pack and unpack it at the end of every basic block.
    """

    def __init__(self, f: Function, unit: VectorUnit, lanes: int, element_bits: int) -> None:
        self._f = f
        self.unit = unit
        self.lanes = lanes
        self.type = vector(I1 if unit.mask_registers else integer(element_bits), lanes)
        self.none = constant(self.type, 0)
        self._current = f.variable(self.type)
        self._is_full = f.variable(I1)

    @property
    def current(self) -> Value:
        """Code runs only while at least one lane of this is on, unless running it cannot be noticed."""
        return self._current.get()

    @property
    def is_full(self) -> Value:
        return self._is_full.get()

    def set(self, mask: Value, is_full: Value | None = None) -> None:
        self._current.set(mask)
        self._is_full.set(is_full or self.all(mask))

    def set_full(self) -> None:
        self.set(constant(self.type, -1), constant(I1, 1))

    def set_first(self, count: Value) -> None:
        """Turn on the first `count` lanes, or all if there are no more."""
        f = self._f
        element = I32 if self.type.bits == 1 else self.type.element
        on = f.resize(f.intrinsic("smin", count, self.lanes), element, signed=True)
        self.set(
            self.from_bools(f.compare("slt", self.numbers(element), f.splat(on, self.lanes))),
            f.compare("sge", count, self.lanes),
        )

    def numbers(self, element: Type, step: int = 1) -> Value:
        """Each lane's number, times a step."""
        return constants(element, [lane * step for lane in range(self.lanes)])

    def from_bools(self, bools: Value) -> Value:
        return self._f.cast("sext", bools, self.type)

    def to_bools(self, mask: Value) -> Value:
        return mask if mask.type.bits == 1 else self._f.compare("slt", mask, 0)

    def bits(self, mask: Value) -> Value:
        """A mask as one integer, with lane 0 lowest."""
        return self._f.cast("bitcast", self.to_bools(mask), integer(mask.type.lanes))

    def any(self, mask: Value) -> Value:
        return self._f.compare("ne", self.bits(self._folded("or", mask)), 0)

    def all(self, mask: Value) -> Value:
        return self._f.compare("eq", self.bits(self._folded("and", mask)), -1)

    def first_lane(self, mask: Value) -> Value:
        """The number of the lowest lane that is on."""
        return self.lowest(self.bits(mask))

    def lowest(self, bits: Value) -> Value:
        return self._f.resize(self._f.intrinsic("cttz", bits, constant(I1, 1)), I32, signed=False)

    def _folded(self, opcode: str, mask: Value) -> Value:
        """Halves of a mask combined, until one register holds it."""
        while mask.type.lanes * mask.type.bits > self.unit.bits:
            half = mask.type.lanes // 2
            mask = self._f.binary(
                opcode, self._f.shuffle(mask, range(half)), self._f.shuffle(mask, range(half, 2 * half))
            )
        return mask

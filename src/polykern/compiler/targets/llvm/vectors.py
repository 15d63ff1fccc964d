"""A gang's vectors and masks, and the vector unit that they run on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from polykern.native.builder import (
    I1,
    I32,
    I64,
    TRUE,
    Function,
    Operand,
    Type,
    Value,
    constant,
    constants,
    integer,
    undefined,
    vector,
)

Wide: TypeAlias = Sequence[Value]
"""One value for a whole gang, as several vectors of the processor's own width, lowest lanes first.

LLVM could split one long vector itself, but it takes far longer to, and mishandles its masks.
"""


def each(operation: Callable[..., Value], *operands: Wide) -> Wide:
    return [operation(*pieces) for pieces in zip(*operands, strict=True)]


def joined(f: Function, parts: Sequence[Value]) -> Value:
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.lanes)
        parts = [f.shuffle(low, lanes, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def permuted(f: Function, values: Value, sources: Value) -> Value:
    """Each lane takes the one that `sources` names. LLVM makes one instruction of it, where there is one."""
    result = undefined(values.type)
    for lane in range(values.type.lanes):
        result = f.insert(result, f.extract(values, f.extract(sources, lane)), lane)
    return result


_PURE = "nounwind memory(none) willreturn"


def tied(f: Function, values: Wide, register_class: str, *, in_order: bool = False) -> Wide:
    """The same values, through empty assembly that LLVM cannot see into. Nothing moves past it `in_order`."""
    type, count = values[0].type, len(values)
    whole = Type(f"{{{', '.join([type.text] * count)}}}", 0, "") if count > 1 else type
    constraints = ",".join(
        [*[f"={register_class}"] * count, *map(str, range(count)), *["~{memory}"] * in_order]
    )
    call = (
        f'call {whole.text} asm {"sideeffect" * in_order} "", "{constraints}"({", ".join(map(str, values))})'
    )
    made = f.emit(whole, f"{call} {'nounwind' if in_order else _PURE}")
    return [f.member(made, number, type) for number in range(count)] if count > 1 else [made]


class VectorUnit(NamedTuple):
    """What a processor's vectors can do. The same code is right on any of them."""

    bits: int
    registers: int
    register_class: str  # as inline assembly names it
    mask_registers: bool = False  # with them come masked accesses of every width
    gathers: bool = False  # 32- and 64-bit elements, sooner than by a load for each
    masked_words: bool = False  # masked accesses of 32- and 64-bit elements
    converts_64_bits: bool = True  # between floats and 64-bit integers
    is_simulated: bool = False  # as on a GPU: lanes are separate registers, which only aligned accesses join

    @property
    def permutes(self) -> bool:
        """By lane numbers that are known only at run time. Such units have masked accesses too."""
        return (self.masked_words or self.mask_registers) and not self.is_simulated


class Gang(NamedTuple):
    """A gang has `pieces` vectors of `width` lanes. Most of its values are `element_bits` wide."""

    width: int
    pieces: int = 1
    element_bits: int = 32

    @property
    def lanes(self) -> int:
        return self.width * self.pieces


class WideVariable:
    def __init__(self, vectors: Vectors, element: Type, count: int = 0) -> None:
        """It holds `count` vectors, or else a gang's."""
        self._pieces = [
            vectors.f.variable(vectors.type(element)) for _ in range(count or vectors.gang.pieces)
        ]

    def get(self) -> Wide:
        return [piece.get() for piece in self._pieces]

    def set(self, values: Wide | None) -> None:
        """None is zero."""
        for number, piece in enumerate(self._pieces):
            piece.set(values[number] if values else 0)


class Vectors:
    """Builds the vectors of one gang, and tracks its mask: which lanes are running.

    Without mask registers a mask holds integers, all ones or all zeros, as wide as the data that it mostly
    selects. LLVM would otherwise pack and unpack it at the end of every basic block.
    """

    def __init__(self, f: Function, unit: VectorUnit, gang: Gang) -> None:
        self.f = f
        self.unit = unit
        self.gang = gang
        self.flag = I1 if unit.mask_registers else integer(gang.element_bits)
        self._mask = WideVariable(self, self.flag)
        self._is_full = f.variable(I1)
        self.is_in_masked_loop = False  # so lanes are often off
        self._began_full = TRUE  # `set_mask` is given this very value with the mask that the gang began with
        self._first_count: Value | None = None
        self._is_as_begun = False  # then no code is emitted for any other case

    def type(self, element: Type) -> Type:
        return vector(element, self.gang.width)

    def splat(self, scalar: Value) -> Wide:
        return [self.f.splat(scalar, self.gang.width)] * self.gang.pieces

    def numbers(self, element: Type, step: int = 1) -> Wide:
        """Each lane's number, times a step."""
        lanes, width = range(self.gang.lanes), self.gang.width
        return [
            constants(element, [lane * step for lane in lanes[start : start + width]])
            for start in lanes[::width]
        ]

    def scalars(self, values: Wide) -> list[Value]:
        f, width = self.f, self.gang.width
        if values[0].type.element != I32 or width % 2 or self.unit.is_simulated:
            return [f.extract(piece, lane) for piece in values for lane in range(width)]
        # Two lanes leave the vector at once. The empty assembly keeps LLVM from parting them again.
        halves = []
        for piece in values:
            pairs = f.cast("bitcast", piece, vector(I64, width // 2))
            for number in range(width // 2):
                pair = f.emit(I64, f'call i64 asm "", "=r,0"({f.extract(pairs, number)}) {_PURE}')
                halves += [pair, f.binary("ashr", pair, 32)]
        return [f.cast("trunc", half, I32) for half in halves]

    def store(self, values: Wide, memory: Value) -> None:
        for number, piece in enumerate(values):
            self.f.store(piece, self.f.offset(memory, number, piece.type))

    def load(self, memory: Value, element: Type) -> Wide:
        type = self.type(element)
        return [self.f.load(type, self.f.offset(memory, number, type)) for number in range(self.gang.pieces)]

    def allocate(self, element: Type) -> Value:
        return self.f.allocate(self.type(element), self.gang.pieces)

    def spill(self, values: Wide) -> Callable[[Operand], Value]:
        """Put a value in memory, and give what reads a lane that is chosen at run time."""
        element = values[0].type.element
        if self.unit.is_simulated:
            return partial(self._pick, self.scalars(values))
        memory = self.allocate(element)
        self.store(values, memory)
        return lambda lane: self.f.load(element, self.f.offset(memory, lane, element))

    def _pick(self, scalars: list[Value], lane: Operand) -> Value:
        assert isinstance(lane, Value)
        picked = scalars[0]
        for number, scalar in enumerate(scalars[1:], 1):
            picked = self.f.select(self.f.compare("eq", lane, number), scalar, picked)
        return picked

    def abreast(self, values: Wide) -> Wide:
        """The same values, but all computed before any is used.

        To spare registers, LLVM would finish one vector's long chain before it starts the next, and the
        processor could not overlap them.
        """
        f, type = self.f, values[0].type
        if len(values) == 1 or type.bits * type.lanes != self.unit.bits:
            return values
        return tied(f, values, self.unit.register_class)

    # The mask

    @property
    def mask(self) -> Wide:
        """Code runs only while at least one of its lanes is on, unless running it cannot be noticed."""
        return self._mask.get()

    @property
    def is_full(self) -> Value:
        return self._began_full if self._is_as_begun else self._is_full.get()

    @property
    def leading(self) -> Value | None:
        """How many lanes are on unless all are, if those are known to be the first."""
        return self._first_count if self._is_as_begun else None

    def set_mask(self, mask: Wide, is_full: Value | None = None) -> None:
        self._mask.set(mask)
        self._is_full.set(is_full or self.all(mask))
        self._is_as_begun = is_full is self._began_full

    def may_lose_lanes(self) -> None:
        """Say that code from here on can be reached again with fewer lanes, as in a loop."""
        self._is_as_begun = False

    def run_first(self, count: Value | None) -> None:
        """Turn on the first `count` lanes; all of them if there are no more, or if it is None."""
        f, lanes = self.f, self.gang.lanes
        self._began_full, self._first_count = f.compare("sge", count, lanes) if count else TRUE, count
        if count is None:
            return self.set_mask(self.splat(constant(self.flag, -1)), TRUE)
        element = I32 if self.flag is I1 else self.flag
        limit = self.splat(f.resize(f.intrinsic("smin", count, lanes), element, signed=True))
        on = each(partial(f.compare, "slt"), self.numbers(element), limit)
        return self.set_mask(self.from_bools(on), self._began_full)

    def from_bools(self, bools: Wide) -> Wide:
        return [self.f.cast("sext", piece, self.type(self.flag)) for piece in bools]

    def to_bools(self, mask: Wide) -> Wide:
        return mask if self.flag is I1 else [self.f.compare("slt", piece, 0) for piece in mask]

    def select(self, mask: Wide, chosen: Wide, otherwise: Wide) -> Wide:
        return each(self.f.select, self.to_bools(mask), chosen, otherwise)

    def blended(self, running: Value, new: Value, old: Value) -> Value:
        """What to store back. LLVM is kept from making a masked store of it, which is slow on AMD's cores."""
        merged = self.f.select(running, new, old)
        is_whole = self.unit.masked_words and new.type.bits * new.type.lanes == self.unit.bits
        return tied(self.f, [merged], self.unit.register_class)[0] if is_whole else merged

    def any(self, mask: Wide) -> Value:
        return self._reduce("or", mask)

    def all(self, mask: Wide) -> Value:
        return self._reduce("and", mask)

    def _reduce(self, opcode: str, mask: Wide) -> Value:
        (bools,) = self.to_bools([reduce(partial(self.f.binary, opcode), mask)])
        if self.unit.is_simulated:  # a GPU's lanes are separate registers
            return reduce(partial(self.f.binary, opcode), self.scalars([bools]))
        bits = self.f.cast("bitcast", bools, integer(self.gang.width))
        return self.f.compare("ne", bits, 0) if opcode == "or" else self.f.compare("eq", bits, -1)

    def bits(self, mask: Wide) -> Value:
        """A mask as one integer, with lane 0 lowest."""
        f, width = self.f, self.gang.width
        parts = [f.cast("bitcast", piece, integer(width)) for piece in self.to_bools(mask)]
        wide = [
            f.resize(part, integer(1 << (width * len(mask) - 1).bit_length()), signed=False) for part in parts
        ]
        return reduce(f.or_, (f.binary("shl", part, n * width) if n else part for n, part in enumerate(wide)))

    def lowest(self, bits: Value) -> Value:
        """The number of the lowest lane that is on."""
        return self.f.resize(self.f.intrinsic("cttz", bits, constant(I1, 1)), I32, signed=False)

    @contextmanager
    def each_running_lane(self) -> Iterator[Value]:
        """A loop over the numbers of the lanes that are on."""
        f, bits = self.f, self.bits(self.mask)
        left = f.variable(bits.type, bits)
        with f.loop() as loop:
            bits = left.get()
            f.jump_if(f.compare("eq", bits, 0), loop.exit)
            yield self.lowest(bits)
            left.set(f.and_(bits, f.sub(bits, 1)))

    def either(self, condition: Value, usual: Callable[[], Wide], otherwise: Callable[[], Wide]) -> Wide:
        """One of two ways to build a value, chosen at run time."""
        if condition is TRUE:
            return usual()
        result = None
        for taken in self.f.if_else(condition, likely=True):
            value = usual() if taken else otherwise()
            result = result or WideVariable(self, value[0].type.element, len(value))
            result.set(value)
        assert result
        return result.get()

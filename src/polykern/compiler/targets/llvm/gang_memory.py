"""A gang's loads and stores. A lane that is off never changes memory, and never touches an unmapped page."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP
from polykern.compiler.targets.llvm.vectors import Vectors, Wide, each, joined, permuted, tied
from polykern.native.builder import (
    FALSE,
    I32,
    I64,
    TRUE,
    VOID,
    Type,
    Value,
    aligned,
    constant,
    integer,
    undefined,
    vector,
)

SHUFFLED_BITS = 128  # shuffles are cheap within this many bits
STREAMING_ALIGNMENT = 16
_NONTEMPORAL = ", !nontemporal !{i32 1}"
_PAGE = 4096  # no system has smaller pages


class Addresses(NamedTuple):
    """Where a gang's elements lie. `offsets` builds all the lanes' offsets from `base`.

    If they are evenly spaced, `first` is lane 0's address and `step` the spacing in elements; where that is
    only likely, `is_even` tells.
    """

    element: Type
    base: Value
    offsets: Callable[[], Wide]
    first: Value | None = None
    step: int | Value = 0
    is_even: Value | None = None
    notes: str = ""
    is_own: bool = False  # only this thread uses the memory, and a gang's length of it on either side
    extent: tuple[Value, Value] | None = None  # of an argument: its lowest address, and the one past it
    is_bunched: bool = False  # a vector's elements probably lie within its length of the first
    bypass: Value | None = None  # a store may go past the cache if its address has none of these bits


def masked_access(access: str, vectors: Vectors, at: Addresses) -> str:
    """The name of LLVM's masked "load" or "store" of one vector."""
    return f"llvm.masked.{access}.{vectors.type(at.element).suffix}.{at.base.type.suffix}"


class GangMemory:
    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        self._f = vectors.f
        self._width = vectors.gang.width

    def load(self, at: Addresses) -> Wide:
        if at.first is None:
            return self._load_bunched(at) if at.is_bunched else self._gather(at)
        if at.is_even is None:
            return self._load_even(at)
        otherwise = partial(self._load_bunched if at.is_bunched else self._gather, at, is_rare=True)
        return self._vectors.either(at.is_even, lambda: self._load_even(at), otherwise)

    def store(self, at: Addresses, values: Wide) -> None:
        if at.first is None or at.step == 0:
            self._scatter(at, values)
        elif at.is_even is None:
            self._store_even(at, values)
        else:
            for is_even in self._f.if_else(at.is_even, likely=True):
                (self._store_even if is_even else self.store_each_running)(at, values)

    def store_interleaved(self, first: Addresses, fields: Sequence[Wide]) -> None:
        """A whole gang's stores to neighbouring elements, which between them leave no gap."""
        f, width, count, rows = self._f, self._width, len(fields), []
        for pieces in zip(*fields, strict=True):
            pieces += (undefined(pieces[0].type),) * (4 - count)
            low, high = (f.shuffle(a, range(2 * width), b) for a, b in (pieces[:2], pieces[2:]))
            rows.append(f.shuffle(low, [n % count * width + n // count for n in range(count * width)], high))
        self._store_vectors(first._replace(notes=""), rows)

    def _store_vectors(self, at: Addresses, values: Wide) -> None:
        """One after the other."""
        assert at.first
        f, addresses, bypasses = self._f, self._spaced(at, self._width), FALSE
        if at.bypass and values[0].type.bits * values[0].type.lanes % (8 * STREAMING_ALIGNMENT) == 0:
            bypasses = f.compare("eq", f.and_(f.cast("ptrtoint", at.first, I64), at.bypass), 0)
        for is_bypassing in f.if_else(bypasses):
            align, notes = (
                (STREAMING_ALIGNMENT, _NONTEMPORAL) if is_bypassing else (self._alignment(at), at.notes)
            )
            for piece, address in zip(values, addresses, strict=True):
                f.store(piece, address, align=align, extra=notes)

    def _has_masked_access(self, at: Addresses) -> bool:
        unit = self._vectors.unit
        return at.step == 1 and (unit.mask_registers or (unit.masked_words and at.element.bits >= 32))

    def _masks_for_free(self) -> bool:
        """Then it does not pay to ask whether all lanes happen to be on."""
        unit = self._vectors.unit
        return unit.mask_registers and not unit.is_simulated and self._vectors.is_full is not TRUE

    def _alignment(self, at: Addresses) -> int:
        """What a whole vector's address must be a multiple of; 0 for no more than an element's."""
        unit = self._vectors.unit
        return min(self._width * at.element.bits, unit.bits) // 8 if unit.is_simulated and at.step == 1 else 0

    def _moves_whole(self, at: Addresses) -> Value:
        f, is_full = self._f, self._vectors.is_full
        if not (at.first and (alignment := self._alignment(at))):
            return is_full
        return f.and_(is_full, f.compare("eq", f.and_(f.cast("ptrtoint", at.first, I32), alignment - 1), 0))

    def _spaced(self, at: Addresses, lanes: int) -> list[Value]:
        """The address of every so many lanes."""
        assert at.first
        f, distance, addresses = self._f, self._times(at.step, lanes), [at.first]
        while len(addresses) * lanes < self._vectors.gang.lanes:
            addresses.append(f.offset(addresses[-1], distance, at.element))
        return addresses

    def _times(self, step: int | Value, lanes: int) -> int | Value:
        return step * lanes if isinstance(step, int) else self._f.mul(step, lanes)

    # Loads

    def _load_even(self, at: Addresses) -> Wide:
        f, vectors = self._f, self._vectors
        assert at.first
        if at.step == 0:
            return vectors.splat(f.load(at.element, at.first, extra=at.notes))
        if at.is_own and at.step in (1, -1):
            return self._load_all(at)
        if self._has_masked_access(at):
            type = vectors.type(at.element)

            def masked(address: Value, running: Value) -> Value:
                return f.call(
                    masked_access("load", vectors, at),
                    type,
                    aligned(address, at.element),
                    running,
                    constant(type, 0),
                )

            def load_masked() -> Wide:
                return each(masked, self._spaced(at, self._width), vectors.to_bools(vectors.mask))

            if self._masks_for_free():
                return load_masked()
            return vectors.either(self._moves_whole(at), lambda: self._load_all(at), load_masked)
        can_load_all = vectors.is_full
        if (
            isinstance(at.step, int)
            and 0 < at.step <= LONGEST_SHUFFLED_STEP
            and not (vectors.unit.mask_registers or can_load_all is TRUE)
        ):
            # Some lane is on, so its page is mapped; what the others read there is never used.
            span = (vectors.gang.lanes - 1) * at.step + 1
            can_load_all = f.or_(can_load_all, self._share_a_page(at, at.first, span))
        elif at.extent and vectors.is_in_masked_loop and can_load_all is not TRUE:
            can_load_all = f.or_(can_load_all, self._lie_within(at, *at.extent))
        return vectors.either(
            can_load_all, lambda: self._load_all(at), lambda: self._gather(at, is_rare=True)
        )

    def _lie_within(self, at: Addresses, low: Value, high: Value) -> Value:
        """Whether the first and the last lane's elements do, and so all between them."""
        f = self._f
        assert at.first
        last = f.offset(at.first, self._times(at.step, self._vectors.gang.lanes - 1), at.element)
        ends = (f.sub(f.cast("ptrtoint", end, I64), low) for end in (at.first, last))
        tests = [f.compare("ult", end, f.sub(high, low)) for end in ends]
        if isinstance(at.step, Value):  # A huge one could wrap around, back into the array.
            tests.append(f.compare("ult", f.add(at.step, 2**31), 2**32))
        return reduce(f.and_, tests)

    def _share_a_page(self, at: Addresses, first: Value, count: int) -> Value:
        within = self._f.and_(self._f.cast("ptrtoint", first, I64), _PAGE - 1)
        return self._f.compare("ule", within, _PAGE - count * at.element.bits // 8)

    def _load_bunched(self, at: Addresses, *, is_rare: bool = False) -> Wide:
        f, vectors, width = self._f, self._vectors, self._width
        are_few_bytes = at.element.bits == 8 and width * 8 == SHUFFLED_BITS  # One instruction shuffles them.
        if width * max(at.element.bits, 32) > vectors.unit.bits and not are_few_bytes:
            return self._gather(at, is_rare=is_rare)
        offsets = at.offsets()
        starts = [f.extract(piece, 0) for piece in offsets]
        places = each(lambda piece, start: f.sub(piece, f.splat(start, width)), offsets, starts)
        firsts = [f.offset(at.base, start, at.element) for start in starts]
        tests = [self._share_a_page(at, first, width) for first in firsts]
        if vectors.is_full is not TRUE:
            places = vectors.select(vectors.mask, places, vectors.splat(constant(places[0].type.element, 0)))
            tests += (f.extract(running, 0) for running in vectors.to_bools(vectors.mask))
        tests.append(vectors.all(vectors.from_bools([f.compare("ult", reduce(f.or_, places), width)])))

        def picked(first: Value, places: Value) -> Value:
            loaded = f.load(vectors.type(at.element), first, extra=at.notes)
            if are_few_bytes:  # If LLVM saw the wider places, it would move each byte by itself.
                narrow = f.resize(places, at.element, signed=False)
                return permuted(f, loaded, *tied(f, [narrow], vectors.unit.register_class))
            if at.element.bits >= 32:
                return permuted(f, loaded, places)
            return f.resize(
                permuted(f, f.resize(loaded, I32, signed=False), places), at.element, signed=False
            )

        return vectors.either(
            reduce(f.and_, tests),
            lambda: each(picked, firsts, places),
            lambda: self._gather(at, is_rare=is_rare),
        )

    def _load_all(self, at: Addresses) -> Wide:
        if isinstance(at.step, int) and -1 <= at.step <= LONGEST_SHUFFLED_STEP:
            return each(partial(self._load_close, at, at.step), self._spaced(at, self._width))
        return self._assemble(at, self._spaced(at, 1))

    def _load_close(self, at: Addresses, step: int, first: Value) -> Value:
        f, width = self._f, self._width
        if step == 1:
            return f.load(vector(at.element, width), first, align=self._alignment(at), extra=at.notes)
        if step == -1:
            lowest = f.offset(first, 1 - width, at.element)
            return f.shuffle(
                f.load(vector(at.element, width), lowest, extra=at.notes), range(width - 1, -1, -1)
            )
        if picked := self._load_narrow(at, step, first):
            return picked
        # The last vector is moved back, so that it does not reach past the last lane's element.
        starts = [*range(0, (step - 1) * width, width), (step - 1) * (width - 1)]
        result = undefined(vector(at.element, width))
        for start in starts:
            loaded = f.load(result.type, f.offset(first, start, at.element), extra=at.notes)
            picks = [width + n * step - start if 0 <= n * step - start < width else n for n in range(width)]
            result = f.shuffle(result, picks, loaded)
        return result

    def _load_narrow(self, at: Addresses, step: int, first: Value) -> Value | None:
        """Elements that the gang widens, such as a pixel's bytes: each part of a vector picks its own."""
        f, width, bits = self._f, self._width, self._vectors.gang.element_bits
        span, length, lanes = (width - 1) * step + 1, SHUFFLED_BITS // at.element.bits, SHUFFLED_BITS // bits
        suits = at.element.bits < bits and not at.element.is_float and not self._vectors.unit.is_simulated
        if not (suits and width >= lanes and (lanes - 1) * step < length <= span):
            return None
        starts = [min(lane * step, span - length) for lane in range(0, width, lanes)]
        parts = [
            f.load(vector(at.element, length), f.offset(first, n, at.element), extra=at.notes) for n in starts
        ]
        whole, ratio = joined(f, parts), bits // at.element.bits
        places = [n // lanes * length + n * step - starts[n // lanes] for n in range(width)]
        picks = [pick for place in places for pick in (place, *[whole.type.lanes] * (ratio - 1))]
        widened = f.cast(
            "bitcast", f.shuffle(whole, picks, constant(whole.type, 0)), vector(integer(bits), width)
        )
        return f.cast("trunc", widened, vector(at.element, width))

    def _assemble(self, at: Addresses, addresses: list[Value]) -> Wide:
        pieces = [undefined(self._vectors.type(at.element))] * self._vectors.gang.pieces
        for lane, address in enumerate(addresses):
            piece, position = divmod(lane, self._width)
            pieces[piece] = self._f.insert(
                pieces[piece], self._f.load(at.element, address, extra=at.notes), position
            )
        return pieces

    def _gather(self, at: Addresses, *, is_rare: bool = False) -> Wide:
        f, vectors, offsets = self._f, self._vectors, at.offsets()
        if vectors.unit.is_simulated or (vectors.unit.gathers and at.element.bits >= 32):
            type = vectors.type(at.element)

            def gather(offsets: Value, running: Value) -> Value:
                pointers = f.offset(at.base, offsets, at.element)
                name = f"llvm.masked.gather.{type.suffix}.{pointers.type.suffix}"
                return f.call(name, type, aligned(pointers, at.element), running, constant(type, 0))

            return each(gather, offsets, vectors.mask)
        # An array that one lane may read has a first element, which the lanes that are off read.
        if vectors.is_full is not TRUE:
            offsets = vectors.select(
                vectors.mask, offsets, vectors.splat(constant(offsets[0].type.element, 0))
            )
        if not is_rare:
            return self._assemble(
                at, [f.offset(at.base, offset, at.element) for offset in vectors.scalars(offsets)]
            )
        offset_of, loaded = vectors.spill(offsets), vectors.allocate(at.element)
        with f.for_range(0, constant(I64, vectors.gang.lanes)) as lane:
            element = f.load(at.element, f.offset(at.base, offset_of(lane), at.element))
            f.store(element, f.offset(loaded, lane, at.element))
        return vectors.load(loaded, at.element)

    # Stores

    def _store_even(self, at: Addresses, values: Wide) -> None:
        f, vectors = self._f, self._vectors
        if at.is_own and at.step == 1 and not vectors.unit.mask_registers:
            if vectors.is_full is not TRUE:
                values = each(vectors.blended, vectors.to_bools(vectors.mask), values, self._load_all(at))
            return self._store_all(at, values)
        has_masks = vectors.unit.mask_registers or vectors.unit.is_simulated
        for is_full in f.if_else(self._moves_whole(at), likely=True):
            if is_full:
                self._store_all(at, values)
            elif (count := vectors.leading) and at.step == len(values) == 1 and not has_masks:
                self._store_leading(at, values, count)
            elif self._has_masked_access(at):
                addresses = [aligned(address, at.element) for address in self._spaced(at, self._width)]
                pieces = values, addresses, vectors.to_bools(vectors.mask)
                each(partial(f.call, masked_access("store", vectors, at), VOID), *pieces)
            else:
                self.store_each_running(at, values)
        return None

    def _store_leading(self, at: Addresses, values: Wide, count: Value) -> None:
        """A part for each bit of the count. AVX2's masked store is slower, and holds up the next load."""
        f, memory = self._f, self._vectors.allocate(at.element)
        assert at.first
        self._vectors.store(values, memory)
        for length in (1 << bit for bit in reversed(range(self._width.bit_length() - 1))):
            with f.if_(f.compare("ne", f.and_(count, length), 0)):
                done = f.and_(count, self._width - 2 * length)
                part = f.load(vector(at.element, length), f.offset(memory, done, at.element))
                f.store(part, f.offset(at.first, done, at.element), extra=at.notes)

    def _store_all(self, at: Addresses, values: Wide) -> None:
        f, width = self._f, self._width
        if at.step not in (1, -1):
            return self._store_scalars(at, values, self._spaced(at, 1))
        if at.step == 1:
            return self._store_vectors(at, values)
        for piece, first in zip(values, self._spaced(at, width), strict=True):
            reverse = f.shuffle(piece, range(width - 1, -1, -1))
            f.store(reverse, f.offset(first, 1 - width, at.element), extra=at.notes)
        return None

    def _store_scalars(self, at: Addresses, values: Wide, addresses: list[Value]) -> None:
        for value, address in zip(self._vectors.scalars(values), addresses, strict=True):
            self._f.store(value, address, extra=at.notes)

    def _scatter(self, at: Addresses, values: Wide) -> None:
        if self._vectors.unit.is_simulated:
            return self.store_each_running(at, values)
        for is_full in self._f.if_else(self._vectors.is_full):
            if is_full:
                offsets = self._vectors.scalars(at.offsets())
                self._store_scalars(
                    at, values, [self._f.offset(at.base, offset, at.element) for offset in offsets]
                )
            else:
                self.store_each_running(at, values)

    def store_each_running(self, at: Addresses, values: Wide) -> None:
        f, vectors = self._f, self._vectors
        if vectors.unit.is_simulated:  # a GPU predicates each store, and has no fast stack
            for running, offset, value in zip(
                *map(vectors.scalars, (vectors.mask, at.offsets(), values)), strict=True
            ):
                with f.if_(running):
                    f.store(value, f.offset(at.base, offset, at.element), extra=at.notes)
            return
        offset_of, value_of = self._vectors.spill(at.offsets()), self._vectors.spill(values)
        with self._vectors.each_running_lane() as lane:
            self._f.store(value_of(lane), self._f.offset(at.base, offset_of(lane), at.element))

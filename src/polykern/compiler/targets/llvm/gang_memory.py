"""A gang's loads and stores. A lane that is off never changes memory, and never touches an unmapped page."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from polykern.compiler.targets.llvm.masks import Masks
from polykern.native.builder import I64, VOID, Function, Type, Value, constant, undefined, vector

_PAGE = 4096  # no system has smaller pages
_LONGEST_SHUFFLED_STEP = 4


class Addresses(NamedTuple):
    """Where a gang's elements lie. `offsets` builds all the lanes' offsets from `base`, as a vector.

    If they are evenly spaced, `first` is lane 0's address and `step` the spacing in elements; where that is
    only likely, `is_even` tells.
    """

    element: Type
    base: Value
    offsets: Callable[[], Value]
    first: Value | None = None
    step: int | Value = 0
    is_even: Value | None = None
    notes: str = ""
    alignment: int = 0  # of `first`, where more than an element's is known


class GangMemory:
    def __init__(self, f: Function, masks: Masks) -> None:
        self._f = f
        self._masks = masks
        self._lanes = masks.lanes

    def load(self, at: Addresses) -> Value:
        if at.first is None:
            return self._gather(at)
        if at.is_even is None:
            return self._load_even(at)
        return self._either(at.is_even, lambda: self._load_even(at), lambda: self._gather(at, is_rare=True))

    def store(self, at: Addresses, values: Value) -> None:
        if at.first is None or at.step == 0:
            self._scatter(at, values)
        elif at.is_even is None:
            self._store_even(at, values)
        else:
            for is_even in self._f.if_else(at.is_even, likely=True):
                self._store_even(at, values) if is_even else self._store_each_running(at, values)

    def _either(self, condition: Value, usual: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        result = None
        for taken in self._f.if_else(condition, likely=True):
            value = usual() if taken else otherwise()
            result = result or self._f.variable(value.type)
            result.set(value)
        assert result
        return result.get()

    def _has_masked_access(self, element: Type) -> bool:
        unit = self._masks.unit
        return unit.mask_registers or (unit.masked_words and element.bits >= 32)

    # Loads

    def _load_even(self, at: Addresses) -> Value:
        f, masks = self._f, self._masks
        assert at.first
        if at.step == 0:
            return f.splat(f.load(at.element, at.first, extra=at.notes), self._lanes)
        if at.step == 1 and self._has_masked_access(at.element):
            type = vector(at.element, self._lanes)

            def masked() -> Value:
                assert at.first
                name = f"llvm.masked.load.{type.suffix}.{at.first.type.suffix}"
                return f.call(name, type, at.first, masks.to_bools(masks.current), constant(type, 0))

            return self._either(masks.is_full, lambda: self._load_all(at), masked)
        can_load_all = masks.is_full
        if isinstance(at.step, int) and 0 < at.step <= _LONGEST_SHUFFLED_STEP:
            # Some lane is on, so its page is mapped; what the others read there is never used.
            span = ((self._lanes - 1) * at.step + 1) * at.element.bits // 8
            within = f.and_(f.cast("ptrtoint", at.first, I64), _PAGE - 1)
            can_load_all = f.or_(can_load_all, f.compare("ule", within, _PAGE - span))
        return self._either(can_load_all, lambda: self._load_all(at), lambda: self._gather(at, is_rare=True))

    def _load_all(self, at: Addresses) -> Value:
        f, lanes, step = self._f, self._lanes, at.step
        assert at.first
        if step == 1:
            return f.load(vector(at.element, lanes), at.first, align=at.alignment, extra=at.notes)
        if step == -1:
            lowest = f.offset(at.first, 1 - lanes, at.element)
            return f.shuffle(
                f.load(vector(at.element, lanes), lowest, extra=at.notes), range(lanes - 1, -1, -1)
            )
        if isinstance(step, int) and 0 < step <= _LONGEST_SHUFFLED_STEP:
            # Two halves, which overlap so that neither reaches past the last lane's element.
            half = vector(at.element, lanes // 2 * step)
            starts = at.first, f.offset(at.first, half.lanes - step + 1, at.element)
            low, high = (f.load(half, start, extra=at.notes) for start in starts)
            picks = [*range(0, half.lanes, step), *range(half.lanes + step - 1, 2 * half.lanes, step)]
            return f.shuffle(low, picks, high)
        return self._assemble(at, self._spaced(at))

    def _spaced(self, at: Addresses) -> list[Value]:
        assert at.first
        addresses = [at.first]
        for _ in range(self._lanes - 1):
            addresses.append(self._f.offset(addresses[-1], at.step, at.element))
        return addresses

    def _assemble(self, at: Addresses, addresses: list[Value]) -> Value:
        result = undefined(vector(at.element, self._lanes))
        for lane, address in enumerate(addresses):
            result = self._f.insert(result, self._f.load(at.element, address, extra=at.notes), lane)
        return result

    def _gather(self, at: Addresses, *, is_rare: bool = False) -> Value:
        f, masks = self._f, self._masks
        type, running = vector(at.element, self._lanes), masks.to_bools(masks.current)
        if masks.unit.mask_registers and at.element.bits >= 32:
            pointers = f.offset(at.base, at.offsets(), at.element)
            name = f"llvm.masked.gather.{type.suffix}.{pointers.type.suffix}"
            return f.call(name, type, pointers, running, constant(type, 0))
        # An array that one lane may read has a first element, which the lanes that are off read.
        offsets = f.select(running, at.offsets(), 0)
        if not is_rare:
            return self._assemble(
                at, [self._lane_address(at, f.extract(offsets, n)) for n in range(self._lanes)]
            )
        spilled, loaded = self._spill(offsets), f.allocate(type)
        with f.for_range(0, constant(I64, self._lanes)) as lane:
            address = self._lane_address(at, self._item(spilled, offsets.type, lane))
            f.store(f.load(at.element, address), f.offset(loaded, lane, at.element))
        return f.load(type, loaded)

    def _lane_address(self, at: Addresses, offset: Value) -> Value:
        return self._f.offset(at.base, offset, at.element)

    def _spill(self, values: Value) -> Value:
        memory = self._f.allocate(values.type)
        self._f.store(values, memory)
        return memory

    def _item(self, memory: Value, type: Type, lane: Value) -> Value:
        return self._f.load(type.element, self._f.offset(memory, lane, type.element))

    # Stores

    def _store_even(self, at: Addresses, values: Value) -> None:
        f, masks = self._f, self._masks
        assert at.first
        for is_full in f.if_else(masks.is_full, likely=True):
            if is_full:
                self._store_all(at, values)
            elif at.step == 1 and self._has_masked_access(at.element):
                name = f"llvm.masked.store.{values.type.suffix}.{at.first.type.suffix}"
                f.call(name, VOID, values, at.first, masks.to_bools(masks.current))
            else:
                self._store_each_running(at, values)

    def _store_all(self, at: Addresses, values: Value) -> None:
        f, lanes = self._f, self._lanes
        assert at.first
        if at.step == 1:
            f.store(values, at.first, align=at.alignment, extra=at.notes)
        elif at.step == -1:
            f.store(
                f.shuffle(values, range(lanes - 1, -1, -1)),
                f.offset(at.first, 1 - lanes, at.element),
                extra=at.notes,
            )
        else:
            for lane, address in enumerate(self._spaced(at)):
                f.store(f.extract(values, lane), address, extra=at.notes)

    def _scatter(self, at: Addresses, values: Value) -> None:
        f = self._f
        for is_full in f.if_else(self._masks.is_full):
            if is_full:
                offsets = at.offsets()
                for lane in range(self._lanes):
                    f.store(
                        f.extract(values, lane),
                        self._lane_address(at, f.extract(offsets, lane)),
                        extra=at.notes,
                    )
            else:
                self._store_each_running(at, values)

    def _store_each_running(self, at: Addresses, values: Value) -> None:
        f, masks, offsets = self._f, self._masks, at.offsets()
        spilled_offsets, spilled = self._spill(offsets), self._spill(values)
        bits = masks.bits(masks.current)
        left = f.variable(bits.type, bits)
        with f.loop() as loop:
            bits = left.get()
            f.jump_if(f.compare("eq", bits, 0), loop.exit)
            lane = masks.lowest(bits)
            address = self._lane_address(at, self._item(spilled_offsets, offsets.type, lane))
            f.store(self._item(spilled, values.type, lane), address)
            left.set(f.and_(bits, f.sub(bits, 1)))

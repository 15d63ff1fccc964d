"""Finds accesses to neighbouring fields of each work-item's record, such as the coordinates of its point.

Made one by one they are scattered. Stores that leave no gap are contiguous when made together. Other fields
take one access for each lane and each 128 bits, whether the records lie in order or each lane picks its own.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import count, islice, takewhile
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing, unchanging
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP, Lanes
from polykern.compiler.ir.nodes import blocks_of, escapes
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, Effect

_ROW_BITS = 128


class Records(NamedTuple):
    """For each access to a field, those that are made together with it."""

    stores: Mapping[ir.Value, Sequence[ir.Value]]
    loads: Mapping[ir.Value, Sequence[ir.Value]]

    @staticmethod
    def of(kernel: ir.Kernel, lanes: Lanes, aliasing: Aliasing, walking: Container[ir.Value] = ()) -> Records:
        return Records(
            *(find(kernel, lanes, aliasing, walking) for find in (interleaved_stores, _gathered_rows))
        )

    def contiguous(self, lanes: Lanes) -> set[ir.Value]:
        return {store for store, all in self.stores.items() if leave_no_gap(all, lanes)}

    def sharing(self) -> dict[ir.Value, int]:
        """How many accesses a lane makes with the one instruction that makes each."""
        rows = [*self.loads.values(), *(row for all in self.stores.values() for row in rows_of(all))]
        return {access: len(row) for row in rows for access in row}


def interleaved_stores(
    kernel: ir.Kernel, lanes: Lanes, aliasing: Aliasing, walking: Container[ir.Value] = ()
) -> dict[ir.Value, list[ir.Value]]:
    """For each such store, those that belong with it, by element. All can wait for the last of them."""
    found: dict[ir.Value, list[ir.Value]] = {}
    for block in _blocks(kernel):
        records: dict[tuple[ir.Buffer, ir.Value], list[ir.Value]] = {}
        for store in block:
            if isinstance(store, ir.Value) and store.op == "store" and store.data.words:
                records.setdefault((store.data, _split(store)[0]), []).append(store)
        for stores in records.values():
            ordered = sorted(stores, key=lambda store: _split(store)[1])
            has_rows = all(_is_far(store, lanes, walking) for store in stores) and any(
                row[1:] for row in rows_of(stores)
            )
            is_distinct = len({_split(store)[1] for store in stores}) == len(stores)
            if (
                is_distinct
                and (leave_no_gap(ordered, lanes) or has_rows)
                and _can_wait(stores, block, aliasing)
            ):
                found |= dict.fromkeys(stores, ordered)
    return found


def leave_no_gap(ordered: Sequence[ir.Value], lanes: Lanes) -> bool:
    offset, span = ordered[0].args[0], _split(ordered[-1])[1] - _split(ordered[0])[1] + 1
    return 1 < len(ordered) == span <= LONGEST_SHUFFLED_STEP and lanes.steps.get(offset) == span


def _gathered_rows(
    kernel: ir.Kernel, lanes: Lanes, aliasing: Aliasing, walking: Container[ir.Value]
) -> dict[ir.Value, list[ir.Value]]:
    """For each such load, those that belong with it, by element. All can be made with the first of them."""
    records: dict[tuple[object, ir.Buffer, ir.Value], list[ir.Value]] = {}
    for block in _blocks(kernel):
        stretch = unchecked = object()
        for value in block:
            if not isinstance(value, ir.Value) or OPERATIONS[value.op].effect is Effect.REQUIRED:
                stretch = object()
                unchecked = unchecked if isinstance(value, ir.Value) and value.op == "store" else stretch
            elif value.op == "load" and _is_far(value, lanes, walking):
                key = value.data, _split(value)[0]
                is_later = stretch is not unchecked and (unchecked, *key) in records
                passes_stores = is_later and unchanging([value.data], kernel, aliasing)
                records.setdefault((unchecked if passes_stores else stretch, *key), []).append(value)
    rows = (row for loads in records.values() for row in rows_of(loads) if row[1:])
    return {load: row for row in rows for load in row}


def rows_of(accesses: Sequence[ir.Value]) -> Iterator[list[ir.Value]]:
    """A record's accesses, in runs of neighbours that one instruction can make."""
    fields = {_split(access)[1]: access for access in reversed(accesses)}
    while fields:
        places = takewhile(fields.__contains__, count(min(fields)))
        yield [fields.pop(place) for place in list(islice(places, _ROW_BITS // accesses[0].data.type.bits))]


def _is_far(access: ir.Value, lanes: Lanes, walking: Container[ir.Value]) -> bool:
    """Whether the lanes' elements lie too far apart to be picked from vectors."""
    offset = access.args[0]
    if not access.data.words or access.data.type.bits < 32 or access in walking:
        return False
    if (step := lanes.step(offset)) is not None:
        return offset in lanes.steps and abs(step) > LONGEST_SHUFFLED_STEP
    return offset in lanes.steps or (offset.type is ir.I32 and not lanes.rises_slowly(offset))


def _blocks(kernel: ir.Kernel) -> list[ir.Block]:
    return [kernel.body, *(inner for statement in ir.walk(kernel.body) for inner in blocks_of(statement))]


def _split(access: ir.Value) -> tuple[ir.Value, int]:
    """Where the record starts, and the field's place in it."""
    start, place = access.args[0], 0
    while start.op == "add" and start.args[1].op == "constant":
        start, place = start.args[0], place + start.args[1].data
    return start, place


def _can_wait(stores: list[ir.Value], block: ir.Block, aliasing: Aliasing) -> bool:
    """Whether nothing between the stores could notice that they are made later."""
    buffer, row, waiting, others = stores[0].data, _split(stores[0])[0], set(), set()
    between = block[block.index(stores[0]) : block.index(stores[-1])]
    if escapes(between):
        return False
    for value in ir.instructions(between):
        if value in stores:
            waiting.add(_split(value)[1])
        elif value.op in ACCESSES and value.data is not buffer:
            others.add(value.data)
        elif value.op == "load":
            if _split(value)[0] is not row or _split(value)[1] in waiting:
                return False
        elif OPERATIONS[value.op].effect is Effect.REQUIRED and value.op != "check":
            return False
    return aliasing.apart(buffer, others)

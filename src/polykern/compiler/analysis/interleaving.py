"""Finds stores that together fill whole short rows, such as the three coordinates of each work-item's point.

Made one by one they are scattered; made together they are contiguous. Likewise loads of a row that each
work-item picks for itself, such as a neighbour's coordinates, take one access for each lane.
"""

from __future__ import annotations

from itertools import count, islice, takewhile

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP, Lanes
from polykern.compiler.ir.nodes import blocks_of, escapes
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, Effect

_ROW_BITS = 128


def interleaved_stores(kernel: ir.Kernel, lanes: Lanes, aliasing: Aliasing) -> dict[ir.Value, list[ir.Value]]:
    """For each such store, those that belong with it, by element. All can wait for the last of them."""
    found: dict[ir.Value, list[ir.Value]] = {}
    for block in _blocks(kernel):
        rows: dict[tuple[ir.Buffer, ir.Value], list[ir.Value]] = {}
        for store in block:
            if (
                isinstance(store, ir.Value)
                and store.op == "store"
                and store.args[0] in lanes.steps
                and store.data.words
            ):
                rows.setdefault((store.data, _split(store)[0]), []).append(store)
        for stores in rows.values():
            ordered = sorted(stores, key=lambda store: _split(store)[1])
            places = [_split(store)[1] - _split(ordered[0])[1] for store in ordered]
            fills = lanes.step(stores[0].args[0]) == len(stores) and places == list(range(len(stores)))
            if fills and 1 < len(stores) <= LONGEST_SHUFFLED_STEP and _can_wait(stores, block, aliasing):
                found |= dict.fromkeys(stores, ordered)
    return found


def gathered_rows(kernel: ir.Kernel, lanes: Lanes) -> dict[ir.Value, list[ir.Value]]:
    """For each such load, those that belong with it, by element. All can be made with the first of them."""
    rows: dict[tuple[object, ir.Buffer, ir.Value], dict[int, ir.Value]] = {}
    for block in _blocks(kernel):
        stretch = object()
        for value in block:
            if not isinstance(value, ir.Value) or OPERATIONS[value.op].effect is Effect.REQUIRED:
                stretch = object()
            elif _is_gather(value, lanes):
                start, place = _split(value)
                rows.setdefault((stretch, value.data, start), {}).setdefault(place, value)
    found: dict[ir.Value, list[ir.Value]] = {}
    for (_, buffer, _), loads in rows.items():
        while loads:
            places = takewhile(loads.__contains__, count(min(loads)))
            row = [loads.pop(place) for place in list(islice(places, _ROW_BITS // buffer.type.bits))]
            found |= dict.fromkeys(row if row[1:] else (), row)
    return found


def _is_gather(value: ir.Value, lanes: Lanes) -> bool:
    is_load = value.op == "load" and value.data.words and value.type.bits >= 32
    if not is_load or (offset := value.args[0]).type is not ir.I32:
        return False
    return lanes.step(offset) is None and not lanes.rises_slowly(offset)


def _blocks(kernel: ir.Kernel) -> list[ir.Block]:
    return [kernel.body, *(inner for statement in ir.walk(kernel.body) for inner in blocks_of(statement))]


def _split(access: ir.Value) -> tuple[ir.Value, int]:
    offset = access.args[0]
    is_moved = offset.op == "add" and offset.args[1].op == "constant"
    return (offset.args[0], offset.args[1].data) if is_moved else (offset, 0)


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

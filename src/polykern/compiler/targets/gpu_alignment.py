"""Finds what a launch must align for LLVM to join neighbouring accesses of a GPU's thread into wide ones.

They are the trips of a loop along a row, the fields of a record, or a thread's several work-items. Threads
that each walk their own row then ask the cache a quarter as often.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import counted
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.guards import Assumptions, Condition, all_of, at_least_zero, is_multiple
from polykern.compiler.ir.idioms import displaced, known_factor
from polykern.compiler.ir.nodes import ALIGNMENT
from polykern.compiler.ir.operations import NO_WRAP
from polykern.spec import Word

_TRIPS_JOINED = 4
_FEWEST_ITEMS = 512  # A smaller launch is not worth a variant for its shapes.


class Promise(NamedTuple):
    """An access lies at a multiple of so many `elements`, plus its constant part and any `counter`."""

    start: ir.Value
    elements: int
    counter: ir.Value | None = None
    is_for_first_item: bool = False  # of a thread, and not for its others


def promises(
    kernel: ir.Kernel, lanes: Lanes, items: int, assumptions: Assumptions
) -> dict[ir.Value, Promise]:
    """`items` is how many work-items' accesses are to be joined."""
    wanted: dict[ir.Buffer, dict[ir.Value, Promise]] = defaultdict(dict)
    multiples: dict[ir.Buffer, list[Condition]] = defaultdict(list)
    for access, promise in () if kernel.is_team else _joinable(kernel, lanes, items):
        elements = min(promise.elements, ALIGNMENT // access.data.type.bytes)
        words = _factors(promise.start, elements, lanes if promise.is_for_first_item else None)
        if elements > 1 and words is not None:
            wanted[access.data][access] = promise._replace(elements=elements)
            multiples[access.data] += (is_multiple([(1, (word,))], elements) for word in words)
    sizes = tuple(Word.GLOBAL_SIZE + dimension for dimension in range(kernel.rank))
    is_large = [at_least_zero([(1, sizes), (-_FEWEST_ITEMS, ())])]
    granted: dict[ir.Value, Promise] = {}
    for buffer, own in multiples.items():
        if assumptions.wish(all_of([starts_aligned(buffer), *own, *(own and is_large)])):
            granted |= wanted[buffer]
    return granted


def starts_aligned(buffer: ir.Buffer) -> Condition:
    assert buffer.words
    return is_multiple([(1, (buffer.words.address,))], ALIGNMENT)


def _accesses(block: ir.Block) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each with its offset, less any constant part."""
    for value in ir.instructions(block):
        if value.op in ("load", "store") and value.data.words:
            yield value, (displaced(value.args[0]) or value.args)[0]


def _joinable(kernel: ir.Kernel, lanes: Lanes, items: int) -> Iterator[tuple[ir.Value, Promise]]:
    """A later promise for an access is the better one."""
    records: dict[tuple[object, ...], set[ir.Value]] = defaultdict(set)
    for access, start in _accesses(kernel.body):
        records[access.op, access.data, start].add(access.args[0])
    for access, start in _accesses(kernel.body):
        if len(records[access.op, access.data, start]) > 1:
            yield access, Promise(start, known_factor(start))
        if items > 1 and start in lanes.steps:
            yield access, Promise(start, items, is_for_first_item=True)
    loops = (counted(statement) for statement in ir.walk(kernel.body) if isinstance(statement, ir.Loop))
    for loop in loops:
        for access, offset in _accesses(loop.rest) if loop and loop.start.op == "constant" else ():
            assert loop
            parts = offset.args if offset.data is NO_WRAP else (offset, ir.constant(offset.type, 0))
            for counter, start in parts, parts[::-1]:
                if counter is loop.counter and start not in loop.inside:
                    yield access, Promise(start, _TRIPS_JOINED, counter)


def _factors(value: ir.Value, elements: int, gang: Lanes | None) -> list[int] | None:
    """The words that must be multiples of `elements` for a value to be one; None if none would do."""
    if not known_factor(value) % elements or (gang and not value.serial and gang.varies(value)):
        return []
    if value.op == "word":
        return [value.data.number] if value.data.number >= Word.ARGUMENTS else None
    if value.op not in ("add", "sub", "mul", "cast") or not value.args[0].type.is_integer:
        return None
    parts = [found for arg in value.args if (found := _factors(arg, elements, gang)) is not None]
    if value.op == "mul":
        return min(parts, key=len, default=None)
    return [word for part in parts for word in part] if len(parts) == len(value.args) else None

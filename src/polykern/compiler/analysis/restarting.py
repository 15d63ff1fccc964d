"""Finds the places from which a gang could start again, since all that it has done by then can be redone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from polykern.compiler import ir
from polykern.compiler.analysis.aliasing import Aliasing
from polykern.compiler.ir.nodes import blocks_of
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, RETRY, Effect


def restartable(
    kernel: ir.Kernel, aliasing: Aliasing, is_wanted: Callable[[ir.Value], bool]
) -> set[ir.Value]:
    """Those of the wanted instructions."""
    read = _read(kernel)
    found: set[ir.Value] = set()
    done: list[ir.Value] = []
    for values in _stages(kernel.body):
        done += values
        if wanted := list(filter(is_wanted, values)):
            if not _can_be_redone(done, read, aliasing):
                break
            found.update(wanted)
            done.clear()
    return found


def may_run_twice(kernel: ir.Kernel, aliasing: Aliasing) -> bool:
    """Whether that would go unnoticed, for any work-item."""
    return _can_be_redone(ir.instructions(kernel.body), _read(kernel), aliasing)


def _read(kernel: ir.Kernel) -> set[ir.Buffer]:
    return {v.data for v in ir.instructions(kernel.body) if v.op in ACCESSES and v.op != "store"}


def _can_be_redone(values: Iterable[ir.Value], read: set[ir.Buffer], aliasing: Aliasing) -> bool:
    """A store can, if the kernel never reads what it changed."""
    effects = (v for v in values if OPERATIONS[v.op].effect is Effect.REQUIRED and v.op != "check")
    shared = [v for v in effects if v.op not in ("store", "allocate") or v.data.space != "private"]
    is_plain = all(v.op == "store" and v.data not in read for v in shared)  # first, to make no idle wish
    return is_plain and all(aliasing.apart(v.data, read) for v in shared)


def retries_safely(kernel: ir.Kernel, aliasing: Aliasing) -> bool:
    """Whether every check that is marked `RETRY` is at such a place. A pass may swap the arms of an `If`."""
    retries = {value for value in ir.instructions(kernel.body) if value.data is RETRY}
    return retries == restartable(kernel, aliasing, retries.__contains__)


def _stages(block: ir.Block) -> Iterator[list[ir.Value]]:
    """The instructions in the order in which a gang runs them. Those of a loop have none."""
    for statement in block:
        if isinstance(statement, ir.Value | ir.Loop):
            yield list(ir.instructions([statement]))
        else:
            for inner in blocks_of(statement):
                yield from _stages(inner)

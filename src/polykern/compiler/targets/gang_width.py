"""Chooses how many work-items a CPU runs at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import Lanes
from polykern.compiler.ir.nodes import blocks_of, escapes
from polykern.compiler.ir.operations import OPERATIONS
from polykern.compiler.targets.llvm.masks import VectorUnit

_TRIPS = 16  # what a loop is taken to run
_MOST_LANES = 64


class Gang(NamedTuple):
    """`lanes` is 1 for no vectors at all. `element_bits` is the width of most varying values."""

    lanes: int
    element_bits: int
    gathers: int


class _Weighted(NamedTuple):
    statement: ir.Statement
    runs: float
    use_of_lanes: float


def _weighted(block: ir.Block, lanes: Lanes, runs: float = 1, use: float = 1) -> Iterator[_Weighted]:
    """Each statement, with guesses at how often it runs and at the share of lanes that are on then."""
    for statement in block:
        yield _Weighted(statement, runs, use)
        inner_runs, inner_use = runs, use
        if isinstance(statement, ir.Loop):
            inner_runs *= _TRIPS
            exits = (s for s in statement.body if isinstance(s, ir.If) and escapes([s]))
            inner_use *= 0.5 if any(lanes.varies(exit.condition) for exit in exits) else 1
        elif isinstance(statement, ir.If):
            inner_runs *= 0.5
        for inner in blocks_of(statement):
            yield from _weighted(inner, lanes, inner_runs, inner_use)


def is_scattered(access: ir.Value, lanes: Lanes) -> bool:
    """Whether a gang must read or write these elements one by one."""
    step = lanes.step(access.args[0])
    return step is None or not (-1 <= step <= (4 if access.op == "load" else 1))


def choose_gang(kernel: ir.Kernel, lanes: Lanes, unit: VectorUnit) -> Gang:
    weighted = list(_weighted(kernel.body, lanes))
    values = [(s, runs, use) for s, runs, use in weighted if isinstance(s, ir.Value)]
    widths: Counter[int] = Counter()
    for value, runs, _ in values:
        if not lanes.is_scalar(value) and value.type.bits > 1:
            widths[value.type.bits] += round(runs * 16)
    bits = max(widths, key=lambda width: widths[width] * width, default=32)
    native = unit.bits // bits
    scattered = [v for v, _, _ in values if v.op in ("load", "store") and is_scattered(v, lanes)]

    one_by_one = together = 0.0
    for value, runs, use in values:
        cost = OPERATIONS[value.op].cost
        one_by_one += runs * cost
        if value in scattered or (
            value.op in ("quotient", "mulhi") and value.type.bits == 64 and lanes.varies(value)
        ):
            together += runs / use * (cost + 1.5)
        else:
            together += (
                runs / use * cost * max(1 if lanes.is_scalar(value) else value.type.bits / bits, 1) / native
            )
    one_by_one += sum(
        4 * runs
        for s, runs, _ in weighted
        if isinstance(s, ir.If) and lanes.varies(s.condition) and not escapes([s])
    )
    if one_by_one < together:
        return Gang(1, bits, 0)
    return Gang(
        min(native * _registers_per_value(weighted, lanes, bool(scattered)), _MOST_LANES),
        bits,
        len(scattered),
    )


def _registers_per_value(weighted: list[_Weighted], lanes: Lanes, has_gathers: bool) -> int:
    """More than one gives the processor independent chains to overlap, until values spill."""
    if has_gathers:
        return 1
    loops = [s for s, _, _ in weighted if isinstance(s, ir.Loop)]
    carried = max((sum(map(lanes.varies, loop.parameters)) for loop in loops), default=0)
    return 4 if 0 < carried <= 2 else 2

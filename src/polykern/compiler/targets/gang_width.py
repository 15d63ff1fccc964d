"""Chooses how many work-items a CPU runs at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.analysis.lanes import LONGEST_SHUFFLED_STEP, Lanes
from polykern.compiler.analysis.ragged_loops import loads_in_lanes, ways_apart
from polykern.compiler.ir.nodes import escapes, expectation, has_loops
from polykern.compiler.ir.operations import ACCESSES, ATOMICS, OPERATIONS
from polykern.compiler.targets.llvm.gang_arithmetic import is_usually_small
from polykern.compiler.targets.llvm.vectors import Gang, VectorUnit

_TRIPS = 16  # what a loop is taken to run
_RARE = 0.001
_WRONG_GUESS = 4  # instructions, on average for each branch
_LATENCY = 6  # instructions, for each load that the next trip waits for
_LANE_COSTS = {"store": 4}  # to move one lane's operands out of vectors, where it is not the usual
_DIVISION_BITS = 128  # It takes as long as on elements this wide.
_FEW_GATHERS = 2
_LONG_CHAIN, _LONG_KERNEL = 24, 400  # in vector instructions
_ENOUGH_CHAINS = 3  # side by side in one vector's work, to keep a core busy
_MOST_LANES, _MOST_GATHERING_LANES = 64, 32
_CAN_WAIT = ("atomic_cas", "atomic_exchange", "atomic_load")


class _Weighted(NamedTuple):
    statement: ir.Statement
    runs: float
    use_of_lanes: float


def _weighted(block: ir.Block, lanes: Lanes, runs: float = 1, use: float = 1) -> Iterator[_Weighted]:
    """Each statement, with guesses at how often it runs and at the share of lanes that are on then."""
    for statement in block:
        yield _Weighted(statement, runs, use)
        if isinstance(statement, ir.Loop):
            share = 0.5 ** len(ways_apart(statement, lanes))
            yield from _weighted(statement.body, lanes, runs * _TRIPS, use * share)
        elif isinstance(statement, ir.Scope):
            yield from _weighted(statement.body, lanes, runs, use)
        elif isinstance(statement, ir.If) and statement.condition.op == "each_item":
            yield from _weighted(statement.then, lanes, runs, use)
        elif isinstance(statement, ir.If):
            chance = {None: 0.5, False: _RARE, True: 1 - _RARE}[expectation(statement.condition)]
            yield from _weighted(statement.then, lanes, runs * chance, use)
            yield from _weighted(statement.otherwise, lanes, runs * (1 - chance), use)
            if chance > 0.5 and ir.terminates(statement.then):
                runs *= _RARE


def is_scattered(access: ir.Value, lanes: Lanes) -> bool:
    """Whether a gang must read or write these elements one by one."""
    step = lanes.step(access.args[0])
    if access.op in ATOMICS or access.data.space == "private":
        return lanes.varies(access.args[0])
    return step is None or not (-1 <= step <= (LONGEST_SHUFFLED_STEP if access.op == "load" else 1))


def element_bits(kernel: ir.Kernel) -> int:
    """Of a team's usual values."""
    return 64 if any(value.type is ir.F64 for value in ir.instructions(kernel.body)) else 32


class Weighed(NamedTuple):
    """The costs are in instructions for each work-item. `trips` has the loops that are not rare."""

    gang: Gang
    one_by_one: float = 0
    together: float = 0
    trips: Mapping[ir.Loop, float] = {}


def weigh(
    kernel: ir.Kernel,
    lanes: Lanes,
    unit: VectorUnit,
    in_blocks: Collection[ir.Value],
    sharing: Mapping[ir.Value, int],
) -> Weighed:
    """`sharing` says how many accesses a lane makes with one instruction."""
    if kernel.is_team and kernel.local_size:  # The gang is the team.
        bits, size = element_bits(kernel), kernel.local_size[-1]
        return Weighed(Gang(width := min(unit.bits // bits, size), size // width, bits))
    weighted = list(_weighted(kernel.body, lanes))
    values = [(s, runs, use) for s, runs, use in weighted if isinstance(s, ir.Value)]
    loops = (statement for statement, _, _ in weighted if isinstance(statement, ir.Loop))
    if any(value.op in _CAN_WAIT for loop in loops for value in ir.instructions(loop.body)):
        return Weighed(Gang(1))  # Lanes run in step, so one that waits for another's lock would never get it.
    widths: Counter[int] = Counter()
    for value, runs, _ in values:
        if not lanes.is_scalar(value) and value.type.bits > 1:
            widths[value.type.bits] += round(runs * 16)
    bits = max(widths, key=lambda width: widths[width] * width, default=32)
    native = unit.bits // bits
    accesses = (value for value, runs, _ in values if value.op in ACCESSES and runs >= _RARE * _TRIPS * 4)
    scattered = {access for access in accesses if access not in in_blocks and is_scattered(access, lanes)}

    one_by_one = together = 0.0
    for value, runs, use in values:
        cost = 3 if value.op in ATOMICS else OPERATIONS[value.op].cost
        one_by_one += runs * cost
        is_wide = value.op == "mulhi" or (value.op == "quotient" and not is_usually_small(value))
        if value in scattered or (is_wide and value.type.bits == 64 and lanes.varies(value)):
            together += runs / use * (cost + _LANE_COSTS.get(value.op, 1.5)) / sharing.get(value, 1)
        else:
            width = _DIVISION_BITS if value.op == "quotient" else value.type.bits
            together += runs / use * cost * (1 if lanes.is_scalar(value) else max(width / bits, 1)) / native
    guesses = (
        runs * (_TRIPS if isinstance(s, ir.Loop) else 1)
        for s, runs, _ in weighted
        if _is_unforeseeable(s, lanes)
    )
    waits = sum(runs * _TRIPS * _chased(s, lanes) for s, runs, _ in weighted if isinstance(s, ir.Loop))
    one_by_one += _WRONG_GUESS * sum(guesses) + _LATENCY * waits
    trips = {s: runs * _TRIPS for s, runs, _ in weighted if isinstance(s, ir.Loop) and runs >= _RARE * _TRIPS}
    if one_by_one < together:
        return Weighed(Gang(1), one_by_one, together, trips)
    pieces = min(_pieces(weighted, lanes, unit), _MOST_LANES // native)
    if gathers := {access for access in scattered if access.op not in ATOMICS}:
        # Other vectors fill the time that a loop waits. Without one, they would only lengthen the code.
        is_brief = len(gathers) > _FEW_GATHERS and not has_loops(kernel.body)
        pieces = 1 if is_brief else pieces if waits else min(pieces, max(_MOST_GATHERING_LANES // native, 1))
    if kernel.local_size:  # a gang lies within one row of its group
        row = kernel.local_size[-1]
        native = min(native, 1 << (row - 1).bit_length())
        pieces = max(count for count in range(1, pieces + 1) if -(-row // native) % count == 0)
    return Weighed(Gang(native, pieces, bits) if native > 1 else Gang(1), one_by_one, together, trips)


def _pieces(weighted: list[_Weighted], lanes: Lanes, unit: VectorUnit) -> int:
    """More than one vector gives the processor independent chains to overlap, until values spill."""
    loops = [
        (runs, s)
        for s, runs, _ in weighted
        if isinstance(s, ir.Loop) and runs >= _RARE * _TRIPS and not _has_regions(s)
    ]
    if not loops:
        vectors = {s: min(runs, 1) for s, runs, _ in weighted if isinstance(s, ir.Value)}
        vectors = {value: runs for value, runs in vectors.items() if not lanes.is_scalar(value)}
        work = sum(vectors.values())
        has_chain = _LONG_CHAIN <= work < _ENOUGH_CHAINS * _longest_chain(vectors) or any(
            isinstance(s, ir.Value) and s.op == "accumulate" for s, _, _ in weighted
        )
        return 4 if has_chain and work <= _LONG_KERNEL else 2
    _, hottest = max(loops, key=lambda pair: pair[0])
    carried = sum(not lanes.is_scalar(parameter) for parameter in hottest.parameters)
    if ways_apart(hottest, lanes):  # it also carries a mask and a result
        return min(max((unit.registers - 4) // (carried + 2), 3 if loads_in_lanes(hottest, lanes) else 2), 4)
    return 4 if 4 * carried <= unit.registers // 2 else 2


def _longest_chain(runs: Mapping[ir.Value, float]) -> float:
    """Of instructions that wait for each other. A merge is taken to wait for all before it."""
    ends: dict[ir.Value, float] = {}
    longest = 0.0
    for value, share in runs.items():
        waits = (ends.setdefault(arg, longest if arg.op == "merge" else 0) for arg in value.args)
        ends[value] = max(waits, default=0) + share
        longest = max(longest, ends[value])
    return longest


def _has_regions(loop: ir.Loop) -> bool:
    return any(isinstance(s, ir.If) and s.condition.op == "each_item" for s in ir.walk(loop.body))


def _chased(loop: ir.Loop, lanes: Lanes) -> int:
    """The most loads in a row that lead from a parameter to its next value, as down a tree."""
    most = 0
    for parameter, following in zip(loop.parameters, loop.following, strict=True):
        loads = {parameter: 0} if not lanes.is_scalar(parameter) else {}
        for value in loop.body if loads else ():
            if isinstance(value, ir.Value) and (before := [loads[arg] for arg in value.args if arg in loads]):
                loads[value] = max(before) + (value.op == "load")
        most = max(most, loads.get(following, 0))
    return most


def _is_unforeseeable(statement: ir.Statement, lanes: Lanes) -> bool:
    """Whether a processor would often guess wrong at a branch, or at a loop that searches memory."""
    if isinstance(statement, ir.Loop):
        opening = takewhile(lambda s: isinstance(s, ir.Value), statement.body)
        return any(isinstance(s, ir.Value) and s.op == "load" and lanes.varies(s) for s in opening)
    return isinstance(statement, ir.If) and lanes.varies(statement.condition) and not escapes([statement])

"""An entry as generated code sees it. Only a thread that holds the GIL uses one, so the GIL is its lock."""

from __future__ import annotations

from ctypes import Structure, addressof, c_int64, c_void_p
from typing import NamedTuple

from polykern.adapters.groups import fixed_block
from polykern.compiler.plan import Passed, Plan
from polykern.spec import OPAQUE_OFFSET_BITS, Passing

NEVER = -1
"""The `epoch` of an entry whose arguments must all be set."""


class Limits(NamedTuple):
    """What a device allows one entry."""

    compute_units: int
    is_cpu: bool
    most_threads: int  # in a group of this entry
    most_shape: tuple[int, int, int]  # the same along x, y and z
    most_blocks: tuple[int, int, int]  # groups in one call of the driver


class Parameter(Structure):
    """Its value is `words[word] & mask | fixed`; or, past 8 bytes, the words themselves."""

    _fields_ = (
        ("passing", c_int64),
        ("word", c_int64),
        ("nbytes", c_int64),
        ("mask", c_int64),
        ("opaque_mask", c_int64),  # in its place, for a word that is opaque
        ("fixed", c_int64),
        ("value", c_int64),  # the last that was set
        ("bytes", c_void_p),  # where that lies: at `value`, or elsewhere if it is longer
    )


class Entry(Structure):
    """Put it first in the state of a `Submitter`, and fill it with `describe`."""

    _fields_ = (
        ("count", c_int64),
        ("parameters", c_void_p),
        ("epoch", c_int64),  # the device's, when the arguments were set
        ("rank", c_int64),
        ("items_per_thread", c_int64),
        ("team", c_int64),
        ("strides", c_int64),
        ("is_foreign", c_int64),
        ("is_cpu", c_int64),
        ("runs_alone", c_int64),
        ("multiprocessors", c_int64),
        ("most_threads", c_int64),
        *((f"most_blocks_{axis}", c_int64) for axis in "xyz"),
        *((f"block_{axis}", c_int64) for axis in "xyz"),  # all 0 if any shape will do
        *((f"{name}_{axis}", c_int64) for name in ("size", "shape", "grid") for axis in "xyz"),  # the last
    )


def describe(entry: Entry, plan: Plan, limits: Limits, table: int = 0) -> object:
    """Fill in an entry, and give what must live as long as it does. `table` is the word of its table."""
    passed = plan.call.arguments if plan.call else plan.parameters
    parameters = (Parameter * len(passed))()
    kept: list[object] = [parameters]
    for parameter, one in zip(parameters, passed, strict=True):
        parameter.passing, parameter.nbytes = one.passing, one.nbytes
        parameter.mask = _mask(one, 0)
        parameter.opaque_mask = _mask(one, 0 if plan.call else OPAQUE_OFFSET_BITS)
        parameter.word = one.word if parameter.opaque_mask else 0
        parameter.fixed = table if one.passing is Passing.TABLE else 0
        parameter.bytes = addressof(parameter) + Parameter.value.offset
        if one.nbytes > 8:
            kept.append(longer := (c_int64 * -(-one.nbytes // 8))())
            parameter.bytes = addressof(longer)
    entry.count, entry.parameters, entry.epoch = len(passed), addressof(parameters), NEVER
    entry.rank, entry.items_per_thread, entry.strides = plan.rank, plan.items_per_unit, plan.strides
    entry.is_foreign, entry.is_cpu, entry.multiprocessors = (
        bool(plan.call),
        limits.is_cpu,
        limits.compute_units,
    )
    entry.runs_alone, entry.team = plan.runs_alone, plan.team
    entry.block_x, entry.block_y, entry.block_z = fixed_block(plan, limits.most_threads)
    x, y, z = limits.most_shape
    entry.most_threads = min(limits.most_threads, x, y, z if z < 64 else x)  # No chosen block is deeper.
    entry.most_blocks_x, entry.most_blocks_y, entry.most_blocks_z = limits.most_blocks
    return kept


def _mask(passed: Passed, offset_bits: int) -> int:
    """So many low bits of a pointer's word go to its OFFSET."""
    offsets = (1 << offset_bits) - 1
    special = {Passing.POINTER: ~offsets, Passing.OFFSET: offsets, Passing.TABLE: 0}
    return special.get(passed.passing, -1 if passed.nbytes >= 8 else (1 << 8 * passed.nbytes) - 1)

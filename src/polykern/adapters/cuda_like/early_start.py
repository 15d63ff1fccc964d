"""NVIDIA's programmatic dependent launch: in a graph, a small kernel is set up while the one before runs.

Such a node runs a twin of its kernel, whose every thread first waits until that one's stores are visible.
The wait would slow a plain launch, and the signal to the next node a large grid.
"""

from __future__ import annotations

import math
import re
from ctypes import Structure, c_uint8

from polykern.adapters.recordings import Command
from polykern.compiler.plan import Target
from polykern.spec import ImageFormat, Word

PROGRAMMATIC_PORT = PROGRAMMATIC_TYPE = 1

_SMALL_THREADS, _TINY_THREADS, _TINY_COST = 1 << 17, 1 << 14, 400
_OLDEST_PROCESSOR, _OLDEST_VERSION = 90, 7.8
_WAIT = b"griddepcontrol.wait; griddepcontrol.launch_dependents;"
_TENSOR_MAP = rb"\.param \.align 64 \.b8 (\w+)"
_ARITHMETIC = (
    rb"(?:ld\.param|mov|cvta?|add|sub|mul|mad|sh[lr]|and|or|xor|min|max|setp|selp|shfl|\.reg)\b[^;]*;"
)
_BARRIERS = rb"\{ @%p\d+ bra done;(?: (?:mbarrier\.init|fence)[^;]*;)+ done: \}"
_SETUP = rb"(?:\s*(?://.*\n|%b|%b))*" % (_ARITHMETIC, _BARRIERS)
"""What a product does before it touches the device's memory, and so may do before the wait."""


class Edge(Structure):
    """`CUgraphEdgeData`."""

    _fields_ = (("from_port", c_uint8), ("to_port", c_uint8), ("type", c_uint8), ("reserved", c_uint8 * 5))


def is_offered(target: Target) -> bool:
    return int(target.processor.removeprefix("sm_")) >= _OLDEST_PROCESSOR


def is_small(command: Command, most_threads: int = _SMALL_THREADS) -> bool:
    """Whether it is a launch of our own, with at most so many threads and no loops but those over tiles."""
    plan = command.plan
    if not plan or plan.call or (plan.has_loops and plan.team == 1) or plan.format != ImageFormat.PTX:
        return False
    items = math.prod(command.words[Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + plan.rank])
    return items * plan.team <= most_threads * plan.items_per_unit


def is_tiny(command: Command) -> bool:
    """Such launches are done as soon in a row as side by side, and a branch costs the host more."""
    plan = command.plan
    return (
        is_small(command, _TINY_THREADS)
        and plan is not None
        and not plan.has_loops
        and plan.cost <= _TINY_COST
    )


def twin(ptx: bytes) -> bytes | None:
    """What the kernel only reads may now be written after it starts, so no load may say otherwise: the
    assembler would be free to move it ahead of the wait."""
    maps = b"".join(b"prefetch.param.tensormap [%b]; " % name for name in re.findall(_TENSOR_MAP, ptx))
    start = rb"\.entry\b[^{]*\{" + _SETUP * bool(maps)
    ptx, entries = re.subn(start, rb"\g<0>\n" + maps + _WAIT, ptx)
    ptx = re.sub(rb"(?<=\.version )[\d.]+", lambda v: max(v[0], b"%g" % _OLDEST_VERSION, key=float), ptx)
    ptx = re.sub(rb"(?<=\.target sm_)\d+", lambda n: max(n[0], b"%d" % _OLDEST_PROCESSOR, key=int), ptx)
    ptx = re.sub(rb"\bldu\b", b"ld", ptx.replace(b"ld.global.nc", b"ld.global"))
    return ptx if entries == 1 and b".nc." not in ptx else None

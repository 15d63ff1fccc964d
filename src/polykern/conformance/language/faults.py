"""Each kind of fault, met by one work-item of many."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import gather, numbers
from polykern.conformance.language.example import Example, apply, pairs

_AT = r".*work-item 37\b.*faults\.py"


def _divide(a: Any, b: Any) -> Any:
    return b // (a - 37)


def _overflow(a: Any, b: Any) -> Any:
    return int(b) * (2**62 if a == 37 else 1)


def _convert(a: Any, b: Any) -> Any:
    return int(np.float32(a - 37) / np.float32(a - 37))


def _insist(a: Any, b: Any) -> Any:
    assert a != 37, f"{a} is unwelcome"
    return b


def _look_up(a: Any, b: Any) -> Any:
    return (a, b)[2 if a == 37 else 1]


def _in_one_work_item(function: Callable[[Any, Any], Any], kind: type[Exception], message: str) -> Example:
    arguments = np.zeros(70, np.int64), pairs(range(70), [5], np.int32), function
    return Example(apply, (70,), arguments, fault=(kind, message + _AT))


def _index(index: int) -> Example:
    return Example(gather, (4,), (numbers(4), numbers(9), index), fault=(IndexError, f"{index}.*gather"))


@pk.kernel
def _pass_on(out: Any, places: Any) -> None:
    room = pk.local_array(64, np.int32)
    for _ in range(places.shape[0]):
        room[places[pk.global_id(0)]] = 1
        pk.barrier()
        out[pk.global_id(0)] += room[pk.local_id(0)]
        pk.barrier()


def _before_a_barrier() -> Example:
    places = numbers(64)
    places[37] = 64
    return Example(_pass_on, (64,), (numbers(64), places), local_size=(64,), fault=(IndexError, _AT))


EXAMPLES: dict[str, Callable[[], Example]] = {
    "index past the end": partial(_index, 9),
    "negative index": partial(_index, -1),
    "index that would wrap": partial(_index, 2**62),
    "tuple index": partial(_in_one_work_item, _look_up, IndexError, ""),
    "division by zero": partial(_in_one_work_item, _divide, ZeroDivisionError, "zero"),
    "overflow": partial(_in_one_work_item, _overflow, OverflowError, ""),
    "int of NaN": partial(_in_one_work_item, _convert, ValueError, "NaN"),
    "fault before a barrier": _before_a_barrier,
}
if __debug__:
    EXAMPLES["assert"] = partial(_in_one_work_item, _insist, AssertionError, "37 is unwelcome")

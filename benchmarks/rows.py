"""What a suite is made of: rows, in which contenders do one job and polykern is held to targets."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Measure: TypeAlias = Callable[[], float]
"""Takes one round's sample. Less is better."""

ROUND_SECONDS = 0.03
BATCH_SECONDS = 0.005


class Contender(NamedTuple):
    """One way to do a row's job. `prepare` runs in the peer's process, given its library object.

    It compiles, runs once and checks the result, so nothing wrong is ever timed.
    """

    label: str
    peer: str
    prepare: Callable[[Any], Measure]


class Target(NamedTuple):
    """`subject` may take at most `best / speedup + slack`, where `best` is the best rival's figure.

    `rivals` is a pattern over labels; "*" is every other library, and "" holds the subject to `slack` alone.
    """

    text: str
    rivals: str
    speedup: float = 1.0
    slack: float = 0.0
    subject: str = "polykern"
    floor: str = ""  # a label whose figure is first taken off both sides


def faster(times: float, rivals: str) -> Target:
    return Target(f"{times:g}x or more" if times != 1 else "no slower", rivals, times)


def within(percent: int, rivals: str) -> Target:
    return Target(f"within {percent}%", rivals, 100 / (100 + percent))


class Row(NamedTuple):
    """One job at one size."""

    case: str
    size: str
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
    unit: str = "seconds"  # or "bytes"
    rounds: int | None = None  # fixed, for what is slow and does not drift


class WrongResultError(Exception):
    """A contender's result differs from the reference."""


def timer(seconds: Callable[[int], float], count: int | None = None) -> Measure:
    """The time of one run, given the time of any number: the median of a round's batches of `count` runs."""
    batch = count or math.ceil(BATCH_SECONDS / seconds(1))

    def measure() -> float:
        samples = [seconds(batch)]
        while sum(samples) < ROUND_SECONDS:
            samples.append(seconds(batch))
        return statistics.median_low(samples) / batch

    return measure

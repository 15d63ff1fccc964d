"""The conformance suite: what every device must do. It needs no test framework.

`polykern conform` runs it, and so can an adapter's own tests, through `cases` and `run`.
"""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

from polykern.conformance.expected import EXPECTED_FAILURES, ExpectedFailure
from polykern.conformance.harness import REGISTERED, Case, MissingFeatureError

if TYPE_CHECKING:
    from polykern.runtime.devices import Device

__all__ = ["AREAS", "EXPECTED_FAILURES", "Case", "ExpectedFailure", "Outcome", "Result", "cases", "run"]

AREAS = (
    "memory",
    "launches",
    "ordering",
    "lifetimes",
    "errors",
    "commands",
    "interop",
    "programs",
    "bundles",
    "graphs",
    "language",
    "tensor",
)


class Outcome(Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED_AS_EXPECTED = "failed as expected"
    FAILED = "failed"


class Result(NamedTuple):
    outcome: Outcome
    detail: str = ""  # the missing feature, the known reason, or the traceback


def cases() -> list[Case]:
    """Every case, area by area. Listing them touches no device."""
    for area in AREAS:
        importlib.import_module(f"{__name__}.{area}")
    return sorted(REGISTERED, key=lambda case: AREAS.index(case.name.partition(".")[0]))


def run(case: Case, device: Device, expected: Sequence[ExpectedFailure] = EXPECTED_FAILURES) -> Result:
    """Run one case. A fault that it leaves on the device fails it, and not the next."""
    names = case.name, case.name.partition("[")[0]
    known = next((e.reason for e in expected if e.backend == device.backend and e.case in names), None)
    try:
        try:
            case.check(device)
        finally:
            device.wait()
    except MissingFeatureError as missing:
        return Result(Outcome.SKIPPED, f"needs {missing}")
    except Exception:
        if known is None:
            return Result(Outcome.FAILED, traceback.format_exc())
        return Result(Outcome.FAILED_AS_EXPECTED, known)
    if known is not None:
        return Result(Outcome.FAILED, f"it passed, and is listed as an expected failure: {known}")
    return Result(Outcome.PASSED)

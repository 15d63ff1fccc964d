"""The cases that are known to fail. One that passes all the same fails the run."""

from typing import NamedTuple


class ExpectedFailure(NamedTuple):
    backend: str
    case: str  # its whole name, or its name without the brackets for every variation
    reason: str


EXPECTED_FAILURES: tuple[ExpectedFailure, ...] = ()

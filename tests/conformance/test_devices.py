"""The conformance suite, on every device found and on those that are chosen only by name."""

import pytest

import polykern as pk
from polykern import conformance
from polykern.conformance import Outcome


@pytest.mark.parametrize("case", conformance.cases(), ids=lambda case: case.name)
@pytest.mark.parametrize("selector", list(map(str, pk.devices("*:*;mock:0;python:*;!mock:1"))))
def test_case(selector, case):
    outcome, detail = conformance.run(case, pk.device(selector))
    if outcome is not Outcome.PASSED:
        report = {Outcome.SKIPPED: pytest.skip, Outcome.FAILED_AS_EXPECTED: pytest.xfail}
        report.get(outcome, pytest.fail)(detail)

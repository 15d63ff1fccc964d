"""Conformance in the other kinds of memory, and under Oclgrind. `tests/conformance` has the usual ones."""

import pytest
from opencl import drivers

from polykern import conformance
from polykern.conformance import Outcome

RUNTIME_AREAS = [area for area in conformance.AREAS if area not in ("language", "bundles", "tensor")]
SHARES = 6


@pytest.mark.parametrize("area", RUNTIME_AREAS)
@pytest.mark.parametrize("name", drivers.FORCED)
def test_forced_memory(use, name, area):
    device = use(name)
    assert drivers.hardware_of(device).scheme == name.partition("-")[2].replace("coarse", "svm")
    results = {
        c.name: conformance.run(c, device) for c in conformance.cases() if c.name.startswith(f"{area}.")
    }
    failures = [
        f"{name}\n{detail}" for name, (outcome, detail) in results.items() if outcome is Outcome.FAILED
    ]
    assert not failures, "\n".join(failures)
    assert any(outcome is Outcome.PASSED for outcome, _ in results.values())


@pytest.mark.parametrize("share", range(SHARES))
def test_oclgrind_finds_nothing(script, share):
    result = script(
        f"""
        from polykern import conformance
        for case in conformance.cases()[{share}::{SHARES}]:
            os.write(2, f"case {{case.name}}\\n".encode())
            outcome, detail = conformance.run(case, pk.device("opencl"))
            assert outcome is not conformance.Outcome.FAILED, detail
        """,
        **drivers.oclgrind(),
    )
    said = [line for line in result.stderr.splitlines() if not line.startswith("case ")]
    assert set(said) <= {"1 error generated."}, result.stderr  # by the build that must fail


def test_oclgrind_would_tell_of_a_race_and_a_bad_access(script):
    result = script(
        """
        source = "kernel void bad(global int *x) { x[0] = get_global_id(0); x[1000] = 1; }"
        pk.Program.from_source(source, "opencl").kernel("bad").launch(2, np.zeros(1, np.int32))
        """,
        **drivers.oclgrind(),
    )
    assert "data race" in result.stderr and "Invalid write" in result.stderr

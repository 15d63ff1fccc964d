"""The suite itself: it finds what an adapter does wrong, and an adapter from another package can run it."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import toolkit
from typer.testing import CliRunner

import polykern as pk
from polykern import adapters, cli, conformance
from polykern.adapters.mock import MockAdapter, MockContext
from polykern.conformance import Case, ExpectedFailure, Outcome
from polykern.conformance.fixtures import full, gather
from polykern.conformance.language import EXAMPLES
from polykern.spec import Feature

CASES = {case.name: case for case in conformance.cases()}


def mock_backend(monkeypatch, name, methods=(), **info):
    class Adapter(MockAdapter):
        def devices(self):
            return [super().devices()[0]._replace(**info)]

        def open(self, index):
            return type("Context", (MockContext,), dict(methods))(self.memory_bytes)

    monkeypatch.setitem(adapters.BACKENDS, name, Adapter)
    monkeypatch.delenv("ONEAPI_DEVICE_SELECTOR", raising=False)
    return pk.device(name)


def test_an_adapter_in_another_package_is_found_and_passes(tmp_path):
    if not find_spec("hatchling"):
        toolkit.missing("hatchling is not installed: pip install -e '.[test]'")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parent / "outside_package", check=True)
    [wheel] = tmp_path.glob("*.whl")  # Python finds modules and entry points in a wheel on its path.
    search = os.pathsep.join([str(wheel), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(
        [sys.executable, "-m", "polykern", "conform", "walled"],
        env={**os.environ, "PYTHONPATH": search, "ONEAPI_DEVICE_SELECTOR": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    passed, skipped = map(int, re.search(r"walled:0: (\d+) passed, (\d+) skipped", result.stdout).groups())
    assert passed + skipped == len(CASES) and skipped < len(CASES) // 10
    assert "skipped: needs the feature SHARED_MEMORY" in result.stdout


def short_copy(self, queue, destination, source, nbytes):
    MockContext.copy(self, queue, destination, source, nbytes & ~3)


@pytest.mark.parametrize(
    ("method", "mistake", "name"),
    [
        ("order_after", lambda *_: None, "ordering.an_array_is_ordered_between_queues[device]"),
        ("wait_event", lambda *_: None, "ordering.a_wait_finishes_the_work"),
        ("is_done", lambda *_: True, "ordering.an_event_is_done_only_after_its_work"),
        ("seconds_between", lambda *_: 0.0, "ordering.events_tell_the_time"),
        ("copy", short_copy, "memory.copies_of_any_length_at_any_offset[device]"),
    ],
)
def test_a_mistake_in_an_adapter_is_found(monkeypatch, method, mistake, name):
    device = mock_backend(monkeypatch, f"wrong_{method}", {method: mistake})
    result = CliRunner().invoke(cli.application(), ["conform", str(device), "-k", name])
    assert result.exit_code == 1 and f"FAILED {name}" in result.output and "AssertionError" in result.output


def test_a_skip_names_the_feature(monkeypatch):
    device = mock_backend(monkeypatch, "featureless", features=Feature(0))
    assert conformance.run(CASES["language.kernel[float64]"], device) == (
        Outcome.SKIPPED,
        "needs the feature FLOAT64",
    )


def test_expected_failures_are_strict():
    device, expected = pk.device("mock"), [ExpectedFailure("mock", "area.known", "a reason")]
    failing, passing = (lambda device: 1 / 0), (lambda device: None)
    assert conformance.run(Case("area.known[1]", failing), device, expected) == (
        Outcome.FAILED_AS_EXPECTED,
        "a reason",
    )
    assert conformance.run(Case("area.known", passing), device, expected).outcome is Outcome.FAILED
    assert conformance.run(Case("area.other", failing), device, expected).outcome is Outcome.FAILED
    assert conformance.run(Case("area.known", failing), pk.device("cpu"), expected).outcome is Outcome.FAILED


def test_names_are_unique_and_expected_failures_name_cases():
    assert len(CASES) == len(conformance.cases())
    names = {*CASES, *(name.partition("[")[0] for name in CASES)}
    assert all(entry.case in names and entry.reason for entry in conformance.EXPECTED_FAILURES)


def test_a_fault_left_behind_fails_its_own_case():
    device = pk.device("mock")
    careless = Case("area.careless", lambda device: gather.launch(1, full(device, 0), full(device, 0), 99))
    assert "OutOfBoundsError" in conformance.run(careless, device).detail
    device.wait()


def test_a_wrong_value_fails_an_example():
    for name in "int8", "float32", "elementary float32":
        example = EXAMPLES[name]()
        wrong = example.expected[0].copy()
        wrong.view(f"u{wrong.itemsize}")[0, 0] += example.ulp + 5
        with pytest.raises(AssertionError, match=r"at \[\[0, 0\]\]"):
            example._replace(expected={0: wrong}).check(pk.device("cpu"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_compiles_with_no_device(name):
    kernel, size, arguments, _, local_size, *_ = EXAMPLES[name]()
    assert ".entry" in kernel.explain(*arguments, target="sm_80", global_size=size, local_size=local_size)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-k", "nothing of the kind"], 2, "no case has"),
        (["cpu:"], 1, "malformed"),
        (["mock:7"], 1, "no device"),
    ],
)
def test_a_run_that_checks_nothing_is_an_error(monkeypatch, capsys, arguments, status, message):
    monkeypatch.setattr(sys, "argv", ["polykern", "conform", *arguments])
    with pytest.raises(SystemExit) as caught:
        cli.main()
    assert caught.value.code == status and message in capsys.readouterr().err

"""The adapter through the real loader. Each test starts a process that has the test driver."""

from pathlib import Path

import pytest

import polykern as pk
from polykern.adapters.level_zero import loader
from polykern.adapters.level_zero.adapter import LevelZeroAdapter
from polykern.adapters.level_zero.api import APPEND_LISTS, LAUNCH_WITH_ARGUMENTS, Extension, Result, Ze

# The validation layer's tracking of handles hides the logs of failures, so the older driver goes without.
OLDER = {
    "api_version": 0x10003,
    "lacks": ["zeInitDrivers", LAUNCH_WITH_ARGUMENTS, APPEND_LISTS],
    "variables": {"ZE_ENABLE_HANDLE_LIFETIME": "0"},
}
DRIVERS = {"recent": {}, "older": OLDER}

LAUNCH = """
import numpy as np, polykern as pk
from polykern.conformance.fixtures import full, increment
x = full(device := pk.device("level_zero"), 1)
for _ in range(3):
    increment.launch(64, x)
assert (x.numpy() == 4).all()
"""
ABSENCE = """
import polykern as pk
assert pk.device().backend != "level_zero" and not pk.devices("level_zero")
try:
    pk.device("level_zero")
except pk.DeviceNotFoundError as error:
    print(error)
"""


def test_conformance(on_the_driver):
    printed = on_the_driver("-m", "polykern", "conform", "level_zero").stdout
    assert ", 0 failed\n" in printed
    assert {line.partition("skipped: ")[2] for line in printed.splitlines()} == {
        "",
        "needs a source language",
    }


def test_conformance_of_the_runtime_on_an_older_driver(on_the_driver):
    """It gets the same modules, so the cases that test only generated code are not repeated."""
    script = """
import polykern as pk
from polykern import conformance
for case in conformance.cases():
    if not case.name.startswith(("language.", "tensor.")):
        outcome, detail = conformance.run(case, pk.device("level_zero"))
        assert outcome is conformance.Outcome.PASSED or detail == "needs a source language", detail
"""
    on_the_driver("-c", script, **OLDER)


@pytest.mark.parametrize("driver", DRIVERS)
def test_within_the_process(on_the_driver, driver):
    cases = Path(__file__).with_name("within.py")
    options = "-q", "-p", "no:cacheprovider", "--devices", "level_zero:0"
    printed = on_the_driver("-m", "pytest", *options, cases, devices=2, **DRIVERS[driver]).stdout
    assert "passed" in printed and "skipped" not in printed


def test_a_driver_that_claims_the_one_call_launch_and_lacks_it(on_the_driver):
    script = LAUNCH + "from ze_driver.state import calls; print(calls['zeCommandListAppendLaunchKernel'])"
    assert on_the_driver("-c", script, lacks=[LAUNCH_WITH_ARGUMENTS]).stdout == "4\n"


def test_exit_with_everything_alive_and_work_queued(on_the_driver):
    script = """
from polykern.conformance.fixtures import slow_assign
cycle = [queue := device.queue(), full(device, 0, "shared"), queue.record()]
cycle.append(cycle)
slow_assign(cycle[1], x, queue)
"""
    assert not on_the_driver("-c", LAUNCH + script).stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"devices": 0}, "the Level Zero driver finds no device"),
        ({"device_type": 5}, "no device that runs SPIR-V"),
        (
            {"failures": dict.fromkeys(["zeInit", "zeInitDrivers"], Result.ERROR_UNINITIALIZED)},
            "no Level Zero driver started",
        ),
        ({"variables": {"ZE_ENABLE_ALT_DRIVERS": "/no/such/driver.so"}}, "no Level Zero driver started"),
        ({"api_version": 0x10003, "extensions": []}, "too old: update it (it has version 1.3"),
        ({"lacks": ["zeDeviceGetModuleProperties"]}, "zeDeviceGetModuleProperties failed"),
        ({"failures": {"zeDeviceGet": Result.ERROR_DEVICE_LOST}}, "ZE_RESULT_ERROR_DEVICE_LOST"),
    ],
)
def test_an_absence_has_its_cause_and_hides_no_other_backend(on_the_driver, settings, cause):
    assert cause in on_the_driver("-c", ABSENCE, **settings).stdout


def test_a_plain_device(on_the_driver):
    """It has no extension, no float64 and no cooperative launch."""
    script = """
import pytest
from polykern.conformance import spirv_program
assert pk.Feature.FLOAT64 not in device.info.features and not device.info.target.has("float_atomics")
with pytest.raises(pk.CompileError, match="float64"):
    increment.launch(4, pk.zeros(4, np.float64, device=device))
with pytest.raises(MemoryError, match="UNSUPPORTED_SIZE"):
    pk.empty(5 << 30, np.uint8, device=device)
program = pk.Program.from_binary(spirv_program.binary(), device)
with pytest.raises(ValueError, match="no cooperative launch"):
    program.kernel("add", [np.int32, pk.pointer(np.int32)], cooperative=True).launch(64, 1, x)
"""
    settings = {"api_version": Ze.API_VERSION_1_7, "extensions": [], "float64": False, "cooperative": False}
    on_the_driver("-c", LAUNCH + script, **settings)


def test_the_standard_extension_for_huge_arrays(on_the_driver):
    script = "pk.empty(5 << 30, np.uint8, device=device)"
    on_the_driver("-c", LAUNCH + script, extensions=[Extension.RELAXED_ALLOCATION_LIMITS_EXT])


def test_no_loader(monkeypatch):
    monkeypatch.setattr(loader, "FILE", "libze_absent.so.1")
    with pytest.raises(pk.DriverError, match="the Level Zero loader is not installed"):
        LevelZeroAdapter().devices()


def test_a_loader_that_lacks_a_symbol(monkeypatch):
    monkeypatch.setattr(loader, "FILE", "libc.so.6")
    with pytest.raises(pk.DriverError, match=r"too old: update it \(libc.so.6 lacks zeInit\)"):
        LevelZeroAdapter().devices()

"""`POLYKERN_LAYERS` and `polykern trace`."""

import json
import os
import subprocess
import sys

import pytest

import polykern as pk

PROGRAM = """
import os, sys
import numpy as np
import polykern as pk

@pk.kernel
def double(x):
    x[pk.global_id(0)] *= 2

x = pk.asarray(np.ones(4), device=os.environ.get("DEVICE", "cpu"))
for _ in range(3):
    double.launch(4, x)
"""


@pytest.fixture
def python(tmp_path):
    def run(ending, *arguments, **environment):
        (tmp_path / "program.py").write_text(PROGRAM + ending)
        return subprocess.run(
            [sys.executable, *(arguments or ["program.py"])],
            env=os.environ | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


def kernels(path):
    return [event["name"] for event in json.loads(path.read_text()) if event.get("cat") == "kernel"]


def test_a_program_without_layers_imports_none(python):
    result = python("print([name for name in sys.modules if 'layers' in name or 'conformance' in name])")
    assert result.stdout == "[]\n", result.stderr


def test_every_layer_at_once(python, tmp_path):
    ending = "if os.fork() == 0:\n    sys.exit()\nos.wait()\nprint(x.device)"
    result = python(ending, POLYKERN_LAYERS="Trace, profile,leaks,log=calls.txt,mock", DEVICE="gpu")
    assert (result.returncode, result.stdout) == (0, "mock:0\n"), result.stderr
    [trace] = tmp_path.glob("polykern-trace-*.json")
    assert kernels(trace) == ["double"] * 3 and result.stderr.count(str(trace)) == 1
    assert "program.py:10  device memory" in result.stderr and "Traceback" not in result.stderr
    assert (tmp_path / "calls.txt").read_text().count("launch(double") == 3


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tarce", "'tarce' is no layer; choose from trace"),
        ("trace;log", "commas"),
        ("log,", "'' is no layer"),
        ("log,log", "twice"),
        ("leaks=1", "takes no value"),
        ("trace=", "needs a path"),
        ("log,trace=missing/trace.json", "cannot start trace.*No such file"),
    ],
)
def test_a_bad_setting_is_an_error_every_time(monkeypatch, tmp_path, setting, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POLYKERN_LAYERS", setting)
    for _ in range(2):
        with pytest.raises(pk.ArgumentValueError, match=message):
            pk.device("cpu")


def test_the_trace_command_runs_a_script_as_python_would(python, tmp_path):
    (tmp_path / "beside.py").write_text("")
    ending = "import beside\nprint(__name__, sys.argv[1:])\nsys.exit(3)"
    result = python(
        ending, "-m", "polykern", "trace", "-o", "out.json", "program.py", "-o", "--help", DEVICE="mock"
    )
    assert (result.returncode, result.stdout) == (3, "__main__ ['-o', '--help']\n"), result.stderr
    assert kernels(tmp_path / "out.json") == ["double"] * 3 and "double" in result.stderr


def test_a_script_that_fails_still_gives_its_trace(python, tmp_path):
    result = python("double.launch(5, x)", "-m", "polykern", "trace", "program.py")
    assert result.returncode == 1 and "OutOfBoundsError" in result.stderr and "runpy" not in result.stderr
    assert kernels(tmp_path / "polykern-trace.json") == ["double"] * 4


def test_the_trace_never_replaces_the_script(python, tmp_path):
    result = python("", "-m", "polykern", "trace", "-o", "program.py", "program.py")
    assert result.returncode == 2 and (tmp_path / "program.py").read_text() == PROGRAM

"""The command line, as a user runs it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import polykern as pk
from polykern import cli, store

SOURCE = """
import numpy as np
import polykern as pk

@pk.kernel
def double(x):
    x[pk.global_id(0)] *= 2

@pk.kernel
def unstated(x):
    x[0] = 1

double.example(4, np.empty(4))
"""


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Gives the exit code, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "doubling.py").write_text(SOURCE)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["polykern", *arguments])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    yield run
    sys.modules.pop("doubling", None)


def test_devices_lists_those_present_and_why_others_are_not(run, monkeypatch):
    code, out, _ = run("devices")
    assert code == 0 and all(str(device) in out for device in pk.devices())
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "native_cpu:*")
    code, out, _ = run("devices", "--json")
    listed = json.loads(out)
    assert [(d["device"], d["type"], d["name"]) for d in listed["devices"]] == [
        ("native_cpu:0", "CPU", pk.device("cpu").name)
    ]
    assert "FLOAT64" in listed["devices"][0]["features"]
    assert listed["absent"]["cuda"] == "excluded by ONEAPI_DEVICE_SELECTOR=native_cpu:*"
    code, out, _ = run("devices", "gpu")
    assert code == 1 and "cuda: excluded by" in out


@pytest.mark.parametrize("source", ["doubling", "doubling.py"])
def test_build_writes_what_inspect_lists_and_python_loads(run, source):
    code, out, _ = run(
        "build", source, "-k", "double", "-t", "cpu", "--target", "cuda,neon", "-o", "[b]k.pkb"
    )
    assert code == 0 and "[b]k.pkb" in out and "x: 1-d array of float64" in out and "sm_80, neon" in out
    assert run("inspect", "[b]k.pkb") == (0, out, "")
    with pk.forbid_compiling():
        pk.load_bundle("[b]k.pkb").double.launch(3, x := np.ones(3))
    assert x.tolist() == [2] * 3
    assert run("build", source, "-k", "double", "--ir-only", "-o", "k.pkb")[1].endswith("\n    portable IR\n")


def test_explain_needs_no_device(run):
    code, out, _ = run("explain", "doubling.py", "-k", "double", "-t", "sm_90")
    assert code == 0 and out.startswith("double for ptx sm_90") and "ld.global" in out


def test_cache_says_where_and_how_much_and_clears_only_its_own(run, monkeypatch, tmp_path):
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path))
    Path(run("cache")[1].splitlines()[0], "entry").write_bytes(bytes(1000))
    assert run("cache", "where")[1] == f"{store.location()}\n"
    assert run("cache", "size") == (0, "1 entry, 1.0 kB\n", "")
    assert run("cache", "clear")[1] == "removed 1 entry, 1.0 kB\n"
    assert run("cache", "size")[1] == "0 entries, 0 bytes\n"
    assert (tmp_path / "doubling.py").exists()


@pytest.mark.parametrize(
    ("arguments", "expected", "message"),
    [
        ("devices [/red]", 1, "[/red]"),
        ("inspect doubling.py", 1, "doubling.py is not a polykern bundle"),
        ("inspect [/absent]", 1, "No such file or directory: '[/absent]'"),
        ("build doubling.py -o k.pkb --ir-only", 1, "kernel unstated has no signature"),
        ("build doubling.py -o k.pkb -k triple", 1, "has no kernel 'triple': it has double, unstated"),
        ("build doubling.py -o k.pkb -t [/z80]", 1, "unknown target '[/z80]'"),
        ("build doubling.py -o k.pkb -k double -t sm_50", 1, "sm_50 is too old"),
        ("build absent.py -o k.pkb", 1, "cannot import absent.py"),
        ("build absent -o k.pkb", 1, "No module named 'absent'"),
        ("explain broken.py", 1, "ZeroDivisionError: division by zero"),
        ("explain json", 1, "json has no kernels"),
        ("build doubling.py", 2, "Missing option"),
        ("build doubling.py -o doubling.py", 2, "would replace"),
        ("cache [/empty]", 2, "[/empty]"),
    ],
)
def test_errors_are_short(run, tmp_path, arguments, expected, message):
    (tmp_path / "broken.py").write_text("1 / 0")
    code, _, errors = run(*arguments.split())
    assert code == expected and message in errors and "Traceback" not in errors
    assert not (tmp_path / "k.pkb").exists()

"""Finding a kernel's source: files as users save and edit them, notebook cells, and no source at all."""

import ast
import functools
import importlib
import itertools
import linecache
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import PRELUDE, check, define, launch

PLAIN = (
    PRELUDE
    + """
@pk.kernel
def kernel(out):
    # café
    if len(out):
        out[pk.global_id(0)] = (1 +
  2) * \\
            2
"""
)
SAVED = {
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "BOM": PLAIN.encode("utf-8-sig"),
    "tabs": PLAIN.replace("    ", "\t").encode(),
    "Latin-1": f"# -*- coding: latin-1 -*-\n{PLAIN}".encode("latin-1"),
    "no final newline": PLAIN.rstrip().encode(),
    "form feeds": PLAIN.replace("\n@", "\f\n@").replace("café", "\f\u2028").encode(),
    "postponed annotations": f"from __future__ import annotations\n{PLAIN}".encode(),
}
_numbers = itertools.count()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "mes données à moi"
    path.mkdir()
    monkeypatch.syspath_prepend(path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return path


def load(folder, content):
    name = f"saved_module_{next(_numbers)}"
    (folder / f"{name}.py").write_bytes(content if isinstance(content, bytes) else content.encode())
    importlib.invalidate_caches()
    return importlib.import_module(name)


def edit(module, old, new):
    with open(module.__file__, "r+", encoding="utf-8") as file:
        text = file.read()
        file.seek(0)
        file.write("# edited\n" + text.replace(old, new))


def result(device, kernel):
    out = np.zeros(1)
    launch(device, kernel, 1, out)
    return out[0]


def python(*arguments, **keywords):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, **keywords
    )


@pytest.mark.parametrize("form", SAVED)
def test_files_as_users_save_them(device, folder, form):
    kernel = load(folder, SAVED[form]).kernel
    assert result(device, kernel) == 6
    with pytest.raises(IndexError, match=r"\n    out\[pk.global_id\(0\)\] = \(1 \+\n    \^{20}$"):
        launch(device, kernel, 2, np.zeros(1))


def test_greek_names(device, folder):
    source = "@pk.kernel\ndef πυρήνας(έξοδος):\n    θ = µ = pk.global_id(0)\n    θ += 1; έξοδος[μ] = θ\n"
    kernel = load(folder, PRELUDE + source).πυρήνας
    assert result(device, kernel) == 1
    with pytest.raises(IndexError) as caught:
        launch(device, kernel, 2, np.zeros(1))
    for part in (
        "array έξοδος",
        "kernel πυρήνας",
        str(folder),
        "    θ += 1; έξοδος[μ] = θ\n            ^^^^^^^^^",
    ):
        assert part in str(caught.value)


def test_a_module_in_a_zip_file(device, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "library.zip", "w") as archive:
        archive.writestr("zipped_kernels.py", PLAIN)
    monkeypatch.syspath_prepend(tmp_path / "library.zip")
    monkeypatch.delitem(sys.modules, "zipped_kernels", raising=False)
    assert result(device, importlib.import_module("zipped_kernels").kernel) == 6


def three_files(folder):
    deep = load(folder, "def value():\n    return 10\n")
    middle = load(folder, f"import {deep.__name__} as deep\ndef value():\n    return deep.value() + 200\n")
    text = (
        f"from {middle.__name__} import value\n@pk.kernel\ndef kernel(out):\n    out[0] = value() + later()\n"
    )
    return deep, middle, load(folder, f"{PRELUDE}{text}def later():\n    return 3000\n")


def test_files_edited_after_import_run_as_imported_until_reloaded(device, folder):
    deep, middle, top = three_files(folder)
    for module, old in (deep, "10"), (middle, "200"), (top, "3000"):
        edit(module, old, f"{old} * 2")
    linecache.checkcache()
    assert result(device, top.kernel) == 3210
    importlib.reload(deep)
    assert result(device, top.kernel) == 3220
    assert result(device, importlib.reload(top).kernel) == 6220


def test_a_file_edited_before_its_function_became_a_kernel_is_never_trusted(device, folder):
    module = load(folder, "def function(out):\n    out[0] = 1\n")
    with open(module.__file__, "w") as file:
        file.write("def function(out):\n    out[0] = 2\n")
    with pytest.raises(pk.CompileError, match="reload"):
        result(device, pk.kernel(module.function))


def test_a_helper_two_calls_deep_edited_between_runs(device, folder):
    deep, _, top = three_files(folder)
    script = (
        f"from {top.__name__} import *; out = np.zeros(1); "
        f"kernel.launch(1, out, queue=pk.device({str(device)!r}).default_queue); print(out[0])"
    )
    assert python("-B", "-c", script, cwd=folder).stdout == "3210.0\n"
    edit(deep, "10", "11")
    assert python("-B", "-c", script, cwd=folder).stdout == "3211.0\n"


def test_notebook_cells_that_are_run_again(device):
    """A notebook compiles each statement of a cell on its own, in one namespace."""
    names = {"__name__": "__main__"}

    def run(cell):
        file = f"<ipython-input-{next(_numbers)}-0123456789ab>"
        linecache.cache[file] = len(cell), None, cell.splitlines(keepends=True), file
        for statement in ast.parse(cell).body:
            exec(compile(ast.Module([statement], []), file, "exec"), names)

    run(PRELUDE + "def helper():\n    return math.sqrt(1)")
    run("x = 1\n@pk.kernel\ndef kernel(out):\n    out[0] = helper() + np.abs(x)\n")
    assert result(device, names["kernel"]) == 2
    run("def helper():\n    return 5\n")
    assert result(device, names["kernel"]) == 6


def test_without_source_it_works_or_says_what_to_do():
    names = {}
    exec(PLAIN, names)
    with pytest.raises(pk.CompileError, match="define it in a file"):
        names["kernel"].launch(1, np.zeros(1))
    script = f"{PLAIN}\nout = np.zeros(1)\nkernel.launch(1, out)\nprint(out[0])"
    for done in python("-c", script), python(input=script):
        assert done.stdout == "6.0\n" or "define it in a file" in done.stderr


def test_optimized_python_drops_asserts_and_docstrings(folder):
    source = f'{PRELUDE}@pk.kernel\ndef kernel(out):\n    "Text."\n    assert out[0]\n    out[0] = 4\n'
    name = load(folder, source).__name__
    script = f"from {name} import *; out = np.zeros(1); kernel.launch(1, out); print(out[0])"
    done = python("-B", "-OO", "-c", script, cwd=folder)
    assert done.stdout == "4.0\n", done.stderr


def test_functions_wherever_they_are_defined(device):
    def doubled(function):
        @functools.wraps(function)
        def wrapper(*values):
            return 2 * function(*values)

        return wrapper

    @doubled
    def decorated(value):
        """A docstring
        that is not indented."""
        return value + 1

    class Library:
        __hidden = 4

        @staticmethod
        def method(value):
            return value + Library.__hidden

    first, second = (lambda v: v + 10), (lambda v: v + 20)
    nested = (lambda k: lambda v: v * k)(7)

    def kernel(out):
        out[0], out[1], out[2], out[3], out[4] = (
            decorated(1),
            first(1),
            second(1),
            nested(1),
            Library.method(1),
        )

    check(device, kernel, 1, np.zeros(5))


def test_twins_in_different_files_keep_their_own_lines(device):
    for blank_lines in 0, 3:
        function = define("pass\n" * blank_lines + "def kernel(out): out[5] = 1")
        with pytest.raises(IndexError, match=f'"{function.__code__.co_filename}", line {blank_lines + 1},'):
            result(device, pk.kernel(function))

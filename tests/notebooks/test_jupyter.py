"""Defining kernels, their errors, and what is displayed, in a Jupyter kernel."""

import os
import re
import threading
from xml.etree import ElementTree

import numpy as np
import pytest

THRICE = "for _ in range(3): {}.launch(2, x)\nx.tolist()"  # The third launch is native.
PAST_THE_END = "@pk.kernel\ndef past(y):\n    y[pk.global_id(0) + 1] = 1\n"


def test_kernels_and_helpers_are_redefined(notebook):
    notebook.run("STEP = 1\ndef helper(i): return i + STEP")
    notebook.run("@pk.kernel\ndef put(x):\n    i = pk.global_id(0)\n    x[i] = helper(i)")
    for cell, expected in [
        ("", [1, 2]),
        ("STEP = 5", [5, 6]),
        ("def helper(i): return i - STEP", [-5, -4]),
        ("@pk.kernel\ndef put(x):\n    x[pk.global_id(0)] = helper(7)", [2, 2]),
        ("def helper(i): return i + STEP", [12, 12]),
    ]:
        notebook.run(cell)
        assert notebook.value(THRICE.format("put")) == str(expected)


@pytest.mark.parametrize(
    "head",
    [
        "%%time",
        "%%time\n\n%pwd",
        "%%timeit -n1 -r1",
        "%%prun -q",
        "%%capture\n%%time",
        "\n\n%time 1\n!echo",
        "import asyncio\nawait asyncio.sleep(0)",
    ],
)
def test_a_kernel_is_defined_among_magics(notebook, head):
    for number in 1, 2:
        notebook.run(
            f"{head}\ndef δ(): return {number}\n@pk.kernel\ndef put(x):\n    x[pk.global_id(0)] = δ()\n"
            "put.launch(2, x)"
        )
        assert notebook.value("x.tolist()") == str([number] * 2)


def test_a_helper_from_a_timed_cell_is_found_later(notebook):
    notebook.run("%%time\ndef late(): return 3")
    notebook.run("%%time\ndef early(): return 4\nfirst, late = late, early")
    notebook.run("%%time\ndef late(): return 5")
    notebook.run("@pk.kernel\ndef put(x):\n    x[pk.global_id(0)] = 10 * first() + late()")
    assert notebook.value(THRICE.format("put")) == "[35, 35]"
    assert notebook.run("%time pk.kernel(lambda x: print(x[0])).launch(1, x)").printed.startswith("35\n")


def test_code_that_has_no_source_is_not_taken_for_a_magics(notebook):
    notebook.run("%%time\ndef hidden(x): x[0] = 1")
    cell = notebook.attempt("exec('def hidden(x): x[0] = 2')\npk.kernel(hidden).launch(1, x)")
    assert "the source of hidden() is not available" in cell.error


@pytest.mark.parametrize("name", ["patched", "reloaded"])
def test_autoreload(notebook, name):
    def save(version, helper=1, factor=1, parameters="x"):
        path = notebook.folder / f"{name}.py"
        path.write_text(
            f"import polykern as pk\n\ndef helper():  # a comment\n\n    return {helper}\n\n"
            f"@pk.kernel\ndef put({parameters}):\n    x[pk.global_id(0)] = helper() * {factor}\n\n"
            f"@pk.fuse\ndef scaled(x):\n    return x * {factor}\n"
        )
        os.utime(path, (2e9 + version,) * 2)

    save(0)
    notebook.run("%reload_ext autoreload\n%autoreload 2" + "-" * (name == "reloaded"))
    notebook.run(f"import importlib\nimportlib.invalidate_caches()\nimport {name}")
    notebook.run(f"from {name} import put, scaled\nlaunch = put.launch")
    notebook.run("@pk.kernel\ndef outer(x):\n    put(x)")
    edits = [({}, 1), ({"helper": 2}, 2), ({"helper": 2, "factor": 5}, 10)]
    for version, (edit, expected) in enumerate([*edits, ({"factor": "n", "parameters": "x, n=7"}, 7)]):
        save(version, **edit)
        for kernel in "put", f"{name}.put", "outer":
            assert notebook.value("x[:] = 0\n" + THRICE.format(kernel)) == str([expected] * 2)
        assert notebook.value("x[:] = 0\nlaunch(2, x)\nx.tolist()") == str([expected] * 2)
        if version in (0, 2):
            assert notebook.value("scaled(np.ones(1)).item()") == str(edit.get("factor", 1.0) * 1.0)
    notebook.run("%autoreload 0")


@pytest.mark.parametrize(
    "last",
    [
        "past.launch(2, x)",
        "past.launch(2, y); y.numpy()",
        "past.launch(2, y); float(y[0])",
        "past.launch(2, y); y.device.wait()",
        "past.launch(2, y); y.device.default_queue.record().wait()",
        "past.launch(2, y); y",
    ],
)
def test_a_faults_traceback_has_only_the_users_lines(notebook, last):
    notebook.run(PAST_THE_END + "y = pk.zeros(2, device='mock')")
    error = notebook.attempt(last).error
    assert re.search(r"OutOfBoundsError: index 2 .*\n  Cell In\[\d+\], line 3, in past\n.*\n +\^+", error), (
        error
    )
    assert "File " not in error
    notebook.run("y.device.wait()")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        (
            "@pk.kernel\ndef bad(x):\n    x[0] = [1]\ndef caller():\n    bad.launch(1, x)\ncaller()",
            "in caller",
        ),
        ("pk.zeros(-1)", "negative length"),
        ("pk.fuse(lambda a: a @ a)(np.ones((2, 3)))", "in <lambda>"),
    ],
)
def test_other_errors_are_short(notebook, code, said):
    error = notebook.attempt(code).error
    assert said in error and "File " not in error, error


def test_a_bug_of_polykerns_keeps_its_frames(notebook):
    code = "with pk.layers.Failure('allocate', pk.InternalError('a bug')): pk.empty(999, device='mock:1')"
    assert "hooks.py" in notebook.attempt(code).error


@pytest.mark.parametrize("selector", ["cpu", "mock", "python"])
def test_a_kernel_prints_in_its_cell(notebook, selector):
    code = f"@pk.kernel\ndef say(y):\n    print('é', y[0])\nsay.launch(1, pk.full(1, 7, device='{selector}'))"
    assert notebook.run(code).printed == "é 7\n"


def test_an_endless_kernel_is_interrupted(notebook):
    notebook.run("""
        import threading, time
        @pk.kernel
        def spin(state):
            while pk.atomic_load(state, 0):
                pk.atomic_exchange(state, 1, 1)
        def announce():
            while not state[1]:
                time.sleep(0.01)
            (pathlib.Path() / "spinning").touch()
        import pathlib
        state = np.array([1, 0])
        threading.Thread(target=announce, daemon=True).start()
    """)
    over = threading.Event()

    def interrupt():
        while not over.wait(0.02):
            if (notebook.folder / "spinning").exists():
                return notebook.manager.interrupt_kernel()

    threading.Thread(target=interrupt).start()
    try:
        error = notebook.attempt("spin.launch(4, state)").error
    finally:
        over.set()
    assert "KeyboardInterrupt" in error and error.count("File ") <= 1, error
    notebook.run("state[0] = 0\nspin.launch(4, state)")


def test_devices_are_a_table(notebook):
    notebook.run("odd = pk.device('mock:1')\nodd.info = odd.info._replace(name='<b>&')")
    for code, rows in ("pk.devices('mock')", 2), ("odd", 1):
        [shown] = notebook.run(code).shown
        table = ElementTree.fromstring(shown["text/html"])
        assert len(table.find("tbody")) == rows and "mock:1" in shown["text/plain"]
        assert [cell.text for cell in table.find("tbody")[-1]][:3] == ["mock:1", "GPU", "<b>&"]
    assert notebook.run("pk.devices('mock:9')").shown == [{"text/plain": "[]"}]


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (5000,), (2, 7, 8, 30)])
def test_an_array_shows_its_values_as_numpy_does(notebook, shape):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    head, _, rest = notebook.value(
        f"pk.asarray(np.arange({values.size}).reshape({shape}), device='mock')"
    ).partition("\n")
    assert head == f"pk.Array(shape={shape}, dtype=int64, device='mock:0')"
    assert rest == np.array2string(values, separator=", ")


def test_kernels_and_bundles_say_what_they_take(notebook):
    code = "@pk.kernel(fastmath=True)\ndef halve(x, n=2):\n    x[pk.global_id(0)] //= n\nhalve"
    assert notebook.value(code) == "<pk.Kernel __main__.halve(x, n), fastmath=True>"
    notebook.run("halve.example(2, x)\npk.build_bundle({'halve': halve}, 'halve.pkb', targets=[])")
    assert re.search(r"halve\n.*int64", notebook.value("pk.load_bundle('halve.pkb')"))


def test_a_profile_is_a_timeline(notebook):
    notebook.run("def put(x): x[pk.global_id(0)] = 1\nput.__name__ = '</text><b>&\\x1b'")
    cell = notebook.run(
        "with pk.profile() as p:\n    pk.kernel(put).launch(2, pk.empty(2, device='mock'))\np"
    )
    texts = [text.text for text in ElementTree.fromstring(cell.shown[0]["image/svg+xml"]).findall("{*}text")]
    assert texts[texts.index("mock:0, queue 1") + 1] == "</text><b>&\\x1b"
    assert cell.shown[0]["text/plain"] + "\n" == cell.printed

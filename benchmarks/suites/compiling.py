"""The time from a kernel's source to its first result: in a process that is warm, and in a new one."""

from __future__ import annotations

import compileall
import itertools
import os
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np

from benchmarks.kernels import long
from benchmarks.kernels.case import Problem
from benchmarks.peers import Library, cold_caches
from benchmarks.rows import Contender, Measure, Row, Target, WrongResultError, faster

# Each defines a kernel, and `launch(x, y)`, which runs it. A new salt makes a kernel that no cache has seen.
POLYKERN = """
import polykern as pk

@pk.kernel
def kernel_{salt}(x, y):
    i = pk.global_id(0)
    y[i] += {salt}.0 * x[i]

def launch(x, y):
    kernel_{salt}.launch(x.size, x, y)
"""

BUNDLED = """
import polykern as pk

kernels = pk.load_bundle({path!r})

def launch(x, y):
    kernels.kernel_{{salt}}.launch(x.size, x, y)
"""

EXAMPLE = """
import numpy as np

kernel_2.example(1024, np.empty(1024, np.float32), np.empty(1024, np.float32))
"""

NUMBA = """
import numba
import numpy as np

@numba.njit(parallel=PARALLEL, cache=True)
def launch(x, y):
    for i in numba.prange(x.size):
        y[i] += np.float32({salt}) * x[i]
"""

TAICHI = """
import taichi as ti

@ti.kernel
def launch(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] = y[i] + {salt}.0 * x[i]
"""

CUPY = '''
import cupy

kernel = cupy.RawKernel("""
extern "C" __global__ void kernel_{salt}(const float* x, float* y, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += {salt}.0f * x[i];
}}""", "kernel_{salt}")

def launch(x, y):
    kernel((x.size // 256,), (256,), (x, y, x.size))
'''

MAIN = """
import numpy as np

x, y = np.arange(1024, dtype=np.float32), np.ones(1024, np.float32)
launch(x, y)
print(int(y.sum()), flush=True)
"""

_salts = itertools.count(2)


def _write(source: str) -> str:
    """The harness removes the folder that this is in."""
    path = Path(tempfile.mkdtemp(), "program.py")
    path.write_text(source)
    return str(path)


def _compile(template: str, library: Library) -> Measure:
    def measure() -> float:
        salt = next(_salts)
        path = _write(template.format(salt=salt))
        x, y = library.place([np.arange(1024, dtype=np.float32), np.ones(1024, np.float32)])
        library.finish()
        start = time.perf_counter()
        runpy.run_path(path)["launch"](x, y)
        library.finish()
        seconds = time.perf_counter() - start
        Problem((), salt * np.arange(1024) + 1).check(library.download(y))
        return seconds

    measure()  # a process's first kernel also pays for setting the compiler up
    return measure


def _compile_long(kind: str, lines: int, library: Library) -> Measure:
    def measure() -> float:
        path = _write(long.source(kind, lines, next(_salts)))
        x, out = library.place(long.arguments(lines))
        library.finish()
        start = time.perf_counter()
        long.launch(kernel := runpy.run_path(path)["long"], kind, x, out)
        library.finish()
        seconds = time.perf_counter() - start
        expected = long.expected(kernel, kind, lines, 1)
        Problem((), expected, 1e-4, slice(expected.size)).check(library.download(out))
        return seconds

    _compile(POLYKERN, library)
    return measure


def _growth(peer: str, scale: str) -> list[Row]:
    """A kernel ten times as long should take about ten times as long."""
    kinds, lines = (list(long.KINDS)[:1], 10) if scale == "quick" else (long.KINDS, 100)
    short = f"polykern, {lines} lines"
    return [
        Row(
            f"compile_{kind}",
            f"{10 * lines} lines",
            [
                Contender(short, peer, partial(_compile_long, kind, lines)),
                Contender("polykern", peer, partial(_compile_long, kind, 10 * lines)),
            ],
            [Target("at most 15 times as long", short, 1 / 15)],
            rounds=1,
        )
        for kind in kinds
    ]


def _first_result(template: str, warm: bool, library: Library) -> Measure:
    path, kept = _write(template.format(salt=2) + MAIN), tempfile.mkdtemp()
    # pip gave the peers their bytecode, but gives none to an editable installation.
    compileall.compile_dir(str(files("polykern")), quiet=1)

    def measure() -> float:
        environment = os.environ | cold_caches(kept if warm else tempfile.mkdtemp())
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, path], stdout=subprocess.PIPE, env=environment) as process:
            answer = process.stdout.readline()
            seconds = time.perf_counter() - start
        if process.returncode or int(answer) != 1024 * 1024:
            raise WrongResultError(f"the program printed {answer!r} and gave status {process.returncode}")
        return seconds

    measure()  # fills the warm cache, and for both the system's cache of files
    return measure


def _first_bundled_result(library: Library) -> Measure:
    """The cache holds polykern's own routines, as it does for the rival, and no kernel."""
    source = _write(POLYKERN.format(salt=2) + EXAMPLE)
    path = f"{source}.pkb"
    subprocess.run(
        [sys.executable, "-m", "polykern", "build", source, "-o", path], check=True, capture_output=True
    )
    return _first_result(BUNDLED.format(path=path), True, library)


def rows(device: str, scale: str) -> list[Row]:
    own, rival, template = {"cpu": ("polykern", "taichi", TAICHI), "cuda": ("polykern:cuda", "cupy", CUPY)}[
        device
    ]
    contenders = [
        Contender("polykern", own, partial(_compile, POLYKERN)),
        Contender(rival, rival, partial(_compile, template)),
    ]
    small = Row("compile", "saxpy", contenders, [faster(2, rival)])
    return [] if scale == "small" else [small, *_growth(own, scale)]


def startup(scale: str) -> list[Row]:
    programs = [
        ("polykern", "polykern", POLYKERN),
        ("numba", "numba", NUMBA.replace("PARALLEL", "True")),
        ("numba serial", "numba", NUMBA.replace("PARALLEL", "False")),
    ]
    bundled = [
        Contender("polykern", "polykern", _first_bundled_result),
        Contender("warm cache", "polykern", partial(_first_result, POLYKERN, True)),
    ]
    cached = [
        Row(
            "first_result",
            "warm cache" if warm else "cold cache",
            [Contender(label, peer, partial(_first_result, text, warm)) for label, peer, text in programs],
            [faster(2, "numba")],
        )
        for warm in (False, True)
    ]
    bundle = Row("first_result", "bundle", bundled, [faster(1, "warm cache")])
    return [] if scale == "small" else [*cached, bundle]

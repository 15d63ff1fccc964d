"""The speed of whole kernels: every case in `benchmarks.kernels`, on every peer that has a twin of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from benchmarks.kernels import CASES
from benchmarks.kernels.case import Case, Problem, Twin
from benchmarks.peers import Library, Run, Size, cores
from benchmarks.rows import Contender, Measure, Row, Target, timer

# Who runs a twin in each language: the peer, the label and the compiler's options.
RUNNERS = {
    "cpu": {
        "polykern": [("polykern", "polykern", {})],
        "numba": [
            ("numba", "numba", {"parallel": True}),
            ("numba", "numba fastmath", {"parallel": True, "fastmath": True}),
            ("numba", "numba serial fastmath", {"fastmath": True}),
        ],
        "opencl": [("intel", "intel", {}), ("pocl", "pocl", {})],
        "opencl2": [("intel", "intel", {"flags": ["-cl-std=CL2.0"]})],
        "taichi": [("taichi", "taichi", {})],
        "warp": [("warp", "warp", {})],
    },
    "cuda": {
        "polykern": [("polykern:cuda", "polykern", {})],
        "cuda": [("cupy", "cuda c", {})],
        "torch": [("torch", "torch", {})],
    },
}


@lru_cache(maxsize=1)
def posed(pose, size: Size) -> Problem:
    return pose(np.random.default_rng(0), *size)


def prepared(
    case: Case, twin: Twin, size: Size, library: Library, through: Callable[[Run], Run] = lambda run: run
) -> Measure:
    problem = posed(case.problem, size)
    *inputs, output = problem.arguments
    arguments = library.place([*inputs, output.copy()])
    run = through(library.bind(twin, size, arguments))
    run()
    library.finish()
    problem.check(library.download(arguments[-1]))
    return timer(partial(library.seconds, run))


def _contenders(device: str, case: Case, size: Size) -> Iterator[Contender]:
    for twin in case.twins:
        for peer, label, options in RUNNERS[device].get(twin.language, ()):
            prepare = partial(prepared, case, twin._replace(options=options), size)
            yield Contender(f"{label}, {twin.style}" if twin.style else label, peer, prepare)


def size_text(size: Size) -> str:
    return " x ".join(
        f"2^{n.bit_length() - 1}" if n >= 1 << 16 and n.bit_count() == 1 else str(n) for n in size
    )


def row(device: str, scale: str, case: Case) -> Row:
    """Targets are set for the large sizes."""
    size = case.sizes[device if scale == "large" else scale]
    targets = case.targets[device] if scale == "large" else ()
    return Row(case.name, size_text(size), list(_contenders(device, case, size)), targets)


def rows(device: str, scale: str) -> list[Row]:
    """At the small sizes a GPU would show only the cost of a launch."""
    return [] if (device, scale) == ("cuda", "small") else [row(device, scale, case) for case in CASES]


def scaling(scale: str) -> list[Row]:
    """Mandelbrot on one thread and on all."""
    case = next(case for case in CASES if case.name == "mandelbrot")
    size = case.sizes["cpu" if scale == "large" else scale]
    prepare = partial(prepared, case, case.twins[0], size)
    contenders = [
        Contender("polykern", "polykern", prepare),
        Contender("polykern, 1 thread", "polykern:1-thread", prepare),
    ]
    text = f"85% of {cores()}x" if scale == "large" else ""
    return [Row(case.name, size_text(size), contenders, [Target(text, "polykern, 1 thread", 0.85 * cores())])]

"""The wide set of kernels: beside the peers, and through each of polykern's interfaces."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import polykern as pk
from benchmarks.kernels.case import Case
from benchmarks.kernels.wide import CASES
from benchmarks.peers import Library, Polykern, Run, Size
from benchmarks.rows import Contender, Measure, Row, Target, timer
from benchmarks.suites import kernels

_WITHOUT_TENSORS = {"record_step"}  # PyTorch has no records.
_QUICK = {"block_scan", "transpose"}  # A bundle takes several compilations.


def rows(device: str, scale: str) -> list[Row]:
    return [kernels.row(device, scale, case) for case in CASES]


def _with_tensors(case: Case, size: Size, library: Library) -> Measure:
    twin = case.twins[0]

    def launch(torch, *arguments):
        twin.code.launch(twin.global_size(size), *arguments, local_size=twin.local_size)

    return kernels.prepared(case, twin._replace(code=launch), size, library)


def _as_graph(case: Case, size: Size, library: Polykern) -> Measure:
    def captured(run: Run) -> Run:
        with library.device.default_queue.capture() as graph:
            run()
        return graph.replay

    return kernels.prepared(case, case.twins[0], size, library, captured)


def _from_bundle(device: str, case: Case, size: Size, library: Library) -> Measure:
    """The example has the quick size, as a bundle is built without knowing its users' sizes."""
    twin, example = case.twins[0], case.sizes["quick"]
    arguments = kernels.posed(case.problem, example).arguments
    twin.code.example(twin.global_size(example), *arguments, local_size=twin.local_size)
    path = Path(tempfile.mkdtemp(), "kernels.pkb")
    pk.build_bundle({case.name: twin.code}, path, targets=[device])
    with pk.forbid_compiling():
        return kernels.prepared(case, twin._replace(code=pk.load_bundle(path)[case.name]), size, library)


def _staged(case: Case, size: Size, library: Polykern) -> Measure:
    """NumPy's arrays on a GPU, so that each launch copies them there and back."""
    twin, problem = case.twins[0], kernels.posed(case.problem, size)
    arguments = [*problem.arguments[:-1], problem.arguments[-1].copy()]
    options = {"local_size": twin.local_size, "queue": library.device.default_queue}
    run = partial(twin.code.launch, twin.global_size(size), *arguments, **options)
    run()
    problem.check(arguments[-1])
    return timer(partial(library.seconds_until_done, run))


def _interfaces(device: str, case: Case, size: Size) -> list[Contender]:
    """The first, which the others are held to, launches on polykern's own arrays."""
    arrays, tensors = {
        "cpu": ("polykern:arrays", "polykern:tensors"),
        "cuda": ("polykern:cuda", "polykern:cuda-tensors"),
    }[device]
    launched = partial(kernels.prepared, case, case.twins[0], size)
    numpy = ("polykern", launched) if device == "cpu" else (arrays, partial(_staged, case, size))
    found = [
        Contender("polykern", arrays, launched),
        Contender("polykern, numpy", *numpy),
        Contender("polykern, graph", arrays, partial(_as_graph, case, size)),
        Contender("polykern, bundle", arrays, partial(_from_bundle, device, case, size)),
    ]
    if case.name not in _WITHOUT_TENSORS:
        found.append(Contender("polykern, tensors", tensors, partial(_with_tensors, case, size)))
    return found


def interfaces(device: str, scale: str) -> list[Row]:
    found = []
    for case in CASES:
        if scale != "quick" or case.name in _QUICK:
            size = case.sizes[device if scale == "large" else scale]
            contenders = _interfaces(device, case, size)
            targets = [Target("", "polykern", subject=label) for label, _, _ in contenders[1:]]
            found.append(Row(case.name, kernels.size_text(size), contenders, targets))
    return found

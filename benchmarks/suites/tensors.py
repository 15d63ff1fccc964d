"""`pk.fuse`: layers, MLPs, attention and a normalization, timed by the host until the device has finished."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.memory import peak_bytes
from benchmarks.peak import time_at_peak
from benchmarks.peers import Library
from benchmarks.rows import Contender, Measure, Row, Target, faster, timer
from benchmarks.suites.tensor_jobs import (
    IN_A_GRAPH,
    Job,
    attention,
    in_cuda_graph,
    in_polykerns_graph,
    nested,
    normalized,
    torch_own_attention,
    with_compiled,
    with_numpy,
    with_polykern,
    with_prepacked,
    with_torch,
)

BFLOAT16 = ml_dtypes.bfloat16
LAYERS = [
    *((1024, n, k) for n, k in ((1024, 512), (2560, 1024), (352, 512), (512, 256))),
    *(
        (m, n, k)
        for m in (128, 256)
        for n, k in ((1024, 1024), (1024, 4096), (3072, 768), (4096, 1024), (768, 3072), (768, 768))
    ),
    (128, 768, 2304),
]
"""TPP-MLIR's, as M, N and K."""
OTHER_LAYERS = [
    (1, 4096, 4096),
    (7, 300, 200),
    (100, 1000, 1000),
    (333, 777, 555),
    (3000, 48, 2000),
    (2048, 2048, 2048),
]


def _timed(job: Job, way, library: Library) -> Measure:
    arguments = job.arguments()
    run = way(library, job, nested(library.upload, arguments))
    for _ in range(8):  # Libraries choose, compile and record in their first calls.
        result = run()
    job.check(library.download(result), arguments)
    measure = timer(partial(library.seconds_until_done, run))
    calls = IN_A_GRAPH if getattr(way, "func", way) in (in_polykerns_graph, in_cuda_graph) else 1
    return lambda: measure() / calls


def _temporary_bytes(job: Job, way, library: Library) -> Measure:
    arguments = job.arguments()
    run = way(library, job, nested(library.upload, arguments))
    job.check(result := library.download(run()), arguments)
    return lambda: float(max(peak_bytes(library, run) - result.size * np.dtype(job.dtype).itemsize, 0))


def _memory_row(shape: tuple[int, ...], dtype: Any, ways) -> Row:
    """The most that a call holds beyond its result."""
    job, small = Job(attention, (shape,) * 3, dtype), math.prod(shape) * np.dtype(dtype).itemsize
    contenders = [Contender(label, peer, partial(_temporary_bytes, job, way)) for label, peer, way in ways]
    target = Target("less than an argument", "", slack=small)
    return Row("temporaries", f"attention, {_written(shape)}", contenders, [target], "bytes", 1)


def _written(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _mean(prepares: Sequence[Callable[[Library], Measure]], library: Library) -> Measure:
    measures = [prepare(library) for prepare in prepares]
    return lambda: statistics.geometric_mean(measure() for measure in measures)


def _row(
    case: str, size: str, jobs: Sequence[Job], ways, targets: Sequence[Target] = (), *, peak: bool = False
) -> Row:
    """Of several jobs, the geometric mean."""
    contenders = [
        Contender(label, peer, partial(_mean, [partial(_timed, job, way) for job in jobs]))
        for label, peer, way in ways
    ]
    if peak:
        mean = statistics.geometric_mean(job.multiplications for job in jobs)
        contenders.append(Contender("FMA peak", "polykern", partial(time_at_peak, mean)))
    return Row(case, size, contenders, targets)


def _layer_rows(ways, dtype: Any, targets: Sequence[Target], *, peak: bool) -> list[Row]:
    jobs = {(m, n, k): Job.of_layers(m, (k, n), dtype) for m, n, k in (*LAYERS, *OTHER_LAYERS)}
    return [
        _row("layers", f"mean of {len(LAYERS)}", [jobs[shape] for shape in LAYERS], ways, targets, peak=peak),
        *(
            _row(
                "layer" if shape in LAYERS else "other_layer",
                _written(shape),
                [job],
                ways,
                peak=peak,
            )
            for shape, job in jobs.items()
        ),
    ]


def _cpu_rows(width: int, is_quick: bool) -> list[Row]:
    own, numpy = ("polykern", "polykern", with_polykern), ("numpy", "numpy", with_numpy)
    eager, compiled = ("torch", "torch:cpu", with_torch), ("torch.compile", "inductor", with_compiled)
    others = (
        ("polykern, unpacked", "polykern", partial(with_polykern, packs=False)),
        ("polykern, tensors", "polykern:tensors", with_polykern),
    )
    dnn = "torch, oneDNN prepacked", "torch:cpu", with_prepacked
    layers = (
        own,
        others[0],
        numpy,
        eager,
        dnn,
        ("torch, MKL prepacked", "torch:cpu", partial(with_prepacked, is_mkl=True)),
    )
    at_peak = Target("90% of peak", "FMA peak", 0.9), faster(1, "[nt]*")
    twice = faster(2, "torch"), faster(1, "torch.compile")
    heads, rows = [(width // 16, 8, 32, 64)] * 3, [(4 * width, width), *[(width,)] * 3]
    attends = (
        own,
        others[1],
        numpy,
        eager,
        ("torch, its own attention", "torch:cpu", partial(with_torch, function=torch_own_attention)),
    )
    slow = () if is_quick else (compiled,)
    return [
        _row(
            "mlp",
            "batch 256",
            [Job.of_layers(256, [width] * 4, np.float32)],
            (*layers, others[1], *slow),
            at_peak,
            peak=True,
        ),
        _row("mlp", "batch 16", [Job.of_layers(16, [width] * 4, np.float32)], (*layers, *slow), twice),
        _row(
            "mlp_bfloat16",
            "batch 256",
            [Job.of_layers(256, [width] * 4, BFLOAT16)],
            (own, others[0], eager, dnn)[: 2 if is_quick else 4],
            [faster(1.2, "torch*")],
        ),
        _row("attention", "64 x 8 x 32 x 64", [Job(attention, tuple(heads))], (*attends, *slow), twice),
        _row(
            "normalized",
            f"{4 * width} x {width}",
            [Job(normalized, tuple(rows))],
            (own, numpy, eager, *slow),
            [faster(5, "numpy"), twice[1]],
        ),
        _memory_row((1, 2, 4 * width, 64), np.float32, (own, *attends[2:])),
        *([] if is_quick else _layer_rows(layers, np.float32, at_peak, peak=True)),
        *(
            []
            if is_quick
            else [
                _row(
                    "other_attention", "2 x 8 x 1000 x 80", [Job(attention, ((2, 8, 1000, 80),) * 3)], attends
                ),
                _row(
                    "other_attention", "1 x 2 x 4096 x 64", [Job(attention, ((1, 2, 4096, 64),) * 3)], attends
                ),
                _row(
                    "other_normalized",
                    "10000 x 10",
                    [Job(normalized, ((10000, 10), *[(10,)] * 3))],
                    (own, numpy, eager),
                ),
                _row(
                    "other_mlp",
                    "8 x 32, 64, 10",
                    [Job.of_layers(8, (32, 64, 10), np.float32)],
                    (own, others[1], numpy, eager),
                ),
            ]
        ),
    ]


def _cuda_rows(width: int, is_quick: bool) -> list[Row]:
    called = (
        ("polykern", "polykern:cuda", with_polykern),
        ("polykern, tensors", "polykern:cuda-tensors", with_polykern),
    )
    eager = "torch", "torch", with_torch
    in_graphs = ("polykern", "polykern:cuda", in_polykerns_graph), ("cuBLASLt", "torch", in_cuda_graph)
    small, large = (Job.of_layers(batch, [width] * 4, BFLOAT16) for batch in (256, 8 * width))
    near = [Target("90%", "cuBLASLt", 0.9)]
    thrice = [faster(3, "torch"), faster(3, "torch")._replace(subject="polykern, tensors")]
    long = 1, 16, 4 * width, 64
    rest = [
        ("other_float32", _written((2 * width,) * 3), Job.of_layers(2 * width, (2 * width,) * 2, np.float32)),
        (
            "other_float32",
            _written((1, 4 * width, 4 * width)),
            Job.of_layers(1, (4 * width,) * 2, np.float32),
        ),
        ("other_normalized", _written(wide := (8 * width, width)), Job(normalized, (wide, *[(width,)] * 3))),
    ]
    plain = in_graphs[0], ("torch", "torch", partial(in_cuda_graph, function=None))
    own_attention = "torch, its own attention", "torch"
    attends = *plain, (*own_attention, partial(in_cuda_graph, function=torch_own_attention))
    return [
        _row("mlp", "batch 256, called", [small], (*called, eager), thrice),
        _row("mlp", "batch 256, in a graph", [small], in_graphs, [faster(1.2, "cuBLASLt")]),
        _row("mlp", f"batch {8 * width}, in a graph", [large], in_graphs, near),
        *([] if is_quick else _layer_rows(in_graphs, BFLOAT16, near, peak=False)),
        *(_row(case, size, [job], plain) for case, size, job in rest),
        *(
            _row("other_attention", _written(shape), [Job(attention, (shape,) * 3, BFLOAT16)], attends)
            for shape in ((64, 8, 32, 64), long)
        ),
        _memory_row(
            long,
            BFLOAT16,
            (called[0], eager, (*own_attention, partial(with_torch, function=torch_own_attention))),
        ),
    ]


def rows(device: str, scale: str) -> list[Row]:
    if scale == "small":
        return []
    return (_cpu_rows if device == "cpu" else _cuda_rows)(64 if scale == "quick" else 1024, scale == "quick")

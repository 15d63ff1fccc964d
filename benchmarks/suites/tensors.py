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
    block,
    cross_entropy,
    distances,
    in_cuda_graph,
    in_polykerns_graph,
    linear,
    nested,
    normalized,
    pooled,
    rms_norm,
    torch_own_attention,
    with_compiled,
    with_numpy,
    with_polykern,
    with_prepacked,
    with_torch,
)
from polykern.compiler.build import named_target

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


def _memory_row(job: Job, ways) -> Row:
    """The most that a call holds beyond its result."""
    shape = job.shapes[0]
    contenders = [Contender(label, peer, partial(_temporary_bytes, job, way)) for label, peer, way in ways]
    target = Target("less than an argument", "", slack=math.prod(shape) * np.dtype(job.dtype).itemsize)
    return Row("temporaries", f"{job.function.__name__}, {_written(shape)}", contenders, [target], "bytes", 1)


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
            _row("layer" if shape in LAYERS else "other_layer", _written(shape), [job], ways, peak=peak)
            for shape, job in jobs.items()
        ),
    ]


def _model_rows(ways, dtype: Any) -> list[Row]:
    """Other functions of models, each beside PyTorch's own operator for it."""
    weights = [*[(256, 256)] * 4, (256, 1024), (1024, 256)]
    jobs = [
        Job(block, ((8, 128, 256), (256,), weights), dtype),
        Job(rms_norm, ((8192, 768), (768,)), dtype),
        Job(cross_entropy, ((256, 50257),) * 2, dtype),
        Job(distances, ((1000, 64), (1200, 64))),
        Job(pooled, ((32, 64, 56, 56),), dtype),
        Job(attention, ((4, 16, 1, 64), *[(4, 16, 2048, 64)] * 2), dtype),
        Job(linear, ((256, 1024), (1024, 1024))),
    ]
    return [
        _row("models", f"{job.function.__name__}, {_written(job.shapes[0])}", [job], ways) for job in jobs
    ]


def _attention(*shape: int, dtype: Any = np.float32) -> Job:
    return Job(attention, (shape,) * 3, dtype)


def _normalized(rows: int, width: int) -> Job:
    return Job(normalized, ((rows, width), *[(width,)] * 3))


def _shaped_row(case: str, job: Job, ways, targets: Sequence[Target] = ()) -> Row:
    return _row(case, _written(job.shapes[0]), [job], ways, targets)


def _cpu_rows(width: int, is_quick: bool) -> list[Row]:
    own, numpy = ("polykern", "polykern", with_polykern), ("numpy", "numpy", with_numpy)
    unpacked = "polykern, unpacked", "polykern", partial(with_polykern, packs=False)
    tensors = "polykern, tensors", "polykern:tensors", with_polykern
    eager, dnn = ("torch", "torch:cpu", with_torch), ("torch, oneDNN prepacked", "torch:cpu", with_prepacked)
    mkl = "torch, MKL prepacked", "torch:cpu", partial(with_prepacked, is_mkl=True)
    its_own = "torch, its own attention", "torch:cpu", partial(with_torch, function=torch_own_attention)
    slow = () if is_quick else (("torch.compile", "inductor", with_compiled),)
    layers, attends = (own, unpacked, numpy, eager, dnn, mkl), (own, tensors, numpy, eager, its_own)
    at_peak = Target("90% of peak", "FMA peak", 0.9), faster(1, "[nt]*")
    twice = faster(2, "torch"), faster(1, "torch.compile")
    large, small, narrow = (
        [Job.of_layers(batch, [width] * 4, dtype)]
        for batch, dtype in ((256, np.float32), (16, np.float32), (256, BFLOAT16))
    )
    # Without the instructions, PyTorch's products of bfloat16 take seconds, and oneDNN refuses them.
    with_bfloat16 = (eager, dnn) if named_target("cpu").has("avx512bf16") else ()
    chain, plain = _normalized(4 * width, width), (own, numpy, eager)
    rows = [
        _row("mlp", "batch 256", large, (*layers, tensors, *slow), at_peak, peak=True),
        _row("mlp", "batch 16", small, (*layers, *slow), twice),
        _row("mlp_bfloat16", "batch 256", narrow, (own, unpacked, *with_bfloat16), [faster(1.2, "torch*")]),
        _shaped_row("attention", _attention(width // 16, 8, 32, 64), (*attends, *slow), twice),
        _shaped_row("normalized", chain, (*plain, *slow), [faster(5, "numpy"), twice[1]]),
        _memory_row(_attention(1, 2, 4 * width, 64), (*plain, its_own)),
        _memory_row(chain, plain),
    ]
    if is_quick:
        return rows
    return [
        *rows,
        *_layer_rows(layers, np.float32, at_peak, peak=True),
        _shaped_row("other_attention", _attention(2, 8, 1000, 80), attends),
        _shaped_row("other_attention", _attention(1, 2, 4096, 64), attends),
        _shaped_row("other_normalized", _normalized(10000, 10), plain),
        _row("other_mlp", "8 x 32, 64, 10", [Job.of_layers(8, (32, 64, 10), np.float32)], (*plain, tensors)),
        *_model_rows(plain, np.float32),
    ]


def _cuda_rows(width: int, is_quick: bool) -> list[Row]:
    own, eager = ("polykern", "polykern:cuda", with_polykern), ("torch", "torch", with_torch)
    tensors = "polykern, tensors", "polykern:cuda-tensors", with_polykern
    in_graphs = ("polykern", "polykern:cuda", in_polykerns_graph), ("cuBLASLt", "torch", in_cuda_graph)
    plain = in_graphs[0], ("torch", "torch", partial(in_cuda_graph, function=None))
    its_own = "torch, its own attention", "torch"
    attends = *plain, (*its_own, partial(in_cuda_graph, function=torch_own_attention))
    small, large = (Job.of_layers(batch, [width] * 4, BFLOAT16) for batch in (256, 8 * width))
    long, chain = _attention(1, 16, 4 * width, 64, dtype=BFLOAT16), _normalized(8 * width, width)
    near = [Target("90%", "cuBLASLt", 0.9)]
    thrice = [faster(3, "torch"), faster(3, "torch")._replace(subject="polykern, tensors")]
    return [
        _row("mlp", "batch 256, called", [small], (own, tensors, eager), thrice),
        _row("mlp", "batch 256, in a graph", [small], in_graphs, [faster(1.2, "cuBLASLt")]),
        _row("mlp", f"batch {8 * width}, in a graph", [large], in_graphs, near),
        _memory_row(long, (own, eager, (*its_own, partial(with_torch, function=torch_own_attention)))),
        _memory_row(chain, (own, eager)),
        *([] if is_quick else _layer_rows(in_graphs, BFLOAT16, near, peak=False)),
        *(
            _row("other_float32", _written((m, n, n)), [Job.of_layers(m, (n, n), np.float32)], plain)
            for m, n in ((2 * width, 2 * width), (1, 4 * width))
        ),
        _shaped_row("other_normalized", chain, plain),
        _shaped_row("other_attention", _attention(64, 8, 32, 64, dtype=BFLOAT16), attends),
        _shaped_row("other_attention", long, attends),
        *([] if is_quick else _model_rows(plain, BFLOAT16)),
    ]


def rows(device: str, scale: str) -> list[Row]:
    if scale == "small":
        return []
    return (_cpu_rows if device == "cpu" else _cuda_rows)(64 if scale == "quick" else 1024, scale == "quick")

"""`pk.fuse`: layers, MLPs, attention and a normalization, timed by the host until the device has finished."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import polykern as pk
from benchmarks.peak import time_at_peak
from benchmarks.peers import Library, Run
from benchmarks.rows import Contender, Measure, Row, Target, WrongResultError, faster, timer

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
_IN_A_GRAPH = 64  # calls, one after another, where one is over sooner than the host can launch a graph


def mlp(x, layers):
    for w, b in layers:
        x = np.maximum(x @ w + b, 0)
    return x


def attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def normalized(x, bias, gain, shift):
    x = x + bias
    x = 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * (x * x * x))))
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain + shift


def _mlp_in_place(x, layers):
    for w, b in layers:
        x = x @ w
        x += b
        np.maximum(x, 0, out=x)
    return x


def _torch_mlp(torch, x, layers):
    for w, b in layers:
        x = torch.addmm(b, x, w).relu_()
    return x


def _torch_epilogue(torch, x, layers):
    """On a GPU this is cuBLASLt with its fused bias and ReLU."""
    for w, b in layers:
        x = torch._addmm_activation(b, x, w)
    return x


def _torch_attention(torch, q, k, v):
    return torch.softmax(q @ k.mT / math.sqrt(q.shape[-1]), -1) @ v


def _torch_own_attention(torch, q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def _torch_normalized(torch, x, bias, gain, shift):
    functions = torch.nn.functional
    return functions.layer_norm(functions.gelu(x + bias, approximate="tanh"), gain.shape, gain, shift)


class Job(NamedTuple):
    """`shapes` are nested as the arguments are. In an MLP, the matrices within a list are weights."""

    function: Callable[..., Any]
    shapes: tuple[Any, ...]
    dtype: Any = np.float32

    @staticmethod
    def of_layers(batch: int, widths: Sequence[int], dtype: Any) -> Job:
        return Job(
            mlp,
            ((batch, widths[0]), [[(k, n), (n,)] for k, n in itertools.pairwise(widths)]),
            dtype,
        )

    def arguments(self) -> list[Any]:
        rng = np.random.default_rng(0)

        def make(shape: Any, is_weight: bool = False) -> Any:
            if isinstance(shape, list):
                return [make(each, True) for each in shape]
            return (rng.standard_normal(shape, np.float32) / (shape[0] ** 0.5 if is_weight else 1)).astype(
                self.dtype
            )

        return list(map(make, self.shapes))

    def check(self, result: np.ndarray, arguments: Sequence[Any]) -> None:
        """Some of the batch, against float64."""
        rows = np.linspace(0, len(result) - 1, 9).astype(int)
        batched = 3 if self.function is attention else 1
        given = [a[rows] if n < batched else a for n, a in enumerate(arguments)]
        expected = self.function(*_each(lambda a: a.astype(np.float64), given))
        error = np.abs(result[rows].astype(np.float64) - expected).max() / np.abs(expected).max()
        if not error < (1e-5 if self.dtype is np.float32 else 2e-2):
            raise WrongResultError(f"the error is {error:.2g} of the largest result")

    @property
    def multiplications(self) -> int:
        return self.shapes[0][0] * sum(math.prod(w) for w, _ in self.shapes[1])


def _each(change: Callable[[Any], Any], items: Any) -> Any:
    return [_each(change, item) for item in items] if isinstance(items, list) else change(items)


# Each of these takes a job and its placed arguments, and gives a call that returns the result.


def with_polykern(library, job, arguments, packs=True) -> Run:
    if packs and job.function is mlp:
        arguments = arguments[0], [(pk.pack(w), b) for w, b in arguments[1]]
    return partial(pk.fuse(job.function), *arguments)


def in_polykerns_graph(library, job, arguments) -> Run:
    call = with_polykern(library, job, arguments)
    call()
    with library.device.default_queue.capture() as graph:
        result = call()
    return lambda: graph.replay(_IN_A_GRAPH) or result


def with_numpy(library, job, arguments) -> Run:
    return partial(_mlp_in_place if job.function is mlp else job.function, *arguments)


def with_torch(library, job, arguments, function=None) -> Run:
    own = {mlp: _torch_mlp, attention: _torch_attention, normalized: _torch_normalized}
    library.torch.set_grad_enabled(False)
    return partial(function or own[job.function], library.torch, *arguments)


def with_prepacked(library, job, arguments, is_mkl=False) -> Run:
    """The operators that `torch.compile` itself uses for frozen weights."""
    (x, layers), mkl, dnn = arguments, library.torch.ops.mkl, library.torch.ops.mkldnn
    reorder = mkl._mkl_reorder_linear_weight if is_mkl else dnn._reorder_linear_weight
    packed = [(reorder(w := weights.T.contiguous(), len(x)), w, b) for weights, b in layers]

    def run(x=x):
        for p, w, b in packed:
            x = (
                mkl._mkl_linear(x, p, w, b, len(x)).relu_()
                if is_mkl
                else dnn._linear_pointwise(x, p, b, "relu", [], "")
            )
        return x

    return run


def with_compiled(library, job, arguments) -> Run:
    """An MLP's weights are parameters, which it may freeze and pack."""
    torch, call = library.torch, with_torch(library, job, arguments)
    torch.compiler.reset()
    if job.function is not mlp:
        return partial(torch.compile(partial(call.func, torch)), *arguments)
    model = torch.nn.Sequential()
    for w, b in arguments[1]:
        model.extend([linear := torch.nn.Linear(*w.shape, dtype=w.dtype), torch.nn.ReLU()])
        linear.load_state_dict({"weight": w.T, "bias": b})
    return partial(torch.compile(model.eval(), options={"freezing": True}), arguments[0])


def in_cuda_graph(library, job, arguments, function=_torch_epilogue) -> Run:
    torch, call = library.torch, with_torch(library, job, arguments, function)
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(_IN_A_GRAPH):
            result = call()
    return lambda alive=arguments: graph.replay() or result


def _timed(job: Job, way, library: Library) -> Measure:
    arguments = job.arguments()
    run = way(library, job, _each(library.upload, arguments))
    for _ in range(8):  # Libraries choose, compile and record in their first calls.
        result = run()
    job.check(library.download(result), arguments)
    measure = timer(partial(library.seconds_until_done, run))
    calls = _IN_A_GRAPH if getattr(way, "func", way) in (in_polykerns_graph, in_cuda_graph) else 1
    return lambda: measure() / calls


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
                " x ".join(map(str, shape)),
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
        ("torch, its own attention", "torch:cpu", partial(with_torch, function=_torch_own_attention)),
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
        *([] if is_quick else _layer_rows(layers, np.float32, at_peak, peak=True)),
        *(
            []
            if is_quick
            else [
                _row(
                    "other_attention", "2 x 8 x 1000 x 80", [Job(attention, ((2, 8, 1000, 80),) * 3)], attends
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
    rest = {
        "other_float32": Job.of_layers(2 * width, (2 * width, 2 * width), np.float32),
        "other_attention": Job(attention, ((64, 8, 32, 64),) * 3, BFLOAT16),
        "other_normalized": Job(normalized, ((8 * width, width), *[(width,)] * 3)),
    }
    plain = in_graphs[0], ("torch", "torch", partial(in_cuda_graph, function=None))
    return [
        _row("mlp", "batch 256, called", [small], (*called, eager), thrice),
        _row("mlp", "batch 256, in a graph", [small], in_graphs, [faster(1.2, "cuBLASLt")]),
        _row("mlp", f"batch {8 * width}, in a graph", [large], in_graphs, near),
        *([] if is_quick else _layer_rows(in_graphs, BFLOAT16, near, peak=False)),
        *(_row(case, "in a graph", [job], plain) for case, job in rest.items()),
    ]


def rows(device: str, scale: str) -> list[Row]:
    if scale == "small":
        return []
    return (_cpu_rows if device == "cpu" else _cuda_rows)(64 if scale == "quick" else 1024, scale == "quick")

"""Graphs: fused chains, tiny kernels, the wave example, updates, and the cost of capturing.

A job is a list of launches, which each library runs in its own best way. Times are the host's, until the
device has finished.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, sample, uniform
from benchmarks.peers import Library, Run
from benchmarks.rows import Contender, Measure, Row, Target, faster, timer, within
from benchmarks.suites import wave

TINY = 32  # work-items
CHAIN_LENGTHS = {"quick": 1 << 10, "cpu": 1 << 24, "cuda": 1 << 26}
OWN = {"cpu": "polykern:arrays", "cuda": "polykern:cuda"}


class Operation(NamedTuple):
    """`out[i] = function(x[i], a)`, or of `x[n - 1 - i]` if it mirrors. No kernel fuses with such a one."""

    function: Callable[[Any, Any], Any]  # for polykern, Numba and NumPy alike
    in_c: str
    a: float
    mirrors: bool = False


def _affine(v, a):
    return a * v + np.float32(1)


CHAIN = [
    Operation(lambda v, a: a * v, "a * v", 1.5),
    Operation(lambda v, a: v + a, "v + a", 0.25),
    Operation(lambda v, a: a * v * v, "a * v * v", 0.5),
    Operation(lambda v, a: np.maximum(v, a), "fmaxf(v, a)", 0.1),
    Operation(lambda v, a: a - v, "a - v", 2.0),
    Operation(lambda v, a: np.sqrt(v + a), "sqrtf(v + a)", 0.5),
    Operation(lambda v, a: abs(v - a), "fabsf(v - a)", 0.6),
    Operation(lambda v, a: np.minimum(v, a), "fminf(v, a)", 0.9),
]


@pk.kernel
def apply(function: pk.Const, out, x, a):
    i = pk.global_id(0)
    out[i] = function(x[i], a)


@pk.kernel
def apply_mirrored(function: pk.Const, out, x, a):
    i = pk.global_id(0)
    out[i] = function(x[len(x) - 1 - i], a)


CUDA = """
__device__ float f(float v, float a) { return EXPRESSION; }
extern "C" __global__ void plain(float* out, const float* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = f(x[INDEX], a);
}
extern "C" __global__ void wide(float4* out, const float4* x, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) { float4 v = x[i]; out[i] = make_float4(f(v.x, a), f(v.y, a), f(v.z, a), f(v.w, a)); }
}"""


class Job(NamedTuple):
    """Operation `n` reads array `route[n]` and writes array `route[n + 1]`. Array 0 is the input."""

    operations: Sequence[Operation]
    route: Sequence[int]
    length: int
    keeps_all: bool = True  # or else the program drops all but the first array and the last

    def placed(self, library: Library) -> tuple[list[Any], Problem]:
        given = uniform(np.random.default_rng(0), 0, 1, self.length)
        where = sample(self.length, 1 << 16)
        expected = given[where].astype(np.float64)
        for function, _, a, mirrors in self.operations:
            expected = function(expected[::-1] if mirrors else expected, a)
        arrays = [library.upload(blank(self.length) if n else given) for n in range(max(self.route) + 1)]
        return arrays, Problem((), expected, 1e-5, where)

    def launches(self, arrays: Sequence[Any]) -> list[tuple[Operation, Any, Any]]:
        return [(o, arrays[self.route[n + 1]], arrays[self.route[n]]) for n, o in enumerate(self.operations)]


def _tiny(count: int, mirrors: bool) -> Job:
    operations = [Operation(_affine, "a * v + 1", 0.9 + n % 100 / 1024, mirrors) for n in range(count)]
    return Job(operations, [n % 2 * mirrors for n in range(count + 1)], TINY)


# Each of these takes a job's launches, and gives a call that runs them all once.


def eagerly(library, launches) -> Run:
    calls = [
        ((apply_mirrored if o.mirrors else apply).launch, (len(x), o.function, out, x, o.a))
        for o, out, x in launches
    ]
    return partial(_call_all, calls)


def _call_all(calls) -> None:
    for function, arguments in calls:
        function(*arguments)


def captured(library, launches) -> pk.Graph:
    with library.device.default_queue.capture() as graph:
        eagerly(library, launches)()
    return graph


def with_polykern(library, launches) -> Run:
    return captured(library, launches).replay


def with_numba(library, launches) -> Run:
    import numba

    def compiled(function):
        inner = numba.njit(function, inline="always", error_model="numpy")

        @numba.njit(parallel=True, error_model="numpy")
        def kernel(out, x, a):
            for i in numba.prange(x.size):
                out[i] = inner(x[i], a)

        return kernel

    return partial(_call_all, [(compiled(o.function), (out, x, np.float32(o.a))) for o, out, x in launches])


def with_cuda_graph(library, launches, entry="plain") -> Run:
    calls = []
    for o, out, x in launches:
        source = CUDA.replace("EXPRESSION", o.in_c).replace("INDEX", "n - 1 - i" if o.mirrors else "i")
        n = len(x) // (4 if entry == "wide" else 1)
        block = min(n, 256)
        arguments = (-(-n // block),), (block,), (out, x, np.float32(o.a), np.int32(n))
        calls.append((library.kernel(source, entry), arguments))
    return library.graph_of(partial(_call_all, calls))


def _checked(job: Job, way, library: Library) -> tuple[Run, list[Any]]:
    """The call, and the arrays that the program keeps."""
    arrays, problem = job.placed(library)
    run, output = way(library, job.launches(arrays)), arrays[job.route[-1]]
    if not job.keeps_all:
        del arrays[1:-1]
    run()
    library.finish()
    problem.check(library.download(output))
    return run, arrays


def _back_to_back(job: Job, way, library: Library, nodes: int = 1) -> Measure:
    run, arrays = _checked(job, way, library)
    measure = timer(partial(library.seconds_until_done, run))
    return lambda alive=arrays: measure() / nodes


def _each_awaited(job: Job, way, library: Library) -> Measure:
    run, arrays = _checked(job, way, library)
    finish = library.finish if way is with_cuda_graph else library.device.default_queue.wait

    def seconds(count: int, alive=arrays) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
            finish()
        return time.perf_counter() - start

    return timer(seconds)


def _contenders(device: str, job: Job, timed, *rivals) -> list[Contender]:
    ways = ("polykern", OWN[device], with_polykern), ("polykern, eager", OWN[device], eagerly), *rivals
    return [Contender(label, peer, partial(timed, job, way)) for label, peer, way in ways]


CUDA_GRAPH = "cuda graph", "cupy", with_cuda_graph
CHAIN_RIVALS = {
    "cpu": [("numba", "numba", with_numba)],
    "cuda": [CUDA_GRAPH, ("cuda graph, float4", "cupy", partial(with_cuda_graph, entry="wide"))],
}


def _chains(device: str, length: int) -> list[Row]:
    count = len(CHAIN) + 1
    jobs = {
        "chain_in_place": (Job(CHAIN, [0] * count, length), [faster(3, "*")]),
        "chain_dropped": (Job(CHAIN, range(count), length, keeps_all=False), [faster(3, "*")]),
        "chain_kept": (Job(CHAIN, range(count), length), []),
    }
    return [
        Row(case, f"8 x {length:,}", _contenders(device, job, _back_to_back, *CHAIN_RIVALS[device]), targets)
        for case, (job, targets) in jobs.items()
    ]


def _tiny_rows(device: str) -> list[Row]:
    fusable, unfusable = _tiny(100, mirrors=False), _tiny(100, mirrors=True)
    if device == "cpu":
        per_node, limit = partial(_back_to_back, nodes=100), Target("0.1 µs a node", "", slack=0.1e-6)
        return [
            Row("tiny_fusable", "a node of 100", _contenders(device, fusable, per_node)),
            Row("tiny_unfusable", "a node of 100", _contenders(device, unfusable, per_node), [limit]),
        ]
    return [
        Row(case, size, _contenders(device, job, timed, CUDA_GRAPH), [faster(times, "cuda graph")])
        for case, job, times in (("tiny_fusable", fusable, 5), ("tiny_unfusable", unfusable, 1))
        for size, timed in (("100, awaited", _each_awaited), ("100, back to back", _back_to_back))
    ]


def _updated(change: str, library: Library) -> Measure:
    """A change and a replay of ten kernels. The scalar is one kernel's, and the arrays are all ten's."""
    job = _tiny(10, mirrors=True)
    (x, y), _ = job.placed(library)
    graph = captured(library, job.launches([x, y]))
    last, scalars = graph[9], itertools.cycle([0.5, 0.25])

    def run() -> None:
        if "swap" in change:
            graph.swap(x, y)
        if "scalar" in change:
            last.update(a=next(scalars))
        graph.replay()

    graph.replay()
    result = y if "swap" in change else x
    expected = library.download(result).astype(np.float64)
    for operation in job.operations:
        a = 0.5 if "scalar" in change and operation is job.operations[9] else operation.a
        expected = _affine(expected[::-1], a)
    run()
    Problem((), expected, 1e-5).check(library.download(result))
    return timer(partial(library.seconds_until_done, run))


def _capture_cost(job: Job, way, library: Library) -> Measure:
    """Of a node, until the first replay has been queued. Its kernels have been compiled."""
    _, arrays = _checked(job, way, library)
    launches = job.launches(arrays)

    def measure() -> float:
        library.finish()
        start = time.perf_counter()
        (run := way(library, launches))()
        seconds = time.perf_counter() - start
        library.finish()
        del run
        return seconds / len(launches)

    return measure


def _capture_row(device: str, mirrors: bool, few: int) -> Row:
    small, large = _tiny(few, mirrors), _tiny(10 * few, mirrors)
    contenders = [
        Contender("polykern", OWN[device], partial(_capture_cost, large, with_polykern)),
        Contender(f"polykern, {few:,} nodes", OWN[device], partial(_capture_cost, small, with_polykern)),
    ]
    if device == "cuda":
        contenders.append(Contender("cuda graph", "cupy", partial(_capture_cost, large, with_cuda_graph)))
    case = "capture_unfusable" if mirrors else "capture_fusable"
    return Row(case, f"a node of {10 * few:,}", contenders, [within(50, contenders[1].label)], rounds=3)


def rows(device: str, scale: str) -> list[Row]:
    if scale == "small":
        return []
    is_quick = scale == "quick"
    changes = {
        "polykern": "scalar",
        "polykern, swap": "swap",
        "polykern, both": "swap, scalar",
        "polykern, unchanged": "",
    }
    updates = [Contender(label, OWN[device], partial(_updated, change)) for label, change in changes.items()]
    return [
        *_chains(device, CHAIN_LENGTHS[scale if is_quick else device]),
        *_tiny_rows(device),
        wave.row(device, OWN[device], 32 if is_quick else 256),
        Row("update", "10 kernels", updates),
        *(_capture_row(device, mirrors, 4 if is_quick else 1000) for mirrors in (False, True)),
    ]

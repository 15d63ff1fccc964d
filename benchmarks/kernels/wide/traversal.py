"""One level of a breadth-first search: each vertex not yet reached seeks a neighbour on the frontier."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, sample
from benchmarks.kernels.wide.twins import Source, case

UNREACHED = 1 << 30


def problem(generator, n, mean_degree):
    degrees = generator.integers(1, 2 * mean_degree, n, np.int32)
    starts = np.cumulative_sum(degrees, dtype=np.int32, include_initial=True)
    edges = generator.integers(0, n, starts[-1], np.int32)
    level, where = 3, sample(n, 2048)
    depths = np.array([1, 2, level, *[UNREACHED] * 7], np.int32)[generator.integers(0, 10, n, np.uint8)]
    is_near = np.array([level in depths[edges[starts[v] : starts[v + 1]]] for v in where])
    expected = np.where(is_near & (depths[where] == UNREACHED), level + 1, depths[where])
    return Problem((starts, edges, depths, level, blank(n, dtype=np.int32)), expected, 0, where)


@pk.kernel
def breadth_first(starts, edges, depths, level, out):
    vertex = pk.global_id(0)
    depth = depths[vertex]
    if depth == UNREACHED:
        for k in range(starts[vertex], starts[vertex + 1]):
            if depths[edges[k]] == level:
                depth = level + 1
                break
    out[vertex] = depth


def with_numba(numba):
    def run(starts, edges, depths, level, out):
        for vertex in numba.prange(out.size):
            depth = depths[vertex]
            if depth == UNREACHED:
                for k in range(np.uint64(starts[vertex]), np.uint64(starts[vertex + 1])):
                    if depths[np.uint32(edges[k])] == level:
                        depth = np.int32(level + 1)
                        break
            out[vertex] = depth

    return run


SOURCE = Source(
    "const int* starts, const int* edges, const int* depths, int level, int* out, int n, int mean_degree",
    {"vertex": "n"},
    f"""
    int depth = depths[vertex];
    if (depth == {UNREACHED})
        for (int k = starts[vertex], end = starts[vertex + 1]; k < end; k++)
            if (depths[edges[k]] == level) {{
                depth = level + 1;
                break;
            }}
    out[vertex] = depth;
    """,
)

CASES = [
    case(
        breadth_first,
        problem,
        with_numba,
        SOURCE,
        quick=(101, 8),
        small=(8192, 8),
        cpu=(1 << 19, 8),
        cuda=(1 << 22, 8),
    )
]

"""A five-point average whose edges are told apart by `if`: bound by memory, once that is seen through."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, uniform
from benchmarks.rows import faster, within


def problem(generator, height, width):
    x = uniform(generator, 0, 1, height, width)
    expected = x.copy()
    inner = expected[1:-1, 1:-1]
    for neighbours in x[:-2, 1:-1], x[2:, 1:-1], x[1:-1, :-2], x[1:-1, 2:]:
        inner += neighbours
    inner /= 5
    return Problem((x, blank(height, width)), expected, 1e-6)


@pk.kernel
def stencil(x, out):
    i, j = pk.global_id()
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])
    else:
        out[i, j] = x[i, j]


def with_numba(numba):
    """The edges are peeled off by hand, which is Numba at its best."""

    def run(x, out):
        height, width = x.shape
        out[0], out[-1] = x[0], x[-1]
        for i in numba.prange(1, height - 1):
            above, row, below, result = x[i - 1], x[i], x[i + 1], out[i]
            result[0], result[-1] = row[0], row[-1]
            for j in range(width - 2):
                result[j + 1] = np.float32(0.2) * (
                    row[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2]
                )

    return run


def with_taichi(ti):
    @ti.kernel
    def run(x: ti.types.ndarray(), out: ti.types.ndarray()):
        for i, j in x:
            if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
                out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])
            else:
                out[i, j] = x[i, j]

    return run


def with_warp(wp):
    @wp.kernel(module="unique")
    def run(x: wp.array2d(dtype=float), out: wp.array2d(dtype=float)):
        i, j = wp.tid()
        if i > 0 and i < x.shape[0] - 1 and j > 0 and j < x.shape[1] - 1:
            out[i, j] = 0.2 * (x[i, j] + x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1])
        else:
            out[i, j] = x[i, j]

    return run


BODY = """
    if (i > 0 && i < height - 1 && j > 0 && j < width - 1)
        out[at] = 0.2f * (x[at] + x[at - width] + x[at + width] + x[at - 1] + x[at + 1]);
    else
        out[at] = x[at];
"""

OPENCL = f"""
kernel void run(global const float* restrict x, global float* restrict out, int height, int width) {{
    size_t j = get_global_id(0), i = get_global_id(1), at = i * width + j;
    {BODY}
}}"""

CUDA = f"""
__global__ void run(const float* __restrict__ x, float* __restrict__ out, int height, int width) {{
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= height || j >= width) return;
    int at = i * width + j;
    {BODY}
}}"""

CASES = [
    Case(
        "stencil",
        problem,
        {"quick": (37, 67), "small": (256, 256), "cpu": (4096, 4096), "cuda": (8192, 8192)},
        [
            Twin("polykern", stencil),
            Twin("numba", with_numba),
            Twin("opencl", OPENCL),
            Twin("taichi", with_taichi),
            Twin("warp", with_warp),
            Twin("cuda", CUDA, (4, 64)),
        ],
        {"cpu": [faster(2, "intel"), within(5, "*")], "cuda": [faster(1, "cuda c")]},
    )
]

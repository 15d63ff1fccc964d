"""y += a * x: bound by memory."""

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, uniform
from benchmarks.rows import faster, within


def problem(generator, n):
    x, y = uniform(generator, -1, 1, n), uniform(generator, -1, 1, n)
    return Problem((2.0, x, y), 2 * x + y)


@pk.kernel
def saxpy(a, x, y):
    i = pk.global_id(0)
    y[i] += a * x[i]


def with_numba(numba):
    def run(a, x, y):
        for i in numba.prange(x.size):
            y[i] += a * x[i]

    return run


def with_taichi(ti):
    @ti.kernel
    def run(a: ti.f32, x: ti.types.ndarray(), y: ti.types.ndarray()):
        for i in x:
            y[i] = y[i] + a * x[i]  # `+=` would be atomic

    return run


def with_warp(wp):
    @wp.kernel(module="unique")
    def run(a: float, x: wp.array(dtype=float), y: wp.array(dtype=float)):
        i = wp.tid()
        y[i] = y[i] + a * x[i]

    return run


OPENCL = """
kernel void run(float a, global const float* restrict x, global float* restrict y, int n) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}"""

CUDA = """
__global__ void run(float a, const float* __restrict__ x, float* __restrict__ y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""

CASES = [
    Case(
        "saxpy",
        problem,
        {"quick": (1001,), "small": (1 << 16,), "cpu": (1 << 24,), "cuda": (1 << 26,)},
        [
            Twin("polykern", saxpy),
            Twin("numba", with_numba),
            Twin("opencl", OPENCL),
            Twin("taichi", with_taichi),
            Twin("warp", with_warp),
            Twin("cuda", CUDA, (256,)),
        ],
        {"cpu": [within(5, "*")], "cuda": [faster(1.2, "cuda c")]},
    )
]

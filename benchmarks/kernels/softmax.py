"""Softmax along rows: with one work-item for each row, and with one group for each, as on a GPU."""

import math

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, one_per_row, sample, uniform
from benchmarks.rows import faster, within

GROUP = 256


def problem(generator, rows, columns):
    x, chosen = uniform(generator, -4, 4, rows, columns), sample(rows, 4096)
    powers = np.exp(x[chosen], dtype=np.float64)
    return Problem((x, blank(rows, columns)), powers / powers.sum(1, keepdims=True), 1e-5, chosen)


@pk.kernel
def softmax_rows(x, out):
    i = pk.global_id(0)
    peak = -math.inf
    for j in range(x.shape[1]):
        peak = max(peak, x[i, j])
    total = 0.0
    for j in range(x.shape[1]):
        power = math.exp(x[i, j] - peak)
        out[i, j] = power
        total += power
    for j in range(x.shape[1]):
        out[i, j] /= total


@pk.kernel
def softmax_groups(x, out):
    i, first = pk.group_id(0), pk.local_id(0)
    peak = -math.inf
    for j in range(first, x.shape[1], GROUP):
        peak = max(peak, x[i, j])
    peak = pk.group_max(peak)
    total = 0.0
    for j in range(first, x.shape[1], GROUP):
        power = math.exp(x[i, j] - peak)
        out[i, j] = power
        total += power
    total = pk.group_sum(total)
    for j in range(first, x.shape[1], GROUP):
        out[i, j] /= total


def with_numba(numba):
    def run(x, out):
        for i in numba.prange(x.shape[0]):
            peak = x[i, 0]
            for j in range(x.shape[1]):
                peak = max(peak, x[i, j])
            total = np.float32(0)
            for j in range(x.shape[1]):
                power = math.exp(x[i, j] - peak)
                out[i, j] = power
                total += power
            for j in range(x.shape[1]):
                out[i, j] /= total

    return run


def body(first="0", step=1, group_max="", group_sum=""):
    loop = f"for (int j = {first}; j < columns; j += {step})"
    return f"""
    x += i * columns; out += i * columns;
    float peak = -3.4e38f, total = 0;
    {loop} peak = fmax(peak, x[j]);
    peak = {group_max}(peak);
    {loop} {{ float power = exp(x[j] - peak); out[j] = power; total += power; }}
    total = {group_sum}(total);
    {loop} out[j] /= total;
    """


OPENCL = "kernel void run(global const float* restrict x, global float* restrict out, int rows, int columns)"
OPENCL_ROWS = f"{OPENCL} {{ size_t i = get_global_id(0); {body()} }}"
OPENCL_GROUPS = f"""{OPENCL} {{
    size_t i = get_group_id(0);
    {body("get_local_id(0)", GROUP, "work_group_reduce_max", "work_group_reduce_add")}
}}"""

OPENCL_TREES = f"""
#define REDUCTION(name, combined) float name(local float* room, float a) {{ \\
    size_t own = get_local_id(0); \\
    room[own] = a; \\
    for (size_t step = {GROUP} / 2; step; step /= 2) {{ \\
        barrier(CLK_LOCAL_MEM_FENCE); \\
        if (own < step) {{ float a = room[own], b = room[own + step]; room[own] = combined; }} \\
    }} \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    return room[0]; }}
REDUCTION(tree_max, fmax(a, b))
REDUCTION(tree_sum, a + b)
#define GREATEST(a) tree_max(maxima, a)
#define TOTAL(a) tree_sum(sums, a)

{OPENCL} {{
    local float maxima[{GROUP}], sums[{GROUP}];
    size_t i = get_group_id(0);
    {body("get_local_id(0)", GROUP, "GREATEST", "TOTAL")}
}}"""
CUDA = "__global__ void run(const float* __restrict__ x, float* __restrict__ out, int rows, int columns)"
CUDA_ROWS = f"{CUDA} {{ int i = blockIdx.x * blockDim.x + threadIdx.x; if (i >= rows) return; {body()} }}"
CUDA_GROUPS = f"""
#define REDUCTION(name, combined) __device__ float name(float a) {{ \\
    __shared__ float warps[{GROUP} / 32]; \\
    for (int lanes = 16; lanes; lanes /= 2) {{ float b = __shfl_xor_sync(~0u, a, lanes); a = combined; }} \\
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = a; \\
    __syncthreads(); \\
    a = warps[0]; \\
    for (int warp = 1; warp < {GROUP} / 32; warp++) {{ float b = warps[warp]; a = combined; }} \\
    return a; }}
REDUCTION(block_max, fmaxf(a, b))
REDUCTION(block_sum, a + b)

{CUDA} {{ int i = blockIdx.x; {body("threadIdx.x", GROUP, "block_max", "block_sum")} }}"""


def one_group_per_row(rows, columns):
    return (rows * GROUP,)


SIZES = {"quick": (19, 300), "small": (64, 1024), "cpu": (4096, 1024), "cuda": (32768, 1024)}
CASES = [
    Case(
        "softmax_rows",
        problem,
        SIZES,
        [
            Twin("polykern", softmax_rows, None, one_per_row),
            Twin("numba", with_numba),
            Twin("opencl", OPENCL_ROWS, None, one_per_row),
            Twin("cuda", CUDA_ROWS, (64,), one_per_row),
        ],
        {"cpu": [faster(3, "numba fastmath")], "cuda": [within(5, "cuda c")]},
    ),
    Case(
        "softmax_groups",
        problem,
        SIZES,
        [
            Twin("polykern", softmax_groups, (GROUP,), one_group_per_row),
            Twin("opencl2", OPENCL_GROUPS, (GROUP,), one_group_per_row),
            Twin("opencl_gpu", OPENCL_TREES, (GROUP,), one_group_per_row, "trees"),
            Twin("cuda", CUDA_GROUPS, (GROUP,), one_group_per_row),
        ],
        {"cpu": [faster(3, "intel")], "cuda": [within(5, "cuda c")]},
    ),
]

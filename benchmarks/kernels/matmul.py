"""A product of square matrices through 16 x 16 tiles in local memory, with two barriers for each tile."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, sample, uniform
from benchmarks.rows import faster, within

TILE = 16


def problem(generator, n):
    (a, b), chosen = uniform(generator, -1, 1, 2, n, n), sample(n, 256)
    return Problem((a, b, blank(n, n)), a[chosen].astype(np.float64) @ b, 1e-5, chosen)


@pk.kernel
def matmul_tiled(a, b, out):
    i, j = pk.global_id()
    row, column = pk.local_id()
    left, right = pk.local_array((TILE, TILE), np.float32), pk.local_array((TILE, TILE), np.float32)
    total = 0.0
    for start in range(0, a.shape[1], TILE):
        left[row, column] = a[i, start + column]
        right[row, column] = b[start + row, j]
        pk.barrier()
        for k in range(TILE):
            total += left[row, k] * right[k, column]
        pk.barrier()
    out[i, j] = total


def body(local, barrier):
    return f"""
    {local} float left[{TILE}][{TILE}], right[{TILE}][{TILE}];
    float total = 0;
    for (int start = 0; start < n; start += {TILE}) {{
        left[row][column] = a[i * n + start + column];
        right[row][column] = b[(start + row) * n + j];
        {barrier};
        #pragma unroll
        for (int k = 0; k < {TILE}; k++) total += left[row][k] * right[k][column];
        {barrier};
    }}
    out[i * n + j] = total;
    """


OPENCL = f"""
kernel void run(global const float* restrict a, global const float* restrict b,
                global float* restrict out, int n) {{
    size_t j = get_global_id(0), i = get_global_id(1), column = get_local_id(0), row = get_local_id(1);
    {body("local", "barrier(CLK_LOCAL_MEM_FENCE)")}
}}"""

CUDA = f"""
__global__ void run(const float* __restrict__ a, const float* __restrict__ b,
                    float* __restrict__ out, int n) {{
    int column = threadIdx.x, row = threadIdx.y;
    int j = blockIdx.x * {TILE} + column, i = blockIdx.y * {TILE} + row;
    {body("__shared__", "__syncthreads()")}
}}"""

CASES = [
    Case(
        "matmul_tiled",
        problem,
        {"quick": (48,), "small": (128,), "cpu": (1024,), "cuda": (4096,)},
        [
            Twin(language, code, (TILE, TILE), lambda n: (n, n))
            for language, code in [("polykern", matmul_tiled), ("opencl", OPENCL), ("cuda", CUDA)]
        ],
        {"cpu": [faster(1.8, "intel")], "cuda": [within(5, "cuda c")]},
    )
]

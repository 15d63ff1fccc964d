"""Indices that come from memory, so that polykern must check each; the peers check none."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, one_per_row, uniform
from benchmarks.rows import faster, within


def gather_problem(generator, n, table_length):
    table, indices = uniform(generator, -1, 1, table_length), generator.integers(0, table_length, n, np.int32)
    return Problem((table, indices, blank(n)), table[indices])


@pk.kernel
def gather(table, indices, out):
    i = pk.global_id(0)
    out[i] = table[indices[i]]


def gather_with_numba(numba):
    def run(table, indices, out):
        for i in numba.prange(out.size):
            out[i] = table[np.uint32(indices[i])]  # unsigned, or Numba would wrap negative indices

    return run


GATHER_OPENCL = """
kernel void run(global const float* restrict table, global const int* restrict indices,
                global float* restrict out, int n, int table_length) {
    size_t i = get_global_id(0);
    out[i] = table[indices[i]];
}"""

GATHER_CUDA = """
__global__ void run(const float* __restrict__ table, const int* __restrict__ indices,
                    float* __restrict__ out, int n, int table_length) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = table[indices[i]];
}"""


def csr_problem(generator, rows, mean_length):
    starts = np.cumulative_sum(
        generator.integers(1, 2 * mean_length, rows), dtype=np.int32, include_initial=True
    )
    columns, values = generator.integers(0, rows, starts[-1], np.int32), uniform(generator, -1, 1, starts[-1])
    x = uniform(generator, -1, 1, rows)
    expected = np.add.reduceat(values * x[columns], starts[:-1])
    return Problem((starts, columns, values, x, blank(rows)), expected, 1e-6)


@pk.kernel
def csr_matvec(starts, columns, values, x, out):
    i = pk.global_id(0)
    total = 0.0
    for k in range(starts[i], starts[i + 1]):
        total += values[k] * x[columns[k]]
    out[i] = total


def csr_with_numba(numba):
    def run(starts, columns, values, x, out):
        for i in numba.prange(out.size):
            total = np.float32(0)
            for k in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
                total += values[k] * x[np.uint32(columns[k])]
            out[i] = total

    return run


CSR_BODY = """
    float total = 0;
    for (int k = starts[i], end = starts[i + 1]; k < end; k++) total += values[k] * x[columns[k]];
    out[i] = total;
"""

CSR_OPENCL = f"""
kernel void run(global const int* restrict starts, global const int* restrict columns,
                global const float* restrict values, global const float* restrict x,
                global float* restrict out, int rows, int mean_length) {{
    size_t i = get_global_id(0);
    {CSR_BODY}
}}"""

CSR_CUDA = f"""
__global__ void run(const int* __restrict__ starts, const int* __restrict__ columns,
                    const float* __restrict__ values, const float* __restrict__ x,
                    float* __restrict__ out, int rows, int mean_length) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= rows) return;
    {CSR_BODY}
}}"""

TARGETS = {"cpu": [faster(1, "numba*")], "cuda": [within(5, "cuda c")]}
CASES = [
    Case(
        "gather",
        gather_problem,
        {
            "quick": (1001, 77),
            "small": (1 << 16, 4096),
            "cpu": (1 << 23, 1 << 20),
            "cuda": (1 << 25, 1 << 20),
        },
        [
            Twin("polykern", gather, None, one_per_row),
            Twin("numba", gather_with_numba),
            Twin("opencl", GATHER_OPENCL, None, one_per_row),
            Twin("cuda", GATHER_CUDA, (256,), one_per_row),
        ],
        TARGETS,
    ),
    Case(
        "csr_matvec",
        csr_problem,
        {"quick": (101, 16), "small": (4096, 16), "cpu": (1 << 19, 16), "cuda": (1 << 20, 16)},
        [
            Twin("polykern", csr_matvec, None, one_per_row),
            Twin("numba", csr_with_numba),
            Twin("opencl", CSR_OPENCL, None, one_per_row),
            Twin("cuda", CSR_CUDA, (256,), one_per_row),
        ],
        TARGETS,
    ),
]

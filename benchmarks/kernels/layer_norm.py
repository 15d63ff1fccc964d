"""Layer normalization, with one work-item for each row: sums along a row, and no maths to hide them."""

import math

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, one_per_row, sample, uniform
from benchmarks.rows import faster, within

EPSILON = 1e-5


def problem(generator, rows, columns):
    x, chosen = uniform(generator, -1, 3, rows, columns), sample(rows, 4096)
    gain, bias = uniform(generator, 0.5, 1.5, 2, columns)
    exact = x[chosen].astype(np.float64)
    scaled = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + EPSILON)
    return Problem((x, gain, bias, blank(rows, columns)), scaled * gain + bias, 1e-5, chosen)


@pk.kernel
def layer_norm(x, gain, bias, out):
    i, columns = pk.global_id(0), x.shape[1]
    total = squares = 0.0
    for j in range(columns):
        total += x[i, j]
    mean = total / columns
    for j in range(columns):
        squares += (x[i, j] - mean) * (x[i, j] - mean)
    scale = 1.0 / math.sqrt(squares / columns + EPSILON)
    for j in range(columns):
        out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]


def with_numba(numba):
    def run(x, gain, bias, out):
        columns = x.shape[1]
        for i in numba.prange(x.shape[0]):
            total = squares = np.float32(0)
            for j in range(columns):
                total += x[i, j]
            mean = total / np.float32(columns)
            for j in range(columns):
                squares += (x[i, j] - mean) * (x[i, j] - mean)
            scale = np.float32(1) / math.sqrt(squares / np.float32(columns) + np.float32(EPSILON))
            for j in range(columns):
                out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]

    return run


BODY = f"""
    x += i * columns; out += i * columns;
    float total = 0, squares = 0;
    for (int j = 0; j < columns; j++) total += x[j];
    float mean = total / columns;
    for (int j = 0; j < columns; j++) squares += (x[j] - mean) * (x[j] - mean);
    float scale = 1.0f / sqrt(squares / columns + {EPSILON}f);
    for (int j = 0; j < columns; j++) out[j] = (x[j] - mean) * scale * gain[j] + bias[j];
"""

OPENCL = f"""
kernel void run(global const float* restrict x, global const float* restrict gain,
                global const float* restrict bias, global float* restrict out, int rows, int columns) {{
    size_t i = get_global_id(0);
    {BODY}
}}"""

CUDA = f"""
__global__ void run(const float* __restrict__ x, const float* __restrict__ gain,
                    const float* __restrict__ bias, float* __restrict__ out, int rows, int columns) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= rows) return;
    {BODY}
}}"""

CASES = [
    Case(
        "layer_norm",
        problem,
        {"quick": (19, 300), "small": (64, 1024), "cpu": (4096, 1024), "cuda": (32768, 1024)},
        [
            Twin("polykern", layer_norm, None, one_per_row),
            Twin("numba", with_numba),
            Twin("opencl", OPENCL, None, one_per_row),
            Twin("cuda", CUDA, (64,), one_per_row),
        ],
        {"cpu": [faster(1, "numba fastmath")], "cuda": [within(5, "cuda c")]},
    )
]

"""256 bins, with one atomic addition for each element, against peers that keep private bins by hand."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin
from benchmarks.rows import within

BINS = 256
PIECES = 64


def problem(generator, n):
    x = generator.integers(0, BINS, n, np.int32)
    return Problem((x, np.zeros(BINS, np.int32)), np.bincount(x, minlength=BINS))


@pk.kernel
def histogram(x, bins):
    pk.atomic_add(bins, x[pk.global_id(0)], 1)


def with_numba(numba):
    def run(x, bins):
        private, length = np.empty((PIECES, BINS), np.int32), x.size // PIECES
        for piece in numba.prange(PIECES):
            own, values = private[piece], x[piece * length : (piece + 1) * length]
            own[:] = 0
            for i in range(length):
                own[np.uint32(values[i])] += 1
        for piece in range(PIECES):
            for index in range(BINS):
                bins[index] += private[piece, index]

    return run


PRIVATE_OPENCL = f"""
kernel void run(global const int* restrict x, global int* bins, int n) {{
    int own[{BINS}] = {{0}};
    size_t length = n / {PIECES}, first = get_global_id(0) * length;
    for (size_t i = first; i < first + length; i++) own[x[i]]++;
    for (int index = 0; index < {BINS}; index++) atomic_add(bins + index, own[index]);
}}"""

CUDA = """
__global__ void run(const int* __restrict__ x, int* bins, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) atomicAdd(bins + x[i], 1);
}"""

PRIVATE_CUDA = f"""
__global__ void run(const int* __restrict__ x, int* bins, int n) {{
    __shared__ int own[{BINS}];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        atomicAdd(own + x[i], 1);
    __syncthreads();
    atomicAdd(bins + threadIdx.x, own[threadIdx.x]);
}}"""

CASES = [
    Case(
        "histogram",
        problem,
        {"quick": (2048,), "small": (1 << 16,), "cpu": (1 << 24,), "cuda": (1 << 25,)},
        [
            Twin("polykern", histogram),
            Twin("numba", with_numba, style="private"),
            Twin("opencl", PRIVATE_OPENCL, (1,), lambda n: (PIECES,), "private"),
            Twin("cuda", CUDA, (256,)),
            Twin("cuda", PRIVATE_CUDA, (BINS,), lambda n: (min(n, 1024 * BINS),), "private"),
        ],
        {"cpu": [within(25, "*")], "cuda": [within(5, "cuda c")]},
    )
]

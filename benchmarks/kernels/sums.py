"""Sums: one atomic addition for each element, and a tree with barriers in each group."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, one_per_row
from benchmarks.rows import faster, within

GROUP = 256


def whole_numbers(generator, n):
    """Small ones about zero, whose float32 sum is exact in any order."""
    return generator.integers(-8, 9, n, np.int8).astype(np.float32)


def atomic_problem(generator, n):
    x = whole_numbers(generator, n)
    return Problem((x, np.zeros(1, np.float32)), x.sum(keepdims=True))


@pk.kernel
def atomic_sum(x, out):
    pk.atomic_add(out, 0, x[pk.global_id(0)])


def with_numba(numba):
    def run(x, out):
        total = np.float32(0)
        for i in numba.prange(x.size):
            total += x[i]
        out[0] += total

    return run


PIECES = 64
PRIVATE_OPENCL = f"""
kernel void run(global const float* restrict x, global float* result, int n) {{
    volatile global int* out = (global int*)result;
    size_t length = n / {PIECES} / 16, first = get_global_id(0) * length;
    float16 lanes = 0;
    for (size_t i = first; i < first + length; i++) lanes += vload16(i, x);
    float4 four = lanes.lo.lo + lanes.lo.hi + lanes.hi.lo + lanes.hi.hi;
    float total = four.x + four.y + four.z + four.w;
    int seen;
    do seen = *out; while (atomic_cmpxchg(out, seen, as_int(as_float(seen) + total)) != seen);
}}"""

GROUPS_OPENCL = f"""
kernel void run(global const float* restrict x, global float* result, int n) {{
    volatile global int* out = (global int*)result;
    local float partial[{GROUP}];
    int own = get_local_id(0), seen;
    float total = 0;
    for (size_t i = get_global_id(0); i < n; i += get_global_size(0)) total += x[i];
    partial[own] = total;
    for (int step = {GROUP} / 2; step > 0; step /= 2) {{
        barrier(CLK_LOCAL_MEM_FENCE);
        if (own < step) partial[own] += partial[own + step];
    }}
    if (own == 0)
        do seen = *out; while (atomic_cmpxchg(out, seen, as_int(as_float(seen) + partial[0])) != seen);
}}"""

ATOMIC_CUDA = """
__global__ void run(const float* __restrict__ x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) atomicAdd(out, x[i]);
}"""


def tree_problem(generator, work_items, each):
    x = whole_numbers(generator, work_items * each)
    return Problem((x, blank(work_items // GROUP)), x.reshape(-1, GROUP * each).sum(1))


@pk.kernel
def tree_sum(x, out):
    own, each = pk.local_id(0), x.size // pk.global_size(0)
    total = 0.0
    for k in range(each):
        total += x[(pk.group_id(0) * each + k) * GROUP + own]
    partial = pk.local_array(GROUP, np.float32)
    partial[own] = total
    half = GROUP // 2
    while half > 0:
        pk.barrier()
        if own < half:
            partial[own] += partial[own + half]
        half //= 2
    if own == 0:
        out[pk.group_id(0)] = partial[0]


TREE_OPENCL = f"""
kernel void run(global const float* restrict x, global float* restrict out, int work_items, int each) {{
    local float partial[{GROUP}];
    size_t own = get_local_id(0);
    float total = 0;
    for (size_t k = 0; k < each; k++) total += x[(get_group_id(0) * each + k) * {GROUP} + own];
    partial[own] = total;
    for (size_t step = {GROUP} / 2; step > 0; step /= 2) {{
        barrier(CLK_LOCAL_MEM_FENCE);
        if (own < step) partial[own] += partial[own + step];
    }}
    if (own == 0) out[get_group_id(0)] = partial[0];
}}"""

TREE_CUDA = f"""
__global__ void run(const float* __restrict__ x, float* __restrict__ out, int work_items, int each) {{
    __shared__ float partial[{GROUP}];
    int own = threadIdx.x;
    float total = 0;
    for (int k = 0; k < each; k++) total += x[(blockIdx.x * each + k) * {GROUP} + own];
    partial[own] = total;
    for (int step = {GROUP} / 2; step > 0; step /= 2) {{
        __syncthreads();
        if (own < step) partial[own] += partial[own + step];
    }}
    if (own == 0) out[blockIdx.x] = partial[0];
}}"""

SIZES = {"quick": (1 << 13,), "small": (1 << 16,), "cpu": (1 << 24,), "cuda": (1 << 25,)}
CASES = [
    Case(
        "atomic_sum",
        atomic_problem,
        SIZES,
        [
            Twin("polykern", atomic_sum),
            Twin("numba", with_numba, style="private"),
            Twin("opencl", PRIVATE_OPENCL, (1,), lambda n: (PIECES,), "private"),
            Twin("opencl_gpu", GROUPS_OPENCL, (GROUP,), lambda n: (min(n, 256 * GROUP),), "trees"),
            Twin("cuda", ATOMIC_CUDA, (256,)),
            Twin("torch", lambda torch, x, out: torch.sum(x, 0, keepdim=True, out=out), style="sum"),
        ],
        {"cpu": [within(25, "*")], "cuda": [within(5, "cuda c"), within(15, "torch, sum")]},
    ),
]
CASES += [
    Case(
        name,
        tree_problem,
        {scale: (n // each, each) for scale, (n,) in SIZES.items()},
        [
            Twin(language, code, (GROUP,), one_per_row)
            for language, code in [("polykern", tree_sum), ("opencl", TREE_OPENCL), ("cuda", TREE_CUDA)]
        ],
        {"cpu": [faster(3, "intel")], "cuda": [within(5, "cuda c")]},
    )
    for name, each in [("tree_sum", 1), ("tree_sum_long", 32)]  # the elements that a work-item adds first
]

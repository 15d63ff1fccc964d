"""Gravity between all pairs: a long uniform loop, bound by arithmetic. With `1 / sqrt`, and with `rsqrt`."""

import math

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, sample, uniform
from benchmarks.rows import faster, within

SOFTENING = 0.01


def problem(generator, n):
    positions, mass = uniform(generator, -1, 1, 3, n), uniform(generator, 0.5, 1.5, n)
    chosen, exact = sample(n, 64), positions.astype(np.float64)
    offsets = (exact - exact[:, [i]] for i in chosen)
    pulls = [offset @ (mass * ((offset**2).sum(0) + SOFTENING) ** -1.5) for offset in offsets]
    return Problem((*positions, mass, blank(3, n)), np.transpose(pulls), 1e-4, np.s_[:, chosen])


def with_polykern(inverse_root):
    @pk.kernel
    def nbody(x, y, z, mass, out):
        i = pk.global_id(0)
        ax = ay = az = 0.0
        for j in range(mass.size):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            inverse = inverse_root(dx * dx + dy * dy + dz * dz + SOFTENING)
            pull = mass[j] * inverse * inverse * inverse
            ax += dx * pull
            ay += dy * pull
            az += dz * pull
        out[0, i], out[1, i], out[2, i] = ax, ay, az

    return nbody


def one_over_sqrt(value):
    return 1.0 / math.sqrt(value)


def with_numba(numba):
    def run(x, y, z, mass, out):
        for i in numba.prange(mass.size):
            ax = ay = az = np.float32(0)
            for j in range(mass.size):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                square = dx * dx + dy * dy + dz * dz + np.float32(SOFTENING)
                pull = mass[j] / (square * math.sqrt(square))
                ax += dx * pull
                ay += dy * pull
                az += dz * pull
            out[0, i], out[1, i], out[2, i] = ax, ay, az

    return run


def with_taichi(ti):
    array = ti.types.ndarray()

    @ti.kernel
    def run(x: array, y: array, z: array, mass: array, out: array):
        for i in mass:
            total = ti.Vector([0.0, 0.0, 0.0])
            for j in range(mass.shape[0]):
                offset = ti.Vector([x[j] - x[i], y[j] - y[i], z[j] - z[i]])
                inverse = ti.rsqrt(offset.norm_sqr() + SOFTENING)
                total += offset * (mass[j] * inverse * inverse * inverse)
            out[0, i], out[1, i], out[2, i] = total

    return run


BODY = f"""
    float ax = 0, ay = 0, az = 0, own_x = x[i], own_y = y[i], own_z = z[i];
    for (int j = 0; j < n; j++) {{
        float dx = x[j] - own_x, dy = y[j] - own_y, dz = z[j] - own_z;
        float inverse = INVERSE_ROOT(dx * dx + dy * dy + dz * dz + {SOFTENING}f);
        float pull = mass[j] * inverse * inverse * inverse;
        ax += dx * pull; ay += dy * pull; az += dz * pull;
    }}
    out[i] = ax; out[n + i] = ay; out[2 * n + i] = az;
"""

OPENCL = f"""
kernel void run(global const float* restrict x, global const float* restrict y,
                global const float* restrict z, global const float* restrict mass,
                global float* restrict out, int n) {{
    size_t i = get_global_id(0);
    {BODY}
}}"""

CUDA = f"""
__global__ void run(const float* __restrict__ x, const float* __restrict__ y, const float* __restrict__ z,
                    const float* __restrict__ mass, float* __restrict__ out, int n) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    {BODY}
}}"""

CASES = [
    Case(
        name,
        problem,
        {"quick": (101,), "small": (512,), "cpu": (8192,), "cuda": (1 << 17,)},
        [
            Twin("polykern", with_polykern(inverse_root)),
            Twin("numba", with_numba),
            Twin("opencl", OPENCL.replace("INVERSE_ROOT", in_c)),
            Twin("taichi", with_taichi),
            Twin("cuda", CUDA.replace("INVERSE_ROOT", in_c + "f"), (256,)),
        ],
        {"cpu": [within(5, "*")], "cuda": [faster(1, "cuda c")]},
    )
    for name, inverse_root, in_c in [
        ("nbody", one_over_sqrt, "1.0f / sqrt"),
        ("nbody_rsqrt", pk.rsqrt, "rsqrt"),
    ]
]

"""Escape times, up to 256 steps: a loop that neighbours leave at different trips."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Case, Problem, Twin, blank, sample
from benchmarks.rows import faster


def problem(generator, height, width):
    left, top, step, limit = np.float32(-2), np.float32(-1.5), np.float32(3 / width), 256
    rows = sample(height, (1 << 17) // width)
    points = (left + step * np.arange(width) + 1j * (top + step * rows[:, None])).ravel()
    counts, alive, z = np.zeros(points.size, np.int32), np.arange(points.size), np.zeros_like(points)
    for _ in range(limit):
        counts[alive] += 1
        z = z * z + points[alive]
        inside = abs(z) <= 2
        alive, z = alive[inside], z[inside]
    arguments = left, top, step, limit, blank(height, width, dtype=np.int32)
    return Problem(arguments, counts, where=rows, outliers=0.005)


@pk.kernel
def mandelbrot(left, top, step, limit, out):
    row, column = pk.global_id()
    real, imaginary = left + column * step, top + row * step
    x = y = 0.0
    count = 0
    while count < limit and x * x + y * y <= 4.0:
        x, y = x * x - y * y + real, 2.0 * x * y + imaginary
        count += 1
    out[row, column] = count


def with_numba(numba):
    def run(left, top, step, limit, out):
        for row in numba.prange(out.shape[0]):
            for column in range(out.shape[1]):
                real, imaginary = left + np.float32(column) * step, top + np.float32(row) * step
                x = y = np.float32(0)
                count = 0
                while count < limit and x * x + y * y <= np.float32(4):
                    x, y = x * x - y * y + real, np.float32(2) * x * y + imaginary
                    count += 1
                out[row, column] = count

    return run


def with_taichi(ti):
    @ti.kernel
    def run(left: ti.f32, top: ti.f32, step: ti.f32, limit: ti.i32, out: ti.types.ndarray()):
        for row, column in out:
            real, imaginary = left + column * step, top + row * step
            x, y, count = 0.0, 0.0, 0
            while count < limit and x * x + y * y <= 4.0:
                x, y = x * x - y * y + real, 2.0 * x * y + imaginary
                count += 1
            out[row, column] = count

    return run


def with_warp(wp):
    @wp.kernel(module="unique")
    def run(left: float, top: float, step: float, limit: int, out: wp.array2d(dtype=int)):
        row, column = wp.tid()
        real, imaginary = left + float(column) * step, top + float(row) * step
        x, y, count = float(0), float(0), int(0)  # noqa: UP018, RUF046 (Warp's way to make variables)
        while count < limit and x * x + y * y <= 4.0:
            following = x * x - y * y + real
            y = 2.0 * x * y + imaginary
            x = following
            count += 1
        out[row, column] = count

    return run


BODY = """
    float real = left + (int)column * step, imaginary = top + (int)row * step, x = 0, y = 0;
    int count = 0;
    while (count < limit && x * x + y * y <= 4.0f) {
        float following = x * x - y * y + real;
        y = 2.0f * x * y + imaginary;
        x = following;
        count++;
    }
    out[row * width + column] = count;
"""

OPENCL = f"""
kernel void run(float left, float top, float step, int limit, global int* out, int height, int width) {{
    size_t column = get_global_id(0), row = get_global_id(1);
    {BODY}
}}"""

CUDA = f"""
__global__ void run(float left, float top, float step, int limit, int* out, int height, int width) {{
    int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (column >= width || row >= height) return;
    {BODY}
}}"""

CASES = [
    Case(
        "mandelbrot",
        problem,
        {"quick": (61, 67), "small": (128, 128), "cpu": (1024, 1024), "cuda": (4096, 4096)},
        [
            Twin("polykern", mandelbrot),
            Twin("numba", with_numba),
            Twin("opencl", OPENCL),
            Twin("taichi", with_taichi),
            Twin("warp", with_warp),
            Twin("cuda", CUDA, (16, 16)),
        ],
        {"cpu": [faster(2, "intel")], "cuda": [faster(1, "cuda c")]},
    )
]

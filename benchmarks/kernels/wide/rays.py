"""Ray marching: each pixel steps through a distance field until it meets a ball, a ring or the floor."""

import math

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, sample
from benchmarks.kernels.wide.twins import Source, case

STEPS, NEAR, FAR = 64, 0.001, 20.0


def problem(generator, height, width):
    rows = sample(height, 16)
    u, v = np.meshgrid((np.arange(width) - width / 2) / height, (height / 2 - rows) / height)
    direction = np.array([u, v, np.ones_like(u)]) / np.sqrt(u * u + v * v + 1)
    travelled, going = np.zeros_like(u), np.ones(u.shape, bool)
    for _ in range(STEPS):
        x, y, z = travelled * direction
        ball = np.sqrt(x * x + y * y + (z - 5) ** 2) - 1
        ring = np.hypot(np.hypot(x, z - 5) - 2, y + 0.5) - 0.25
        gap = np.minimum(np.minimum(ball, ring), y + 1)
        going &= (gap >= NEAR) & (travelled <= FAR)
        travelled += going * gap
    return Problem((blank(height, width),), np.minimum(travelled, FAR), 1e-4, rows, 0.002)


def distance(x, y, z):
    ball = math.sqrt(x * x + y * y + (z - 5) ** 2) - 1
    ring = math.sqrt((math.sqrt(x * x + (z - 5) ** 2) - 2) ** 2 + (y + 0.5) ** 2) - 0.25
    return min(ball, ring, y + 1)


@pk.kernel(float_type=np.float32)
def ray_march(out):
    i, j = pk.global_id()
    height, width = out.shape
    u, v = (j - width / 2) / height, (height / 2 - i) / height
    scale = 1 / math.sqrt(u * u + v * v + 1)
    dx, dy, dz = u * scale, v * scale, scale
    travelled = 0.0
    for _ in range(STEPS):
        gap = distance(travelled * dx, travelled * dy, travelled * dz)
        if gap < NEAR or travelled > FAR:
            break
        travelled += gap
    out[i, j] = min(travelled, FAR)


def with_numba(numba):
    real = np.float32

    @numba.njit(inline="always")
    def distance(x, y, z):
        z, lifted = z - real(5), y + real(0.5)
        ball, flat = math.sqrt(x * x + y * y + z * z) - real(1), math.sqrt(x * x + z * z) - real(2)
        return min(ball, math.sqrt(flat * flat + lifted * lifted) - real(0.25), y + real(1))

    def run(out):
        height, width = out.shape
        for turn in numba.prange(height):
            i = (
                (np.int64(turn) * 101) % height if height % 101 else np.int64(turn)
            )  # Threads get like shares.
            for j in range(width):
                u, v = (real(j) - real(width / 2)) / real(height), (real(height / 2) - real(i)) / real(height)
                scale = real(1) / math.sqrt(u * u + v * v + real(1))
                dx, dy, dz = u * scale, v * scale, scale
                travelled = real(0)
                for _ in range(STEPS):
                    gap = distance(travelled * dx, travelled * dy, travelled * dz)
                    if gap < real(NEAR) or travelled > real(FAR):
                        break
                    travelled += gap
                out[i, j] = min(travelled, real(FAR))

    return run


SOURCE = Source(
    "float* out, int height, int width",
    {"i": "height", "j": "width"},
    f"""
    float u = ((int)j - 0.5f * width) / height, v = (0.5f * height - (int)i) / height;
    float scale = 1 / sqrt(u * u + v * v + 1), dx = u * scale, dy = v * scale, dz = scale, travelled = 0;
    for (int step = 0; step < {STEPS}; step++) {{
        float gap = nearest(travelled * dx, travelled * dy, travelled * dz);
        if (gap < {NEAR}f || travelled > {FAR}f) break;
        travelled += gap;
    }}
    out[i * width + j] = fmin(travelled, {FAR}f);
    """,
    """
    HELPER float nearest(float x, float y, float z) {
        z -= 5;
        float ball = sqrt(x * x + y * y + z * z) - 1, flat = sqrt(x * x + z * z) - 2, lifted = y + 0.5f;
        return fmin(fmin(ball, sqrt(flat * flat + lifted * lifted) - 0.25f), y + 1);
    }""",
)

CASES = [
    case(
        ray_march,
        problem,
        with_numba,
        SOURCE,
        quick=(37, 67),
        small=(48, 64),
        cpu=(480, 640),
        cuda=(2160, 3840),
    )
]

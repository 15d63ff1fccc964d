"""Fields on grids: a D2Q9 lattice Boltzmann step on a torus, and 3-D diffusion in float64."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, sample, uniform
from benchmarks.kernels.wide.twins import Source, case

DX = (0, 1, 0, -1, 0, 1, -1, -1, 1)
DY = (0, 0, 1, 0, -1, 1, 1, -1, -1)
WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)


def lattice_problem(generator, height, width):
    f, omega, rows = uniform(generator, 0.05, 0.15, 9, height, width), 1.25, sample(height, 16)
    here = np.array([np.roll(f[q, (rows - DY[q]) % height], DX[q], 1) for q in range(9)], np.float64)
    dx, dy, weights = (np.reshape(table, (9, 1, 1)) for table in (DX, DY, WEIGHTS))
    density = here.sum(0)
    ux, uy = (dx * here).sum(0) / density, (dy * here).sum(0) / density
    along = dx * ux + dy * uy
    settled = weights * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (ux**2 + uy**2))
    return Problem((f, omega, blank(*f.shape)), here + omega * (settled - here), 1e-5, np.s_[:, rows])


@pk.kernel
def lattice_boltzmann(f, omega, out):
    i, j = pk.global_id()
    _, height, width = f.shape
    here = pk.private_array(9, np.float32)
    density = ux = uy = 0.0
    for q in range(9):
        here[q] = f[q, (i - DY[q]) % height, (j - DX[q]) % width]
        density += here[q]
        ux += DX[q] * here[q]
        uy += DY[q] * here[q]
    ux, uy = ux / density, uy / density
    for q in range(9):
        along = DX[q] * ux + DY[q] * uy
        settled = WEIGHTS[q] * density * (1 + 3 * along + 4.5 * along * along - 1.5 * (ux * ux + uy * uy))
        out[q, i, j] = here[q] + omega * (settled - here[q])


def lattice_with_numba(numba):
    """The directions are written out, since Numba has no private arrays on the stack."""
    real = np.float32
    rest, straight, diagonal = real(4 / 9), real(1 / 9), real(1 / 36)

    @numba.njit(inline="always")
    def relaxed(value, share, along, base, omega):
        return value + omega * (share * (base + real(3) * along + real(4.5) * along * along) - value)

    def run(f, omega, out):
        _, height, width = f.shape
        for row in numba.prange(height):
            i = np.int64(row)
            up, down = np.uint64((i - 1) % height), np.uint64((i + 1) % height)
            for j in range(width):
                left, right = np.uint64(j - 1 if j else width - 1), np.uint64(j + 1 if j + 1 < width else 0)
                f0, f1, f2 = f[0, row, j], f[1, row, left], f[2, up, j]
                f3, f4, f5 = f[3, row, right], f[4, down, j], f[5, up, left]
                f6, f7, f8 = f[6, up, right], f[7, down, right], f[8, down, left]
                density = f0 + f1 + f2 + f3 + f4 + f5 + f6 + f7 + f8
                ux, uy = (f1 - f3 + f5 - f6 - f7 + f8) / density, (f2 - f4 + f5 + f6 - f7 - f8) / density
                base = real(1) - real(1.5) * (ux * ux + uy * uy)
                out[0, row, j] = relaxed(f0, rest * density, real(0), base, omega)
                out[1, row, j] = relaxed(f1, straight * density, ux, base, omega)
                out[2, row, j] = relaxed(f2, straight * density, uy, base, omega)
                out[3, row, j] = relaxed(f3, straight * density, -ux, base, omega)
                out[4, row, j] = relaxed(f4, straight * density, -uy, base, omega)
                out[5, row, j] = relaxed(f5, diagonal * density, ux + uy, base, omega)
                out[6, row, j] = relaxed(f6, diagonal * density, uy - ux, base, omega)
                out[7, row, j] = relaxed(f7, diagonal * density, -ux - uy, base, omega)
                out[8, row, j] = relaxed(f8, diagonal * density, ux - uy, base, omega)

    return run


LATTICE = Source(
    "const float* f, float omega, float* out, int height, int width",
    {"i": "height", "j": "width"},
    f"""
    const int dx[9] = {{{str(DX)[1:-1]}}}, dy[9] = {{{str(DY)[1:-1]}}};
    const float weights[9] = {{{", ".join(f"{weight}f" for weight in WEIGHTS)}}};
    id up = i ? i - 1 : height - 1, down = i + 1 < height ? i + 1 : 0;
    id left = j ? j - 1 : width - 1, right = j + 1 < width ? j + 1 : 0;
    float here[9], density = 0, ux = 0, uy = 0;
    #pragma unroll
    for (int q = 0; q < 9; q++) {{
        id row = dy[q] > 0 ? up : dy[q] < 0 ? down : i, column = dx[q] > 0 ? left : dx[q] < 0 ? right : j;
        here[q] = f[(q * height + row) * width + column];
        density += here[q], ux += dx[q] * here[q], uy += dy[q] * here[q];
    }}
    ux /= density, uy /= density;
    #pragma unroll
    for (int q = 0; q < 9; q++) {{
        float along = dx[q] * ux + dy[q] * uy;
        float shape = 1 + 3 * along + 4.5f * along * along - 1.5f * (ux * ux + uy * uy);
        out[(q * height + i) * width + j] = here[q] + omega * (weights[q] * density * shape - here[q]);
    }}
    """,
)

RATE = 0.1


def heat_problem(generator, depth, height, width):
    u, planes = generator.random((depth, height, width)), sample(depth, 5)
    own = np.pad(u[planes], ((0, 0), (1, 1), (1, 1)), "edge")
    around = u[np.maximum(planes - 1, 0)] + u[np.minimum(planes + 1, depth - 1)]
    around += own[:, :-2, 1:-1] + own[:, 2:, 1:-1] + own[:, 1:-1, :-2] + own[:, 1:-1, 2:]
    expected = u[planes] + RATE * (around - 6 * u[planes])
    return Problem((u, blank(*u.shape, dtype=np.float64)), expected, 1e-14, planes)


@pk.kernel
def heat_3d(u, out):
    i, j, k = pk.global_id()
    depth, height, width = u.shape
    around = u[max(i - 1, 0), j, k] + u[min(i + 1, depth - 1), j, k]
    around += u[i, max(j - 1, 0), k] + u[i, min(j + 1, height - 1), k]
    around += u[i, j, max(k - 1, 0)] + u[i, j, min(k + 1, width - 1)]
    out[i, j, k] = u[i, j, k] + RATE * (around - 6 * u[i, j, k])


def heat_with_numba(numba):
    """The ends of each row are peeled off by hand, so that the rest is vectorized."""

    @numba.njit(inline="always")
    def updated(rows, k, left, right):
        own, front, back, above, below = rows
        around = (front[k] + back[k]) + (above[k] + below[k]) + (own[left] + own[right])
        return own[k] + RATE * (around - 6 * own[k])

    def run(u, out):
        depth, height, width = u.shape
        for plane in numba.prange(depth):
            i = np.int64(plane)
            for j in range(height):
                front, back = u[max(i - 1, 0), j], u[min(i + 1, depth - 1), j]
                rows = u[i, j], front, back, u[i, max(j - 1, 0)], u[i, min(j + 1, height - 1)]
                result = out[i, j]
                result[0] = updated(rows, 0, 0, 1)
                for k in range(width - 2):
                    result[k + 1] = updated(rows, k + 1, k, k + 2)
                result[width - 1] = updated(rows, width - 1, width - 2, width - 1)

    return run


HEAT = Source(
    "const double* u, double* out, int depth, int height, int width",
    {"i": "depth", "j": "height", "k": "width"},
    f"""
    id plane = height * width, at = i * plane + j * width + k;
    double around = u[i ? at - plane : at] + u[i + 1 < depth ? at + plane : at];
    around += u[j ? at - width : at] + u[j + 1 < height ? at + width : at];
    around += u[k ? at - 1 : at] + u[k + 1 < width ? at + 1 : at];
    out[at] = u[at] + {RATE} * (around - 6 * u[at]);
    """,
)

CASES = [
    case(
        lattice_boltzmann,
        lattice_problem,
        lattice_with_numba,
        LATTICE,
        quick=(13, 67),
        small=(64, 96),
        cpu=(800, 1200),
        cuda=(1600, 2400),
    ),
    case(
        heat_3d,
        heat_problem,
        heat_with_numba,
        HEAT,
        quick=(6, 7, 37),
        small=(32, 32, 32),
        cpu=(200, 200, 200),
        cuda=(256, 256, 256),
    ),
]

"""Awkward layouts: a transposition, and tiny float64 matrices whose size is known only at the launch."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, sample, uniform
from benchmarks.kernels.wide.twins import Source, case


def transpose_problem(generator, height, width):
    x, rows = uniform(generator, 0, 1, width, height), sample(height, 32)
    return Problem((x, blank(height, width)), x.T[rows], 0, rows)


@pk.kernel
def transpose(x, out):
    i, j = pk.global_id()
    out[i, j] = x[j, i]


def transpose_with_numba(numba):
    def run(x, out):
        for i in numba.prange(out.shape[0]):
            for j in range(out.shape[1]):
                out[i, j] = x[j, i]

    return run


TRANSPOSE = Source(
    "const float* x, float* out, int height, int width",
    {"i": "height", "j": "width"},
    "out[i * width + j] = x[j * height + i];",
)


def matvec_problem(generator, n, side):
    matrices, vectors, where = generator.random((n, side, side)), generator.random((n, side)), sample(n, 4096)
    expected = np.einsum("nij,nj->ni", matrices[where], vectors[where])
    return Problem((matrices, vectors, blank(n, side, dtype=np.float64)), expected, 1e-14, where)


@pk.kernel
def tiny_matvec(matrices, vectors, out):
    i = pk.global_id(0)
    for row in range(matrices.shape[1]):
        total = 0.0
        for column in range(matrices.shape[2]):
            total += matrices[i, row, column] * vectors[i, column]
        out[i, row] = total


def matvec_with_numba(numba):
    def run(matrices, vectors, out):
        for i in numba.prange(len(out)):
            for row in range(matrices.shape[1]):
                total = 0.0
                for column in range(matrices.shape[2]):
                    total += matrices[i, row, column] * vectors[i, column]
                out[i, row] = total

    return run


MATVEC = Source(
    "const double* matrices, const double* vectors, double* out, int n, int side",
    {"i": "n"},
    """
    for (int row = 0; row < side; row++) {
        double total = 0;
        for (int column = 0; column < side; column++)
            total += matrices[(i * side + row) * side + column] * vectors[i * side + column];
        out[i * side + row] = total;
    }
    """,
)

CASES = [
    case(
        transpose,
        transpose_problem,
        transpose_with_numba,
        TRANSPOSE,
        quick=(37, 67),
        small=(200, 300),
        cpu=(2000, 3000),
        cuda=(5000, 6000),
    ),
    case(
        tiny_matvec,
        matvec_problem,
        matvec_with_numba,
        MATVEC,
        quick=(101, 3),
        small=(4096, 3),
        cpu=(1_000_000, 3),
        cuda=(2_000_000, 3),
    ),
]

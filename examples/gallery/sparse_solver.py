"""Steady heat in a plate with hot and cold pipes: conjugate gradients on a sparse matrix, as a graph.

The dot products stay on the device, so the host looks at the residual only once in many iterations.
"""

import math
from typing import NamedTuple

import numpy as np
from command_line import run

import polykern as pk

PIPES = [(0.2, 0.2, 0.07, 1), (0.42, 0.38, 0.05, -1), (0.62, 0.17, 0.04, 0.8), (0.8, 0.33, 0.09, -0.9)]
TOLERANCE = 1e-8
BATCH = 50  # iterations between two looks at the residual


class CSR(NamedTuple):
    """Compressed sparse rows: row `i` has the entries from `starts[i]` up to `starts[i + 1]`."""

    values: pk.Array
    columns: pk.Array
    starts: pk.Array

    def row_times(self, i, x):
        return sum(self.values[k] * x[self.columns[k]] for k in range(self.starts[i], self.starts[i + 1]))


def ratio(above, below):
    """An exact solution leaves 0 / 0, and nothing more to do."""
    return above[0] / below[0] if below[0] else 0.0


@pk.kernel
def multiply(product, matrix, direction):
    i = pk.global_id(0)
    product[i] = matrix.row_times(i, direction)


@pk.kernel
def add_dot(total, a, b):
    i = pk.global_id(0)
    pk.atomic_add(total, 0, a[i] * b[i])


@pk.kernel
def descend(x, residual, direction, product, squared, curvature):
    i = pk.global_id(0)
    step = ratio(squared, curvature)
    x[i] += step * direction[i]
    residual[i] -= step * product[i]


@pk.kernel
def turn(direction, residual, new_squared, squared):
    i = pk.global_id(0)
    direction[i] = residual[i] + ratio(new_squared, squared) * direction[i]


def solve(matrix, b):
    """The `x` for which `matrix @ x` is `b`, and the iterations taken. The matrix is positive definite."""
    n, device = b.size, b.device
    x, product = (pk.zeros(n, b.dtype, device=device) for _ in range(2))
    squared, new_squared, curvature = (pk.zeros(1, b.dtype, device=device) for _ in range(3))
    residual, direction = b.copy(), b.copy()
    add_dot.launch(n, squared, b, b)
    goal = TOLERANCE**2 * squared.numpy()[0]

    with device.default_queue.capture() as iteration:
        curvature.fill(0)
        new_squared.fill(0)
        multiply.launch(n, product, matrix, direction)
        add_dot.launch(n, curvature, direction, product)
        descend.launch(n, x, residual, direction, product, squared, curvature)
        add_dot.launch(n, new_squared, residual, residual)
        turn.launch(n, direction, residual, new_squared, squared)
        pk.copy(squared, new_squared)

    for done in range(0, 10 * n + 2 * BATCH, BATCH):
        if squared.numpy()[0] <= goal:
            return x, done
        iteration.replay(BATCH)
    raise ArithmeticError("the iterations do not converge: is the matrix positive definite?")


def plate(size):
    """The temperatures that are given, at the edges and in the pipes, and NaN for the others."""
    y, x = np.indices((math.ceil(size * 9 / 16), size)) / size
    given = np.full(x.shape, np.nan)
    for across, down, radius, temperature in PIPES:
        given[np.hypot(x - across, y - down) < radius] = temperature
    return np.pad(given, 1)


def laplace(given, device):
    """The equations that make each unknown temperature the mean of its four neighbours."""
    is_unknown = np.isnan(given).ravel()
    stencils = np.flatnonzero(is_unknown)[:, None] + [-given.shape[1], -1, 0, 1, given.shape[1]]
    is_entry = is_unknown[stencils]
    values = np.broadcast_to([-1.0, -1, 4, -1, -1], stencils.shape)[is_entry]
    columns = (np.cumsum(is_unknown) - 1)[stencils[is_entry]].astype(np.int32)
    starts = np.append(0, np.cumsum(is_entry.sum(1)))
    b = np.nansum(given.ravel()[stencils], 1)
    return CSR(*(pk.asarray(a, device=device) for a in (values, columns, starts))), pk.asarray(
        b, device=device
    )


def draw(device, size):
    heat = plate(size)
    is_unknown = np.isnan(heat)
    x, iterations = solve(*laplace(heat, device))
    print(f"{x.size} unknowns in {iterations} iterations")
    heat[is_unknown] = x.numpy()
    bands = np.round(12 * heat[1:-1, 1:-1, None]) / 12
    colours = 0.98 - np.maximum(bands, 0) * (0.15, 0.8, 0.95) + np.minimum(bands, 0) * (0.95, 0.6, 0.25)
    return colours * np.where(is_unknown[1:-1, 1:-1, None], 1, 0.6)


if __name__ == "__main__":
    run(draw, __doc__, size=(640, "cells along the plate"))

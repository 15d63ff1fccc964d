"""Kernels to bundle. Each format_*.pkb was built from them and is never rebuilt, so they must not change."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import polykern as pk

SQUARES = np.arange(8, dtype=np.int16) ** 2
SQUARES.flags.writeable = False
PARTICLE = np.dtype([("position", np.float32, 2), ("mass", np.float64)], align=True)


class Line(NamedTuple):
    slope: float
    offset: np.float32


@pk.kernel
def saxpy(x: NDArray[np.float32], y: NDArray[np.float32], a: np.float32 = 2):
    i = pk.global_id(0)
    y[i] += a * x[i]


def entry(table, index):
    return table[index]


@pk.kernel(strict=True)
def mixture(out, indices, line, function: pk.Const, power: pk.Const = 2):
    i, j = pk.global_id()
    total = 0
    for k in range(j + 1):
        if k == 3:
            continue
        total += int(entry(SQUARES, indices[k])) ** power
    out[i, j] = function(line.slope * i) + line.offset + total // (i + 1)


mixture.example((4, 5), np.empty((4, 5)), np.empty(5, np.int32), Line(0.5, np.float32(1)), math.sin)


@pk.kernel
def reversed_sums(x, out, total):
    i, lane, size = pk.global_id(0), pk.local_id(0), pk.local_size(0)
    tile = pk.local_array(size, x.dtype)
    tile[lane] = x[i]
    pk.barrier()
    out[i] = pk.group_scan(tile[size - 1 - lane])
    pk.atomic_add(total, 0, x[i])


reversed_sums.example(64, *[np.empty(64, np.int32)] * 3, local_size=8)


@pk.kernel
def rare_types(particles, halves, brains, waves, scale):
    i = pk.global_id(0)
    waves[i] = (
        scale * (halves[i] + np.float32(brains[i])) + particles[i]["position"][1] * particles[i]["mass"]
    )


rare_types.example(4, *(np.empty(4, t) for t in (PARTICLE, np.float16, ml_dtypes.bfloat16, np.complex64)), 1j)


# From format 2 on


@pk.kernel
def products(out, x, w):
    row = pk.global_id(0) * 16
    tile = pk.tile_matmul(x, w, (row, 0), (16, 16))
    pk.tile_store(out, (row, 0), tile - tile.max(1, keepdims=True))


products.example(2, *(np.empty(shape, np.float32) for shape in ((32, 16), (32, 8), (8, 16))))


# From format 3 on


@pk.kernel
def shifted_rows(out, x):
    i = pk.global_id(0)
    out[i] = x[i] + 1


shifted_rows.example(4, np.empty((4, 5), np.int32), np.empty((4, 5), np.int32))

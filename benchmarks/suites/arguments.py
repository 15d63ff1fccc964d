"""A tiny launch with each kind of array: what it costs to take the argument in."""

from __future__ import annotations

import array
import timeit
from contextlib import nullcontext
from functools import partial

import numpy as np

import polykern as pk
from benchmarks.peers import Library
from benchmarks.rows import Contender, Measure, Row, WrongResultError, timer

LENGTH = 16


@pk.kernel
def increment(x):
    x[pk.global_id(0)] += 1


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def _cupy_zeros(library: Library):
    return library.cupy.zeros(LENGTH)


# For each kind: its peer, what makes one, and whether CuPy works on a stream of its own meanwhile.
KINDS = {
    "cpu": {
        "polykern": ("polykern", lambda _: np.zeros(LENGTH), False),
        "polykern, buffer": ("polykern", lambda _: array.array("d", bytes(8 * LENGTH)), False),
        "polykern, DLPack": ("polykern", lambda _: OnlyDLPack(np.zeros(LENGTH)), False),
    },
    "cuda": {
        "polykern": ("polykern:cuda", lambda library: pk.zeros(LENGTH, device=library.device), False),
        "polykern, CuPy": ("cupy", _cupy_zeros, False),
        "polykern, CuPy's own stream": ("cupy", _cupy_zeros, True),
    },
}


def _launches(make, on_own_stream: bool, library: Library) -> Measure:
    stream = library.cupy.cuda.Stream() if on_own_stream else nullcontext()
    x = make(library)
    timed = timeit.Timer("launch(n, x)", globals={"launch": increment.launch, "n": LENGTH, "x": x})

    def seconds(count: int) -> float:
        with stream:
            taken = timed.timeit(count)
        library.finish()
        return taken

    seconds(4)
    if pk.asarray(x).numpy().tolist() != [4] * LENGTH:
        raise WrongResultError("the array was not written in place")
    return timer(seconds, 200)


def rows(device: str, scale: str) -> list[Row]:
    kinds = KINDS[device].items()
    contenders = [Contender(label, peer, partial(_launches, *how)) for label, (peer, *how) in kinds]
    return [] if scale == "small" else [Row("arguments", "1 array", contenders)]

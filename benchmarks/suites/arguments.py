"""A tiny launch with each kind of array: what it costs to take the argument in."""

from __future__ import annotations

import array
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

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


class Kind(NamedTuple):
    """`call` launches twice on `x`. `within` gives what is entered meanwhile."""

    peer: str
    make: Callable[[Any], Any]
    call: str = "launch(n, x); launch(n, x)"
    within: Callable[[Any], Any] = nullcontext


def _own_zeros(library: Library):
    return pk.zeros(LENGTH, device=library.device)


def _cupy_zeros(library: Library):
    return library.cupy.zeros(LENGTH)


def _numba_zeros(library: Library):
    return library.cuda.to_device(np.zeros(LENGTH), stream=library.cuda.stream())


def _on_queues(first: str, second: str) -> str:
    return f"launch(n, x, queue={first}); launch(n, x, queue={second})"


OWN, BESIDE_TORCH = "polykern:cuda", "polykern:cuda-tensors"
KINDS = {
    "cpu": {
        "polykern": Kind("polykern", lambda _: np.zeros(LENGTH)),
        "polykern, buffer": Kind("polykern", lambda _: array.array("d", bytes(8 * LENGTH))),
        "polykern, DLPack": Kind("polykern", lambda _: OnlyDLPack(np.zeros(LENGTH))),
    },
    "cuda": {
        "polykern": Kind(OWN, _own_zeros),
        "polykern, beside PyTorch": Kind(BESIDE_TORCH, _own_zeros),
        "polykern, borrowed queue": Kind(OWN, _own_zeros, _on_queues("borrowed", "borrowed")),
        "polykern, two queues in turn": Kind(OWN, _own_zeros, _on_queues("first", "second")),
        "polykern, staged NumPy": Kind(OWN, lambda _: np.zeros(LENGTH), _on_queues("first", "first")),
        "polykern, CuPy": Kind("cupy", _cupy_zeros),
        "polykern, CuPy's slices": Kind("cupy", _cupy_zeros, "launch(n, x[:]); launch(n, x[:])"),
        "polykern, CuPy's own stream": Kind("cupy", _cupy_zeros, within=lambda lib: lib.cupy.cuda.Stream()),
        "polykern, Numba": Kind("numba:cuda", _numba_zeros),
    },
}


def _launches(selector: str, kind: Kind, library: Library) -> Measure:
    device, x, within = pk.device(selector), kind.make(library), kind.within(library)
    names = {
        "launch": increment.launch,
        "n": LENGTH,
        "x": x,
        "first": device.queue(),
        "second": device.queue(),
    }
    if "borrowed" in kind.call:
        names["borrowed"] = pk.Queue.from_native(device.open().context.make_queue(), device)
    timed = timeit.Timer(kind.call, globals=names)

    def seconds(count: int) -> float:
        with within:
            taken = timed.timeit(count // 2)
        device.wait()
        return taken

    seconds(16)
    if pk.asarray(x).numpy().tolist() != [16] * LENGTH:
        raise WrongResultError("the array was not written in place")
    return timer(seconds, 200)


def rows(device: str, scale: str) -> list[Row]:
    kinds = KINDS[device].items()
    contenders = [Contender(label, kind.peer, partial(_launches, device, kind)) for label, kind in kinds]
    return [] if scale == "small" else [Row("arguments", "1 array", contenders)]

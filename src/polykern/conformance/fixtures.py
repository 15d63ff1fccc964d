"""The kernels and arrays that many cases use. They need no float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import polykern as pk
from polykern.conformance.harness import MissingFeatureError, require
from polykern.spec import Feature

LENGTH = 64
MEMORY_KINDS = ("device", "host", "shared")


@pk.kernel
def saxpy(a: Any, x: Any, y: Any) -> None:
    i = pk.global_id(0)
    y[i] += a * x[i]


@pk.kernel
def assign(target: Any, source: Any) -> None:
    target[pk.global_id()] = source[pk.global_id()]


@pk.kernel
def store(target: Any, value: Any) -> None:
    target[pk.global_id(0)] = value


@pk.kernel
def increment(x: Any) -> None:
    x[pk.global_id(0)] += 1


@pk.kernel
def gather(target: Any, source: Any, index: Any) -> None:
    target[pk.global_id(0)] = source[index]


@pk.kernel
def _slow_assign(target: Any, source: Any, trips: Any) -> None:
    """Spends time before it reads. The generator never reaches 0."""
    i = pk.global_id(0)
    state: Any = np.uint32(1)
    for _ in range(trips):
        state ^= state << 13
        state ^= state >> 17
        state ^= state << 5
    target[i if state else 0] = source[i if state else 0]


def slow_assign(target: Any, source: Any, queue: pk.Queue) -> None:
    """Queue a copy that takes some milliseconds, so that what does not wait for it overtakes it."""
    trips = 1 if queue.device.info.is_host or queue.device.info.is_simulated else 1_000_000
    _slow_assign.launch(LENGTH, target, source, trips, queue=queue)


def place(device: pk.Device, memory: str) -> dict[str, Any]:
    """The keywords that put an array in one kind of a device's memory."""
    if memory == "shared":
        require(device, Feature.SHARED_MEMORY)
    return {"device": device, "memory": memory}


def full(device: pk.Device, value: int, memory: str = "device") -> pk.Array[Any]:
    return pk.full(LENGTH, value, np.int32, **place(device, memory))


def numbers(*shape: int, dtype: DTypeLike = np.int32) -> NDArray[Any]:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def other_devices(device: pk.Device) -> list[pk.Device]:
    """Another device of each of three backends: this one's, the host's and the mock."""
    found = pk.devices(f"{device.backend}:*;native_cpu:*;mock:*")
    others = list({other.backend: other for other in found if other is not device}.values())
    if not others:
        raise MissingFeatureError("a second device")
    return others

"""Kernels that several test files use."""

import numpy as np

import polykern as pk


@pk.kernel
def saxpy(a, x, y):
    """Adds a times x to y."""
    i = pk.global_id(0)
    y[i] += a * x[i]


@pk.kernel
def assign(target, source):
    target[pk.global_id()] = source[pk.global_id()]


@pk.kernel
def store(target, value):
    target[pk.global_id(0)] = value


@pk.kernel
def increment(x):
    x[pk.global_id(0)] += 1


@pk.kernel
def gather(target, source, index):
    target[pk.global_id(0)] = source[index]


@pk.kernel
def slow_assign(target, source, trips):
    """Spends time before it reads. The generator never reaches 0."""
    i = pk.global_id(0)
    state = np.uint32(1)
    for _ in range(trips):
        state ^= state << 13
        state ^= state >> 17
        state ^= state << 5
    target[i if state else 0] = source[i if state else 0]


def trips(device):
    """Enough for `slow_assign` to outlast the host's next calls."""
    return 1 if device.info.target.name == "cpu" else 2_000_000

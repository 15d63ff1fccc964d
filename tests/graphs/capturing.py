"""Kernels and helpers that the tests of graphs share."""

import numpy as np

import polykern as pk

N = 96


@pk.kernel
def scale(out, x, a):
    i = pk.global_id()
    out[i] = a * x[i]


@pk.kernel
def add(out, x, y):
    i = pk.global_id()
    out[i] = x[i] + y[i]


@pk.kernel
def increment(x):
    x[pk.global_id()] += 1


@pk.kernel
def shifted(out, x, by):
    i = pk.global_id(0)
    out[i] = x[i + by]


@pk.kernel
def rotate(out, x):
    i = pk.global_id(0)
    out[i] = x[(i + 1) % len(x)]


def arrays(device, count, shape=N, dtype=np.float32):
    """Each holds other small whole numbers, so that no sum is rounded."""
    random = np.random.default_rng(0)
    return [pk.asarray(random.integers(1, 9, shape).astype(dtype), device=device) for _ in range(count)]


def captured(device, step, *arguments, fuse=True):
    with device.default_queue.capture(fuse=fuse) as graph:
        step(*arguments)
    return graph


def checked(device, step, shape=N, dtype=np.float32):
    """The explanation of a step's graph, once two replays have given what two calls give."""
    eager, replayed = (arrays(device, step.__code__.co_argcount, shape, dtype) for _ in range(2))
    for _ in range(2):
        step(*eager)
    graph = captured(device, step, *replayed)
    graph.replay(2)
    for expected, actual in zip(eager, replayed, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())
    return graph.explain()


def like(x):
    return pk.empty(x.shape, x.dtype, device=x.device)

"""Runs a kernel on copies of host arrays, and knows how a launch divides into groups."""

import math

import numpy as np

import polykern as pk

SHAPES = [(1,), (5,), (32,), (33,), (100,), (256,), (1024,), (4, 8), (16, 16), (3, 7), (24, 1), (2, 3, 12)]


def run(device, kernel, size, *arguments, local_size=None):
    """The arrays among the arguments, as the launch left them."""
    given = [pk.asarray(a, device=device) if isinstance(a, np.ndarray) else a for a in arguments]
    kernel.launch(size, *given, local_size=local_size)
    return [a.numpy() for a in given if isinstance(a, pk.Array)]


def size_for(shape):
    return tuple(
        length * count for length, count in zip(shape, (2, 1, 2) if shape[1:] else (3,), strict=False)
    )


def by_group(array, shape):
    """One row for each group, in the order of its work-items."""
    split = array.reshape(
        [n for size, length in zip(array.shape, shape, strict=True) for n in (size // length, length)]
    )
    rank = len(shape)
    return split.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)).reshape(-1, math.prod(shape))


def by_subgroup(rows, operation):
    """`operation` takes the columns of one sub-group."""
    parts = [rows[:, start : start + 32] for start in range(0, rows.shape[1], 32)]
    return np.hstack([np.broadcast_to(operation(part), part.shape) for part in parts])

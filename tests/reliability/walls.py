"""Kernels on the CPU, with each array against a page that cannot be touched. A stray lane is a crash."""

from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds
from tiles.tiling import walled

import polykern as pk
from polykern.conformance.language import EXAMPLES
from tests.fuzz.search import Trial


def _walled(arguments, at_end):
    """Arrays that overlap still do. Gives the new arguments, and pairs of the old and the new bytes."""
    spans, arguments, pairs = [], list(arguments), []
    arrays = {n: a for n, a in enumerate(arguments) if isinstance(a, np.ndarray) and a.size}
    for low, high in sorted(map(byte_bounds, arrays.values())):
        if spans and low < spans[-1][1]:
            low, high = (last := spans.pop())[0], max(high, last[1])
        spans.append((low, high))
    for low, high in spans:
        own = {n: a for n, a in arrays.items() if low <= a.ctypes.data < high}
        unit = max(min(a.itemsize & -a.itemsize, 8) for a in own.values())
        low, high = low - low % unit, high + -high % unit
        old = np.asarray(pk.Array.from_native(low, high - low, np.uint8, "cpu"))
        pairs.append((old, new := walled(old, at_end=at_end)))
        for n, a in own.items():
            arguments[n] = np.ndarray(a.shape, a.dtype, new, a.ctypes.data - low, a.strides)
            arguments[n].flags.writeable = a.flags.writeable
    return arguments, pairs


def conformance_kernel(name, at_end):
    example, share = EXAMPLES[name](), pk.asarray
    with mock.patch.object(pk, "asarray", lambda array, device: share(walled(array, at_end=at_end))):
        example.check(pk.device("cpu"))


def random_kernel(seed):
    """Gives the number of launches. Their arrays end at a wall for an even seed, and else start at one."""

    def launch(device, kernel, size, *arguments, local_size=None):
        arguments, pairs = _walled(arguments, at_end=seed % 2 == 0)
        try:
            kernel.launch(size, *arguments, local_size=local_size)
        finally:
            for old, new in pairs:
                old[...] = new

    with mock.patch("tests.language.oracle.launch", launch):
        trial = Trial(pk.device("cpu"), seed)
    assert not trial.error, trial.report()
    return len(trial.outcomes)

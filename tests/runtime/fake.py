"""A small mock device, and an array library for it."""

from functools import partial

import numpy as np

from polykern.adapters.mock import MockAdapter
from polykern.interop import dlpack
from polykern.runtime.layout import strided

MEMORY_BYTES = 64 << 20

FakeAdapter = partial(MockAdapter, MEMORY_BYTES, dlpack.ROCM)


class Foreign:
    """Another library's array on the fake device. With no stream it does not say where it works."""

    def __init__(self, device, values, stream=None):
        self.context, self.stream = device.open().context, stream
        self.memory = Poisoned(np.array(values))
        if stream is not None:
            self.__cuda_array_interface__ = {"stream": stream}

    def __dlpack_device__(self):
        return dlpack.ROCM, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        values = self.memory.values
        layout = strided(values.dtype, values.shape, values.strides)
        return dlpack.export(
            layout, values.ctypes.data, True, self.memory, (dlpack.ROCM, 0), max_version, False
        )

    def fill(self, value):
        self.context.put(self.stream, lambda: self.memory.values.fill(value))

    def get(self):
        self.context.wait(self.stream) if self.stream is not None else None
        return self.memory.values.copy()


class Poisoned:
    def __init__(self, values):
        self.values = values

    def __del__(self):
        self.values.fill(-77)

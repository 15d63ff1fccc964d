"""A layer of a neural network: cuBLAS multiplies, in queue order between two polykern kernels.

It needs an NVIDIA GPU and NVIDIA's wheel: `pip install nvidia-cublas` (or `nvidia-cublas-cu12`).
"""

import ctypes
import sys
from ctypes import byref, c_float, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import polykern as pk

NOT_TRANSPOSED = 0


@pk.kernel
def standardize(x, mean, deviation):
    i, j = pk.global_id()
    x[i, j] = (x[i, j] - mean) / deviation


@pk.kernel
def add_bias_and_clip(y, bias):
    i, j = pk.global_id()
    y[i, j] = max(y[i, j] + bias[j], 0)


class Blas:
    """As much of cuBLAS as a product needs. Its calls need the device's context to be current."""

    def __init__(self) -> None:
        package = find_spec("nvidia")
        folders = package.submodule_search_locations if package else []
        found = [path for folder in folders for path in Path(folder).glob("*/lib/libcublas.so.*")]
        if not found:
            sys.exit("cuBLAS is not installed: pip install nvidia-cublas")
        self.library, self.handle = ctypes.CDLL(str(max(found))), c_void_p()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")

    def multiply(self, queue: pk.Queue, a: pk.Array, b: pk.Array) -> pk.Array:
        """Queue `a @ b`, for contiguous float32 matrices."""
        (rows, inner), columns = a.shape, b.shape[1]
        product = pk.empty((rows, columns), np.float32, device=queue.device)

        def command(stream: int) -> None:
            if not self.handle:
                self.call("cublasCreate_v2", byref(self.handle))
            self.call("cublasSetStream_v2", self.handle, c_void_p(stream))
            # cuBLAS stores columns first, so to it this is the product of the transposes, in turn.
            self.call(
                "cublasSgemm_v2", self.handle, NOT_TRANSPOSED, NOT_TRANSPOSED, columns, rows, inner,
                byref(c_float(1)), c_void_p(b.native), columns, c_void_p(a.native), inner,
                byref(c_float(0)), c_void_p(product.native), columns,
            )  # fmt: skip

        queue.native_command(command, reads=[a, b], writes=[product])
        return product

    def close(self, queue: pk.Queue) -> None:
        queue.native_command(lambda _: self.call("cublasDestroy_v2", self.handle))


def main() -> None:
    try:
        gpu = pk.device("cuda")
    except pk.DeviceNotFoundError as error:
        sys.exit(str(error))
    random = np.random.default_rng(0)
    inputs = random.normal(3, 2, (2048, 1024)).astype(np.float32)
    weights = random.normal(0, 1 / 32, (1024, 512)).astype(np.float32)
    bias = random.normal(0, 1, 512).astype(np.float32)

    blas, queue = Blas(), gpu.queue()
    x, w, b = (pk.asarray(array, device=gpu) for array in (inputs, weights, bias))
    standardize.launch(x.shape, x, 3.0, 2.0, queue=queue)
    y = blas.multiply(queue, x, w)
    add_bias_and_clip.launch(y.shape, y, b, queue=queue)
    result = y.numpy()
    blas.close(queue)

    expected = np.maximum((inputs.astype(np.float64) - 3) / 2 @ weights + bias, 0)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    print(f"{result.shape} outputs on {gpu.name}, within {np.abs(result - expected).max():.1e} of NumPy's")


if __name__ == "__main__":
    main()

"""The kernels' source. It lies outside the package, so only the sdist has it."""

import numpy as np

import polykern as pk


@pk.kernel(float_type=np.float32)
def gamma(out, image, exponent: float):
    i, j = pk.global_id()
    out[i, j] = 255 * (np.float32(image[i, j]) / 255) ** exponent + 0.5


example = np.empty((480, 640), np.uint8)
gamma.example(example.shape, np.empty_like(example), example, 0.5)

"""Brightens grey pictures with a kernel that was compiled when the wheel was built."""

from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

import polykern as pk

_kernels = pk.load_bundle(files(__package__) / "kernels.pkb")


def brighten(image: NDArray[np.uint8], amount: float = 2.0) -> NDArray[np.uint8]:
    """A copy of a 2-d picture, with its gamma raised by `amount`."""
    out = np.empty(image.shape, np.uint8)
    _kernels.gamma.launch(image.shape, out, image, 1 / amount)
    return out

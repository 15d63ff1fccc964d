"""NVIDIA's assembler and headers, with which tests check PTX and driver bindings without a GPU.

They come from NVIDIA's wheels (the `test` extra), or else from an installed CUDA toolkit.
"""

import os
import sysconfig
from pathlib import Path

import pytest


def missing(reason):
    """Skip a test for want of a tool. CI installs every tool, so there the test fails instead."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def _find(relative: str) -> Path:
    wheels = sorted(Path(sysconfig.get_path("platlib"), "nvidia").glob("*"))
    for root in *wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")):
        if (root / relative).is_file():
            return root / relative
    return missing(f"NVIDIA's {relative} is not installed: pip install -e '.[test]'")


def ptxas() -> Path:
    """The PTX assembler."""
    return _find("bin/ptxas")


def header(name: str) -> Path:
    """A CUDA header, such as "cuda.h"."""
    return _find(f"include/{name}")

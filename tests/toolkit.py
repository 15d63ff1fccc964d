"""NVIDIA's assembler and headers, with which tests check PTX and driver bindings without a GPU.

They come from NVIDIA's wheels (the `test` extra), or else from an installed CUDA toolkit.
"""

import os
import platform
import sys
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


def system_header(name: str, package: str) -> Path:
    """A header that one of Debian's packages installs."""
    path = Path("/usr/include", name)
    return path if path.is_file() else missing(f"{name} is not installed: apt install {package}")


def rocm() -> Path:
    """The prefix of conda-forge's HIP runtime, hipRTC and comgr."""
    if platform.machine() != "x86_64":
        pytest.skip("ROCm exists only for x86-64")
    prefix = Path(sys.prefix, "drivers")
    found = any(prefix.glob("lib/libamdhip64.so.*"))
    return prefix if found else missing(f"conda-forge's hip-runtime-amd is not installed in {prefix}")


def triton() -> Path:
    """The folder from which Triton can be imported."""
    if platform.machine() != "x86_64":
        pytest.skip("Triton is installed only for x86-64")
    for root in Path(sysconfig.get_path("platlib")), Path(sys.prefix, "drivers"):
        if (root / "triton/_C/libtriton.so").is_file():
            return root
    return missing("Triton is not installed: pip install --no-deps triton")


def hip_headers() -> Path:
    """The folder of HIP 7's headers, which neither Debian nor conda-forge has, and Triton's wheel has."""
    for root in Path(sys.prefix, "drivers"), Path(sysconfig.get_path("platlib")):
        if (folder := root / "triton/backends/amd/include").is_dir():
            return folder
    return missing("HIP's headers are not installed: pip install --no-deps triton")

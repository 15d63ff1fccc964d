"""The real drivers that the tests use, each in the kinds of memory that it can have."""

import platform
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import toolkit

import polykern as pk
from polykern.adapters.opencl import hardware
from polykern.runtime import devices

PLATFORMS = {"pocl": "Portable Computing Language", "intel": "Intel(R) OpenCL'", "nvidia": "NVIDIA CUDA"}
HAS_NVIDIA = any("NVIDIA" in device.name for device in pk.devices("opencl:gpu"))

USUAL = ["pocl", "intel", *["nvidia"] * HAS_NVIDIA]
# Each other kind of memory once. PoCL takes several times as long as Intel's runtime to compile.
HAS_INTEL = platform.machine() == "x86_64"
BUFFERS = "intel-buffers" if HAS_INTEL else "pocl-buffers"
FORCED = [BUFFERS, "pocl-coarse", "intel-usm", *["nvidia-svm"] * HAS_NVIDIA]


@cache
def backend(memory):
    """The backend as a process finds it under a setting. "coarse" is SVM that the host cannot touch."""
    if not memory:
        return devices._load("opencl")
    if memory == "coarse":
        with mock.patch.object(hardware, "_memory", return_value=(hardware.Scheme.SVM, False, False)):
            return devices._discover("opencl")
    with mock.patch.dict("os.environ", {hardware.SETTING: memory}):
        return devices._discover("opencl")


def hardware_of(device):
    return device._adapter._found[device.index]


def find(driver, memory=""):
    if driver == "intel" and not HAS_INTEL:
        pytest.skip("Intel's CPU runtime exists only for x86-64")
    for device in backend(memory).devices:
        if PLATFORMS[driver] in hardware_of(device).identity:
            return device
    return toolkit.missing(
        f"no OpenCL device of {driver}: apt install pocl-opencl-icd; pip install intel-opencl-rt"
    )


def oclgrind():
    """The environment in which Oclgrind is the only driver, and reports races and wrong calls."""
    library = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
    if not library.exists():
        toolkit.missing("Oclgrind is not installed: apt install oclgrind")
    checks = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_NUM_THREADS": "1"}
    return {"OCL_ICD_VENDORS": str(library), "OCL_ICD_FILENAMES": "", **checks}

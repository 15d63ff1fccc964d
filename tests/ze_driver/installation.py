"""Finding the loader and the headers, and having other processes load the driver."""

import json
import os
import platform
import sys
from pathlib import Path

import pytest
import toolkit

from ze_driver import RUNTIME, SETTINGS, trampolines

PREFIX = Path(sys.prefix, "drivers")


def headers():
    """The folder of headers that are recent enough to have the one-call launch."""
    folder = PREFIX / "usr/include"
    if not (folder / "level_zero/ze_ddi_common.h").is_file():
        toolkit.missing(f"a recent libze-dev is not unpacked in {PREFIX}: see .ci/drivers")
    return folder


def environment(folder, **settings):
    """The environment of a process that finds this driver and no other. `folder` gets the libraries."""
    if platform.machine() != "x86_64":
        pytest.skip("Intel's OpenCL runtime exists only for x86-64")
    if not RUNTIME.exists():
        toolkit.missing("Intel's OpenCL runtime is not installed: pip install intel-opencl-rt")
    libraries = list(PREFIX.glob("lib/libze_*.so.1"))
    if not libraries:
        toolkit.missing(f"conda-forge's level-zero is not installed in {PREFIX}")
    driver = Path(folder, "libze_test_driver.so")
    if not driver.exists():
        # The loader needs a recent C++ library. The rest of the prefix must not shadow the system's.
        for library in *libraries, PREFIX / "lib/libstdc++.so.6":
            Path(folder, library.name).symlink_to(library)
        trampolines.build(driver, headers())
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH")))),
        "PYTHONPATH": os.pathsep.join(
            filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).parent.parent)))
        ),
        "ZE_ENABLE_ALT_DRIVERS": str(driver),
        "ZE_ENABLE_VALIDATION_LAYER": "1",
        "ZE_ENABLE_PARAMETER_VALIDATION": "1",
        "ZE_ENABLE_HANDLE_LIFETIME": "1",
        SETTINGS: json.dumps(settings) if settings else os.environ.get(SETTINGS, "{}"),
    }

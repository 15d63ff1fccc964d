"""The adapter's tables, and the test driver's numbers for OpenCL, against the headers."""

import ctypes
import re

import toolkit
from headers import Headers
from ze_driver import installation, opencl

from polykern.adapters.level_zero import api, structures

STYPES = {"DeviceProperties": "DEVICE_PROPERTIES_1_2"}


def words(name):
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name)


def test_level_zero():
    kinds = {
        name: kind
        for name, kind in vars(structures).items()
        if isinstance(kind, type) and issubclass(kind, ctypes.Structure) and "_fields_" in vars(kind)
        if not name.startswith("_")
    }
    numbers = {f"ZE_{name}": value for name, value in api.Ze.__members__.items()}
    numbers |= {f"ZE_RESULT_{result.name}": result for result in api.Result}
    numbers |= {f'__builtin_strcmp(ZE_{each.name}_NAME, "{each}")': 0 for each in api.Extension}
    for name, kind in kinds.items():
        if issubclass(kind, structures.Typed):
            numbers[f"ZE_STRUCTURE_TYPE_{STYPES.get(name, words(name).upper())}"] = kind.STYPE
    layouts = {f"ze_{words(name).lower()}_t": kind for name, kind in kinds.items()}
    headers = Headers("#include <level_zero/ze_api.h>", (installation.headers(),))
    assert not headers.differences(api.PROTOTYPES, numbers, layouts)


def test_the_test_drivers_numbers():
    toolkit.system_header("CL/cl.h", "opencl-c-headers")
    numbers = {f"CL_{name}": n for name, n in vars(opencl).items() if name.isupper() and isinstance(n, int)}
    assert numbers and not Headers("#include <CL/cl.h>").differences(constants=numbers)

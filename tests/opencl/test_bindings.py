"""The table of entry points and numbers, against Khronos's headers."""

import toolkit
from headers import Headers

from polykern.adapters.opencl import api


def test_the_table_agrees_with_the_headers():
    toolkit.system_header("CL/cl_ext.h", "opencl-c-headers")
    deprecated = "".join(f"#define CL_USE_DEPRECATED_OPENCL_1_{minor}_APIS\n" for minor in (1, 2))
    headers = Headers(f"#define CL_TARGET_OPENCL_VERSION 300\n{deprecated}#include <CL/cl_ext.h>")
    assert not headers.differences(
        functions=api.REQUIRED | api.OPTIONAL | api.EXTENSIONS | api.VENDOR | api.LIST_PLATFORMS,
        constants={
            f"CL_{name}": member.value
            for numbers in (api.CL, api.Status)
            for name, member in numbers.__members__.items()
        },
    )

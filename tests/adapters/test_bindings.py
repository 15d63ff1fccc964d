"""The tables of CUDA, NVRTC, HIP, hipRTC and comgr against their vendors' headers."""

import ctypes
import re

import pytest
import toolkit
from adapters import vendors
from headers import Headers

from polykern.adapters import nvrtc
from polykern.adapters.cuda import CUDA
from polykern.adapters.cuda_like import early_start, tensor_maps
from polykern.adapters.cuda_like.layout import CALL_ARGUMENTS, KernelNode
from polykern.adapters.hip import comgr, hiprtc
from polykern.adapters.hip.api import HIP, PROPERTIES
from polykern.native.tensor_maps import MAP_BYTES


def constants(api, spelled):
    return {spelled(name): value for name, value in api.numbers._asdict().items() if value is not None}


def layout(symbol, structure):
    nbytes, architecture = PROPERTIES[symbol]
    return {f"sizeof({structure})": nbytes, f"offsetof({structure}, gcnArchName)": architecture}


def test_cuda():
    numbers = constants(CUDA, vendors.cuda_name)
    structures = {"CUDA_KERNEL_NODE_PARAMS_v1": KernelNode, "CUgraphEdgeData": early_start.Edge}
    numbers["CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC"] = early_start.PROGRAMMATIC_PORT
    numbers["CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC"] = early_start.PROGRAMMATIC_TYPE
    numbers |= tensor_maps.NUMBERS | {"sizeof(CUtensorMap)": MAP_BYTES}
    assert not vendors.cuda().differences(CUDA.prototypes(), numbers, structures, vendors.FIRST_VERSIONS)


def test_cudas_fatal_statuses():
    header = toolkit.header("cuda.h").read_text().replace("\n     *", "")
    described = re.findall(r"/\*\*([^\n]*)\n\s*CUDA_ERROR_\w+\s*= (\d+)", header)
    fatal = {int(n) for text, n in described if re.search("terminated +and +relaunched|used anymore", text)}
    assert fatal >= set(CUDA.fatal_statuses)


def test_nvrtc():
    assert not vendors.cuda("nvrtc.h").differences(nvrtc.PROTOTYPES)


def test_hip():
    numbers = constants(HIP, vendors.hip_name)
    numbers |= layout("hipGetDevicePropertiesR0600", "hipDeviceProp_tR0600")
    numbers |= layout("hipGetDeviceProperties", "hipDeviceProp_tR0000")
    major, minor = HIP.version_units
    numbers[
        f"HIP_VERSION - HIP_VERSION_MAJOR * {major} - HIP_VERSION_MINOR * {minor} - HIP_VERSION_PATCH"
    ] = 0
    numbers["hipCpuDeviceId"] = -1
    assert not vendors.hip().differences(HIP.prototypes(), numbers, declared_as=vendors.HIP_5_PROPERTIES)


def test_the_systems_hip_has_the_same_numbers():
    """Debian's is HIP 5."""
    toolkit.rocm()
    toolkit.system_header("hip/hip_runtime_api.h", "libamdhip64-dev")
    system = Headers(vendors.HIP_PRELUDE)
    is_5 = system.numbers(["HIP_VERSION_MAJOR"])["HIP_VERSION_MAJOR"] == 5
    properties = layout("hipGetDeviceProperties" + ("" if is_5 else "R0600"), "hipDeviceProp_t")
    assert not system.differences(constants=constants(HIP, vendors.hip_name) | properties)


def test_hiprtc():
    toolkit.rocm()
    toolkit.system_header("hip/hiprtc.h", "libamdhip64-dev")
    assert not Headers(vendors.HIP_PRELUDE + "#include <hip/hiprtc.h>").differences(hiprtc.PROTOTYPES)


def test_comgr():
    headers = Headers(f'#include "{toolkit.rocm() / "include/amd_comgr/amd_comgr.h"}"')
    (major,) = headers.numbers(["AMD_COMGR_INTERFACE_VERSION_MAJOR"]).values()
    numbers = {f"AMD_COMGR_DATA_KIND_{k}": getattr(comgr, k) for k in ("LOG", "RELOCATABLE", "EXECUTABLE")}
    numbers["AMD_COMGR_ACTION_LINK_RELOCATABLE_TO_EXECUTABLE"] = comgr.LINK_ACTIONS[major]
    handles = {f"amd_comgr_{kind}_t": comgr.Handle for kind in ("data", "data_set", "action_info")}
    assert not headers.differences(comgr.PROTOTYPES, numbers, handles)


@pytest.mark.parametrize("api", [CUDA, HIP], ids=lambda api: api.name)
def test_generated_code_can_pass_each_call_on(api):
    for symbol, (_, *parameters) in api.prototypes().items():
        assert len(parameters) <= CALL_ARGUMENTS or "Launch" in symbol or symbol == tensor_maps.ENCODE
        assert not {ctypes.c_float, ctypes.c_double} & set(parameters)

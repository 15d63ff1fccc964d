"""NVIDIA's and AMD's headers, and their names for the numbers that `cuda_like` uses."""

import toolkit
from headers import Headers

FIRST_VERSIONS = {  # which cuda.h has renamed, and older drivers have alone
    "cuEventElapsedTime": "PFN_cuEventElapsedTime_v2000",
    "cuDeviceGetUuid": "PFN_cuDeviceGetUuid_v9020",
    "cuMemPrefetchAsync": "PFN_cuMemPrefetchAsync_v8000",
    "cuStreamGetCaptureInfo_v2": "PFN_cuStreamGetCaptureInfo_v11030",
    "cuStreamUpdateCaptureDependencies": "PFN_cuStreamUpdateCaptureDependencies_v11030",
    "cuStreamUpdateCaptureDependencies_v2": "PFN_cuStreamUpdateCaptureDependencies_v12030",
    "cuGraphExecKernelNodeSetParams": "PFN_cuGraphExecKernelNodeSetParams_v10010",
    "cuGraphKernelNodeSetParams": "PFN_cuGraphKernelNodeSetParams_v10000",
}
HIP_5_PROPERTIES = {"hipGetDeviceProperties": "decltype(&hipGetDevicePropertiesR0000)"}
HIP_PRELUDE = """
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
"""
_HIP_NAMES = {
    "device_attribute_max_shared_memory_per_block_optin": "hipDeviceAttributeMaxSharedMemoryPerBlock",
    "memhostalloc_portable": "hipHostMallocPortable",
    "memhostalloc_devicemap": "hipHostMallocMapped",
    "memhostalloc_coherent": "hipHostMallocCoherent",
    "jit_error_log_buffer": "hipJitOptionErrorLogBuffer",
    "jit_error_log_buffer_size_bytes": "hipJitOptionErrorLogBufferSizeBytes",
}


def cuda(name="cudaTypedefs.h"):
    return Headers(f"#include <{name}>", (toolkit.header(name).parent,))


def hip():
    """Of HIP 7 or later."""
    return Headers(HIP_PRELUDE + "#include <hip/hip_deprecated.h>", (toolkit.hip_headers(),))


def cuda_name(name):
    return f"{'CUDA' if name.startswith('error') else 'CU'}_{name.upper()}"


def hip_name(name):
    if name.startswith(("func_attribute", "pointer_attribute", "launch_param")):
        return f"HIP_{name.upper()}"
    return _HIP_NAMES.get(name) or "hip" + name.title().replace("_", "")

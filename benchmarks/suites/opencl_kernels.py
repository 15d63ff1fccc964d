"""Generated OpenCL C against hand-written, on one device and through the same launcher."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from benchmarks.kernels import CASES
from benchmarks.kernels.case import Case, Twin
from benchmarks.rows import Contender, Row, within
from benchmarks.suites.kernels import prepared, size_text

_EXACT = {"flags": ["-cl-fp32-correctly-rounded-divide-sqrt"]}
_AS_IN_CUDA = """
#define __global__ kernel
#define __device__
#define __shared__ local
#define __restrict__ restrict
#define __syncthreads() barrier(CLK_LOCAL_MEM_FENCE)
#define AXES(get) ((int2)(get(0), get(1)))
#define threadIdx AXES(get_local_id)
#define blockIdx AXES(get_group_id)
#define blockDim AXES(get_local_size)
#define gridDim AXES(get_num_groups)
#define atomicAdd atomic_add
"""


def _from_cuda(twin: Twin) -> Twin:
    """The twins that were tuned for a GPU."""
    code = re.sub(r"(const )?(float|int)\*", r"global \g<0>", twin.code)
    return twin._replace(code=_AS_IN_CUDA + re.sub(r"\b(r?sqrt|log|exp|erf|fmax)f\(", r"\1(", code))


def _twins(platform: str, case: Case) -> Iterator[Twin]:
    """A twin in "opencl_gpu" stands in for one that needs more than version 1.2."""
    has_own = any(twin.language == "opencl_gpu" for twin in case.twins)
    for twin in case.twins:
        if twin.language == "opencl_gpu" or (twin.language == "opencl" and platform != "nvidia"):
            yield twin
        elif twin.language == "opencl2" and platform == "intel":
            yield twin._replace(options={"flags": ["-cl-std=CL2.0"]})
        elif twin.language == "cuda" and platform == "nvidia" and not has_own:
            yield _from_cuda(twin)


def rows(platform: str, scale: str) -> list[Row]:
    if scale == "small":
        return []
    found, peer = [], f"polykern:{platform}"
    for case in CASES:
        size = case.sizes[scale if scale != "large" else "cuda" if platform == "nvidia" else "cpu"]
        twins = {"polykern": case.twins[0]}
        twins |= {f"opencl c, {twin.style}".rstrip(", "): twin for twin in _twins(platform, case)}
        if platform == "nvidia":  # Its division and roots are otherwise approximate, and polykern's are not.
            twins = {label: twin._replace(options=_EXACT) for label, twin in twins.items()}
        contenders = [Contender(label, peer, partial(prepared, case, t, size)) for label, t in twins.items()]
        found.append(Row(case.name, size_text(size), contenders, [within(10, "opencl c*")]))
    return found

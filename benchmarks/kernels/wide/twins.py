"""Makes a case's twins in OpenCL C and CUDA C from one body, so that both do the same work."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.kernels.case import Case, Problem, Twin
from benchmarks.rows import faster

TARGETS = {"cpu": [faster(0.9, "*")], "cuda": [faster(0.85, "cuda c*")]}
BLOCKS = {1: (256,), 2: (8, 32), 3: (2, 4, 32)}  # CUDA's, by the rank of the launch

# A body's indices are of the type `id`, which is what each language is fastest with.
_OPENCL_PRELUDE = """
#define HELPER static inline
#define SHARED local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define LOCAL_ID get_local_id(0)
typedef size_t id;
"""
_CUDA_PRELUDE = """
#define HELPER __device__ inline
#define SHARED __shared__
#define BARRIER __syncthreads()
#define LOCAL_ID threadIdx.x
typedef int id;
typedef unsigned char uchar;
typedef unsigned int uint;
typedef unsigned long long ulong;
"""
_POINTER = re.compile(r"(?:const )?\w+\*")


class Source(NamedTuple):
    """A kernel in what the two languages share. `ids` maps each id to its bound, in NumPy's order."""

    parameters: str
    ids: Mapping[str, str]
    body: str
    helpers: str = ""

    def opencl(self) -> str:
        parameters = _POINTER.sub(r"global \g<0> restrict", self.parameters)
        ids = ", ".join(f"{name} = get_global_id({axis})" for axis, name in enumerate(reversed(self.ids)))
        return f"{_OPENCL_PRELUDE}{self.helpers}\nkernel void run({parameters}) {{\n id {ids};{self.body}}}"

    def cuda(self, whole_blocks: bool) -> str:
        parameters = _POINTER.sub(r"\g<0> __restrict__", self.parameters)
        ids = ", ".join(
            f"{name} = blockIdx.{axis} * blockDim.{axis} + threadIdx.{axis}"
            for axis, name in zip("xyz", reversed(self.ids), strict=False)
        )
        outside = " || ".join(f"{name} >= {bound}" for name, bound in self.ids.items())
        start = f"id {ids};" if whole_blocks else f"id {ids};\n if ({outside}) return;"
        return f"{_CUDA_PRELUDE}{self.helpers}\n__global__ void run({parameters}) {{\n {start}{self.body}}}"


def case(
    kernel: Any,
    problem: Callable[..., Problem],
    with_numba: Callable[[Any], Any],
    source: Source,
    *others: Twin,
    group: tuple[int, ...] | None = None,
    **sizes: tuple[int, ...],
) -> Case:
    """The case named for `kernel`. The launch is over as many of a size's first numbers as there are ids."""
    rank = len(source.ids)

    def work_items(*size: int) -> tuple[int, ...]:
        return size[:rank]

    twins = [
        Twin("polykern", kernel, group, work_items),
        Twin("numba", with_numba),
        Twin("opencl", source.opencl(), group, work_items),
        Twin("cuda", source.cuda(whole_blocks=bool(group)), group or BLOCKS[rank], work_items),
    ]
    return Case(kernel.__name__, problem, sizes, [*twins, *others], TARGETS)

"""What the driver tells of a program's kernels and their parameters."""

from __future__ import annotations

import re
from functools import partial

from polykern.adapters.opencl.api import CL, Status
from polykern.adapters.opencl.driver import Driver
from polykern.adapters.slots import Slot
from polykern.spec import Passing

_NUMBERS = {
    "char": (1, "signed char"), "uchar": (1, "unsigned char"), "short": (2, "short"),
    "ushort": (2, "unsigned short"), "int": (4, "int"), "uint": (4, "unsigned int"), "long": (8, "long"),
    "ulong": (8, "unsigned long"), "half": (2, "__half"), "float": (4, "float"), "double": (8, "double"),
}  # fmt: skip
_TYPE = re.compile(rf"({'|'.join(_NUMBERS)})(2|3|4|8|16)?")
_POINTER_BYTES = 8

OBJECT = "an image, a sampler or a pipe"
"""The spelling of a parameter that no launch can give."""


def kernels_of(driver: Driver, program: int) -> dict[str, tuple[Slot, ...]]:
    found = {}
    for name in filter(None, driver.text("clGetProgramInfo", program, CL.PROGRAM_KERNEL_NAMES).split(";")):
        kernel = driver.create("clCreateKernel", program, name.encode(), slow=True)
        try:
            count = driver.number("clGetKernelInfo", kernel, CL.KERNEL_NUM_ARGS)
            found[name] = tuple(_slot(driver, kernel, index) for index in range(count))
        finally:
            driver.call("clReleaseKernel", kernel)
    return found


def _slot(driver: Driver, kernel: int, index: int) -> Slot:
    question = "clGetKernelArgInfo", kernel, index, CL.KERNEL_ARG_TYPE_NAME
    number = partial(driver.number, *question[:3])
    if driver.result(*question, 0, None, None) == Status.KERNEL_ARG_INFO_NOT_AVAILABLE:
        return Slot(None)
    declared, space = driver.text(*question), number(CL.KERNEL_ARG_ADDRESS_QUALIFIER)
    if (
        declared in ("sampler_t", "queue_t")
        or number(CL.KERNEL_ARG_ACCESS_QUALIFIER) != CL.KERNEL_ARG_ACCESS_NONE
    ):
        return Slot(None, spelling=OBJECT)
    if space == CL.KERNEL_ARG_ADDRESS_LOCAL:
        return Slot(_POINTER_BYTES, passing=Passing.LOCAL_MEMORY)
    known = _TYPE.fullmatch(declared.removesuffix("*").strip())
    nbytes, spelling = _NUMBERS[known[1]] if known else (0, "")
    lanes = int(known[2] or 1) if known else 1
    if space == CL.KERNEL_ARG_ADDRESS_PRIVATE:
        if lanes > 1 or not known:
            return Slot(nbytes * (4 if lanes == 3 else lanes) or None, passing=Passing.BYTES)
        return Slot(nbytes, None, spelling in ("__half", "float", "double"), Passing.BYTES, spelling)
    is_constant = space == CL.KERNEL_ARG_ADDRESS_CONSTANT
    is_constant |= bool(number(CL.KERNEL_ARG_TYPE_QUALIFIER) & CL.KERNEL_ARG_TYPE_CONST)
    # Vectors and bytes are how OpenCL C reads arrays of any type.
    element = spelling if lanes == 1 and nbytes > 1 else "void"
    return Slot(_POINTER_BYTES, None, False, Passing.POINTER, f"{element}{' const' * is_constant}*")

"""Foreign programs. In each form that a device takes, `add(value, x)` adds to x and counts its work-items."""

from __future__ import annotations

from collections.abc import Callable

import llvmlite.binding as llvm
import numpy as np

import polykern as pk
from polykern.compiler.plan import Target
from polykern.conformance import spirv_program
from polykern.conformance.fixtures import LENGTH, full, increment, slow_assign
from polykern.conformance.harness import MissingFeatureError, case, cases_for, equal, raises
from polykern.native import toolchain

_LLVM = """
@count = global i32 0
define void @add(i64 %begin, i64 %end, i32 %value, ptr %x) {
start:
  br label %loop
loop:
  %i = phi i64 [%begin, %start], [%next, %loop]
  %element = getelementptr i32, ptr %x, i64 %i
  atomicrmw add ptr %element, i32 %value monotonic
  atomicrmw add ptr @count, i32 1 monotonic
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""

_PTX = b"""
.version 6.3
.target sm_70
.address_size 64
.visible .global .align 4 .u32 count;
.visible .entry add(.param .s32 value, .param .u64 x) {
  .reg .b32 %r<5>;
  .reg .b64 %a<3>;
  ld.param.s32 %r0, [value];
  ld.param.u64 %a0, [x];
  mov.u32 %r1, %ctaid.x;
  mov.u32 %r2, %ntid.x;
  mov.u32 %r3, %tid.x;
  mad.lo.u32 %r4, %r1, %r2, %r3;
  mul.wide.u32 %a1, %r4, 4;
  add.u64 %a2, %a0, %a1;
  red.add.s32 [%a2], %r0;
  red.global.add.u32 [count], 1;
  ret;
}
"""

_CUDA = """
__device__ int count;
extern "C" __global__ void add(int value, int *x) {
  x[blockIdx.x * blockDim.x + threadIdx.x] += value;
  atomicAdd(&count, 1);
}
"""

_OPENCL = """
kernel void add(int value, global int *x) {
  x[get_global_id(0)] += value;
}
"""

_BINARIES: dict[str, Callable[[Target], bytes]] = {
    "cpu": lambda target: toolchain.machine(target.triple).emit_object(llvm.parse_assembly(_LLVM)),
    "ptx": lambda target: _PTX,
    "spirv": lambda target: spirv_program.binary(),
}
_SOURCES = {"cuda": _CUDA, "hip": _CUDA, "opencl": _OPENCL}
_SIGNATURE = np.int32, pk.pointer(np.int32)


def _binary(device: pk.Device) -> bytes:
    target = device.info.target
    if target.name in ("opencl_c", "amdgpu"):  # Only the driver's own tools make these.
        return _from_source(device)._binary.data
    if target.name not in _BINARIES:
        raise MissingFeatureError(f"a format of binaries for the target {target.name}")
    return _BINARIES[target.name](target)


def _from_binary(device: pk.Device) -> pk.Program:
    return pk.Program.from_binary(_binary(device), device)


def foreign_add(device: pk.Device) -> pk.ForeignKernel:
    return _from_binary(device).kernel("add", _SIGNATURE)


def _language(device: pk.Device) -> str:
    offered = device.open().context.languages()
    for language in offered.keys() & _SOURCES.keys():
        try:
            offered[language]()
        except pk.DriverError as error:
            raise MissingFeatureError(f"a compiler ({error})") from None
        return language
    raise MissingFeatureError("a source language")


def _from_source(device: pk.Device) -> pk.Program:
    return pk.Program.from_source(_SOURCES[language := _language(device)], device, language)


@cases_for({"binary": _from_binary, "source": _from_source})
def a_foreign_kernel_launches_like_any_other(
    device: pk.Device, load: Callable[[pk.Device], pk.Program]
) -> None:
    add = load(device).kernel("add", _SIGNATURE)  # It outlives its program.
    host, x = np.zeros(1010, np.int32), full(device, 0)
    add.launch(1009, 2, host)
    equal(host, [2] * 1009 + [0])
    slow_assign(x, full(device, 5), device.queue())
    for queue in None, None, None, device.queue():
        add.launch(LENGTH, -1, x, queue=queue)
    increment.launch(LENGTH, x)
    equal(x, 2)


@case
def a_variable_is_an_array(device: pk.Device) -> None:
    program = _from_binary(device)
    if not device.open().context.variable(program._module.handle, "count"):
        raise MissingFeatureError("the operation variable")
    count = program.variable("count", np.int32)
    count.fill(100)
    program.kernel("add", _SIGNATURE).launch(LENGTH, 1, full(device, 0), queue=device.queue())
    device.wait()
    equal(count, [100 + LENGTH])


@case
def bad_binaries_names_and_arguments(device: pk.Device) -> None:
    binary, x = _binary(device), full(device, 0)
    for damaged in b"", b"\x01garbage" * 20, binary[: len(binary) // 2]:
        with raises(pk.BinaryError, "binary"):
            pk.Program.from_binary(damaged, device)
    program = pk.Program.from_binary(binary, device)
    with raises(LookupError, "no kernel 'sub'; it has add"):
        program.kernel("sub", _SIGNATURE)
    add = program.kernel("add", _SIGNATURE)
    with raises(TypeError, "float32"):
        add.launch(4, 1, np.zeros(4, np.float32))
    with raises(ValueError, "contiguous"):
        add.launch(4, 1, x[::2])
    add.launch(LENGTH, 1, x)
    equal(x, 1)


@case
def a_failed_build_gives_its_log(device: pk.Device) -> None:
    language = _language(device)
    with raises(pk.BuildError, "no_such_name"):
        pk.Program.from_source(_SOURCES[language].replace("+= value", "+= no_such_name"), device, language)

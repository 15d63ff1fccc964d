"""Modules and kernels. A native binary holds the runtime's own, and the SPIR-V that describes it."""

import ctypes
import hashlib
import math
import pickle
import re
from ctypes import byref, c_size_t, c_uint32, c_void_p
from types import SimpleNamespace

from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import Result, Ze
from polykern.errors import BinaryError
from polykern.runtime.programs import spirv
from polykern.spec import Passing
from ze_driver import memory, opencl
from ze_driver.discovery import SUBGROUP
from ze_driver.state import Context, Object, demand, fill, give, handles, put, settings, slots, typed

STATELESS = "-ze-opt-greater-than-4GB-buffer-required"
SYMBOLS = "-ze-take-global-address"
FLAGS = {
    STATELESS: "",
    SYMBOLS: "",
    "-ze-fp32-correctly-rounded-divide-sqrt": "-cl-fp32-correctly-rounded-divide-sqrt",
}
UNRESOLVED = re.compile(rb"unimplemented function|Symbols not found|undefined")

builds = []  # the format of each module that was asked for


class Log(Object):
    pass


class Module(Object):
    program, unresolved = None, b""


class Kernel(Object):
    group, indirect = None, 0


def _sealed(content):
    return hashlib.sha256(f"{settings.release}".encode() + content).digest() + content


def _without_parameter_attributes(data):
    """Around barriers, the runtime moves a load from a read-only parameter above the test that guards it."""
    words = memoryview(data).cast("I")
    kept, place = [words[:5]], 5
    while place < len(words):
        instruction = words[place : place + (words[place] >> 16)]
        if (
            instruction[0] & 0xFFFF != spirv.Spv.OpDecorate
            or instruction[2] != spirv.Spv.DecorationFuncParamAttr
        ):
            kept.append(instruction)
        place += len(instruction)
    return b"".join(kept)


def zeModuleCreate(context, device, address, result, log):
    description = typed(s.ModuleDesc, address)
    data = ctypes.string_at(
        c_void_p.from_address(address + s.ModuleDesc.pInputModule.offset), description.inputSize
    )
    flags = (description.pBuildFlags or b"").decode().split()
    demand(set(flags) <= set(FLAGS), f"unknown flags among {flags}")
    builds.append(description.format)
    module = Module(result, context=Context.having(context, device), variables={})  # even if it fails
    report = Log(log, text=b"") if log else SimpleNamespace()
    if description.format == Ze.MODULE_FORMAT_NATIVE:
        if data != _sealed(data[32:]):
            report.text = b"The binary is for another device."
            return Result.ERROR_INVALID_NATIVE_BINARY
        data, flags, built = pickle.loads(data[32:])
        arrays = byref(opencl.device()), byref(c_size_t(len(built))), byref(ctypes.c_char_p(built))
        module.program = opencl.create("clCreateProgramWithBinary", opencl.context(), 1, *arrays, None)
    try:
        module.contents = spirv.read(data)
    except BinaryError:
        return Result.ERROR_MODULE_BUILD_FAILURE
    module.spirv, module.flags = data, flags
    given = data if settings.optimizes else _without_parameter_attributes(data)
    module.program = module.program or opencl.create(
        "clCreateProgramWithIL", opencl.context(), given, len(given)
    )
    is_plain = not settings.optimizes and b"SPV_INTEL_subgroups" not in data  # Shuffles need its vectorizer.
    options = [*map(FLAGS.get, flags), *["-cl-opt-disable"] * is_plain]
    is_built, text = opencl.build(module.program, " ".join(options).encode())
    if not is_built and UNRESOLVED.search(text):
        module.unresolved = text
    elif not is_built:
        report.text = text
        return Result.ERROR_MODULE_BUILD_FAILURE


def zeModuleDestroy(handle):
    module = Module.of(handle)
    demand(all(kernel.module is not module for kernel in Kernel.all()), "its kernels must be destroyed first")
    for variable in module.variables.values():
        variable.remove()
    module.destroy()
    if module.program:
        opencl.call("clReleaseProgram", module.program)


def zeModuleGetProperties(module, properties):
    imports = Ze.MODULE_PROPERTY_FLAG_IMPORTS * bool(Module.of(module).unresolved)
    fill(typed(s.ModuleProperties, properties), flags=imports)


def zeModuleDynamicLink(count, modules, log):
    text = b"".join(Module.of(module).unresolved for module in handles(modules, count))
    if log:
        Log(log, text=text)
    return text and Result.ERROR_MODULE_LINK_FAILURE


def zeModuleBuildLogGetString(log, size, text):
    give(size, text, Log.of(log).text + b"\0")


def zeModuleBuildLogDestroy(log):
    Log.of(log).destroy()


def zeModuleGetNativeBinary(handle, size, content):
    module = Module.of(handle)
    give(size, content, _sealed(pickle.dumps((module.spirv, module.flags, opencl.binary(module.program)))))


def zeModuleGetGlobalPointer(handle, name, size, result):
    module, name = Module.of(handle), ctypes.string_at(name)
    if name.decode() not in module.contents.variables or SYMBOLS not in module.flags:
        return Result.ERROR_INVALID_ARGUMENT
    if name not in module.variables:
        found = byref(nbytes := c_size_t()), byref(address := c_void_p())
        opencl.call("clGetDeviceGlobalVariablePointerINTEL", opencl.device(), module.program, name, *found)
        module.variables[name] = memory.Allocation(module.context, "variable", address.value, nbytes.value)
    put(size, module.variables[name].size)
    put(result, module.variables[name].address)


def zeModuleGetKernelNames(handle, count, names):
    module = Module.of(handle)
    listed = *module.contents.kernels, *["Intel_Symbol_Table_Void_Program"] * bool(module.contents.variables)
    kept = vars(module).setdefault("names", [name.encode() for name in listed])
    for slot, name in zip(slots(count, names, ctypes.c_char_p, len(kept)), kept, strict=False):
        slot.value = name


def zeKernelCreate(handle, description, result):
    module, name = Module.of(handle), typed(s.KernelDesc, description).pKernelName
    if module.unresolved:
        return Result.ERROR_INVALID_MODULE_UNLINKED
    if name.decode() not in module.contents.kernels:
        return Result.ERROR_INVALID_KERNEL_NAME
    kernel = opencl.create("clCreateKernel", module.program, name)
    Kernel(
        result,
        module=module,
        kernel=kernel,
        slots=module.contents.kernels[name.decode()],
        required=module.contents.local_sizes.get(name.decode()),
        local_bytes=opencl.info("clGetKernelWorkGroupInfo", kernel, None, opencl.KERNEL_LOCAL_MEM_SIZE),
        arguments={},  # for each one that is set, its allocation or its bytes of local memory
        settings={},  # and the call that gives it to OpenCL
    )


def zeKernelDestroy(handle):
    (kernel := Kernel.of(handle)).destroy()
    opencl.call("clReleaseKernel", kernel.kernel)


def zeKernelGetProperties(handle, properties):
    kernel = Kernel.of(handle)
    fill(
        typed(s.KernelProperties, properties),
        **{f"requiredGroupSize{a}": n for a, n in zip("XYZ", kernel.required or (0, 0, 0), strict=True)},
        numKernelArgs=len(kernel.slots),
        maxSubgroupSize=SUBGROUP,
        maxNumSubgroups=settings.most_threads // SUBGROUP,
        localMemSize=kernel.local_bytes,
    )


def zeKernelSetGroupSize(handle, *group):
    kernel = Kernel.of(handle)
    demand(0 < math.prod(group) <= settings.most_threads, f"no group can be {group}")
    demand(kernel.required in (None, group), f"the kernel needs groups of {kernel.required}, not {group}")
    kernel.group = group


def zeKernelSetArgumentValue(handle, index, size, value):
    kernel = Kernel.of(handle)
    demand(index < len(kernel.slots), f"there is no argument {index}")
    slot, kept = kernel.slots[index], None
    if slot.passing is Passing.LOCAL_MEMORY:
        demand(not value, "local memory has a size and no value")
        kernel.settings[index] = "clSetKernelArg", max(kept := size, 1), None
    else:
        demand(size == slot.nbytes, f"argument {index} has {slot.nbytes} bytes, not {size}")
    if slot.passing is Passing.POINTER:
        (address,) = handles(value, 1) if value else (0,)
        kept = memory.holding(address)  # An empty array may point anywhere.
        kernel.settings[index] = "clSetKernelArgMemPointerINTEL", memory.real(address)
    elif slot.passing is Passing.BYTES:
        kernel.settings[index] = "clSetKernelArg", size, ctypes.string_at(value, size)
    kernel.arguments[index] = kept


def zeKernelSetIndirectAccess(kernel, flags):
    Kernel.of(kernel).indirect = flags


def most_cooperating(kernel):
    demand(kernel.group, "the size of a group is not set")
    return 2048 // math.prod(kernel.group)


def zeKernelSuggestMaxCooperativeGroupCount(kernel, result):
    put(result, most_cooperating(Kernel.of(kernel)), c_uint32)

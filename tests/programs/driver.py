"""The stand-in driver, extended to hold foreign modules. It reads a cubin's kernels from its own tables."""

import ctypes
import struct
from typing import NamedTuple

from adapters.stand_in import INVALID_VALUE, NO_BINARY, NOT_FOUND, StandIn, put

from polykern.runtime.programs import elf, formats

PARAMETER = 0x17  # the attribute of a kernel's section of information that describes one
OWN_LOCAL_BYTES = 1024


class Launched(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    local_bytes: int
    stream: int
    parameters: list
    cooperative: bool


def cubin_at(address):
    segments, sections, *_, segment_count, _, section_count = struct.unpack(
        "<QQIHHHHH", ctypes.string_at(address + 32, 30)
    )
    return elf.File(
        ctypes.string_at(address, max(segments + 56 * segment_count, sections + 64 * section_count))
    )


def parameter_sizes(information):
    sizes, offset = {}, 0
    while offset < len(information):
        form, attribute, length = struct.unpack_from("<BBH", information, offset)
        if attribute == PARAMETER:
            ordinal, bits = struct.unpack_from("<4xH2xI", information, offset + 4)
            sizes[ordinal] = bits >> 18
        offset += 4 + (length if form == 4 else 0)
    return [size for _, size in sorted(sizes.items())]


class Driver(StandIn):
    def __init__(self):
        super().__init__()
        self.version = 13_000
        self.functions, self.variables, self.allowed = {}, {}, {}

    def _cuModuleLoadDataEx(self, result, image, count, options, values):
        magic, variables = ctypes.string_at(image, 4), []
        if magic == b"\x50\xed\x55\xba":
            return self._cuModuleLoadDataEx(result, image + 16 + 64, count, options, values)
        if magic == elf.MAGIC:
            file = cubin_at(image)
            if 90 not in file.data[48:50]:
                return NO_BINARY
            kernels = {
                name.removeprefix(".nv.info."): parameter_sizes(file.data[s.offset : s.offset + s.size])
                for name, s in zip(file.section_names, file.sections, strict=True)
                if name.startswith(".nv.info.")
            }
            variables = [symbol for symbol in file.symbols if symbol.type == 1]
        else:
            told = formats.recognised(ctypes.string_at(image), None).kernels
            kernels = {name: [slot.nbytes for slot in slots] for name, slots in told.items()}
        self._make("module", result)
        module = ctypes.c_uint64.from_address(result).value
        self.functions |= {next(self._handles): (module, *kernel) for kernel in kernels.items()}
        self.variables |= {(module, v.name): ctypes.create_string_buffer(v.size) for v in variables}

    def _of(self, module):
        return {name: function for function, (owner, name, _) in self.functions.items() if owner == module}

    def _cuModuleGetFunction(self, result, module, name):
        put(result, self._of(module)[ctypes.string_at(name).decode()])

    def _cuModuleGetFunctionCount(self, result, module):
        put(result, len(self._of(module)), ctypes.c_int)

    def _cuModuleEnumerateFunctions(self, result, count, module):
        (ctypes.c_uint64 * count).from_address(result)[:] = list(self._of(module).values())

    def _cuFuncLoad(self, function):
        pass

    def _cuFuncGetName(self, result, function):
        self._text(result, self.functions[function][1])

    def _cuFuncGetParamInfo(self, function, index, offset, size):
        sizes = self.functions[function][2]
        return put(size, sizes[index]) if index < len(sizes) else INVALID_VALUE

    def _cuModuleGetGlobal_v2(self, address, size, module, name):
        if (variable := self.variables.get((module, ctypes.string_at(name).decode()))) is None:
            return NOT_FOUND
        put(address, ctypes.addressof(variable))
        put(size, len(variable))

    def _cuFuncGetAttribute(self, result, attribute, function):
        is_local = attribute == self.numbers.func_attribute_shared_size_bytes
        put(result, OWN_LOCAL_BYTES if is_local else self.most_threads, ctypes.c_int)

    def _cuFuncSetAttribute(self, function, attribute, value):
        self.allowed[function] = value
        return value + OWN_LOCAL_BYTES > self.limits["max_shared_memory_per_block_optin"] and INVALID_VALUE

    def _listed_sizes(self, function):
        return self.functions[function][2]

    def _launch(self, cooperative, function, gx, gy, gz, bx, by, bz, local_bytes, stream, parameters):
        module, name, sizes = self.functions[function]
        if local_bytes > self.allowed.get(function, 48 << 10) or self.live.get(module) != "module":
            return INVALID_VALUE
        addresses = (ctypes.c_uint64 * len(sizes)).from_address(parameters)
        values = list(map(ctypes.string_at, addresses, sizes))
        self.launches.append(
            Launched(name, (gx, gy, gz), (bx, by, bz), local_bytes, stream, values, cooperative)
        )

    def _cuLaunchKernel(self, *arguments):
        return INVALID_VALUE if arguments[-1] else self._launch(False, *arguments[:-1])

    def _cuLaunchCooperativeKernel(self, *arguments):
        return self._launch(True, *arguments)

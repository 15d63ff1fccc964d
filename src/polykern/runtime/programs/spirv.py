"""What a SPIR-V module tells of its kernels and variables. A test holds the numbers to Khronos's header."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

from polykern.adapters.slots import Slot, Variable
from polykern.errors import BinaryError
from polykern.runtime.programs.elf import require
from polykern.spec import Passing

MAGIC = struct.pack("<I", 0x07230203)

_HEADER_WORDS = 5
_POINTER_BYTES = 8


class Spv(IntEnum):
    """Each is named as in `spirv.h`, less the prefix."""

    OpString = 7
    OpMemoryModel = 14
    OpEntryPoint = 15
    OpExecutionMode = 16
    OpTypeInt = 21
    OpTypeFloat = 22
    OpTypeVector = 23
    OpTypeArray = 28
    OpTypeStruct = 30
    OpTypePointer = 32
    OpConstant = 43
    OpFunction = 54
    OpFunctionParameter = 55
    OpFunctionEnd = 56
    OpVariable = 59
    OpDecorate = 71
    OpGroupDecorate = 74
    OpFunctionCall = 57
    AddressingModelPhysical64 = 2
    ExecutionModelKernel = 6
    ExecutionModeLocalSize = 17
    StorageClassUniformConstant = 0
    StorageClassWorkgroup = 4
    StorageClassCrossWorkgroup = 5
    StorageClassFunction = 7
    DecorationCPacked = 10
    DecorationConstant = 22
    DecorationFuncParamAttr = 38
    DecorationLinkageAttributes = 41
    FunctionParameterAttributeNoWrite = 6
    LinkageTypeImport = 1


_Words = tuple[int, ...]

_NOTES = "kernel_arg_type", "kernel_arg_type_qual"
_MOST_BYTES = 1 << 63
_PACKED, _CONSTANT = (Spv.DecorationCPacked,), (Spv.DecorationConstant,)
_NO_WRITE = Spv.DecorationFuncParamAttr, Spv.FunctionParameterAttributeNoWrite
_FLOATS = {16: "__half", 32: "float", 64: "double"}
_INTEGERS = {
    "char": "signed char", "uchar": "unsigned char", "short": "short", "ushort": "unsigned short",
    "int": "int", "uint": "unsigned int", "long": "long", "ulong": "unsigned long",
}  # fmt: skip


class Contents(NamedTuple):
    kernels: dict[str, tuple[Slot, ...] | None]  # None for one that takes an image or the like
    variables: dict[str, Variable]
    local_sizes: dict[str, tuple[int, ...]]  # x first, of the kernels that demand one


def read(data: bytes) -> Contents:
    """A whole module of 64-bit OpenCL kernels, else `BinaryError`."""
    require(len(data) % 4 == 0 and len(data) > 4 * _HEADER_WORDS, "its SPIR-V is cut short")
    try:
        return _Module(struct.unpack(f"<{len(data) // 4}I", data)).contents()
    except BinaryError:
        raise
    except (LookupError, ValueError, RecursionError):
        raise BinaryError("the binary is truncated or damaged: its SPIR-V lacks a definition") from None


def _text(words: _Words) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode(errors="replace")


class _Module:
    def __init__(self, words: _Words) -> None:
        self.operands: defaultdict[int, list[_Words]] = defaultdict(list)  # by opcode
        self.parameters: dict[int, list[_Words]] = {}  # by function
        position, function = _HEADER_WORDS, None
        while position < len(words):
            length, opcode = divmod(words[position], 1 << 16)
            require(0 < length <= len(words) - position, "its SPIR-V ends within an instruction")
            self.operands[opcode].append(operands := words[position + 1 : position + length])
            if opcode == Spv.OpFunction:
                self.parameters[function := operands[1]] = []
            elif opcode == Spv.OpFunctionParameter:
                self.parameters[function or 0].append(operands)
            elif opcode == Spv.OpFunctionEnd:
                function = None
            position += length
        require(function is None, "its SPIR-V ends within a function")
        is_whole = all(called in self.parameters for _, _, called, *_ in self.operands[Spv.OpFunctionCall])
        require(is_whole and self.parameters, "its SPIR-V lacks a function")

        self.types = {
            result: (opcode, rest)
            for opcode in range(Spv.OpTypeInt, Spv.OpTypePointer + 1)
            for result, *rest in self.operands[opcode]
        }
        self.constants = {result: low for _, result, low, *_ in self.operands[Spv.OpConstant]}
        self.strings = sorted(_text(operands[1:]) for operands in self.operands[Spv.OpString])
        self.layouts: dict[int, tuple[int, int] | None] = {}  # A few types can nest into very many.
        self.decorations: defaultdict[int, set[_Words]] = defaultdict(set)
        for operands in self.operands[Spv.OpDecorate]:
            self.decorations[operands[0]].add(operands[1:])
        for group, *targets in self.operands[Spv.OpGroupDecorate]:
            shared = self.decorations[group] & {_PACKED, _CONSTANT, _NO_WRITE}
            for target in targets:
                self.decorations[target] |= shared

    def contents(self) -> Contents:
        ((addressing, _),) = self.operands[Spv.OpMemoryModel]
        entries = self.operands[Spv.OpEntryPoint]
        if addressing != Spv.AddressingModelPhysical64 or any(
            e[0] != Spv.ExecutionModelKernel for e in entries
        ):
            raise BinaryError(
                "the binary is SPIR-V for shaders or for 32-bit addresses: compile it for the target spirv64"
            )
        names = {entry[1]: _text(entry[2:]) for entry in entries}
        return Contents(
            {name: self._slots(name, self.parameters[function]) for function, name in names.items()},
            self._variables(),
            {
                names[function]: tuple(sizes)
                for function, mode, *sizes in self.operands[Spv.OpExecutionMode]
                if mode == Spv.ExecutionModeLocalSize
            },
        )

    def _variables(self) -> dict[str, Variable]:
        found = {}
        for pointer, variable, storage, *_ in {v[1]: v for v in self.operands[Spv.OpVariable]}.values():
            is_global, decorations = storage == Spv.StorageClassCrossWorkgroup, self.decorations[variable]
            for kind, *rest in decorations if is_global or storage == Spv.StorageClassUniformConstant else ():
                is_exported = kind == Spv.DecorationLinkageAttributes and rest[-1] != Spv.LinkageTypeImport
                if is_exported and (layout := self._layout(self.types[pointer][1][1])):
                    writable = is_global and _CONSTANT not in decorations
                    found[_text(tuple(rest))] = Variable(layout[0], writable)
        return found

    def _slots(self, kernel: str, parameters: list[_Words]) -> tuple[Slot, ...] | None:
        declared, qualifiers = (self._noted(f"{what}.{kernel}.", len(parameters)) for what in _NOTES)
        slots = [
            self._slot(type, self.decorations[result], *noted)
            for (type, result), *noted in zip(parameters, declared, qualifiers, strict=True)
        ]
        return None if None in slots else tuple(filter(None, slots))

    def _noted(self, prefix: str, count: int) -> list[str]:
        """What LLVM's translator keeps of each parameter's declaration, as SPIR-V's integers have no sign."""
        for string in self.strings[(first := bisect_left(self.strings, prefix)) : first + 1]:
            if string.startswith(prefix) and len(items := string[len(prefix) :].split(",")[:-1]) == count:
                return items
        return [""] * count

    def _slot(self, type: int, decorations: set[_Words], declared: str, qualifiers: str) -> Slot | None:
        opcode, operands = self.types.get(type, (0, []))
        if opcode != Spv.OpTypePointer:
            if not (layout := self._layout(type)):
                return None
            is_float = opcode == Spv.OpTypeFloat if opcode in (Spv.OpTypeInt, Spv.OpTypeFloat) else None
            return Slot(layout[0], None, is_float, Passing.BYTES, self._spelling(type, declared))
        storage, pointee = operands
        if storage == Spv.StorageClassFunction:  # a structure by value
            return Slot(layout[0], passing=Passing.BYTES) if (layout := self._layout(pointee)) else None
        if storage == Spv.StorageClassWorkgroup:
            return Slot(_POINTER_BYTES, passing=Passing.LOCAL_MEMORY)
        is_constant = (
            storage == Spv.StorageClassUniformConstant
            or "const" in qualifiers.split()
            or _NO_WRITE in decorations
        )
        element = self._spelling(pointee, declared.removesuffix("*")) if declared != "char*" else ""
        return Slot(
            _POINTER_BYTES, None, False, Passing.POINTER, f"{element or 'void'}{' const' * is_constant}*"
        )

    def _spelling(self, type: int, declared: str) -> str:
        """A number's type as C++ spells it; nothing for any other, or for an integer of unknown sign."""
        opcode, operands = self.types.get(type, (0, []))
        if opcode == Spv.OpTypeFloat and len(operands) == 1:  # A second operand names another encoding.
            return _FLOATS[operands[0]]
        return _INTEGERS.get(declared, "") if opcode == Spv.OpTypeInt else ""

    def _layout(self, type: int) -> tuple[int, int] | None:
        """A type's size and alignment, by OpenCL C's rules."""
        if type not in self.layouts:
            layout = self.layouts[type] = self._measured(type)
            require(not layout or layout[0] < _MOST_BYTES, "its SPIR-V has a type that no memory holds")
        return self.layouts[type]

    def _measured(self, type: int) -> tuple[int, int] | None:
        match self.types.get(type):
            case (Spv.OpTypeInt | Spv.OpTypeFloat, [bits, *_]) if bits >= 8:
                return bits // 8, bits // 8
            case (Spv.OpTypePointer, _):
                return _POINTER_BYTES, _POINTER_BYTES
            case (Spv.OpTypeVector, [element, count]) if count and (inner := self._layout(element)):
                return (size := inner[0] * (4 if count == 3 else count)), size
            case (Spv.OpTypeArray, [element, length]) if length in self.constants:
                return (inner := self._layout(element)) and (inner[0] * self.constants[length], inner[1])
            case (Spv.OpTypeStruct, members):
                size, most, is_packed = 0, 1, _PACKED in self.decorations[type]
                for member in members:
                    if not (inner := self._layout(member)):
                        return None
                    alignment = 1 if is_packed else inner[1]
                    size, most = size + -size % alignment + inner[0], max(most, alignment)
                return size + -size % most, most
        return None

"""Writes the words of a SPIR-V module. A test holds the numbers here to Khronos's grammars."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, TypeAlias

_OPCODES = """
    Extension 10 ExtInstImport 11 ExtInst 12 MemoryModel 14 EntryPoint 15 ExecutionMode 16 Capability 17
    TypeVoid 19 TypeBool 20 TypeInt 21 TypeFloat 22 TypeVector 23 TypeArray 28 TypePointer 32 TypeFunction 33
    ConstantTrue 41 ConstantFalse 42 Constant 43 Function 54 FunctionParameter 55 FunctionEnd 56 Variable 59
    Load 61 Store 62 InBoundsPtrAccessChain 70 Decorate 71 CompositeExtract 81 ConvertFToU 109 ConvertFToS 110
    ConvertSToF 111 ConvertUToF 112 UConvert 113 SConvert 114 FConvert 115 Bitcast 124 SNegate 126 FNegate 127
    IAdd 128 FAdd 129 ISub 130 FSub 131 IMul 132 FMul 133 UDiv 134 FDiv 136 LogicalEqual 164
    LogicalNotEqual 165 LogicalOr 166 LogicalAnd 167 Select 169 IEqual 170 INotEqual 171
    ULessThan 176 SLessThan 177 ULessThanEqual 178 SLessThanEqual 179 FOrdEqual 180 FUnordNotEqual 183
    FOrdLessThan 184 FOrdLessThanEqual 188 ShiftRightLogical 194 ShiftRightArithmetic 195 ShiftLeftLogical 196
    BitwiseOr 197 BitwiseXor 198 BitwiseAnd 199 Not 200 ControlBarrier 224 MemoryBarrier 225 AtomicLoad 227
    AtomicStore 228 AtomicExchange 229 AtomicCompareExchange 230 AtomicIAdd 234 AtomicSMin 236 AtomicUMin 237
    AtomicSMax 238 AtomicUMax 239 AtomicAnd 240 AtomicOr 241 AtomicXor 242 Label 248 Branch 249
    BranchConditional 250 Return 253 SubgroupShuffleINTEL 5571 AtomicFAddEXT 6035
"""
_LIBRARY = """
    ceil 12 copysign 13 fabs 23 floor 25 fma 26 rint 53 rsqrt 56 sqrt 61 trunc 66 s_add_sat 143 u_add_sat 144
    clz 151 s_mul_hi 160 popcount 166 u_mul_hi 203
"""
_OPERANDS = {
    "AddressingModel": "Physical64 2",
    "MemoryModel": "OpenCL 2",
    "ExecutionModel": "Kernel 6",
    "ExecutionMode": "LocalSize 17 ContractionOff 31 SubgroupSize 35",
    "Capability": "Addresses 4 Kernel 6 Float64 10 Int64 11 Int64Atomics 12 Int16 22 Int8 39 "
    "SubgroupDispatch 58 SubgroupShuffleINTEL 5568 AtomicFloat32AddEXT 6033",
    "StorageClass": "Input 1 Workgroup 4 CrossWorkgroup 5 Function 7",
    "Decoration": "BuiltIn 11 Constant 22 SaturatedConversion 28 FuncParamAttr 38 Alignment 44 "
    "NoSignedWrap 4469",
    "BuiltIn": "NumWorkgroups 24 WorkgroupSize 25 WorkgroupId 26 LocalInvocationId 27 GlobalInvocationId 28",
    "FunctionParameterAttribute": "NoAlias 4 NoWrite 6",
    "FunctionControl": "None 0",
    "MemoryAccess": "Volatile 1 Aligned 2",
    "MemorySemantics": "Relaxed 0 SequentiallyConsistent 16 WorkgroupMemory 256 CrossWorkgroupMemory 512",
    "Scope": "CrossDevice 0 Device 1 Workgroup 2",
}
_MAGIC = 0x07230203


def _pairs(text: str) -> dict[str, int]:
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


OPCODES, LIBRARY = _pairs(_OPCODES), _pairs(_LIBRARY)
OPERANDS = {kind: _pairs(text) for kind, text in _OPERANDS.items()}


class Id(int):
    def __str__(self) -> str:
        return f"%{self:d}"


class Named(NamedTuple):
    """An operand that the specification has a name for."""

    name: str
    number: int


Operand: TypeAlias = int | str | Named


def named(kind: str, *names: str) -> Named:
    """Several names are the bits of a mask."""
    return Named("|".join(names), sum(OPERANDS[kind][name] for name in names))


class Section(IntEnum):
    """In the order that a module must have."""

    CAPABILITIES = 0
    EXTENSIONS = 1
    HEAD = 2
    DECORATIONS = 3
    GLOBALS = 4
    ENTRY = 5  # the function, up to its variables
    CODE = 6


class Module:
    def __init__(self) -> None:
        self._sections: list[list[tuple[str, tuple[Operand, ...]]]] = [[] for _ in Section]
        self._ids = itertools.count(1)
        self._once: dict[object, Id] = {}

    def new_id(self) -> Id:
        return Id(next(self._ids))

    def add(self, section: Section, op: str, *operands: Operand) -> None:
        self._sections[section].append((op, operands))

    def result(self, section: Section, op: str, type: Id | None, *operands: Operand) -> Id:
        id = self.new_id()
        self.add(section, op, *((type, id) if type else (id,)), *operands)
        return id

    def shared(self, op: str, type: Id | None, *operands: Operand) -> Id:
        """A type or a constant, each of which stands once."""
        key = op, type, operands
        if key not in self._once:
            self._once[key] = self.result(Section.GLOBALS, op, type, *operands)
        return self._once[key]

    def require(self, capability: str = "", extension: str = "") -> None:
        if capability:
            self._declare(Section.CAPABILITIES, "Capability", named("Capability", capability))
        if extension:
            self._declare(Section.EXTENSIONS, "Extension", extension)

    def _declare(self, section: Section, op: str, operand: Operand) -> None:
        if (op, (operand,)) not in self._sections[section]:
            self.add(section, op, operand)

    def decorate(self, id: Id, decoration: str, *operands: Operand) -> None:
        self.add(Section.DECORATIONS, "Decorate", id, named("Decoration", decoration), *operands)

    def binary(self) -> bytes:
        """Version 1.1, the first that can ask for a size of sub-group."""
        words = array("I", [_MAGIC, 0x10100, 0, self.new_id(), 0])
        for op, operands in itertools.chain(*self._sections):
            rest = [word for operand in operands for word in _words(operand)]
            words.extend([len(rest) + 1 << 16 | OPCODES[op], *rest])
        return words.tobytes()

    def text(self) -> str:
        lines = (
            " ".join([f"Op{op}", *(o.name if isinstance(o, Named) else str(o) for o in operands)])
            for op, operands in itertools.chain(*self._sections)
        )
        return "\n".join(lines)


def _words(operand: Operand) -> Iterator[int]:
    if isinstance(operand, str):
        yield from array("I", operand.encode() + bytes(4 - len(operand) % 4))
    else:
        yield operand.number if isinstance(operand, Named) else operand

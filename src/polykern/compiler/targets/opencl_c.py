"""The OpenCL target: OpenCL C 1.2, which every driver builds. `Plan` describes the entry's interface."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from polykern.compiler import ir
from polykern.compiler.analysis.counted_loops import is_worth_unrolling
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.nodes import has_loops, operands_of
from polykern.compiler.ir.operations import ATOMICS, NEXT_ITEM, NO_WRAP
from polykern.compiler.ir.types import UNSIGNED
from polykern.compiler.plan import Passed, Target
from polykern.compiler.targets import portable
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.targets.portable.entry import ENTRY, Entry, is_for_faults
from polykern.language.groups import SUBGROUP_SIZE
from polykern.spec import ImageFormat, Passing

FORMAT = ImageFormat.OPENCL_C
settings = portable.settings

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_WRAPPING = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}", "shift_left": "{} << {}"}
_FORMS = {
    **_WRAPPING,
    "divide": "{} / {}",
    "quotient": "{} / {}",
    "shift_right": "{} >> {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "select": "{} ? {} : {}",
    "abs": "fabs({})",
    "mulhi": "mul_hi({}, {})",
    "saturating_add": "add_sat({}, {})",
    "fma": "fma({}, {}, {})",
    "copysign": "copysign({}, {})",
    **{op: op + "({})" for op in ("popcount", "clz", "sqrt", "rsqrt", "floor", "ceil", "trunc", "rint")},
    "shuffle": "intel_sub_group_shuffle({}, {})",
    "barrier": "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)",
}
_ATOMICS = {
    "atomic_load": "or",
    "atomic_store": "xchg",
    "atomic_exchange": "xchg",
    "atomic_cas": "cmpxchg",
}
_PLACES = {
    "global_id": "get_global_id",
    "local_id": "get_local_id",
    "group_id": "get_group_id",
    "group_count": "get_num_groups",
    "group_size": "get_local_size",
}
_SPACES = {"argument": "global", "table": "global", "local": "local", "private": "private"}
# Version 1.2 has a fence only for the group, and these two vendors take it at its word.
_FENCE = """\
#if defined(__NV_CL_C_VERSION)
#define FENCE(nvidia, amd) asm volatile("membar." nvidia ";" ::: "memory")
#elif defined(__AMDGCN__)
#define FENCE(nvidia, amd) __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, amd)
#else
#define FENCE(nvidia, amd) mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif"""

# There the library's fma is a call, which is slow in a loop that lanes leave. Its optimizer of loops reorders
# sums of floats, misplaces stores and crashes, so loops are hidden from it unless work-items run in vectors.
_FOR_INTELS_CPUS = """\
#ifdef cl_intel_vec_len_hint
#define fma(a, b, c) (sizeof(a) == 4 ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c))
#define LOOP {loop}
#define EACH_ITEM _Pragma("nounroll") for (;;)
{hint}
#else
#define LOOP for (;;)
#define EACH_ITEM for (;;)
#endif"""
_NVIDIAS_SUM = (
    '({{ float old; asm volatile("atom.global.add.f32 %0, [%1], %2;"'
    ' : "=f"(old) : "l"({}), "f"({}) : "memory"); old; }})'
)
_HIDDEN_LOOP = 'for (;; ({ __asm__ volatile(""); }))'
_SCALAR_LOOP = '_Pragma("clang loop vectorize(disable)") for (;;)'


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    return portable.compile_with(_write, kernel, target, assumptions, ("argument",))


def _write(entry: Entry) -> tuple[Callable[[], bytes], Callable[[], str]]:
    source = _Writer(entry).source()
    return source.encode, lambda: source


def _type(type: ir.Type) -> str:
    if type.is_integer:
        return "u" * (not type.is_signed) + _INTEGERS[type.bits]
    return {ir.BOOL: "bool", ir.F32: "float", ir.F64: "double"}[type]


def _constant(type: ir.Type, number: float) -> str:
    if type.is_float and math.isfinite(number):
        return f"({float(number).hex()}{'f' * (type is ir.F32)})"
    if type.is_float:
        return f"as_{_type(type)}({_constant(UNSIGNED[type.bits], type.bits_of(number))})"
    return f"({_type(type)}){number}L" if abs(number) < 2**63 else f"({_type(type)}){number % 2**64}UL"


def _parameter_name(passing: Passing, word: int) -> str:
    return f"{passing.name.lower()}{word}"


class _Writer:
    """No name of the user's reaches the text."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._lines: list[str] = []
        self._indent = "  "
        self._names: dict[object, str] = {}
        self._extensions = {"cl_khr_fp64"} if self._has_float64() else set()

    def _has_float64(self) -> bool:
        statements = ir.walk(self._entry.kernel.body)
        values = (v for s in statements for v in (s, *operands_of(s)) if isinstance(v, ir.Value))
        return any(value.type is ir.F64 for value in values)

    def source(self) -> str:
        entry = self._entry
        for leaf in entry.leaves:
            self._define(leaf, self._leaf(leaf))
        for buffer in entry.buffers:
            self._declare(buffer)
        self._block(entry.kernel.body)
        head = [f"#pragma OPENCL EXTENSION {name} : enable" for name in sorted(self._extensions)]
        head += ["#pragma OPENCL FP_CONTRACT OFF", *[_FENCE] * ("fence" in entry.operations)]
        shared = dict.fromkeys(_type(buffer.type) for buffer in entry.buffers if self._may_alias(buffer))
        head += (f"typedef {type} __attribute__((may_alias)) any_{type};" for type in shared)
        if entry.vector_width is not None:
            hint = f"__attribute__((intel_vec_len_hint({entry.vector_width})))"
            loop = _HIDDEN_LOOP if entry.vector_width == 1 else _SCALAR_LOOP
            head.append(_FOR_INTELS_CPUS.format(loop=loop, hint=hint))
        if entry.group_shape:
            head.append(f"__attribute__((reqd_work_group_size{entry.group_shape}))")
        if "shuffle" in entry.operations:
            head.append(f"__attribute__((intel_reqd_sub_group_size({SUBGROUP_SIZE})))")
        head.append(f"kernel void {ENTRY}({', '.join(map(self._parameter, entry.parameters))}) {{")
        return "\n".join([*head, *self._lines, "}\n"])

    # Declarations

    def _parameter(self, passed: Passed) -> str:
        name, entry = _parameter_name(passed.passing, passed.word), self._entry
        if passed.passing in (Passing.OFFSET, Passing.INTEGER):
            return f"ulong {name}"
        is_table = passed.passing is Passing.TABLE
        constness = "const " * (is_table or passed.word not in entry.written)
        return f"global {constness}char *{'restrict ' * (is_table or passed.word in entry.unaliased)}{name}"

    def _may_alias(self, buffer: ir.Buffer) -> bool:
        """Whether its memory may also be reached as another type."""
        return buffer.words is not None and buffer.words.address not in self._entry.unaliased

    def _declare(self, buffer: ir.Buffer) -> None:
        name, type = self._name(buffer, "memory"), "any_" * self._may_alias(buffer) + _type(buffer.type)
        if buffer.space in ("local", "private"):
            self._line(
                f"{buffer.space} {type} {name}[{self._entry.length(buffer)}] __attribute__((aligned(16)));"
            )
            return
        if buffer.words:
            start = _parameter_name(Passing.POINTER, word := buffer.words.address)
            start += f" + {_parameter_name(Passing.OFFSET, word)}" * (word in self._entry.with_offset)
        else:
            start = f"{_parameter_name(Passing.TABLE, 0)} + {self._entry.table_offsets[buffer]}"
        pointer = f"global {'volatile ' * is_for_faults(buffer)}{type} *"
        self._line(f"{pointer}{name} = ({pointer})({start});")

    def _leaf(self, leaf: ir.Value) -> str:
        if leaf.op == "word":
            return _parameter_name(Passing.INTEGER, leaf.data.number)
        return f"{_PLACES[leaf.op]}({self._entry.axis(leaf)})"

    # Statements

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _name(self, thing: object, prefix: str) -> str:
        return self._names.setdefault(thing, f"{prefix}{len(self._names)}")

    def _value(self, value: ir.Value) -> str:
        return _constant(value.type, value.data) if value.op == "constant" else self._name(value, "v")

    def _define(self, value: ir.Value, expression: str) -> None:
        result = "" if value.type is ir.VOID else f"{_type(value.type)} {self._value(value)} = "
        self._line(f"{result}{expression};")

    def _nested(self, opening: str, block: ir.Block, loop: ir.Loop | None = None) -> None:
        self._line(opening + "{")
        self._indent += "  "
        for parameter in loop.parameters if loop else ():
            self._define(parameter, f"next_{self._value(parameter)}")
        self._block(block)
        if loop and not ir.terminates(block):
            self._give(loop.parameters, loop.following, "next_")
        self._indent = self._indent[2:]
        self._line("}")

    def _opening(self, loop: ir.Loop) -> str:
        if self._entry.vector_width is None:
            return '_Pragma("unroll 4") ' * is_worth_unrolling(loop) + "for (;;) "
        is_innermost = any(value.data is NEXT_ITEM for value in loop.following) and not has_loops(loop.body)
        return "EACH_ITEM " if is_innermost else "LOOP "

    def _give(self, merges: Sequence[ir.Value], values: Sequence[ir.Value], prefix: str = "") -> None:
        for merge, value in zip(merges, values, strict=True):
            self._line(f"{prefix}{self._value(merge)} = {self._value(value)};")

    def _block(self, block: ir.Block) -> None:
        """Only what must be is nested, since compilers limit the depth of braces."""
        for statement in block:
            match statement:
                case ir.Value():
                    self._define(statement, self._expression(statement))
                case ir.If():
                    self._nested(f"if ({self._value(statement.condition)}) ", statement.then)
                    if statement.otherwise:
                        self._nested("else ", statement.otherwise)
                case ir.Scope():
                    for result in statement.results:
                        self._line(f"{_type(result.type)} {self._value(result)};")
                    self._block(statement.body)
                    self._line(f"{self._name(statement, 'end')}:;")
                case ir.Loop():
                    for parameter, first in zip(statement.parameters, statement.initial, strict=True):
                        self._line(
                            f"{_type(first.type)} next_{self._value(parameter)} = {self._value(first)};"
                        )
                    self._nested(self._opening(statement), statement.body, statement)
                case ir.Jump():
                    self._give(statement.scope.results, statement.values)
                    self._line(f"goto {self._name(statement.scope, 'end')};")

    # Instructions

    def _expression(self, value: ir.Value) -> str:
        op, type, args = value.op, value.type, list(map(self._value, value.args))
        if op in ATOMICS:
            return self._atomic(value, *args)
        match op:
            case "load" | "store":
                return " = ".join([f"{self._names[value.data]}[{args[0]}]", *args[1:]])
            case "fence":
                return 'FENCE("sys", "")' if value.data else 'FENCE("gl", "agent")'
            case "bitcast":
                return f"as_{_type(type)}({args[0]})"
            case "cast" if value.args[0].type.is_float and type.is_integer:
                return f"convert_{_type(type)}_sat({args[0]})"
            case "not" if type is ir.BOOL:
                return f"!{args[0]}"
            case "cast" | "to_integer":
                return f"({_type(type)}){args[0]}"
        if op in _WRAPPING and type.is_integer and value.data is not NO_WRAP:  # as signed ones may not
            args = [f"({'ulong' if type.bits == 64 else 'uint'}){arg}" for arg in args]
        return _FORMS[op].format(*args)

    def _atomic(self, value: ir.Value, offset: str, *operands: str) -> str:
        type, buffer = value.args[-1].type if operands else value.type, value.data
        if type.is_float:
            return _NVIDIAS_SUM.format(f"{self._names[buffer]} + {offset}", *operands)
        if type.bits == 64:
            self._extensions |= {"cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics"}
        name = "atom_" if type.bits == 64 else "atomic_"
        name += _ATOMICS.get(value.op) or value.op.removeprefix("atomic_")
        address = f"(volatile {_SPACES[buffer.space]} {_type(type)} *)({self._names[buffer]} + {offset})"
        return f"{name}({', '.join([address, *(operands or [_constant(type, 0)])])})"

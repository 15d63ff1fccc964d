"""The Level Zero target: SPIR-V for kernels, written directly. `Plan` describes the entry's interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polykern.compiler import ir
from polykern.compiler.guards import Assumptions
from polykern.compiler.ir.operations import ATOMICS, NO_WRAP
from polykern.compiler.ir.types import UNSIGNED
from polykern.compiler.plan import Passed, Target
from polykern.compiler.targets import portable
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.targets.portable.entry import ENTRY, Entry, is_for_faults
from polykern.compiler.targets.spirv_module import LIBRARY, Id, Module, Named, Operand, Section, named
from polykern.language.groups import SUBGROUP_SIZE
from polykern.spec import ImageFormat, Passing

FORMAT = ImageFormat.SPIRV
settings = portable.settings

# For operands that are signed, unsigned, floats and bools. A name in lower case is OpenCL's library's.
_OPERATIONS = {
    "add": ("IAdd", "IAdd", "FAdd"),
    "sub": ("ISub", "ISub", "FSub"),
    "mul": ("IMul", "IMul", "FMul"),
    "neg": ("SNegate", "SNegate", "FNegate"),
    "quotient": ("", "UDiv"),
    "divide": ("", "", "FDiv"),
    "and": ("BitwiseAnd", "BitwiseAnd", "", "LogicalAnd"),
    "or": ("BitwiseOr", "BitwiseOr", "", "LogicalOr"),
    "xor": ("BitwiseXor", "BitwiseXor", "", "LogicalNotEqual"),
    "not": ("Not", "Not", "", "LogicalNotEqual"),
    "shift_left": ("ShiftLeftLogical",) * 2,
    "shift_right": ("ShiftRightArithmetic", "ShiftRightLogical"),
    "eq": ("IEqual", "IEqual", "FOrdEqual", "LogicalEqual"),
    "ne": ("INotEqual", "INotEqual", "FUnordNotEqual", "LogicalNotEqual"),
    "lt": ("SLessThan", "ULessThan", "FOrdLessThan"),
    "le": ("SLessThanEqual", "ULessThanEqual", "FOrdLessThanEqual"),
    "select": ("Select",) * 4,
    "shuffle": ("", "SubgroupShuffleINTEL"),
    "abs": ("", "", "fabs"),
    "mulhi": ("s_mul_hi", "u_mul_hi"),
    "saturating_add": ("s_add_sat", "u_add_sat"),
    **{op: (op, op) for op in ("popcount", "clz")},
    **{op: ("", "", op) for op in ("sqrt", "rsqrt", "fma", "copysign", "floor", "ceil", "trunc", "rint")},
    "atomic_add": ("AtomicIAdd", "AtomicIAdd", "AtomicFAddEXT"),
    "atomic_min": ("AtomicSMin", "AtomicUMin"),
    "atomic_max": ("AtomicSMax", "AtomicUMax"),
    "atomic_cas": ("AtomicCompareExchange",) * 2,
    **{
        f"atomic_{op}": (f"Atomic{op.title()}",) * 2
        for op in ("and", "or", "xor", "exchange", "load", "store")
    },
}
_PLACES = {
    "global_id": "GlobalInvocationId",
    "local_id": "LocalInvocationId",
    "group_id": "WorkgroupId",
    "group_count": "NumWorkgroups",
    "group_size": "WorkgroupSize",
}
_STORAGE = {
    "argument": "CrossWorkgroup",
    "table": "CrossWorkgroup",
    "local": "Workgroup",
    "private": "Function",
}
_ALL_MEMORY = named("MemorySemantics", "SequentiallyConsistent", "WorkgroupMemory", "CrossWorkgroupMemory")
_BYTE = UNSIGNED[8]


def compile(kernel: ir.Kernel, target: Target, assumptions: Assumptions) -> Compiled:
    return portable.compile_with(_write, kernel, target, assumptions, ("argument", "local"))


def _write(entry: Entry) -> tuple[Callable[[], bytes], Callable[[], str]]:
    module = _Writer(entry).module
    return module.binary, module.text


def _operation(op: str, type: ir.Type) -> str:
    return _OPERATIONS[op]["iufb".index(type.kind)]


class _Writer:
    """Merges become variables, which the driver turns into phis."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.module = module = Module()
        self._ids: dict[object, Id] = {}  # of values, buffers, parameters, built-ins and the ends of scopes
        self._variables: dict[ir.Value, Id] = {}
        self._inputs: dict[str, Id] = {}
        for capability in "Addresses", "Kernel":
            module.require(capability)
        self._library = module.result(Section.HEAD, "ExtInstImport", None, "OpenCL.std")
        models = named("AddressingModel", "Physical64"), named("MemoryModel", "OpenCL")
        module.add(Section.HEAD, "MemoryModel", *models)

        function = self._begin()
        self._ids |= {leaf: self._leaf(leaf) for leaf in entry.leaves}
        self._ids |= {buffer: self._memory(buffer) for buffer in entry.buffers}
        self._block(entry.kernel.body)
        if not ir.terminates(entry.kernel.body):
            self._do("Return")
        self._do("FunctionEnd")

        kind = named("ExecutionModel", "Kernel")
        module.add(Section.HEAD, "EntryPoint", kind, function, ENTRY, *self._inputs.values())
        modes: dict[str, Sequence[int]] = {"ContractionOff": ()}
        if entry.group_shape:
            modes["LocalSize"] = entry.group_shape
        if "shuffle" in entry.operations:
            module.require("SubgroupDispatch")
            module.require("SubgroupShuffleINTEL", "SPV_INTEL_subgroups")
            modes["SubgroupSize"] = (SUBGROUP_SIZE,)
        for mode, operands in modes.items():
            module.add(Section.HEAD, "ExecutionMode", function, named("ExecutionMode", mode), *operands)

    # Types and constants

    def _type(self, type: ir.Type) -> Id:
        """A kernel's integers have no sign."""
        if type is ir.BOOL:
            return self.module.shared("TypeBool", None)
        if type.bits != 32:
            self.module.require(f"{'Float' if type.is_float else 'Int'}{type.bits}")
        if type.is_float:
            return self.module.shared("TypeFloat", None, type.bits)
        return self.module.shared("TypeInt", None, type.bits, 0)

    def _pointer(self, storage: str, pointee: Id) -> Id:
        return self.module.shared("TypePointer", None, named("StorageClass", storage), pointee)

    def _constant(self, type: ir.Type, number: float) -> Id:
        if type is ir.BOOL:
            return self.module.shared("ConstantTrue" if number else "ConstantFalse", self._type(type))
        bits = type.bits_of(number)
        return self.module.shared(
            "Constant", self._type(type), *divmod(bits, 1 << 32)[::-1][: -(-type.bits // 32)]
        )

    def _scope(self, name: str) -> Id:
        return self._constant(ir.U32, named("Scope", name).number)

    def _value(self, value: ir.Value) -> Id:
        return self._constant(value.type, value.data) if value.op == "constant" else self._ids[value]

    def _do(self, op: str, *operands: Operand) -> None:
        self.module.add(Section.CODE, op, *operands)

    def _compute(self, op: str, type: Id, *operands: Operand) -> Id:
        return self.module.result(Section.CODE, op, type, *operands)

    # Declarations

    def _begin(self) -> Id:
        module, entry = self.module, self._entry
        void, types = module.shared("TypeVoid", None), list(map(self._parameter_type, entry.parameters))
        signature = module.shared("TypeFunction", None, void, *types)
        function = module.result(Section.ENTRY, "Function", void, named("FunctionControl", "None"), signature)
        for (passing, word, *_), type in zip(entry.parameters, types, strict=True):
            self._ids[passing, word] = id = module.result(Section.ENTRY, "FunctionParameter", type)
            is_table, is_array = passing is Passing.TABLE, passing is Passing.POINTER
            for attribute, holds in (
                ("NoAlias", word in entry.unaliased),
                ("NoWrite", word not in entry.written),
            ):
                if is_table or (is_array and holds):
                    module.decorate(id, "FuncParamAttr", named("FunctionParameterAttribute", attribute))
        module.result(Section.ENTRY, "Label", None)
        return function

    def _parameter_type(self, passed: Passed) -> Id:
        if passed.passing in (Passing.OFFSET, Passing.INTEGER):
            return self._type(ir.U64)
        return self._pointer("CrossWorkgroup", self._type(_BYTE))

    def _variable(self, storage: str, type: Id) -> Id:
        section = Section.ENTRY if storage == "Function" else Section.GLOBALS
        pointer = self._pointer(storage, type)
        return self.module.result(section, "Variable", pointer, named("StorageClass", storage))

    def _built_in(self, name: str, axis: int) -> Id:
        size = self._type(ir.U64)
        triple = self.module.shared("TypeVector", None, size, 3)
        if name not in self._inputs:
            self._inputs[name] = self._variable("Input", triple)
            self.module.decorate(self._inputs[name], "BuiltIn", named("BuiltIn", name))
            self.module.decorate(self._inputs[name], "Constant")
        return self._compute(
            "CompositeExtract", size, self._compute("Load", triple, self._inputs[name]), axis
        )

    def _leaf(self, leaf: ir.Value) -> Id:
        if leaf.op == "word":
            return self._ids[Passing.INTEGER, leaf.data.number]
        return self._built_in(_PLACES[leaf.op], self._entry.axis(leaf))

    def _memory(self, buffer: ir.Buffer) -> Id:
        """A pointer to a local or private array, or to another buffer's first element."""
        storage, element = _STORAGE[buffer.space], self._type(buffer.type)
        if buffer.space in ("local", "private"):
            length = self._constant(ir.U64, self._entry.length(buffer))
            start = self._variable(storage, self.module.shared("TypeArray", None, element, length))
            self.module.decorate(start, "Alignment", 16)
            return start
        if buffer.words:
            base = self._ids[Passing.POINTER, word := buffer.words.address]
            offset = self._ids.get((Passing.OFFSET, word)) or self._constant(ir.U64, 0)
        else:
            base = self._ids[Passing.TABLE, 0]
            offset = self._constant(ir.U64, self._entry.table_offsets[buffer])
        start = self._compute(
            "InBoundsPtrAccessChain", self._pointer(storage, self._type(_BYTE)), base, offset
        )
        return self._compute("Bitcast", self._pointer(storage, element), start)

    # Control flow

    def _give(self, merges: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        for merge, value in zip(merges, values, strict=True):
            if merge not in self._variables:
                self._variables[merge] = self._variable("Function", self._type(merge.type))
            self._do("Store", self._variables[merge], self._value(value))

    def _start(self, label: Id, merges: Sequence[ir.Value]) -> None:
        self._do("Label", label)
        self._ids |= {m: self._compute("Load", self._type(m.type), self._variables[m]) for m in merges}

    def _block(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Value():
                    self._instruction(statement)
                case ir.If():
                    self._if(statement)
                case ir.Scope():
                    self._ids[statement] = self.module.new_id()
                    self._block(statement.body)
                    self._start(self._ids[statement], statement.results)
                case ir.Loop():
                    self._loop(statement)
                case ir.Jump():
                    self._give(statement.scope.results, statement.values)
                    self._do("Branch", self._ids[statement.scope])

    def _if(self, statement: ir.If) -> None:
        end, arms = self.module.new_id(), (statement.then, statement.otherwise)
        labels = [self.module.new_id() if arm else end for arm in arms]
        self._do("BranchConditional", self._value(statement.condition), *labels)
        for label, arm in zip(labels, arms, strict=True):
            if arm:
                self._do("Label", label)
                self._block(arm)
                if not ir.terminates(arm):
                    self._do("Branch", end)
        if not ir.terminates([statement]):
            self._do("Label", end)

    def _loop(self, loop: ir.Loop) -> None:
        head = self.module.new_id()
        self._give(loop.parameters, loop.initial)
        self._do("Branch", head)
        self._start(head, loop.parameters)
        self._block(loop.body)
        if not ir.terminates(loop.body):
            self._give(loop.parameters, loop.following)
            self._do("Branch", head)

    # Instructions

    def _instruction(self, value: ir.Value) -> None:
        args, all_memory = list(map(self._value, value.args)), self._constant(ir.U32, _ALL_MEMORY.number)
        if value.op == "barrier":
            self._do("ControlBarrier", self._scope("Workgroup"), self._scope("Workgroup"), all_memory)
        elif value.op == "fence":
            self._do("MemoryBarrier", self._scope("CrossDevice" if value.data else "Device"), all_memory)
        elif isinstance(value.data, ir.Buffer):
            op, operands = self._access(value, *args)
            if value.type is ir.VOID:
                self._do(op, *operands)
            else:
                self._ids[value] = self._compute(op, self._type(value.type), *operands)
        elif value.op in ("cast", "to_integer", "bitcast"):
            self._ids[value] = self._convert(value, args[0])
        else:
            op, type = _operation(value.op, value.args[-1].type), self._type(value.type)
            if value.op == "not" and value.type is ir.BOOL:  # Intel's compiler of 2022 misreads LogicalNot.
                args.append(self._constant(ir.BOOL, True))
            head = (self._library, Named(op, LIBRARY[op])) if op in LIBRARY else ()
            self._ids[value] = self._compute("ExtInst" if head else op, type, *head, *args)
            if value.data is NO_WRAP:
                self.module.require(extension="SPV_KHR_no_integer_wrap_decoration")
                self.module.decorate(self._ids[value], "NoSignedWrap")

    def _convert(self, value: ir.Value, operand: Id) -> Id:
        source, target = value.args[0].type, value.type
        if self._type(source) == self._type(target):
            return operand
        sign = "S" if source.is_signed or (source.is_float and target.is_signed) else "U"
        forms = {(True, True): "FConvert", (True, False): "ConvertFTo{}", (False, True): "Convert{}ToF"}
        op = forms.get((source.is_float, target.is_float), "{}Convert").format(sign)
        result = self._compute("Bitcast" if value.op == "bitcast" else op, self._type(target), operand)
        if value.op == "cast" and source.is_float and target.is_integer:
            self.module.decorate(result, "SaturatedConversion")
        return result

    def _access(self, value: ir.Value, offset: Id, *operands: Id) -> tuple[str, Sequence[Operand]]:
        buffer, type = value.data, value.args[-1].type if operands else value.type
        own, wanted = (self._pointer(_STORAGE[buffer.space], self._type(t)) for t in (buffer.type, type))
        # Intel's vectorizer misplaces a private array's elements unless they are reached through its type.
        path = (self._constant(ir.U64, 0), offset) if buffer.space in ("local", "private") else (offset,)
        address = self._compute("InBoundsPtrAccessChain", own, self._ids[buffer], *path)
        if value.op not in ATOMICS:
            flags = named("MemoryAccess", *["Volatile"] * is_for_faults(buffer), "Aligned")
            return value.op.title(), (address, *operands, flags, type.bytes)
        if type.bits == 64:
            self.module.require("Int64Atomics")
        if type.is_float:
            self.module.require("AtomicFloat32AddEXT", "SPV_EXT_shader_atomic_float_add")
        address = address if own == wanted else self._compute("Bitcast", wanted, address)
        scope = self._scope("Workgroup" if buffer.space == "local" else "Device")
        relaxed = self._constant(ir.U32, named("MemorySemantics", "Relaxed").number)
        return _operation(value.op, type), (
            address,
            scope,
            *[relaxed] * max(len(operands), 1),
            *operands[::-1],
        )

"""The foreign program `add` as SPIR-V, which has no text form that a driver reads."""

from __future__ import annotations

from polykern.compiler.targets.spirv_module import Id, Module, Named, Operand, Section, named

_LINKAGE, _LINKAGE_ATTRIBUTES, _EXPORT = (
    Named("Linkage", 5),
    Named("LinkageAttributes", 41),
    Named("Export", 0),
)


def binary() -> bytes:
    module = Module()
    for capability in "Addresses", "Kernel", "Int64":
        module.require(capability)
    module.add(Section.CAPABILITIES, "Capability", _LINKAGE)
    void = module.shared("TypeVoid", None)
    int32, int64 = (module.shared("TypeInt", None, bits, 0) for bits in (32, 64))
    triple = module.shared("TypeVector", None, int64, 3)
    zero, one = (module.shared("Constant", int32, value) for value in (0, 1))
    everywhere, given = named("StorageClass", "CrossWorkgroup"), named("StorageClass", "Input")
    pointer = module.shared("TypePointer", None, everywhere, int32)
    count = module.shared("Variable", pointer, everywhere, zero)
    ids = module.shared("Variable", module.shared("TypePointer", None, given, triple), given)
    module.add(Section.DECORATIONS, "Decorate", count, _LINKAGE_ATTRIBUTES, "count", _EXPORT)
    module.decorate(ids, "BuiltIn", named("BuiltIn", "GlobalInvocationId"))

    def code(op: str, type: Id | None, *operands: Operand) -> Id:
        return module.result(Section.CODE, op, type, *operands)

    prototype = module.shared("TypeFunction", None, void, int32, pointer)
    add = code("Function", void, named("FunctionControl", "None"), prototype)
    value, x = code("FunctionParameter", int32), code("FunctionParameter", pointer)
    code("Label", None)
    element = code(
        "InBoundsPtrAccessChain", pointer, x, code("CompositeExtract", int64, code("Load", triple, ids), 0)
    )
    device = module.shared("Constant", int32, named("Scope", "Device").number)
    for place, amount in (element, value), (count, one):
        code("AtomicIAdd", int32, place, device, zero, amount)
    module.add(Section.CODE, "Return")
    module.add(Section.CODE, "FunctionEnd")
    models = named("AddressingModel", "Physical64"), named("MemoryModel", "OpenCL")
    module.add(Section.HEAD, "MemoryModel", *models)
    module.add(Section.HEAD, "EntryPoint", named("ExecutionModel", "Kernel"), add, "add", ids)
    return module.binary()

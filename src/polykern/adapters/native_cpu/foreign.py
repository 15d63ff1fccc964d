"""Foreign kernels on the CPU: a small generated entry calls `void kernel(begin, end, arguments...)`."""

from __future__ import annotations

import math

from polykern import store
from polykern.compiler.plan import Call, Passed, Plan
from polykern.errors import ArgumentValueError
from polykern.native import toolchain
from polykern.native.builder import F32, F64, I1, I8, I32, I64, PTR, VOID, Function, Module, Value, constant
from polykern.spec import MAX_RANK, Passing, Word

_ENTRY, _KERNEL = "polykern.entry", "polykern.kernel"


def wrapped(kernel: int, plan: Plan, most_local_bytes: int) -> tuple[toolchain.Library, Plan]:
    """Code that calls the function at an address as `Plan` says that a CPU image must, and its plan."""
    assert plan.call
    if plan.call.cooperative:
        raise ArgumentValueError("native_cpu has no cooperative launch: its groups do not all run at once")
    items = math.prod(plan.local_size or ())
    key = "foreign entry", plan.call, items, toolchain.host()
    if (image := store.read(*key)) is None:
        machine = toolchain.machine(*toolchain.host(), level=1)
        image = bytes(machine.emit_object(toolchain.optimized(_generate(plan.call, items), machine)))
        store.write(image, *key)
    is_local = any(passed.passing is Passing.LOCAL_MEMORY for passed in plan.call.arguments)
    plan = plan._replace(entry=_ENTRY, scratch_bytes=most_local_bytes if is_local else 0)
    return toolchain.Library(image, (), {_KERNEL: kernel}), plan


def _generate(call: Call, items_per_unit: int) -> Module:
    module = Module()
    f = module.function(f"{_ENTRY}_units", I64, [PTR])
    total = constant(I64, 1)
    for dimension in range(MAX_RANK):
        total = f.mul(total, f.load(I64, f.offset(f.parameters[0], Word.GLOBAL_SIZE + dimension, I64)))
    f.ret(f.binary("udiv", total, items_per_unit))

    f = module.function(_ENTRY, I32, [PTR, I64, I64, PTR])
    words, begin, end, context = f.parameters
    arguments = [
        _argument(f, passed, f.offset(words, passed.word, I64), context) for passed in call.arguments
    ]
    f.call(_KERNEL, VOID, f.mul(begin, items_per_unit), f.mul(end, items_per_unit), *arguments)
    f.ret(0)
    return module


def _argument(f: Function, passed: Passed, word: Value, context: Value) -> Value:
    """An integer's word is already extended, as C's conventions want a narrow one to be."""
    match passed.passing:
        case Passing.FLOAT:
            return f.load(F32 if passed.nbytes == 4 else F64, word)
        case Passing.LOCAL_MEMORY:
            return f.load(PTR, f.offset(context, 1, PTR))
        case Passing.BYTES:
            copy = f.allocate(I8, passed.nbytes, align=max(passed.alignment, 16))
            f.call("llvm.memcpy.p0.p0.i64", VOID, copy, word, constant(I64, passed.nbytes), constant(I1, 0))
            return copy
    return f.load(I64, word)

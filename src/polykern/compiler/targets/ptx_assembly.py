"""PTX instructions that LLVM has no name for."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.native.builder import F32, I1, I16, I32, VOID, Function, Type, Value

_REGISTERS = {I1: "b", I16: "h", I32: "r", F32: "f"}


def listed(first: int, count: int) -> str:
    """A vector of operands."""
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def shared_address(f: Function, address: Value) -> Value:
    return f.cast("ptrtoint", address, I32)


def assemble(
    f: Function,
    text: str,
    results: Sequence[Type] = (),
    operands: Sequence[Value] = (),
    *,
    uses_memory: bool = False,
    updates: bool = False,
) -> list[Value]:
    """`$n` stands for the results and then the operands. If it `updates`, they start in the same ones."""
    constraints = [f"={_REGISTERS[type]}" for type in results]
    constraints += (
        str(n) if updates and n < len(results) else _REGISTERS.get(operand.type, "l")
        for n, operand in enumerate(operands)
    )
    constraints += ["~{memory}"] * uses_memory
    type = Type("{" + ", ".join(t.text for t in results) + "}", 0, "") if results[1:] else [*results, VOID][0]
    call = f'asm sideeffect "{text}", "{",".join(constraints)}"({", ".join(map(str, operands))})'
    made = f.emit(type, f"call {type.text} {call} convergent nounwind")
    return (
        [f.member(made, n, each) for n, each in enumerate(results)] if results[1:] else [made][: len(results)]
    )

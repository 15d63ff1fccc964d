"""Atomic operations on one element, and running totals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from polykern.compiler import ir
from polykern.compiler.ir.idioms import identity
from polykern.compiler.ir.operations import COMBINING
from polykern.compiler.targets.llvm import operations
from polykern.native.builder import Function, Value, constant, vector


def combine(f: Function, op: str, type: ir.Type, first: Value, second: Value) -> Value:
    operand = ir.constant(type, 0)
    return operations.emit(f, ir.Value(op, type, (operand, operand)), [first, second])


def combine_lanes(f: Function, op: str, type: ir.Type, pieces: Sequence[Value]) -> Value:
    """All lanes of these vectors, or these scalars, as one scalar."""
    total = reduce(partial(combine, f, op, type), pieces)
    while (half := total.type.lanes // 2) > 0:
        total = combine(f, op, type, f.shuffle(total, range(half)), f.shuffle(total, range(half, 2 * half)))
    return f.extract(total, 0) if total.type.lanes else total


def neutral(op: str, type: ir.Type, lanes: int = 0) -> Value:
    return constant(vector(operations.type_of(type), lanes), identity(op, type).data)


def shared(f: Function, access: ir.Value, address: Value, operands: Sequence[Value], scope: str) -> Value:
    """An atomic operation on memory that the threads of an LLVM synchronization scope share."""
    name, type = access.op.removeprefix("atomic_"), access.type
    ordering = f'syncscope("{scope}") monotonic' if scope else "monotonic"
    if name == "load":
        return f.load(operations.type_of(type), address, ordering=ordering)
    if name == "store":
        f.store(operands[0], address, ordering=ordering)
        return operands[0]
    if name == "cas":
        return f.compare_exchange(address, operands[0], operands[1], ordering)
    prefix = "f" if type.is_float else "u" if name in ("min", "max") and not type.is_signed else ""
    return f.atomic("xchg" if name == "exchange" else prefix + name, address, operands[0], ordering)


def unshared(f: Function, access: ir.Value, address: Value, operands: Sequence[Value]) -> Value:
    """The same on memory that is one thread's own."""
    old = f.load(operands[0].type if operands else operations.type_of(access.type), address)
    if access.op in COMBINING:
        f.store(combine(f, COMBINING[access.op], access.type, old, operands[0]), address)
    elif access.op == "atomic_cas":
        f.store(f.select(f.compare("eq", old, operands[0]), operands[1], old), address)
    elif operands:
        f.store(operands[0], address)
    return old

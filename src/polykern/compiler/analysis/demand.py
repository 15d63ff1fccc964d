"""How many low bits of each value matter. A value of which none do is dead."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from polykern.compiler import ir
from polykern.compiler.ir.nodes import inputs_of_merges
from polykern.compiler.ir.operations import ACCESSES, OPERATIONS, WRAPPING, Effect
from polykern.compiler.plan import Site

EXACT = 65
"""All of a value matters, and so does whether it overflowed."""

RING = frozenset({"add", "sub", "mul", "neg", "not", "and", "or", "xor", *WRAPPING})
"""The operations whose low bits depend only on their operands' low bits."""


def demanded_bits(
    kernel: ir.Kernel,
    *,
    past_checks: bool = False,
    enough: Callable[[ir.Value], int] = lambda _: EXACT,
    results: Iterable[tuple[ir.Value, int]] = (),
) -> dict[ir.Value, int]:
    """With `past_checks`, an overflow check counts as needless wherever only low bits are used.
    Otherwise every one is needed, since what was folded away may have relied on it.

    `enough` says from how many low bits a value can be recovered. `results` are needed behind the code.
    """
    inputs = inputs_of_merges(kernel.body)
    demand: dict[ir.Value, int] = {}
    pending = list(results)
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.If):
            pending.append((statement.condition, EXACT))
        elif isinstance(statement, ir.Value):
            can_overflow = isinstance(statement.data, Site) and not past_checks
            if can_overflow or OPERATIONS[statement.op].effect is Effect.REQUIRED:
                pending.append((statement, EXACT))
    while pending:
        value, bits = pending.pop()
        if value.type.bits != 64 or value.type.is_float:
            bits = EXACT
        if value.serial and bits > demand.get(value, 0):
            demand[value] = bits
            bits = min(bits, enough(value))
            if value.op == "merge":
                pending += ((input, bits) for input in inputs.get(value, ()))
            else:
                pending += zip(value.args, _of_operands(kernel, value, bits, past_checks), strict=False)
    return demand


def _of_operands(kernel: ir.Kernel, value: ir.Value, bits: int, past_checks: bool) -> Iterable[int]:
    op, args = value.op, value.args
    last = args[-1].data if args and args[-1].op == "constant" else None
    if op in ACCESSES:
        return 32 if value.data in kernel.small else EXACT, EXACT, EXACT
    if op == "cast" and value.type.is_integer:
        return (min(bits, value.type.bits),)
    if value.type.is_integer and value.type.bits == 64:
        if op == "and" and last is not None and last >= 0:
            return (min(bits, last.bit_length()),)
        if op in RING and (past_checks or value.data is None):
            return bits, bits
        if op == "select":
            return EXACT, bits, bits
        if op == "shift_left":
            return bits, EXACT
        if op == "shift_right" and last is not None:
            return (min(bits + last % 64, EXACT),)
        if op == "checked" and past_checks and bits < EXACT:
            return (bits,)
    return [EXACT] * len(args)

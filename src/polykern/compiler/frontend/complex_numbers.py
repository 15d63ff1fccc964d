"""Operators and functions on complex numbers. The longer formulas are in `language.complex_maths`."""

from __future__ import annotations

from polykern.compiler import ir
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import COMPLEX
from polykern.compiler.frontend.numbers import Kind, any_kind_of, constant_of, parts_of, promote, unchecked
from polykern.compiler.frontend.values import Complex, Known, Number, Operand, Tuple, describe

FUNCTIONS = ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")
"""Those from one complex number to another, as NumPy and `cmath` both name them."""


def as_complex(context: Context, *operands: Operand) -> list[Complex]:
    """Any numbers, in the complex kind that they promote to."""
    kinds = [any_kind_of(context, operand) for operand in operands]
    kind = promote(context, [*kinds, Kind(COMPLEX[context.float_type], weak=True)])
    pairs = (parts_of(context, operand, kind.type) for operand in operands)
    return [Complex(real, imag, kind.weak) for real, imag in pairs]


def apply(context: Context, name: str, *numbers: Complex) -> Operand:
    """A function of `language.complex_maths`. It gives a number, or the two parts of one."""
    from polykern.language import complex_maths

    first = numbers[0]
    result = context.call(getattr(complex_maths, name), *numbers)
    if isinstance(result, Tuple):
        real, imag = (unchecked(context, part, first.real.type) for part in result.items)
        return Complex(real, imag, first.weak)
    return Kind(result.value.type, first.weak).number(result.value) if isinstance(result, Number) else result


def binary(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    first, second = as_complex(context, left, right)
    if op == "pow" and constant_of(right) == 2:
        op, second = "mul", first
    if op in ("truediv", "pow"):
        return apply(context, "divide" if op == "truediv" else "power", first, second)
    if op not in ("add", "sub", "mul"):
        context.fail(f"this operator does not apply to {describe(left)} and {describe(right)}")

    def combine(op: str, a: ir.Value, b: ir.Value) -> ir.Value:
        return context.builder.binary(op, a, b, context.fusable)

    (a, b, is_weak), (c, d, _) = first, second
    if op != "mul":
        return Complex(combine(op, a, c), combine(op, b, d), is_weak)
    real = combine("sub", combine("mul", a, c), combine("mul", b, d))
    return Complex(real, combine("add", combine("mul", a, d), combine("mul", b, c)), is_weak)


def unary(context: Context, op: str, operand: Operand) -> Operand:
    (number,), builder = as_complex(context, operand), context.builder
    if op == "abs":
        return apply(context, "magnitude", number)
    if op == "neg":
        return Complex(builder.unary("neg", number.real), builder.unary("neg", number.imag), number.weak)
    return number


def compare(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    if op not in ("eq", "ne"):
        context.fail("complex numbers have no order: compare abs(), .real or .imag of them")
    (first, second), builder = as_complex(context, left, right), context.builder
    equal = builder.and_(*(builder.compare("eq", a, b) for a, b in zip(first[:2], second[:2], strict=True)))
    return Kind(ir.BOOL, first.weak).number(equal if op == "eq" else builder.not_(equal))


def part(context: Context, operand: Operand, name: str) -> Operand:
    """`.real` or `.imag` of any number."""
    if isinstance(operand, Known):
        return Known(getattr(operand.object, name))
    if isinstance(operand, Complex):
        return Kind(operand.real.type, operand.weak).number(getattr(operand, name))
    kind = any_kind_of(context, operand)
    if kind.weak and not kind.type.is_float:
        is_bool, kind = kind.type is ir.BOOL, Kind(ir.I64, weak=True)
        operand = kind.number(unchecked(context, operand, ir.I64)) if is_bool else operand
    return operand if name == "real" else kind.number(*parts_of(context, Known(0), kind.type))


def conjugate(context: Context, operand: Operand) -> Operand:
    if isinstance(operand, Complex):
        return operand._replace(imag=context.builder.unary("neg", operand.imag))
    return Known(operand.object.conjugate()) if isinstance(operand, Known) else part(context, operand, "real")


def construct(context: Context, kind: Kind, real: Operand, imag: Operand | None) -> Operand:
    """`complex(real, imag)`, of a given kind."""
    parts = parts_of(context, real, kind.type)
    if imag is not None:
        parts = [unchecked(context, operand, parts[0].type) for operand in (real, imag)]
    return kind.number(*parts)

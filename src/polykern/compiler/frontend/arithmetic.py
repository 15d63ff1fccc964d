"""Python's unary and binary operators on numbers, named as in the `operator` module."""

from __future__ import annotations

import math
import operator
from functools import partial
from types import UnionType

from polykern.compiler import ir
from polykern.compiler.frontend import complex_numbers, large_integers, prelude, texts
from polykern.compiler.frontend.comparisons import is_small
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.dtypes import is_complex
from polykern.compiler.frontend.merging import choose
from polykern.compiler.frontend.numbers import (
    LARGE_INT,
    PYTHON_BOOL,
    PYTHON_INT,
    TOO_LARGE,
    Kind,
    any_kind_of,
    as_integer,
    as_large,
    constant_of,
    convert,
    fits,
    in_full,
    kind_of,
    promote,
    rounded,
    truth,
    unchecked,
)
from polykern.compiler.frontend.values import (
    Known,
    LargeInt,
    Narrow,
    Number,
    Operand,
    Tuple,
    describe,
    is_passed_record,
    is_string,
    weak,
)
from polykern.compiler.ir.types import SIGNED
from polykern.spec import FaultKind

_BITWISE = ("and", "or", "xor")
_MAX_CONSTANT_BITS = 1 << 16
_MAX_TUPLE_LENGTH = 1 << 12


def binary(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    if op == "or" and all(
        isinstance(o, Known) and isinstance(o.object, type | UnionType) for o in (left, right)
    ):
        return Known(operator.or_(left[0], right[0]))
    if is_string(left):
        return texts.binary(context, op, left, right)
    if isinstance(left, Tuple) or isinstance(right, Tuple):
        return _on_tuples(context, op, left, right)
    kinds = any_kind_of(context, left), any_kind_of(context, right)
    if (
        isinstance(left, Known)
        and isinstance(right, Known)
        and (folded := _fold(context, op, left.object, right.object))
    ):
        return folded
    kind = promote(context, kinds)
    if is_complex(kind.type):
        return complex_numbers.binary(context, op, left, right)
    if op == "truediv" and not kind.type.is_float:
        if kind.weak:
            return _divide_python_ints(context, left, right)
        kind = Kind(context.float_type)
    if kind.type is ir.BOOL:
        logical = op if op in _BITWISE else None if kind.weak else {"add": "or", "mul": "and"}.get(op)
        if logical:
            return kind.number(context.builder.binary(logical, truth(context, left), truth(context, right)))
        if op == "sub" and not kind.weak:
            context.fail("NumPy's bools cannot be subtracted: use ^, or convert one with int()")
        kind = PYTHON_INT if kind.weak else Kind(SIGNED[8])
    if op == "pow":
        return _power(context, kind, left, right)
    if kind.type.is_float:
        if op in (*_BITWISE, "lshift", "rshift"):
            context.fail(
                f"bit operations need integers of one kind, not {describe(left)} and {describe(right)}"
            )
        return rounded(
            context, _on_floats(context, op, *(convert(context, o, kind.type) for o in (left, right))), kind
        )
    if op in ("floordiv", "mod"):
        _require_divisor(context, right)
    if kind == PYTHON_INT:
        for product, other in [(left, right), (right, left)][: 1 + (op == "and")]:
            if _brings_down_a_product(context, op, product, other):
                return _bring_down(context, op, product, other)
    if kind.weak:
        result = _on_python_ints(context, op, left, right)
        large_integers.defer(
            context, op, result, (left, right), partial(_again_as_large, context, op, left, right)
        )
        return result
    return Number(
        _on_numpy_ints(context.builder, op, *(convert(context, o, kind.type) for o in (left, right)))
    )


def unary(context: Context, op: str, operand: Operand) -> Operand:
    """`op` is "pos", "neg", "invert" or "abs"."""
    if own := context.own_method(operand, f"__{op}__"):
        return own
    builder, kind = context.builder, any_kind_of(context, operand)
    if op == "invert" and kind.type.kind in "fc":
        context.fail(f"~ needs an integer, not {describe(operand)}")
    if isinstance(operand, Known):
        return Known(getattr(operator, op)(+operand.object if kind == PYTHON_BOOL else operand.object))
    if is_complex(kind.type):
        return complex_numbers.unary(context, op, operand)
    if isinstance(operand, Narrow):
        change, mask = {"pos": ("xor", 0), "neg": ("xor", 0x8000), "abs": ("and", 0x7FFF)}[op]
        return kind.number(builder.binary(change, operand.bits, mask))
    if isinstance(operand, LargeInt):
        if op == "abs":
            return LargeInt(
                large_integers.magnitude(builder, operand), large_integers.never_negative(builder, operand)
            )
        return operand if op == "pos" else binary(context, "sub", Known(-(op == "invert")), operand)
    if kind == Kind(ir.BOOL) and op in ("pos", "neg"):
        context.fail("a NumPy bool has no sign: use `not`, or convert it with int()")
    kind = PYTHON_INT if kind == PYTHON_BOOL else kind
    value = unchecked(context, operand, kind.type)
    if op == "pos" or (op == "abs" and kind.type.kind in "bu"):
        return kind.number(value)
    if kind == PYTHON_INT and op == "neg":
        return binary(context, "sub", Known(0), weak(value))
    result = builder.unary("not" if op == "invert" else op, value)
    if kind == PYTHON_INT and op == "abs":
        result = context.checked(result, builder.compare("gt", value, ir.I64.low), TOO_LARGE)
    return kind.number(result)


def maths(
    context: Context, name: str, *values: ir.Value, result: int = 0, type: ir.Type | None = None
) -> ir.Value:
    """A function of the maths library."""
    return context.builder.emit("maths", type or values[0].type, values, (name, result))


def _fold(context: Context, op: str, left: complex, right: complex) -> Known | None:
    """What Python gives, unless it raises: the kernel then faults, or follows IEEE, when it gets there."""
    if op in ("pow", "lshift", "mul") and isinstance(left, int) and isinstance(right, int):
        own = abs(left).bit_length() - 1
        bits = {"pow": right * own, "lshift": right + own, "mul": own + abs(right).bit_length()}[op]
        if left and bits > _MAX_CONSTANT_BITS:
            context.fail(f"this constant has more than {_MAX_CONSTANT_BITS} bits")
    try:
        result = getattr(operator, f"__{op}__")(left, right)
    except (ArithmeticError, ValueError, TypeError):
        return None
    is_real = not isinstance(left, complex) and not isinstance(right, complex)
    return None if is_real and isinstance(result, complex) else Known(result)


def _on_tuples(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    if own := context.own_method(left, f"__{op}__", right) or context.own_method(right, f"__r{op}__", left):
        return own
    if isinstance(right, Tuple) and not isinstance(left, Tuple) and op == "mul":
        left, right = right, left
    match op, left, right:
        case _ if is_passed_record(left) or is_passed_record(right):
            context.fail(f"this operator does not apply to {describe(left)} and {describe(right)}: index it")
        case "add", Tuple(first), Tuple(second) if len(first) + len(second) <= _MAX_TUPLE_LENGTH:
            return Tuple(first + second)
        case "mul", Tuple(items), Known(int() as times) if len(items) * times <= _MAX_TUPLE_LENGTH:
            return Tuple(items * times)
        case _:
            context.fail(
                f"this operator does not apply to {describe(left)} and {describe(right)}: tuples can only be "
                f"joined and repeated, up to {_MAX_TUPLE_LENGTH} items"
            )


def _require_divisor(context: Context, divisor: Operand) -> None:
    context.check(truth(context, divisor), FaultKind.ZERO_DIVISION, "integer division or modulo by zero")


def _divide_python_ints(context: Context, left: Operand, right: Operand) -> Operand:
    """Python rounds only the quotient. Ranges usually prove that the operands need no rounding."""
    _require_divisor(context, right)
    type, builder = context.float_type, context.builder

    def plainly() -> Operand:
        return weak(
            _on_floats(context, "truediv", unchecked(context, left, type), unchecked(context, right, type))
        )

    is_huge = any(isinstance(o, Known) and o is not _low_bits(context, o) for o in (left, right))
    if type is not ir.F64 or is_huge or context.options.fastmath:
        return plainly()
    exact = builder.and_(is_small(context, left, type), is_small(context, right, type))
    rare = builder.unary("rarely", builder.not_(exact))

    def exactly() -> Operand:
        return weak(large_integers.true_quotient(builder, as_large(context, left), as_large(context, right)))

    return choose(context, rare, exactly, plainly)


def _on_floats(context: Context, op: str, left: ir.Value, right: ir.Value) -> ir.Value:
    if op == "truediv":
        return context.builder.binary("divide", left, right, context.approximate)
    if op in ("floordiv", "mod"):
        result = context.call(
            prelude.floor_divide if op == "floordiv" else prelude.modulo, Number(left), Number(right)
        )
        return unchecked(context, result, left.type)
    return context.builder.binary(op, left, right, context.fusable)


def _on_numpy_ints(builder: ir.Builder, op: str, left: ir.Value, right: ir.Value) -> ir.Value:
    if op not in ("lshift", "rshift"):
        return builder.binary({"floordiv": "floor_divide", "mod": "modulo"}.get(op, op), left, right)
    # NumPy shifts every bit out when the amount is negative or too large.
    within = builder.compare("below", right, left.type.bits)
    if op == "rshift" and left.type.is_signed:
        return builder.binary("shift_right", left, builder.select(within, right, left.type.bits - 1))
    return builder.select(
        within, builder.binary("shift_left" if op == "lshift" else "shift_right", left, right), 0
    )


def _is_mask(op: str, divisor: int | None) -> bool:
    return op == "mod" and divisor is not None and divisor > 0 and divisor.bit_count() == 1


def _brings_down_a_product(context: Context, op: str, left: Operand, right: Operand) -> bool:
    """A constant mask or shift needs no help: the passes see that it uses only low bits."""
    known = constant_of(right)
    shrinks = known is None if op in ("and", "rshift") else op in ("floordiv", "mod")
    deferred = context.as_large.get(left.value) if isinstance(left, Number) else None
    return shrinks and bool(deferred and deferred.is_wide) and not _is_mask(op, known)


def _bring_down(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    """In `a * b % m` or `a * b & mask`, the product may reach 2**64 - 1."""
    assert isinstance(left, Number)
    small, product = large_integers.when_small(context, left.value)

    def in_64_bits() -> Operand:
        result = _on_python_ints(context, op, as_large(context, left), right)
        low = unchecked(context, result, ir.I64)
        return weak(context.checked(low, fits(context, result, ir.I64), TOO_LARGE))

    return choose(context, small, lambda: _on_python_ints(context, op, weak(product()), right), in_64_bits)


def _on_python_ints(context: Context, op: str, left: Operand, right: Operand) -> Operand:
    builder, known = context.builder, constant_of(right)
    if _is_mask(op, known):
        return binary(context, "and", left, Known(known - 1))
    if op == "and" and isinstance(left, Number) and known is not None and known >= 0:
        value, count = context.low_bits.get(left.value, (left.value, 64))
        left = Number(value, weak=True) if left.weak and known.bit_length() <= count else left
    elif op == "rshift" and known is not None and known >= 32:
        left = in_full(context, left)
    if op in ("add", "sub", "mul", "lshift", *_BITWISE):
        left, right = _low_bits(context, left), right if op == "lshift" else _low_bits(context, right)
    if op in ("lshift", "rshift"):
        amount = as_integer(context, right, "a shift count")
        context.check(builder.compare("ge", amount, 0), FaultKind.VALUE, "negative shift count ", amount)
        return (_shift_left if op == "lshift" else _shift_right)(context, left, amount)
    if LARGE_INT in (kind_of(context, left), kind_of(context, right)):
        return _on_large_ints(context, op, as_large(context, left), as_large(context, right))
    first, second = unchecked(context, left, ir.I64), unchecked(context, right, ir.I64)
    if op in ("add", "sub", "mul"):
        return weak(
            builder.binary(f"exact_{op}", first, second, context.site(FaultKind.OVERFLOW, TOO_LARGE)[0])
        )
    result = _on_numpy_ints(builder, op, first, second)
    if op == "floordiv":
        holds = builder.or_(builder.compare("gt", first, ir.I64.low), builder.compare("ne", second, -1))
        result = context.checked(result, holds, TOO_LARGE)
    return weak(result)


def _again_as_large(context: Context, op: str, left: Operand, right: Operand) -> LargeInt:
    return as_large(context, _on_python_ints(context, op, as_large(context, _low_bits(context, left)), right))


def _low_bits(context: Context, operand: Operand) -> Operand:
    """A constant past 64 bits overflows only where more than its low bits matter."""
    if isinstance(operand, Known) and not ir.I64.low <= operand.object <= ir.U64.high:
        return weak(context.checked(ir.constant(ir.I64, operand.object), ir.FALSE, TOO_LARGE))
    return operand


def _on_large_ints(context: Context, op: str, left: LargeInt, right: LargeInt) -> Operand:
    if op in _BITWISE:
        return large_integers.bitwise(context, op, left, right)
    if op in ("floordiv", "mod"):
        return large_integers.divide(context, left, right)[op == "mod"]
    if op == "mul":
        return large_integers.multiply(context, left, right)
    return large_integers.add_or_subtract(context, op, left, right)


def _shift_left(context: Context, number: Operand, amount: ir.Value) -> Operand:
    builder = context.builder
    if amount.op == "constant" and amount.data < 64:
        return binary(context, "mul", number, Known(1 << amount.data))
    if kind_of(context, number) == LARGE_INT:
        large = as_large(context, number)
        return large_integers.multiply(context, large, large_integers.power_of_two(context, amount, large))
    factor = builder.select(builder.compare("lt", amount, 64), builder.binary("shift_left", 1, amount), 0)
    holds = builder.or_(builder.compare("lt", amount, 63), builder.not_(truth(context, number)))
    return binary(context, "mul", number, weak(context.checked(factor, holds, TOO_LARGE)))


def _shift_right(context: Context, number: Operand, amount: ir.Value) -> Operand:
    if kind_of(context, number) == LARGE_INT:
        return large_integers.shift_right(context, as_large(context, number), amount)
    builder, value = context.builder, unchecked(context, number, ir.I64)
    if amount.op == "constant" and amount.data > 63:  # A shift by 63 would not ask whether it has overflowed.
        return weak(builder.unary("neg", builder.cast(builder.compare("lt", value, 0), ir.I64)))
    return weak(builder.binary("shift_right", value, builder.binary("min", amount, 63)))


def _power(context: Context, kind: Kind, base: Operand, exponent: Operand) -> Operand:
    known = constant_of(exponent)
    if kind.weak and not kind.type.is_float and known is not None and known < 0:
        _require_divisor(context, base)
        kind = Kind(context.float_type, weak=True)
    if kind.type.is_float:
        return rounded(
            context, float_power(context, *(convert(context, o, kind.type) for o in (base, exponent))), kind
        )
    if kind.weak:
        base = unary(context, "pos", base)
    else:
        base, exponent = (Number(convert(context, operand, kind.type)) for operand in (base, exponent))
    if known is not None and known >= 0:
        return (
            _repeated_product(context, base, int(known)) if known else kind.number(ir.constant(kind.type, 1))
        )
    if kind_of(context, exponent).type.is_signed:
        count = as_integer(context, exponent, "an exponent")
        message = "an integer cannot be raised to the negative power ", count, ": make the base a float"
        context.check(context.builder.compare("ge", count, 0), FaultKind.VALUE, *message)
    if constant_of(base) == 2:
        return binary(context, "lshift", Known(1), exponent)
    return context.call(prelude.integer_power, base, exponent)


def _repeated_product(context: Context, base: Operand, count: int) -> Operand:
    result = base
    for bit in f"{count:b}"[1:]:
        result = binary(context, "mul", result, result)
        if bit == "1":
            result = binary(context, "mul", result, base)
    return result


def float_power(context: Context, base: ir.Value, exponent: ir.Value) -> ir.Value:
    """`pow`, by a few correctly rounded steps for the usual constant exponents."""
    builder = context.builder
    known = exponent.data if exponent.op == "constant" else None
    if known == 0:
        return ir.constant(base.type, 1)
    if known in (1, 2, 3, 4, -1, -2):
        factor = base if known > 0 else builder.binary("divide", 1, base, context.approximate)
        return unchecked(context, _repeated_product(context, Number(factor), int(abs(known))), base.type)
    if known not in (0.5, -0.5, 1.5, -1.5):
        return maths(context, "pow", base, exponent)
    # Unlike a square root, pow treats -0 as +0, and -inf as +inf.
    size = builder.unary("abs", base)
    root = builder.unary("abs", (square_root if known > 0 else inverse_square_root)(context, base))
    root = builder.select(builder.compare("eq", base, -math.inf), math.inf if known > 0 else 0, root)
    if abs(known) == 0.5:
        return root
    return (
        builder.binary("mul", root, size)
        if known > 0
        else builder.binary("divide", root, size, context.approximate)
    )


def square_root(context: Context, value: ir.Value) -> ir.Value:
    return context.builder.emit("sqrt", value.type, (value,), context.approximate)


def inverse_square_root(context: Context, value: ir.Value) -> ir.Value:
    if context.options.strict:
        return context.builder.binary("divide", 1, square_root(context, value))
    return context.builder.emit("rsqrt", value.type, (value,), context.approximate)

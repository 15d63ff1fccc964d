import pytest

from polykern.compiler import ir
from polykern.compiler.guards import ALWAYS, NEVER, Assumptions, Condition, all_of, any_of, at_least_zero
from polykern.compiler.ir import idioms, places
from polykern.compiler.ir.text import render
from polykern.compiler.ir.verifier import verify
from polykern.compiler.signature import Options
from polykern.errors import InternalError

BUFFER = ir.Buffer("own", ir.I64, space="private", length=4)
ID, ONE = places.global_id(0), ir.constant(ir.I64, 1)


def kernel_of(body):
    return ir.Kernel("example", 1, 9, Options(), body)


def test_text_form():
    builder = ir.Builder()
    with idioms.counting(builder, ir.constant(ir.I64, 0), 4, 1) as offset:
        idioms.store(builder, BUFFER, offset, builder.binary("mul", 3, ID))
    verify(kernel_of(builder.block))
    assert render(kernel_of(builder.block)).splitlines() == [
        "kernel example, rank 1:",
        "  @0 = private own: int64, 4 long",
        "  scope ^0 -> ():",
        "    loop (%0: int64 = int64(0)):",
        "      %1: bool = le int64(4), %0",
        "      if %1:",
        "        jump ^0 ()",
        "      %2: int64 = mul global_id.int64[0], int64(3)",
        "      store @0 %0, %2",
        "      %3: int64 = add %0, int64(1)",
        "      repeat (%3)",
    ]


def test_the_builder_shares_equal_loads_until_a_store():
    builder = ir.Builder()
    first = idioms.load(builder, BUFFER, ONE)
    assert idioms.load(builder, BUFFER, builder.binary("sub", ir.constant(ir.I64, 3), 2)) is first
    with idioms.when(builder, builder.compare("lt", ID, 5)):
        idioms.store(builder, BUFFER, ID, ID)
    assert idioms.load(builder, BUFFER, ONE) is not first


def test_zeros_of_two_signs_are_two_constants():
    assert ir.constant(ir.F32, 0.0) is not ir.constant(ir.F32, -0.0)
    assert ir.constant(ir.U32, -1) is ir.constant(ir.U32, 2**32 - 1)


def broken_kernels():
    inner, test = ir.Value("add", ir.I64, (ID, ONE)), ir.Value("lt", ir.BOOL, (ID, ONE))
    yield "not visible", [test, ir.If(test, [inner], []), ir.Value("neg", ir.I64, (inner,))]
    yield "defined twice", [inner, inner]
    yield "has the types", [ir.Value("add", ir.I32, (ID, ONE))]
    yield "has the types", [ir.Value("sqrt", ir.I64, (ID,))]
    yield "unknown", [ir.Value("frobnicate", ir.I64, (ID,))]
    yield "no bool", [ir.If(ID, [], [])]
    yield "outside its scope", [ir.Jump(ir.Scope(), [])]
    yield "without a jump", [ir.Scope()]
    yield "other types", [ir.Loop([ir.Value("merge", ir.F32)], [ONE], [], [ONE])]
    yield "cannot be reached", [ir.Loop([], [], [], []), inner]
    yield "another type than its buffer", [ir.Value("load", ir.F64, (ONE,), BUFFER)]


@pytest.mark.parametrize(("problem", "body"), list(broken_kernels()))
def test_the_verifier_refuses(problem, body):
    with pytest.raises(InternalError, match=problem):
        verify(kernel_of(body))


def test_conditions_keep_only_what_matters():
    weak, strong = (at_least_zero([(n, ()), (-1, (0,))]) for n in (9, 5))
    assert all_of([weak, ALWAYS, strong]) == strong
    assert any_of([weak, NEVER, strong]) == weak
    both = all_of([strong, at_least_zero([(2, (1, 0)), (-8, ())])])
    assert Condition.from_json(both) == both
    for words in [5, 1], [6, 1], [3, 1]:
        assert both.holds(words) == (words == [5, 1]) != both.negated().holds(words)


def test_a_denied_wish_is_part_of_the_guard():
    small = at_least_zero([(5, ()), (-1, (0,))])
    assumptions, general = Assumptions([7]), Assumptions(None)
    assert not assumptions.wish(small) and not general.wish(small)
    assert assumptions.guard.holds([8]) and not assumptions.guard.holds([5])
    assert general.guard == ALWAYS

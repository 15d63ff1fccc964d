"""float16 and bfloat16, against NumPy and ml_dtypes."""

import math
import platform
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import polykern as pk
from polykern.compiler.build import named_target
from tests.language import oracle
from tests.language.oracle import launch
from tests.types.comparing import NARROW, agree, bfloat16, check, values_of, wrong

pytestmark = pytest.mark.parametrize("narrow", NARROW)


def every(narrow):
    return np.arange(1 << 16, dtype=np.uint16).view(narrow)


def convert(target, source):
    i = pk.global_id(0)
    target[i] = source[i]


def converts_as_numpy(device, source, type):
    target = np.zeros(len(source), type)
    launch(device, pk.kernel(convert), len(source), target, source)
    with oracle.quiet():
        assert not wrong(target, source.astype(type)).any()


@pytest.mark.compiled_only("all 65,536 numbers")
def test_every_number_widens_exactly(device, narrow):
    for type in np.float32, np.float64, np.bool_, *NARROW:
        converts_as_numpy(device, every(narrow), type)


@pytest.mark.parametrize("wide", [np.float32, np.float64])
@pytest.mark.compiled_only("a few work-items for each of 65,536 numbers")
def test_floats_beside_every_tie_are_rounded_once(device, narrow, wide):
    with oracle.quiet():
        sizes = every(narrow)[: 1 << 15].astype(np.float64)
        ties = np.append((sizes[:-1] + sizes[1:]) / 2, [65520, 2.0**128 - 2.0**119, 1e300, 1e-300]).astype(
            wide
        )
        near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, 0)])
    nans = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(np.float32)
    converts_as_numpy(
        device,
        np.concatenate([near, -near, nans.astype(wide) if wide is np.float32 else []]).astype(wide),
        narrow,
    )


@pytest.mark.parametrize("type", [np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_beside_ties_are_rounded_once(device, narrow, type):
    limits = np.iinfo(type)
    ties = [
        sign * (base << shift) for sign in (1, -1) for base in (257, 259, 511, 2049) for shift in range(56)
    ]
    near = [tie + step for tie in ties for step in (-1, 0, 1)] + [0, limits.min, limits.max]
    converts_as_numpy(device, np.array([n for n in near if limits.min <= n <= limits.max], type), narrow)


def test_a_python_float_argument_is_rounded_once_and_needs_no_float64(device, narrow):
    @pk.kernel
    def kernel(out, value):
        out[0] = value

    out, tie = np.zeros(1, narrow), 1 + float(np.spacing(narrow(1))) / 2
    values = [tie, tie + 2**-40, tie - 2**-40, 2.0**-134 + 2.0**-160, 1e300, math.nan, 0.0] * 2
    for value in *values, *(-value for value in values):
        launch(device, kernel, 1, out, value)
        with oracle.quiet():
            assert not wrong(out, np.array([value]).astype(narrow)).any(), value
    assert ".f64" not in kernel.explain(out, 0.5, target="cuda")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 lacks the instructions")
def test_a_processor_without_f16c(narrow):
    info = pk.device("cpu").info
    with mock.patch.object(pk.device("cpu"), "info", info._replace(target=named_target("sse2"))):
        test_every_number_widens_exactly(pk.device("cpu"), narrow)
        test_floats_beside_every_tie_are_rounded_once(pk.device("cpu"), narrow, np.float32)


def test_operators(device, narrow):
    texts = ["a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "a * b + a", "-a", "abs(a)", "+a", "a**2"]
    texts += ["a < b", "a == b", "a >= b", "bool(a)", "min(a, b)", "max(a, b)", "a if b else b", "float(a)"]
    agree(device, texts, a=narrow, b=narrow, options={"strict": False})


@pytest.mark.parametrize(
    "other", [bool, int, float, np.uint8, np.int16, np.int64, np.float32, np.float64, *NARROW]
)
def test_promotion(device, narrow, other):
    agree(
        device,
        ["a + b", "b / a if a else b * a", "a < b", "np.maximum(a, b) + 0", "type(a)(b)"],
        a=narrow,
        b=other,
    )


def test_constants(device, narrow):
    texts = [
        "a + 0.1",
        "a * 70000",
        "a == 0.1",
        "a + type(a)(1 + 2**-8 + 2**-11 + 2**-40)",
        "a * K",
        "int(a % 9)",
    ]
    agree(device, texts, helpers=f"K = np.dtype('{narrow.__name__}').type(0.3)", a=narrow)


def test_exact_functions(device, narrow):
    names = "sqrt floor rint sign isnan isinf signbit square reciprocal spacing isposinf".split()
    texts = [f"np.{name}(a)" for name in names] + ["np.frexp(a)[0]", "np.modf(a)[0]", "np.ldexp(a, -7)"]
    texts += [f"np.{name}(a, b)" for name in ("copysign", "fmod", "heaviside")]
    texts += [
        ("np.where(a > b, a, b)", "np.where(a > b, a, b)[()]"),
        "pk.fma(a, b, a)",
        "pk.bitcast(a, np.int16)",
        "pk.rsqrt(a)",
    ]
    texts += ["pk.bitcast(pk.bitcast(a, np.uint16) ^ 1, type(a))"]
    texts += ["np.clip(a, -1, 2.5)", "np.isclose(a, b, 0.01)", "np.round(a, 1)"]
    texts += ["np.nextafter(a, b) if a or b else a"]  # between the two zeros, versions of NumPy differ
    texts += ["np.nan_to_num(a)"] * (narrow is np.float16)
    agree(device, texts, a=narrow, b=narrow)


def test_inexact_functions(device, narrow):
    texts = ["np.exp(a)", "np.log(a)", "np.tanh(a)", "np.hypot(a, b)", "a**b"]
    texts += [("math.erf(a)", "type(a)(math.erf(a))"), ("math.ulp(a % 4)", "np.spacing(abs(a % 4))")]
    agree(device, texts, ulps=1, a=narrow, b=narrow)


def test_functions_of_bytes_give_float16(device, narrow):
    agree(device, ["np.sqrt(a)", "np.hypot(a, b)"], ulps=1, a=np.uint8, b=narrow)


def test_loops_merges_and_tables(device, narrow):
    table = np.linspace(-3, 3, 16).astype(narrow)
    table.flags.writeable = False

    def kernel(out, x, scale):
        i = pk.global_id(0)
        total, best = x.dtype.type(0), -math.inf
        for j in range(i):
            total += x[j] * scale + table[j % 16]
            if x[j] > best:
                best = x[j]
        out[i] = total, best, table[3] if i % 2 else 1

    x = np.random.default_rng(1).normal(size=70).astype(narrow)
    check(device, kernel, 70, np.zeros((70, 3), narrow), x, narrow(0.7))


def test_a_python_sum_of_narrow_values_is_refused(narrow):
    @pk.kernel
    def kernel(x):
        total = 0.0
        for value in x:
            total += value

    with pytest.raises(pk.CompileError, match=r"np\.float32\(0\)"):
        kernel.launch(1, np.zeros(3, narrow))


def test_groups_and_their_arrays(device, narrow):
    @pk.kernel
    def kernel(sums, others, x):
        i, n = pk.global_id(0), pk.local_id(0)
        shared, own = pk.local_array(64, x.dtype), pk.private_array(3, x.dtype)
        shared[n] = own[n % 3] = x[i]
        pk.barrier()
        sums[i] = pk.group_sum(x[i]), pk.group_scan(x[i])
        others[i] = shared[63 - n], own[1], pk.group_max(x[i]), pk.group_broadcast(x[i], 5)
        assert type(pk.group_min(x[i])) is type(x[i]) and type(pk.group_sum(x[i])) is np.float32

    x, sums, others = (np.arange(128) + 100).astype(narrow), np.zeros((128, 2)), np.zeros((128, 4), narrow)
    launch(device, kernel, 128, sums, others, x, local_size=64)
    rows = x.astype(float).reshape(2, 64)
    assert (sums.T == [rows.sum(1).repeat(64), rows.cumsum(1).ravel()]).all()
    own = rows * (np.arange(64) % 3 == 1)
    expected = [rows[:, ::-1].ravel(), own.ravel(), rows.max(1).repeat(64), rows[:, 5].repeat(64)]
    assert (others.T.astype(float) == expected).all()


def test_atomics_leave_neighbours_alone(device, narrow):
    @pk.kernel
    def kernel(x, tickets):
        i = pk.global_id(0)
        tickets[i] = pk.atomic_add(x, 1, 1)
        pk.atomic_add(x, 2, 0.5)
        pk.atomic_max(x, 4, 42.0 - i)
        pk.atomic_max(x, 5, -1 - i)
        pk.atomic_min(x, 6, i - 9)
        pk.atomic_max(x, 9, 42.0 - i)

    x, tickets = np.array([7, 0, 0, 7, 0, -300, 0, 7, 7, 0], narrow), np.zeros(200)
    launch(device, kernel, 200, x, tickets)
    assert x.astype(float).tolist() == [7, 200, 100, 7, 42, -1, -9, 7, 7, 42]
    assert sorted(tickets) == list(range(200))


def test_atomic_extremes_order_zeros_and_keep_nans(device, narrow):
    @pk.kernel
    def kernel(lows, highs, x):
        i = pk.global_id(0)
        pk.atomic_min(lows, i, x[i])
        pk.atomic_max(highs, i, x[i])

    values = np.append(values_of(narrow), -narrow(np.nan))
    old, new = (grid.ravel() for grid in np.meshgrid(values, values))
    lows, highs = old.copy(), old.copy()
    launch(device, kernel, len(new), lows, highs, new)
    for got, pick in (lows, min), (highs, max):
        pairs = zip(old.astype(float), new.astype(float), strict=True)
        wanted = [
            np.nan if np.isnan(p).any() else pick(p, key=lambda v: (v, math.copysign(1, v))) for p in pairs
        ]
        assert not wrong(got.astype(float), np.array(wanted)).any()


def test_bfloat16_by_name_imports_its_package_only_then(narrow):
    script = f"""
import sys, polykern as pk
assert "ml_dtypes" not in sys.modules
assert pk.full(3, 1.5, "{narrow.__name__}").numpy().astype(float).tolist() == [1.5] * 3
assert ("ml_dtypes" in sys.modules) == {narrow is bfloat16}
"""
    subprocess.run([sys.executable, "-c", script], check=True)

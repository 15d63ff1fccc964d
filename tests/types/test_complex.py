"""Complex numbers, against NumPy and CPython."""

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import define, launch
from tests.types.comparing import COMPLEX, NARROW, agree, check, values_of

EVERY = [*COMPLEX, complex]
FUNCTIONS = "sqrt exp log log10 sin cos tan sinh cosh tanh".split()


def scattered(count, largest):
    generator = np.random.default_rng(count)
    parts = generator.choice([-1, 1], (2, count)) * 10 ** generator.uniform(-largest, largest, (2, count))
    return parts[0] + 1j * parts[1]


@pytest.mark.parametrize("type", EVERY)
def test_operators(device, type):
    texts = [
        "a + b",
        "a - b",
        "a * b",
        "-a",
        "a == b",
        "a != b",
        "bool(a)",
        "a.real",
        "a.imag",
        "a.conjugate()",
    ]
    texts += ["a if a.real > 0 else b", "a * 2", "1.5 - a", "a + 1j", "complex(b.imag, a.real)", "complex(a)"]
    step = 4 if device.backend == "python" else 1  # Each part still takes every value.
    agree(device, texts, a=type, b=(type, values_of(type)[::step]))


@pytest.mark.parametrize("type", COMPLEX)
def test_division_of_special_values(device, type):
    agree(device, ["a / b", "np.isnan(a)", "np.isinf(a)", "np.isfinite(a)", "np.conj(a)"], a=type, b=type)


@pytest.mark.parametrize("type", EVERY)
def test_division_and_abs_do_not_overflow(device, type):
    values = scattered(40, 37 if type is np.complex64 else 300)
    agree(device, ["a / b", "abs(a)", "np.angle(a)"], ulps=2, a=(type, values), b=(type, values))


@pytest.mark.parametrize(
    "other", [bool, int, float, complex, np.int8, np.int32, np.float64, *NARROW, *COMPLEX]
)
def test_promotion(device, other):
    for type in np.complex64, complex:
        if (type, other) != (complex, np.float64):  # To Python's complex, a float64 is a plain float.
            agree(device, ["a + b", "b * a", "a == b"], a=(type, [1.5 - 2j, 3]), b=(other, [0, 3]))


@pytest.mark.parametrize("type", EVERY)
def test_powers(device, type):
    values = np.append(scattered(30, 0.7), [0, 1, -2])
    agree(device, [f"a**{n}" for n in (0, 1, 2, 3, 5, -2)], ulps=2, a=(type, values))
    agree(device, ["a**b"], ulps=32, a=(type, values), b=(type, [0, 2, -3, 7, 0.5, 1.5 - 0.5j]))


@pytest.mark.parametrize("type", COMPLEX)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(device, name, type):
    largest, edge = (38.5, 89) if type is np.complex64 else (308.2, 710)
    circle = np.exp(1j * np.linspace(0, 7, 50)) * (1 + 1e-5)
    on_axes = [complex(*pair) for a in (0.0, -0.0, 2, -2) for b in (0.0, -0.0) for pair in ((a, b), (b, a))]
    special = [complex(np.inf, 1), complex(-np.inf, 1), complex(1, np.inf), complex(np.nan, 1), edge + 0.8j]
    values = np.concatenate([scattered(300, 2), scattered(200, largest), circle, on_axes, special])
    agree(device, [f"np.{name}(a)"], ulps=6, a=(type, values))


def test_cmath(device):
    texts = [f"cmath.{name}(a)" for name in (*FUNCTIONS, "phase", "isnan", "isfinite")]
    texts += ["cmath.polar(a)[0]", "cmath.rect(a.real, a.imag)", "cmath.sqrt(a.real)", "cmath.log(a, 3)"]
    agree(device, texts, ulps=6, a=(complex, scattered(100, 1)))
    agree(device, [("cmath.exp(a)", "np.exp(a)")], ulps=6, a=(np.complex64, scattered(9, 1)))


@pytest.mark.parametrize("type", COMPLEX)
def test_views_scalars_and_merges(device, type):
    def kernel(z, counts, weak, strong):
        i = pk.global_id(0)
        w, n = 0, 0
        while n < 20 and w.real * w.real + w.imag * w.imag < 4:
            w, n = w * w + z[i, 0] * weak, n + 1
        counts[i], z[i, 1] = n, w + strong
        z.real[i, 0], z[i].imag[0] = z.imag[i, 0], 3

    z = scattered(150, 0.5).astype(type).reshape(50, 3)[::-1, ::2]
    check(device, kernel, 50, z, np.zeros(50), 0.3 - 0.1j, type(0.1 + 2j))


@pytest.mark.parametrize("type", COMPLEX)
def test_groups_and_atomics(device, type):
    @pk.kernel
    def kernel(out, total, z):
        i, shared = pk.global_id(0), pk.local_array(32, z.dtype)
        shared[i] = z[i]
        pk.barrier()
        out[i] = shared[31 - i], pk.group_scan(z[i]), pk.subgroup_shuffle_xor(z[i], 1)
        pk.atomic_add(total, 1, z[i])

    z, out, total = (np.arange(32) * (1 - 2j)).astype(type), np.zeros((32, 3), type), np.zeros(3, type)
    launch(device, kernel, 32, out, total, z, local_size=32)
    assert (out.T == [z[::-1], z.cumsum(), z[np.arange(32) ^ 1]]).all()
    assert total.tolist() == [0, z.sum(), 0]


def test_python_complex_follows_float_type():
    @pk.kernel(float_type=np.float32)
    def kernel(z, w):
        z[pk.global_id(0)] = np.exp(w * pk.global_id(0))

    assert ".f64" not in kernel.explain(np.zeros(3, np.complex64), 1j, target="cuda")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("x[0] = z[0]", r"\.real"),
        ("x[0] = z[0] < z[1]", "no order"),
        ("z[0] = z[0] // 2", "does not apply"),
        ("z[0] = max(z[0], z[1])", "real number"),
        ("x[0] = int(z[0])", r"\.real"),
        ("x[0] = math.sqrt(z[0])", r"\.real"),
        ("z[0] = np.arcsin(z[0])", "not supported"),
        ("pk.atomic_max(z, 0, 1)", "needs an array"),
    ],
)
def test_errors(text, advice):
    with pytest.raises(pk.CompileError, match=advice):
        pk.kernel(define(f"def kernel(x, z): {text}")).launch(1, np.zeros(2), np.zeros(2, complex))

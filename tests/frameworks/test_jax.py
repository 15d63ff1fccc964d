"""`pk.jax_function`."""

import copy
import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from frameworks import operators
from headers import Headers

import polykern as pk
from polykern.interop.xla import api

SCALE = 2


@pytest.fixture(params=["cpu", "gpu"])
def where(request):
    """JAX is imported only here, since it warns at every later fork."""
    global jax, jnp
    import jax
    import jax.numpy as jnp

    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def random(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape), np.float32)


def assert_close(actual, expected):
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, 2e-5, 2e-5), actual, expected)


def softplus():
    return pk.jax_function(operators.softplus, {"y": "x"}, backward=operators.softplus_backward)


def test_a_large_output(where):
    x = random((1 << 20) + 3)
    assert_close(softplus()(x, 1.0), jax.nn.softplus(x))


CASES = {
    "softplus": lambda: (softplus(), (random(5, 7), 1.5), [0], lambda x, b: jax.nn.softplus(b * x) / b),
    "updated": lambda: (
        pk.jax_function(operators.saxpy, {"y": "y"}, backward=operators.saxpy_backward),
        (3, random(9), random(9) ** 2),
        [1, 2],
        lambda a, x, y: a * x + y,
    ),
    "gather": lambda: (
        pk.jax_function(operators.gather, **operators.GATHER),
        (random(6), jnp.array([5, 0, 5, 2])),
        [0],
        lambda table, index: table[index],
    ),
    "groups": lambda: (
        pk.jax_function(operators.normalize, **operators.NORMALIZE),
        (random(3, 40),),
        [0],
        lambda x: (x / jnp.linalg.norm(x, axis=1, keepdims=True), jnp.linalg.norm(x, axis=1)),
    ),
    "matmul": lambda: (
        operators.matmul(pk.jax_function),
        (random(3, 4), random(4, 5)),
        [0, 1],
        lambda x, w: jnp.matmul(x, w, precision="highest"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(where, case):
    function, args, positions, reference = CASES[case]()

    def gradient(f):
        return jax.grad(lambda *args: jnp.sin(jax.tree.leaves(f(*args))[0]).sum(), positions)

    for transform in (lambda f: f), jax.jit, gradient, lambda f: jax.jit(gradient(f)):
        assert_close(transform(function)(*args), transform(reference)(*args))
    assert jax.tree.leaves(function(*args))[0].device.platform == where


def test_it_is_one_custom_call_with_no_host_callback(where):
    text = jax.jit(softplus()).lower(random(8), 1.0).as_text()
    assert text.count("custom_call") == 1 and "@polykern_launch" in text and "broadcast" not in text


def test_loops_batches_and_transposes(where):
    function, x = softplus(), random(4, 300)
    looped = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda n, x: function(x.T, 1.0 + n % 3).T - 0.1, x))
    expected = x
    for n in range(50):
        expected = jax.nn.softplus((1 + n % 3) * expected) / (1 + n % 3) - 0.1
    assert_close(looped(x), expected)
    betas = jnp.arange(1.0, 5.0)
    assert_close(jax.vmap(function)(x, betas), jax.nn.softplus(betas[:, None] * x) / betas[:, None])


def test_a_second_derivative(where):
    matmul, x = operators.matmul(pk.jax_function), random(3, 3)

    def second(multiply):
        return jax.grad(lambda x: (jax.grad(lambda x: (multiply(x, x) ** 2).sum())(x) ** 2).sum())(x)

    np.testing.assert_allclose(
        second(matmul), second(lambda x, w: jnp.matmul(x, w, precision="highest")), 1e-4
    )


def test_no_input_changes_even_if_it_is_given_twice(where):
    @pk.kernel
    def shift(x, y, low, high):
        i = pk.global_id(0)
        y[i] += x[x.size - 1 - i]
        pk.atomic_add(low if i < 2 else high, 0, 1)

    function = pk.jax_function(shift, {"y": "y", "low": (1, np.int32), "high": (1, np.int32)})
    x = jnp.arange(100_000)
    for f in function, jax.jit(lambda x, _: function(doubled := x + 0 * x, doubled)):
        y, low, high = f(x, x)
        assert (y == x.size - 1).all() and (low[0], high[0]) == (2, x.size - 2) and x[-1] == x.size - 1


class Spring(NamedTuple):
    stiffness: float
    rest: object


def test_numbers_may_be_traced(where):
    @pk.kernel
    def force(spring, x, count: int, y, f: pk.Const = math.tanh, gain: np.float32 = 1):
        i = pk.global_id(0)
        y[i] = gain * f(spring.stiffness * (x[i] - spring.rest[i])) + (count * 2**40 >> 40)

    function, x = pk.jax_function(force, {"y": "x"}), random(10)
    for f in function, jax.jit(function):
        assert_close(f(Spring(0.5, -x), x, 3), jnp.tanh(x) + 3)
        assert_close(f(Spring(jnp.float32(1), -x), x, np.int32(1), gain=2), 2 * jnp.tanh(2 * x) + 1)
    assert_close(function(Spring(0.5, -x), x, 0, math.sin), jnp.sin(x))
    with pytest.raises(pk.Error, match="'count' is annotated as int"):
        function(Spring(0.5, x), x, 0.5)
    with pytest.raises(pk.Error, match=r"'f' is a pk.Const, and is traced"):
        jax.jit(function)(Spring(0.5, x), x, 0, 1)


def test_a_new_float_compiles_nothing(where):
    function, x = softplus(), random(3)
    function(x, 1.0).block_until_ready()
    with jax.no_tracing():
        assert_close(function(x, 2.0), np.logaddexp(0, 2 * np.asarray(x)) / 2)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "float16", "bfloat16", "complex64", "float64"])
def test_dtypes_and_empty_arrays(where, dtype):
    @pk.kernel
    def reverse(x, y):
        y[pk.global_id(0)] = x[x.size - 1 - pk.global_id(0)]

    with jax.enable_x64():
        function, x = pk.jax_function(reverse, {"y": "x"}), jnp.asarray(np.arange(5).astype(jnp.dtype(dtype)))
        assert function(x).dtype == dtype and function(x).tolist() == x.tolist()[::-1]
        assert function(x[:0]).shape == (0,)


def test_long_launches_from_many_threads(where):
    function, x = softplus(), random(1 << 18)
    with ThreadPoolExecutor(4) as pool:
        for beta, y in zip(
            range(1, 9), pool.map(lambda beta: function(x, float(beta)), range(1, 9)), strict=True
        ):
            assert_close(y, jax.nn.softplus(beta * x) / beta)


def test_a_rebound_global_is_noticed(where, monkeypatch):
    @pk.kernel
    def scale(x, y):
        y[pk.global_id(0)] = SCALE * x[pk.global_id(0)]

    function = pk.jax_function(scale, {"y": "x"})
    assert function(jnp.ones(1))[0] == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert function(jnp.ones(1))[0] == 3


def test_a_fault_names_its_line_and_the_device_goes_on(where):
    function, table = pk.jax_function(operators.gather, **operators.GATHER), random(4)
    with pytest.raises(Exception, match=r"(?s)OutOfBoundsError: .*table\[index\[i\]\]"):
        for _ in range(2):  # A GPU's is raised by a later call.
            function(table, jnp.array([4])).block_until_ready()
    assert function(table, jnp.array([3])) == table[3]
    if where == "gpu":
        with pytest.raises((IndexError, jax.errors.JaxRuntimeError), match="index 9"):
            function(table, jnp.array([9])).block_until_ready()
            pk.device("gpu").wait()
        assert function(table, jnp.array([2])) == table[2]


def test_mistakes(where):
    x = random(4)
    with pytest.raises(pk.Error, match="writes to 'y', which is an input"):
        pk.jax_function(operators.saxpy, {"x": "x"})(1, x, x)
    with pytest.raises(pk.Error, match="has no gradient"):
        jax.grad(lambda x: pk.jax_function(operators.softplus, {"y": "x"})(x, 1).sum())(x)
    with pytest.raises(pk.Error, match="the gradient of 'beta' is needed"):
        jax.grad(lambda beta: softplus()(x, beta).sum())(1.0)
    with pytest.raises(pk.Error, match="'a' decides a size, and is traced"):
        jax.jit(pk.jax_function(operators.saxpy, {"y": "y"}, size=lambda a: a))(4, x, x)
    with pytest.raises(pk.Error, match="key_data"):
        softplus()(jax.random.key(0), 1)
    with pytest.raises(pk.Error, match="prints"):
        pk.jax_function(pk.kernel(lambda x, y: print(x[0])), {"y": "x"})(x)
    with pytest.raises(Exception, match="has not traced in this process"):
        jax.ffi.ffi_call("polykern_launch", x)(x, key=np.int64(1)).block_until_ready()


def test_sharded_arrays(tmp_path):
    script = """
import jax, numpy as np, polykern as pk
from frameworks import operators
function = pk.jax_function(operators.softplus, {"y": "x"})
mesh, rows = jax.sharding.Mesh(jax.devices(), ["rows"]), jax.P("rows")
x = jax.device_put(np.linspace(-2, 2, 16, dtype=np.float32), jax.NamedSharding(mesh, rows))
whole = lambda x: function(x, 1)
for f in whole, jax.shard_map(whole, mesh=mesh, in_specs=rows, out_specs=rows):
    np.testing.assert_allclose(jax.jit(f)(x), np.logaddexp(0, x), 1e-5)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_the_structures_are_those_of_xlas_header():
    import jaxlib

    headers = Headers('#include "xla/ffi/api/c_api.h"', (Path(jaxlib.__path__[0], "include"),))
    structures = {
        "Api_Version": api.Version,
        "Api": api.Api,
        "Buffer": api.Buffer,
        "Scalar": api.Scalar,
        "Args": api.Arguments,
        "Rets": api.Results,
        "Attrs": api.Attributes,
        "CallFrame": api.CallFrame,
        "Error_Create_Args": api.ErrorRequest,
        "Stream_Get_Args": api.StreamRequest,
        "Metadata_Extension": api.MetadataExtension,
        "Metadata": api.Metadata,
    }
    expected = {
        f"offsetof(XLA_FFI_{name}, {field})": getattr(structure, field).offset
        for name, structure in structures.items()
        for field, _ in structure._fields_
        if not field.startswith("_")
    }
    expected["offsetof(XLA_FFI_Metadata_Extension, extension_base.type)"] = api.Extension.type.offset
    expected |= {
        "XLA_FFI_API_MAJOR": api.MAJOR_VERSION,
        "XLA_FFI_Extension_Metadata": api.METADATA_EXTENSION,
        "XLA_FFI_Error_Code_INVALID_ARGUMENT": api.INVALID_ARGUMENT,
    }
    assert not headers.differences(constants=expected)


def test_a_tuples_gradient_lines_up_with_its_items(where):
    @pk.kernel
    def line(p, x, y):
        i = pk.global_id(0)
        y[i] = p[0] * p[1][i] * x[i] + p[2][i]

    def gradients(first, backward):
        function = pk.jax_function(line, {"y": "x"}, backward=backward)
        return jax.grad(lambda *p: function((first, *p), x).sum(), (0, 1))(x, x)

    x = random(4)
    for first in 2, 2.0:  # static, and traced
        found = gradients(first, lambda x, grad_y: {"p": (x @ grad_y, 2 * x * grad_y, grad_y)})
        assert_close(found, (2 * x, np.ones(4)))
    with pytest.raises(pk.Error, match="must be a tuple like it"):
        gradients(2, lambda grad_y: {"p": (grad_y, grad_y)})


def test_a_function_is_copied_and_pickled(where):
    function, x = softplus(), random(3)
    assert copy.deepcopy(function) is function
    loaded = pickle.loads(pickle.dumps(function))
    assert_close(jax.grad(lambda x: loaded(x, 2.0).sum())(x), jax.nn.sigmoid(2 * x))


def test_an_output_may_have_no_dimensions(where):
    @pk.kernel
    def add_up(x, total):
        pk.atomic_add(total, (), x[pk.global_id(0)])

    assert pk.jax_function(add_up, {"total": ((), np.float32)}, size="x")(jnp.ones(5)) == 5


def test_a_bundled_kernel_takes_static_numbers(where, tmp_path):
    function, x = pk.jax_function(**operators.bundled(tmp_path)), random(3)
    assert_close(jax.grad(lambda x: function(x, 2.0).sum())(x), jax.nn.sigmoid(2 * x))
    with pytest.raises(pk.Error, match="'beta' is a number of a bundled kernel, and is traced"):
        jax.jit(function)(x, 2.0)


SHARDED = """
import jax, numpy as np, polykern as pk
from frameworks import operators
from jax.sharding import PartitionSpec as P

jax.config.update("jax_num_cpu_devices", 2)
x, w = np.arange(8, dtype="f").reshape(4, 2), np.arange(6, dtype="f").reshape(2, 3)
with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
    matmul, rows = operators.matmul(pk.jax_function), P("rows")
    for function in matmul, jax.shard_map(matmul, in_specs=(rows, P()), out_specs=rows):
        found = jax.grad(lambda *both: function(*both).sum(), (0, 1))(*jax.device_put((x, w), (rows, P())))
        np.testing.assert_array_equal(found[0], np.ones((4, 3)) @ w.T)
        np.testing.assert_array_equal(found[1], x.T @ np.ones((4, 3)))
"""


def test_gradients_of_sharded_arrays():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command, tests = [sys.executable, "-c", SHARDED], Path(__file__).parents[1]
    result = subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""What a kernel costs as a custom operator of PyTorch, and inside a function that JAX has compiled."""

from __future__ import annotations

import time
import timeit
from functools import partial

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem
from benchmarks.rows import Contender, Measure, Row, Target, faster, timer

ITEMS, MANY_ITEMS = 1024, 1 << 24
BATCH = 200


@pk.kernel
def fade(a, x, y):
    i = pk.global_id(0)
    y[i] = a * x[i] + 1


@pk.kernel
def fade_backward(a, grad_y, grad_x):
    i = pk.global_id(0)
    grad_x[i] = a * grad_y[i]


@pk.kernel
def fade_in_place(a, x):
    i = pk.global_id(0)
    x[i] = a * x[i] + 1


def _polykern_operator(torch):
    return pk.torch_op(fade, {"y": "x"}, backward=fade_backward)


def _wrapped(name, torch, launch):
    """As PyTorch's tutorial wraps a kernel. `launch(a, b, x, y)` computes `a * x + b`."""

    def run(a, b, x):
        launch(a, b, x, y := torch.empty_like(x))
        return y

    def define(name, b):
        schema = "(Scalar a, Tensor x) -> Tensor"
        operator = torch.library.custom_op(name, lambda a, x: run(a, b, x), mutates_args=(), schema=schema)
        operator.register_fake(lambda a, x: torch.empty_like(x))
        return operator

    def save(ctx, inputs, output):
        ctx.a = inputs[0]

    forward, backward = define(f"benchmarks::{name}", 1.0), define(f"benchmarks::{name}_backward", 0.0)
    forward.register_autograd(lambda ctx, gradient: (None, backward(ctx.a, gradient)), setup_context=save)
    return forward


def _triton_operator(torch):
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(a, b, x, y, n):
        i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(y + i, a * tl.load(x + i, i < n) + b, i < n)

    def launch(a, b, x, y):
        n = x.numel()
        kernel[((n + 1023) // 1024,)](a, b, x, y, n)

    return _wrapped("triton", torch, launch)


def _numba_operator(torch):
    import numba

    @numba.njit
    def kernel(a, b, x, y):
        for i in range(x.size):
            y[i] = np.float32(a) * x[i] + np.float32(b)

    return _wrapped(
        "numba", torch, lambda a, b, x, y: kernel(a, b, x.detach().contiguous().numpy(), y.numpy())
    )


def _operator(make, length: int, with_backward: bool, library) -> Measure:
    """The host's time."""
    torch, operator, batch = library.torch, make(library.torch), BATCH if length == ITEMS else 1
    values = np.arange(length, dtype=np.float32) % ITEMS
    x, ones = library.upload(values), library.upload(np.ones_like(values))
    x.requires_grad_(with_backward)

    def run():
        return torch.autograd.grad(operator(2.0, x), x, ones)[0] if with_backward else operator(2.0, x)

    timeit.timeit(run, number=batch)
    Problem((), np.full(length, 2) if with_backward else 2 * values + 1).check(library.download(run()))

    def seconds(count):
        library.finish()
        return timeit.timeit(run, number=count)

    return timer(seconds, batch)


def _polykern_step(jax):
    return partial(pk.jax_function(fade, {"y": "x"}), 0.5)


def _polykern_step_in_place(jax):
    return partial(pk.jax_function(fade_in_place, {"x": "x"}), 0.5)


def _own_step(jax):
    return lambda x: 0.5 * x + 1


def _callback_step(jax):
    return lambda x: jax.pure_callback(lambda x: np.float32(0.5) * np.asarray(x) + 1, x, x)


def _jitted(make, length: int, steps: int, library) -> Measure:
    """The time of one step, until all are finished. A trip of the loop has one, since XLA would fuse two."""
    jax, step = library.jax, make(library.jax)
    run = jax.jit(step if steps == 1 else lambda x: jax.lax.fori_loop(0, steps, lambda _, x: step(x), x))
    x = library.upload(np.zeros(length, np.float32))
    Problem((), np.full(length, 2 - 0.5 ** (steps - 1))).check(np.asarray(run(x)))

    def seconds(count):
        start = time.perf_counter()
        for _ in range(count):
            run(x).block_until_ready()
        return time.perf_counter() - start

    measure = timer(seconds, 1)
    return lambda: measure() / steps


OPERATORS = {
    "cpu": [("polykern", "polykern:tensors", _polykern_operator), ("numba", "torch:cpu", _numba_operator)],
    "cuda": [
        ("polykern", "polykern:cuda-tensors", _polykern_operator),
        ("triton", "triton", _triton_operator),
    ],
}
JAX = {"cpu": ("polykern:jax", "jax:cpu"), "cuda": ("polykern:cuda-jax", "jax")}


def rows(device: str, scale: str) -> list[Row]:
    if scale == "small":
        return []
    made, (own, jax) = [], JAX[device]
    calls = [("operator", ITEMS, False), ("operator_gradient", ITEMS, True)]
    calls += [("operator", MANY_ITEMS, False)] * ((device, scale) == ("cpu", "large"))
    for case, length, with_backward in calls:
        contenders = [
            Contender(*who, partial(_operator, make, length, with_backward))
            for *who, make in OPERATORS[device]
        ]
        target = faster(1, "triton") if device == "cuda" else Target("", "numba")
        made.append(Row(case, str(length), contenders, [target], rounds=15 if scale == "large" else 1))
    for length, steps in (
        [(MANY_ITEMS, 1), (ITEMS, 200), (MANY_ITEMS, 20)] if scale == "large" else [(ITEMS, 2)]
    ):
        ways = [("polykern", own, _polykern_step), ("xla", jax, _own_step)]
        ways += [("polykern, in place", own, _polykern_step_in_place)] * (steps > 1)
        ways += [("pure_callback", jax, _callback_step)] * (length == ITEMS)
        contenders = [Contender(*who, partial(_jitted, make, length, steps)) for *who, make in ways]
        made.append(
            Row("jax_step" if steps > 1 else "jax_call", str(length), contenders, [Target("", "xla")])
        )
    return made

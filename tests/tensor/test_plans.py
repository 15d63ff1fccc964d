"""What is stored, what is compiled, and tuning."""

import functools
import re

import numpy as np
import pytest

import polykern as pk
from polykern.errors import LocalMemoryError
from tests.tensor import models
from tests.tensor.checking import agree, bfloat16, calls_of, check, normal, on, temporaries, work_items

ROWS, WEIGHTS, HEADS = (256, 1024), (1024, 1024), (4, 8, 32, 64)


def group_norm(x):
    return models.layer_norm(x.reshape(len(x), 4, -1), 1, 0).reshape(x.shape) * 2 + 1


ONE_KERNEL = {
    "layer": (models.layer, ROWS, WEIGHTS, 1024),
    "chain": (models.chain, ROWS, 1024, 1024, 1024),
    "softmax": (models.softmax, ROWS),
    "log_softmax": (models.log_softmax, ROWS),
    "rms_norm": (models.rms_norm, (4, 64, 768), 768),
    "group_norm": (group_norm, (8, 16, 8, 8)),
    "attention": (models.attention, HEADS, HEADS, HEADS, (32, 32)),
    "attention normalized last": (models.normalized_last, HEADS, HEADS, HEADS),
    "causal attention": (lambda q, k, v: np.tril(q @ k.mT) @ v, HEADS, HEADS, HEADS),
    "a classifier": (lambda x, w: models.softmax(x @ w), ROWS, (1024, 10)),
    "a flattened layer": (
        lambda x, w, b: x + models.gelu((x.reshape(-1, 64) @ w).reshape(x.shape) + b),
        *((8, 9, 64), (64, 64), 64),
    ),
    "distances": (lambda a, b: np.sqrt(((a[:, None] - b) ** 2).sum(-1)), (500, 16), (600, 16)),
    "differences": (lambda x: (y := np.exp(x))[:, 1:] - y[:, :-1], ROWS),
    "pooling": (lambda x: np.maximum(x, 0).reshape(256, -1, 4).max(-1), ROWS),
    "pooling of squares": (lambda x: np.maximum(x, 0).reshape(4, 8, 8, 4, 16, 4).mean((3, 5)), HEADS),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_no_temporary(device, name):
    assert temporaries(device, *ONE_KERNEL[name]) == []


def test_only_what_products_need_is_stored(device):
    assert temporaries(device, models.mlp, ROWS, *(WEIGHTS, 1024) * 3) == [ROWS] * 2
    assert temporaries(device, models.swiglu, ROWS, WEIGHTS, WEIGHTS, WEIGHTS) == [ROWS]
    assert temporaries(device, lambda a, w: np.concatenate([a @ w, a * 2]), ROWS, WEIGHTS) == []


@pytest.mark.parametrize(
    "function", [lambda x: models.softmax(x, 0), lambda x: (x - x.mean(0)) / x.std(0), np.var]
)
def test_reductions_down_the_columns_store_only_their_results(device, function):
    assert max(map(np.prod, temporaries(device, function, ROWS))) <= 1024


def test_short_inner_axes_leave_a_work_item_many_results(device):
    def pooled(x):
        return x.reshape(8, 16, 2, 16, 2).max((2, 4))

    assert work_items(device, pooled, (8, 32, 32)) <= 8 * 16


def test_depth_adds_no_needless_temporary(device):
    def stacked(count):
        return lambda x, *parameters: functools.reduce(
            lambda x, _: models.block(x, *parameters), range(count), x
        )

    shapes = (2, 64, 512), 512, 512, (512, 1536), (512, 512), (512, 2048), (2048, 512)
    one, six = (len(temporaries(device, stacked(count), *shapes)) + 1 for count in (1, 6))
    assert six == 6 * one


def test_a_fused_call_allocates_only_its_result():
    x, b = (pk.asarray(each, device="mock") for each in normal(ROWS, 1024))
    fused = pk.fuse(models.chain)
    fused(x, b, b, b).numpy()
    x.device.release_memory()
    with calls_of("allocate") as allocations:
        fused(x, b, b, b)
    assert len(allocations) == 1


BATCHED = {
    "mlp": (models.mlp, [(300,)], (300, 400), 400, (400, 10), 10),
    "chain": (models.chain, [(200,)], 200, 200, 200),
    "gelu": (models.gelu, [(5, 30)]),
    "attention": (models.attention, [(2, 20, 16)] * 3),
    "heads": (models.self_attention, [(12, 32)], (32, 96), (32, 32)),
    "a flattened layer": (ONE_KERNEL["a flattened layer"][0], [(9, 64)], (64, 64), 64),
    "a loss": (lambda x, y: ((x - y) ** 2).sum(-1).mean(), [(40,)] * 2),
    "aligned layers": (lambda x, v, w: np.maximum(x @ v, 0) @ w, [(512,)], (512, 512), (512, 64)),
}


@pytest.mark.parametrize(("first", "dtype"), [(1, np.float32), (24, bfloat16)])
@pytest.mark.parametrize("name", BATCHED)
def test_a_new_batch_size_compiles_nothing(device, name, first, dtype):
    function, items, *shapes = BATCHED[name]
    fused = pk.fuse(function)
    for batch in first, 1, 2, 33, 300:
        arguments = normal(*((batch, *item) for item in items), *shapes)
        arguments = [(each / 4).astype(dtype) for each in arguments]
        given = [on(device, each) for each in arguments]
        with calls_of("read_source", "compile", "load") as compiles:
            result = fused(*given)
        assert (batch, len(compiles)) == (batch, 0) or batch == first
        agree(result, function, *arguments)


def test_new_numbers_compile_nothing(device):
    fused, x = pk.fuse(lambda x, a, n: (x * x + 1) ** a * n), normal(9)[0]
    check(device, fused, x, 0.3, 2)
    with calls_of("read_source", "compile") as compiles:
        for a, n in (0.7, -5), (2.25, 0), (-0.1, 1000):
            check(device, fused, x, a, n)
    assert not compiles


def test_a_deep_function(device):
    def function(x):
        for _ in range(700):
            x = x * 0.5 + 1
        for _ in range(1200):
            x = x[::-1]
        return x

    check(device, function, *normal((3, 5)))


def test_many_layers(device):
    def function(x, w):
        for _ in range(12):
            x = x + np.tanh(models.rms_norm(x, 0.1) @ w) / 8
        return x

    check(device, function, *normal((3, 20), (20, 20)))


def test_many_arguments_views_and_results(device):
    arrays = normal(*[(2, 3)] * 200)
    check(device, lambda *arrays: functools.reduce(np.add, arrays), *arrays)
    check(device, sum, np.stack(arrays))
    check(device, lambda *arrays: [each * 2 for each in arrays], *arrays)


def test_tiles_that_overflow_local_memory_give_way_to_smaller_ones():
    def refuse_once(call):
        if not refused:
            refused.append(call)
            raise LocalMemoryError("too much")

    refused, fused, given = [], pk.fuse(models.attention), normal(*[(2, 40, 8)] * 3)
    before = fused.explain(*given)
    with pk.layers.Hook("launch", before=refuse_once):
        for _ in range(2):
            agree(fused(*given), models.attention, *given)
    assert "(32, 64)" in before
    assert "(16, 64)" in fused.explain(*given)
    with (
        pk.layers.Failure("launch", LocalMemoryError("too much")),
        pytest.raises(pk.CompileError, match="too much"),
    ):
        fused(*given)


def test_tuning_shows_progress_and_is_remembered(device, capsys):
    x, w, b = normal((200, 96), (96, 520), 520, dtype=bfloat16)
    given = on(device, x), pk.pack(w, device=device), on(device, b)
    text = pk.fuse(models.layer, tune=True).explain(*given)
    progress = capsys.readouterr().err
    if not progress:
        pytest.skip("the device has one kind of tile")
    assert re.search(r"tuning a product of \(200, 520\): 1/(\d+).*\1/\1, [\d.,]+ µs\n$", progress, re.DOTALL)
    fused = pk.fuse(tune=True)(models.layer)
    assert fused.explain(*given) == text
    agree(fused(*given), models.layer, x, w, b)
    assert not capsys.readouterr().err


def test_tuning_leaves_the_users_arrays_alone(capsys):
    """These lie where no memory is."""
    x, w = (pk.asarray(each)._layout.over(4096, None) for each in normal((300, 64), (64, 300)))
    pk.fuse(lambda x, w: x @ w * 2, tune=True).explain(x, w)
    assert "tuning" in capsys.readouterr().err

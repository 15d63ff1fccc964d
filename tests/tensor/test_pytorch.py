"""PyTorch's tensors come in and go out. Their launches are replayed once addresses repeat."""

import gc
import warnings
import weakref

import numpy as np
import pytest

import polykern as pk
from polykern.tensor import shortcuts
from tests.tensor import models
from tests.tensor.checking import agree, calls_of, host, normal

torch = pytest.importorskip("torch")
SHAPES = (20, 48), (48, 72), 72, (72, 48), 48


@pytest.fixture
def place(device):
    if device.backend == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", device.index)
    if device.backend != "native_cpu":
        pytest.skip("PyTorch has no such device")
    return torch.device("cpu")


@pytest.fixture
def cuda(place):
    if place.type != "cuda":
        pytest.skip("needs CUDA")
    return place


def tensors(place, *shapes, dtype=torch.float32, seed=0):
    return [torch.from_numpy(each).to(place, dtype) for each in normal(*shapes, seed=seed)]


def scaled(scale, x, *parameters):
    return models.softmax(models.mlp(x / 50, *parameters) * scale)


def check(fused, *arguments):
    result = fused(*arguments)
    agree(result, fused.__wrapped__, *(host(a) if torch.is_tensor(a) else a for a in arguments))
    return result


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_results_are_tensors(place, dtype):
    result = check(pk.fuse(models.layer), *tensors(place, *SHAPES[:3], dtype=getattr(torch, dtype)))
    assert type(result) is torch.Tensor
    assert result.device == place


def test_views_as_arguments_and_results(place):
    x, w = tensors(place, (40, 30), (9, 20))
    views = pk.fuse(lambda x, w: ((x @ w).T, (x + 1)[2:, 3], x.sum(), x[:0] * 2))
    check(views, x[1::2, 3:].T, w.T)


def test_repeated_calls_see_new_data_and_new_numbers(place):
    fused, given = pk.fuse(scaled), tensors(place, *SHAPES)
    for turn in range(40):
        given[turn % 5].copy_(tensors(place, *SHAPES, seed=turn)[turn % 5])
        check(fused, (0.1, 0.05, 0.0, -0.0)[turn // 10], *given)


def test_results_that_are_kept_stay_as_they_were(place):
    fused, (x,) = pk.fuse(lambda x: (x + 1) @ x.T @ x), tensors(place, (8, 8))
    kept = []
    for turn in range(30):
        result = fused(x.fill_(turn))
        kept += [(turn, result)] * (turn % 7 == 0)
    assert all((result == 64 * (turn + 1) * turn**2).all() for turn, result in kept)


def test_one_address_with_other_shapes_and_aliases(place):
    fused, (x, y) = pk.fuse(lambda a, b: a @ b.T - b @ a.T * 2), tensors(place, (16, 16), (16, 16))
    for _ in range(6):
        for a, b in (x, y), (x, x), (y, x), (x.T, y), (x[:8], y[:8]), (x, x.view(16, 16)):
            check(fused, a, b)


def test_tensors_that_only_look_like_the_usual(place, monkeypatch):
    monkeypatch.setattr(shortcuts, "_REPEATS_OF_THE_USUAL", 2)
    fused, (x,) = pk.fuse(lambda a: a * 2), tensors(place, (4, 4))
    for other in x.T, x[:3], x[None], x.double(), x.cpu(), torch.nn.Parameter(x + 1, False):
        for given in x, x, x, other:
            assert check(fused, given).device == given.device
    with pytest.raises(ValueError, match="negated"):
        [fused(given) for given in (x, x, x, x._neg_view())]
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="nested"):
        [fused(given) for given in (x, x, x, torch.nested.as_nested_tensor(list(x)))]
    with torch.no_grad():
        for _ in range(4):
            fused(x.requires_grad_())
        monkeypatch.setattr(shortcuts, "_describe", None)
        fused(x)
    monkeypatch.undo()
    with pytest.raises(ValueError, match="no gradients"):
        fused(x)


def test_temporaries_of_several_dtypes_and_sizes(place):
    def function(x, w):
        y = (x @ w).reshape(30, 70)
        return (y - y.mean(0)) * (y > 9).sum(0) + np.concatenate([y[:7], y[7:] * 2]) + y[:0].T @ y[:0, 0]

    fused = pk.fuse(function)
    for seed in range(8):
        check(fused, *tensors(place, (70, 300), (300, 30), seed=seed))


def test_packed_weights_that_are_replaced(place):
    fused, (x, b) = pk.fuse(models.layer), tensors(place, (20, 48), 72)
    for seed in range(12):
        (w,) = tensors(place, (48, 72), seed=seed)
        result = fused(x, pk.pack(w), b)
        assert result.device == place
        agree(result, models.layer, *map(host, (x, w, b)))


def test_no_argument_or_result_is_kept_alive(place):
    fused, given = pk.fuse(models.mlp), tensors(place, *SHAPES)
    references = [*map(weakref.ref, given), *(weakref.ref(fused(*given)) for _ in range(40))]
    del given
    for each in pk.devices("cpu" if place.type == "cpu" else f"cuda:{place.index}"):
        each.wait()
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_a_layer_sees_every_launch(place):
    fused, given = pk.fuse(models.layer), tensors(place, *SHAPES[:3])
    for _ in range(20):
        fused(*given)
    with calls_of("launch") as launches:
        for _ in range(5):
            fused(*given)
    assert len(launches) == 5


def test_gradients_are_refused_and_parameters_serve_without_them(place):
    linear, (x,) = torch.nn.Linear(48, 72, device=place), tensors(place, (20, 48))
    fused = pk.fuse(lambda x, w, b: x @ w.T + b)
    with pytest.raises(ValueError, match="no gradients"):
        fused(x, linear.weight, linear.bias)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            for _ in range(6):
                torch.testing.assert_close(fused(x, linear.weight, linear.bias), linear(x))


def test_numpy_arrays_beside_tensors(place):
    (x,), (w, b) = tensors(place, (20, 48)), normal((48, 72), 72)
    fused = pk.fuse(models.layer)
    for _ in range(8):
        b += 1
        assert check(fused, x, w, b).device == place


def test_a_side_stream(cuda):
    fused, given, stream = pk.fuse(scaled), tensors(cuda, *SHAPES), torch.cuda.Stream(cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for turn in range(10):
            torch.cuda._sleep(5_000_000)
            given[0].fill_(turn)
            check(fused, 0.1, *given)


@pytest.mark.parametrize("warm_calls", [1, 10])
def test_a_cuda_graph(cuda, warm_calls):
    fused, given, graph = pk.fuse(scaled), tensors(cuda, *SHAPES), torch.cuda.CUDAGraph()
    for _ in range(warm_calls):
        fused(0.1, *given)
    with torch.cuda.graph(graph):
        for _ in range(8):
            result = fused(0.1, *given)
    for turn in range(3):
        given[0].fill_(turn)
        graph.replay()
        fused(0.2, *given)
        agree(result, scaled, 0.1, *map(host, given))
    assert np.isfinite(host(result)).all()


def test_a_tensor_that_is_used_and_then_overwritten():
    bias = torch.ones(3)
    with pytest.raises(pk.CompileError, match="changed an array after using it"):
        pk.fuse(lambda x: (x + bias, bias.zero_())[0])(torch.ones(3))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("warm_calls", [0, 40])
def test_derivatives_and_transforms_are_refused(warm_calls):
    fused, x, forward = pk.fuse(lambda x: 2 * x), torch.ones(3), torch.autograd.forward_ad
    for _ in range(warm_calls):
        fused(x)
    with forward.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        fused(forward.make_dual(x, x))
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.vmap(fused)(torch.ones(2, 3))

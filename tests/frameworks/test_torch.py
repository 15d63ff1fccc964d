"""`pk.torch_op`."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toolkit
from frameworks import operators

import polykern as pk

try:
    import torch
except ImportError:
    torch = None

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SCALE = 2


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    if not torch:
        toolkit.missing("PyTorch is not installed")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return request.param


@pytest.fixture
def cuda(where):
    return where if where == "cuda" else pytest.skip("it is about CUDA")


def random(where, *shape, dtype="float64"):
    return torch.randn(shape, dtype=getattr(torch, dtype), device=where, requires_grad=True)


def softplus(**options):
    return pk.torch_op(operators.softplus, {"y": "x"}, backward=operators.softplus_backward, **options)


CASES = {
    "softplus": lambda where: (
        softplus(),
        (random(where, 5, 7).detach().T.requires_grad_(), 1.5),
        lambda x, beta: torch.nn.functional.softplus(x, beta),
    ),
    "updated": lambda where: (
        pk.torch_op(operators.saxpy, {"y": "y"}, backward=operators.saxpy_backward),
        (3, random(where, 9), random(where, 9)),
        lambda a, x, y: a * x + y,
    ),
    "gather": lambda where: (
        pk.torch_op(operators.gather, **operators.GATHER),
        (random(where, 6), torch.tensor([5, 0, 5, 2], device=where)),
        lambda table, index: table[index],
    ),
    "groups": lambda where: (
        pk.torch_op(operators.normalize, **operators.NORMALIZE),
        (random(where, 3, 40),),
        lambda x: (x / x.norm(dim=1, keepdim=True), x.norm(dim=1).detach()),
    ),
    "matmul": lambda where: (
        operators.matmul(pk.torch_op),
        (random(where, 3, 4), random(where, 4, 5)),
        torch.matmul,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_operator_passes_pytorchs_own_checks(where, case):
    operator, args, reference = CASES[case](where)
    torch.testing.assert_close(operator(*args), reference(*args))
    assert torch.autograd.gradcheck(operator, args, nondet_tol=1e-12)
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


def test_a_backward_function_can_be_differentiated_again(where):
    assert torch.autograd.gradgradcheck(
        operators.matmul(pk.torch_op), (random(where, 3, 4), random(where, 4, 2))
    )


def test_it_compiles_whole_with_any_batch_size(where):
    operator, normalize = softplus(), pk.torch_op(operators.normalize, **operators.NORMALIZE)

    def model(x):
        return normalize(operator(2 * x, beta=0.5))[0].sin().sum()

    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="inductor" if where == "cuda" else "aot_eager"
    )
    for rows in 3, 8:
        x = random(where, rows, 20, dtype="float32")
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, model)))


def test_it_can_write_in_place(where):
    operator = pk.torch_op(operators.saxpy, mutates=["y"], name="tests::saxpy")
    x, y = torch.ones(4, device=where), torch.ones(4, device=where)
    torch.ops.tests.saxpy(2.0, x, y)
    torch.compile(lambda x, y: operator(2.0, x, y), fullgraph=True, backend="aot_eager")(x, y)
    assert y.tolist() == [5] * 4
    assert set(torch.library.opcheck(operator, (2.0, x, y)).values()) == {"SUCCESS"}


def test_numbers_tuples_defaults_and_constants(where):
    @pk.kernel
    def mix(x, weights: tuple[float, float], y, α: np.float32 = 1, f: pk.Const = math.sin, n: pk.Const = 2):
        i = pk.global_id(0)
        y[i] = α * f(x[i]) ** n * weights[0] + weights[1]

    operator, x = pk.torch_op(mix, {"y": lambda x: (x.shape, np.float64)}), torch.rand(5, device=where)
    torch.testing.assert_close(operator(x, (2, 1.0)), (x.sin() ** 2 * 2 + 1).double(), atol=1e-6, rtol=0)
    torch.testing.assert_close(operator(x, [1, 0], 3, n=1), 3 * x.sin().double(), atol=1e-6, rtol=0)


def test_what_a_launch_leaves_unwritten_is_zero(where):
    @pk.kernel
    def first(x, count: int, y):
        for j in range(count):
            y[j] = x[j]

    operator, x = pk.torch_op(first, {"y": "x"}, size=1), torch.ones(64, device=where)
    for count in 64, 64, 3, 64, 3:
        assert operator(x, count).tolist() == [1] * count + [0] * (64 - count)


def test_a_rebound_global_is_noticed(where, monkeypatch):
    @pk.kernel
    def some(x, y):
        i = pk.global_id(0)
        if SCALE > 1:
            y[i] = SCALE * x[i]

    operator, x = pk.torch_op(some, {"y": "x"}), torch.ones(64, device=where)
    assert operator(x).tolist() == [2] * 64
    monkeypatch.setitem(globals(), "SCALE", 1)
    assert operator(x).tolist() == [0] * 64


def test_operators_of_like_named_kernels_stay_apart(where):
    def adding(number):
        @pk.kernel
        def add(x, y):
            y[0] = x[0] + number

        return pk.torch_op(add, {"y": "x"})

    x = torch.zeros(1, device=where)
    assert [operator(x).item() for operator in [adding(1), adding(2)]] == [1, 2]


def test_views_and_tensors_without_memory(where):
    operator = pk.torch_op(operators.saxpy, {"y": "y"})
    z = torch.tensor([1 + 2j], device=where)
    assert operator(1, z.conj(), z).item() == 2
    assert operator(1, z.conj().imag, z.imag).item() == 0
    assert operator(1, z.to("meta"), z.to("meta")).is_meta
    assert operator(1, z[:0], z[:0]).shape == (0,)
    with pytest.raises(pk.Error, match="sparse"):
        operator(1, z.to_sparse(), z)


def test_mistakes(where):
    x = random(where, 4)
    with pytest.raises(pk.Error, match="writes to 'y', which is an input"):
        pk.torch_op(operators.saxpy, {"x": "x"})(1, x, x)
    with pytest.raises(pk.Error, match="cannot differentiate an operator that writes in place"):
        pk.torch_op(operators.saxpy, mutates=["y"], backward=operators.saxpy_backward)
    with pytest.raises(pk.Error, match="has the parameter 'a', and can have only x, beta, y, grad_y"):
        pk.torch_op(operators.softplus, {"y": "x"}, backward=operators.saxpy_backward)
    with pytest.raises(pk.Error, match="name is like"):
        softplus(name="softplus(Tensor x) -> ()")
    with pytest.raises(pk.Error, match="the gradient of 'x' is needed"):
        pk.torch_op(operators.softplus, {"y": "x"}, backward=lambda grad_y: {})(x, 1).sum().backward()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        pk.torch_op(operators.softplus, {"y": "x"})(x, 1).sum().backward()
    with pytest.raises(IndexError, match=r"table\[index\[i\]\]"):
        pk.torch_op(operators.gather, **operators.GATHER)(x, torch.tensor([4], device=where))
        pk.device(where).wait()


def test_tensors_of_two_devices_are_refused(cuda):
    with pytest.raises(pk.Error, match=r"'x' is on cpu and 'y' is on cuda:0: move one"):
        pk.torch_op(operators.saxpy, {"y": "y"})(1, torch.ones(4), torch.ones(4, device=cuda))


def test_it_follows_the_current_stream(cuda):
    operator, x = softplus(), torch.zeros(1 << 20, device=cuda)
    operator(x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        assert operator(x.fill_(30), 1.0).min().item() == 30


def test_both_passes_run_in_a_cuda_graph(cuda):
    operator, x = softplus(), random(cuda, 1000, dtype="float32")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.autograd.grad(operator(x, 2.0).sum(), x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        (gradient,) = torch.autograd.grad(operator(x, 2.0).sum(), x)
    for _ in range(2):
        x.data.normal_()
        graph.replay()
        torch.testing.assert_close(gradient, torch.sigmoid(2 * x.detach()))


def test_it_runs_in_the_graphs_of_a_compiled_model(cuda):
    operator = softplus()
    compiled = torch.compile(lambda x: operator(x + 1, 2.0) * 2, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(1000, device=cuda)
        torch.testing.assert_close(compiled(x), torch.nn.functional.softplus(x + 1, 2.0) * 2)


def test_the_example_trains(where):
    example = Path(__file__).parents[2] / "examples/train.py"
    result = subprocess.run(
        [sys.executable, example, "--device", where, "--steps", "150"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 10

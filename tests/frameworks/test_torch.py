"""`pk.torch_op`."""

import copy
import math
import pickle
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


def test_large_outputs_start_as_small_ones_do(where):
    x, first = torch.ones(1 << 21, device=where), torch.zeros(1, dtype=torch.int64, device=where)
    assert (pk.torch_op(operators.saxpy, {"y": "y"})(3, x, x + x) == 5).all()
    gathered = pk.torch_op(operators.gather, {"y": "table"}, size="index")(x, first)
    assert gathered[0] == gathered.sum() == 1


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


def test_an_updated_arrays_gradient_is_never_guessed(where):
    x, y = random(where, 3), random(where, 3)
    whole = pk.torch_op(operators.scale, {"y": "y"}, backward=operators.scale_backward)
    assert torch.autograd.gradcheck(whole, (x, y))
    half = pk.torch_op(operators.scale, {"y": "y"}, backward=operators.half_of_scale_backward)
    assert torch.autograd.gradcheck(half, (x, y.detach()))
    with pytest.raises(pk.Error, match="the gradient of 'y' is needed"):
        half(x, y).sum().backward()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_forward_mode_derivative_is_refused_and_not_zero(where):
    operator, x = softplus(name="tests::dual"), random(where, 3).detach()
    for function in operator, torch.ops.tests.dual, pk.torch_op(operators.softplus, {"y": "x"}):
        with pytest.raises(pk.Error, match="no forward-mode derivative"):
            torch.func.jvp(lambda x: function(x, 2.0) + x, (x,), (x,))
        with torch.autograd.forward_ad.dual_level(), pytest.raises(pk.Error, match="no forward-mode"):
            function(torch.autograd.forward_ad.make_dual(x, x.clone()), 2.0)
    _, tangent = torch.func.jvp(lambda v: operator(x, 2.0) * v, (x.clone(),), (torch.ones_like(x),))
    torch.testing.assert_close(tangent, operator(x, 2.0))


def test_gradients_for_each_sample(where):
    operator, normalize = softplus(), pk.torch_op(operators.normalize, **operators.NORMALIZE)

    def loss(x):
        return normalize(operator(x, beta=2.0))[0].sin().sum()

    batch = random(where, 3, 2, 5)
    (expected,) = torch.autograd.grad(loss(batch[:, 0]) + loss(batch[:, 1]), batch)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss), 1, 1)(batch), expected)
    torch.testing.assert_close(torch.func.jacrev(loss)(batch[:, 0]), expected[:, 0])


def test_a_module_that_holds_one_is_copied_and_pickled(where):
    module, x = torch.nn.Module(), random(where, 3)
    module.operator = softplus()
    data = pickle.dumps(module)
    assert copy.deepcopy(module).operator is pickle.loads(data).operator is module.operator
    elsewhere = data.replace(module.operator.recipe[0].encode(), b"0" * 32)
    assert pickle.loads(elsewhere).operator is pickle.loads(elsewhere).operator is not module.operator
    assert torch.autograd.gradcheck(pickle.loads(elsewhere).operator, (x, 2.0))


def test_a_size_cannot_follow_from_a_tensors_values(where):
    x = torch.tensor([2.0, 3.0], device=where)
    for options in {"outputs": {"y": lambda x: (int(x[0]), x.dtype)}}, {"size": lambda x: int(x[0])}:
        with pytest.raises(pk.Error, match="pass a length as a Python int"):
            pk.torch_op(operators.softplus, **{"outputs": {"y": "x"}} | options)(x, 1.0)


def test_a_name_recurs_only_where_what_pytorch_traces_is_the_same(where):
    """Else its cache on disk would give an earlier run's gradient or shape."""

    def name(like, backward=operators.softplus_backward):
        return pk.torch_op(operators.softplus, {"y": like}, backward=backward)._name.rpartition("_")[0]

    for like in "x", lambda x: (x.shape, np.float32):
        assert name(like) == name(like)
    for like in (lambda x: (SCALE, x.dtype)), (lambda x: (len(where), x.dtype)):
        assert name(like) != name(like)
    assert len({name("x", lambda grad_y: {"x": SCALE * grad_y}) for _ in range(2)}) == 2


def test_tensors_and_numbers_are_told_apart(where, tmp_path):
    @pk.kernel
    def affine(x, w, bias: np.ndarray, y):
        i = pk.global_id(0)
        y[i] = x[i] @ w + bias

    operator, x = pk.torch_op(affine, {"y": "x"}, size=lambda x: len(x)), random(where, 3, 3)
    torch.testing.assert_close(operator(x, x[0], x[1]), (x @ x[0])[:, None] + x[1])
    with pytest.raises(pk.Error, match="takes a tensor for 'w', and got float"):
        operator(x, 1.0, x[1])
    with pytest.raises(pk.Error, match="takes a Python number for 'beta', and got Tensor"):
        softplus()(x, beta=x)
    x = random(where, 3, dtype="float32")
    pk.torch_op(**operators.bundled(tmp_path))(x, 2.0).sum().backward()
    torch.testing.assert_close(x.grad, torch.sigmoid(2 * x))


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

"""The functions that `tensors` measures, and each library's ways to run them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import polykern as pk
from benchmarks.peers import Run
from benchmarks.rows import WrongResultError

IN_A_GRAPH = 64  # calls, one after another, where one is over sooner than the host can launch a graph


def mlp(x, layers):
    for w, b in layers:
        x = np.maximum(x @ w + b, 0)
    return x


def attention(q, k, v):
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def normalized(x, bias, gain, shift):
    x = x + bias
    x = 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * (x * x * x))))
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain + shift


def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def cross_entropy(logits, weights):
    logits = logits - logits.max(-1, keepdims=True)
    return -((logits - np.log(np.exp(logits).sum(-1, keepdims=True))) * weights).sum(-1)


def distances(a, b):
    return np.sqrt(((a[:, None] - b) ** 2).sum(-1))


def pooled(x):
    batch, channels, height, width = x.shape
    return x.reshape(batch, channels, height // 2, 2, width // 2, 2).max((3, 5))


def linear(x, w):
    return x @ w.T


def block(x, gain, weights, norm=rms_norm, attend=attention):
    """A transformer's, with heads of 64. It takes NumPy's arrays or PyTorch's."""
    *projections, out, up, down = weights
    y = norm(x, gain)
    q, k, v = ((y @ w).reshape(*x.shape[:2], -1, 64).swapaxes(1, 2) for w in projections)
    x = x + attend(q, k, v).swapaxes(1, 2).reshape(x.shape) @ out
    return x + (norm(x, gain) @ up).clip(min=0) @ down


def _mlp_in_place(x, layers):
    for w, b in layers:
        x = x @ w
        x += b
        np.maximum(x, 0, out=x)
    return x


def _torch_mlp(torch, x, layers):
    for w, b in layers:
        x = torch.addmm(b, x, w).relu_()
    return x


def _torch_epilogue(torch, x, layers):
    """On a GPU this is cuBLASLt with its fused bias and ReLU."""
    for w, b in layers:
        x = torch._addmm_activation(b, x, w)
    return x


def _torch_attention(torch, q, k, v):
    return torch.softmax(q @ k.mT / math.sqrt(q.shape[-1]), -1) @ v


def torch_own_attention(torch, q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def _torch_normalized(torch, x, bias, gain, shift):
    functions = torch.nn.functional
    return functions.layer_norm(functions.gelu(x + bias, approximate="tanh"), gain.shape, gain, shift)


def _torch_rms_norm(torch, x, gain):
    return torch.nn.functional.rms_norm(x, gain.shape, gain, 1e-6)


_IN_TORCH = {
    mlp: _torch_mlp,
    attention: _torch_attention,
    normalized: _torch_normalized,
    rms_norm: _torch_rms_norm,
    cross_entropy: lambda torch, *given: torch.nn.functional.cross_entropy(*given, reduction="none"),
    distances: lambda torch, a, b: torch.cdist(a, b),
    pooled: lambda torch, x: torch.nn.functional.max_pool2d(x, 2),
    linear: lambda torch, x, w: x @ w.T,
    block: lambda torch, *given: block(
        *given, partial(_torch_rms_norm, torch), partial(torch_own_attention, torch)
    ),
}


class Job(NamedTuple):
    """`shapes` are nested as the arguments are. The matrices within a list are weights."""

    function: Callable[..., Any]
    shapes: tuple[Any, ...]
    dtype: Any = np.float32

    @staticmethod
    def of_layers(batch: int, widths: Sequence[int], dtype: Any) -> Job:
        return Job(
            mlp,
            ((batch, widths[0]), [[(k, n), (n,)] for k, n in itertools.pairwise(widths)]),
            dtype,
        )

    def arguments(self) -> list[Any]:
        rng = np.random.default_rng(0)

        def make(shape: Any, is_weight: bool = False) -> Any:
            if isinstance(shape, list):
                return [make(each, True) for each in shape]
            return (rng.standard_normal(shape, np.float32) / (shape[0] ** 0.5 if is_weight else 1)).astype(
                self.dtype
            )

        return list(map(make, self.shapes))

    def check(self, result: np.ndarray, arguments: Sequence[Any]) -> None:
        """Some rows, against float64."""
        if self.function is attention:
            rows = np.s_[:, :, :: -(-result.shape[2] // 9)]
        else:
            rows = np.linspace(0, len(result) - 1, 9).astype(int)
        count = 2 if self.function is cross_entropy else 1
        given = [*(each[rows] for each in arguments[:count]), *arguments[count:]]
        expected = self.function(*nested(lambda a: a.astype(np.float64), given))
        error = np.abs(result[rows].astype(np.float64) - expected).max() / np.abs(expected).max()
        if not error < (1e-5 if self.dtype is np.float32 else 2e-2):
            raise WrongResultError(f"the error is {error:.2g} of the largest result")

    @property
    def multiplications(self) -> int:
        return self.shapes[0][0] * sum(math.prod(w) for w, _ in self.shapes[1])


def nested(change: Callable[[Any], Any], items: Any) -> Any:
    return [nested(change, item) for item in items] if isinstance(items, list) else change(items)


# Each of these takes a job and its placed arguments, and gives a call that returns the result.


def with_polykern(library, job, arguments, packs=True) -> Run:
    if packs and job.function is mlp:
        arguments = arguments[0], [(pk.pack(w), b) for w, b in arguments[1]]
    return partial(pk.fuse(job.function), *arguments)


def in_polykerns_graph(library, job, arguments) -> Run:
    call = with_polykern(library, job, arguments)
    call()
    with library.device.default_queue.capture() as graph:
        result = call()
    return lambda: graph.replay(IN_A_GRAPH) or result


def with_numpy(library, job, arguments) -> Run:
    return partial(_mlp_in_place if job.function is mlp else job.function, *arguments)


def with_torch(library, job, arguments, function=None) -> Run:
    library.torch.set_grad_enabled(False)
    return partial(function or _IN_TORCH[job.function], library.torch, *arguments)


def with_prepacked(library, job, arguments, is_mkl=False) -> Run:
    """The operators that `torch.compile` itself uses for frozen weights."""
    (x, layers), mkl, dnn = arguments, library.torch.ops.mkl, library.torch.ops.mkldnn
    reorder = mkl._mkl_reorder_linear_weight if is_mkl else dnn._reorder_linear_weight
    packed = [(reorder(w := weights.T.contiguous(), len(x)), w, b) for weights, b in layers]

    def run(x=x):
        for p, w, b in packed:
            x = (
                mkl._mkl_linear(x, p, w, b, len(x)).relu_()
                if is_mkl
                else dnn._linear_pointwise(x, p, b, "relu", [], "")
            )
        return x

    return run


def with_compiled(library, job, arguments) -> Run:
    """An MLP's weights are parameters, which it may freeze and pack."""
    torch, call = library.torch, with_torch(library, job, arguments)
    torch.compiler.reset()
    if job.function is not mlp:
        return partial(torch.compile(partial(call.func, torch)), *arguments)
    model = torch.nn.Sequential()
    for w, b in arguments[1]:
        model.extend([layer := torch.nn.Linear(*w.shape, dtype=w.dtype), torch.nn.ReLU()])
        layer.load_state_dict({"weight": w.T, "bias": b})
    return partial(torch.compile(model.eval(), options={"freezing": True}), arguments[0])


def in_cuda_graph(library, job, arguments, function=_torch_epilogue) -> Run:
    torch, call = library.torch, with_torch(library, job, arguments, function)
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(IN_A_GRAPH):
            result = call()
    return lambda alive=arguments: graph.replay() or result

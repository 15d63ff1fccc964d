"""Kernels with gradients, for the tests of both frameworks."""

import math

import numpy as np

import polykern as pk


@pk.kernel
def softplus(x, beta, y):
    i = pk.global_id()
    y[i] = math.log1p(math.exp(beta * x[i])) / beta


@pk.kernel
def softplus_backward(x, beta, grad_y, grad_x):
    i = pk.global_id()
    grad_x[i] = grad_y[i] / (1 + math.exp(-beta * x[i]))


@pk.kernel
def saxpy(a, x, y):
    i = pk.global_id(0)
    y[i] += a * x[i]


@pk.kernel
def saxpy_backward(a, grad_y, grad_x):
    i = pk.global_id(0)
    grad_x[i] = a * grad_y[i]


@pk.kernel
def scale(x, y):
    i = pk.global_id(0)
    y[i] *= x[i]


@pk.kernel
def scale_backward(x, y, grad_y, grad_x):
    i = pk.global_id(0)
    grad_x[i] = y[i] * grad_y[i]
    grad_y[i] *= x[i]


@pk.kernel
def half_of_scale_backward(y, grad_y, grad_x):
    i = pk.global_id(0)
    grad_x[i] = y[i] * grad_y[i]


def bundled(path):
    """Softplus for float32 vectors. Only its signatures tell that beta is a number."""
    kernels = {
        "forward": pk.kernel(softplus.__wrapped__),
        "backward": pk.kernel(softplus_backward.__wrapped__),
    }
    x = np.ones(3, np.float32)
    kernels["forward"].example(3, x, 2.0, x)
    kernels["backward"].example(3, x, 2.0, x, x)
    pk.build_bundle(kernels, path / "softplus.pkb", [])
    bundle = pk.load_bundle(path / "softplus.pkb")
    return {"kernel": bundle.forward, "outputs": {"y": "x"}, "backward": bundle.backward}


@pk.kernel
def gather(table, index, y):
    i = pk.global_id(0)
    y[i] = table[index[i]]


@pk.kernel
def gather_backward(index, grad_y, grad_table):
    i = pk.global_id(0)
    pk.atomic_add(grad_table, index[i], grad_y[i])


GATHER = {"outputs": {"y": lambda table, index: (index.shape, table.dtype)}, "backward": gather_backward}


@pk.kernel
def normalize(x, y, norm):
    row, total = pk.group_id(0), x.dtype.type(0)
    for j in range(pk.local_id(0), x.shape[1], pk.local_size(0)):
        total += x[row, j] ** 2
    length = np.sqrt(pk.group_sum(total))
    for j in range(pk.local_id(0), x.shape[1], pk.local_size(0)):
        y[row, j] = x[row, j] / length
    if pk.local_id(0) == 0:
        norm[row] = length


@pk.kernel
def normalize_backward(y, norm, grad_y, grad_x):
    row, along = pk.group_id(0), y.dtype.type(0)
    for j in range(pk.local_id(0), y.shape[1], pk.local_size(0)):
        along += y[row, j] * grad_y[row, j]
    along = pk.group_sum(along)
    for j in range(pk.local_id(0), y.shape[1], pk.local_size(0)):
        grad_x[row, j] = (grad_y[row, j] - along * y[row, j]) / norm[row]


NORMALIZE = {
    "outputs": {"y": "x", "norm": lambda x: (x.shape[:1], x.dtype)},
    "size": lambda x: 32 * x.shape[0],
    "local_size": 32,
    "backward": normalize_backward,
}


@pk.kernel
def product(x, w, y):
    i, j = pk.global_id()
    total = 0.0
    for k in range(x.shape[1]):
        total += x[i, k] * w[k, j]
    y[i, j] = total


def matmul(wrap):
    """Its gradient is made of itself, so it can be differentiated again."""
    function = wrap(
        product,
        {"y": lambda x, w: ((x.shape[0], w.shape[1]), x.dtype)},
        backward=lambda x, w, grad_y: {"x": function(grad_y, w.T), "w": function(x.T, grad_y)},
    )
    return function

"""Bad input raises NumPy's kind of error, and what cannot be fused names the user's line."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import polykern as pk

X = np.ones((2, 3), np.float32)


def update(target, value):
    target += value


AS_IN_NUMPY = [
    lambda x: x + x.T,
    lambda x: x @ x,
    lambda x: x[0] @ x[:, 0],
    lambda x: x @ 2,
    lambda x: x.sum() @ x,
    lambda x: np.stack([x, x]) @ np.stack([x.T] * 3),
    lambda x: np.where(x > 0, x.T, 0),
    lambda x: x.reshape(4, -1),
    lambda x: x.reshape(-1, -1),
    lambda x: x.sum(2),
    lambda x: x.sum((0, -2)),
    lambda x: x.sum(1.0),
    lambda x: x[:0].max(0),
    lambda x: x.transpose(0),
    lambda x: x.swapaxes(0, 2),
    lambda x: x.squeeze(0),
    lambda x: x[0].mT,
    lambda x: np.expand_dims(x, 3),
    lambda x: x[2],
    lambda x: x[0, 0, 0],
    lambda x: x[::0],
    lambda x: np.split(x, 2, axis=1),
    lambda x: np.concatenate([x, x.T]),
    lambda x: np.concatenate([x, x], 2),
    lambda x: np.concatenate([x.sum(), x.sum()]),
    lambda x: np.stack([x, x[:1]]),
    lambda x: np.broadcast_to(x, 3),
    lambda x: np.full_like(x, x.T),
    lambda x: np.einsum("ij,jk", x, x),
    lambda x: np.einsum("ijk,jk", x, x),
    lambda x: np.einsum("ij,ij->k", x, x),
    lambda x: np.einsum("ij", x, x),
    lambda x: x.astype("float33"),
    lambda x: x & x,
    lambda x: -(x > 0),
    lambda x: x + None,
    lambda x: len(x.sum()),
    lambda x: x.astype(np.int8) + 300,
    lambda x: x.astype(np.int8) ** -1,
    lambda x: x.astype(np.int8) ** -7,
    lambda x: update(x[0] * 2, x),
    lambda x: update(x.astype(int), x),
    lambda x: update(x > 0, 1),
]


@pytest.mark.parametrize("function", AS_IN_NUMPY)
def test_numpys_kind_of_error(function):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as numpys:
        function(X)
    fused = pk.fuse(function)
    for _ in range(2):
        with pytest.raises(pk.Error) as ours:
            fused(X)
        kinds = ValueError, TypeError, IndexError, OverflowError, np.exceptions.AxisError
        assert all(isinstance(ours.value, kind) for kind in kinds if isinstance(numpys.value, kind))


REFUSED = [
    ("condition depends on data", lambda x: x if x.sum() > 0 else -x),
    ("condition depends on data", lambda x: max(x.sum(), 1)),
    ("number depends on data", lambda x: x / math.sqrt(x.sum())),
    ("number depends on data", lambda x: x.max().item()),
    ("asarray, depends on data", lambda x: np.asarray(x)),
    ("asarray, depends on data", lambda x: x + [x[0, 0], 1, 2]),
    ("depends on data", lambda x: X[x > 0]),
    ("depends on data", lambda x: np.vectorize(math.erf)(x)),
    ("cannot depend on data", lambda x: x.reshape(x.sum(), -1)),
    ("cannot depend on data", lambda x: x.sum(axis=x.max())),
    ("cannot depend on data", lambda x: x[: x.sum()]),
    (r"np.sort\(\) is not", lambda x: np.sort(x)),
    (r"np.inv\(\) is not", lambda x: np.linalg.inv(x)),
    (r"\.argmax is not", lambda x: x.argmax()),
    (r"nextafter\(\) is not", lambda x: np.nextafter(x, 2)),
    (r"modf\(\) is not", lambda x: np.modf(x)),
    (r"divmod\(\) is not", lambda x: divmod(x, 2)),
    (r"vectorized\)\(\) is not", lambda x: np.frompyfunc(math.erf, 1, 1)(x)),
    ("add.accumulate is not", lambda x: np.add.accumulate(x)),
    ("with out=", lambda x: np.exp(x, out=x)),
    ("with where=", lambda x: np.exp(x, where=X > 0)),
    ("'where'", lambda x: x.sum(where=X > 0)),
    ("'order'", lambda x: x.reshape(3, 2, order="F")),
    ("'order'", lambda x: np.ravel(x, order="F")),
    (r"np.where\(\) is not", lambda x: np.where(x)),
    ("index only with", lambda x: x[x > 0]),
    ("index only with", lambda x: x[[0, 1]]),
    ("index only with", lambda x: x[1] + x[1.0]),
    ("cannot assign", lambda x: x.__setitem__(0, 1)),
    ("cannot change its arguments", lambda x: x.__iadd__(1)),
    ("has views", lambda x: ((y := x + 1).T, y.__iadd__(1))),
    ("diagonal", lambda x: np.einsum("ii", x[:, :2])),
    ("one or two arrays", lambda x: np.einsum("ij,ij,ij", x, x, x)),
    ("Euclidean", lambda x: np.linalg.norm(x, 2)),
    ("whole numbers", lambda x: x.round(2)),
    ("signed powers", lambda x: 2 ** x.astype(int)),
]


@pytest.mark.parametrize(("message", "function"), REFUSED)
def test_a_refusal_names_the_line(message, function):
    with pytest.raises(pk.CompileError, match=message) as caught:
        pk.fuse(function)(X)
    assert caught.value.location[:2] == (__file__, function.__code__.co_firstlineno)


def test_a_ufunc_is_not_taken_for_numpys_by_its_name():
    numba = pytest.importorskip("numba")

    @numba.vectorize(["float32(float32)"])
    def sign(x):
        return x + 1

    with pytest.raises(pk.CompileError, match="sign"):
        pk.fuse(lambda x: sign(x))(X)


@pytest.mark.parametrize(
    ("message", "function", "argument"),
    [
        ("complex64", np.negative, X.astype(np.complex64)),
        ("object", np.negative, X.astype(object)),
        ("MaskedArray", np.negative, np.ma.array(X)),
        ("cannot compute with 1j", lambda x: x * 1j, X),
        ("takes floats", lambda x: x @ x.T, X.astype(int)),
        ("cannot return a SimpleNamespace", lambda x: SimpleNamespace(y=x + 1), X),
        ("cannot return a generator", lambda x: (row for row in x), X),
    ],
)
def test_unsupported_types(message, function, argument):
    with pytest.raises(pk.ArgumentTypeError, match=message):
        pk.fuse(function)(argument)


@pytest.mark.parametrize(
    "function",
    [
        lambda w: w + 1,
        lambda w: w @ X.T,
        lambda w: X @ w.T,
        lambda w: w.T,
        lambda w: w[0],
        lambda w: X.T @ (w * 2),
    ],
)
def test_a_packed_matrix_is_only_a_right_operand(function):
    with pytest.raises(pk.ArgumentTypeError, match="right operand of @"):
        pk.fuse(function)(pk.pack(X))


def test_what_cannot_be_packed_or_fused():
    with pytest.raises(ValueError, match="takes a matrix"):
        pk.pack(X[0])
    with pytest.raises(TypeError, match="takes floats"):
        pk.pack(X.astype(int))
    with pytest.raises(TypeError, match="packed already"):
        pk.pack(pk.pack(X))
    with pytest.raises(TypeError, match="takes a function"):
        pk.fuse(True)


@pytest.mark.parametrize(
    "function",
    [lambda c: c["keys"].append(1), lambda c: c.update(n=1), lambda c: update(c["keys"], c["keys"])],
)
def test_a_change_to_a_container_is_not_lost(function):
    with pytest.raises(pk.CompileError, match="cannot change a list or dict"):
        pk.fuse(function)({"keys": [X]})


def test_arrays_of_two_devices():
    with pytest.raises(ValueError, match=r"mock:0.*mock:1"):
        pk.fuse(np.add)(pk.asarray(X, device="mock:0"), pk.asarray(X, device="mock:1"))


def test_a_value_that_escapes_holds_no_data():
    kept = []
    pk.fuse(kept.append)(X)
    for use in lambda: kept[0] + 1, lambda: pk.fuse(np.negative)(kept[0]), lambda: pk.fuse(lambda: kept[0])():
        with pytest.raises(pk.CompileError, match="left from another call"):
            use()


def test_the_users_own_error_passes_and_the_function_stays_usable():
    fused = pk.fuse(lambda x, n: x * (1 // n))
    with pytest.raises(ZeroDivisionError):
        fused(X, 0)
    assert fused(X, 1).tolist() == X.tolist()


@pytest.mark.parametrize("length", [5, 100_000])
def test_a_buffer_that_is_used_and_then_overwritten(length):
    @pk.fuse
    def function(x):
        buffer = np.empty(length)
        for number in 1, 2:
            buffer[:] = number
            x = x + buffer
        return x

    with pytest.raises(pk.CompileError, match="changed an array after using it"):
        function(np.zeros(length))


def test_one_element_of_large_weights_that_is_overwritten():
    weights = np.ones((300, 300), np.float32)

    @pk.fuse
    def function(x):
        y = x @ weights.T
        weights[3, 5] += 1
        return y

    for _ in range(2):
        with pytest.raises(pk.CompileError, match="changed an array after using it"):
            function(np.ones((2, 300), np.float32))

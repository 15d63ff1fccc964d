"""A function that depends on its arguments alone is not run again, and nothing that any reads goes stale."""

import math
import types

import numpy as np
import pytest

import polykern as pk
from polykern.tensor import function as fused_module
from polykern.tensor import purity, shortcuts
from tests.tensor import models
from tests.tensor.checking import agree, normal

X = np.arange(1, 4, dtype=np.float32)


@pytest.fixture
def runs(monkeypatch):
    """One entry for each time that a function is run on stand-ins."""
    found, original = [], fused_module.Call
    monkeypatch.setattr(
        original, "__enter__", lambda call, enter=original.__enter__: found.append(1) or enter(call)
    )
    return found


def test_models_run_once_for_like_arguments(runs):
    fused = pk.fuse(models.chain)
    for seed in range(4):
        given = normal((3, 20), 20, 20, 20, seed=seed)
        agree(fused(*given), models.chain, *given)
    assert len(runs) == 1
    assert all(purity.watches_of(each) for each in (models.mlp, models.attention, models.block))


# Each defines `f`, and then changes what it gives.
CHANGES = {
    "a global": ("s = 2\ndef f(x): return x * s", "s = 3"),
    "a global's type": ("s = 2\ndef f(x): return x * s", "s = np.float64(2)"),
    "the sign of zero": ("s = 0.0\ndef f(x): return 1 / (x * s)", "s = -0.0"),
    "a global array": ("s = np.ones(3)\ndef f(x): return x * s", "s += 1"),
    "an array in a tuple": ("s = (np.ones(3),)\ndef f(x): return x * float(s[0][0])", "s[0][0] = 5"),
    "a list": ("s = [2]\ndef f(x): return x * s[0]", "s[0] = 3"),
    "a helper's global": ("s = 2\ng = lambda x: [x * s for _ in 'a'][0]\nf = lambda x: g(x)", "s = 3"),
    "a fused helper's global": ("s = 2\ng = pk.fuse(lambda x: x * s)\nf = lambda x: g(x)", "s = 3"),
    "a helper": ("g = np.abs\ndef f(x): return g(x)", "g = np.negative"),
    "a helper's code": ("g = lambda x: +x\ndef f(x): return g(x)", "g.__code__ = (lambda x: -x).__code__"),
    "a cell": ("f = (lambda s: lambda x: x * s)(2)", "f.__closure__[0].cell_contents = 3"),
    "a default": ("def f(x, s=2): return x * s", "f.__defaults__ = (3,)"),
    "a keyword's default": ("def f(x, *, s=2): return x * s", "f.__kwdefaults__['s'] = 3"),
    "all keywords' defaults": ("def f(x, *, s=2): return x * s", "f.__kwdefaults__ = {'s': 3}"),
    "a mutable default": (
        "def f(x, seen=[]): return seen.append(1) or x * len(seen)",
        "f.__defaults__[0].clear()",
    ),
    "a built-in that is hidden": ("def f(x): return abs(x)", "abs = np.negative"),
    "a function's attribute": ("def f(x): return x * f.gamma\nf.gamma = 2", "f.gamma = 3"),
    "a class's attribute": ("class c: size = 2\ndef f(x): return x * c.size", "c.size = 3"),
    "a module's attribute": ("m = types.ModuleType('m')\nm.e = 2\nf = lambda x: x * m.e", "m.e = 3"),
    "a ufunc with state": ("s = 2\nu = np.frompyfunc(lambda _: s, 1, 1)\nf = lambda x: x * u(0)", "s = 3"),
    "a random number": ("def f(x): return x * np.random.rand()", "np.random.seed(1)"),
    "a counter": ("n = 0\ndef f(x):\n global n\n n += 1\n return x * n", "n = 10"),
    "an iterator": ("it = iter(range(9))\ndef f(x):\n for s in it: return x * s", "it = iter([7])"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    definition, change = CHANGES[name]
    results = []
    for wrap in pk.fuse, lambda function: function:
        exec(definition, namespace := {"np": np, "pk": pk, "types": types})
        function = wrap(namespace["f"])
        with np.errstate(all="ignore"):
            for _ in range(3):
                function(X)
            exec(change, namespace)
            results.append(function(X))
    np.testing.assert_array_equal(*results, strict=True)


def test_a_counter_in_a_cell():
    count = 0

    @pk.fuse
    def function(x):
        def step():
            nonlocal count
            count += 1

        step()
        return x * count

    assert [function(X)[0] for _ in range(4)] == [1, 2, 3, 4]


def test_a_global_that_always_changes_is_not_read_for_ever(monkeypatch):
    readings, original, scale = [], purity.watches_of, 0
    monkeypatch.setattr(purity, "watches_of", lambda function: readings.append(1) or original(function))
    fused = pk.fuse(lambda x: x * scale)
    for scale in range(100):
        assert fused(X)[0] == scale
    assert len(readings) < 20


def test_arguments_that_only_look_alike(monkeypatch):
    def function(a, b=1, *rest, c=2, d=3):
        return (a * c - d) / (b[0] if isinstance(b, list) else b), a + len(rest)

    fused, y = pk.fuse(function), X + 5
    calls = [
        *(((X.astype(np.int8), number), {}) for number in (0.0, -0.0, 1, True, 1.0, math.nan, np.float32(1))),
        *(
            (pair, {})
            for pair in ((X, X), (X, y), (y, X), (X, [y]), (X, [X]), (X, y[::-1]), (X, 1, {"c": 5}))
        ),
        *(
            ((X, 1), keywords)
            for keywords in ({"c": 5}, {"d": 5}, {"c": X, "d": y}, {"d": X, "c": y}, {"c": y})
        ),
    ]
    monkeypatch.setattr(shortcuts, "_REPEATS_OF_THE_USUAL", 2)
    after_each_became_the_usual = [
        call for usual in calls for other in calls for call in [usual] * 2 + [other]
    ]
    for given, keywords in calls * 2 + after_each_became_the_usual:
        with np.errstate(all="ignore"):
            for result, right in zip(fused(*given, **keywords), function(*given, **keywords), strict=True):
                np.testing.assert_allclose(result, right, rtol=1e-6, strict=True)


def test_the_usual_call_is_recognized_without_a_walk(monkeypatch):
    fused, w = pk.fuse(lambda x, parts: x @ parts["w"] + parts["b"][0]), normal((3, 5))[0]
    parts = {"w": pk.pack(w), "b": [pk.asarray(w[0])]}
    for _ in range(shortcuts._REPEATS_OF_THE_USUAL + 1):
        fused(X, parts)
    monkeypatch.setattr(shortcuts, "_describe", None)
    np.testing.assert_allclose(fused(X + 1, parts), (X + 1) @ w + parts["b"][0].numpy(), rtol=1e-5)


def test_a_tensor_as_a_key():
    torch = pytest.importorskip("torch")
    fused, key, value = pk.fuse(lambda table: sum(table.values()) * 2), torch.zeros(3), torch.ones(3)
    assert [fused({key: value})[0] for _ in range(3)] == [2, 2, 2]

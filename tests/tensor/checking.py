"""Compares a fused function with the same function on NumPy's arrays."""

import re
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import polykern as pk
from polykern.spec import Feature

bfloat16 = ml_dtypes.bfloat16
FLOATS = np.float32, np.float64, np.float16, bfloat16
# Relative to a result's largest element. TF32 would miss float32's by a factor of 50.
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def normal(*shapes, dtype=np.float32, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def on(device, array):
    """The array on a device, with the same strides."""
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == np.float64 and Feature.FLOAT64 not in device.info.features:
        pytest.skip("needs float64")
    if array.base is None or not array.size:
        return pk.asarray(array.copy(), device=device)
    base = np.ravel(array.base, "K")
    layout = pk.asarray(array)._layout
    return pk.asarray(base.copy(), device=device)._moved(layout, array.ctypes.data - base.ctypes.data)


def host(array):
    if type(array).__module__.startswith("torch"):
        return array.cpu().double().numpy().astype(str(array.dtype).removeprefix("torch."))
    return array.numpy() if isinstance(array, pk.Array) else np.asarray(array)


def _retyped(arguments, changes):
    return [
        each.astype(changes.get(each.dtype.name, each.dtype)) if isinstance(each, np.ndarray) else each
        for each in arguments
    ]


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def agree(results, function, *arguments):
    """The shapes and dtypes are NumPy's, and the values are those that it gives in float64."""
    names = {each.dtype.name for each in arguments if isinstance(each, np.ndarray)}
    with np.errstate(all="ignore"):
        typed = function(*_retyped(arguments, {"bfloat16": np.float16}))
        exact = function(*_retyped(arguments, dict.fromkeys(TOLERANCES, np.float64)))
    for result, like, right in zip(_listed(results), _listed(typed), _listed(exact), strict=True):
        result, right = host(result), np.asarray(right)
        dtype = bfloat16 if "bfloat16" in names and like.dtype == np.float16 else like.dtype
        assert (result.shape, result.dtype) == (like.shape, dtype)
        if result.dtype.name not in TOLERANCES:
            np.testing.assert_array_equal(result, right)
            continue
        tolerance = max(TOLERANCES.get(name, 0) for name in (*names, result.dtype.name))
        largest = np.abs(right[np.isfinite(right)]).max(initial=0)
        np.testing.assert_allclose(result.astype(float), right, rtol=0, atol=tolerance * largest)


def check(device, function, *arguments):
    """`function` may be fused already."""
    fused = function if isinstance(function, pk.Fused) else pk.fuse(function)
    results = fused(*(on(device, each) for each in arguments))
    assert all(result.device is device for result in _listed(results))
    agree(results, fused.__wrapped__, *arguments)
    return results


def _explained(device, function, shapes):
    return pk.fuse(function).explain(*(pk.empty(shape, np.float32, device=device) for shape in shapes))


def work_items(device, function, *shapes):
    """Of the first kernel."""
    return np.prod(eval(re.findall(r"over (\(.*\))", _explained(device, function, shapes))[0]))


def temporaries(device, function, *shapes):
    text = _explained(device, function, shapes)
    return [eval(shape) for shape in re.findall(r"gives a temporary of (\(.*?\))", text)]


@contextmanager
def calls_of(*operations):
    """The calls of these operations of a layer's, as they are made."""
    calls = []
    hooks = [pk.layers.Hook(operation, before=calls.append) for operation in operations]
    for hook in hooks:
        hook.start()
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.stop()

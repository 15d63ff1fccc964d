"""Fused functions. Their numbers are small integers, or are compared within a few roundings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import polykern as pk
from polykern.compiler.signature import named_dtype
from polykern.conformance.fixtures import numbers
from polykern.conformance.harness import case, cases_for, equal, expect


def _small(*shape: int) -> NDArray[np.float32]:
    """From -2 to 2, in no order that a misplaced row would keep."""
    return np.asarray(numbers(*shape, dtype=np.int64) ** 2 % 101 % 5 - 2, np.float32)


def _layer(x: Any, w: Any, b: Any) -> Any:
    return np.maximum(x @ w + b, 0)


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _is_as_in_numpy(device: pk.Device, function: Callable[..., Any], *arrays: NDArray[Any]) -> None:
    result = pk.fuse(function)(*(pk.asarray(each, device=device) for each in arrays))
    expect(result.device is device, "the result on the device of the arguments")
    np.testing.assert_allclose(result.numpy(), function(*arrays), rtol=1e-5, atol=1e-5, strict=True)


@cases_for(("float32", "bfloat16"))
def a_ragged_layer_with_packed_weights(device: pk.Device, name: str) -> None:
    dtype, arrays = named_dtype(name), (_small(35, 9), _small(9, 67), _small(67))
    x, w, b = (pk.asarray(each.astype(dtype), device=device) for each in arrays)
    equal(pk.fuse(_layer)(x, pk.pack(w), b), _layer(*arrays).astype(dtype))


@case
def masked_attention(device: pk.Device) -> None:
    def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
        return _softmax(np.where(mask, q @ k.mT / 4, -np.inf)) @ v

    _is_as_in_numpy(device, attention, *_small(3, 2, 7, 5), np.tri(7, dtype=bool))


@case
def reductions_along_rows_and_columns(device: pk.Device) -> None:
    def function(x: Any) -> Any:
        return x - x.mean(-1, keepdims=True) + x.max(-2, keepdims=True)

    _is_as_in_numpy(device, function, _small(2, 9, 37))


@case
def a_call_is_captured_with_its_temporary(device: pk.Device) -> None:
    def function(x: Any) -> Any:
        return np.concatenate([x + 1, x * 2]) * 3

    x = pk.zeros(5, np.int32, device=device)
    with device.queue().capture() as graph:
        result = pk.fuse(function)(x)
    for start in 1, 7:
        pk.copy(x, numbers(5) + start)
        graph.replay()
        equal(result, function(numbers(5) + start))

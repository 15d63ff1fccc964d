"""A launch with its right result."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

import polykern as pk
from polykern.conformance.harness import expect, raises, require
from polykern.spec import Feature


class Example(NamedTuple):
    """`kernel.explain(*arguments, target=, global_size=, local_size=)` compiles one without running it."""

    kernel: pk.Kernel
    global_size: tuple[int, ...]
    arguments: tuple[Any, ...]
    expected: Mapping[int, Any] = {}  # what the arrays at these positions hold afterwards
    local_size: tuple[int, ...] | None = None
    fault: tuple[type[Exception], str] | None = None  # what it raises instead, and a pattern of the message
    ulp: int = 0  # how far floats may be off; with 0 the bits must match, NaN's apart

    @property
    def features(self) -> Feature:
        """What a device needs for it. An example computes in float64 only if it has such an array."""
        wide = any(isinstance(a, np.ndarray) and a.dtype.char in "dD" for a in self.arguments)
        return Feature.FLOAT64 if wide else Feature(0)

    def check(self, device: pk.Device) -> None:
        require(device, self.features)
        given = [pk.asarray(a, device=device) if isinstance(a, np.ndarray) else a for a in self.arguments]

        def launch() -> None:
            self.kernel.launch(self.global_size, *given, local_size=self.local_size)
            device.wait()

        if self.fault:
            with raises(*self.fault):
                launch()
            return
        launch()
        for position, expected in self.expected.items():
            actual = given[position].numpy()
            _compare(actual, np.broadcast_to(np.asarray(expected, actual.dtype), actual.shape), self.ulp)


def _compare(actual: NDArray[Any], expected: NDArray[Any], ulp: int) -> None:
    with np.errstate(all="ignore"):
        right = actual == expected
        if ulp:
            right |= abs(actual - expected) <= ulp * np.spacing(abs(expected))
        elif actual.dtype.kind == "f":
            right &= np.signbit(actual) == np.signbit(expected)
        right |= (actual != actual) & (expected != expected)
    places = np.argwhere(~right)[:4].tolist()
    expect(right.all(), f"{expected[~right][:4]} at {places}, and got {actual[~right][:4]}")


@pk.kernel(strict=True)
def apply(out: Any, inputs: Any, function: pk.Const) -> None:
    i = pk.global_id(0)
    out[i] = function(inputs[i, 0], inputs[i, 1])


def pairs(first: Any, second: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Every value of one list with every value of the other."""
    return np.array([(a, b) for a in first for b in second], dtype)


def as_in_python(
    function: Callable[[Any, Any], tuple[Any, ...]],
    inputs: NDArray[Any],
    dtype: DTypeLike | None = None,
    *,
    ulp: int = 0,
) -> Example:
    """A function of each pair must give what it gives in CPython, which works in float64 if `ulp` is set."""
    exact = inputs.astype(np.result_type(inputs, np.float64)) if ulp else inputs
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        results = [function(a, b) for a, b in exact]
        expected = np.array(results, inputs.dtype if dtype is None else dtype)
    return Example(apply, (len(inputs),), (np.zeros_like(expected), inputs, function), {0: expected}, ulp=ulp)

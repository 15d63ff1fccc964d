"""What a case is, and what it checks with. None of this is `assert`, which `python -O` would remove."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

import polykern as pk
from polykern.spec import Feature

Function = TypeVar("Function", bound=Callable[..., None])


class Case(NamedTuple):
    """One behaviour. `check(device)` raises if the device does not have it."""

    name: str  # "area.what", with "[variation]" where there are several
    check: Callable[[pk.Device], None]


class MissingFeatureError(Exception):
    """Skips a case. The message is what the device or the machine lacks."""


REGISTERED: list[Case] = []


def _name(function: Callable[..., None]) -> str:
    return f"{function.__module__.split('.')[2]}.{function.__name__}"


def case(function: Function) -> Function:
    """Register a function of a device."""
    REGISTERED.append(Case(_name(function), function))
    return function


def cases_for(values: Mapping[str, Any] | Iterable[str]) -> Callable[[Function], Function]:
    """Register a function of a device and a value, once for each value. A mapping's keys name them."""

    def register(function: Function) -> Function:
        def bound(value: Any) -> Callable[[pk.Device], None]:
            return lambda device: function(device, value)

        for label in values:
            value = values[label] if isinstance(values, Mapping) else label
            REGISTERED.append(Case(f"{_name(function)}[{label}]", bound(value)))
        return function

    return register


def require(device: pk.Device, features: Feature) -> None:
    if missing := features & ~device.info.features:
        raise MissingFeatureError(f"the feature {missing.name}")


def expect(condition: object, what: str) -> None:
    if not condition:
        raise AssertionError(f"expected {what}")


def equal(actual: Any, expected: Any) -> None:
    """Arrays of any device are read back. One expected number stands for every element."""
    if isinstance(actual, pk.Array | np.ndarray):
        np.testing.assert_array_equal(
            actual.numpy() if isinstance(actual, pk.Array) else actual,
            expected,
            strict=isinstance(expected, np.ndarray),
        )
    else:
        expect(actual == expected, f"{expected!r}, and got {actual!r}")


@contextmanager
def raises(kind: type[Exception], pattern: str) -> Iterator[None]:
    """The block must raise an error of this built-in kind that is also a `pk.Error`."""
    try:
        yield
    except kind as error:
        if not isinstance(error, pk.Error) or not re.search(pattern, str(error), re.DOTALL):
            raise AssertionError(
                f"expected a pk.Error that matches {pattern!r}, and got {error!r}"
            ) from error
    else:
        raise AssertionError(f"expected {kind.__name__}, and nothing was raised")

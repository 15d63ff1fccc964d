"""What a call of an operator adds to PyTorch's own: `torch.func`, pickling, and errors that say what to do.

Left to itself, PyTorch takes a custom operator's forward-mode derivative to be zero.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from polykern.errors import ArgumentTypeError, ArgumentValueError, Error

_ADVICE = {
    np.ndarray: ("a tensor", "`float` or `int` if it is a number"),
    float: ("a Python number", "`np.ndarray` if it is a tensor"),
}

_operators: dict[str, Any] = {}


def no_forward_mode(name: str) -> Error:
    return ArgumentValueError(f"kernel {name} has no forward-mode derivative: use backward, vjp or jacrev")


def extend(torch: Any, defined: Any, name: str, kinds: Mapping[str, Any], autograd: Any) -> None:
    """`kinds` are those of its parameters, and `autograd` its backward pass, if it has one."""

    def refuse(*_: Any) -> None:
        raise ArgumentValueError(f"kernel {name} has no gradient: give pk.torch_op backward=")

    def refuse_tangents(*_: Any) -> None:
        raise no_forward_mode(name)

    methods = {
        "forward": lambda *args: defined._opoverload(*args),
        "setup_context": autograd.save if autograd else lambda *_: None,
        "backward": autograd.backward if autograd else refuse,
        "jvp": refuse_tangents,
    }
    members = {key: staticmethod(method) for key, method in methods.items()} | {"generate_vmap_rule": True}
    defined.__class__ = _extended(torch, defined.__class__)
    defined.kernel_name, defined.kinds = name, kinds
    defined.function = type(name, (torch.autograd.Function,), members)
    if not defined._opoverload._schema.is_mutable:
        defined.register_vmap(lambda info, axes, *args: _looped(torch, defined, info.batch_size, axes, args))


def make_picklable(defined: Any, remake: Callable[[], Any]) -> None:
    """A process makes each operator once, however often it arrives: PyTorch never frees one."""
    defined.recipe = uuid.uuid4().hex, remake
    _operators[defined.recipe[0]] = defined


def _unpickled(token: str, remake: Callable[[], Any]) -> Any:
    if token not in _operators:
        _operators[token] = remake()
        _operators[token].recipe = token, remake
    return _operators[token]


def _looped(torch: Any, defined: Any, count: int, axes: Sequence[Any], args: Sequence[Any]) -> Any:
    """`torch.vmap`."""
    pairs = list(zip(args, axes, strict=True))
    calls = ((arg.select(axis, n) if type(axis) is int else arg for arg, axis in pairs) for n in range(count))
    results = [defined._opoverload(*each) for each in calls]
    if results and type(results[0]) is tuple:
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
    return torch.stack(results), 0


@cache
def _extended(torch: Any, base: Any) -> type:
    forward_ad, is_transformed = torch.autograd.forward_ad, torch._C._are_functorch_transforms_active
    is_compiling = torch.compiler.is_compiling

    class Operator(base):  # type: ignore[misc]
        def __call__(self, *args: Any, **keywords: Any) -> Any:
            if is_compiling():
                return self._opoverload(*args, **keywords)
            try:
                if (is_transformed() or forward_ad._current_level >= 0) and self._is_function(args, keywords):
                    return self.function.apply(*args, *map(keywords.get, self._names()[len(args) :]))
                return self._opoverload(*args, **keywords)
            except RuntimeError:
                self._check(dict(zip(self.kinds, args, strict=False)) | keywords)
                raise

        def _names(self) -> list[str]:
            return [argument.name for argument in self._opoverload._schema.arguments]

        def _is_function(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
            """Whether it changes no input, and is given no keyword that would be lost."""
            is_bound = keywords.keys() <= set(self._names()[len(args) :])
            return is_bound and not self._opoverload._schema.is_mutable

        def _check(self, given: Mapping[str, Any]) -> None:
            for name, value in given.items():
                kind = self.kinds.get(name)
                fits = isinstance(value, torch.Tensor if kind is np.ndarray else int | float | complex)
                if kind in _ADVICE and not fits and value is not None:
                    wanted, annotation = _ADVICE[kind]
                    raise ArgumentTypeError(
                        f"the operator of {self.kernel_name} takes {wanted} for {name!r}, and got "
                        f"{type(value).__name__}: in the kernel, annotate it as {annotation}"
                    ) from None

        def __reduce__(self) -> tuple[Any, ...]:
            return _unpickled, self.recipe

        def __deepcopy__(self, memo: Any) -> Any:
            return self

    return Operator

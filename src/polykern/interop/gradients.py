"""The backward pass of a `Functional`: a kernel or a Python function, whose parameters are matched by name.

It may take any of the forward kernel's parameters, and `grad_y` for each output `y`. A kernel writes `grad_x`
for each input `x` that has a gradient; a function returns a dict with the key "x".
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.interop import usage
from polykern.interop.functional import Functional
from polykern.runtime.kernel import Kernel

Backward: TypeAlias = Kernel | Callable[..., Mapping[str, Any]]


def gradient_of(name: str) -> str:
    return f"grad_{name}"


def _parameters(backward: Backward) -> tuple[Sequence[str], Sequence[str]]:
    """All of them, and those that have no default."""
    if isinstance(backward, Kernel):
        names = Functional.names_of(backward)
        return names, names[: len(names) - len(backward._dispatcher.function.__defaults__ or ())]
    parameters = inspect.signature(backward).parameters
    return list(parameters), [name for name, each in parameters.items() if each.default is each.empty]


class Gradients:
    """`saved` are the forward call's values that it reads, `sized` those whose shapes and dtypes it needs,
    and `incoming` the outputs whose gradients it takes."""

    def __init__(self, forward: Functional, backward: Backward, wrap: Callable[[Functional], Any]) -> None:
        """`wrap` makes a kernel the framework's own function."""
        if not callable(backward):
            raise ArgumentTypeError(f"backward must be a kernel or a function, not {backward!r:.80}")
        is_kernel, (names, required) = isinstance(backward, Kernel), _parameters(backward)
        self._name = forward.name
        self._results = [name for name in forward.inputs if is_kernel and gradient_of(name) in names]
        self.saved = tuple(name for name in forward.parameters if name in names)
        self.incoming = tuple(name for name in forward.outputs if gradient_of(name) in names)
        self.sized: tuple[str, ...] = ()
        self._lacking: list[str] = []
        known = [*forward.parameters, *map(gradient_of, (*forward.outputs, *forward.inputs * is_kernel))]
        if unknown := [name for name in required if name not in known]:
            raise ArgumentValueError(
                f"the backward pass of {forward.name} has the parameter {unknown[0]!r}, and can have only "
                + ", ".join(dict.fromkeys(known))
            )
        if not self.incoming or (is_kernel and not self._results):
            raise ArgumentValueError(
                f"the backward pass of {forward.name} must take the gradient of an output, such as "
                f"{gradient_of(next(iter(forward.outputs), 'y'))}"
                + ", and write that of an input"
                * is_kernel
            )
        self._function: Callable[..., Any] = backward
        if isinstance(backward, Kernel):
            # An output's gradient has its shape. That of an updated array comes in and goes out.
            alike = {name: gradient_of(name) for name in self.incoming}
            rules = ((name, forward.outputs[name].given) for name in self.incoming)
            alike |= {
                like: alike[n] for n, like in rules if isinstance(like, str) and like not in forward.updated
            }
            outputs = {gradient_of(name): alike.get(name, name) for name in self._results}
            size = forward.size.given
            size = alike.get(size, size) if isinstance(size, str) else size
            needed = {*outputs.values(), *forward.local_size.names}
            needed.update([size] if isinstance(size, str) else forward.size.names)
            self.sized = tuple(name for name in forward.parameters if name in needed and name not in names)
            functional = Functional(backward, outputs, size, forward.local_size.given, unused=self.sized)
            function = wrap(functional)
            # Left as it came in, an updated array's gradient is right only if the array was added to.
            self._lacking = [
                name
                for name in forward.updated
                if usage.does_more_than_add(forward.kernel, name)
                and usage.never_assigns(backward, gradient_of(name))
            ]

            def by_name(**values: Any) -> dict[str, Any]:
                results = function(**values)
                return dict(zip(self._results, results if len(outputs) > 1 else [results], strict=True))

            self._function = by_name

    def __call__(
        self, values: Mapping[str, Any], incoming: Mapping[str, Any], needed: Collection[str]
    ) -> dict[str, Any]:
        """The gradients of the `needed` inputs."""
        given = {name: values[name] for name in (*self.saved, *self.sized)}
        results = self._function(**given, **{gradient_of(name): incoming[name] for name in self.incoming})
        if not isinstance(results, Mapping):
            raise ArgumentTypeError(
                f"the backward pass of {self._name} must return a dict of gradients, by the inputs' names"
            )
        if missing := [name for name in needed if name not in results or name in self._lacking]:
            raise ArgumentValueError(
                f"the gradient of {missing[0]!r} is needed, and the backward pass of {self._name} gives "
                f"none: compute {gradient_of(missing[0])} there, or detach that input"
            )
        return {name: results[name] for name in needed}

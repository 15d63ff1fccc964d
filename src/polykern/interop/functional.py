"""A kernel as a function that allocates and returns its outputs, as PyTorch, JAX and Dask want one."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from polykern.compiler.signature import ConstType, Signature, placed, word_count
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.runtime.arguments import Arguments, checked_global_size, checked_local_size
from polykern.runtime.kernel import Kernel, Size
from polykern.runtime.layout import contiguous
from polykern.runtime.parameters import Parameter
from polykern.runtime.views import View

if TYPE_CHECKING:
    from polykern.compiler.trace import Trace

Output: TypeAlias = str | tuple[Any, Any] | Callable[..., Any]
"""The name of the input that it is like; its shape and dtype; or a function of inputs, by name, that gives
those two or an array that it is like. One that is like itself is an input too, and starts as a copy."""

Extent: TypeAlias = str | Size | Callable[..., Any] | None
"""The name of the array whose shape it is; a size; or a function of inputs and outputs, by name."""


class Shaped:
    """Stands for a contiguous array that does not exist yet. Its dtype may be its library's."""

    def __init__(self, shape: tuple[Any, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, dtype

    def __len__(self) -> int:
        """As an array's, for a user's `size=lambda x: len(x)`."""
        if not self.shape:
            raise ArgumentTypeError("len() of a 0-d array")
        return int(self.shape[0])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def view(self) -> View:
        return View(contiguous(np.dtype(self.dtype), tuple(self.shape)), 0, True, None)


class Loaded(NamedTuple):
    """Stands for a number that will be in a 0-d array, from which the kernel is to load it."""

    dtype: np.dtype[Any]
    is_weak: bool  # it counts as a Python number


def leaves(value: Any) -> list[Any]:
    """What is in a tuple at any depth, or else the value itself."""
    return [leaf for item in value for leaf in leaves(item)] if _has_items(value) else [value]


def mapped(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """The same tuples, with a function applied to the leaves of a value and of others like it."""
    if not _has_items(value):
        return function(value, *others)
    items = (mapped(function, *alike) for alike in zip(value, *others, strict=True))
    return value._make(items) if hasattr(value, "_make") else tuple(items)


def _has_items(value: Any) -> bool:
    return isinstance(value, tuple) and not isinstance(value, Loaded | View)


def _sample(value: Any) -> Any:
    """Something of the same type, for an annotation to check and convert."""

    def of(leaf: Any) -> Any:
        if isinstance(leaf, Loaded):
            return leaf.dtype.type(0).item() if leaf.is_weak else leaf.dtype.type(0)
        return leaf.view() if isinstance(leaf, Shaped) else leaf

    return mapped(of, value)


def _stand_in(value: Any, converted: Any) -> Any:
    """The launch's argument. The owner of a loaded number's view is the types that it goes through."""

    def of(leaf: Any, wanted: Any) -> Any:
        if not isinstance(leaf, Loaded):
            return wanted
        return Shaped((), leaf.dtype).view()._replace(owner=(type(_sample(leaf)), type(wanted)))

    return converted if isinstance(converted, ConstType) else mapped(of, value, converted)


class Prepared(NamedTuple):
    """What a call's shapes and integers decide."""

    arguments: Arguments
    size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    trace: Trace
    zeroed: frozenset[str]  # the outputs that must start as zeros
    consulted: frozenset[str]  # the parameters on whose values or shapes that depends


class _Rule:
    """A function of some of a kernel's parameters."""

    def __init__(self, given: Any, what: str, known: Collection[str], of_array: Callable[[Any], Any]) -> None:
        self.given, self._of_array = given, of_array
        self.names: tuple[str, ...] = (given,) if isinstance(given, str) else ()
        if callable(given):
            self.names = tuple(inspect.signature(given).parameters)
        if unknown := [name for name in self.names if name not in known]:
            raise ArgumentValueError(f"{what} names {unknown[0]!r}, and can name only {', '.join(known)}")
        self._what = what

    def __call__(self, values: Mapping[str, Any]) -> Any:
        if not isinstance(self.given, str):
            return self.given(**{n: values[n] for n in self.names}) if callable(self.given) else self.given
        if not hasattr(values[self.given], "shape"):
            raise ArgumentTypeError(f"{self._what} names {self.given!r}, which is no array")
        return self._of_array(values[self.given])


def _itself(array: Any) -> Any:
    return array


def _shape(array: Any) -> tuple[Any, ...]:
    return tuple(array.shape)


class Functional:
    """`inputs` are the parameters that a call takes, and `outputs` those that it returns, in order."""

    def __init__(
        self,
        kernel: Kernel,
        outputs: Mapping[str, Output],
        size: Extent = None,
        local_size: Extent = None,
        mutated: Sequence[str] = (),
        unused: Sequence[str] = (),
    ) -> None:
        """`mutated` are inputs that the kernel may write in place. `unused` ones only decide shapes."""
        if not isinstance(kernel, Kernel):
            raise ArgumentTypeError(f"expected a function under @pk.kernel, not {kernel!r:.80}")
        self.kernel, self.name, self.mutated = kernel, kernel.__name__, tuple(mutated)
        self.parameters = self.names_of(kernel)
        if not isinstance(outputs, Mapping) or not (outputs or mutated):
            raise ArgumentTypeError(
                f"say which parameters of {self.name}({', '.join(self.parameters)}) are its outputs, and "
                'what each is like, as in outputs={"y": "x"}'
            )
        if unknown := [name for name in (*outputs, *mutated) if name not in self.parameters]:
            raise ArgumentValueError(
                f"kernel {self.name}({', '.join(self.parameters)}) has no parameter {unknown[0]!r}"
            )
        self.updated = tuple(name for name, like in outputs.items() if isinstance(like, str) and like == name)
        known = (*self.parameters, *unused)
        self.inputs = tuple(name for name in known if name not in outputs or name in self.updated)
        self.outputs = {n: _Rule(like, f"output {n!r}", self.inputs, _itself) for n, like in outputs.items()}
        size = next(iter((*outputs, *mutated))) if size is None else size
        self.size = _Rule(size, "size", known, _shape)
        self.local_size = _Rule(local_size, "local_size", known, _shape)
        defaults = kernel._dispatcher.function.__defaults__ or ()
        pairs = zip(reversed(self.parameters), reversed(defaults), strict=False)
        self.defaults = {name: default for name, default in pairs if name in self.inputs}

    @staticmethod
    def names_of(kernel: Kernel) -> tuple[str, ...]:
        return tuple(parameter.name for parameter in kernel._dispatcher.parameters())

    @property
    def named(self) -> frozenset[str]:
        """The parameters that decide shapes and sizes."""
        return frozenset(
            n for rule in (*self.outputs.values(), self.size, self.local_size) for n in rule.names
        )

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs of a call, by name."""
        given = dict(zip(self.inputs, args, strict=False))
        values = self.defaults | given | dict(keywords)
        if len(args) > len(given) or given.keys() & keywords.keys() or values.keys() != set(self.inputs):
            got = ", ".join([f"{len(args)} by position", *keywords])
            raise ArgumentTypeError(f"{self.name} takes ({', '.join(self.inputs)}), and got {got}")
        return {name: values[name] for name in self.inputs}

    def shapes(self, inputs: Mapping[str, Any]) -> dict[str, Shaped]:
        """The outputs for these inputs."""
        shaped = {}
        for name, rule in self.outputs.items():
            match rule(inputs):
                case like if hasattr(like, "shape") and hasattr(like, "dtype"):
                    shaped[name] = Shaped(tuple(like.shape), like.dtype)
                case (shape, dtype):
                    shaped[name] = Shaped(tuple(shape) if isinstance(shape, Sequence) else (shape,), dtype)
                case other:
                    raise ArgumentTypeError(f"output {name!r} is like {other!r:.80}: give (shape, dtype)")
        return shaped

    def sizes(self, values: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """The global and local size for these inputs and outputs."""
        size = self.size(values)
        if isinstance(self.size.given, str) and not 1 <= len(size) <= 3:
            raise ArgumentValueError(
                f"{self.name} runs over the shape of {self.size.given!r}, which is {size}, and a launch has "
                "1 to 3 dimensions: reshape the arguments, or give size="
            )
        size = checked_global_size(size)
        return size, checked_local_size(self.local_size(values), size, None)

    def prepare(self, values: Mapping[str, Any], seen: Mapping[str, Any] | None = None) -> Prepared:
        """Check a call. Arrays may be `Shaped` and numbers `Loaded`. Outputs are contiguous. `seen` stands
        for the values where they decide sizes."""
        from polykern.compiler import frontend
        from polykern.compiler.analysis.coverage import coverage

        dispatcher, (size, local_size) = self.kernel._dispatcher, self.sizes(seen or values)
        given = []
        for name, rule in dispatcher.parameters():
            sample = _sample(values[name])
            given.append(_stand_in(values[name], rule(sample, f"argument {name!r}") if rule else sample))
        arguments = Arguments(self.name, [Parameter(name, None) for name in self.parameters], (), given)
        arguments.set_size(size)
        signature = Signature(len(size), arguments.types, local_size)
        if numbers := {
            first: view.owner for first, view in arguments.views.items() if type(view.owner) is tuple
        }:
            trace = frontend.trace(dispatcher.function, signature, dispatcher.options, numbers=numbers)
        else:
            trace = dispatcher._trace(signature).trace
        places = zip(self.parameters, placed(arguments.types), strict=True)
        owners = {w: name for name, (type, first) in places for w in range(first, first + word_count(type))}
        for name in map(owners.__getitem__, sorted(trace.written)):
            if name not in self.outputs and name not in self.mutated:
                raise ArgumentValueError(
                    f"kernel {self.name} writes to {name!r}, which is an input: add {name!r}: {name!r} to "
                    "outputs, and the call returns an updated copy"
                )
        covered = coverage(trace.kernel, arguments.words)
        filled = {*self.updated, *(owners[first] for first in covered.overwritten if 0 not in size)}
        consulted = frozenset(owners[word] for word in covered.consulted if word in owners)
        return Prepared(
            arguments, size, local_size, trace, frozenset(self.outputs.keys() - filled), consulted
        )

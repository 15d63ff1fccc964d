"""The launches that a kernel is built for: its `example` calls, or else those that its annotations allow."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polykern.compiler.signature import ArrayType, ArrayWords, Signature, flattened
from polykern.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    BundleError,
    CompileError,
    IntegerOverflowError,
)
from polykern.runtime.arguments import checked_global_size, checked_local_size
from polykern.runtime.bundles import demands
from polykern.runtime.bundles.values import DTYPES
from polykern.runtime.dispatcher import furthest
from polykern.runtime.parameters import annotation_scope
from polykern.spec import MAX_RANK, Word

if TYPE_CHECKING:
    from polykern.compiler.trace import Trace
    from polykern.runtime.kernel import Kernel

_MOST_ANNOTATED = 64  # signatures that unions may multiply to
_MOST_GUESSES = 2000


class Example(NamedTuple):
    """A launch. In its words, None stands for whatever would suit the compiler."""

    trace: Trace
    words: Sequence[int | None]
    strides: dict[int, int | None]  # by word


class _AnyArray(NamedTuple):
    dtype: np.dtype[Any]
    ndim: int | None


def stored_annotations(kernel: Kernel) -> list[tuple[str, Any]]:
    """Each parameter's name, and its annotation as data."""
    function, dispatcher = kernel._dispatcher.function, kernel._dispatcher
    scope = annotation_scope(function, dispatcher._enclosing)
    return [
        (name, demands.store(function.__annotations__.get(name, Any), scope))
        for name, _ in dispatcher.parameters()
    ]


def examples_of(kernel: Kernel) -> list[Example]:
    if kernel._examples:
        try:
            return [_example(kernel, *given, is_real=True) for given in kernel._examples]
        except (ArgumentTypeError, ArgumentValueError, IntegerOverflowError) as error:
            raise type(error)(f"in an example of kernel {kernel.__name__}: {error}") from None
    parameters, defaults = stored_annotations(kernel), kernel._dispatcher._defaults
    choices = [_allowed(annotation) for _, annotation in parameters]
    for position, default in enumerate(defaults, len(parameters) - len(defaults)):
        choices[position] = choices[position] or [default]
    for (name, _), allowed in zip(parameters, choices, strict=True):
        if not allowed:
            raise _needs_example(kernel, f"no annotation fixes the type or value of {name!r}")
    combinations = list(itertools.islice(itertools.product(*choices), _MOST_ANNOTATED + 1))
    if len(combinations) > _MOST_ANNOTATED:
        raise _needs_example(kernel, f"its annotations allow more than {_MOST_ANNOTATED} signatures")
    return [_with_fewest_dimensions(kernel, arguments) for arguments in combinations]


def _needs_example(kernel: Kernel, reason: str) -> BundleError:
    name = kernel.__name__
    return BundleError(
        f"kernel {name} has no signature to build, since {reason}: "
        f"give one after its definition, with {name}.example(global_size, *args, local_size=None)"
    )


def _example(
    kernel: Kernel, global_size: Any, given: tuple[Any, ...], local: Any, *, is_real: bool
) -> Example:
    """Where an example's arrays lie says nothing about later launches, and nor does a stride never taken."""
    size, arguments = checked_global_size(global_size), kernel._dispatcher._bind(given)
    arguments.set_size(size)
    signature = Signature(len(size), arguments.types, checked_local_size(local, size, None))
    trace = kernel._dispatcher._trace(signature).trace
    words: list[int | None] = [word if is_real else None for word in arguments.words]
    words[: Word.GLOBAL_SIZE] = [None] * Word.GLOBAL_SIZE
    strides: dict[int, int | None] = {}
    for argument, first in flattened(arguments.types):
        if isinstance(argument, ArrayType):
            layout, shape = ArrayWords.at(first, argument.ndim), arguments.views[first].layout.shape
            words[layout.address] = words[layout.low] = words[layout.high] = None
            for word, length in zip(layout.strides, shape, strict=True):
                is_known = word == layout.strides[-1] or (is_real and length > 1 and 0 not in shape)
                words[word] = strides[word] = arguments.words[word] if is_known else None
    return Example(trace, words + [None] * (trace.kernel.words - len(words)), strides)


def _allowed(annotation: Any) -> list[Any]:
    """An argument of each type that an annotation allows; none if it leaves the type open."""
    match annotation:
        case ["class", "bool" | "int" | "float" | "complex" as name]:
            return [demands.CLASSES[name](1)]
        case ["numpy", name] if _is_concrete(name):
            return [demands.scalar_type(name)(1)]
        case ["array", names, ndim] if all(map(_is_concrete, names)):
            return [_AnyArray(np.dtype(demands.scalar_type(name)), ndim) for name in names]
        case ["union", members] if all(each := [_allowed(member) for member in members]):
            return list(itertools.chain(*each))
        case ["tuple", items, False]:
            return list(itertools.islice(itertools.product(*map(_allowed, items)), _MOST_ANNOTATED + 1))
    return []


def _is_concrete(name: str) -> bool:
    return name in DTYPES or name in ("longlong", "ulonglong")


def _with_fewest_dimensions(kernel: Kernel, arguments: tuple[Any, ...]) -> Example:
    """The launch and the arrays have as few dimensions as the kernel can be read with."""
    failures = []
    for counts in itertools.islice(_dimension_counts(1 + _open_arrays(arguments)), _MOST_GUESSES):
        rank, *rest = counts
        try:
            return _example(kernel, (1,) * rank, _made(arguments, iter(rest)), None, is_real=False)
        except CompileError as error:
            failures.append(error)
        except ArgumentValueError as error:
            raise _needs_example(kernel, str(error).partition(":")[0]) from None
    raise furthest(failures)


def _dimension_counts(count: int) -> Iterator[list[int]]:
    """The lists of so many numbers from 1 to 3, in the order of their sums."""
    for extra in range((MAX_RANK - 1) * count + 1):
        for raised in map(Counter, itertools.combinations_with_replacement(range(count), extra)):
            if max(raised.values(), default=0) < MAX_RANK:
                yield [1 + raised[n] for n in range(count)]


def _open_arrays(argument: Any) -> int:
    if isinstance(argument, _AnyArray):
        return argument.ndim is None
    return sum(map(_open_arrays, argument)) if type(argument) is tuple else 0


def _made(argument: Any, counts: Iterator[int]) -> Any:
    if isinstance(argument, _AnyArray):
        return np.empty((1,) * (argument.ndim or next(counts)), argument.dtype)
    return tuple(_made(item, counts) for item in argument) if type(argument) is tuple else argument

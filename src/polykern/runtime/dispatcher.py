"""The dispatcher of a Python function: it reads the function once for each signature, and explains it."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from polykern.compiler.signature import ArgumentType, Options, Signature
from polykern.errors import CompileError
from polykern.runtime import ordering
from polykern.runtime.arguments import Arguments, checked_global_size, checked_local_size
from polykern.runtime.devices import observed
from polykern.runtime.launch import BaseDispatcher
from polykern.runtime.locks import SETUP
from polykern.runtime.parameters import Parameter, enclosing_names, parameters_of
from polykern.runtime.variants import Family, family_of
from polykern.spec import MAX_RANK, Word

if TYPE_CHECKING:
    from polykern.compiler.plan import Target
    from polykern.compiler.trace import Trace
    from polykern.runtime.kernel import Kernel

_MOST_TRACES = 256


class _Traced(NamedTuple):
    trace: Trace
    families: dict[Target, Family]


class Dispatcher(BaseDispatcher):
    """Launches a Python function, which is traced and compiled for each signature."""

    def __init__(self, function: types.FunctionType, options: Options) -> None:
        super().__init__(function.__name__)
        self.function = function
        self.options = options
        self._defaults = function.__defaults__ or ()
        self._enclosing = enclosing_names(function)
        self._parameters: tuple[Parameter, ...] | None = None
        self._traces: dict[Signature, _Traced] = {}

    def _shown(self, traceback: types.TracebackType | None) -> types.TracebackType | None:
        return _from_kernel(traceback, self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        """It comes back as its kernel, which is what a pickled `kernel.launch` needs."""
        return self.reduced(None)

    def reduced(self, kernel: Kernel | None) -> tuple[Any, ...]:
        from polykern.runtime.pickling import kernels, parcels

        return parcels.reduce(kernel or kernels.kernel_of(self), self.function)

    def contents(self) -> tuple[Any, ...]:
        """How it is pickled within a parcel."""
        from polykern.runtime.pickling import kernels

        return kernels.reduce_contents(self)

    def __dask_tokenize__(self) -> object:
        from polykern.runtime.pickling import parcels

        return parcels.token(self.__reduce__())

    def explain(self, given: tuple[Any, ...], target: str | None, global_size: Any, local_size: Any) -> str:
        from polykern.compiler import build

        arguments = self._bind(given)
        size = None if global_size is None else checked_global_size(global_size)
        local = checked_local_size(local_size, size, None)
        known = size or local
        failures = []
        for rank in [len(known)] if known else self._ranks(arguments.types):
            try:
                trace = self._trace(Signature(rank, arguments.types, local)).trace
                break
            except CompileError as error:
                failures.append(error)
        else:
            raise furthest(failures)
        arguments.set_size(size or (1,) * rank)
        words: list[int | None] = [*arguments.words, *[None] * (trace.kernel.words - len(arguments.words))]
        if size is None:
            words[Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + rank] = [None] * rank
        device = ordering.common_device(arguments.named_views(), None) if target is None else None
        return build.explain(
            trace, device.info.target if device else build.named_target(target or "cpu"), words
        )

    def parameters(self) -> tuple[Parameter, ...]:
        if self._parameters is None:
            self._parameters = parameters_of(self.function, self._enclosing)
        return self._parameters

    def _bind(self, given: tuple[Any, ...]) -> Arguments:
        return Arguments(self.function.__name__, self.parameters(), self._defaults, given)

    def _trace(self, signature: Signature) -> _Traced:
        """The kernel as it reads now. The local size is part of its signature only if it uses groups."""
        plain = signature._replace(local_size=None)
        traced = self._traces.get(plain) or self._traces.get(signature)
        if traced and all(watch.holds() for watch in traced.trace.watches):
            return traced

        with SETUP:
            if traced:
                self._traces.pop(traced.trace.signature, None)
                self.forget(traced.trace)
            with observed("read_source", None, kernel=self.function.__name__):
                trace = self._read(signature)
            key = signature if trace.uses_groups else plain
            traced = self._traces[key] = _Traced(trace._replace(signature=key), {})
            if len(self._traces) > _MOST_TRACES:
                self.forget(self._traces.pop(next(iter(self._traces))).trace)
        return traced

    # A bundled kernel does these three in its own way.

    def _read(self, signature: Signature) -> Trace:
        from polykern.compiler import frontend

        return frontend.trace(self.function, signature, self.options)

    def _family(self, trace: Trace, target: Target) -> Family:
        return family_of(trace, target)

    def _ranks(self, arguments: tuple[ArgumentType, ...]) -> Sequence[int]:
        """Those to try if no size is given."""
        return range(1, MAX_RANK + 1)


def _from_kernel(
    traceback: types.TracebackType | None, kernel: types.FunctionType
) -> types.TracebackType | None:
    """The kernel's own frames, which there are only if CPython ran it."""
    while traceback and traceback.tb_frame.f_globals is not kernel.__globals__:
        traceback = traceback.tb_next
    return traceback


def furthest(failures: Sequence[CompileError]) -> CompileError:
    """Of guesses at a rank: one that is too low fails at the first id, and so before any real mistake."""
    return max(failures, key=lambda error: _position(error.location))


def _position(location: Any) -> tuple[int, ...]:
    return (*_position(location.caller), location.line, location.start) if location else ()

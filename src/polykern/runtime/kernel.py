"""`@pk.kernel`."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from polykern.compiler.signature import Options
from polykern.errors import ArgumentTypeError, ArgumentValueError, CompileError
from polykern.runtime.dispatcher import Dispatcher

if TYPE_CHECKING:
    from polykern.runtime.queues import Queue

Size: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class LaunchMethod(Protocol):
    def __call__(
        self, global_size: Size, /, *args: Any, local_size: Size | None = None, queue: Queue | None = None
    ) -> None: ...


class Kernel:
    """A Python function that runs once for each work-item, on any device. `@pk.kernel` makes one."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., object]
    launch: LaunchMethod
    """`launch(global_size, *args, local_size=None, queue=None)` runs the kernel."""

    def __init__(self, function: Callable[..., object], options: Options | None = None) -> None:
        from polykern.compiler import frontend

        if not isinstance(function, types.FunctionType):
            raise ArgumentTypeError(
                f"@pk.kernel takes a plain Python function, and options by keyword; it got {function!r:.80}"
            )
        code = function.__code__
        if code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise CompileError(
                f"kernel {function.__name__} ({code.co_filename}, line {code.co_firstlineno}) has *args, "
                "**kwargs or keyword-only parameters: name each parameter, and pass a tuple for many values"
            )
        frontend.remember_source(function)
        functools.update_wrapper(self, function)
        self._dispatcher = Dispatcher(function, options or Options())
        self._examples: list[tuple[Size, tuple[Any, ...], Size | None]] = []
        self.launch = self._dispatcher.builtin()
        if "IPython" in sys.modules:
            from polykern import notebook

            notebook.follow_reloads()

    def _polykern_become(self, new: Kernel) -> None:
        """For `%autoreload`. The dispatcher stays, since a saved `launch` holds it."""
        Dispatcher.__init__(self._dispatcher, new._dispatcher.function, new._dispatcher.options)
        self.__doc__, self._examples = new.__doc__, new._examples

    def example(self, global_size: Size, /, *args: Any, local_size: Size | None = None) -> None:
        """Name a launch that `polykern build` is to compile for. It only keeps the arguments until then."""
        self._examples.append((global_size, args, local_size))

    def explain(
        self,
        *args: Any,
        target: str | None = None,
        global_size: Size | None = None,
        local_size: Size | None = None,
    ) -> str:
        """What the compiler makes of the kernel for these arguments. It needs no device, and runs nothing.

        `target` is "cpu", "cuda", "opencl", "spirv" or a processor such as "sm_80" or "gfx942"; by default
        it is the arrays' device.
        """
        try:
            return self._dispatcher.explain(args, target, global_size, local_size)
        except CompileError as error:
            raise error.with_traceback(None) from None

    def __call__(self, *args: object, **keywords: object) -> NoReturn:
        raise ArgumentTypeError(
            f"a kernel is not called: run it with {self.__name__}.launch(global_size, ...)"
        )

    def __getitem__(self, key: object) -> NoReturn:
        raise ArgumentTypeError(
            f"a kernel takes no [blocks, threads]: run it with {self.__name__}.launch(global_size, ...), "
            "where global_size counts work-items"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._dispatcher.reduced(self)

    def __dask_tokenize__(self) -> object:
        return self._dispatcher.__dask_tokenize__()

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def _polykern_contents(self) -> tuple[Any, ...]:
        return self._dispatcher.contents()

    def _polykern_arrive(self, functions: Sequence[types.FunctionType], classes: Sequence[type]) -> None:
        from polykern.runtime.pickling.kernels import Arrived

        self._dispatcher = Arrived(self, functions, classes)
        self.launch = self._dispatcher.builtin()

    def __repr__(self) -> str:
        code, chosen = self._dispatcher.function.__code__, self._dispatcher.options._asdict()
        parameters, usual = ", ".join(code.co_varnames[: code.co_argcount]), Options()._asdict()
        options = "".join(f", {name}={value}" for name, value in chosen.items() if value != usual[name])
        return f"<pk.Kernel {self.__module__}.{self.__qualname__}({parameters}){options}>"


@overload
def kernel(
    function: Callable[..., object],
    /,
    *,
    strict: bool = ...,
    fastmath: bool = ...,
    boundscheck: bool = ...,
    float_type: DTypeLike = ...,
) -> Kernel: ...
@overload
def kernel(
    *, strict: bool = ..., fastmath: bool = ..., boundscheck: bool = ..., float_type: DTypeLike = ...
) -> Callable[[Callable[..., object]], Kernel]: ...
def kernel(
    function: Callable[..., object] | None = None,
    /,
    *,
    strict: bool = False,
    fastmath: bool = False,
    boundscheck: bool = True,
    float_type: DTypeLike = np.float64,
) -> Kernel | Callable[[Callable[..., object]], Kernel]:
    """Make a function a kernel. It is compiled at its first launch with each set of argument types.

    `strict` forbids fusing and reordering floating-point operations, and `fastmath` allows more of it.
    `boundscheck=False` removes the index checks. `float_type` is the type of Python floats in the kernel.
    """
    for name, flag in ("strict", strict), ("fastmath", fastmath), ("boundscheck", boundscheck):
        if not isinstance(flag, bool | np.bool_):
            raise ArgumentTypeError(f"{name} must be True or False, not {flag!r}")
    if strict and fastmath:
        raise ArgumentValueError("a kernel cannot be both strict and fastmath")
    options = Options(bool(strict), bool(fastmath), bool(boundscheck), _float_type(float_type))
    return functools.partial(Kernel, options=options) if function is None else Kernel(function, options)


def _float_type(float_type: DTypeLike) -> np.dtype[Any]:
    with suppress(TypeError):
        if (dtype := np.dtype(float_type)) in (np.float32, np.float64):
            return dtype
    raise ArgumentValueError(f"float_type must be np.float32 or np.float64, not {float_type!r}")

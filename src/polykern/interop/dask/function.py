"""`pk.dask_function`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import dask.config
import numpy as np
from dask.base import is_dask_collection
from dask.utils import format_bytes, parse_bytes

from polykern.compiler.blocks.reach import Reach
from polykern.compiler.blocks.shifting import LONGEST, Parts, apart
from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    ArrayWords,
    ConstType,
    TupleType,
    placed,
    word_count,
)
from polykern.errors import ArgumentTypeError, ArgumentValueError, CompileError
from polykern.interop.dask.blocks import Program
from polykern.interop.dask.graphs import Argument, Graph
from polykern.interop.dask.tiling import Chunks, Tiling
from polykern.interop.functional import Extent, Functional, Output, Prepared, Shaped
from polykern.runtime import creation
from polykern.runtime.kernel import Kernel
from polykern.runtime.layout import integers
from polykern.spec import Word

_MOST_CHUNKS = 8  # that one window may be as large as, unless it is small anyway


class DaskFunction:
    """A kernel as a function of Dask arrays. `pk.dask_function` makes one."""

    def __init__(
        self,
        kernel: Kernel,
        outputs: Mapping[str, Output],
        size: Extent,
        local_size: Extent,
        halo: int | Sequence[int] | None,
        chunks: Any,
    ) -> None:
        self._functional = Functional(kernel, outputs, size, local_size)
        self._settings = kernel, outputs, size, local_size, halo, chunks
        self._halo, self._chunks = None if halo is None else integers(halo, "halo"), chunks
        if self._halo is not None and min(self._halo, default=-1) < 0:
            raise ArgumentValueError(f"halo is a number of elements, or one for each dimension, not {halo!r}")
        self._last_plan: tuple[object, Tiling, Program] | None = None
        self.__name__ = kernel.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return DaskFunction, self._settings

    def __repr__(self) -> str:
        inputs, outputs = map(", ".join, (self._functional.inputs, self._functional.outputs))
        return f"<pk.dask_function {self.__name__}({inputs}) -> {outputs}>"

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """The outputs, as lazy Dask arrays: one, or a tuple of several."""
        functional = self._functional
        inputs = {name: _native(value, name) for name, value in functional.bind(args, keywords).items()}
        for name in functional.named & inputs.keys():
            if isinstance(inputs[name], da.Array) and not inputs[name].ndim:
                raise ArgumentValueError(
                    f"{name} decides a shape or size, so it cannot be lazy: compute it first"
                )
        values = {name: _stand_in(value, nested=False) for name, value in inputs.items()}
        shapes = functional.shapes(values)
        shapes = {
            n: Shaped(creation.shape_of(s.shape), creation.dtype_of(s.dtype)) for n, s in shapes.items()
        }
        prepared = functional.prepare(values | shapes)
        if prepared.trace.breakpoint:
            raise CompileError("breakpoint() cannot stop a worker: take it out", prepared.trace.breakpoint)
        pairs = zip(functional.parameters, placed(prepared.arguments.types), strict=True)
        described = [each for n, place in pairs for each in _flattened(n, inputs.get(n), *place, prepared)]
        by_name = {argument.name: argument for argument, _ in described}
        outputs = [by_name[name] for name in shapes]
        if 0 in prepared.size:
            results = [da.zeros(o.shape, dtype=o.dtype) if o.source is None else o.source for o in outputs]
        else:
            results = self._over_blocks(prepared, described, outputs)
        return tuple(results) if len(results) > 1 else results[0]

    def _over_blocks(
        self,
        prepared: Prepared,
        described: Sequence[tuple[Argument, ArgumentType]],
        outputs: Sequence[Argument],
    ) -> list[Any]:
        trace, size, arguments = prepared.trace, prepared.size, [argument for argument, _ in described]
        if max(*size, *(length for argument in arguments for length in argument.shape), 0) > LONGEST:
            raise ArgumentValueError(f"a size or length is too large for Dask blocks: the limit is {LONGEST}")
        signature = trace.signature._replace(arguments=tuple(type for _, type in described))
        known = {Word.GLOBAL_SIZE + dimension: length for dimension, length in enumerate(size)}
        for argument, type in described:
            if isinstance(type, ArrayType):
                known |= zip(ArrayWords.at(argument.first, type.ndim).shape, argument.shape, strict=True)
            elif isinstance(argument.source, tuple):
                known |= enumerate(argument.source, argument.first)
        inputs = {each.first: each.source.chunks for each in arguments if isinstance(each.source, da.Array)}
        firsts = [output.first for output in outputs]
        chunks = self._launch_chunks(size, outputs, inputs)
        key, plan = (trace.digest, trace.prints, signature, known, inputs, chunks), self._last_plan
        if plan is None or plan[0] != key:  # Steps in time have the same plan.
            trace = apart(trace, signature)
            reach = Reach(trace.kernel, signature, known, firsts)
            tiling = Tiling(reach, size, signature.local_size, inputs, firsts, self._halo_for(size), chunks)
            program = Program.of(trace, signature, Parts.of(trace, tiling.split, tiling.windows.values()))
            plan = self._last_plan = key, tiling, program
        _, tiling, program = plan
        graph = Graph(tiling, program, arguments, {o.first: o.name in prepared.zeroed for o in outputs})
        self._refuse_large_windows(graph, tiling, arguments)
        return graph.arrays(self.__name__)

    def _halo_for(self, size: Sequence[int]) -> tuple[int, ...] | None:
        if self._halo and len(self._halo) not in (1, len(size)):
            raise ArgumentValueError(
                f"halo {self._halo} needs one entry for each dimension of the size, {size}"
            )
        return self._halo and self._halo * (len(size) // len(self._halo))

    def _launch_chunks(
        self, size: Sequence[int], outputs: Sequence[Argument], inputs: Mapping[int, Chunks]
    ) -> Any:
        """None where the inputs' chunks decide."""
        if self._chunks is None and any(len(lengths) > 1 for own in inputs.values() for lengths in own):
            return None
        chunks = "auto" if self._chunks is None else self._chunks
        try:
            return da.core.normalize_chunks(chunks, tuple(size), dtype=outputs[0].dtype)
        except (ValueError, TypeError) as error:
            raise ArgumentValueError(f"chunks={chunks!r} does not suit the size {size}: {error}") from None

    def _refuse_large_windows(self, graph: Graph, tiling: Tiling, arguments: Sequence[Argument]) -> None:
        """Joining an array that is too large for a worker would only fail later."""
        lazy = [argument.source for argument in arguments if isinstance(argument.source, da.Array)]
        chunk = max((math.prod(each.chunksize) * each.itemsize for each in lazy), default=0)
        limit = max(_MOST_CHUNKS * chunk, parse_bytes(dask.config.get("array.chunk-size")))
        names = {argument.first: argument.name for argument in arguments}
        for position, (name, _, source, _, dtype) in enumerate(arguments):
            if dtype is None or (source is None and not tiling.joined):
                continue
            needed = (
                max(math.prod(map(len, spans[position])) for spans in graph.spans.values()) * dtype.itemsize
            )
            if needed > limit:
                reason = (
                    f"its work-items may write anywhere in {names[next(iter(tiling.joined.values()))]}, "
                    "which rules out blocks. Let each write a part of its own, or only pk.atomic_add to it"
                    if tiling.joined
                    else "its indices may reach that far. If they stay near the work-item's ids, give halo="
                )
                raise ArgumentValueError(
                    f"one task of kernel {self.__name__} would hold {format_bytes(needed)} of {name}, since "
                    f"{reason}. If workers have room, raise Dask's array.chunk-size setting"
                )


def _mapped(value: tuple[Any, ...], items: Iterator[Any]) -> Any:
    return value._make(items) if hasattr(value, "_make") else tuple(items)


def _native(value: Any, name: str) -> Any:
    if isinstance(value, tuple):
        return _mapped(value, (_native(item, name) for item in value))
    if not isinstance(value, da.Array):
        if is_dask_collection(value) or type(value).__name__ == "Future":
            raise ArgumentTypeError(
                f"{name} is a {type(value).__name__}: pass a Dask array, or compute it first"
            )
        return value
    if any(map(math.isnan, value.shape)):
        raise ArgumentValueError(
            f"the chunks of {name} have unknown sizes: call .compute_chunk_sizes() on it"
        )
    if isinstance(value._meta, np.ma.MaskedArray):
        raise ArgumentTypeError(
            f"{name} is masked, which a kernel would not see: pass da.ma.filled(...) of it"
        )
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def _stand_in(value: Any, *, nested: bool) -> Any:
    """An array of no dimensions, such as a lazy `x.mean()`, is the scalar that it computes to."""
    if isinstance(value, tuple):
        return _mapped(value, (_stand_in(item, nested=True) for item in value))
    if not isinstance(value, da.Array):
        return value
    if not value.ndim:
        return np.zeros((), value.dtype)[()]
    shaped = Shaped(tuple(map(int, value.shape)), creation.dtype_of(value.dtype))
    return shaped.view() if nested else shaped


def _is_lazy(value: Any) -> bool:
    return any(map(_is_lazy, value)) if isinstance(value, tuple) else isinstance(value, da.Array)


def _flattened(
    name: str, value: Any, type: ArgumentType, first: int, prepared: Prepared
) -> Iterator[tuple[Argument, ArgumentType]]:
    if isinstance(type, ConstType):
        if _is_lazy(value):
            raise ArgumentTypeError(f"{name} is compiled in, so it cannot be lazy: compute it first")
    elif isinstance(type, TupleType):
        for number, (item, place) in enumerate(zip(value, placed(type.items, first), strict=True)):
            yield from _flattened(f"{name}[{number}]", item, *place, prepared)
    elif isinstance(type, ArrayType):
        if value is not None and not isinstance(value, da.Array):
            value = da.from_array(creation.asarray(value).numpy(), chunks=-1)
        yield Argument(name, first, value, prepared.arguments.views[first].layout.shape, type.dtype), type
    else:
        words = tuple(prepared.arguments.words[first : first + word_count(type)])
        yield Argument(name, first, value if _is_lazy(value) else words, (), None), type

"""What a worker runs. It gets the kernel as IR, so it needs no source and reads none."""

from __future__ import annotations

import hashlib
import json
import math
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from polykern.compiler.blocks.shifting import Parts, shifted
from polykern.compiler.ir import serial_reader, serial_writer
from polykern.compiler.plan import Target
from polykern.compiler.printing import OUTPUT_TYPE
from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    NumpyScalar,
    PythonScalar,
    Signature,
    total_words,
)
from polykern.compiler.trace import Trace
from polykern.errors import ArgumentTypeError, ArgumentValueError, CompileError, Error
from polykern.runtime import creation, workers
from polykern.runtime.arguments import Arguments, scalar_words
from polykern.runtime.launch import BaseDispatcher, Effects
from polykern.runtime.locks import SETUP
from polykern.runtime.parameters import Parameter
from polykern.runtime.pickling import contents
from polykern.runtime.variants import Family, family_of

_HUGE_PAGE = 2 << 20
_CONVERSIONS = {
    PythonScalar.BOOL: bool,
    PythonScalar.INT: int,
    PythonScalar.FLOAT: float,
    PythonScalar.COMPLEX: complex,
}


class Program(NamedTuple):
    """A traced kernel. Its signature has no tuples or constants."""

    signature: Signature
    ir: bytes
    written: tuple[int, ...]
    prints: tuple[bytes, tuple[str, ...]]
    parts: Parts

    @classmethod
    def of(cls, trace: Trace, signature: Signature, parts: Parts) -> Self:
        text = json.dumps(serial_writer.write(trace.kernel, _extended(signature, 0)))
        templates, writer = contents.write(trace.prints)
        prints = templates, tuple(function.__code__.co_filename for function in writer.functions)
        written = tuple(sorted(trace.written))
        return cls(signature, zlib.compress(text.encode()), written, prints, parts)


def _extended(signature: Signature, words: int) -> Signature:
    """With the words that `shifted` adds, and the array of `print`. Stored IR counts its arguments."""
    more = NumpyScalar(np.dtype(f"V{8 * words}"))
    return signature._replace(arguments=(*signature.arguments, more, OUTPUT_TYPE))


class _Dispatcher(BaseDispatcher):
    """It takes each word of a scalar as an integer."""

    def __init__(self, program: Program) -> None:
        signature, count = program.signature, 2 * (len(program.parts.split) + len(program.parts.windows))
        extended = _extended(signature, count)
        kernel = serial_reader.read(json.loads(zlib.decompress(program.ir)), extended)
        prints = contents.read(*program.prints)[0]
        kernel = shifted(kernel, extended, total_words(signature), program.parts)
        if not prints:
            kernel = kernel._replace(words=total_words(signature) + count)
        super().__init__(kernel.name)
        digest = hashlib.sha256(repr(program._replace(prints=(b"", ()))).encode()).hexdigest()
        self._effects = Trace(
            kernel=kernel,
            signature=signature,
            options=kernel.options,
            digest=digest,
            watches=(),
            written=frozenset(program.written),
            uses_groups=bool(signature.local_size),
            parameters=(),
            locations={},
            function=cast(Any, _checked),  # Any function of this module will do.
            breakpoint=None,
            prints=prints,
        )
        self._parameters: tuple[Parameter, ...] = ()
        self._families: dict[Target, Family] = {}
        self.launch = self.builtin()

    def parameters(self) -> tuple[Parameter, ...]:
        return self._parameters

    def _bind(self, given: tuple[Any, ...]) -> Arguments:
        self._parameters = tuple(Parameter(str(number), None) for number in range(len(given)))
        return Arguments(self.name, self._parameters, (), given)

    def _trace(self, signature: Signature) -> tuple[Effects, dict[Target, Family]]:
        return self._effects, self._families

    def _family(self, trace: Trace, target: Target) -> Family:
        if target.is_source:
            raise CompileError(
                f"a block of kernel {self.name} cannot run on this device, which needs its source"
            )
        return family_of(trace, target)


_dispatcher = lru_cache(maxsize=64)(_Dispatcher)


class Piece(NamedTuple):
    """Where a chunk, or a part of one, goes in a window."""

    start: tuple[int, ...]
    shape: tuple[int, ...]


def _checked(name: str, chunk: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Dask takes an array's word for its chunks, and a kernel's proofs cannot."""
    if isinstance(chunk, np.ma.MaskedArray):
        raise ArgumentTypeError(
            f"{name} is masked, which a kernel would not see: pass da.ma.filled(...) of it"
        )
    array = (
        creation.asarray(chunk).numpy()
        if hasattr(chunk, "__dlpack__") and not isinstance(chunk, np.ndarray)
        else np.asarray(chunk)
    )
    if array.shape != shape or array.dtype != dtype:
        raise ArgumentValueError(
            f"Dask says that a chunk of {name} is {dtype} of shape {shape}, and it is {array.dtype} of shape "
            f"{array.shape}: correct the dtype= or chunks= of the step that makes it"
        )
    return array


def _allocated(shape: tuple[int, ...], dtype: np.dtype[Any], is_zeroed: bool) -> NDArray[Any]:
    """A large array starts at a huge page, which halves the time that its first use takes."""
    make, nbytes = np.zeros if is_zeroed else np.empty, math.prod(shape) * dtype.itemsize
    if nbytes < 4 * _HUGE_PAGE:
        return make(shape, dtype)
    memory = make(nbytes + _HUGE_PAGE, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:nbytes].view(dtype).reshape(shape)


def part(
    chunk: Any, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], index: tuple[slice, ...]
) -> Any:
    """A halo is copied, or it would keep its whole chunk in memory."""
    whole = _checked(name, chunk, shape, dtype)
    return whole[index].copy() if 2 * whole[index].size < whole.size else whole[index]


def window(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], pieces: Sequence[Piece], *parts: Any
) -> Any:
    arrays = [_checked(name, each, piece.shape, dtype) for piece, each in zip(pieces, parts, strict=True)]
    if len(arrays) == 1:
        return np.require(arrays[0], requirements="A")  # What came over a socket may lie anywhere.
    joined = _allocated(shape, dtype, False)
    for (start, _), array in zip(pieces, arrays, strict=True):
        joined[tuple(slice(first, first + n) for first, n in zip(start, array.shape, strict=True))] = array
    return joined


class Fresh(NamedTuple):
    """An output that starts from no input."""

    shape: tuple[int, ...]
    is_zeroed: bool


class Call(NamedTuple):
    """One block's launch. `outputs` has each one's position, and how many new axes to put before it."""

    program: Program
    ids: tuple[range, ...]
    words: tuple[int, ...]
    outputs: tuple[tuple[int, int], ...]

    def __call__(self, *values: Any) -> Any:
        """A scalar is its words, or else an array of no dimensions."""
        types, arrays = self.program.signature.arguments, list(values)
        arguments: list[Any] = []
        for position, _ in self.outputs:
            value, type = values[position], cast(ArrayType, types[position])
            if isinstance(value, Fresh):
                arrays[position] = _allocated(value.shape, type.dtype, value.is_zeroed)
            else:
                arrays[position] = value.copy()
        for value, each in zip(arrays, types, strict=True):
            arguments += [value] if isinstance(each, ArrayType) else _words_of(value, each)
        with SETUP:
            launch = _dispatcher(self.program).launch
        size, queue = tuple(map(len, self.ids)), workers.worker_device().default_queue
        try:
            launch(size, *arguments, *self.words, local_size=self.program.signature.local_size, queue=queue)
        except Error as error:
            if error.args and isinstance(text := error.args[0], str):
                error.args = (
                    re.sub(r"(?<=, work-item )(\d+|\([\d, ]+\))(?=\)\n)", self._in_whole, text),
                    *error.args[1:],
                )
            raise
        results = tuple(arrays[position][(None,) * count + (...,)] for position, count in self.outputs)
        return results if len(results) > 1 else results[0]

    def _in_whole(self, found: re.Match[str]) -> str:
        ids = tuple(own.start + int(n) for own, n in zip(self.ids, re.findall(r"\d+", found[0]), strict=True))
        return str(ids if len(ids) > 1 else ids[0])


def _words_of(value: Any, type: ArgumentType) -> Sequence[int]:
    if isinstance(value, tuple):
        return value
    number = _CONVERSIONS[type](value) if isinstance(type, PythonScalar) else value[()]
    found, words = scalar_words(number, "a scalar that Dask computed")
    if isinstance(type, PythonScalar) and found is not type:
        raise ArgumentValueError(f"Dask computed {number} for an int parameter: annotate it as np.uint64")
    return words

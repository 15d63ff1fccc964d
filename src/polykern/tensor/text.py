"""A kernel's lines and parameters, and where a work-item's tiles lie in its arrays."""

from __future__ import annotations

import hashlib
import linecache
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from polykern.compiler.signature import named_dtype
from polykern.runtime.kernel import Kernel
from polykern.tensor.choosing import Choice
from polykern.tensor.terms import COLUMNS, ROWS, Axis, Span, Stage, Term

_MOST_KERNELS = 256


class Source(NamedTuple):
    """Each argument is a stored term, a term that is a number of the call, or a number that follows from
    the shapes. The first is the stage's own."""

    name: str
    text: str
    parameters: Sequence[str]
    arguments: Sequence[Term | float]
    global_size: tuple[int, ...]


@lru_cache(maxsize=_MOST_KERNELS)
def kernel_of(name: str, text: str) -> Kernel:
    import polykern

    file = f"<polykern {name} {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    namespace = {"__name__": "fused", "math": math, "np": np, "pk": polykern}
    if "bfloat16" in text:
        namespace["bfloat16"] = named_dtype("bfloat16").type
    exec(compile(text, file, "exec"), namespace)
    return Kernel(namespace[name])  # type: ignore[arg-type]


class Text:
    """`starts` names the work-item's first index along each axis."""

    def __init__(self, stage: Stage, choice: Choice) -> None:
        self._choice = choice
        self._lines: list[str] = []
        self._indent, self._count = 1, 0
        self.starts: dict[Axis, str] = {}
        self._ends: dict[Axis, str] = {}
        self._parameters: dict[str, Term | float] = {"out": stage.result}
        self._size = self._place(stage)

    def source(self, name: str) -> Source:
        text = "\n".join([f"def {name}({', '.join(self._parameters)}):", *self._lines, ""])
        return Source(name, text, list(self._parameters), list(self._parameters.values()), self._size)

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    def assign(self, text: str, prefix: str = "t") -> str:
        self._count += 1
        self.line(f"{prefix}{self._count} = {text}")
        return f"{prefix}{self._count}"

    def parameter(self, prefix: str, argument: Term | float) -> str:
        self._parameters[name := f"{prefix}{len(self._parameters)}"] = argument
        return name

    def _place(self, stage: Stage) -> tuple[int, ...]:
        """Find the work-item's indices, and give the global size."""
        choice, size = self._choice, []
        if stage.batch:
            rest = "pk.global_id(0)"
            for axis in reversed(stage.batch[1:]):
                length = self.parameter("length", axis.length)
                self.starts[axis], rest = (
                    self.assign(f"{rest} % {length}", "i"),
                    self.assign(f"{rest} // {length}", "i"),
                )
            self.starts[stage.batch[0]] = self.assign(rest, "i")
            size.append(math.prod(axis.length for axis in stage.batch))
        tiled = [axis for axis in stage.sides if axis and axis.span is Span.TILE]
        if choice.steps:
            return *size, *self._place_in_steps(tiled, len(size))
        for number, axis in enumerate(tiled, len(size)):
            self.starts[axis] = self.assign(f"pk.global_id({number}) * {choice.lengths[axis]}", "i")
        return (*size, *map(choice.count, tiled)) or (1,)

    def _place_in_steps(self, sides: Sequence[Axis], first: int) -> list[int]:
        """Work-items in a row go to one thread of a CPU. With the longer side outermost, each thread reads
        only its own part of the larger operand."""
        order = 1 if sides[ROWS].length >= sides[COLUMNS].length else -1
        is_tall = self.parameter("is_tall", order > 0)
        for axis, tall, wide in zip(sides, (first, first + 1), (first + 1, first), strict=True):
            step = self.parameter("step", self._choice.steps[axis])
            index = f"pk.global_id({tall}) if {is_tall} else pk.global_id({wide})"
            self.starts[axis] = self.assign(f"({index}) * {step}", "i")
            self._ends[axis] = self.assign(f"{self.starts[axis]} + {step}", "end")
        return [self._choice.count(axis) for axis in sides[::order]]

    def array(self, term: Term, name: str = "", *, is_cut: bool = True, depths: str = ":") -> str:
        """A stored term as a matrix. It comes with the axes that `Term.dimensions` gives."""
        name = name or self.parameter("a", term)
        ends = [self._ends.get(axis, "") if axis and is_cut else "" for axis in term.sides]
        if term.node.is_packed:
            return f"{name}._replace(columns=min({name}.columns, {ends[COLUMNS]}))" if ends[COLUMNS] else name
        indices = [self.starts[axis] for axis in term.dimensions if axis.span is Span.ONE]
        for axis, end in zip(term.sides, ends, strict=True):
            indices.append("None" if not axis else depths if axis.span is Span.DEPTH else f":{end}")
        matrix = name if indices == [":", ":"] else f"{name}[{', '.join(indices)}]"
        return f"{matrix}.T" if self._choice.is_turned else matrix

    def side(self, axis: Axis) -> int | None:
        """The side of the kernel's own tiles along which an axis goes."""
        return 1 - axis.side if self._choice.is_turned and axis.side is not None else axis.side

    def _sides(self, term: Term) -> tuple[Axis | None, ...]:
        return term.sides[:: -1 if self._choice.is_turned else 1]

    def origin(self, term: Term) -> str:
        return "({}, {})".format(*(self.starts.get(axis, 0) if axis else 0 for axis in self._sides(term)))

    def shape(self, term: Term) -> tuple[int, ...]:
        return tuple(self._choice.lengths[axis] if axis else 1 for axis in self._sides(term))

    def unreduced(self, term: Term) -> tuple[int, ...]:
        """The shape of the tile that a reduction takes."""
        assert term.inner
        (rows, columns), length = self.shape(term), self._choice.lengths[term.inner]
        return (length, columns) if self.side(term.inner) == ROWS else (rows, length)

    @contextmanager
    def looping(self, axis: Axis, start: str, stop: str) -> Iterator[str]:
        counter = self.starts[axis] = f"k{self._count}"
        self.line(f"for {counter} in range({start}, {stop}, {self._choice.lengths.get(axis, 1)}):")
        self._indent += 1
        yield counter
        self._indent -= 1

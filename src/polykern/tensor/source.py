"""Writes a stage in the kernel language. The text holds no length of an array, and nothing of the user's."""

from __future__ import annotations

import hashlib
import linecache
import math
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from polykern.compiler.signature import named_dtype
from polykern.runtime.kernel import Kernel
from polykern.tensor.choosing import Choice
from polykern.tensor.nodes import DType, Op, computed, is_float, is_narrow
from polykern.tensor.splitting import DEPTH_MULTIPLE
from polykern.tensor.terms import COLUMNS, ROWS, Axis, Span, Stage, Term
from polykern.tensor.totals import Total, together

_COMBINING = {"sum": "np.add", "max": "np.maximum", "min": "np.minimum"}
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


def write(stage: Stage, choice: Choice) -> Source:
    return _Writer(stage, choice).source


def _type(dtype: DType) -> str:
    return "bfloat16" if dtype.name == "bfloat16" else f"np.{dtype.name}"


def _literal(number: float) -> str:
    return repr(number).replace("inf", "math.inf").replace("nan", "math.nan")


def _identity(name: str, dtype: DType) -> str:
    if name == "sum" or dtype.kind == "b":
        return "0" if name == "sum" else repr(name == "min")
    low, high = (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _literal(low if name == "max" else high)


class _Writer:
    def __init__(self, stage: Stage, choice: Choice) -> None:
        self._choice, self._bounded = choice, stage.bounded
        self._lines: list[str] = []
        self._indent, self._count = 1, 0
        self._names: ChainMap[Term, str] = ChainMap()
        self._shapes: dict[Term, tuple[int, ...]] = {}  # of the values, which may be broadcast or be no tiles
        self._starts: dict[Axis, str] = {}
        self._ends: dict[Axis, str] = {}
        self._totals = [term for term in stage.value.walk() if term.is_total]
        self._parameters: dict[str, Term | float] = {"out": stage.result}
        size = self._place(stage)
        value = self._filled(stage.value, self._value(stage.value), self._shape(stage.result))
        self._line(
            f"pk.tile_store({self._array(stage.result, 'out')}, {self._origin(stage.result)}, {value})"
        )
        kinds = ("product", stage.has(Op.PRODUCT)), ("reduction", stage.has(Op.REDUCE))
        name = "_".join(["fused", *(kind for kind, is_there in kinds if is_there)])
        text = "\n".join([f"def {name}({', '.join(self._parameters)}):", *self._lines, ""])
        self.source = Source(name, text, list(self._parameters), list(self._parameters.values()), size)

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    def _assign(self, text: str, prefix: str = "t") -> str:
        self._count += 1
        self._line(f"{prefix}{self._count} = {text}")
        return f"{prefix}{self._count}"

    def _parameter(self, prefix: str, argument: Term | float) -> str:
        self._parameters[name := f"{prefix}{len(self._parameters)}"] = argument
        return name

    def _place(self, stage: Stage) -> tuple[int, ...]:
        """Find the work-item's indices, and give the global size. Work-items in a row go to one thread of a
        CPU, which keeps a strip of the right operand in its cache if they go down the columns."""
        choice, size = self._choice, []
        if stage.batch:
            rest = "pk.global_id(0)"
            for axis in reversed(stage.batch[1:]):
                length = self._parameter("length", axis.length)
                self._starts[axis], rest = (
                    self._assign(f"{rest} % {length}", "i"),
                    self._assign(f"{rest} // {length}", "i"),
                )
            self._starts[stage.batch[0]] = self._assign(rest, "i")
            size.append(math.prod(axis.length for axis in stage.batch))
        for axis in filter(None, stage.sides[:: -1 if choice.steps else 1]):
            if axis.span is Span.TILE:
                step = self._parameter("step", choice.steps[axis]) if choice.steps else choice.lengths[axis]
                self._starts[axis] = self._assign(f"pk.global_id({len(size)}) * {step}", "i")
                if choice.steps:
                    self._ends[axis] = self._assign(f"{self._starts[axis]} + {step}", "end")
                size.append(choice.count(axis))
        return tuple(size) or (1,)

    # Arrays

    def _array(self, term: Term, name: str = "", *, is_cut: bool = True, depths: str = ":") -> str:
        """A stored term as a matrix. It comes with the axes that `Term.dimensions` gives."""
        name = name or self._parameter("a", term)
        ends = [self._ends.get(axis, "") if axis and is_cut else "" for axis in term.sides]
        if term.node.is_packed:
            return f"{name}._replace(columns=min({name}.columns, {ends[COLUMNS]}))" if ends[COLUMNS] else name
        indices = [self._starts[axis] for axis in term.dimensions if axis.span is Span.ONE]
        for axis, end in zip(term.sides, ends, strict=True):
            indices.append("None" if not axis else depths if axis.span is Span.DEPTH else f":{end}")
        matrix = name if indices == [":", ":"] else f"{name}[{', '.join(indices)}]"
        return f"{matrix}.T" if self._choice.is_turned else matrix

    def _side(self, axis: Axis) -> int | None:
        """The side of the kernel's own tiles along which an axis goes."""
        return 1 - axis.side if self._choice.is_turned and axis.side is not None else axis.side

    def _sides(self, term: Term) -> tuple[Axis | None, ...]:
        return term.sides[:: -1 if self._choice.is_turned else 1]

    def _origin(self, term: Term) -> str:
        return "({}, {})".format(*(self._starts.get(axis, 0) if axis else 0 for axis in self._sides(term)))

    def _shape(self, term: Term) -> tuple[int, ...]:
        return tuple(self._choice.lengths[axis] if axis else 1 for axis in self._sides(term))

    def _unreduced(self, term: Term) -> tuple[int, ...]:
        """The shape of the tile that a reduction takes."""
        assert term.inner
        (rows, columns), length = self._shape(term), self._choice.lengths[term.inner]
        return (length, columns) if self._side(term.inner) == ROWS else (rows, length)

    # Values

    def _value(self, term: Term) -> str:
        """It has the node's dtype, except that 16-bit floats are float32."""
        while term.is_total and term not in self._names:
            self._sweep(term)
        if term not in self._names:
            self._define(term, self._compute(term))
        return self._names[term]

    def _define(self, term: Term, name: str) -> None:
        is_tile = term.is_stored or term.inner or term.does(Op.INDICES)
        shapes = [self._shape(term)] if is_tile else [self._shapes[each] for each in term.operands]
        self._names[term], self._shapes[term] = name, np.broadcast_shapes(*shapes)

    def _filled(self, term: Term, value: str, shape: tuple[int, ...]) -> str:
        """A term's value as a tile of this very shape."""
        if self._shapes[term] == shape:
            return value
        return self._assign(f"np.where(pk.tile_full({shape}, True, np.bool), {value}, {value})")

    def _as(self, term: Term, dtype: DType) -> str:
        is_ready = term.node.python_class or computed(term.node.dtype) == dtype
        return self._value(term) if is_ready else f"{_type(dtype)}({self._value(term)})"

    def _compute(self, term: Term) -> str:
        node, widened = term.node, "np.float32({})" if is_narrow(term.node.dtype) else "{}"
        if term.is_stored:
            load = (
                f"pk.tile_load({self._array(term, is_cut=False)}, {self._origin(term)}, {self._shape(term)})"
            )
            return self._assign(widened.format(load))
        match node.op:
            case Op.LITERAL:
                return _literal(node.data)
            case Op.NUMBER | Op.LENGTH:
                return widened.format(self._parameter("s", term if node.op is Op.NUMBER else node.data))
            case Op.MAP:
                name, dtypes = node.data
                operands = (
                    self._as(*pair) for pair in zip(term.operands, map(computed, dtypes), strict=True)
                )
                if name == "np.multiply" and is_float(node.dtype) and node in self._bounded:
                    # Fused with `- maximum`, the product would not be rounded, and might exceed it.
                    return self._assign(f"pk.fma({', '.join(operands)}, -0.0)")
                return self._assign(f"{name}({', '.join(operands)})")
            case Op.CAST if (node.data and is_narrow(node.dtype)) or term.operands[0].node.python_class:
                return self._assign(widened.format(f"{_type(node.dtype)}({self._value(term.operands[0])})"))
            case Op.CAST | Op.REPEAT:
                return self._as(term.operands[0], computed(node.dtype))
            case Op.INDICES:
                return self._indices(term.axes[0])
            case Op.REDUCE:
                return self._reduction(term)
        depths = ":"
        if term.inner and term.inner.part:
            steps = self._parameter("step", node.data // DEPTH_MULTIPLE)
            each = self._assign(f"{steps} * {DEPTH_MULTIPLE}", "i")
            start = self._assign(f"{self._starts[term.inner.part]} * {each}", "i")
            depths = f"{start}:{start} + {each}"
        return self._product(term, depths)

    def _product(self, term: Term, depths: str, of_right: str = "") -> str:
        """Of operands that are stored it takes these depths, and of the right one then another subscript."""
        factors = ", ".join(self._factor(term, side, depths) for side in (ROWS, COLUMNS)) + of_right
        starts = (
            self._starts.get(axis, 0) if axis and operand.is_stored else 0
            for axis, operand in zip(term.sides, term.operands, strict=True)
        )
        return self._assign("pk.tile_matmul({}, ({}, {}), {})".format(factors, *starts, self._shape(term)))

    def _indices(self, axis: Axis | None) -> str:
        start = self._starts.get(axis, "0") if axis else "0"
        length = self._choice.lengths[axis] if axis and axis.side is not None else 1
        spread = "[:, None]" if axis and self._side(axis) == ROWS else "[None, :]"
        return self._assign(f"pk.tile_arange({length}){spread} + {start}")

    def _factor(self, product: Term, side: int, depths: str) -> str:
        operand, dtype = product.operands[side], product.node.dtype
        if operand.is_stored:
            return self._array(operand, depths=depths)
        value = self._as(operand, dtype if is_narrow(dtype) else computed(operand.node.dtype))
        shape = list(self._shape(operand))
        shape[side] = self._shape(product)[side]
        return self._filled(operand, value, tuple(shape))

    def _reduction(self, term: Term) -> str:
        name, dtype, (operand,), inner = term.node.data[0], term.node.dtype, term.operands, term.inner
        assert inner and inner.side is not None
        length, identity = self._choice.lengths[inner], _identity(name, dtype)
        indices = f"pk.tile_arange({length})" + ("" if self._side(inner) == COLUMNS else "[:, None]")
        if inner.span is Span.LOOP:
            value = self._loop(term, inner, indices, identity)
        else:
            value = self._filled(operand, self._value(operand), self._unreduced(term))
            if length != inner.length:
                end = self._parameter("length", inner.length)
                value = f"np.where({indices} < {end}, {value}, {identity})"
        total = f"{value}.{name}(axis={self._side(inner)}, keepdims=True)"
        return self._assign(total if is_float(dtype) else f"{_type(dtype)}({total})")

    def _loop(self, term: Term, inner: Axis, indices: str, identity: str) -> str:
        """Gives a tile of partial results."""
        (operand,) = term.operands
        self._hoist(operand, inner)
        start, stop = "0", self._parameter("length", inner.length)
        if inner.part:
            each = term.node.data[2]
            start = self._assign(f"{self._starts[inner.part]} * {each}", "i")
            stop = self._assign(f"min({start} + {each}, {stop})", "end")
        totals = self._assign(f"pk.tile_full({self._unreduced(term)}, {identity}, {_type(term.node.dtype)})")
        with self._looping(inner, start, stop) as counter:
            value = f"np.where({indices} < {stop} - {counter}, {self._value(operand)}, {identity})"
            self._line(f"{totals} = {_COMBINING[term.node.data[0]]}({totals}, {value})")
        return totals

    @contextmanager
    def _looping(self, axis: Axis, start: str, stop: str) -> Iterator[str]:
        counter = self._starts[axis] = f"k{self._count}"
        self._line(f"for {counter} in range({start}, {stop}, {self._choice.lengths[axis]}):")
        self._names, self._indent = self._names.new_child(), self._indent + 1
        yield counter
        self._names, self._indent = self._names.parents, self._indent - 1

    def _hoist(self, term: Term, inner: Axis, running: Collection[Term] = ()) -> None:
        """Compute ahead of a loop what is the same in every trip. The `running` totals are not."""
        seen, pending = {term}, [term]
        while pending:
            if inner not in (each := pending.pop()).axes:
                if not any(part in running for part in each.walk()):
                    self._value(each)
            elif not each.inner:
                pending += (operand for operand in reversed(each.operands) if operand not in seen)
                seen.update(each.operands)

    # Sweeps

    def _sweep(self, wanted: Term) -> None:
        """Compute some totals, which is a step towards this one."""
        inner = wanted.inner
        assert inner
        for other in wanted.walk():
            if other.is_total and other.inner is not inner:
                self._value(other)
        totals = together([term for term in self._totals if term.inner is inner], self._names)
        running = {}
        for total in totals:
            self._hoist(total.operand, inner, [each.term for each in totals])
            node = total.term.node
            first = _identity(node.data[0], node.dtype) if node.op is Op.REDUCE else 0
            shape, dtype = self._shape(total.term), _type(computed(node.dtype))
            running[total.term] = self._assign(f"pk.tile_full({shape}, {first}, {dtype})")
        with self._looping(inner, "0", stop := self._parameter("length", inner.length)) as counter:
            fadings: dict[Term | None, str] = {None: ""}
            for total in totals:
                term, name = total.term, running[total.term]
                new = self._trip(total, name + fadings[total.peak], counter, stop)
                if any(other.peak is term for other in totals):
                    # While all is -inf, as under a mask, the powers are to be 0 and not NaN.
                    lowest = _literal(float(np.finfo(term.node.dtype).min))
                    self._define(term, shift := self._assign(f"np.maximum({new}, {lowest})"))
                    fadings[term] = " * " + self._assign(f"np.exp({name} - {shift})")
                self._line(f"{name} = {new}")
        for total in totals:
            name = running[total.term]
            if total.peak:  # NumPy's powers are NaN if the maximum is infinite.
                name = self._assign(f"{name} + ({running[total.peak]} - {running[total.peak]})")
            for function, factor in total.factors:
                name = self._assign(
                    f"{function}({name}, {self._as(factor, computed(total.term.node.dtype))})"
                )
            self._define(total.term, name)

    def _trip(self, total: Total, so_far: str, counter: str, stop: str) -> str:
        """A total with one more tile in it."""
        term, operand = total.term, total.operand
        assert term.inner
        length = self._choice.lengths[term.inner]
        if term.does(Op.PRODUCT):
            product = replace(term, operands=(operand, term.operands[1]))
            return self._assign(f"{so_far} + {self._product(product, f'{counter}:', f'[:{length}]')}")
        name, dtype = term.node.data[0], term.node.dtype
        value = self._filled(operand, self._as(operand, dtype), self._unreduced(term))
        inside = f"np.where(pk.tile_arange({length}) < {stop} - {counter}, {value}, {_identity(name, dtype)})"
        part = f"{_type(dtype)}({inside}.{name}(axis=1, keepdims=True))"
        return self._assign(f"{_COMBINING[name]}({so_far}, {part})")

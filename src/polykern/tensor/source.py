"""Writes a stage in the kernel language. The text holds no length of an array, and nothing of the user's."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from polykern.tensor.choosing import Choice
from polykern.tensor.nodes import REDUCTIONS, DType, Node, Op, computed, is_float, is_narrow
from polykern.tensor.splitting import PART_MULTIPLE
from polykern.tensor.terms import COLUMNS, ROWS, Axis, Span, Stage, Term
from polykern.tensor.text import Source, Text
from polykern.tensor.totals import Total, together

_COMBINING = {"sum": "np.add", "max": "np.maximum", "min": "np.minimum"}


def write(stage: Stage, choice: Choice) -> Source:
    return _Writer(stage, choice).source


def _type(dtype: DType) -> str:
    return "bfloat16" if dtype.name == "bfloat16" else f"np.{dtype.name}"


def _literal(number: float) -> str:
    return repr(number).replace("inf", "math.inf").replace("nan", "math.nan")


def _identity(node: Node) -> str:
    name, dtype = node.data[0] if node.op in REDUCTIONS else "sum", node.dtype
    if name == "sum" or dtype.kind == "b":
        return "0" if name == "sum" else repr(name == "min")
    low, high = (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _literal(low if name == "max" else high)


def _converted(value: str, peak: Term, total: Term) -> str:
    """What follows from a maximum, for a total that may be of a narrower float."""
    dtype = computed(total.node.dtype)
    return value if computed(peak.node.dtype) == dtype else f"{_type(dtype)}({value})"


class _Writer:
    def __init__(self, stage: Stage, choice: Choice) -> None:
        self._text, self._choice, self._bounded = Text(stage, choice), choice, stage.bounded
        self._names: ChainMap[Term, str] = ChainMap()
        self._shapes: dict[Term, tuple[int, ...]] = {}  # of the values, which may be broadcast or be no tiles
        self._totals = [term for term in stage.value.walk() if term.is_total]
        self._beside_softmax = stage.beside_softmax
        value = self._filled(stage.value, self._value(stage.value), self._text.shape(stage.result))
        text, result = self._text, stage.result
        text.line(f"pk.tile_store({text.array(result, 'out')}, {text.origin(result)}, {value})")
        kinds = ("product", stage.has(Op.PRODUCT)), ("reduction", stage.has(Op.REDUCE))
        name = "_".join(["fused", *(kind for kind, is_there in kinds if is_there)])
        self.source = text.source(name)

    def _value(self, term: Term) -> str:
        """It has the node's dtype, except that 16-bit floats are float32."""
        while term.is_total and term not in self._names:
            self._sweep(term)
        if term not in self._names:
            self._define(term, self._compute(term))
        return self._names[term]

    def _define(self, term: Term, name: str) -> None:
        is_tile = term.is_stored or term.inner or term.does(Op.INDICES)
        shapes = [self._text.shape(term)] if is_tile else [self._shapes[each] for each in term.operands]
        self._names[term], self._shapes[term] = name, np.broadcast_shapes(*shapes)

    def _filled(self, term: Term, value: str, shape: tuple[int, ...]) -> str:
        """A term's value as a tile of this very shape."""
        if self._shapes[term] == shape:
            return value
        return self._text.assign(f"np.where(pk.tile_full({shape}, True, np.bool), {value}, {value})")

    def _as(self, term: Term, dtype: DType) -> str:
        is_ready = term.node.python_class or computed(term.node.dtype) == dtype
        return self._value(term) if is_ready else f"{_type(dtype)}({self._value(term)})"

    def _compute(self, term: Term) -> str:
        node, widened = term.node, "np.float32({})" if is_narrow(term.node.dtype) else "{}"
        if term.is_stored:
            array, origin = self._text.array(term, is_cut=False), self._text.origin(term)
            load = f"pk.tile_load({array}, {origin}, {self._text.shape(term)})"
            return self._text.assign(widened.format(load))
        match node.op:
            case Op.LITERAL:
                return _literal(node.data)
            case Op.NUMBER | Op.LENGTH:
                return widened.format(self._text.parameter("s", term if node.op is Op.NUMBER else node.data))
            case Op.MAP:
                return self._mapped(term)
            case Op.CAST if (node.data and is_narrow(node.dtype)) or term.operands[0].node.python_class:
                return self._text.assign(
                    widened.format(f"{_type(node.dtype)}({self._value(term.operands[0])})")
                )
            case Op.CAST | Op.REPEAT:
                return self._as(term.operands[0], computed(node.dtype))
            case Op.INDICES:
                return self._indices(term.axes[0])
            case Op.REDUCE:
                return self._reduction(term)
            case Op.FOLD:
                return self._loop(term, self._text.shape(term))
        part = term.inner and term.inner.part
        return self._product(term, ":".join(self._part(part, node.data)) if part else ":")

    def _part(self, parts: Axis, length: int) -> tuple[str, str]:
        """Where the work-item's starts and ends."""
        multiples = self._text.parameter("step", length // PART_MULTIPLE)
        each = self._text.assign(f"{multiples} * {PART_MULTIPLE}", "i")
        start = self._text.assign(f"{self._text.starts[parts]} * {each}", "i")
        return start, f"{start} + {each}"

    def _mapped(self, term: Term) -> str:
        node, (name, dtypes) = term.node, term.node.data
        operands = [self._as(*pair) for pair in zip(term.operands, map(computed, dtypes), strict=True)]
        if name == "np.divide" and self._is_temperature(term):
            name, operands = (
                "np.multiply",
                self._as_factors(operands[0], operands[1], _type(computed(node.dtype))),
            )
        if name == "np.multiply" and is_float(node.dtype) and node in self._bounded:
            # Fused with `- maximum`, the product would not be rounded, and might exceed it.
            return self._text.assign(f"pk.fma({', '.join(operands)}, -0.0)")
        return self._text.assign(f"{name}({', '.join(operands)})")

    def _is_temperature(self, division: Term) -> bool:
        """Whether it scales a softmax's scores, whose last bit is a matter of the order of their sums."""
        scores, divisor = division.operands
        return scores.does(Op.PRODUCT) and not self._shapes[divisor] and division.node in self._beside_softmax

    def _as_factors(self, tile: str, number: str, kind: str) -> list[str]:
        """Of their quotient. A tiny number is scaled up first, since its reciprocal might overflow."""
        scale = self._text.assign(f"{kind}(2.0**64 if abs({number}) < 2.0**-64 else 1)")
        return [f"{tile} * {scale}", self._text.assign(f"1 / ({kind}({number}) * {scale})")]

    def _product(self, term: Term, depths: str, of_right: str = "") -> str:
        """Of operands that are stored it takes these depths, and of the right one then another subscript."""
        factors = ", ".join(self._factor(term, side, depths) for side in (ROWS, COLUMNS)) + of_right
        starts = (
            self._text.starts.get(axis, 0) if axis and operand.is_stored else 0
            for axis, operand in zip(term.sides, term.operands, strict=True)
        )
        return self._text.assign(
            "pk.tile_matmul({}, ({}, {}), {})".format(factors, *starts, self._text.shape(term))
        )

    def _indices(self, axis: Axis | None) -> str:
        start = self._text.starts.get(axis, "0") if axis else "0"
        length = self._choice.lengths[axis] if axis and axis.side is not None else 1
        spread = "[:, None]" if axis and self._text.side(axis) == ROWS else "[None, :]"
        return self._text.assign(f"pk.tile_arange({length}){spread} + {start}")

    def _factor(self, product: Term, side: int, depths: str) -> str:
        operand, dtype = product.operands[side], product.node.dtype
        if operand.is_stored:
            return self._text.array(operand, depths=depths)
        value = self._as(operand, dtype if is_narrow(dtype) else computed(operand.node.dtype))
        shape = list(self._text.shape(operand))
        shape[side] = self._text.shape(product)[side]
        return self._filled(operand, value, tuple(shape))

    def _reduction(self, term: Term) -> str:
        (operand,), inner = term.operands, term.inner
        assert inner
        if inner.span is Span.LOOP:
            return self._reduced(term, self._loop(term, self._text.unreduced(term)))
        value = self._filled(operand, self._value(operand), self._text.unreduced(term))
        if self._choice.lengths[inner] != inner.length:
            value = self._masked(term, value, self._text.parameter("length", inner.length))
        return self._reduced(term, value)

    def _masked(self, reduction: Term, tile: str, count: str) -> str:
        """So that only its first rows or columns count."""
        assert reduction.inner
        spread = "" if self._text.side(reduction.inner) == COLUMNS else "[:, None]"
        indices = f"pk.tile_arange({self._choice.lengths[reduction.inner]}){spread}"
        return f"np.where({indices} < {count}, {tile}, {_identity(reduction.node)})"

    def _reduced(self, reduction: Term, tile: str) -> str:
        assert reduction.inner
        node = reduction.node
        total = f"{tile}.{node.data[0]}(axis={self._text.side(reduction.inner)}, keepdims=True)"
        return self._text.assign(total if is_float(node.dtype) else f"{_type(node.dtype)}({total})")

    def _loop(self, term: Term, shape: tuple[int, ...]) -> str:
        """Combines the tiles along a term's inner axis, element by element."""
        (operand,), (name, _, each), inner = term.operands, term.node.data, term.inner
        assert inner
        self._hoist(operand, inner)
        start, stop = "0", self._text.parameter("length", inner.length)
        if inner.part:
            start, end = self._part(inner.part, each)
            stop = self._text.assign(f"min({end}, {stop})", "end")
        totals = self._empty(term.node, shape)
        with self._looping(inner, start, stop) as counter:
            value = self._value(operand)
            if inner.span is Span.LOOP:
                value = self._masked(term, value, f"{stop} - {counter}")
            self._text.line(f"{totals} = {_COMBINING[name]}({totals}, {value})")
        return totals

    def _empty(self, node: Node, shape: tuple[int, ...]) -> str:
        """A reduction or a product of nothing."""
        return self._text.assign(f"pk.tile_full({shape}, {_identity(node)}, {_type(computed(node.dtype))})")

    @contextmanager
    def _looping(self, axis: Axis, start: str, stop: str) -> Iterator[str]:
        """The values of a trip are not known after it."""
        self._names = self._names.new_child()
        with self._text.looping(axis, start, stop) as counter:
            yield counter
        self._names = self._names.parents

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
        for total in totals:
            self._hoist(total.operand, inner, [each.term for each in totals])
        running = {total.term: self._empty(total.term.node, self._text.shape(total.term)) for total in totals}
        with self._looping(inner, "0", stop := self._text.parameter("length", inner.length)) as counter:
            fadings: dict[Term, str] = {}
            for total in totals:
                term, name = total.term, running[total.term]
                faded = (
                    f"{name} * {_converted(fadings[total.peak], total.peak, term)}" if total.peak else name
                )
                new = self._trip(total, faded, counter, stop)
                if any(other.peak is term for other in totals):
                    # While all is -inf, as under a mask, the powers are to be 0 and not NaN.
                    lowest = _literal(float(np.finfo(term.node.dtype).min))
                    self._define(term, shift := self._text.assign(f"np.maximum({new}, {lowest})"))
                    fadings[term] = self._text.assign(f"np.exp({name} - {shift})")
                self._text.line(f"{name} = {new}")
        for total in totals:
            name = running[total.term]
            if total.peak:  # NumPy's powers are NaN if the maximum is infinite.
                zero = f"({running[total.peak]} - {running[total.peak]})"
                name = self._text.assign(f"{name} + {_converted(zero, total.peak, total.term)}")
            for function, factor in total.factors:
                name = self._text.assign(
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
            return self._text.assign(f"{so_far} + {self._product(product, f'{counter}:', f'[:{length}]')}")
        value = self._filled(operand, self._as(operand, term.node.dtype), self._text.unreduced(term))
        part = self._reduced(term, self._masked(term, value, f"{stop} - {counter}"))
        return self._text.assign(f"{_COMBINING[term.node.data[0]]}({so_far}, {part})")

"""What `for` can run over. An iteration is a few int64 counters, a test on them, and the item they name."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from polykern.compiler import ir
from polykern.compiler.frontend import computed, elements
from polykern.compiler.frontend.context import Context
from polykern.compiler.frontend.values import (
    AnyArray,
    Computed,
    Operand,
    Range,
    Tuple,
    View,
    Zip,
    describe,
    is_record,
    weak,
)

State: TypeAlias = Sequence[ir.Value]


def _counted(stop: ir.Value) -> Range:
    return Range(ir.constant(ir.I64, 0), stop, ir.constant(ir.I64, 1))


def iterator(context: Context, *parts: Operand, is_bare: bool = False) -> Zip:
    result = Zip(parts, is_bare)
    context.iterators[id(result)] = result, context.loop_depth
    return result


def _use_up(context: Context, iterator: Zip) -> None:
    _, depth = context.iterators.get(id(iterator), (iterator, context.loop_depth))
    context.iterators[id(iterator)] = iterator, -1
    if depth != context.loop_depth:
        context.fail(
            "this iterator may be used up already: make it where it is needed, or keep a tuple() of it"
        )


def _require_plain(context: Context, sequence: Tuple) -> None:
    if sequence.cls.__iter__ is not tuple.__iter__:
        context.fail(
            f"{sequence.cls.__name__} defines __iter__, which is not supported in kernels: use its fields"
        )


class Iteration:
    """Steps through ranges, arrays and tuples together. With no iterable, it is the iteration of `while`.

    `most_trips` is known if any part's length is; `trips` if every part's is. A tuple's items may differ in
    type, so a loop over one must be unrolled.
    """

    def __init__(self, context: Context, iterable: Operand | None) -> None:
        self._context = context
        self._iterable = iterable
        self._ranges: list[Range] = []
        self.must_unroll = False
        if iterable is not None:
            self._collect(iterable)
        self.initial = [part.start for part in self._ranges]
        lengths = [_length(part) for part in self._ranges]
        self.most_trips = min((length for length in lengths if length is not None), default=None)
        self.trips = None if None in lengths else self.most_trips

    def _collect(self, iterable: Operand) -> None:
        match iterable:
            case Range():
                self._ranges.append(iterable)
            case Tuple(items):
                _require_plain(self._context, iterable)
                self.must_unroll = True
                self._ranges.append(_counted(ir.constant(ir.I64, len(items))))
            case View() | Computed() if iterable.shape:
                self._ranges.append(_counted(iterable.shape[0]))
            case View() if is_record(iterable):
                self.must_unroll = True
                self._ranges.append(_counted(ir.constant(ir.I64, len(iterable.dtype.names or ()))))
            case Zip(parts) if parts:
                _use_up(self._context, iterable)
                for part in parts:
                    self._collect(part)
            case _:
                self._context.fail(f"cannot loop over {describe(iterable)}: use a range, a tuple or an array")

    def goes_on(self, state: State) -> ir.Value:
        builder = self._context.builder
        tests = (
            builder.select(
                builder.compare("gt", part.step, 0),
                builder.compare("lt", counter, part.stop),
                builder.compare("gt", counter, part.stop),
            )
            for part, counter in zip(self._ranges, state, strict=True)
        )
        return reduce(builder.and_, tests, ir.TRUE)

    def advance(self, state: State) -> State:
        """A step of one cannot overflow, having passed the test; a longer one stops at the type's end."""
        return [
            self._context.builder.binary(
                "exact_add" if part.step.data in (1, -1) else "saturating_add", counter, part.step
            )
            for part, counter in zip(self._ranges, state, strict=True)
        ]

    def item(self, state: State) -> Operand:
        counters = iter(state)
        self._context.counters.update(state)

        def take(iterable: Operand | None) -> Operand:
            match iterable:
                case Zip(parts, is_bare=True):
                    return take(parts[0])
                case Zip(parts):
                    return Tuple(tuple(map(take, parts)))
                case Tuple(items):
                    return items[int(next(counters).data)]
                case View() if is_record(iterable):
                    field = elements.fields(self._context, iterable)[int(next(counters).data)]
                    return elements.read(self._context, field)
                case View() | Computed():
                    return computed.row(self._context, iterable, next(counters))
            return weak(next(counters))

        return take(self._iterable)


def _length(part: Range) -> int | None:
    if any(value.op != "constant" for value in part):
        return None
    start, stop, step = (int(value.data) for value in part)
    return max(-((start - stop) // step), 0) if step else 0


MAX_UNROLLED_ITEMS = 1 << 12


def is_counted(iterable: Operand) -> bool:
    """Whether it surely has few enough items, and a number known when compiling, for `items_of`."""
    if isinstance(iterable, Zip):
        return any(map(is_counted, iterable.parts)) and not any(map(_is_unknown, iterable.parts))
    return not _is_unknown(iterable) and (_count(iterable) or 0) <= MAX_UNROLLED_ITEMS


def _is_unknown(iterable: Operand) -> bool:
    return any(map(_is_unknown, iterable.parts)) if isinstance(iterable, Zip) else _count(iterable) is None


def _count(iterable: Operand) -> int | None:
    if isinstance(iterable, AnyArray) and iterable.shape:
        return _length(_counted(iterable.shape[0]))
    return _length(iterable) if isinstance(iterable, Range) else 0


def items_of(context: Context, iterable: Operand) -> tuple[Operand, ...]:
    """All the items of something whose length is known when compiling."""
    if isinstance(iterable, Tuple):
        _require_plain(context, iterable)
        return iterable.items
    iteration = Iteration(context, iterable)
    if iteration.trips is None or iteration.trips > MAX_UNROLLED_ITEMS:
        context.fail(
            f"the length of {describe(iterable)} must be known when compiling here, and at most "
            f"{MAX_UNROLLED_ITEMS}: write a for loop"
        )
    state: State = iteration.initial
    items = []
    for _ in range(iteration.trips):
        items.append(iteration.item(state))
        state = iteration.advance(state)
    return tuple(items)


def unpacked(context: Context, iterable: Operand, count: int | None) -> tuple[Operand, ...]:
    """The items, where `count` are expected. An array's length is then checked as the kernel runs."""
    if isinstance(iterable, AnyArray) and iterable.shape and count is not None:
        elements.require_rows(context, iterable, count)
        return tuple(computed.row(context, iterable, ir.constant(ir.I64, n)) for n in range(count))
    return items_of(context, iterable)

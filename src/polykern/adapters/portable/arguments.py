"""Generated code that goes through an entry's arguments, to find those that differ from its last launch's."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from polykern.adapters.fields import Fields
from polykern.adapters.portable.entry import NEVER, Parameter
from polykern.native.builder import I1, I64, Function, Value
from polykern.spec import OPAQUE, Passing


@contextmanager
def changed(f: Function, entry: Fields, words: Value, epoch: Value) -> Iterator[tuple[Value, Fields]]:
    """Run the body for each such `Parameter`, with its index. It holds its new value by then.

    `epoch` must change whenever memory is freed: a driver resolves a pointer when it is set, and the same
    word may later stand for another allocation. If the body returns, the next launch sets every argument.
    """
    is_stale = f.compare("ne", entry["epoch"], epoch)
    entry["epoch"] = NEVER
    with _each(f, entry) as (index, parameter), f.if_(f.or_(_update(f, parameter, words), is_stale)):
        yield index, parameter
    entry["epoch"] = epoch


def local_bytes(f: Function, entry: Fields, words: Value) -> Value:
    """The local memory that a foreign kernel's arguments ask for."""
    total = f.variable(I64, 0)
    with _each(f, entry) as (_, parameter):
        is_local = f.compare("eq", parameter["passing"], Passing.LOCAL_MEMORY)
        with f.if_(is_local):
            total.set(f.add(total.get(), f.load(I64, f.offset(words, parameter["word"], I64))))
    return total.get()


@contextmanager
def _each(f: Function, entry: Fields) -> Iterator[tuple[Value, Fields]]:
    first = entry["parameters"]
    with f.for_range(0, entry["count"]) as index:
        yield index, Fields(f, Parameter, f.offset(first, f.mul(index, ctypes.sizeof(Parameter))))


def is_opaque(f: Function, word: Value) -> Value:
    return f.compare("eq", f.and_(word, -OPAQUE), OPAQUE)


def _update(f: Function, parameter: Fields, words: Value) -> Value:
    """Take a parameter's value from the words, and tell whether it differs."""
    source, differs = f.offset(words, parameter["word"], I64), f.variable(I1, 0)

    def take(value: Value, kept: Value) -> None:
        differs.set(f.or_(differs.get(), f.compare("ne", value, f.load(I64, kept))))
        f.store(value, kept)

    for is_short in f.if_else(f.compare("ule", parameter["nbytes"], 8), likely=True):
        if is_short:
            word = f.load(I64, source)
            mask = f.select(is_opaque(f, word), parameter["opaque_mask"], parameter["mask"])
            take(f.or_(f.and_(word, mask), parameter["fixed"]), parameter.address("value"))
        else:
            with f.for_range(0, parameter["nbytes"], 8) as at:
                take(f.load(I64, f.offset(source, at)), f.offset(parameter["bytes"], at))
    return differs.get()

"""The text of `kernel.explain`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from polykern.compiler import ir
from polykern.compiler.guards import Condition
from polykern.compiler.ir.text import render
from polykern.compiler.plan import Target
from polykern.compiler.printing import OUTPUT_TYPE
from polykern.compiler.signature import (
    ArgumentType,
    ArrayType,
    ArrayWords,
    ConstType,
    NumpyScalar,
    TupleType,
    placed,
    total_words,
)
from polykern.compiler.targets.interface import Compiled
from polykern.compiler.trace import Trace
from polykern.errors import Location
from polykern.spec import Word


def report(trace: Trace, target: Target, compiled: Compiled, guard: Condition) -> str:
    arguments = list(zip(trace.parameters, placed(trace.signature.arguments), strict=True))
    words = {Word.GLOBAL_SIZE + d: f"global_size({d})" for d in range(trace.signature.rank)}
    for name, (type, first) in arguments:
        words.update(_word_names(name, type, first))
    if trace.prints:
        words.update(_word_names("print", OUTPUT_TYPE, total_words(trace.signature)))
    float64 = (
        trace.locations[v]
        for v in ir.instructions(trace.kernel.body)
        if v.type is ir.F64 and v in trace.locations
    )
    sections = {
        "Types": [f"{name}: {describe(type)}" for name, (type, _) in arguments],
        "Code": _about_team(compiled) if compiled.kernel.is_team else compiled.notes,
        "Checks kept": _lines(
            (site.location, site.kind.name.lower().replace("_", " ") + ", ") for site in compiled.sites
        ),
        "Lines that use float64": _lines((place, "") for place in float64),
        "Assumed, and tested at each launch": [
            _show(part, words) for part in (guard.parts if guard.kind == "all" else [guard])
        ],
        "IR": render(compiled.kernel).splitlines(),
        "Assembly": compiled.assembly().splitlines(),
    }
    parts = [f"{trace.kernel.name} for {target.name} {target.processor}"]
    parts += ("\n  ".join([f"{title}:", *(lines or ["none"])]) for title, lines in sections.items())
    return "\n\n".join(parts) + "\n"


def _about_team(compiled: Compiled) -> list[str]:
    kernel = compiled.kernel
    return [
        f"threads or lanes for each work-item: {math.prod(kernel.local_size or ())}",
        f"bytes of local memory: {compiled.reserved_bytes}",
        *(repr(value.data) for value in ir.instructions(kernel.body) if value.op == "machine"),
    ]


def _lines(places: Iterable[tuple[Location, str]]) -> list[str]:
    return list(
        dict.fromkeys(f"{prefix}line {p.line} in {p.function}: {p.text.strip()}" for p, prefix in places)
    )


def describe(type: ArgumentType) -> str:
    match type:
        case ArrayType(dtype, ndim):
            return f"{ndim}-d array of {dtype}"
        case NumpyScalar(dtype):
            return str(dtype)
        case TupleType(cls, items):
            return f"{cls.__name__}({', '.join(map(describe, items))})"
        case ConstType():
            return f"constant {type.value!r}"
    return f"Python {type.value}"


def _word_names(name: str, type: ArgumentType, first: int) -> Iterator[tuple[int, str]]:
    if isinstance(type, ArrayType):
        words = ArrayWords.at(first, type.ndim)
        yield from (
            (words.address, f"address({name})"),
            (words.low, f"start({name})"),
            (words.high, f"end({name})"),
        )
        yield from ((index, f"{name}.shape[{d}]") for d, index in enumerate(words.shape))
        yield from ((index, f"stride({name}, {d})") for d, index in enumerate(words.strides))
    elif isinstance(type, TupleType):
        for position, (item, start) in enumerate(placed(type.items, first)):
            yield from _word_names(f"{name}[{position}]", item, start)
    elif not isinstance(type, ConstType):
        yield first, name


def _show(condition: Condition, words: dict[int, str]) -> str:
    if condition.kind != "sum":
        return (
            "("
            + (" and " if condition.kind == "all" else " or ").join(_show(p, words) for p in condition.parts)
            + ")"
        )

    def side(sign: int) -> str:
        terms = [
            (sign * c, [words[index] for index in factors]) for c, factors in condition.terms if sign * c > 0
        ]
        return (
            " + ".join(" * ".join([str(c)] * (c != 1 or not names) + names) for c, names in reversed(terms))
            or "0"
        )

    if condition.modulus:
        return f"({side(1)}) % {abs(condition.modulus)} {'==' if condition.modulus > 0 else '!='} 0"
    return f"{side(-1)} <= {side(1)}"

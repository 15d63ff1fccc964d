"""Compares many expressions with CPython at once, on every combination of some values, in one kernel."""

import itertools

import numpy as np

import polykern as pk
from tests.language import oracle

PYTHON_INTS = np.array(
    [-(2**31) - 1, -129, -7, -2, -1, 0, 1, 2, 3, 7, 63, 64, 127, 128, 256, 2**31, 2**53 + 1]
)
_STORED_AS = {bool: np.bool_, int: np.int64, float: np.float64}
_NUMBERS = [bool, int, float, *oracle.TYPES]


def values_of(type):
    """An operand of this NumPy or Python type, with its edge values."""
    return type, PYTHON_INTS if type is int else oracle.edge_values(_STORED_AS.get(type, type))


def _column(type, values):
    is_large = type is int and max(values) >= 2**63
    return np.array(values, np.uint64 if is_large else _STORED_AS.get(type, type))


def _python(code, names, operands):
    """What an expression gives, or None where CPython raises or the language refines its meaning."""
    try:
        with np.errstate(all="ignore", divide="raise" if _are_integers(operands.values()) else "ignore"):
            value = eval(code, names, operands)
    except (ArithmeticError, ValueError, TypeError):
        return None
    return (
        None
        if type(value) not in _NUMBERS or (type(value) is int and not -(2**63) <= value < 2**63)
        else value
    )


def _are_integers(values):
    return not any(isinstance(value, float | np.floating) for value in values)


def agree(device, expressions, *, ulps=0, where="True", helpers="", options=None, **operands):
    """Require each expression to have CPython's type and value wherever that is defined.

    An operand is a type, or a type and its values. Finite floats that are not zero may be off by `ulps`.
    """
    operands = {name: o if isinstance(o, tuple) else values_of(o) for name, o in operands.items()}
    columns = [_column(*operand) for operand in operands.values()]
    places = np.array(list(itertools.product(*(range(len(column)) for column in columns))))
    columns = [column[place] for column, place in zip(columns, places.T, strict=True)]
    rows = [
        {name: cls(value) for (name, (cls, _)), value in zip(operands.items(), row, strict=True)}
        for row in zip(*columns, strict=True)
    ]
    names = oracle.define(f"{helpers}\ndef kernel(): pass").__globals__
    with oracle.quiet():
        rows_kept = [eval(where, names, row) for row in rows]
        expected = {
            text: [
                _python(code, names, row) if kept else None for row, kept in zip(rows, rows_kept, strict=True)
            ]
            for text in expressions
            for code in [compile(text, text, "eval")]
        }
    expected = {text: values for text, values in expected.items() if any(v is not None for v in values)}
    assert expected
    types = [{type(v) for v in values if v is not None} for values in expected.values()]
    defined = np.array([[value is not None for value in values] for values in expected.values()])
    kernel = oracle.define(_source(expected, types, operands, helpers))
    integers, floats = np.zeros(defined.shape, np.uint64), np.zeros(defined.shape)
    kernel = pk.kernel(kernel, **(options or {"strict": True}))
    oracle.launch(device, kernel, len(rows), defined, integers, floats, *columns)
    problems = []
    for number, (text, values) in enumerate(expected.items()):
        results = zip(rows, values, integers[number], floats[number], strict=True)
        for row, wanted, integer, real in results:
            if wanted is not None and (problem := _problem(wanted, integer, real, types[number], ulps)):
                problems.append(f"{text} with {row}: {problem}")
                break
    assert not problems, "\n".join(problems)


def _source(expressions, types, operands, helpers):
    lines = [helpers, f"def kernel(defined, integers, floats, {', '.join(f'all_{n}' for n in operands)}):"]
    lines.append("    item = pk.global_id(0)")
    for name, (type, _) in operands.items():
        lines.append(f"    {name} = {type.__name__ if type in _STORED_AS else ''}(all_{name}[item])")
    for number, (text, results) in enumerate(zip(expressions, types, strict=True)):
        is_float = any(issubclass(type, float | np.floating) for type in results)
        store = "floats[{}, item] = value" if is_float else "integers[{}, item] = bits(value)"
        lines += [
            f"    if defined[{number}, item]:",
            f"        value = {text}",
            "        " + store.format(number),
        ]
        if len(results) == 1:  # else the expression is a merge, whose type is a promotion
            lines.append(f"        assert type(value) is {_name(*results)}, {text + ' has another type'!r}")
    lines.append("def bits(value):\n    return np.uint64(np.int64(value) if type(value) is int else value)")
    return "\n".join(lines)


def _name(type):
    return type.__name__ if type in _STORED_AS else f"np.{type.__name__}"


def _problem(wanted, integer, real, types, ulps):
    if not any(issubclass(type, float | np.floating) for type in types):
        return None if int(integer) == int(wanted) % 2**64 else f"{integer.view(np.int64)}, not {wanted!r}"
    if not oracle.differing(np.array([real]), np.array([wanted], np.float64))[0]:
        return None
    with oracle.quiet():
        is_close = ulps and wanted and abs(real - wanted) <= ulps * np.spacing(abs(wanted))
    return None if is_close else f"{real!r}, not {wanted!r}"

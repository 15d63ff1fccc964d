"""Compares expressions with NumPy in type and value, for numbers of any type."""

import itertools
import subprocess

import ml_dtypes
import numpy as np
import toolkit

import polykern as pk
from polykern.compiler import build, frontend
from polykern.compiler.signature import Options, Signature
from polykern.runtime.arguments import Arguments
from polykern.runtime.parameters import Parameter
from tests.language import oracle

bfloat16 = ml_dtypes.bfloat16
NARROW = [np.float16, bfloat16]
COMPLEX = [np.complex64, np.complex128]
PYTHON = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
HELPERS = "import cmath, operator\nfrom ml_dtypes import bfloat16\n"


def values_of(type):
    type = PYTHON.get(type, type)
    if type in COMPLEX:
        parts = [0.0, -0.0, 1, -2.5, 0.1, 7, np.inf, -np.inf, np.nan]
        return np.array([complex(*pair) for pair in itertools.product(parts, parts)], type)
    if type not in NARROW:
        return oracle.edge_values(type)
    limits = ml_dtypes.finfo(type)
    sizes = [
        0,
        limits.smallest_subnormal,
        limits.tiny,
        0.1,
        1,
        1 + limits.eps,
        2.5,
        7,
        300,
        limits.max,
        np.inf,
    ]
    return np.array([*map(float, sizes), *(-float(size) for size in sizes), np.nan], type)


def wrong(got, wanted, ulps=0):
    """Where two arrays differ. With `ulps`, a complex number's error counts against its larger part."""
    with oracle.quiet():
        if got.dtype.kind == "c":
            got, wanted = (np.stack([a.real, a.imag]) for a in (got, wanted))
        differs = oracle.differing(got, wanted)
        if ulps and got.dtype.kind in "fV":
            size = np.abs(np.where(np.isfinite(wanted), wanted, 0)).astype(wanted.dtype)
            step = np.spacing(size.max(axis=0) if got.ndim > 1 else size).astype(np.float64)
            differs &= ~(np.abs(got.astype(np.float64) - wanted.astype(np.float64)) <= ulps * step)
        return differs.any(axis=0) if got.ndim > 1 else differs


def agree(device, expressions, *, ulps=0, helpers="", options=None, **operands):
    """An operand is a type, or a type and values. An expression is a text, or a pair: ours and NumPy's."""
    operands = {name: o if isinstance(o, tuple) else (o, values_of(o)) for name, o in operands.items()}
    types = [type for type, _ in operands.values()]
    columns = [np.asarray(values, PYTHON.get(type, type)) for type, values in operands.values()]
    places = np.indices([len(column) for column in columns]).reshape(len(columns), -1)
    columns = [column[place] for column, place in zip(columns, places, strict=True)]
    given = (c.tolist() if type in PYTHON else c for type, c in zip(types, columns, strict=True))
    rows = [dict(zip(operands, row, strict=True)) for row in zip(*given, strict=True)]
    pairs = [text if isinstance(text, tuple) else (text, text) for text in expressions]
    names = oracle.define(f"{HELPERS}{helpers}\ndef kernel(): pass").__globals__
    expected = [_evaluated(reference, names, rows) for _, reference in pairs]
    classes = tuple(type(next(value for value in values if value is not None)) for values in expected)
    outputs = tuple(np.zeros(len(rows), PYTHON.get(cls, cls)) for cls in classes)
    defined = np.array([[value is not None for value in values] for values in expected])

    lines = [HELPERS, helpers, "def kernel(defined, outputs, columns):", "    item = pk.global_id(0)"]
    for n, (name, cls) in enumerate(zip(operands, types, strict=True)):
        lines.append(f"    {name} = {cls.__name__ if cls in PYTHON else ''}(columns[{n}][item])")
    for n, (text, _) in enumerate(pairs):
        lines.append(f"    if defined[{n}, item]:\n        outputs[{n}][item] = value = {text}")
        lines.append(f"        assert type(value) is CLASSES[{n}], {f'{text} is no {classes[n]}'!r}")
    kernel = pk.kernel(oracle.define("\n".join(lines), CLASSES=classes), **options or {"strict": True})
    oracle.launch(device, kernel, len(rows), defined, outputs, tuple(columns))

    problems = []
    for (text, _), got, values, kept in zip(pairs, outputs, expected, defined, strict=True):
        wanted = np.array([0 if value is None else value for value in values], got.dtype)
        for n in np.flatnonzero(wrong(got, wanted, ulps) & kept)[:3]:
            problems.append(f"{text} with {rows[n]}: {got[n]!r}, not {wanted[n]!r}")
    assert not problems, "\n".join(problems)


def _evaluated(text, names, rows):
    """None where Python raises."""
    code, values = compile(text, text, "eval"), []
    with oracle.quiet():
        for row in rows:
            try:
                values.append(eval(code, names | row))
            except (ArithmeticError, ValueError):
                values.append(None)
    return values


def check(device, function, size, *arguments, **options):
    """Require the device to leave in every array what CPython leaves in a record array."""
    expected = [a.copy().view(np.recarray) if isinstance(a, np.ndarray) else a for a in arguments]
    for error in oracle.faults_of(function, size, *expected).values():
        raise error
    oracle.launch(device, pk.kernel(function, strict=True, **options), size, *arguments)
    for got, wanted in zip(arguments, expected, strict=True):
        if isinstance(got, np.ndarray):
            np.testing.assert_array_equal(got, np.asarray(wanted).view(got.dtype))


def compiled(function, target, *arguments, local_size=None):
    """The general variant of a function, for a named target."""
    types = Arguments("kernel", [Parameter("", None)] * len(arguments), (), arguments).types
    trace = frontend.trace(function, Signature(1, types, local_size), Options())
    return build.build(trace, build.named_target(target), None)


def assemble(folder, function, *arguments, target="sm_80", local_size=None):
    source = folder / "kernel.ptx"
    source.write_bytes(compiled(function, target, *arguments, local_size=local_size).image.rstrip(b"\0"))
    command = [toolkit.ptxas(), f"-arch={max(target, 'sm_75')}", source, "-o", folder / "kernel.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""`print`, and the messages of `assert`."""

from typing import NamedTuple

import numpy as np
import pytest

import polykern as pk
from polykern.compiler.frontend.functions import output
from tests.language.oracle import define, faults_of, launch
from tests.types.comparing import bfloat16


class Pair(NamedTuple):
    first: int
    second: float


def test_text_is_cpythons(device, capsys):
    def kernel(x, scalars, large):
        i, j = pk.global_id()
        print("item", (i, j), x[j], i > j, x[j] > 0, None, Pair(i, j / 3), x.shape, x.dtype)
        print(
            f"{i:03d}|{x[j]:>{i + 8}.2e}|{x[j]!r}|{i=}|{{100%s}}\\n é", "odd" if j % 2 else "even", sep=" - "
        )
        print(*scalars, scalars, large - i, j * 1j, end="")
        for k in range(j):
            print("%d:%5.1f" % (k, x[k]), "{} {n:x}".format(k, n=i + 10) + str(j), end=";")  # noqa: UP031, UP032
        print()

    record = np.array((1, (2.5, 3)), [("a", "u1"), ("b", "f4", (2,))])[()]
    scalars = np.int8(-3), np.uint64(2**63), np.float16(0.1), bfloat16(0.1), np.complex64(0.1j), 1e-7, record
    arguments = np.array([0.1, -np.inf, 1e10], np.float32), scalars, 2**64 - 1
    assert not faults_of(kernel, (2, 3), *arguments)
    expected = capsys.readouterr().out
    for _ in range(3):
        pk.kernel(kernel).launch((2, 3), *arguments, queue=device.default_queue)
        assert capsys.readouterr().out == expected


def test_a_kernel_that_prints_is_explained(capsys):
    kernel = pk.kernel(define("def kernel(x): print(x[0])"))
    assert "the output of print" in kernel.explain(np.zeros(1), target="cuda")
    assert not capsys.readouterr().out


def test_lines_are_whole_and_in_order(device, capsys):
    @pk.kernel
    def kernel(x):
        i = pk.global_id(0)
        print(i, end=" ")
        if x[i] == 0:
            print("done")

    kernel.launch(5000, pk.zeros(5000, device=device))
    assert capsys.readouterr().out == "".join(f"{i} done\n" for i in range(5000))


def test_what_was_printed_before_a_fault_appears(device, capsys):
    @pk.kernel
    def kernel(x, k):
        print("before", k)
        x[k] = 1
        print("after")

    x = pk.zeros(2, device=device)
    with pytest.raises(IndexError):
        kernel.launch(1, x, 2)
    kernel.launch(1, x, 1)
    assert capsys.readouterr().out == "before 2\nbefore 1\nafter\n"


@pytest.mark.compiled_only("too many work-items")
def test_output_past_the_limit_is_counted(device, capsys, monkeypatch):
    monkeypatch.setattr(output, "OUTPUT_WORDS", 30_000)

    @pk.kernel
    def kernel():
        print(f"{pk.global_id(0) % 2}" * 0, end="x")

    kept = (output.OUTPUT_WORDS - 3) // 3
    launch(device, kernel, kept + 1000)
    text, notice = capsys.readouterr().out.splitlines()
    assert text == "x" * kept
    assert notice.startswith("[1000 more calls of print were dropped")


def test_assert_messages(device):
    @pk.kernel
    def kernel(x, limit):
        i = pk.global_id(0)
        assert i < 2 or x[i] < limit, f"x[{i}] is {x[i]:d}, of {x.shape} and {limit=}; {1 // i}"

    launch(device, kernel, 3, np.array([9, 9, 1], np.uint64), 5)
    with pytest.raises(AssertionError, match=r"x\[2\] is 9223372036854775808, of \(3,\) and limit=5; 0"):
        launch(device, kernel, 3, np.array([9, 9, 2**63], np.uint64), 5)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("print(x)", "its elements"),
        ("print(f'{x[0]:d}')", "cannot be formatted"),
        ("print(1, sep=2)", "strings"),
        ("print(1, file=None)", "file"),
        ("assert x[0], f'{x[0]}'", "integers"),
        ("x[0] = str(x[0]) == '1'", "string"),
    ],
)
def test_errors(text, advice):
    with pytest.raises(pk.CompileError, match=advice):
        pk.kernel(define(f"def kernel(x): {text}")).launch(1, np.zeros(2))

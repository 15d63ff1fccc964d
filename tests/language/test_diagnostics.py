"""What cannot compile: each error names the file and line, points at the cause, and says what to do."""

import re

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import define, launch

HELPERS = """
import functools, typing
LIST, WRITABLE = [1, 2], np.zeros(3)
class Point(typing.NamedTuple):
    x: int
def recursive(n): return recursive(n - 1) if n else 0
def ping(n): return pong(n)
def pong(n): return ping(n)
def two(a, b): return a + b
def sometimes(n):
    if n: return 1
def endless():
    while True: pass
def options(**named): return 1
def generator(): yield 1
async def coroutine(): return 1
"""

# The carets lie under what is between « and ». Where nothing is marked, the cause is in a helper.
ERRORS = [
    ("a = «[1, 2]»", "list.*use a tuple"),
    ("a = «[j for j in range(3)]»", "for loop"),
    ("a = «(j for j in range(3))»", "for loop"),
    ("a = «{1: 2}»", "NamedTuple"),
    ("a = «{1, 2}»", "tuple"),
    ("a = «m @ m»", "loop"),
    ("«try:»\n    pass\nexcept Exception:\n    pass", "try"),
    ("«raise KeyError»", "use one of ValueError"),
    ("«raise ValueError('a', 'b')»", "at most a message"),
    ("«raise»", "takes a class"),
    ("«raise ValueError(x[i])»", "string"),
    ("«with x:»\n    pass", "with"),
    ("match i:\n    case «{1: a}»: pass", "NamedTuple"),
    ("match i:\n    case [a, «*b»]: pass", "slice"),
    ("match i:\n    case 1: a = 1\nx[i] = «a»", "a may be unbound"),
    ("for a in [«[1, 2]»]: pass", "list"),
    ("a = x[«[0, 1]»]", "list"),
    ("«global g»", "array argument"),
    ("«import os»", "top of the file"),
    ("«class A: pass»", "NamedTuple"),
    ("«del i»", "del"),
    ("«a, *b» = 1, 2, 3", "slice"),
    ("«a, b» = 1, 2, 3", "3 values into 2"),
    ("«a, b» = i", "cannot unpack a Python int"),
    ("«return i»", "store it in an array"),
    ("x[i] = «missing»", "missing is not defined"),
    ("if i == 0:\n    first = 1\nx[i] = «first»", "first may be unbound"),
    ("for j in range(i):\n    pass\nx[i] = «j»", "j may be unbound"),
    ("for j in range(i):\n    x[i] = «later»\n    later = 1", "later may be unbound"),
    ("for j in range(99):\n    if j == i: break\n    last = j\nx[i] = «last»", "last may be unbound"),
    ("«LIST» += 1", "LIST may be unbound"),
    ("a = 1\nif i:\n    a = (1, 2)\nx[i] = «a»", "a is a .* on one path and a .* on another"),
    ("a = «x if i else bytes»", "array of float64 on one path and a 1-d array of uint8"),
    ("a = «None if i else 1»", "None on one path"),
    ("f = «abs if i else round»", "depends on the path"),
    ("a = ()\nfor j in range(i):\n    a = «a» + (j,)", "tuple of 0 on one path"),
    ("s = 0\nfor j in range(i):\n    «s += bytes[j]»", r"np\.int32\(0\)"),
    ("s = 0\nfor j in range(3):\n    «s = s + bytes[j] * 2»", r"np\.int32\(0\)"),
    ("s = 0\nfor j in range(i):\n    «s, t = s + bytes[j], 1»", r"np\.int32\(0\)"),
    ("s = 0\nfor j in range(i):\n    «s = two(s, bytes[j])»", r"np\.int32\(0\)"),
    ("x[i] = «x[i / 2]»", r"must be an integer.*// or int\(\)"),
    ("x[i] = «x[i > 1]»", r"int\(\)"),
    ("x[i] = «x[i, i]»", "too many indices"),
    ("x[i] = «x[bytes]»", "must be an integer"),
    ("x[i] = «i[0]»", "cannot be indexed"),
    ("«x[:]» = m", "cannot assign a 2-d array"),
    ("«bytes[:] *= 0.5»", "in place with float64"),
    ("a = x + 1\n«a[0]» = 1", "no memory"),
    ("a = x + 1\n«a += 1»", "no memory"),
    ("a = «x + 1 if i else x - 1»", "depends on the path"),
    ("a = (1, 2)\n«a[0]» = 1", "only arrays"),
    ("«x.flag» = 1", "only names and array elements"),
    ("a = «math.sqrt(x)»", "index it"),
    ("if «x»:\n    pass", "test its elements"),
    ("a = «x.sort»()", "no attribute sort"),
    ("a = «math.nothing»", "nothing"),
    ("a = «x[i] & 1»", "need integers"),
    ("a = «~x[i]»", "needs an integer"),
    ("a = «(x[i] > 0) - (x[i] < 0)»", r"int\(\)"),
    ("a = «i is x»", "=="),
    ("a = «i in i»", "tuple"),
    ("a = «i + 'text'»", "str"),
    ("a = «i + None»", "None"),
    ("for j in «range(0.5)»:\n    pass", "must be an integer"),
    ("for j in «i»:\n    pass", "cannot loop over"),
    ("a = «len(i)»", "no length"),
    ("a = «round(x[i], i)»", "known when compiling"),
    ("a = zip(x, x)\nfor j in range(2):\n    for b in «a»: pass", "used up"),
    ("a = reversed(range(i))\nfor b in a: pass\nfor b in «a»: pass", "used up"),
    ("f = «(lambda k=1: k) if i else (lambda k=2: k)»", "depends on the path"),
    ("def make(k): return lambda k=k: k\nf = «make(1) if i else make(2)»", "depends on the path"),
    ("for j in range(99):\n    f = lambda j=j: j\n    if j == i: break\n«f»()", "f is a function"),
    ("a = «tuple(x)»", "for loop"),
    ("a = «min()»", "min"),
    ("a = «min(1, i, key=abs)»", "key"),
    ("a = «math.sqrt(1, 2)»", "sqrt"),
    ("a = «np.zeros(i)»", "known when compiling"),
    ("a = «np.sum(m, axis=0)»", "give no axis"),
    ("a = «np.divmod(x, 2)»", "several results"),
    ("a = «np.sqrt(i, i)»", "sqrt"),
    ("a = «sorted((i, 1))»", "sorted"),
    ("a = «i()»", "cannot be called"),
    ("a = «two(1)»", "missing its argument b"),
    ("a = «two(1, 2, 3)»", "takes 2"),
    ("a = «two(1, a=2)»", "two values"),
    ("a = «two(1, c=2)»", "unexpected"),
    ("a = «Point(1, 2)»", "argument"),
    ("a = «Point(1)._replace(z=1)»", "z"),
    ("a = «options(a=1)»", r"\*\*named"),
    ("a = «sometimes(i)»", "None"),
    ("«endless()»", "never returns"),
    ("a = «coroutine()»", "async"),
    ("a = recursive(i)", "recursion.*loop"),
    ("a = ping(i)", "recursion.*loop"),
    ("a = generator()", "yield"),
    ("a = «LIST»[0]", "make it a tuple"),
    ("a = «WRITABLE»[0]", "read-only"),
    ("a = «pk.global_id(1)»", "no dimension"),
    ("a = «pk.global_id(i)»", "known when compiling"),
    ("a = «pk.bitcast(x[i], np.int32)»", "64 bits"),
    ("a = «pk.bitcast(x[i], 3)»", "dtype"),
    ("a = «pk.popcount(x[i])»", "integer"),
    ("«assert i, x[i]»", "string"),
    ("x[i] = «i // 2**70»", "64 bits"),
    ("a = «10**10**10»", "bits"),
    ("a = «1 << 10**12»", "bits"),
    ("a = «(0,) * 10**9»", "4096"),
    ("a = «tuple(range(10**9))»", "4096"),
]


def arguments():
    return np.zeros(4), np.zeros((4, 4)), np.zeros(4, np.uint8)


@pytest.mark.parametrize(
    ("marked", "advice"), ERRORS, ids=[re.sub(r"[«»]|\n *", "", text) for text, _ in ERRORS]
)
def test_errors(marked, advice):
    body = "".join(f"    {line}\n" for line in ["i = pk.global_id(0)", *marked.splitlines()])
    lines = f"{HELPERS.lstrip()}def kernel(x, m, bytes):\n{body}".splitlines()
    function = define(re.sub("[«»]", "", "\n".join(lines)))
    with pytest.raises(pk.CompileError) as caught:
        pk.kernel(function).launch(4, *arguments())
    assert re.search(advice, caught.value.message), caught.value.message
    shown = str(caught.value)
    assert f'File "{function.__code__.co_filename}"' in shown
    for number, line in enumerate(lines, 1):
        if found := re.fullmatch(" *(.*)«(.*)»(.*)", line):
            carets = " " * len(found[1]) + "^" * len(found[2])
            assert shown.endswith(f"line {number}, in kernel\n    {''.join(found.groups())}\n    {carets}"), (
                shown
            )


def test_a_kernel_that_fails_to_compile_fails_each_time_and_runs_nothing(device):
    @pk.kernel
    def kernel(out):
        out[0] = 1
        out[1] = [2][0]

    out, messages = np.zeros(2), set()
    for _ in range(3):
        with pytest.raises(pk.CompileError) as caught:
            launch(device, kernel, 1, out)
        messages.add(str(caught.value))
    assert len(messages) == 1
    assert not out.any()


def chain(depth, calls):
    helpers = [
        f"def f{n}(v): return {' + '.join(f'f{n - 1}(v * {k + 2}.5)' for k in range(calls))}"
        for n in range(1, depth)
    ]
    return "\n".join(["def f0(v): return v", *helpers, f"def kernel(x): x[0] = f{depth - 1}(x[1])"])


LIMITS = {
    "deep calls": (chain(60, 1), "more than 40 deep"),
    "calls that double": (chain(35, 2), "too large"),
    "a long expression": ("def kernel(x): x[0] = " + " + ".join(["x[1]"] * 800), "nested too deeply"),
    "loops over tuples": (
        "T = tuple(range(1000))\ndef kernel(x):\n for a in T:\n  for b in T: x[0] = a + b",
        "too large",
    ),
    "loops that only fold constants": (
        "T = tuple(range(1000))\ndef kernel(x):\n for a in T:\n  for b in T:\n   for c in T: d = a + b + c",
        "too large",
    ),
    "a large table": ("T = np.zeros(2**22)\nT.flags.writeable = False\ndef kernel(x): x[0] = T[1]", "16 MiB"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits_are_stated(name, monkeypatch):
    monkeypatch.setattr("polykern.compiler.frontend.statements.MAX_INSTRUCTIONS", 2000)
    source, message = LIMITS[name]
    with pytest.raises(pk.CompileError, match=message):
        pk.kernel(define(source)).launch(1, np.zeros(2))


def test_deep_and_long_kernels_within_the_limits(device):
    loops = "".join(f"{' ' * n}for j{n} in range(2 if {n} % 4 == 0 else len(x) - 1):\n" for n in range(1, 13))
    ladder = "".join(f" {'el' * (n > 0)}if s == {n}: x[1] = {n * n}\n" for n in range(60))
    function, x = define(f"def kernel(x):\n s = 0\n{loops}{' ' * 13}s += 0.5\n{ladder}"), np.zeros(2)
    launch(device, pk.kernel(function), 1, x)
    assert x[1] == 16

"""What would take all of the memory or time is refused, in a process that is given little of either."""

import json
import subprocess
import sys
import textwrap

import pytest

KERNEL = """\
import math
import numpy as np
import polykern as pk
{before}
@pk.kernel
def kernel(x):
    i = pk.global_id(0)
    a = x[i]
{body}
    x[i] = a
"""

# A process that passes a cap is killed, or gets a MemoryError.
CAPPED = """
import json, resource, runpy, sys
import numpy as np
import polykern as pk
import polykern.compiler.build

with open("/proc/self/statm") as statm:
    most = int(statm.read().split()[0]) * resource.getpagesize() + (2 << 30)
resource.setrlimit(resource.RLIMIT_AS, (most, most))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    kernel = runpy.run_path(path)["kernel"]
    try:
        kernel.example(8, np.zeros(8, np.float32), local_size=8)
        pk.build_bundle({"kernel": kernel}, path + ".pkb", targets=["cpu"])
        message = "accepted"
    except pk.Error as error:
        message = str(error)
    print(json.dumps(message), flush=True)
"""


def helpers(depth, result, first="a + 1"):
    """Functions up to `f{depth}`, each of which calls the one before as `{f}`."""
    later = (f"def f{n + 1}(a): return {result.format(f=f'f{n}')}\n" for n in range(depth))
    return f"def f0(a): return {first}\n" + "".join(later)


def arms(count):
    return "".join(f"{'el' * (n > 0)}if a == {n}: a = x[{n % 5}]\n" for n in range(count))


def arrays(space, length):
    return "".join(f"p{n} = pk.{space}_array({length}, np.float32)\na += p{n}[i]\n" for n in range(300))


# What precedes the kernel, its body, and what the refusal says.
CASES = {
    "deep calls": (helpers(100, "{f}(a) + 1"), "a = f100(a)", "more than 40 deep"),
    "calls that double": (helpers(35, "{f}({f}(a))"), "a = f35(a)", "limit of 30000 operations"),
    "maths that doubles": (helpers(11, "{f}({f}(a))", "math.sin(a)"), "a = f11(a)", "limit of 200000"),
    "tuples that double": ("", "t = a\n" + "t = t, t\n" * 40 + "a += t == t", "limit of 65536 items"),
    "a constant tuple that doubles": ("T = 1\n" + "T = T, T\n" * 40, "a += len(T)", "limit of 65536 items"),
    "a repeated tuple": ("", "t = (a,) * 10**9", "up to 4096 items"),
    "rows that double": ("", "r = x[:]\n" + "r = r * r\n" * 40 + "a = r[0]", "limit of 4096 operands"),
    "an int that doubles": ("", "n = 3\n" + "n = n * n\n" * 40 + "a += n % 7", "more than 65536 bits"),
    "an int that is shifted on": ("", "n = 3\n" + "n <<= 60000\n" * 40, "more than 65536 bits"),
    "a power": ("", "a += 10**10**10 % 7", "more than 65536 bits"),
    "a string that doubles": ("", "s = 'ab'\n" + "s = s + s\n" * 40, "limit is 1048576 characters"),
    "a long sum": ("", "a = " + " + ".join("a" * 900), "nested too deeply"),
    "a long ladder": ("", arms(600), "nested too deeply"),
    "a ladder too long to store": ("", arms(205), "nested more than 200 deep"),
    "a private array": ("", "p = pk.private_array(10**10, np.float32)", "limit of private memory is 32768"),
    "many private arrays": ("", arrays("private", 8000), "the limit is 32768"),
    "a local array": ("", "p = pk.local_array((10**6, 10**6), np.int8)", "limit of local memory is 1048576"),
    "many local arrays": ("", arrays("local", 200_000), "the limit is 1048576"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_each_limit_is_a_clear_refusal(tmp_path):
    paths = [tmp_path / f"{name}.py" for name in CASES]
    for path, (before, body, _) in zip(paths, CASES.values(), strict=True):
        path.write_text(KERNEL.format(before=before, body=textwrap.indent(body, "    ")))
    result = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    messages = dict(zip(CASES, map(json.loads, result.stdout.splitlines()), strict=False))
    wrong = {
        name: messages.get(name) for name, case in CASES.items() if case[2] not in messages.get(name, "")
    }
    assert not wrong, result.stderr

"""Races of each kind, and kernels that only look as if they had one."""

import tracemalloc

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import define


def kernel_of(body):
    """Its first statement is on line 5. `x` and `out` have 8 elements, and `flag` has 2."""
    head = "def kernel(x, out, flag):\ni = pk.global_id(0)\nlane = pk.local_id(0)\n"
    return define(f"{head}tile = pk.local_array(4, np.int32)\n{body}".replace("\n", "\n    "))


def arguments():
    return np.arange(8, dtype=np.int32), np.zeros(8, np.int32), np.zeros(2, np.int32)


def hand_over(before, after):
    return (
        f"if i == 7:\n    x[0] = 42\n    {before}\n    pk.atomic_store(flag, 0, 1)\n"
        f"if i == 0:\n    while pk.atomic_load(flag, 0) == 0: pass\n    {after}\n    out[0] = x[0]"
    )


TILE = "pk.local_array() of line 4"
# The element, then each access: its work-item, what it did, and its line.
RACES = {
    "two writes": ("out[i // 2] = i", "0 of array out", (0, "wrote", 5), (1, "wrote", 5)),
    "equal writes, then another": ("out[3] = 1 + i // 7", "3 of array out", (0, "wrote", 5), (7, "wrote", 5)),
    "a write, then a read": (
        "x[i] = 1\nif i: out[i] = x[i - 1]",
        "0 of array x",
        (0, "wrote", 5),
        (1, "read", 6),
    ),
    "a read, then a write": ("v = x[(i + 1) % 8]\nx[i] = v", "1 of array x", (0, "read", 5), (1, "wrote", 6)),
    "many readers": ("v = x[2]\nif i == 7: x[2] = v", "2 of array x", (0, "read", 5), (7, "wrote", 6)),
    "a histogram": ("out[x[i] % 3] += 1", "0 of array out", (0, "wrote", 5), (3, "read", 5)),
    "views": ("x[::-1][i] = 1\nv = x[2:][0]", "2 of array x", (0, "read", 6), (5, "wrote", 5)),
    "a loop over an array": ("for v in x: pass\nx[i] = 0", "0 of array x", (0, "wrote", 6), (1, "read", 5)),
    "no barrier": (
        "tile[lane] = i\nv = tile[3 - lane]",
        f"2 of array {TILE}",
        (1, "read", 6),
        (2, "wrote", 5),
    ),
    "no second barrier": (
        "for j in range(len(x)):\n    tile[lane] = j\n    pk.barrier()\n    v = tile[3 - lane]",
        f"1 of array {TILE}",
        (1, "wrote", 6),
        (2, "read", 8),
    ),
    "a sum is no barrier": (
        "tile[lane] = i\npk.group_sum(i)\nv = tile[3 - lane]",
        f"3 of array {TILE}",
        (3, "wrote", 5),
        (0, "read", 7),
    ),
    "a barrier of another group": (
        "out[i] = 1\npk.barrier()\nv = out[7 - i]",
        "4 of array out",
        (3, "read", 7),
        (4, "wrote", 5),
    ),
    "a reader of an earlier group": (
        "v = x[0]\npk.barrier()\nif i == 5: x[0] = 1",
        "0 of array x",
        (0, "read", 5),
        (5, "wrote", 7),
    ),
    "an atomic and a read": (
        "pk.atomic_add(flag, 1, 1)\nv = flag[1]",
        "1 of array flag",
        (0, "read", 6),
        (1, "atomically updated", 5),
    ),
    "an atomic and a write": (
        "if i == 0: flag[0] = 0\npk.atomic_load(flag, 0)",
        "0 of array flag",
        (0, "wrote", 5),
        (1, "atomically read", 6),
    ),
    "no fence before": (hand_over("pass", "pk.fence()"), "0 of array x", (7, "wrote", 6), (0, "read", 12)),
    "no fence after": (hand_over("pk.fence()", "pass"), "0 of array x", (7, "wrote", 6), (0, "read", 12)),
    "a write after the fence": (
        hand_over("pk.fence(); x[0] = 43", "pk.fence()"),
        "0 of array x",
        (7, "wrote", 7),
        (0, "read", 12),
    ),
    "fences alone": ("x[i] = 1\npk.fence()\nv = x[0]", "0 of array x", (0, "wrote", 5), (1, "read", 7)),
}


@pytest.mark.parametrize("name", RACES)
def test_races(run, name):
    body, element, *accesses = RACES[name]
    with pytest.raises(pk.RaceError) as caught:
        run(kernel_of(body), 8, *arguments(), local_size=4)
    lines = str(caught.value).splitlines()
    assert lines[0] == f"data race on element {element}"
    for (item, verb, line), (who, where, text) in zip(accesses, (lines[1:4], lines[5:8]), strict=True):
        assert who.startswith(f"work-item {item} {verb} it")
        assert where.endswith(f"line {line}, in kernel")
        assert text.strip() == body.splitlines()[line - 5].strip()


LOOK_ALIKES = {
    "shared reads": ("out[i] = x[3]", [3] * 8),
    "its own element": ("out[i] = i\nout[i] += out[i]", range(0, 16, 2)),
    "interleaved elements": ("if i < 4: out[2 * i] = 1 + out[2 * i + 1]", [1, 0] * 4),
    "a barrier": ("tile[lane] = i\npk.barrier()\nout[i] = tile[3 - lane]", [3, 2, 1, 0, 7, 6, 5, 4]),
    "a barrier for an argument": (
        "x[i] = -i\npk.barrier()\nout[i] = x[i ^ 1]",
        [-1, 0, -3, -2, -5, -4, -7, -6],
    ),
    "a new local array for each trip": (
        "for j in range(len(x)):\n    t = pk.local_array(4, np.int32)\n    t[lane] += j\n"
        "    pk.barrier()\n    out[i] += t[3 - lane]",
        [28] * 8,
    ),
    "private arrays": ("p = pk.private_array(2, np.int32)\np[0] += i\nout[i] = p[0]", range(8)),
    "atomics": ("pk.atomic_add(out, i % 2, i)\npk.atomic_load(out, 0)", [12, 16, 0, 0, 0, 0, 0, 0]),
    "atomics, then a barrier": (
        "pk.atomic_add(tile, 0, i)\npk.barrier()\nout[i] = tile[0]",
        [6] * 4 + [22] * 4,
    ),
    "a hand-over to an earlier group": (hand_over("pk.fence()", "pk.fence()"), [42] + [0] * 7),
    "a lock": (
        "while pk.atomic_cas(flag, 0, 0, 1): pass\npk.fence()\nout[i // 8] += i\n"
        "pk.fence()\npk.atomic_store(flag, 0, 0)",
        [28] + [0] * 7,
    ),
    "the last group adds up": (
        "x[i] *= 2\npk.barrier()\nif lane == 0:\n    pk.fence()\n    tile[0] = pk.atomic_add(flag, 0, 1)\n"
        "    pk.fence()\npk.barrier()\nif tile[0] == 1:\n    out[lane] = x[lane] + x[lane + 4]\n"
        "    if lane == 0: flag[0] = 0",
        [8, 12, 16, 20, 0, 0, 0, 0],
    ),
    "a chain of hand-overs, backwards": (
        "while pk.atomic_load(flag, 0) != 7 - i: pass\npk.fence()\nout[i] = out[7] + 1\n"
        "pk.fence()\npk.atomic_add(flag, 0, 1)",
        [2] * 7 + [1],
    ),
    "a wait that counts its turns": (
        "pk.atomic_add(flag, 0, 1)\nwhile pk.atomic_load(flag, 0) < 8: pk.atomic_add(flag, 1, 1)\nout[i] = 1",
        [1] * 8,
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_only_looks_like_a_race(run, name):
    body, expected = LOOK_ALIKES[name]
    x, out, flag = arguments()
    run(kernel_of(body), 8, x, out, flag, local_size=4)
    assert out.tolist() == list(expected)


def test_aliased_arguments_of_different_types(run):
    def kernel(words, octets, shift):
        i = pk.global_id(0)
        words[i] = 1
        octets[(4 * i + shift) % len(octets)] = 2

    words = np.zeros(4, np.int32)
    run(kernel, 4, words, words.view(np.uint8), 3)
    with pytest.raises(
        pk.RaceError, match="element 1 of array words, which is also element 5 of array octets"
    ):
        run(kernel, 4, words, words.view(np.uint8), 5)


def test_an_input_that_is_also_the_output(run):
    def kernel(source, target):
        row, column = pk.global_id()
        target[row, column] = source[row, column]

    grid = np.zeros((3, 3))
    run(kernel, (3, 3), grid, grid)
    with pytest.raises(pk.RaceError) as caught:
        run(kernel, (3, 3), grid.T[::-1], grid)
    assert "element (0, 2) of array target, which is also element (0, 0) of array source" in str(caught.value)
    assert "work-item (0, 0) read" in str(caught.value) and "work-item (0, 2) wrote" in str(caught.value)


def test_rows_that_are_one_row(run):
    def kernel(out):
        out[pk.global_id(0), 1] = 1 + pk.global_id(0)

    with pytest.raises(pk.RaceError):
        run(kernel, 2, np.lib.stride_tricks.as_strided(np.zeros(2), (2, 2), (0, 8)))


def test_launches_are_ordered(run):
    def kernel(out, shift):
        out[(pk.global_id(0) + shift) % 4] += 1

    out = np.zeros(4)
    for shift in range(3):
        run(kernel, 4, out, shift)
    assert out.tolist() == [3] * 4


def test_memory_follows_what_is_touched(run):
    def kernel(out):
        total = 0.0
        for j in range(len(out) // 500_000):
            total += out[j]
        out[(1 + pk.global_id(0)) * 50_000] = total

    out = np.zeros(20_000_000, np.float32)
    run(kernel, 1, out)
    tracemalloc.start()
    try:
        run(kernel, 200, out)
        assert tracemalloc.get_traced_memory()[1] < 600_000
    finally:
        tracemalloc.stop()

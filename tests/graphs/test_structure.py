"""The dependencies between steps, against brute force, and their pictures."""

import shutil
import subprocess
from random import Random
from xml.etree import ElementTree

import numpy as np
import pytest
import toolkit
from graphs.capturing import N, add, arrays, captured, increment, rotate

import polykern as pk
from polykern.conformance.programs import foreign_add
from polykern.runtime.graphs import dependencies


def ancestors(after):
    found = []
    for earlier in after:
        found.append(set(earlier).union(*(found[step] for step in earlier)))
    return found


def conflict(first, second):
    if first is None or second is None:
        return True
    return any((a[2] or b[2]) and max(a[0], b[0]) < min(a[1], b[1]) for a in first for b in second)


def random_steps(random):
    room, writes = random.choice([6, 40, 400]), random.choice([0.02, 0.3, 0.7])

    def span():
        low = random.randrange(room)
        return low, low + random.choice([1, 2, 5, room]), random.random() < writes

    count = random.randrange(60)
    return [
        None if random.random() < 0.02 else [span() for _ in range(random.randint(1, 3))]
        for _ in range(count)
    ]


@pytest.mark.parametrize("limits", [(999, 256), (64, 256), (3, 256), (2, 4)])
def test_steps_follow_all_that_they_conflict_with(monkeypatch, limits):
    monkeypatch.setattr(dependencies, "_MOST_AWAITED", limits[0])
    monkeypatch.setattr(dependencies, "_MOST_PIECES", limits[0])
    monkeypatch.setattr(dependencies, "_WINDOW", limits[1])
    for seed in range(150):
        steps = random_steps(Random(seed))
        after = dependencies.dependencies(steps)
        needed = ancestors(
            [[k for k in range(n) if conflict(steps[k], step)] for n, step in enumerate(steps)]
        )
        found = ancestors(after)
        assert all(map(set.issubset, needed, found)), seed
        if limits[0] == 999:  # Then there is no needless order, and no edge that others imply.
            assert found == needed, seed
            assert not any(found[step] & set(earlier) for earlier in after for step in earlier), seed


def test_the_work_for_a_step_is_bounded_when_all_read_sliding_windows(monkeypatch):
    counts, pieces = [], dependencies._Usage.pieces

    def counted(self, low, high):
        counts.append(len(found := pieces(self, low, high)))
        return found

    monkeypatch.setattr(dependencies._Usage, "pieces", counted)
    dependencies.dependencies([(start, start + 1000, False)] for start in range(1000))
    assert max(counts) < 100


def test_foreign_kernels_of_one_program_keep_their_order(device):
    kernel, (x, y, z) = foreign_add(device), arrays(device, 3, dtype=np.int32)
    graph = captured(device, lambda: (kernel.launch(N, 1, x), increment.launch(N, z), kernel.launch(N, 1, y)))
    assert graph._scheduled().structure.after == [(), (), (0,)]
    assert "add is not written in Python" in graph.explain()


def test_a_foreign_kernel_that_may_be_given_an_address_may_use_any_array(cpu):
    x = pk.zeros(N, np.int32)
    kernel = foreign_add(cpu).program.kernel("add", (np.int32, np.uint64))
    with cpu.default_queue.capture() as graph:
        increment.launch(N, x)
        kernel.launch(N, 10, x.native)
        add.launch(N, x, x, x)
    graph.replay()
    assert (x.numpy() == 22).all()


NAMES = ['a "b" <c> & d', "back\\slash\\N\\", "two\nlines\0", "Δσ 波", "]]> --> }", "\ud800"]


def diamond(cpu):
    a, b, c = arrays(cpu, 3)
    with cpu.default_queue.capture() as graph:
        a.fill(1)
        increment.launch(N, a)
        rotate.launch(N - 1, b, a)
        rotate.launch(N - 2, c, a)
        for name in NAMES:
            command = lambda _: None
            command.__name__ = name
            cpu.default_queue.native_command(command, reads=[b, c])
    return graph


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def check_labels(svg):
    expected = {"fill", "increment", "rotate", *(f"native command {NAMES[n]}" for n in (0, 1, 3, 4))}
    assert expected <= {text.replace("\xa0", " ") for text in texts(svg)}


def test_the_picture_is_xml_with_every_name(cpu):
    check_labels(diamond(cpu)._repr_svg_().encode())


def test_dot_has_every_edge(cpu):
    dot = diamond(cpu).to_dot()
    assert dot.count(" -> ") == 2 + 2 * len(NAMES) and "step0 -> step2;" in dot


def test_graphviz_draws_it(cpu):
    if not shutil.which("dot"):
        toolkit.missing("Graphviz is not installed: apt install graphviz")
    run = subprocess.run(
        ["dot", "-Tsvg"], input=diamond(cpu).to_dot().encode(), capture_output=True, check=True
    )
    check_labels(run.stdout)


def test_empty_unfinished_and_large_graphs_draw(cpu):
    x = np.zeros(N)
    assert texts(captured(cpu, lambda: None)._repr_svg_()) == []
    assert cpu.default_queue.capture()._repr_svg_() is None
    large = captured(cpu, lambda: [increment.launch(N, x) for _ in range(300)], fuse=False)
    assert texts(large._repr_svg_())[-1] == "and 100 more steps"

"""The picture of a profile."""

from xml.etree import ElementTree

import numpy as np
import pytest

import polykern as pk
from polykern.runtime.layers.timing import Span


def profile_of(spans):
    profile = pk.profile(show=False)
    for name, queue, start, seconds in spans:
        profile.add(Span("kernel", name, "mock:0", queue, start, seconds, {}))
    return profile


def parsed(profile):
    """Its bars, and its texts."""
    root = ElementTree.fromstring(profile.to_svg())
    return root.findall("{*}rect")[1:], [text.text for text in root.findall("{*}text")]


def test_bars_lie_where_their_spans_do():
    bars, texts = parsed(profile_of([("a", 1, 100.0, 1.0), ("b", 2, 101.0, 3.0), ("a", 1, 103.0, 1.0)]))
    (left, unit), *others = [(float(bar.get("x")), float(bar.get("width"))) for bar in bars]
    assert others == [(left + 3 * unit, unit), (left + unit, 3 * unit)]
    assert bars[0].get("y") == bars[1].get("y") != bars[2].get("y")
    assert texts[:5] == ["0", "1 s", "2 s", "3 s", "4 s"]
    assert texts[5:] == ["mock:0, queue 1", "a", "2 in 2 s", "mock:0, queue 2", "b", "1 in 3 s"]


def test_many_spans_become_few_bars_and_none_is_lost():
    bars, texts = parsed(profile_of((f"k{n % 2}", 1, n * 1e-3, 5e-4) for n in range(30_000)))
    assert 500 < len(bars) <= 4096 and texts.count("15,000 in 7.5 s") == 2
    assert sum(int(bar[0].text.split()[0]) for bar in bars) == 30_000


def test_many_queues_and_names_are_cut_short():
    _, texts = parsed(profile_of(("k", n, n, 1.0) for n in range(100)))
    assert texts[-3:] == ["other threads and queues", "k", "84 in 84 s"]
    _, texts = parsed(profile_of((f"k{n}", 1, n, n) for n in range(100)))
    assert texts[-1] == "and 40 shorter lanes" and "k99" in texts and "k0" not in texts


@pytest.mark.parametrize(("spans", "last"), [([], "nothing was timed"), ([("k", None, 5.0, 0.0)], "1 in 0")])
def test_no_time(spans, last):
    assert parsed(profile_of(spans))[1][-1] == last


def test_it_is_saved(device, tmp_path):
    @pk.kernel
    def δ(x):
        x[pk.global_id(0)] = 1

    with pk.profile(show=False) as profile:
        δ.launch(4, pk.asarray(np.zeros(4), device=device))
    assert profile.to_svg(tmp_path / "é.svg") == (tmp_path / "é.svg").read_text("utf-8")
    assert {"δ", "read_source δ"} <= {*parsed(profile)[1]}

"""Other numbers and arrays for a captured graph."""

import gc
import itertools
from typing import NamedTuple

import leaks
import numpy as np
import pytest
from graphs.capturing import N, add, arrays, captured, increment, like, rotate, scale, shifted

import polykern as pk
from polykern.runtime.graphs.updates import _lies_within
from polykern.runtime.views import host_view


class Model(NamedTuple):
    weights: object
    bias: float


@pk.kernel
def apply(out, model, power: pk.Const = 1, gain: np.float32 = 1):
    i = pk.global_id(0)
    out[i] = gain * model.weights[i] ** power + model.bias


def test_tuples_defaults_and_annotations(device, fuse):
    out, first, second = arrays(device, 3)
    graph = captured(
        device, lambda: (apply.launch(N, out, Model(first, 1.0)), increment.launch(N, out)), fuse=fuse
    )
    graph.replay()
    graph.update(model=Model(second, 5.0), gain=2, power=1)
    graph.replay()
    assert np.array_equal(out.numpy(), 2 * second.numpy() + 6)
    graph.replace(second, first)
    graph.replay()
    assert np.array_equal(out.numpy(), 2 * first.numpy() + 6)
    with pytest.raises(TypeError, match="captured as constant 1, and cannot become constant 2"):
        graph.update(power=2)


def test_launches_by_number_and_by_name(device):
    out, x = arrays(device, 2)
    graph = captured(
        device, lambda: (x.fill(1), scale.launch(N, out, x, 2.0), [increment.launch(N, out) for _ in "ab"])
    )
    assert [launch.name for launch in graph] == ["scale", "increment", "increment"] and len(graph) == 3
    assert graph[-3].parameters == ("out", "x", "a")
    graph["scale"].update(a=5.0)
    graph.replay()
    assert (out.numpy() == 7).all()
    for key, error, message in [
        (3, IndexError, "3 launches"),
        ("increment", LookupError, r"2 launches of 'increment'.*\[1, 2\]"),
        ("fill", LookupError, "0 launches"),
        (slice(1), TypeError, "number or"),
    ]:
        with pytest.raises(error, match=message) as raised:
            graph[key]
        assert isinstance(raised.value, pk.Error)


def test_an_update_fuses_and_parts_kernels_as_it_must(device):
    out, x, other = arrays(device, 3)
    graph = captured(device, lambda: (increment.launch(N - 1, x), shifted.launch(N - 1, out, x, 0)))
    for by, source, steps in (0, x, "1 step"), (1, x, "2 steps"), (1, other, "1 step"), (1, x, "2 steps"):
        graph[1].update(by=by, x=source)
        graph.replay()
        assert steps in graph.explain()
        assert np.array_equal(out.numpy()[:-1], source.numpy()[by:][: N - 1])


def test_an_update_that_leaves_the_steps_as_they_are_keeps_the_recording(device):
    out, x, other = arrays(device, 3, 2 * N)
    graph = captured(device, lambda: (shifted.launch(N, out, x, 0), increment.launch(N, out)))
    structure = graph._scheduled().structure
    for by, source in (3, x), (5, other), (0, x):
        graph[0].update(by=by, x=source)
        graph.replay()
        assert np.array_equal(out.numpy()[:N], source.numpy()[by:][:N] + 1)
        assert graph._scheduled().structure is structure


def test_swaps_and_numbers_in_turn_keep_two_recordings(device, fuse):
    def step(new, old, a, by):
        scale.launch(N - 2, new, old, a)
        shifted.launch(N - 2, old, new, by)

    eager, replayed = arrays(device, 2), arrays(device, 2)
    for source, target in zip(eager, replayed, strict=True):
        pk.copy(target, source)
    graph, replayers = captured(device, lambda: step(*replayed, 1.0, 0), fuse=fuse), []
    for turn, by in enumerate([0, 0, 0, 0, 0, 0, 1, 1, 2, 0]):
        graph.update(a=1.0 + turn % 3, by=by)
        graph.replay()
        replayers.append(graph._replayer(graph._stream))
        graph.swap(*replayed)
        step(*eager, 1.0 + turn % 3, by)
        eager = eager[::-1]
    assert replayers[2] is replayers[4] is not replayers[3] is replayers[5]
    assert all(np.array_equal(x.numpy(), y.numpy()) for x, y in zip(eager, replayed, strict=True))


def test_a_replacement_that_makes_arrays_alias_orders_them(device, fuse):
    a, b, c, d = arrays(device, 4)
    graph = captured(device, lambda: (scale.launch(N, b, a, 2.0), rotate.launch(N, d, c)), fuse=fuse)
    assert "follows" not in graph.explain()
    graph.replace(c, b)
    graph.replay()
    assert "follows step 0" in graph.explain()
    assert np.array_equal(d.numpy(), np.roll(2 * a.numpy(), -1))


HALVES = {
    "rows": lambda x: (x[:8], x[8:]),
    "columns": lambda x: (x[:, :8], x[:, 8:]),
    "interleaved": lambda x: (x[:, ::2], x[:, 1::2]),
    "reversed": lambda x: (x[::-1, :7], x[::-1, 9:]),
}


@pytest.mark.parametrize("halves", HALVES.values(), ids=HALVES)
def test_a_swap_takes_the_views_of_its_arrays_along(device, halves):
    def step(new, old):
        add.launch(new[1:-1].shape, new[1:-1], old[2:], old[:-2, ::-1])
        increment.launch(new.shape[0], new.T[1])

    (eager,), (replayed,) = (arrays(device, 1, (16, 16)) for _ in range(2))
    graph = captured(device, step, *halves(replayed))
    for order in 1, -1, 1:
        step(*halves(eager)[::order])
        graph.replay()
        graph.swap(*halves(replayed))
    assert np.array_equal(replayed.numpy(), eager.numpy())


def test_a_view_lies_within_another_exactly_if_its_elements_do():
    base, parts = np.arange(48).reshape(6, 8), [np.s_[:], np.s_[1:], np.s_[::2], np.s_[4:0:-3], np.s_[2:3]]
    views = [base[key] for key in itertools.product(parts, parts)] + [base.T, base.ravel()[3:20:9]]
    for part, whole in itertools.product(views, views):
        inner, outer = host_view(part), host_view(whole)
        found = _lies_within(inner.layout, inner.address - outer.address, outer.layout)
        assert found == np.isin(part, whole).all(), (part, whole)


def test_a_wrong_update_is_refused_whole(device):
    out, x, other = arrays(device, 3)
    graph = captured(device, lambda: (scale.launch(N, out, x, 2.0), increment.launch(N // 2, out[::2])))
    locked = pk.Array.from_native(other.native, N, np.float32, device, writable=False)
    elsewhere, wide = pk.zeros(N, np.float32, device="mock:1"), pk.zeros(2 * N, np.float32, device=device)
    for call, error, message in [
        (lambda: graph.update(a=3.0, x=other), ValueError, r"shape \(96,\), and the graph's has \(48,\)"),
        (lambda: graph.update(a="3"), TypeError, "'a' is str"),
        (lambda: graph.update(a=np.float32(3)), TypeError, "Python float, and cannot become float32"),
        (lambda: graph.update(a=x), TypeError, "cannot become 1-d array"),
        (lambda: graph.update(out=1.0), TypeError, "cannot become Python float"),
        (lambda: graph.update(out=locked), ValueError, "read-only"),
        (lambda: graph.update(out=elsewhere), ValueError, "is on mock:1"),
        (lambda: graph[0].update(b=1), LookupError, r"scale\(out, x, a\) has no parameter 'b'"),
        (lambda: graph[0].update(3.0), TypeError, "by name"),
        (lambda: graph.replace(out, locked), ValueError, "read-only"),
        (lambda: graph.replace(out, wide[::2]), ValueError, "same strides"),
        (lambda: graph.replace(out, [1]), TypeError, "expected an array, not list"),
        (lambda: graph.replace(x[:9], other[:9]), ValueError, "only partly within"),
        (lambda: graph.replace(out[::2], other[::2]), ValueError, "only partly within"),
        (lambda: graph.swap(x[1:], x[:-1]), ValueError, "overlap"),
        (lambda: graph.swap(x, wide), ValueError, "shape"),
    ]:
        with pytest.raises(error, match=message) as raised:
            call()
        assert isinstance(raised.value, pk.Error)
    graph.replay()
    assert np.array_equal(out.numpy(), 2 * x.numpy() + np.resize([1, 0], N))


def test_a_replaced_array_is_let_go(device):
    out, x = arrays(device, 2)
    graph = captured(device, scale.launch, N, out, x, 2.0)
    in_use = []
    gc.collect()  # Or earlier tests' arrays could be freed midway.
    for _ in range(6):
        graph.update(x=like(x))
        graph.replay()
        device.wait()
        in_use.append(device.memory_stats().used_bytes)
    assert len(set(in_use)) == 1


@pytest.mark.parametrize("name", ["cpu", "mock"])
def test_memory_is_flat_over_captures_updates_and_queues(name):
    device, numbers = pk.device(name), itertools.count()
    out, x = arrays(device, 2, 4096)

    def step():
        shifted.launch(N, between := like(x), x, 0)
        scale.launch(N, out, between, 2.0)

    graph = captured(device, step)

    def work():
        for number in itertools.islice(numbers, 64):
            captured(device, step).replay()
            graph.update(by=number, a=0.5 * number)
            graph.replay(queue=device.queue())
            x.fill(1)  # An array remembers the queues that have read it since it was written.
            device.wait()

    assert leaks.grows_by_less(20_000, work)

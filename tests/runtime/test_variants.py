import itertools
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import leaks
import numpy as np
import pytest

import polykern as pk
from polykern.compiler.guards import all_of, at_least_zero
from polykern.runtime import variants
from polykern.spec import Word

SCALE = 2
_unique = itertools.count(1)


def adder(amount):
    @pk.kernel
    def add(x):
        x[pk.global_id(0)] += amount

    return add


def fresh():
    """An amount for which nothing has been compiled."""
    return 1000 + next(_unique)


def scaled(value):
    return value * SCALE


def test_new_shapes_do_not_compile(device, compiles):
    add = adder(fresh())
    arrays = [pk.zeros(size, device=device) for size in range(1000, 1200, 16)]
    compiles.clear()  # a GPU fills with a kernel
    for array in arrays:
        add.launch(array.size, array)
    assert len(compiles) == 1


def test_a_nested_kernel_compiles_once_and_leaves_nothing(compiles):
    x, amount = np.zeros(8), fresh()

    def launch(times=100):
        for _ in range(times):
            adder(amount).launch(8, x)

    launch(2000)
    assert (len(compiles), x[0]) == (1, 2000 * amount)
    assert leaks.grows_by_less(20_000, launch)


def test_a_kernel_is_collected_and_keeps_no_argument(python_launches):
    add, x = adder(1), np.zeros(8)
    for _ in range(3):
        add.launch(8, x)
    argument, dispatcher = weakref.ref(x), weakref.ref(add._dispatcher)
    del x
    assert argument() is None
    del add
    assert dispatcher() is None


def test_concurrent_callers_share_one_build(device, compiles):
    amount, barrier = fresh(), threading.Barrier(8)

    def work(_):
        x = pk.asarray(np.zeros(8), device=device)
        barrier.wait()
        adder(amount).launch(8, x)
        return x.numpy()[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [amount] * 8
    assert len(compiles) == 1


def test_after_eight_variants_comes_the_general_one(monkeypatch, compiles, python_launches):
    from polykern.compiler import build

    counted = build.build

    def exact_size(trace, target, words):
        variant = counted(trace, target, words)
        if words is None:
            return variant
        same = at_least_zero([(1, (Word.GLOBAL_SIZE,)), (-words[Word.GLOBAL_SIZE], ())])
        larger = at_least_zero([(1, (Word.GLOBAL_SIZE,)), (-words[Word.GLOBAL_SIZE] - 1, ())])
        return variant._replace(
            plan=variant.plan._replace(guard=all_of([variant.plan.guard, same, larger.negated()]))
        )

    monkeypatch.setattr(build, "build", exact_size)
    add, x = adder(amount := fresh()), np.zeros(20)
    for size in [*range(1, 21), *random.Random(0).sample(range(1, 21), 20)]:
        add.launch(size, x)
    assert [words is None for words in compiles] == [False] * 8 + [True]
    assert len(python_launches) == 9
    assert x.tolist() == [2 * amount * n for n in range(20, 0, -1)]


def test_constants_are_keyed_by_type_and_bits(device, python_launches):
    @pk.kernel
    def put(x, value: pk.Const):
        x[0] = value

    x = pk.zeros(1, device=device)
    for value in [0.0, -0.0, 1, True, 1.0, np.float32(0.1), 0.1, float("nan"), 10**18] * 2:
        put.launch(1, x, value)
        assert x.numpy().tobytes() == np.float64(value).tobytes()
    assert python_launches.count("put") == 9


def test_rebinding_is_noticed(device, monkeypatch, python_launches):
    offset, settings = 0, types.ModuleType("settings")
    settings.extra = 0

    @pk.kernel
    def compute(x):
        x[0] = scaled(abs(-5)) + offset + settings.extra  # noqa: F821

    def result():
        for _ in range(3):
            compute.launch(1, x)
        return x.item()

    x = pk.zeros(1, device=device)
    assert result() == 10
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result() == 15
    offset = 100
    assert result() == 115
    monkeypatch.setitem(globals(), "abs", lambda value: value)
    assert result() == 85
    monkeypatch.setattr(scaled, "__code__", (lambda value: value + SCALE).__code__)
    assert result() == 98
    with monkeypatch.context() as patch:
        patch.setattr(settings, "extra", 1000)
        assert result() == 1098
    assert python_launches.count("compute") == 6
    del offset
    with pytest.raises(pk.CompileError, match="offset"):
        result()


def test_programs_are_unloaded_after_their_work_and_their_faults_kept(fake, monkeypatch):
    monkeypatch.setattr(variants, "_families", type(variants._families)())
    monkeypatch.setattr(variants, "_MOST_FAMILIES", 1)
    monkeypatch.setattr(variants, "_UNLOAD_BATCH", 1)
    queue, x, programs = fake.queue(), pk.zeros(8, device=fake), fake.open().context.programs
    adder(fresh()).launch(2, pk.zeros(1, device=fake), queue=queue)
    before, amounts = len(programs), [fresh() for _ in range(4)]
    for amount in amounts:
        adder(amount).launch(8, x)
    assert x.numpy()[0] == sum(amounts) and len(programs) <= before + 1
    with pytest.raises(IndexError, match="kernel add"):
        queue.wait()

"""The native launcher, against the launch in Python."""

import ctypes
import itertools
import pickle
import random
import sys
import tracemalloc
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from runtime.kernels import increment, saxpy

import polykern as pk
from polykern.adapters.interface import Submit, Submitter
from polykern.compiler import build
from polykern.compiler.guards import ALWAYS, all_of, any_of, at_least_zero
from polykern.compiler.plan import Plan, Variant
from polykern.runtime import cache, variants
from polykern.runtime.launcher.recall import Recall
from polykern.spec import ImageFormat, Word


class Pair(NamedTuple):
    first: object
    second: object


class Spy:
    """Stands in for the compiler's back end and the host's adapter, and notes what is submitted."""

    def __init__(self, monkeypatch):
        self.submitted, self.guards, self.callbacks = [], iter(()), []
        context = pk.device("cpu").open().context
        monkeypatch.setattr(variants, "_families", type(variants._families)())
        monkeypatch.setattr(variants, "_unused", [])
        monkeypatch.setattr(variants, "_UNLOAD_BATCH", 10**9)
        monkeypatch.setattr(cache, "store_variants", lambda *_: None)
        monkeypatch.setattr(build, "build", self.build)
        monkeypatch.setattr(context, "load", lambda image: 0)
        monkeypatch.setattr(context, "prepare", self.prepare)

    def build(self, trace, target, words):
        guard = next(self.guards, ALWAYS)
        return Variant(b"", Plan(ImageFormat.CPU_OBJECT, "", "spied", 1, len(words), guard, (), 1, 1, False))

    def prepare(self, program, plan):
        def submit(state, queue, words):
            self.submitted.append((ctypes.c_int64 * plan.words).from_address(words)[Word.TAG :])
            return 0

        self.callbacks.append(Submit(submit))
        return Submitter(ctypes.cast(self.callbacks[-1], ctypes.c_void_p).value, 0)

    def outcome(self, launch, *args, **keywords):
        """The program's number and the words, or the error."""
        self.submitted.clear()
        try:
            launch(*args, **keywords)
        except pk.Error as error:
            return repr(error)
        return list(self.submitted)


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)


def kernel_taking(annotation=None):
    def spied(value, other=2.5):
        pass

    spied.__annotations__ = {"value": annotation} if annotation else {}
    return pk.kernel(spied)


def compare(spy, python_launches, kernel, calls, native=lambda *args: True):
    """Every call meets the entries of all those before it, and then its own."""
    for args, keywords in calls:
        first = spy.outcome(kernel.launch, *args, **keywords)
        python_launches.clear()
        second = spy.outcome(kernel.launch, *args, **keywords)
        if second and isinstance(second, list) and native(*args):
            assert not python_launches, (args, keywords)
        recalled = [spy.outcome(kernel._dispatcher, *args, **keywords) for _ in range(2)]
        with mock.patch.object(Recall, "checked", return_value=None):
            in_python = spy.outcome(kernel._dispatcher, *args, **keywords)
        assert [first, second, *recalled] == [in_python] * 4, (args, keywords)


def numbers():
    edges = [
        sign * 2**bits + near
        for bits in (0, 7, 8, 31, 32, 53, 63, 64)
        for sign in (1, -1)
        for near in (-1, 0, 1)
    ]
    reals = [0.0, -0.0, 0.1, 1e-40, 1e-320, 3.4028235e38, 3.4028236e38, -1e300, np.inf, np.nan]
    typed = [
        np.dtype(code).type(n) for code in "bhiqBHIQ" for n in (np.iinfo(code).min, 5, np.iinfo(code).max)
    ]
    return [True, False, np.True_, *edges, *reals, *typed, np.float32(-0.1), np.float64(-0.1)]


@pytest.mark.parametrize(
    "annotation",
    [None, int, float, bool, np.int8, np.uint32, np.int64, np.uint64, np.float32, np.float64, np.bool_],
)
def test_numbers(spy, python_launches, annotation):
    def native(size, value):
        return annotation not in (float, np.float32, np.float64) or not abs(float(value)) >= 2**53

    values = numbers()
    calls = [((1, value), {}) for value in values + values[::-1]]
    compare(spy, python_launches, kernel_taking(annotation), calls, native)


def test_constants(spy, python_launches):
    values = [
        0,
        1,
        True,
        1.0,
        0.0,
        -0.0,
        2**70,
        np.int8(1),
        np.uint8(1),
        np.float32(1),
        np.float64(1),
        np.float32,
    ]
    values += [(1, 2), (1, 2.0), (1, (2, 3)), (1, 2, 3), Pair(1, 2), (), abs, min, np.dtype("f4")]
    compare(spy, python_launches, kernel_taking(pk.Const), [((1, value), {}) for value in values * 2])


def views(make):
    chooser = random.Random(0)
    parts = [slice(None), slice(None, None, -1), slice(1, None, 2), slice(2, 3), slice(0, 0), 1, None]
    for dtype, shape in itertools.product("?hfdq", [(), (5,), (4, 6), (3, 4, 5)]):
        whole = make(np.zeros(shape, dtype))
        for _ in range(8):
            view = whole[(*(chooser.choice(parts) for _ in shape), ...)]
            yield view.T if chooser.random() < 0.3 else view


@pytest.mark.parametrize("make", [np.asarray, pk.asarray])
def test_arrays(spy, python_launches, make):
    compare(spy, python_launches, kernel_taking(), [((1, view), {}) for view in views(make)])


def test_odd_arrays(spy, python_launches):
    x = np.zeros(6)
    odd = [x, pickle.loads(pickle.dumps(x)), np.broadcast_to(x[:1], 9), x.astype(">f8"), np.ma.array(x)]
    odd += [np.zeros(49, "u1")[1:].view("f8"), np.zeros(6, "f8,f4")["f0"], np.zeros(6, "f8,f8")["f1"]]
    compare(spy, python_launches, kernel_taking(), [((1, view), {}) for view in odd])


def test_tensors(spy, python_launches):
    torch = pytest.importorskip("torch")
    x = torch.zeros(4, 6)
    tensors = [
        x,
        x.T,
        x[1:, ::2],
        x[:1],
        x[0],
        x[0, 0],
        x[:1].expand(3, 6),
        x.double(),
        x.int(),
        x > 0,
        x[:0],
    ]
    tensors += [torch.nn.Parameter(x), x.cfloat().conj().imag, x.cfloat().imag, x.to_sparse(), x.to("meta")]
    compare(spy, python_launches, kernel_taking(), [((1, tensor), {}) for tensor in tensors])


def test_tuples_sizes_and_keywords(spy, python_launches):
    x, queue = np.zeros(3), pk.device("cpu").default_queue
    values = [(1, 2.0), (1, 2), Pair(1, 2), (x, (pk.asarray(x), 1)), (), (1, 2, 3)]
    calls = [((4, value), {}) for value in values] + [((4, 1, 7.5), {}), ((4, 1, x), {}), ((4,), {})]
    sizes = [
        8,
        6,
        0,
        -1,
        2**62,
        2**63,
        np.int32(8),
        np.int32(-8),
        np.uint64(8),
        (8,),
        (8, 6),
        (8, 0),
        (2, 4, 6),
    ]
    sizes += [(2**31, 2**31), (2**32, 2**32), (2**21,) * 3, (8, 6.0), (np.int64(8), 6)]
    keywords = [{}, {"local_size": 4}, {"local_size": (4, 3)}, {"local_size": None, "queue": queue}]
    keywords += [{"queue": None, "local_size": 2}, {"".join(["que", "ue"]): queue}, {"group": 4}]
    calls += [((size, 1), each) for each in keywords for size in sizes]
    compare(spy, python_launches, kernel_taking(), calls)


@pytest.mark.parametrize("seed", range(6))
def test_guards(spy, python_launches, seed):
    chooser = random.Random(seed)
    count = 70 if seed == 0 else 4  # more words than a mask has bits

    def condition(depth):
        if depth:
            return chooser.choice([all_of, any_of])(condition(chooser.randrange(depth)) for _ in range(3))
        words = range(Word.ARGUMENTS, Word.ARGUMENTS + count)
        terms = [(chooser.randint(-3, 3), chooser.choices(words, k=chooser.randint(1, 2))) for _ in range(2)]
        return at_least_zero([*terms, (chooser.choice([0, 5, 20, 2**63, 2**64]), ())])

    kernel, values = kernel_taking(), [0] * count
    every_word = all_of(at_least_zero([(1, (Word.ARGUMENTS + n,)), (3, ())]) for n in range(count))
    guards = [all_of([every_word, condition(2)]), *(condition(3) for _ in range(4)), ALWAYS]
    kernel.launch(1, tuple(values))
    (family,) = variants._families.values()
    first = family.variants.pop()
    family.variants += [first._replace(plan=first.plan._replace(guard=guard)) for guard in guards]
    family.programs.clear()
    family._guards.clear()
    kernel._dispatcher.forget()

    def call():
        changed = chooser.randrange(count)
        values[:] = [0 if abs(value) > 3 else value for value in values]
        values[changed] = (
            chooser.choice([2**40, -(2**63)]) if chooser.random() < 0.1 else chooser.randint(-4, 4)
        )
        return (1, tuple(values)), {}

    calls = [call() for _ in range(300)]
    compare(spy, python_launches, kernel, calls, lambda _, numbers: max(map(abs, numbers)) < 9)
    for (_, numbers), _ in calls:
        words = [0] * Word.ARGUMENTS + list(numbers)
        assert family.find(words) == [guard.holds(words) for guard in guards].index(True)


def test_signatures_and_variants_all_stay_native(any_device, python_launches):
    def make(dtype):
        return pk.asarray(np.ones(64, dtype), device=any_device)

    kernel, queue = pk.kernel(saxpy.__wrapped__), any_device.queue()
    x, y, z = make("f4"), make("f4"), make("f8")
    calls = [((32, 2.0, x, y), {}), ((32, 2.0, x[::2], y), {}), ((32, 1, z, z), {})]
    source = np.ones(64, "f4") if any_device.info.is_host else make("f4")  # else the queue's thread gets it
    calls.append(((32, 2.0, source, make("f4")), {"queue": queue, "local_size": 8}))
    for _ in range(3):
        python_launches.clear()
        for args, keywords in calls:
            kernel.launch(*args, **keywords)
    assert not python_launches
    assert (y.numpy()[0], z.numpy()[0]) == (13, 8)


def test_a_million_launches_leave_nothing(device, python_launches):
    x = pk.zeros(4, np.int32, device=device)
    watched = [x, x._block, increment._dispatcher]
    count = 1_000_000 if device.info.is_host else 100_000
    increment.launch(4, x)
    references = list(map(sys.getrefcount, watched))
    tracemalloc.start()
    for _ in itertools.repeat(None, count):
        increment.launch(4, x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000 and references == list(map(sys.getrefcount, watched))
    assert x.numpy()[0] == count + 1

"""Kernels go by value to processes that have neither their files nor their modules."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import weakref

import cloudpickle
import numpy as np
import pytest
from dask.sizeof import sizeof
from dask.tokenize import tokenize

import polykern as pk
from polykern import errors
from polykern.tensor.nodes import NoSuchAxisError

HELPERS = """
from typing import NamedTuple
UNUSED = __import__("threading").Lock()
GAIN = 3
class Pair(NamedTuple):
    first: float
    second: float = 10.0
    def total(self):
        return self.first + self.second
def amplify(value):
    return GAIN * value
"""

# What a user's script may hold. It pickles it all, as `sent`.
SCRIPT = """\
from __future__ import annotations
import dataclasses, enum, functools, math, pickle, sys
from typing import Generic, NamedTuple, TypeVar
import cloudpickle, numpy as np, polykern as pk
import helpers
from dask.tokenize import tokenize

PASSWORD = "not for workers"
TABLE = np.arange(8.0)[::2].copy()
TABLE.flags.writeable = False

class Mode(enum.Enum):
    PLAIN = 1
    TWICE = 2

T = TypeVar("T")

class Box(NamedTuple, Generic[T]):
    content: T

class Point(NamedTuple):
    x: float
    y: float
    @property
    def norm(self):
        return math.hypot(self.x, self.y)

@dataclasses.dataclass(frozen=True)
class Settings:
    offset: float = 0.5

SETTINGS = Settings(0.25)

def shifted(value, by=1, *, times=2):
    return (value + by) * times

def négatif(value):
    return -value

def make(scale):
    square = lambda v: v * v
    third = functools.partial(shifted, times=3)

    @pk.kernel(strict=True)
    def closure(out, extra=7):
        i = pk.global_id(0)
        out[i] = square(scale) + third(i) + TABLE[i] + Box(extra).content + SETTINGS.offset
    return closure

@pk.kernel
def modules(out, pair: helpers.Pair):
    out[pk.global_id(0)] = helpers.amplify(helpers.Pair(1.0).total()) + pair.total()

@pk.kernel
def typed(out, point: Point, mode: pk.Const, function: pk.Const):
    out[pk.global_id(0)] = function(point.norm * (2 if mode is Mode.TWICE else 1)) + (function is négatif)
    if function is None:
        négatif(0)

@pk.kernel
def faulty(out):
    out[pk.global_id(0) + 1] = 1  # one too far

@pk.fuse
def layer(x):
    return np.maximum(shifted(x), helpers.GAIN)

if __name__ == "__main__":
    helpers.GAIN = 4
    sent = dict(closure=make(2), other=make(3), modules=modules, typed=typed, layer=layer)
    sent["launch"] = faulty.launch
    arguments = Point(3, 4), Mode.TWICE, négatif, (lambda value: value + 0.5)
    tokens = {name: tokenize(each, ensure_deterministic=True) for name, each in sent.items()}
    dumps = [pickle.dumps(sent), cloudpickle.dumps(sent), cloudpickle.dumps(arguments), tokens]
    sys.stdout.buffer.write(pickle.dumps(dumps))
"""


def run_script(folder):
    (folder / "helpers.py").write_text(HELPERS)
    (script := folder / "script.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"))
    done = subprocess.run([sys.executable, "-B", script], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    script.unlink()
    (folder / "helpers.py").unlink()
    return pickle.loads(done.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("script")


@pytest.fixture(scope="module")
def dumps(folder):
    return run_script(folder)


@pytest.fixture(params=[0, 1], ids=["pickle", "cloudpickle"])
def sent(request, dumps):
    return pickle.loads(dumps[request.param])


def result(kernel, *arguments, device="cpu"):
    out = np.zeros(4)
    kernel.launch(4, out, *arguments, queue=pk.device(device).default_queue)
    return out.tolist()


@pytest.mark.parametrize("where", ["cpu", "python"])
def test_closures_helpers_tables_and_options(sent, where):
    assert result(sent["closure"], device=where) == [14.25, 19.25, 24.25, 29.25]
    assert result(sent["other"], 0, device=where) == [12.25, 17.25, 22.25, 27.25]
    assert sent["closure"]._dispatcher.options.strict and sent["closure"].__name__ == "closure"


def test_a_module_comes_as_it_was_with_only_what_is_used(sent):
    helpers = sent["modules"].__wrapped__.__globals__["helpers"]
    assert result(sent["modules"], helpers.Pair(2.0)) == [4 * 11 + 12] * 4
    assert "helpers" not in sys.modules and not hasattr(helpers, "UNUSED")
    with pytest.raises(TypeError, match="annotated as Pair"):
        result(sent["modules"], (2.0, 10.0))


def test_arguments_that_came_another_way_are_recognized(sent, dumps):
    point, mode, negative, unnamed = pickle.loads(dumps[2])
    for _ in range(3):
        assert result(sent["typed"], point, mode, negative) == [-9] * 4
        assert result(sent["typed"], point, type(mode).PLAIN, unnamed) == [5.5] * 4


def test_a_fault_shows_its_line(sent, folder):
    with pytest.raises(IndexError, match="one too far") as caught:
        sent["launch"](4, np.zeros(4))
    line = SCRIPT.splitlines().index("    out[pk.global_id(0) + 1] = 1  # one too far") + 1
    assert f'script.py", line {line}, in faulty' in str(caught.value)


def test_a_fused_function(sent):
    assert sent["layer"](np.array([-5.0, 5.0])).tolist() == [4, 12]


def test_only_definitions_travel(sent):
    text = "".join(inspect.findsource(sent["layer"].__wrapped__.__code__)[0])
    assert "def layer" in text and "not for workers" not in text


def test_tokens_are_the_same_in_every_process(sent, dumps, folder):
    assert {name: tokenize(each) for name, each in sent.items()} == dumps[3]
    assert len(set(dumps[3].values())) == len(sent)


def test_tokens_are_the_same_in_every_run(dumps, folder):
    assert run_script(folder)[3] == dumps[3]


def test_it_is_read_once_however_often_it_arrives(dumps):
    first = pickle.loads(dumps[0])["other"]
    result(first, 1.5)
    with pk.profile() as profile:
        for _ in range(1000):
            assert pickle.loads(dumps[0])["other"] is first
        result(first, 2.5)
    assert pickle.loads(pickle.dumps(first.launch)) is first.launch
    assert profile.kernels and not profile.compiles


SCALE = 2


def scaled(value):
    return SCALE * value


@pk.kernel
def scaling(out):
    out[pk.global_id(0)] = scaled(1)


def test_a_pickle_keeps_what_its_kernel_meant_then(monkeypatch):
    before, token = pickle.dumps(scaling), tokenize(scaling)
    assert pickle.loads(before) is scaling is copy.deepcopy(scaling)
    tokens = {token, tokenize(pk.kernel(scaling.__wrapped__, fastmath=True))}
    for name, value in ("SCALE", 2.0), ("SCALE", 5), ("scaled", lambda value: 7):
        monkeypatch.setitem(globals(), name, value)
        tokens.add(tokenize(scaling))
    assert len(tokens) == 5
    assert result(pickle.loads(before)) == [2] * 4
    assert result(pickle.loads(pickle.dumps(scaling))) == [7] * 4
    monkeypatch.undo()
    assert tokenize(scaling) == token


def filling(value):
    @pk.kernel
    def fill(out):
        out[pk.global_id(0)] = value

    return fill


def test_old_kernels_are_let_go():
    first = weakref.ref(pickle.loads(pickle.dumps(filling(-1))).__wrapped__)
    for value in range(300):
        data = pickle.dumps(filling(value))
        gc.collect(0)
        last = pickle.loads(data)
    gc.collect()
    assert first() is None and result(last) == [299] * 4


def test_python_dash_c():
    program = (
        "import pickle, sys, polykern as pk\n"
        "def half(v): return v / 2\n"
        "@pk.kernel\n"
        "def halves(out):\n"
        "    out[pk.global_id(0)] = half(pk.global_id(0))\n"
        "sys.stdout.buffer.write(pickle.dumps(halves))"
    )
    done = subprocess.run([sys.executable, "-c", program, "more", "-c"], capture_output=True, check=True)
    assert result(pickle.loads(done.stdout)) == [0, 0.5, 1, 1.5]


class Guarded:
    def __init__(self):
        self.lock, self.value = threading.Lock(), 3


GUARDED = Guarded()


@pk.kernel
def guarded(out):
    out[pk.global_id(0)] = GUARDED.value


def test_what_cannot_go_by_value_goes_by_name_or_says_so():
    assert pickle.loads(pickle.dumps(guarded)) is guarded
    with pytest.raises(pk.ArgumentTypeError, match=r"guarded cannot be pickled.*lock"):
        cloudpickle.dumps(pk.kernel(guarded.__wrapped__))


def test_another_python_imports_it_or_says_so(monkeypatch):
    named, unnamed = pickle.dumps(scaling), pickle.dumps(filling(1))
    monkeypatch.setattr(sys.implementation, "cache_tag", "cpython-399")
    assert pickle.loads(named) is scaling
    with pytest.raises(ValueError, match="use one version of Python"):
        pickle.loads(unnamed)


def test_bundled_kernels_have_tokens_and_can_be_captured(tmp_path):
    kernels = {"one": filling(1), "two": filling(2)}
    for kernel in kernels.values():
        kernel.example(4, np.zeros(4))
    pk.build_bundle(kernels, tmp_path / "fills.pkb", targets=["cpu"])
    bundle, again = (pk.load_bundle(tmp_path / "fills.pkb") for _ in range(2))
    assert tokenize(bundle.one) == tokenize(again.one) != tokenize(bundle.two)
    assert tokenize(bundle, ensure_deterministic=True) == tokenize(again)
    assert result(cloudpickle.loads(cloudpickle.dumps(bundle.two))) == [2] * 4


def kinds_of(cls):
    return {cls}.union(*map(kinds_of, cls.__subclasses__()))


def test_every_error_pickles():
    assert pk.load_bundle and pk.fuse and pk.dask_function  # Their modules define errors too.
    place = errors.Location("file.py", 3, "kernel", "x[i] = 1", 0, 4)
    special = [pk.CompileError("no", place), pk.BuildError("refused", "the log")]
    for error in *special, NoSuchAxisError(3, 2), *(kind("what happened") for kind in kinds_of(pk.Error)):
        restored = pickle.loads(pickle.dumps(error))
        assert (type(restored), str(restored), vars(restored)) == (type(error), str(error), vars(error))


def test_an_array_on_the_host_travels_in_place():
    x, buffers = pk.asarray(np.arange(12.0).reshape(3, 4), device="cpu"), []
    data = pickle.dumps(x.T, protocol=5, buffer_callback=buffers.append)
    assert np.shares_memory(buffers[0].raw(), np.asarray(x)) and len(data) < 400
    received = bytearray(buffers[0].raw())
    assert np.shares_memory(np.asarray(pickle.loads(data, buffers=[received])), received)
    for frame in bytes(received), memoryview(bytearray(b"-") + received)[1:]:  # read-only; misaligned
        restored = pickle.loads(data, buffers=[frame])
        restored[0, 0] = -1
        assert restored.numpy().ravel()[:3].tolist() == [-1, 4, 8]
    assert sizeof(x) > x.nbytes == 96 and not np.shares_memory(np.asarray(copy.copy(x)), np.asarray(x))


@pytest.mark.parametrize(("gone", "landing"), [(b"mock:9", "mock:0"), (b"none:1", "native_cpu:0")])
def test_an_array_whose_device_is_not_here_is_not_lost(gone, landing):
    data = pickle.dumps(pk.full(3, 7, device="mock:1"), protocol=5)
    assert str(pickle.loads(data).device) == "mock:1"
    restored = pickle.loads(data.replace(b"mock:1", gone))
    assert (str(restored.device), restored.numpy().tolist()) == (landing, [7] * 3)

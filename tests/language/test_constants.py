"""What is compiled in (`pk.Const` parameters, globals, closure cells, tables), and its rebinding."""

import enum
import math
import types
import typing

import numpy as np
import pytest

import polykern as pk
from polykern.compiler import build
from tests.language.oracle import check, define, launch


def frozen(values, type=None):
    array = np.array(values, type)
    array.flags.writeable = False
    return array


def result(device, kernel, *arguments):
    """What a kernel stores, the same on the first launch and on those that take the fast path."""
    outs = [np.zeros(1) for _ in range(3)]
    for out in outs:
        launch(device, kernel, 1, out, *arguments)
    assert outs[0].tobytes() == outs[1].tobytes() == outs[2].tobytes()
    return outs[0][0]


def test_constants_of_every_kind(device):
    @pk.kernel
    def kernel(out, weights: pk.Const, dtype: pk.Const, function: pk.Const, mode: pk.Const):
        s = dtype(0)
        for weight in weights:
            s += function(weight)
        out[0] = -s if mode == "negate" else s

    assert result(device, kernel, (1, 4), np.float64, math.sqrt, None) == 3
    assert result(device, kernel, (1, 4, 9), np.float64, math.sqrt, "negate") == -6
    assert result(device, kernel, (0.1,), np.float32, abs, None) == np.float32(0.1)
    assert result(device, kernel, (3,), np.int32, lambda v: v * v, None) == 9
    assert result(device, kernel, (3,), np.int32, lambda v: v + v, None) == 6


def test_equal_constants_of_different_types_or_bits_are_different(device):
    @pk.kernel
    def kernel(out, value: pk.Const):
        out[0] = math.copysign(1, value) * ((type(value) is int) + 2 * (type(value) is float) + 4)

    values = 0, 0.0, -0.0, False, np.float32(-0.0)
    assert [result(device, kernel, value) for value in values] == [5, 6, -6, 4, -4]


SOURCE = """
    SCALE, PAIR = 2, (1, 10)

    class Pair(typing.NamedTuple):
        first: int

        def get(self):
            return 0

    def inner(value, offset=0, *, factor=1):
        return value * SCALE * factor + offset

    def outer(value):
        return inner(abs(value)) + PAIR[1] + TABLE[1] + settings.bias + module.bias + Pair(1).get()

    def kernel(out):
        out[0] = outer(-3)
"""
CHANGES = {
    "a number": "SCALE = 5",
    "its type": "SCALE = np.float32(0.1)",
    "a tuple": "PAIR = (0, 20, 30)",
    "a table": "TABLE = frozen([0, 300])",
    "an attribute": "settings.bias = 7",
    "a module's attribute": "module.bias = 9",
    "a helper two calls deep": "inner = define('def f(v): return -v', 'f')",
    "a helper's code": "inner.__code__ = define('def f(v, offset=0, *, factor=1): return v', 'f').__code__",
    "a method": "Pair.get = define('def f(self): return 8', 'f')",
    "a default": "inner.__defaults__ = (4,)",
    "a keyword's default": "inner.__kwdefaults__ = {'factor': 4}",
    "a built-in, shadowed": "abs = math.floor",
}


@pytest.mark.parametrize("change", CHANGES)
def test_rebinding_is_noticed_at_the_next_launch(device, change):
    module = types.ModuleType("configuration")
    module.bias = 0
    names = {"TABLE": frozen([0, 100]), "settings": types.SimpleNamespace(bias=0), "module": module}
    function = define(SOURCE, **names, typing=typing, frozen=frozen, define=define)
    kernel, expected = pk.kernel(function, strict=True), np.zeros(1)
    assert result(device, kernel) == 116
    exec(CHANGES[change], function.__globals__)
    function(expected)
    assert result(device, kernel) == expected[0] != 116


def test_a_computed_property_is_traced_again_only_when_it_changes(device, monkeypatch):
    class Grid:
        cells = 4.0
        spacing = property(lambda self: 1 / self.cells)

    grid = Grid()

    @pk.kernel
    def inverse(out):
        out[0] = np.float64(1) / np.float64(grid.spacing)

    for grid.cells in 4.0, np.inf, -np.inf:
        assert result(device, inverse) == grid.cells
        with monkeypatch.context() as patch:
            patch.setattr("polykern.compiler.frontend.trace", None)
            assert result(device, inverse) == grid.cells


def test_closure_cells(device):
    def make(scale):
        def helper():
            return scale

        return pk.kernel(lambda out: store(out, helper() + shift))

    def store(out, value):
        out[0] = value

    shift = 0
    first, second = make(1), make(2)
    assert (result(device, first), result(device, second)) == (1, 2)
    shift = 0.5
    assert (result(device, first), result(device, second)) == (1.5, 2.5)


def test_a_name_that_is_defined_late_or_deleted(device):
    function = define("def kernel(out): out[0] = LATE")
    kernel = pk.kernel(function)
    for _ in range(2):
        with pytest.raises(pk.CompileError, match="LATE is not defined"):
            result(device, kernel)
        function.__globals__["LATE"] = 4
        assert result(device, kernel) == 4
        del function.__globals__["LATE"]


def test_tables(device):
    bytes, flags, empty = frozen(np.arange(256) * 7 % 256, np.uint8), frozen([True, False]), frozen([])
    matrix = frozen(np.arange(12.0).reshape(3, 4)).T[::-1]

    def kernel(x, out):
        i = pk.global_id(0)
        out[i] = bytes[x[i]] + matrix[i % 4, i % 3] + matrix[-1][1] + flags[i % 2] + len(empty)
        for value in (matrix[i % 4] if i % 2 else out[70:])[1:]:
            out[i] += value

    check(device, kernel, 70, np.arange(70, dtype=np.uint8) * 3, np.ones(73))
    with pytest.raises(IndexError, match=r"index 256 is out of bounds for array bytes with shape \(256,\)"):
        launch(device, pk.kernel(kernel), 1, np.int32([256]), np.ones(73))
    with pytest.raises(pk.CompileError, match="read-only"):
        launch(device, pk.kernel(define("def kernel(): T[0] = 1", T=bytes)), 1)


def test_a_table_that_changes_is_never_stale(device):
    """Its owner may make it writable again, or write through the memory under it."""
    table, memory = frozen([1.0]), bytearray(8)
    over_memory = np.frombuffer(memory)
    over_memory.flags.writeable = False
    with pytest.raises(pk.CompileError, match="could change"):
        result(device, pk.kernel(define("def kernel(out): out[0] = T[0]", T=over_memory)))
    kernel = pk.kernel(define("def kernel(out): out[0] = T[0]", T=table))
    assert result(device, kernel) == 1
    table.flags.writeable = True
    table[0] = 2
    table.flags.writeable = False
    assert result(device, kernel) == 2
    table.flags.writeable = True
    with pytest.raises(pk.CompileError, match="could change"):
        result(device, kernel)


@pytest.mark.parametrize("step", [1, -2])
def test_a_write_through_an_older_view_of_a_table_is_noticed(device, step):
    older = (owner := np.ones(3))[:]
    owner.flags.writeable = False
    kernel = pk.kernel(define("def kernel(out): out[0] = T[1] + T[0]", T=owner[::step]))
    assert result(device, kernel) == 2
    older[0] = 5
    assert result(device, kernel) == 6


def test_enumerations_and_class_attributes(device):
    class Mode(enum.IntEnum):
        ADD = 3

    class Colour(enum.Enum):
        RED, BLUE = 1, 2

    class Physics:
        gravity = 9.81

    chosen = Colour.BLUE

    def kernel(out):
        out[0], out[1], out[2] = Mode.ADD + 1, Physics.gravity, chosen.value if chosen is Colour.BLUE else 0
        out[3] = Mode.ADD.value

    check(device, kernel, 1, np.zeros(4))


def test_constants_fold_exactly(device):
    def kernel(out):
        out[0], out[1], out[2] = 10**30 // 10**28, (1 << 100) % 1009, (2**64 + 1) - 2**64
        out[3], out[4] = 10**30 / 10**29, float(10**30) > 10**30

    check(device, kernel, 1, np.zeros(5))


def test_new_shapes_and_scalars_do_not_recompile(device, monkeypatch):
    @pk.kernel
    def shapes(x, out, radius):
        row, column = pk.global_id()
        for j in range(max(column - radius, 0), min(column + radius + 1, x.shape[1])):
            out[row, column] += x[(row + 1) % x.shape[0], j]

    def run(shape, radius):
        out = pk.zeros(shape, np.float32, device=device)
        launch(device, shapes, shape, pk.full(shape, 1, np.float32, device=device), out, radius)
        assert out.numpy()[0, 0] == min(radius + 1, shape[1])

    run((8, 64), 2)
    monkeypatch.setattr(build, "build", lambda *_: pytest.fail("compiled again"))
    for shape, radius in ((3, 5), 1), ((100, 33), 7), ((2, 1024), 0), ((1, 9), 3), ((2, 2), 30):
        run(shape, radius)


def test_ranges_and_slices_are_constants(device):
    odd, middle = range(1, 6, 2), slice(1, -1)

    @pk.kernel
    def kernel(out, x):
        for j in odd:
            out[0] += x[j]
        out[0] += 100 * np.amax(x[middle]) + 1000 * (np.amin(x) + middle.start in odd)

    assert result(device, kernel, np.arange(6)) == 1409


@pytest.mark.parametrize(("base", "value", "method"), [(int, 1, "__add__"), (tuple, (1,), "__len__")])
def test_a_subclass_that_changes_an_operator_is_refused(base, value, method):
    own = type("Own", (base,), {method: lambda *_: 9})(value)
    plain = type("Plain", (base,), {"__repr__": lambda _: "plain"})(value)

    @pk.kernel
    def kernel(out, given, constant: pk.Const):
        out[0] = given == constant

    assert result(pk.device("cpu"), kernel, plain, plain) == 1
    with pytest.raises(TypeError, match=f"argument 'given' defines {method}"):
        kernel.launch(1, np.zeros(1), own, value)
    with pytest.raises(pk.CompileError, match=f"constant defines {method}"):
        kernel.launch(1, np.zeros(1), value, own)

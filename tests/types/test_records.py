"""Structured dtypes, against NumPy."""

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import define, launch
from tests.types.comparing import bfloat16, check

POINT = np.dtype([("x", "f4"), ("y", "f4")])


def body(align):
    inner = np.dtype([("id", "i2"), ("alive", "?"), ("z", "c8")], align=align)
    fields = [("tag", "u1"), ("mass", "f8"), ("at", "f4", (3,)), ("inner", inner), ("h", "f2")]
    return np.dtype([*fields, ("grid", "i4", (2, 2)), ("pair", POINT, (2,))], align=align)


def filled(dtype, shape, seed=0):
    array, generator = np.zeros(shape, dtype), np.random.default_rng(seed)

    def fill(part):
        for name in part.dtype.names or ():
            fill(part[name])
        if not part.dtype.names:
            part[...] = generator.integers(0, 9, part.shape) * 11.5

    fill(array)
    return array


@pytest.fixture(params=[False, True], ids=["packed", "aligned"])
def dtype(request):
    return body(request.param)


def test_elements_are_views(device, dtype):
    def kernel(a, out):
        i = pk.global_id(0)
        p = a[i]
        p["mass"] += p.at[i % 3] * p["tag"]
        p.inner.id -= 300
        a["inner"]["z"][i] *= 1j
        a[i].inner["alive"] = not a.inner.alive[i]
        a["grid"][i, 1, i % 2] = p[0]
        p.pair[1] = p.h, p.pair["x"][0]
        p.h /= 3
        x, y = p.pair[1]
        out[i] = a["mass"][i] + x - y + len(p)

    check(device, kernel, 37, filled(dtype, 74)[::-2], np.zeros(37))


def test_assignment(device, dtype):
    def kernel(a, b, points, wide):
        i = pk.global_id(0)
        a[i, 0] = b[36 - i]
        a[i, 1] = 1
        a[i, 2]["at"] = b[i]["at"][::-1]
        a[i, 2]["grid"] = 7
        a[i, 2]["inner"] = (i, True, 2j)
        wide[i] = points[i]
        points[i] = (points[i]["y"], points[i]["x"])

    wide = np.zeros(37, [("u", "f8"), ("v", "f2")])
    check(device, kernel, 37, filled(dtype, (37, 3)), filled(dtype, 37, 1), filled(POINT, 37), wide)


def test_floats_are_stored_in_pieces_as_their_bits(device):
    def kernel(a, low, x):
        i = pk.global_id(0)
        a[i] = 1, x[i] * 3, x[i] * 5, np.float64(x[i]) / 7
        low[i] = pk.bitcast(x[i] * 9, np.uint32)

    a = np.zeros(40, [("tag", "u1"), ("half", "f2"), ("single", "f4"), ("double", "f8")])
    check(device, kernel, 40, a, np.zeros(40, np.uint8), np.linspace(0, 9, 40, dtype=np.float32))


def test_merges_of_records_and_fields(device, dtype):
    def kernel(a, b, plain, out):
        i = pk.global_id(0)
        chosen = a[i] if i % 3 else b[i]
        for j in range(i):
            if a[j].h > chosen.h:
                chosen = a[j]
        column = a["mass"] if i % 2 else plain
        out[i] = chosen.mass + column[i]

    check(device, kernel, 37, filled(dtype, 37), filled(dtype, 37, 1), np.arange(37.0), np.zeros(37))


def test_fields_that_overlap_and_arguments_that_alias(device):
    @pk.kernel
    def kernel(a, raw, out):
        i = pk.global_id(0)
        for _ in range(len(out)):
            a[i].real_ = 1.0
            first = a[i].bits
            raw[i] = 5
            out[i] = first, a[i].bits

    a = np.zeros(20, {"names": ["real_", "bits"], "formats": ["f4", "u4"], "offsets": [0, 0]})
    out = np.zeros((20, 2), np.uint32)
    launch(device, kernel, 20, a, a.view(np.uint32), out)
    assert (out == [0x3F800000, 5]).all()


def test_scalars_and_tables(device, dtype):
    table = filled(dtype, 5, 2)
    table.flags.writeable = False

    def kernel(a, one):
        i = pk.global_id(0)
        a[i] = one
        a[i].mass += one["at"][i % 3] + one.inner.id + table[i % 5]["mass"] + table["h"][2]

    check(device, kernel, 9, np.zeros(9, dtype), filled(dtype, 1).view(np.recarray)[0])


@pytest.mark.parametrize("dtype", [POINT, body(False), body(True), np.dtype([("a", bfloat16), ("b", "u8")])])
def test_local_and_private_arrays(device, dtype):
    @pk.kernel
    def kernel(out, a):
        i, shared, own = pk.global_id(0), pk.local_array(16, dtype), pk.private_array(2, a.dtype)
        shared[i] = a[i]
        pk.barrier()
        own[i % 2] = shared[15 - i]
        out[i] = own[1]

    a, out = filled(dtype, 16), filled(dtype, 16, 1)
    launch(device, kernel, 16, out, a, local_size=16)
    assert (out[1::2] == a[::-1][1::2]).all() and (out[::2] == np.zeros((), dtype)).all()


def test_atomics_on_fields(device):
    @pk.kernel
    def kernel(a):
        pk.atomic_add(a["mass"], 1, 0.5)
        pk.atomic_max(a[0].grid, (1, 0), pk.global_id(0))

    a = np.zeros(2, body(True))
    launch(device, kernel, 100, a)
    assert a["mass"].tolist() == [0, 50] and a["grid"][0].tolist() == [[0, 0], [99, 0]]
    with pytest.raises(pk.CompileError, match="align=True"):
        launch(device, kernel, 100, np.zeros(2, body(False)))


def test_alignment_is_what_the_fields_need(device):
    @pk.kernel
    def kernel(points):
        points[pk.global_id(0)].y = 1

    memory = np.zeros(100, np.uint8)
    for _ in range(3):  # The later launches are native.
        launch(device, kernel, 4, memory[4:36].view(POINT))
        with pytest.raises(ValueError, match="'points' is misaligned"):
            launch(device, kernel, 4, memory[1:33].view(POINT))
    odd = memory[41:61].view([("t", "u1"), ("y", "f4")])
    launch(device, kernel, 4, odd)
    assert odd["y"].tolist() == [1] * 4


def test_faults_and_read_only_arrays(device):
    @pk.kernel
    def kernel(a, k):
        a[0].at[k] = 1

    a = np.zeros(2, body(True))
    with pytest.raises(IndexError, match=r"index 3 .* a view of a with shape \(3,\)"):
        launch(device, kernel, 1, a, 3)
    a.flags.writeable = False
    with pytest.raises(ValueError, match="'a' is read-only"):
        launch(device, kernel, 1, a, 0)


@pytest.mark.parametrize(
    ("text", "dtype", "advice"),
    [
        ("a[0]['z'] = 1", POINT, "fields are x, y"),
        ("b = a[0].z", POINT, "fields are x, y"),
        ("a[0] = 1, 2, 3", POINT, "cannot assign"),
        ("b = a[0] + 1", POINT, "record"),
        ("b = a[0].size", [("size", "f4")], r"\['size'\]"),
        ("pass", [("x", "O")], "a field of the array a has the type object"),
        ("pass", [("x", "U3")], "U3"),
        ("pass", [("x", ">f4")], "byte-swapped"),
        ("pass", [("x", ">f4", (2,))], "byte-swapped|>f4"),
    ],
)
def test_errors(text, dtype, advice):
    with pytest.raises(pk.Error, match=advice):
        pk.kernel(define(f"def kernel(a): {text}")).launch(1, np.zeros(2, dtype))

"""Foreign OpenCL C, SPIR-V and drivers' binaries, and the cache of what drivers build."""

import pickle

import numpy as np
import pytest
from opencl import drivers

import polykern as pk
from polykern.conformance import spirv_program

SOURCE = """
#ifndef SCALE
#define SCALE 1
#endif
typedef struct { char tag; long big; float parts[3]; } Settings;

kernel void saxpy(float a, global const float *x, global float *y) {
    y[get_global_id(0)] += SCALE * a * x[get_global_id(0)];
}
kernel void mix_in_groups(local int *a, global int *x, local int *b) {
    size_t i = get_local_id(0), n = get_local_size(0);
    a[i] = x[get_global_id(0)];
    b[i] = 100 * a[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[get_global_id(0)] = a[n - 1 - i] + b[i];
}
kernel void by_value(char c, Settings s, ushort u, float4 v, global long *out) {
    out[0] = c; out[1] = s.tag; out[2] = s.big; out[3] = s.parts[2]; out[4] = u; out[5] = v.w;
}
kernel void place(global int *out) {
    size_t x = get_global_id(0), y = get_global_id(1);
    out[y * get_global_size(0) + x] = 10 * y + x;
}
kernel void is_null(constant int *x, global int *out) { out[0] = x == 0; }
kernel void two(global int *a, global int *b) { a[get_global_id(0)] += 1; b[get_global_id(0)] += 10; }
kernel __attribute__((reqd_work_group_size(4, 1, 1))) void fours(global int *x) { x[0] = get_local_size(0); }
kernel void sampled(sampler_t sampler) {}
"""
SETTINGS = np.dtype([("tag", "i1"), ("big", "i8"), ("parts", "f4", 3)], align=True)
FLOATS = pk.pointer(np.float32)


@pytest.fixture
def program(opencl):
    return pk.Program.from_source(SOURCE, opencl, language="opencl")


def test_the_driver_tells_signatures_also_after_pickling(program):
    for each in (
        program,
        pickle.loads(pickle.dumps(program)),
        pk.Program.from_binary(program.binary, program.device),
    ):
        saxpy, y = each.kernel("saxpy"), np.ones(7, np.float32)
        assert repr(saxpy.signature) == "(float32, pk.pointer(float32, read_only=True), pk.pointer(float32))"
        saxpy.launch(7, 2.0, np.broadcast_to(np.arange(7, dtype=np.float32), 7), y)
        assert y.tolist() == [1 + 2 * i for i in range(7)]


def test_a_kernel_without_parameters(opencl):
    program = pk.Program.from_source(
        "kernel void nothing() {} kernel void put(global int *x) { *x = 7; }", opencl
    )
    program.kernel("nothing").launch(3)
    program.kernel("put", [pk.pointer(np.int32)]).launch(1, x := np.zeros(1, np.int32))
    assert x[0] == 7


@pytest.mark.parametrize(
    "name, signature, message",
    [
        ("saxpy", [np.float64, FLOATS, FLOATS], "takes 4 bytes, not 8"),
        ("saxpy", [np.int32, FLOATS, FLOATS], "is a float"),
        ("saxpy", [np.float32, np.uint64, FLOATS], "item 1 .* is a pointer"),
        ("saxpy", [np.float32, FLOATS, pk.LocalMemory], "is pk.LocalMemory, .* is a pointer"),
        ("saxpy", [np.float32, FLOATS, pk.pointer(np.int32)], r"is float\*"),
        ("saxpy", [np.float32, FLOATS], "has 2 parameters, and kernel saxpy has 3"),
        ("mix_in_groups", [FLOATS] * 3, "is local memory"),
        ("by_value", None, "needs a signature"),
    ],
)
def test_a_wrong_signature(use, name, signature, message):
    with pytest.raises(TypeError, match=message):
        pk.Program.from_source(SOURCE, use("pocl")).kernel(name, signature)


def test_several_local_parameters(program):
    kernel, x = (
        program.kernel("mix_in_groups"),
        pk.asarray(np.arange(8, dtype=np.int32), device=program.device),
    )
    half = program.device.info.local_memory_bytes // 2 + 8
    for _ in range(3):
        with pytest.raises(ValueError, match=f"limit of {program.device.info.local_memory_bytes} bytes"):
            kernel.launch(8, half, x, half, local_size=4)
        x[:] = np.arange(8)
        kernel.launch(8, pk.LocalMemory(16), x, 64, local_size=4)
        assert x.numpy().tolist() == [3, 102, 201, 300, 407, 506, 605, 704]


@pytest.mark.parametrize("name", ["pocl", "intel"])
def test_a_kernel_whose_own_local_memory_is_too_much(use, name):
    limit = (device := use(name)).info.local_memory_bytes
    source = f"kernel void k(global int *x) {{ volatile local int a[{limit}]; a[x[0]] = 1; x[1] = a[x[1]]; }}"
    with pytest.raises(pk.CompileError, match=f"local memory, and the limit of .* is {limit}"):
        pk.Program.from_source(source, device).kernel("k").launch(1, np.zeros(2, np.int32))


def test_structures_and_vectors_by_value(program):
    vector = np.dtype([(name, "f4") for name in "xyzw"])
    kernel = program.kernel("by_value", [np.int8, SETTINGS, np.uint16, vector, pk.pointer(np.int64)])
    out, record = pk.zeros(6, np.int64, device=program.device), np.array((-3, 2**40, (0, 0, 0)), SETTINGS)
    for last in 1, 2, 2, 3:  # Only the structure's last bytes change.
        record["parts"][2] = last
        kernel.launch(1, -1, record[()], 65535, np.array((0, 0, 0, 9), vector)[()], out)
        assert out.numpy().tolist() == [-1, -3, 2**40, last, 65535, 9]


def test_dimension_0_is_x_and_none_is_null(program):
    out = np.zeros((2, 3), np.int32)
    program.kernel("place").launch((3, 2), out)
    assert out.tolist() == [[0, 1, 2], [10, 11, 12]]
    for local_size in None, (1, 1):  # 70,001 is a prime
        program.kernel("place").launch(
            (1, 70_001), column := np.zeros(70_001, np.int32), local_size=local_size
        )
        assert (column == 10 * np.arange(70_001)).all()
    is_null = program.kernel("is_null")
    for given, expected in (None, 1), (np.ones(1, np.int32), 0), (None, 1):
        is_null.launch(1, given, out)
        assert out[0, 0] == expected


def test_views_at_any_offset(program):
    two, expected = program.kernel("two"), np.zeros(5000, np.int32)
    x = pk.asarray(expected, device=program.device)
    for first, second, count in [
        (0, 2048, 5),
        (1024, 2048, 7),
        (1024, 2048, 900),
        (1, 3001, 33),
        (0, 9, 9),
    ] * 2:
        two.launch(count, x[first : first + count], x[second : second + count])
        expected[first : first + count] += 1
        expected[second : second + count] += 10
    two.launch(3, x[5:8], x[5:8])
    expected[5:8] += 11
    assert (x.numpy() == expected).all()


def test_overlapping_views_that_no_buffer_can_start_at(plain):
    two, x = pk.Program.from_source(SOURCE, plain).kernel("two"), pk.zeros(9, np.int32, device=plain)
    with pytest.raises(ValueError, match=r"'#1' overlaps argument '#0'.* multiples of \d+ bytes"):
        two.launch(1, x, x[1:])
    assert not x.numpy().any()


def test_what_a_kernel_demands_or_cannot_be_given(program):
    x = np.zeros(1, np.int32)
    with pytest.raises(ValueError, match=r"groups of \(4, 1, 1\)"):
        program.kernel("fours").launch(8, x)
    program.kernel("fours").launch(8, x, local_size=4)
    assert x[0] == 4
    with pytest.raises(TypeError, match="a sampler"):
        program.kernel("sampled", [np.uint64]).launch(1, 0)
    with pytest.raises(ValueError, match="no cooperative launch"):
        program.kernel("place", cooperative=True).launch(1, x)


@pytest.mark.parametrize("name", drivers.USUAL)
def test_options_logs_and_headers(use, name, tmp_path):
    device, header = use(name), tmp_path / "my headers" / "value.h"
    header.parent.mkdir()
    source = (
        '#include "value.h"\n#warning look here\nkernel void put(global int *x) { x[0] = VALUE + EXTRA; }'
    )
    for value in 1, 2:
        header.write_text(f"#define VALUE {value}\n")
        program = pk.Program.from_source(source, device, options=["-D EXTRA=10", f"-I{header.parent}"])
        program.kernel("put").launch(1, x := np.zeros(1, np.int32))
        assert x[0] == 10 + value and "look here" in program.log
    with pytest.raises(pk.BuildError, match="did not build"):
        pk.Program.from_source("kernel void k() {}", device, options=["-no-such-option"])
    with pytest.raises(ValueError, match="builds 'opencl', so not 'cuda'"):
        pk.Program.from_source("", device, language="cuda")


@pytest.mark.parametrize("name", drivers.USUAL)
def test_a_drivers_own_binary(use, name):
    context = (device := use(name)).open().context
    raw = context._builder.binary_of(pk.Program.from_source(SOURCE, device)._module.handle)
    saxpy = pk.Program.from_binary(raw, device).kernel("saxpy", [np.float32, FLOATS, FLOATS])
    saxpy.launch(2, 3.0, np.ones(2, np.float32), y := np.ones(2, np.float32))
    assert y.tolist() == [4, 4]
    for length in 5, 20, 100, len(raw) // 2, len(raw) - 30:
        with pytest.raises(pk.BinaryError):
            pk.Program.from_binary(raw[:length], device)


def test_a_binary_of_another_driver(use):
    pocl, intel = use("pocl"), use("intel")
    for built, loaded in (pocl, intel), (intel, pocl):
        with pytest.raises(pk.BinaryError, match="not for"):
            pk.Program.from_binary(pk.Program.from_source(SOURCE, built).binary, loaded)


def test_spirv(use):
    add = pk.Program.from_binary(spirv_program.binary(), use("intel")).kernel(
        "add", [np.int32, pk.pointer(np.int32)]
    )
    add.launch(3, 5, x := np.ones(4, np.int32))
    assert x.tolist() == [6, 6, 6, 1]
    with pytest.raises(pk.BinaryError, match="takes no SPIR-V"):
        pk.Program.from_binary(spirv_program.binary(), use("pocl"))


@pytest.mark.parametrize("name", drivers.USUAL)
def test_a_second_process_builds_from_no_source(use, name, script, tmp_path):
    source = f"""
        from polykern.adapters.opencl.building import Builder
        from polykern.conformance.fixtures import increment
        real, built = Builder._from_source, []
        Builder._from_source = lambda *arguments: built.append(1) or real(*arguments)
        x, device = np.zeros(2, np.int32), pk.device("{use(name)}")
        increment.launch(2, x, queue=device.default_queue)
        program = pk.Program.from_source("kernel void k(global int *x) {{ x[1] += 5; }}", device)
        program.kernel("k").launch(1, x)
        print(len(built), *x)
    """
    printed = [script(source, POLYKERN_CACHE_DIR=str(tmp_path / "cache")).stdout for _ in range(2)]
    assert printed == ["2 1 6\n", "0 1 6\n"]

"""CPU objects, on native_cpu and on the mock device, which runs them asynchronously."""

import gc
import pickle
import random

import llvmlite.binding as llvm
import numpy as np
import pytest

import polykern as pk
from polykern.native import toolchain


def over_range(name, parameters, body):
    return f"""
    define void @{name}(i64 %begin, i64 %end{parameters and ", "}{parameters}) uwtable {{
    start:
      br label %loop
    loop:
      %i = phi i64 [%begin, %start], [%next, %loop]
      {body}
      %next = add i64 %i, 1
      %more = icmp slt i64 %next, %end
      br i1 %more, label %loop, label %done
    done:
      ret void
    }}"""


SOURCE = "\n".join(
    [
        "@total = global i64 5",
        "@table = constant [2 x i32] [i32 7, i32 8]",
        "declare float @cbrtf(float)",
        over_range(
            "saxpy",
            "float %a, ptr %x, ptr %y",
            """%xi = getelementptr float, ptr %x, i64 %i
            %yi = getelementptr float, ptr %y, i64 %i
            %xv = load float, ptr %xi
            %yv = load float, ptr %yi
            %product = fmul float %a, %xv
            %sum = fadd float %product, %yv
            store float %sum, ptr %yi""",
        ),
        over_range("count", "", "%old = atomicrmw add ptr @total, i64 1 monotonic"),
        over_range(
            "report",
            "ptr %out, i8 signext %small, double %real, ptr %record, ptr %local, ptr %null, i64 %large",
            """%wide = sext i8 %small to i64
            store i64 %wide, ptr %out
            %o1 = getelementptr i64, ptr %out, i64 1
            %single = fptrunc double %real to float
            %root = call float @cbrtf(float %single)
            %whole = fptosi float %root to i64
            store i64 %whole, ptr %o1
            %o2 = getelementptr i64, ptr %out, i64 2
            store ptr %record, ptr %o2
            %o3 = getelementptr i64, ptr %out, i64 3
            %field = getelementptr i64, ptr %record, i64 15
            %value = load i64, ptr %field
            %far = getelementptr i8, ptr %local, i64 99992
            store volatile i64 %value, ptr %far
            %back = load volatile i64, ptr %far
            store i64 %back, ptr %o3
            %o4 = getelementptr i64, ptr %out, i64 4
            store ptr %null, ptr %o4
            %o5 = getelementptr i64, ptr %out, i64 5
            store i64 %large, ptr %o5""",
        ),
    ]
)
SAXPY = [np.float32, pk.pointer(np.float32, read_only=True), pk.pointer(np.float32)]
RECORD = np.dtype([("head", np.int64, 15), ("last", np.int64)])
REPORT = [
    pk.pointer(np.int64),
    np.int8,
    np.float64,
    pk.aligned(RECORD, 128),
    pk.LocalMemory,
    pk.pointer(None),
    np.uint64,
]


def compiled(source=SOURCE, triple=None):
    machine = toolchain.machine(triple or toolchain.host()[0])
    return machine.emit_object(llvm.parse_assembly(source))


@pytest.fixture(params=["cpu", "mock:0"])
def program(request):
    program = pk.Program.from_binary(compiled(), request.param)
    yield program
    program.device.wait()


def test_host_and_device_arrays(program):
    assert (program.kernel_names, program.log) == (["count", "report", "saxpy"], "")
    saxpy = program.kernel("saxpy", SAXPY)
    x, y = np.arange(100_003, dtype=np.float32), np.ones(100_004, np.float32)
    x.flags.writeable = False
    saxpy.launch(x.size, 2, x, y)
    there = pk.asarray(y, device=program.device)
    for queue in None, program.device.queue(), None:
        saxpy.launch(x.size, 1.0, pk.asarray(x, device=program.device), there, queue=queue)
    saxpy.launch(0, 1.0, x[:0], there)
    np.testing.assert_array_equal(there.numpy(), [*(5 * x + 1), 1])


def test_every_kind_of_argument_in_python_and_natively(program, python_launches):
    report, out = program.kernel("report", REPORT), pk.zeros(6, np.int64, device=program.device)
    records = np.zeros(3, RECORD)
    records["last"] = 41, 42, 43
    for n, record in enumerate([*records, records[:1].reshape(()), records[1].tobytes(), ([0] * 15, 43)]):
        report.launch(1, out, -3 - n, 1001, record, pk.LocalMemory(100_000), None, 2**64 - 2)
        small, root, address, *rest = out.numpy()
        assert (small, root, address % 128, rest) == (-3 - n, 10, 0, [41 + n % 3, 0, -2])
    assert python_launches.count("report") == 4


@pytest.mark.parametrize(("size", "local_size"), [(1, None), (99_991, None), ((6, 10, 7), (3, 5, 1))])
def test_exactly_the_global_size_runs_and_variables_are_ordered(program, size, local_size):
    count, queue = program.kernel("count", []), program.device.queue()
    for _ in range(3):
        count.launch(size, local_size=local_size, queue=queue)
    total = program.variable("total", np.int64, ())
    assert total.item() == 5 + 3 * np.prod(size)
    total.fill(0)
    for _ in range(3):
        count.launch(size, local_size=local_size, queue=queue)
    assert total.item() == 3 * np.prod(size)


def test_variables_outlive_their_program():
    program = pk.Program.from_binary(compiled(), "cpu")
    table = program.variable("table", np.int32)
    with pytest.raises(pk.NameNotFoundError, match="no variable 'saxpy'; it has table, total"):
        program.variable("saxpy", np.int32)
    with pytest.raises(pk.ArgumentValueError, match="8 bytes, no whole number of complex128"):
        program.variable("table", np.complex128)
    del program
    gc.collect()
    for _ in range(40):
        pk.Program.from_binary(compiled("@other = global i8 1"), "cpu")
    assert table.numpy().tolist() == [7, 8]
    with pytest.raises(pk.ArgumentValueError, match="read-only"):
        table.fill(0)


GRID = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (1, GRID.T, ValueError, "not C-contiguous"),
        (1, GRID[::2], ValueError, "not C-contiguous"),
        (1, GRID[:, ::-1], ValueError, "not C-contiguous"),
        (1, np.broadcast_to(GRID[0], (4, 4)), ValueError, "not C-contiguous"),
        (1, GRID.astype(float), TypeError, "array of float32, and is one of float64"),
        (1, 12345, TypeError, "array or None"),
        (2, np.frombuffer(GRID.tobytes(), np.float32).reshape(4, 4), ValueError, "read-only"),
        (0, 1e39, OverflowError, "does not fit"),
        (0, np.float64(1), TypeError, "must be float32"),
        (0, GRID, TypeError, "must be float32"),
    ],
)
def test_wrong_arguments_are_refused_after_right_ones(python_launches, position, value, error, message):
    saxpy = pk.Program.from_binary(compiled(), "cpu").kernel("saxpy", SAXPY)
    arguments = [1.0, GRID, out := np.zeros_like(GRID)]
    for _ in range(3):
        saxpy.launch(4, *arguments)
    assert len(python_launches) == 1
    arguments[position] = value
    with pytest.raises(error, match=message) as caught:
        saxpy.launch(4, *arguments)
    assert isinstance(caught.value, pk.Error)
    assert out.sum() == 12


def test_other_misuse(program):
    report, out, record = program.kernel("report", REPORT), np.zeros(6, np.int64), np.zeros(1, RECORD)[0]
    for arguments, error, message in [
        ((out, 128, 1, record, 0, None, 0), OverflowError, "128, which does not fit"),
        ((out, 1.0, 1, record, 0, None, 0), TypeError, "must be int8"),
        ((out, 1, 1, record, 0, None, -1), OverflowError, "does not fit"),
        ((out, 1, 1, b"short", 0, None, 0), ValueError, "has 5 bytes"),
        ((out, 1, 1, record, 1 << 30, None, 0), ValueError, "the limit is 1048576"),
        ((out, 1, 1, ([0] * 15, 1.5), 0, None, 0), TypeError, "last must be int64"),
        ((out, 1, 1, ([0], 1), 0, None, 0), TypeError, "head must be a sequence of 15"),
        ((out,), TypeError, "takes 7 arguments"),
    ]:
        with pytest.raises(error, match=message):
            report.launch(1, *arguments)
    with pytest.raises(pk.ArgumentValueError, match=r"is loaded on .* are on mock:1"):
        program.kernel("count", []).launch(1, queue=pk.device("mock:1").default_queue)
    with pytest.raises(pk.ArgumentValueError, match="no cooperative launch"):
        program.kernel("count", [], cooperative=True).launch(1)
    with pytest.raises(LookupError, match="no kernel 'total'; it has count, report, saxpy"):
        program.kernel("total", [])
    with pytest.raises(pk.ArgumentValueError, match="builds no source"):
        pk.Program.from_source("", program.device, "cuda")
    for signature in None, "f", [float], [object], [None], [pk.LocalMemory] * 2, pk.pointer("f4"):
        with pytest.raises(pk.ArgumentTypeError):
            program.kernel("saxpy", signature)


def test_paths_and_pickles(tmp_path):
    (path := tmp_path / "kernels.o").write_bytes(compiled())
    kernel = pk.Program.from_binary(path, "cpu").kernel("saxpy", SAXPY)
    y = np.ones(4, np.float32)
    pickle.loads(pickle.dumps(kernel)).launch(4, 2.0, y, y)
    pickle.loads(pickle.dumps(kernel.launch))(4, 2.0, y, y)
    assert y.tolist() == [9] * 4


OTHER = "aarch64" if toolchain.host()[0].startswith("x86_64") else "x86_64"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"garbage" * 99, "not PTX, a cubin"),
        (lambda: compiled(triple=f"{OTHER}-unknown-linux-gnu"), f"object for {OTHER}"),
        (lambda: compiled(triple="i686-unknown-linux-gnu"), "not 64-bit"),
        (lambda: compiled(SOURCE.replace("cbrtf", "nowhere")), "uses 'nowhere'"),
        (lambda: compiled("@v = thread_local global i32 1"), "thread-local"),
        (lambda: compiled("@v = common global i32 0"), "-fno-common"),
        (lambda: compiled("@v = global [4000000000 x i8] zeroinitializer"), "takes more than"),
        (lambda: b".version 7.0\n.target sm_70\n.entry k() {}", "cannot load a PTX"),
    ],
)
def test_bad_binaries(make, message):
    with pytest.raises(pk.BinaryError, match=message):
        pk.Program.from_binary(make(), "cpu")


def test_no_truncation_or_damage_crashes_the_linker():
    data, generator = compiled(), random.Random(0)
    for length in range(0, len(data), 7):
        with pytest.raises(pk.BinaryError):
            pk.Program.from_binary(data[:length], "cpu")
    linked = 0
    for _ in range(500):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.choice([0, 1, 2, 255, generator.randrange(256)])
        try:
            pk.Program.from_binary(damaged, "cpu").variable("total", np.uint8)
            linked += 1
        except (pk.BinaryError, pk.NameNotFoundError):
            pass
    assert 0 < linked < 500


def test_an_object_may_call_the_compilers_support_library():
    body = """%at = getelementptr i32, ptr %out, i64 %i
      %bits = call i32 @__popcountdi2(i64 %i)
      store i32 %bits, ptr %at"""
    source = "declare i32 @__popcountdi2(i64)" + over_range("ones", "ptr %out", body)
    out = np.zeros(100, np.int32)
    pk.Program.from_binary(compiled(source), "cpu").kernel("ones", [pk.pointer(np.int32)]).launch(100, out)
    assert out.tolist() == [i.bit_count() for i in range(100)]

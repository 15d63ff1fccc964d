"""The native_cpu adapter, within this process."""

import ctypes
import math

import numpy as np
import pytest
from adapters import images
from adapters.images import Kernel, Visits

from polykern import errors
from polykern.adapters import BACKENDS
from polykern.adapters.interface import Image, Place
from polykern.adapters.native_cpu import cores, pool, submit
from polykern.native import toolchain
from polykern.native.builder import I32, I64
from polykern.spec import ImageFormat, MemoryKind


@pytest.fixture
def context():
    return BACKENDS["native_cpu"]().open(0)


def test_the_device_is_this_host():
    (device,) = BACKENDS["native_cpu"]().devices()
    assert device.is_host
    assert (device.target.triple, device.target.processor, device.target.features) == toolchain.host()
    assert list(BACKENDS).index("cuda") < list(BACKENDS).index("native_cpu")


@pytest.mark.parametrize("nbytes", [0, 1, 1000, 8 << 20])
def test_memory_is_aligned_and_copies(context, nbytes):
    memory = context.allocate(nbytes, MemoryKind.DEVICE)
    assert memory.handle == memory.host_address
    assert memory.handle % 64 == 0
    source = np.arange(nbytes).astype(np.uint8)
    context.copy(context.make_queue(), Place(memory, 0), Place(None, source.ctypes.data), nbytes)
    assert ctypes.string_at(memory.handle, nbytes) == source.tobytes()
    context.free(memory, MemoryKind.DEVICE)


@pytest.mark.parametrize("nbytes", [1 << 60, 1 << 70])
def test_out_of_memory(context, nbytes):
    with pytest.raises(errors.OutOfMemoryError, match=f"{nbytes:,} bytes"):
        context.allocate(nbytes, MemoryKind.HOST)


def test_events_are_done_and_in_order(context):
    start, end = context.record(1, True), context.record(1, True)
    assert context.is_done(end)
    assert context.seconds_between(start, end) >= 0


def test_bad_images_are_refused(context):
    good = images.variant(images.count)
    for bad in (
        good._replace(image=b"garbage"),
        good._replace(plan=good.plan._replace(entry="other")),
        good._replace(plan=good.plan._replace(format=ImageFormat.PTX)),
    ):
        with pytest.raises(errors.DriverError, match="cannot load"):
            context.prepare(context.load(Image.of(bad)), bad.plan)
    context.release_program(context.load(Image.of(good)))


def test_a_tiny_launch_keeps_the_gil_and_a_long_one_releases_it():
    def has_gil(unit):
        unit.f.store(unit.f.resize(unit.f.call("PyGILState_Check", I32), I64, signed=False), unit.element(1))

    kernel, held = Kernel(has_gil), np.full(1 << 20, -1)
    assert kernel(4, held) == 0
    assert held[:5].tolist() == [1, 1, 1, 1, -1]
    assert kernel(held.size, held) == 0
    assert not held.any()


def test_a_launch_of_more_units_than_32_bits_count():
    def add_up(unit):
        f, (_, begin, end, _) = unit.f, unit.f.parameters
        unit.index = 0
        f.atomic("add", unit.element(1), f.sub(f.mul(end, end), f.mul(begin, begin)))

    units, total = 2**33 + 5, np.zeros(1, np.int64)
    assert Kernel(add_up, cost=1, whole_chunks=True)(units, total) == 0
    assert total[0] == units**2 % 2**64


def test_scratch_that_cannot_be_had_is_an_error():
    kernel = Kernel(images.count, scratch_bytes=1 << 60)
    counts = np.zeros(4, np.int64)
    assert isinstance(kernel.context.error(kernel(4, counts)), errors.OutOfMemoryError)
    assert not counts.any()
    assert Visits([1] * 4).run(Kernel(images.visit, scratch_bytes=100)).each_ran_once


@pytest.mark.parametrize("routine", [submit, pool])
@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"])
def test_routines_compile_for_every_architecture(routine, triple, monkeypatch):
    machine = toolchain.machine(triple, level=0)
    monkeypatch.setattr(toolchain, "host", lambda: (triple, "", ""))
    assembly = machine.emit_assembly(toolchain.optimized(routine.generate(), machine))
    assert ("FPCR" if triple.startswith("aarch64") else "ldmxcsr") in assembly


@pytest.mark.parametrize("setting", ["0", "-2", "two", "1.5", "1000000"])
def test_a_bad_thread_count_is_a_clear_error(setting, monkeypatch):
    monkeypatch.setenv("POLYKERN_NUM_THREADS", setting)
    with pytest.raises(ValueError, match=f"POLYKERN_NUM_THREADS must be .* not '{setting}'") as caught:
        BACKENDS["native_cpu"]().devices()
    assert isinstance(caught.value, errors.Error)


V1 = "cpu,cpuacct/cpu.cfs"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "3200000 100000"}, 16),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "800000 100000"}, math.ceil(2.5)),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "c/cpu.max": "100000 100000"}, 8),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", {f"{V1}_quota_us": "400000", f"{V1}_period_us": "100000"}, 4),
        ("2:cpu,cpuacct:/", {f"{V1}_quota_us": "-1", f"{V1}_period_us": "100000"}, 16),
    ],
)
def test_threads_follow_affinity_and_quotas(membership, files, expected, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and f"{text}\n")
    monkeypatch.setattr(cores, "_MEMBERSHIP", str(tmp_path / "membership"))
    monkeypatch.setattr(cores, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.delenv("POLYKERN_NUM_THREADS", raising=False)
    assert cores.thread_count() == expected
    monkeypatch.setenv("POLYKERN_NUM_THREADS", "24")
    assert cores.thread_count() == 24

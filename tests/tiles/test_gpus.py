"""What is made for GPUs, and the lowering for a team of threads on the drivers that pose as one."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import toolkit
from level_zero.conftest import on_the_driver  # noqa: F401
from opencl import drivers
from runtime.conftest import script  # noqa: F401

import polykern as pk
from tests.tiles.test_control import attention
from tests.tiles.tiling import BFLOAT16

ROOT = Path(__file__).parents[2]


def explained(target, tile, dtype=BFLOAT16, take=lambda out, a, b: (out, a, b)):
    arrays = take(*(pk.empty((512, 512), dtype, device="cpu") for _ in range(3)))
    return pk.kernel(layer).explain(*arrays, tile, target=target, global_size=(2, 2))


def layer(out, a, b, shape: pk.Const):
    origin = pk.global_id(0) * shape[0], pk.global_id(1) * shape[1]
    pk.tile_store(out, origin, np.maximum(pk.tile_matmul(a, b, origin, shape), 0))


def assemble(text, target, folder):
    """It must keep everything in registers, and leave each wgmma asynchronous."""
    (folder / "kernel.ptx").write_text(text.split("Assembly:")[1])
    command = [toolkit.ptxas(), f"-arch={max(target, 'sm_75')}", "-v", "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert " 0 bytes stack frame, 0 bytes spill stores" in done.stderr
    assert "serialized" not in done.stderr


@pytest.mark.parametrize(
    ("target", "tile", "dtype", "instruction"),
    [
        ("sm_70", (64, 64), np.float16, "fma.rn.f32"),
        ("sm_80", (128, 64), np.float32, "fma.rn.f32"),
        ("sm_80", (128, 128), BFLOAT16, "mma.sync"),
        ("sm_90a", (32, 64), np.float16, "mma.sync"),
        ("sm_90a", (64, 64), np.float16, "wgmma.mma_async"),
        ("sm_90a", (128, 256), BFLOAT16, "wgmma.mma_async"),
    ],
)
def test_a_product_assembles(target, tile, dtype, instruction, tmp_path):
    text = explained(target, tile, dtype)
    assert instruction in text and "tf32" not in text
    assert re.search(r"Checks kept:\s+none", text)
    assemble(text, target, tmp_path)


@pytest.mark.parametrize(
    ("take", "has_wgmma"),
    [
        (lambda out, a, b: (out, a.T, b.T), True),
        (lambda out, a, b: (out, a[3:, :200], b[:200, 8:]), True),
        (lambda out, a, b: (out, a.reshape(2, 256, 512), b.reshape(2, 512, 256)), True),
        (lambda out, a, b: (out[:1], a[:1], b), True),
        (lambda out, a, b: (out, a[:, 1:], b[1:]), False),
        (lambda out, a, b: (out, a[:, ::2], b[::2]), False),
        (lambda out, a, b: (out, a[::-1], b), False),
        (lambda out, a, b: (a, a, b), False),
    ],
    ids=["transposed", "parts", "stacks", "one row", "misaligned", "stepped", "reversed", "written"],
)
def test_which_operands_the_copy_engine_fetches(take, has_wgmma):
    assert ("cp.async.bulk.tensor" in explained("sm_90a", (64, 64), take=take)) == has_wgmma


def attention_for(target, dtype, block):
    arrays = (pk.empty((2, 256, 64), dtype, device="cpu") for _ in range(4))
    return pk.kernel(attention).explain(*arrays, block, 64, target=target, global_size=(2, 4))


def test_attention_assembles(tmp_path):
    assemble(attention_for("sm_90a", BFLOAT16, 64), "sm_90a", tmp_path)


def test_attention_fits_in_the_least_local_memory_of_opencl():
    text = attention_for("opencl", np.float32, 32)
    assert 0 < int(re.search(r"bytes of local memory: (\d+)", text)[1]) <= 32 << 10


def test_explain_tells_how_a_product_is_made():
    code = r"Code:\s+threads or lanes for each work-item: 128\s+bytes of local memory: \d+\s+wgmma of a and b"
    assert re.search(code, explained("sm_90a", (64, 64)))


def test_tiles_cannot_overflow_the_stack_of_a_drivers_thread():
    @pk.kernel
    def kernel(x, trips, shape: pk.Const):
        a = pk.tile_load(x, (0, 0), shape)
        for step in 1, 2, 3, 4:  # These take turns in the same memory.
            b = a * step
            for _ in range(trips):
                a, b = b, a + b
        pk.tile_store(x, (0, 0), a)

    assert kernel.explain(np.ones((4, 4)), 3, (128, 256), target="opencl_cpu")
    with pytest.raises(pk.CompileError, match="of a thread's stack"):
        kernel.explain(np.ones((4, 4)), 3, (256, 512), target="opencl_cpu")


def test_one_thread_loads_a_scalar_that_others_may_change():
    @pk.kernel
    def kernel(x, least, limit):
        found = pk.tile_load(x[pk.global_id(0)], 0, 256).min()
        if limit[0] < found < least[0]:
            pk.atomic_min(least, 0, found)

    text = kernel.explain(np.ones((4, 256), "i4"), np.ones(1, "i4"), np.ones(1, "i4"), target="cuda")
    for name, is_guarded in ("least", True), ("limit", False):
        buffer = re.search(rf"(@\d+) = argument.*{name}", text)[1]
        assert bool(re.search(rf"if %\d+:\n.* = load {buffer} .*\n.*store", text)) == is_guarded


def test_a_team_of_threads(on_the_driver):  # noqa: F811
    chosen = "control or pads or loaded or large_tile or long_row or test_reductions or operands or padding"
    arguments = (
        "-m",
        "pytest",
        ROOT / "tests/tiles",
        "--devices",
        "level_zero",
        "-k",
        f"level_zero and ({chosen})",
    )
    assert " passed" in on_the_driver(*arguments, "-p", "no:cacheprovider", optimizes=False).stdout


def test_a_team_of_threads_has_no_races(script):  # noqa: F811
    result = script(
        f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        from tests.fuzz.tile_search import TileTrial
        from tests.tiles import test_control
        test_control.test_a_work_item_stores_and_counts_once(pk.device("opencl"))
        test_control.test_an_atomics_result_beside_tiles_of_its_type(pk.device("opencl"))
        for seed in 1, 2, 3:
            trial = TileTrial(pk.device("opencl"), seed)
            assert trial.outcomes == [False], trial.report()
        """,
        **drivers.oclgrind(),
    )
    assert not result.stderr

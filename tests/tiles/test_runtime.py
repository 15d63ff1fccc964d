"""Kernels with tiles in graphs and bundles."""

import copy
import random
from contextlib import suppress

import numpy as np
import pytest
from bundles.bundling import altered, target_of
from bundles.conftest import bundled, cold  # noqa: F401
from bundles.test_format import mutated, places, written

import polykern as pk
from polykern.compiler import build
from polykern.compiler.ir import serial_reader
from polykern.compiler.ir.serial_format import STORED
from polykern.compiler.ir.text import render
from polykern.runtime.bundles import targets
from tests.tiles.tiling import numbers, same


@pk.kernel
def layer(out, x, w):
    row = pk.global_id(0) * 64
    t = pk.tile_matmul(x, w, (row, 0), (64, 64))
    pk.tile_store(out, (row, 0), np.maximum(t - t.max(1, keepdims=True), -20))


def layer_in_numpy(x, w):
    t = x.astype(np.float32) @ w.astype(np.float32)
    return np.maximum(t - t.max(1, keepdims=True), -20).astype(x.dtype)


@pk.kernel
def recur(x, trips):
    t, v = pk.tile_load(x, (0, 0), (4, 6)), pk.tile_arange(4)[:, None]
    for _ in range(trips):
        t, v = (t.T @ t).sum(0) + t, v // (v + 1)
    pk.tile_store(x, (0, 0), t + v)
    x[0, 0] = pk.tile_matmul(x, t, (0, 0), (2, 6)).max()


layer.example(2, *(np.empty(shape, np.float16) for shape in ((128, 64), (128, 64), (64, 64))))
recur.example(1, np.empty((4, 4), np.float32), 1)


@pk.kernel
def double(out, x):
    out[pk.global_id()] = 2 * x[pk.global_id()]


@pytest.mark.compiled_only("it takes too long")
def test_a_graph_replays_and_updates(device):
    x, other, w = numbers((100, 64), "f2"), numbers((100, 64), "f2", 1), numbers((64, 64), "f2")
    first, second, out, weights = (pk.asarray(a.copy(), device=device) for a in (x, other, x, w))
    with device.default_queue.capture() as graph:
        twice, four_times, hidden = (pk.empty(x.shape, x.dtype, device=device) for _ in range(3))
        double.launch(x.shape, twice, first)
        double.launch(x.shape, four_times, twice)
        layer.launch(2, hidden, four_times, weights)
        layer.launch(2, out, hidden, weights)
        del twice, four_times, hidden
    for given in x, other:
        graph.replay()
        same(out.numpy(), layer_in_numpy(layer_in_numpy(4 * given, w), w))
        graph.swap(first, second)


@pytest.mark.compiled_only("bundles hold no source")
@pytest.mark.parametrize("has_image", [True, False])
def test_a_bundled_kernel_runs(device, bundled, cold, tmp_path, has_image):  # noqa: F811
    bundle = bundled(layer, targets=[target_of(device)])
    if not has_image:
        bundle = altered(tmp_path / "0.pkb", tmp_path / "old.pkb", lambda index, _: index.update(abi=0))
    x, w = numbers((100, 64), "f2"), numbers((64, 64), "f2")
    with pk.forbid_compiling(has_image):
        for given in x, np.asfortranarray(x):
            bundle.layer.launch(2, out := np.zeros_like(x), given, w, queue=device.default_queue)
            same(out, layer_in_numpy(x, w))
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"out.*read-only"):
        bundle.layer.launch(2, out, x, w, queue=device.default_queue)


def test_only_hopper_takes_an_image_for_sm_90a():
    ampere, plain, hopper, later = map(build.named_target, ("sm_80", "sm_90", "sm_90a", "sm_100"))
    assert targets.label(hopper) == "sm_90a"
    assert targets.best([ampere, hopper, plain], hopper) == hopper
    assert [targets.best([ampere, hopper], device) for device in (plain, later)] == [ampere, ampere]


def test_a_bundle_for_sm_90a_has_wgmma(tmp_path):
    pk.build_bundle({"layer": layer}, path := tmp_path / "hopper.pkb", ["sm_90a"])
    assert "sm_90a" in str(pk.load_bundle(path))
    assert b"wgmma.mma_async" in path.read_bytes() and b"mma.sync" in path.read_bytes()


@pytest.mark.parametrize("kernel", [layer, recur], ids=lambda kernel: kernel.__name__)
def test_stored_ir_reads_back_as_it_was(kernel):
    trace, data = written(kernel)
    read = serial_reader.read(data, trace.signature)
    assert render(read, complete=True) == render(trace.kernel, complete=True)


def rewired(data, choose):
    """With one operand, most likely of an operation on tiles, replaced by another value."""
    data = copy.deepcopy(data)
    statements = [
        holder
        for holder, key in places(data["body"])
        if key == 0 and holder[0] in tuple(STORED) and holder[2]
    ]
    (statement,) = choose.choices(statements, [1 + 5 * each[0].startswith("tile_") for each in statements])
    statement[2][choose.randrange(len(statement[2]))] = choose.randrange(max(statement[2]) + 1)
    return data


@pytest.mark.parametrize("damage", [mutated, rewired])
def test_damaged_ir_is_refused_or_compiles(damage):
    (trace, data), choose, accepted = written(recur), random.Random(1), []
    for _ in range(100):
        with suppress(ValueError):
            accepted.append(serial_reader.read(damage(data, choose), trace.signature))
    assert 0 < len(accepted) < 60
    for read, target in zip(accepted, ["cpu", "spirv"] * 3, strict=False):
        assert build.build(trace._replace(kernel=read), build.named_target(target), None).image

"""The pool's statistics and failures, prefetching, and the checks that a repeated `pk.empty` must keep."""

import gc

import numpy as np
import pytest
from runtime.kernels import increment

import polykern as pk
from polykern.adapters.interface import Feature


def needs(device, memory):
    if memory == "shared" and Feature.SHARED_MEMORY not in device.info.features:
        pytest.skip("the device has no shared memory")


@pytest.mark.parametrize("memory", ["device", "host", "shared"])
def test_statistics(any_device, memory):
    needs(any_device, memory)
    gc.collect()
    any_device.release_memory()
    before = any_device.memory_stats(memory)
    x = pk.empty(1 << 20, np.uint8, device=any_device, memory=memory)
    held = any_device.memory_stats(memory)
    assert (held.used_bytes, held.allocations) == (before.used_bytes + (1 << 20), before.allocations + 1)
    del x
    pk.empty(1 << 18, np.float32, device=any_device, memory=memory)
    after = any_device.memory_stats(memory)
    assert after == (before.used_bytes, 1 << 20, held.peak_bytes, held.allocations, before.reuses + 1)
    any_device.release_memory()
    assert any_device.memory_stats(memory).pooled_bytes == 0 and held.peak_bytes >= held.used_bytes


def test_an_exhausted_device_stays_usable(async_device):
    x, kept = pk.zeros(4, device=async_device), []
    with pytest.raises(MemoryError, match=f"bytes.*on {async_device}, polykern's arrays hold") as caught:
        for _ in range(5):
            kept.append(pk.empty(async_device.info.memory_bytes // 4 + 1, np.uint8, device=async_device))
    assert isinstance(caught.value, pk.Error)
    increment.launch(4, x)
    assert x.numpy().tolist() == [1] * 4
    kept.clear()
    async_device.release_memory()


@pytest.mark.parametrize(("good", "bad"), [(1, True), (2, 2.0), ((1, 2), (True, 2)), ((3,), (3.0,))])
def test_a_repeated_request_is_still_checked(good, bad):
    assert pk.empty(good).shape == pk.empty(good).shape == np.empty(good).shape
    with pytest.raises(TypeError, match="shape must be"):
        pk.empty(bad)


def test_a_repeated_selector_is_read_again(fake, monkeypatch):
    assert pk.empty([1], device="fake").device is pk.empty(1, device="fake").device is fake
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "fake:1")
    assert pk.empty(1, device="fake").device.index == 1


def test_repeated_copies_stay_in_order(async_device):
    queue, other = async_device.queue(), async_device.queue()
    x, y, z = (
        pk.zeros(8, np.int32, device=async_device, memory=kind) for kind in ("host", "device", "device")
    )
    for value in range(1, 4):
        increment.launch(8, x, queue=queue)
        pk.copy(y[:4], x[4:], queue=queue)
        pk.copy(y[:3:-1], x[3::-1], queue=queue)
        pk.copy(z, y, queue=other)
        pk.copy(y[:0], x[:0], queue=queue)
        assert z.numpy().tolist() == [value] * 8


def test_prefetching_changes_no_value(any_device):
    needs(any_device, "shared")
    queue, x = any_device.queue(), pk.zeros(4096, np.int32, device=any_device, memory="shared")
    x.prefetch(queue=queue)
    increment.launch(x.size, x, queue=queue)
    x[::-2].prefetch("host")
    x[:0].prefetch()
    assert np.asarray(x).tolist() == [1] * x.size


def test_prefetching_moves_the_bytes_of_the_view(fake, monkeypatch):
    moves, x = [], pk.empty(100, np.int32, device=fake, memory="shared")
    monkeypatch.setattr(fake.open().context, "prefetch", lambda _, *move: moves.append(move))
    x[19:9:-1].prefetch("host")
    assert [(place.address - x.native, *rest) for place, *rest in moves] == [(40, 40, True)]
    with pytest.raises(ValueError, match="only shared memory"):
        pk.empty(1, device=fake).prefetch()
    with pytest.raises(ValueError, match="'device' or 'host'"):
        x.prefetch("gpu")


def test_a_device_without_shared_memory_says_so(fake, monkeypatch):
    monkeypatch.setattr(fake, "info", fake.info._replace(features=pk.Feature(0)))
    with pytest.raises(ValueError, match="fake:0 has no shared memory"):
        pk.empty(12345, device=fake, memory="shared")

"""Allocation, views, copies and fills."""

from __future__ import annotations

import copy
import pickle
from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import MEMORY_KINDS, increment, numbers, other_devices, place
from polykern.conformance.harness import MissingFeatureError, case, cases_for, equal, expect
from polykern.spec import MemoryKind

_RECORD = np.dtype([("a", np.int16), ("b", np.uint8, 4)])


@cases_for(MEMORY_KINDS)
def creation(device: pk.Device, memory: str) -> None:
    where = place(device, memory)
    x = pk.empty((2, 3), np.float32, **where)
    equal((x.shape, x.strides, x.ndim, x.size, x.nbytes, len(x)), ((2, 3), (12, 4), 2, 6, 24, 2))
    equal((x.dtype, x.device, x.memory), (np.float32, device, memory))
    equal(pk.zeros(5, **where), np.zeros(5))
    equal(pk.full((2, 2), 7, **where), np.full((2, 2), 7))
    equal(pk.zeros((0, 3), **where), np.zeros((0, 3)))
    y = pk.asarray([1, 2, 3], np.int32, **where)
    increment.launch(3, y)
    equal(np.asarray(y), np.array([2, 3, 4], np.int32))


@cases_for(MEMORY_KINDS[1:])
def the_host_and_kernels_see_each_others_writes(device: pk.Device, memory: str) -> None:
    x = pk.zeros(8, np.int32, **place(device, memory))
    seen = np.asarray(x)
    seen[:] = 4
    increment.launch(8, x)
    device.wait()
    equal(seen, 5)


@case
def a_prefetch_changes_no_value(device: pk.Device) -> None:
    x = pk.asarray(numbers(5000), **place(device, "shared"))
    for to in "device", "host":
        x[100:].prefetch(to, device.queue())
        increment.launch(5000, x)
    equal(np.asarray(x), numbers(5000) + 2)


@case
def the_pool_reuses_memory_and_gives_it_back(device: pk.Device) -> None:
    if not device.open().pools[MemoryKind.DEVICE].limit:
        raise MissingFeatureError("the pool, which the leaks layer turns off")
    pk.empty(5000, device=device)
    before = device.memory_stats()
    for _ in range(20):
        pk.empty(5000, device=device)
    equal(device.memory_stats().allocations, before.allocations)
    device.release_memory()
    expect(device.memory_stats().pooled_bytes < before.pooled_bytes, "the pool to shrink")


@case
def allocations_do_not_overlap(device: pk.Device) -> None:
    sizes = 1, 63, 512, 513, 4097, 1001 if device.info.is_simulated else 100_001
    arrays = [pk.full(size, n, np.uint8, device=device) for n, size in enumerate(sizes * 2)]
    for n, array in enumerate(arrays):
        equal(array, n)


@cases_for(
    {
        "bool": (bool, True),
        "int8": ("i1", -3),
        "float16": ("f2", 1.5),
        "float32": ("f4", -0.0),
        "uint64": ("u8", 2**64 - 1),
        "complex128": ("c16", 1 - 2j),
        "record": (_RECORD, (-2, 5)),
    }
)
def fills_and_strided_copies(device: pk.Device, given: tuple[Any, Any]) -> None:
    dtype, value = given
    x, expected = pk.zeros((3, 5), dtype, device=device), np.zeros((3, 5), dtype)
    x[1:, ::2].fill(value)
    expected[1:, ::2] = np.array(value, dtype)
    equal(x.T[::-1].numpy().tobytes(), expected.T[::-1].tobytes())


@case
def views_match_numpy(device: pk.Device) -> None:
    s = np.s_
    keys: list[Any] = [1, -1, s[::-1], s[1:, ::2], s[..., 3], s[:, None, -2], s[3:1], (1, 2, 3), (), s[9:]]
    for key in keys:
        expected = numbers(4, 5, 6)
        x = pk.asarray(expected, device=device)
        equal(x[key], np.asarray(expected[key]))
        x[key] = expected[key] = -expected[key]
        equal(x, expected)


@cases_for(MEMORY_KINDS)
def copies_of_any_length_at_any_offset(device: pk.Device, memory: str) -> None:
    long = 1 << (12 if device.info.is_simulated else 20)
    values = np.random.default_rng(0).integers(1, 256, long + 16, np.uint8)
    source = pk.asarray(values, **place(device, memory))
    for start, count in (0, 1), (1, 3), (7, 4097), (3, long + 5):
        target, expected = pk.zeros(count + 9, np.uint8, device=device), np.zeros(count + 9, np.uint8)
        pk.copy(target[5 : 5 + count], source[start : start + count])
        expected[5 : 5 + count] = values[start : start + count]
        equal(target, expected)
        pk.copy(target[2 : 2 + count], values[:count])
        equal(target[2 : 2 + count], values[:count])


@case
def copies_between_any_layouts(device: pk.Device) -> None:
    values = numbers(2, 3, 4, 3, 2)
    x, y = pk.asarray(values.T, device=device), pk.empty(values.shape, np.int32, device=device)
    pk.copy(y, x.T)
    host = np.zeros((2, 3, 4, 3, 4), np.int32)
    pk.copy(host[..., ::2], y[::-1])
    equal(host[..., ::2], values[::-1])
    equal(host[..., 1::2], 0)


@case
def overlapping_copies(device: pk.Device) -> None:
    x, expected = pk.asarray(numbers(9999), device=device), numbers(9999)
    for array in x, expected:
        array[1:] = array[:-1]
        array[:] = array[::-1]
    x[:16:2], expected[:16:2] = x[4:12], expected[4:12].copy()
    equal(x, expected)


@cases_for(MEMORY_KINDS[1:])
def copies_that_overlap_a_view_on_the_host(device: pk.Device, memory: str) -> None:
    x, expected = pk.asarray(numbers(9999), **place(device, memory)), numbers(9999)
    pk.copy(x[1:], np.asarray(x)[:-1])
    pk.copy(np.asarray(x)[2:], x[:-2])
    expected[1:] = expected[:-1]
    expected[2:] = expected[:-2]
    equal(x, expected)


@case
def assignment_broadcasts(device: pk.Device) -> None:
    x = pk.zeros((2, 3), np.float32, device=device)
    x[:] = [1, 2, 3]
    x[:, 1:] = x[0, 0]
    x[1, 2] = 9
    equal(x, [[1, 1, 1], [1, 1, 9]])
    equal((float(x[1, 2]), int(x[0, 0]), [row.shape for row in x]), (9.0, 1, [(3,), (3,)]))


@case
def copies_between_devices(device: pk.Device) -> None:
    x = pk.asarray(numbers(3, 4), device=device)
    for other in other_devices(device):
        there = pk.asarray(x.T, device=other)
        equal(there, numbers(3, 4).T)
        equal(pk.asarray(there[::-1], np.int64, device=device), numbers(3, 4, dtype=np.int64).T[::-1])


@case
def pickling(device: pk.Device) -> None:
    x = pk.asarray(numbers(3, 4), device=device, memory="host").T
    for restored in pickle.loads(pickle.dumps(x)), copy.deepcopy(x):
        expect(restored.device is device and restored.memory == "host", "the same place")
        equal(restored, numbers(3, 4).T)

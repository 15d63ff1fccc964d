"""What a launch takes, and how host arrays reach the device."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

import polykern as pk
from polykern.conformance.fixtures import assign, increment, numbers, saxpy
from polykern.conformance.harness import case, cases_for, equal, expect, raises


class _Line(NamedTuple):
    slope: int
    points: Any


@pk.kernel
def _count(x: Any) -> None:
    x[pk.global_id()] += 1


@pk.kernel
def _read_write_read(a: Any, b: Any, out: Any) -> None:
    out[0] = a[1]
    b[0] = 7
    out[1] = a[1]


@pk.kernel
def _evaluate(out: Any, line: Any, pair: Any, function: pk.Const = abs, offset: Any = 100) -> None:
    i = pk.global_id(0)
    out[i] = function(line.slope * line.points[i]) + pair[0] * pair[1][0] + offset


@pk.kernel
def _add_all(out: Any, values: Any) -> None:
    out[pk.global_id(0)] = sum(values)


@pk.kernel
def _group_sizes(out: Any) -> None:
    out[pk.global_id(0)] = pk.group_sum(np.int32(1))


@case
def the_device_describes_itself(device: pk.Device) -> None:
    info = device.info
    expect(info.name and info.compute_units > 0 and info.memory_bytes > 0, "a name, units and memory")
    expect(0 < max(info.max_local_shape) <= info.max_local_size, "limits of groups that agree")
    expect(pk.device(str(device)) is device is device.queue().device, "one object for the device")


@cases_for({"1": (1,), "odd": (1031,), "2-d": (19, 67), "column": (300, 1), "3-d": (3, 5, 37)})
def exactly_the_global_size_runs(device: pk.Device, size: tuple[int, ...]) -> None:
    expected = np.zeros([length + 2 for length in size], np.int32)
    x = pk.asarray(expected, device=device)
    for _ in range(3):  # The later launches are the native launcher's.
        _count.launch(size, x)
    _count.launch((0, *size[1:]), x)
    expected[tuple(map(slice, size))] = 3
    equal(x, expected)


@case
def each_launch_has_its_own_arguments(device: pk.Device) -> None:
    x, totals = pk.full(4, 1, np.int32, device=device), [pk.zeros(4, np.int32, device=device) for _ in "ab"]
    for n in range(100):
        saxpy.launch(4 - n % 2, n, x, totals[n % 2])
    equal(totals[0], 2450)
    equal(totals[1], [2500, 2500, 2500, 0])


@case
def a_long_list_of_arguments(device: pk.Device) -> None:
    out = pk.zeros(2, np.int32, device=device)
    _add_all.launch(2, out, tuple(np.arange(480, dtype=np.int32)))
    equal(out, sum(range(480)))


@case
def the_largest_group(device: pk.Device) -> None:
    size = min(device.info.max_local_size, device.info.max_local_shape[-1])
    out = pk.zeros(size, np.int32, device=device)
    _group_sizes.launch(size, out, local_size=size)
    equal(out, size)


@case
def host_arrays_are_finished_on_return(device: pk.Device) -> None:
    x, y = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
    saxpy.launch(90, 2.0, x, y, queue=device.default_queue)
    equal(y, [*(1 + 2 * x[:90]), *[1] * 10])


@case
def host_and_device_arrays_mix(device: pk.Device) -> None:
    y = np.ones(8, np.int32)
    saxpy.launch(8, 2, pk.full(8, 3, np.int32, device=device), y)
    equal(y, 7)


@cases_for(
    {
        "whole": lambda a: a,
        "transposed": lambda a: a.T,
        "reversed": lambda a: a[::-1, 1::2],
        "row": lambda a: a[2:3, ::-3],
        "column": lambda a: a[:, 4:5],
    }
)
def only_the_elements_of_a_view_are_written(device: pk.Device, take: Callable[[Any], Any]) -> None:
    source, expected = numbers(6, 7), np.zeros((6, 7), np.int32)
    take(expected)[...] = take(source)
    for target in np.zeros_like(expected), pk.zeros((6, 7), np.int32, device=device):
        assign.launch(take(source).shape, take(target), take(source), queue=device.default_queue)
        equal(target, expected)


@case
def broadcast_read_only_and_empty_inputs(device: pk.Device) -> None:
    target, queue = np.zeros((4, 3), np.int32), device.default_queue
    assign.launch((4, 3), target, np.broadcast_to(numbers(3), (4, 3)), queue=queue)
    equal(target, [[0, 1, 2]] * 4)
    assign.launch((0, 3), target[:0], numbers(0, 3), queue=queue)
    with raises(IndexError, "source"):
        assign.launch((1, 3), target, numbers(0, 3), queue=queue)


def _overlapping(device: pk.Device) -> Iterator[tuple[Any, Any]]:
    for x in np.zeros(80, np.int32), pk.zeros(80, np.int32, device=device):
        yield x[40:], x[41:]
        yield x[::10], x[10::-10]
    octets = np.zeros(16, np.uint8)
    yield octets[3:], octets[4:].view(np.int32)
    repeated = as_strided(np.zeros(80, np.int32), (8,), (0,))
    yield repeated, repeated


@case
def overlapping_arguments_alias(device: pk.Device) -> None:
    for a, b in _overlapping(device):
        out = np.full(2, -1)
        _read_write_read.launch(1, a, b, out, queue=device.default_queue)
        equal((out.tolist(), int(a[1])), ([0, 7], 7))


@case
def tuples_defaults_and_constants(device: pk.Device) -> None:
    out, line = pk.zeros(3, np.int64, device=device), _Line(-2, numbers(3))
    _evaluate.launch(3, out, line, (2, (5,)))
    equal(out, [110, 112, 114])
    _evaluate.launch(3, out, line, (2, (5,)), int, 0)
    equal(out, [10, 8, 6])


@case
def buffers(device: pk.Device) -> None:
    for target in bytearray(3), array.array("f", [0] * 3), memoryview(bytearray(6))[::2]:
        assign.launch(3, target, b"abc", queue=device.default_queue)
        equal(list(target), [97, 98, 99])


@case
def a_local_size_changes_no_result(device: pk.Device) -> None:
    x = pk.zeros(12, np.int32, device=device)
    for local_size in 1, 3, 12:
        increment.launch(12, x, local_size=local_size)
    equal(x, 3)

"""Sharing arrays with other libraries."""

from __future__ import annotations

from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import LENGTH, full, increment, numbers, slow_assign
from polykern.conformance.harness import MissingFeatureError, case, equal, expect, require
from polykern.spec import Feature


class _Producer:
    """Shows an array through DLPack alone, as another library's would be."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def _address(x: pk.Array[Any]) -> int:
    """Of a whole allocation, on a device that can take memory by its address."""
    view = x._polykern_view()
    if not view.block or view.block.memory.handle != view.address:
        raise MissingFeatureError("memory handles that are addresses")
    return x.native


@case
def a_host_producer_is_an_argument(device: pk.Device) -> None:
    x = numbers(8)
    increment.launch(4, _Producer(x[::-2]), queue=device.default_queue)
    equal(x, [0, 2, 2, 4, 4, 6, 6, 8])


@case
def numpy_shares_host_memory_and_keeps_it(device: pk.Device) -> None:
    x = pk.asarray(numbers(2, 3), device=device, memory="host")
    increment.launch(6, x.reshape(6))
    shared, copied = np.from_dlpack(x.T[1:]), np.from_dlpack(x[::-1], copy=True)
    x.fill(0)
    device.wait()
    del x
    device.release_memory()
    equal(pk.full(6, 9, np.int32, device=device, memory="host"), 9)
    equal(shared, 0)
    equal(copied, [[4, 5, 6], [1, 2, 3]])


@case
def an_export_to_the_host_follows_the_writer(device: pk.Device) -> None:
    x = full(device, 0)
    slow_assign(x, full(device, 7), device.queue())
    equal(np.from_dlpack(x, device="cpu"), 7)


@case
def device_memory_goes_out_and_comes_back_in_place(device: pk.Device) -> None:
    _address(x := full(device, 0))
    slow_assign(x, full(device, 7), device.queue())
    increment.launch(LENGTH // 2, _Producer(x[1::2]), queue=device.queue())
    equal(x, [7, 8] * (LENGTH // 2))
    imported = pk.asarray(_Producer(x))
    del x
    device.release_memory()
    equal(imported, [7, 8] * (LENGTH // 2))


@case
def borrowed_memory_is_left_to_its_owner(device: pk.Device) -> None:
    x = full(device, 1)
    device.wait()
    borrowed = pk.Array.from_native(_address(x), LENGTH, np.int32, device)
    increment.launch(LENGTH, borrowed)
    device.wait()
    del borrowed
    device.release_memory()
    equal(x, 2)


@case
def a_queue_and_an_event_go_out_and_come_back(device: pk.Device) -> None:
    require(device, Feature.NATIVE_HANDLES)
    queue, x = device.queue(), full(device, 0)
    slow_assign(x, full(device, 1), queue)
    event = queue.record()
    pk.Event.from_native(event.native, device).wait()
    expect(event.done, "both objects to stand for one event")
    increment.launch(LENGTH, x, queue=pk.Queue.from_native(queue.native, device))
    increment.launch(LENGTH, x, queue=queue)
    equal(x, 3)

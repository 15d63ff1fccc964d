"""Every refusal, and how a kernel's fault arrives. After each the device must still work."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polykern as pk
from polykern.conformance.fixtures import LENGTH, assign, full, gather, increment, other_devices, saxpy
from polykern.conformance.harness import case, cases_for, equal, expect, raises, require
from polykern.spec import Feature

Refusal = tuple[Callable[[Any], object], type[Exception], str]

_X = np.zeros(8, np.float32)
_READ_ONLY = np.broadcast_to(np.float32(0), 8)
_run = saxpy.launch


def _too_large_a_group(y: pk.Array[Any]) -> None:
    size = y.device.info.max_local_size + 1
    _run(size, 1.0, _X, y, local_size=size)


_LAUNCHES: dict[str, Refusal] = {
    "no size": (lambda y: _run(*y.shape[1:]), TypeError, r"saxpy\.launch\(global_size"),
    "too few": (lambda y: _run(8, 1.0, y), TypeError, r"saxpy\(a, x, y\) takes 3 arguments .* got 2"),
    "too many": (lambda y: _run(8, 1.0, _X, y, y), TypeError, "got 4"),
    "keyword": (lambda y: _run(8, 1.0, _X, **{"y": y}), TypeError, "y= is unknown"),
    "size left out": (lambda y: _run(y, _X, y), TypeError, "global_size, which comes before"),
    "bool size": (lambda y: _run(True, 1.0, _X, y), TypeError, "global_size"),
    "negative size": (lambda y: _run(-1, 1.0, _X, y), ValueError, "global_size -1 is negative"),
    "rank 0": (lambda y: _run((), 1.0, _X, y), ValueError, "0 dimensions"),
    "rank 4": (lambda y: _run((1, 1, 1, 1), 1.0, _X, y), ValueError, "4 dimensions"),
    "huge size": (lambda y: _run(2**63, 1.0, _X, y), ValueError, "too large"),
    "indivisible": (
        lambda y: _run(8, 1.0, _X, y, local_size=3),
        ValueError,
        "local_size 3 does not divide global_size 8",
    ),
    "local rank": (lambda y: _run(8, 1.0, _X, y, local_size=(2, 2)), ValueError, "does not divide"),
    "empty group": (lambda y: _run(8, 1.0, _X, y, local_size=0), ValueError, "positive"),
    "huge group": (_too_large_a_group, ValueError, r"work-items, and the limit of .* is \d+"),
    "string": (lambda y: _run(8, "2", _X, y), TypeError, "argument 'a' is str"),
    "None": (lambda y: _run(8, None, _X, y), TypeError, "argument 'a' is NoneType"),
    "huge int": (lambda y: _run(8, 2**64, _X, y), OverflowError, "argument 'a' does not fit in 64 bits"),
    "list": (lambda y: _run(8, 1.0, [0] * 8, y), TypeError, "argument 'x' is list.*NumPy array"),
    "nested": (lambda y: _run(8, (1, (2, {})), _X, y), TypeError, r"argument 'a'\[1\]\[1\] is dict"),
    "words": (lambda y: _run(8, (1.0,) * 300, _X, y), ValueError, "words, and the limit is 500"),
    "masked": (lambda y: _run(8, 1.0, np.ma.array(_X), y), TypeError, "argument 'x' is a MaskedArray"),
    "swapped": (lambda y: _run(8, 1.0, _X.astype(">f4"), y), ValueError, "argument 'x' is byte-swapped"),
    "misaligned": (lambda y: _run(8, 1.0, np.zeros(33, "u1")[1:].view("f4"), y), ValueError, "misaligned"),
    "odd strides": (lambda y: _run(8, 1.0, np.zeros(8, "f4,u1")["f0"], y), ValueError, "'x' is misaligned"),
    "dimensions": (lambda y: _run(8, 1.0, np.zeros((1,) * 13), y), ValueError, "'x' has 13 dimensions"),
    "objects": (lambda y: _run(8, 1.0, _X.astype(object), y), pk.CompileError, "object"),
    "read-only": (lambda y: _run(8, 1.0, y, _READ_ONLY), ValueError, "argument 'y' is read-only"),
    "bytes": (lambda y: _run(8, 1.0, y, bytes(8)), ValueError, "argument 'y' is read-only"),
    "no queue": (lambda y: _run(8, 1.0, _X, y, queue=y.device), TypeError, r"queue\(\), and is Device"),
    "two devices": (
        lambda y: _run(8, 1.0, pk.empty(8, device=other_devices(y.device)[0]), y),
        ValueError,
        r"'x' is on \S+ and argument 'y' is on",
    ),
    "another's queue": (
        lambda y: _run(8, 1.0, _X, y, queue=other_devices(y.device)[0].queue()),
        ValueError,
        "the queue is on",
    ),
}

_ARRAYS: dict[str, Refusal] = {
    "negative length": (lambda x: pk.empty(-1, device=x.device), ValueError, "negative"),
    "float length": (lambda x: pk.empty(x.size / 4, device=x.device), TypeError, "shape must be an integer"),
    "huge shape": (lambda x: pk.empty((2**40, 2**40), device=x.device), ValueError, "too large"),
    "exhausted": (lambda x: pk.empty(2**50, device=x.device), MemoryError, "memory"),
    "objects": (lambda x: pk.empty(1, object, device=x.device), TypeError, "cannot hold dtype object"),
    "no dtype": (lambda x: pk.empty(1, "float33", device=x.device), TypeError, "not a NumPy dtype"),
    "no kind": (lambda x: pk.empty(1, device=x.device, memory="pinned"), ValueError, "'host', 'shared'"),
    "overflow": (lambda x: pk.full(1, 300, np.uint8, device=x.device), OverflowError, "300"),
    "ragged": (lambda x: pk.asarray([[1], [1, 2]], device=x.device), ValueError, "inhomogeneous"),
    "no copy": (lambda x: pk.asarray(x, np.int8, copy=False), ValueError, "without a copy"),
    "constructor": (lambda x: pk.Array((3,)), TypeError, "pk.empty"),
    "index": (lambda x: x[2], IndexError, "index 2 is out of bounds"),
    "indices": (lambda x: x[0, 0, 0], IndexError, "too many indices"),
    "list index": (lambda x: x[[0, 1]], TypeError, "integers, slices"),
    "bool index": (lambda x: x[True], TypeError, "integers, slices"),
    "step": (lambda x: x[::0], ValueError, "step"),
    "comparison": (lambda x: x == 0, TypeError, "numpy"),
    "truth": (bool, ValueError, "not one number"),
    "reshape": (lambda x: x.reshape(4, -1), ValueError, "cannot reshape"),
    "fill": (lambda x: x.fill([1, 2]), ValueError, "one value"),
    "shapes": (lambda x: pk.copy(x, x.T), ValueError, r"shape \(3, 2\) into shape \(2, 3\)"),
    "dtypes": (lambda x: pk.copy(x, np.zeros((2, 3))), TypeError, "float64 into int32"),
    "no array": (lambda x: pk.copy(x, 3), TypeError, "src must be an array"),
    "read-only": (lambda x: pk.copy(np.broadcast_to(np.int32(0), (2, 3)), x), ValueError, "read-only"),
    "export": (lambda x: x[::-1].__dlpack__(), BufferError, "reversed"),
    "no event": (lambda x: x.device.queue().wait_for(x), TypeError, r"queue\.record"),
    "two clocks": (
        lambda x: x.device.queue().record().seconds_since(other_devices(x.device)[0].queue().record()),
        ValueError,
        "share no clock",
    ),
    "no device": (lambda x: pk.device(f"{x.device.backend}:999"), LookupError, "no device matches"),
}


@cases_for(_LAUNCHES)
def a_launch_is_refused_before_anything_runs(device: pk.Device, refusal: Refusal) -> None:
    call, kind, message = refusal
    y = pk.zeros(8, np.float32, device=device)
    for _ in range(2):  # so that the native launcher has an entry to misuse
        _run(8, 1.0, _X + 1, y)
    with raises(kind, message):
        call(y)
    equal(y, 2)


@cases_for(_ARRAYS)
def bad_input(device: pk.Device, refusal: Refusal) -> None:
    call, kind, message = refusal
    x = pk.full((2, 3), 4, np.int32, device=device)
    with raises(kind, message):
        call(x)
    equal(x.copy(), 4)


@pk.kernel
def _with_a_list(x: Any) -> None:
    x[0] = 1
    x[1] = [1, 2]


@pk.kernel
def _with_local_memory(x: Any, length: pk.Const) -> None:
    room = pk.local_array(length, np.int32)
    room[x[pk.local_id(0)]] = 1
    pk.barrier()
    x[pk.global_id(0)] = room[x[pk.global_id(0)]]


@case
def a_compile_error_repeats_and_runs_nothing(device: pk.Device) -> None:
    x = full(device, 0)
    for _ in range(3):
        with raises(pk.CompileError, r"_with_a_list.*x\[1\] = \[1, 2\]"):
            _with_a_list.launch(1, x)
    equal(x, 0)


@case
def too_much_local_memory(device: pk.Device) -> None:
    x = full(device, 0)
    with raises(pk.CompileError, "local"):
        _with_local_memory.launch(1, x, device.info.local_memory_bytes // 4 + 1, local_size=1)
    _with_local_memory.launch(1, x, device.info.local_memory_bytes // 8, local_size=1)
    equal(x[0], 1)


@cases_for(("queue", "event", "numpy", "copy", "device", "downstream"))
def a_fault_is_raised_once_by_what_covers_it(device: pk.Device, name: str) -> None:
    require(device, Feature.CONCURRENT_QUEUES)
    queue, other = device.queue(), device.queue()
    x, y, z = (full(device, value) for value in (1, 0, 0))

    def downstream() -> None:
        assign.launch(LENGTH, z, y, queue=other)
        z.numpy()

    waits: dict[str, Callable[[], object]] = {
        "queue": queue.wait,
        "event": lambda: queue.record().wait(),
        "numpy": y.numpy,
        "copy": lambda: pk.copy(np.empty(LENGTH, np.int32), y, queue=other),
        "device": device.wait,
        "downstream": downstream,
    }
    for index in range(LENGTH, LENGTH + 3):
        gather.launch(LENGTH, y, x, 0, queue=queue)
        gather.launch(LENGTH, y, x, index, queue=queue)
        with raises(IndexError, f"{index}.*kernel gather.*fixtures.py"):
            waits[name]()
        waits[name]()
        gather.launch(LENGTH, y, x, 0, queue=queue)
        equal(y, 1)


@case
def a_fault_belongs_to_its_queue(device: pk.Device) -> None:
    require(device, Feature.CONCURRENT_QUEUES)
    queue, other = device.queue(), device.queue()
    x, y, z = (full(device, value) for value in (1, 0, 0))
    before = queue.record()
    gather.launch(LENGTH, y, x, LENGTH, queue=queue)
    gather.launch(LENGTH, z, x, 0, queue=other)
    other.wait()
    before.wait()
    equal(z, 1)
    with raises(IndexError, "kernel gather"):
        queue.wait()


@case
def an_access_out_of_bounds_touches_nothing(device: pk.Device) -> None:
    x = full(device, 0)
    with raises(IndexError, "kernel increment"):
        increment.launch(LENGTH, x[:40])
        device.wait()
    expect(not x.numpy()[40:].any(), "the memory behind the array to be untouched")

"""Each operation of an adapter fails in turn. The full sweep has every way on every route."""

import weakref

import numpy as np
import pytest
from reliability import failing
from runtime.kernels import assign, increment

import polykern as pk


@pytest.mark.parametrize("workload", failing.WORKLOADS, ids=lambda workload: workload.__name__)
def test_a_workload_survives_each_failure_and_leaks_nothing(workload):
    turn = failing.WORKLOADS.index(workload)
    for number, way in enumerate(failing.WAYS):
        assert failing.sweep(
            workload, way, failing.ROUTES[(turn + number) % 3], stride=3 if way == "lost" else 1
        )


@pytest.fixture
def mock():
    yield (device := pk.device("mock"))
    device.wait()


def test_host_memory_outlasts_a_copy_whose_wait_fails(mock):
    x, values = pk.zeros(4, device=mock), np.ones(4)
    with pk.layers.Failure("wait", times=1), pytest.raises(pk.DriverError):
        pk.copy(x, values)
    kept = weakref.ref(values)
    del values
    assert kept() is not None
    assert x.numpy().tolist() == [1] * 4 and kept() is None


def test_what_a_failed_replay_had_queued_is_still_followed(mock):
    x, y = pk.zeros(4, device=mock), pk.zeros(4, device=mock)
    with mock.queue().capture(fuse=False) as graph:
        increment.launch(4, x)
        assign.launch(4, y, x)
    with pk.layers.Failure("launch", skip=1), pytest.raises(pk.DriverError):
        graph.replay()
    assert x.numpy().tolist() == [1] * 4


def test_memory_that_another_library_may_be_using_is_never_pooled(mock):
    x, queue = pk.zeros(12345, device=mock), mock.queue()
    x.__dlpack__(stream=queue.native)
    address = x.native
    with pk.layers.Failure("wait", pk.CaptureError("another library is capturing")):
        del x
    assert pk.empty(12345, device=mock).native != address
    mock.release_memory()
    assert address not in mock.open().context.sizes

"""Command buffers, as the runtime's graphs use them."""

from array import array

import numpy as np
import pytest

import polykern as pk
from polykern.adapters.interface import Submit
from polykern.adapters.recordings import Command
from polykern.conformance.fixtures import assign, saxpy
from polykern.runtime.variants import Program


def recorded(device, launches, monkeypatch):
    """What the adapter makes of some launches, which do not run."""
    commands = []

    def note(program, stream, words):
        commands.append(Command(program.submitter, program.plan, array("q", words), ()))

    with monkeypatch.context() as patch:
        patch.setattr(Program, "submit", note)
        with pk.profile():  # A layer keeps launches in Python.
            launches()
    return device.open().context.record_commands(device.default_queue.native, commands)


@pytest.mark.parametrize("name", ["intel", "intel-usm", "intel-buffers"])
def test_replays_overlap_in_the_queue_and_keep_their_arguments(use, name, monkeypatch):
    device = use(name)
    x, y, z, other = (pk.full(5000, value, np.int32, device=device) for value in (1, 0, 0, 0))

    def launches():
        saxpy.launch(5000, 2, x, y)
        saxpy.launch(4000, 30, x[7:], y[1000:])
        assign.launch(5000, z, y)

    recording = recorded(device, launches, monkeypatch)
    assert not z.numpy().any()
    for _ in range(50):
        assert (
            Submit(recording.submitter.function)(recording.submitter.state, device.default_queue.native, None)
            == 0
        )
        saxpy.launch(5000, 5, x, other)
    assert z.numpy().tolist() == [100] * 1000 + [1600] * 4000 and (other.numpy() == 250).all()
    recording.release()


@pytest.mark.parametrize("name, offset", [("pocl", 0), ("intel-buffers", 1024)])
def test_an_old_extension_or_a_sub_buffer_is_left_to_the_loop(use, name, offset, monkeypatch):
    device = use(name)
    kernel = pk.Program.from_source("kernel void put(global int *x) { *x = 1; }", device).kernel("put")
    x = pk.zeros(2048, np.int32, device=device)
    assert recorded(device, lambda: [kernel.launch(1, x[offset:]) for _ in range(2)], monkeypatch) is None

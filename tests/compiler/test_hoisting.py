"""What must stay inside a loop, although every trip computes it alike."""

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import launch


@pk.kernel
def mirror(out, x, trips, is_local: pk.Const):
    i = pk.global_id(0)
    shared, own = (pk.local_array(64, x.dtype), pk.local_id(0)) if is_local else (x, i)
    shared[own] = i
    total = 0
    for trip in range(trips):
        pk.barrier()
        total += shared[own ^ 63] * trip
    out[i] = total


@pytest.mark.parametrize("is_local", [True, False])
def test_a_load_stays_behind_a_barrier(device, is_local):
    out, x = np.zeros(128, np.float32), np.zeros(128, np.float32)
    launch(device, mirror, 128, out, x, 3, is_local, local_size=64)
    assert out.tolist() == [3 * (i ^ 63) for i in range(128)]
    text = mirror.explain(out, x, 3, is_local, local_size=64, target="cuda").partition("IR:")[2]
    assert text.index("barrier") < text.index("= load")


def test_a_check_stays_behind_a_print(device, capsys):
    @pk.kernel
    def kernel(x, trips, k):
        for trip in range(trips):
            print("trip", trip)
            x[trip] = x[k]

    with pytest.raises(IndexError):
        launch(device, kernel, 1, np.ones(4), 3, 9)
    assert capsys.readouterr().out == "trip 0\n"

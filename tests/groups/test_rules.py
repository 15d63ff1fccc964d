import numpy as np
import pytest

import polykern as pk


def under_an_if(x):
    if pk.local_id(0) < 4:
        pk.barrier()  # here


def after_a_return(x):
    if x[pk.global_id(0)] > 0:
        return
    pk.barrier()  # here


def before_a_break(x):
    for j in range(x.size):
        pk.barrier()  # here
        if x[j] > pk.local_id(0):
            break


def after_a_continue(x):
    for j in range(x.size):
        if j == pk.local_id(0):
            continue
        x[j] = pk.group_sum(j)  # here


def in_a_loop_of_its_own_length(x):
    for _ in range(pk.local_id(0)):
        pk.barrier()  # here


def on_what_a_branch_chose(x):
    n = 1 if pk.local_id(0) else 2
    if n == 1:
        x[0] = pk.subgroup_max(n)  # here


def in_a_short_circuit(x):
    x[0] = pk.local_id(0) > 1 and pk.group_any(True)  # here


def on_an_atomic(x):
    if pk.atomic_add(x, 0, 1) > 0:
        pk.barrier()  # here


def on_a_private_element(x):
    own = pk.private_array(1, np.int32)
    own[0] = pk.local_id(0)
    if own[0]:
        pk.barrier()  # here


def on_a_scan(x):
    if pk.group_scan(1) > 2:
        pk.barrier()  # here


def an_array_for_some(x):
    if pk.local_id(0):
        x[0] = pk.local_array(4, np.int32)[0]  # here


def a_broadcast_from_anywhere(x):
    x[0] = pk.group_broadcast(1, pk.local_id(0))  # here


def one_local_element_for_all(x):
    tile = pk.local_array(1, np.int32)
    tile[0] += x[pk.global_id(0)]  # here


def one_element_for_a_group(x):
    x[pk.group_id(0)] += 1  # here


def a_shape_from_the_launch(x):
    pk.local_array(x.size, np.int32)  # here


def too_much_private_memory(x):
    first = pk.private_array(6000, np.int32)
    second = pk.private_array(6000, np.int32)  # here


def an_array_of_an_earlier_trip(x):
    before = pk.private_array(2, np.int32)
    for j in range(x.size):
        x[j] = before[0]  # here
        before = pk.private_array(2, np.int32)


def an_atomic_on_a_row(x):
    pk.atomic_add(x[None], 0, 1)  # here


def an_atomic_on_private_memory(x):
    pk.atomic_add(pk.private_array(1, np.int32), 0, 1)  # here


def a_float_for_an_integer(x):
    pk.atomic_add(x, 0, 0.5)  # here


DIVERGENT = [
    under_an_if,
    after_a_return,
    before_a_break,
    after_a_continue,
    in_a_loop_of_its_own_length,
    on_what_a_branch_chose,
    in_a_short_circuit,
    on_an_atomic,
    on_a_private_element,
    on_a_scan,
    an_array_for_some,
]
REFUSED = dict.fromkeys(DIVERGENT, "by all of a group's work-items or by none") | {
    a_broadcast_from_anywhere: "the same in the whole group",
    one_local_element_for_all: "race: use pk.atomic_add",
    one_element_for_a_group: "race: use pk.atomic_add",
    a_shape_from_the_launch: "known when compiling",
    too_much_private_memory: "48000 bytes, and the limit is 32768",
    an_array_of_an_earlier_trip: "earlier trip",
    an_atomic_on_a_row: "needs one number",
    an_atomic_on_private_memory: "an argument or a local array",
    a_float_for_an_integer: "needs an integer",
}


@pytest.mark.parametrize("function", REFUSED, ids=lambda function: function.__name__)
def test_the_error_names_the_line(device, function):
    with pytest.raises(pk.CompileError, match=REFUSED[function]) as raised:
        pk.kernel(function).launch(16, pk.zeros(16, np.int32, device=device), local_size=8)
    assert raised.value.location.text.endswith("# here")


def test_what_counts_as_uniform(device):
    @pk.kernel
    def uniform(x, n, out):
        if pk.local_id(0) > 2:
            out[pk.global_id(0)] = 1
        for j in range(pk.local_id(0)):
            if j > 3:
                break
        tile = pk.local_array(1, np.int32)
        count = 0
        for condition in (
            n,
            x.shape[0],
            pk.group_id(0) + 1,
            x[pk.group_id(0)],
            pk.group_max(pk.local_id(0)),
            1 - tile[0],
        ):
            if condition > 0:
                count += pk.group_all(True)
        out[pk.global_id(0)] = count

    out = pk.zeros(16, np.int32, device=device)
    uniform.launch(16, pk.asarray(np.array([0, 1]), device=device), 1, out, local_size=8)
    assert out.numpy().tolist() == [5] * 8 + [6] * 8


def test_groups_need_a_local_size_that_fits(device):
    kernel, x = pk.kernel(lambda x: pk.barrier()), pk.zeros(1, device=device)
    for local_size, message in (
        (None, "needs a local_size"),
        (7, "7 does not divide global_size 4096"),
        (2048, "1024"),
    ):
        with pytest.raises(ValueError, match=message):
            kernel.launch(4096, x, local_size=local_size)

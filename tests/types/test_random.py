"""Philox4x32-10, on devices and on the host."""

import numpy as np
import pytest

import polykern as pk
from tests.language.oracle import check, define, launch

pytestmark = pytest.mark.filterwarnings("error")

# The counter, the key and the result, from Random123's kat_vectors.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_known_answers(device, counter, key, answer):
    @pk.kernel
    def kernel(out, seed, counter):
        out[0] = pk.random_bits(seed, counter)

    seed, out = key[1] << 32 | key[0], np.zeros((1, 4), np.uint32)
    for form in counter, (counter[1] << 32 | counter[0], counter[3] << 32 | counter[2]):
        launch(device, kernel, 1, out, seed, form)
        assert tuple(out[0]) == pk.random_bits(seed, form) == answer


@pytest.mark.parametrize("seed", [7, -1, 2**64 - 2, np.int8(-3), np.uint64(2**63)])
def test_the_host_gives_the_same_bits(device, seed):
    def kernel(out, seed):
        i = pk.global_id(0)
        out[i] = pk.random(seed, i - 9), pk.random(seed, (i, 2, 3)), pk.random_normal(seed, (i << 40, -i))

    check(device, kernel, 50, np.zeros((50, 3), np.float32), seed)


def test_distributions(device):
    @pk.kernel(fastmath=True)
    def kernel(out):
        i = pk.global_id(0)
        out[0, i], out[1, i] = pk.random(1, i), pk.random_normal(1, i)

    count = 1 << (12 if device.backend == "python" else 20)
    uniform, normal = out = np.zeros((2, count))
    launch(device, kernel, count, out)
    assert normal[:20].tolist() == [pk.random_normal(1, i) for i in range(20)]
    assert uniform.min() >= 0 and uniform.max() < 1
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), np.corrcoef(out)[0, 1]]
    np.testing.assert_allclose(moments, [1 / 2, 1 / 12, 0, 1, 0], atol=5 / count**0.5)


@pytest.mark.parametrize(
    ("arguments", "on_host", "in_kernel"),
    [
        ("0.5, 1", TypeError, pk.CompileError),
        ("1, (1, 2, 3, 4, 5)", ValueError, pk.CompileError),
        ("1, (1, 2, k << 32)", OverflowError, OverflowError),
        ("1, k * k << 62", OverflowError, OverflowError),
        ("k * 0x9E3779B97F4A7C15, 1", OverflowError, OverflowError),
    ],
)
def test_bad_arguments(device, arguments, on_host, in_kernel):
    function = define(f"def kernel(out, k): out[0] = pk.random({arguments})")
    with pytest.raises(on_host):
        function(np.zeros(1), 3)
    with pytest.raises(in_kernel):
        launch(device, pk.kernel(function), 1, np.zeros(1), 3)

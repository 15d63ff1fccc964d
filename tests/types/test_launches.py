"""Every type through the native launcher, from PyTorch, and on targets that this machine may lack."""

from unittest import mock

import numpy as np
import pytest

import polykern as pk
from polykern.runtime.dispatcher import Dispatcher
from tests.types.comparing import assemble, bfloat16, compiled

NATIVE = pytest.mark.compiled_only("it has no native launch")
PACKED = np.dtype([("tag", "u1"), ("mass", "f8"), ("z", "c8")])


def scale(x, factor):
    x[pk.global_id(0)] *= factor


def natively(device, kernel, *arguments):
    """Launch with no help from Python."""
    with mock.patch.object(Dispatcher, "_launch", side_effect=AssertionError("the launch was not native")):
        kernel.launch(3, *arguments)
    device.wait()


@pytest.mark.parametrize("type", [np.float16, bfloat16, np.complex64, np.complex128, complex])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@NATIVE
def test_scalars_are_read_natively(device, type, dtype):
    kernel, x = pk.kernel(scale), pk.full(3, 1, dtype, device=device)
    for _ in range(3):
        kernel.launch(3, x, type(1))
    factor = type(0.1 - 0.3j if np.dtype(type).kind == "c" else -0.3)
    natively(device, kernel, x, factor)
    assert (x.numpy() == dtype(factor)).all()


def test_complex_constants_and_annotations(device):
    @pk.kernel
    def kernel(x, constant: pk.Const, number: complex, single: np.complex64):
        x[0] = constant + number + single

    x = pk.zeros(1, complex, device=device)
    for constant, number in [(1 + 2j, 3), (1 + 3j, 3), (1 + 2j, 0.5j), (1 + 2j, np.complex64(4j))] * 3:
        kernel.launch(1, x, constant, number, 1j)
        assert x.item() == constant + number + 1j


@pytest.mark.parametrize("name", ["float16", "bfloat16", "complex64"])
@NATIVE
def test_tensors(device, name):
    torch = pytest.importorskip("torch")
    place = "cpu" if device.info.is_host else "cuda"
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    kernel, x = pk.kernel(scale), torch.tensor([1, 2, 3], dtype=getattr(torch, name), device=place)
    for _ in range(3):
        kernel.launch(3, x, 2.0)
    launch = (
        natively if hasattr(torch.Tensor, "__dlpack_c_exchange_api__") else lambda _, k, *a: k.launch(3, *a)
    )
    launch(device, kernel, x, 0.5)
    assert x.tolist() == torch.from_dlpack(pk.asarray(x).copy()).tolist() == [4, 8, 12]


def everything(h, b, z, records, w):
    i = pk.global_id(0)
    h[i] = np.exp(h[i]) * w.real + b[i] * pk.random_normal(1, i)
    b[i] = records[i].mass + pk.group_sum(h[i])
    z[i] = np.sqrt(z[i] / w) ** records[i].z
    records[i] = i, b[i], z[i]
    pk.atomic_add(h, 0, 1)
    pk.atomic_max(b, 0, i)
    print(f"{h[i]:.2f}", z[i])


ARGUMENTS = *(np.zeros(2, dtype) for dtype in (np.float16, bfloat16, np.complex64, PACKED)), 1j


@pytest.mark.parametrize("target", ["sm_70", "sm_90"])
def test_ptx_assembles(tmp_path, target):
    assemble(tmp_path, everything, *ARGUMENTS, target=target, local_size=(64,))


@pytest.mark.parametrize("target", ["sse2", "avx2", "avx512", "neon"])
def test_no_cpu_needs_a_library_for_float16(target):
    image = compiled(everything, target, *ARGUMENTS, local_size=(64,)).image
    assert b"hfsf2" not in image and b"sfhf2" not in image

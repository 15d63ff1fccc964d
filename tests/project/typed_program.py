"""A user's program, fully annotated, for mypy. Each `type: ignore` marks a mistake that mypy must find."""

import math
from pathlib import Path
from typing import NamedTuple, assert_type

import numpy as np
from numpy.typing import NDArray

import polykern as pk

Floats = NDArray[np.float32]


class Point(NamedTuple):
    x: float
    y: float


def row() -> int:
    return pk.global_id(0) * pk.global_size(1)


@pk.kernel(fastmath=True, float_type=np.float32)
def scale(a: float, x: Floats, y: pk.Array[np.float32], n: pk.Const, centre: Point) -> None:
    i, j = pk.global_id()
    total = 0.0
    for k in range(j, len(x), pk.local_size(1)):
        total += a * x[k] * n + y.shape[0] + math.hypot(centre.x, centre.y)
    y[i] += pk.fma(total, pk.rsqrt(a), pk.random(1, (i, j))) + pk.popcount(row())
    pk.global_id(0, 1)  # type: ignore[call-overload]


@pk.kernel
def cooperate(x: Floats, counts: NDArray[np.int32]) -> None:
    shared = pk.local_array(pk.local_size(), np.float32)
    shared[pk.local_id()] = x[pk.global_id()]
    pk.barrier()
    if pk.group_any(pk.group_sum(shared[0]) > pk.subgroup_shuffle_xor(x[0], 1)):
        pk.atomic_add(counts, pk.group_broadcast(pk.group_id(0), pk.local_id()), 1)


@pk.kernel
def multiply(out: Floats, a: Floats, b: pk.Packed) -> None:
    origin = pk.global_id(0) * 64, pk.global_id(1) * 64
    pk.tile_store(out, origin, np.maximum(pk.tile_matmul(a, b, origin, (64, 64)), 0))


@pk.fuse
def layer(x: Floats, n: int) -> Floats:
    return x * n


class Model:
    @pk.fuse(tune=True)
    def forward(self, n: int) -> str:
        return ""


def arrays_and_queues(device: pk.Device, x: Floats) -> None:
    y: pk.Array[np.float32] = pk.zeros(x.shape, np.float32, device=device)
    pk.empty([2, 3], "f4", device="gpu", memory="host")
    pk.full(np.int64(4), 1.5)
    queue = device.queue()
    start = queue.record()
    scale.launch(y.shape, 2.0, x, y[::2], 3, Point(0, 1), local_size=(1, 64), queue=queue)
    pk.copy(x, y.T.reshape(-1), queue)
    assert_type(queue.record().seconds_since(start), float)
    assert_type(y.copy().numpy(), Floats)
    assert_type(queue.native_command(str, writes=[y]), str)
    assert_type(pk.Feature.FLOAT64 in device.info.features, bool)
    assert_type(pk.devices("gpu"), list[pk.Device])
    assert_type(scale.explain(2.0, y, y, 3, target="cpu"), str)
    assert_type(layer(x, 2), Floats)
    np.testing.assert_allclose(np.asarray(y), np.from_dlpack(y))
    scale.launch(1.5)  # type: ignore[arg-type]
    scale.launch(1, queue=device)  # type: ignore[arg-type]
    layer(x, "n")  # type: ignore[arg-type]
    Model().forward("n")  # type: ignore[arg-type]


def graphs_and_layers(queue: pk.Queue, y: pk.Array[np.float32]) -> None:
    with pk.profile(show=False) as profile, queue.capture() as graph:
        cooperate.launch(y.size, y, y)
    assert_type(graph, pk.Graph)
    graph[0].update(x=y)
    graph.replay(10, queue=queue)
    assert_type(profile.kernels[0].seconds, float)
    assert_type(profile.to_svg(Path("profile.svg")), str)
    with pk.layers.Leaks() as report, pk.layers.Failure("launch", pk.DriverError("lost")):
        assert_type(report.leaks[0].line, int)


def frameworks() -> None:
    pk.torch_op(cooperate, outputs={"counts": "x"})
    pk.jax_function(cooperate, outputs={"counts": lambda x: ((4,), np.int32)})
    pk.dask_function(cooperate, outputs={"counts": "x"}, halo=1)
    assert_type(pk.worker_device(), pk.Device)


def programs_and_bundles(device: pk.Device, x: Floats) -> None:
    program = pk.Program.from_source("", device, language="cuda", options=["-O3"])
    signature = [np.float32, pk.pointer(np.float32, read_only=True), pk.aligned(x.dtype, 64), pk.LocalMemory]
    program.kernel("saxpy", signature).launch(x.size, 2.0, x, (), pk.LocalMemory(8))
    pk.build_bundle({"scale": scale}, Path("kernels.pkb"), targets=["cpu"])
    try:
        with pk.forbid_compiling():
            assert_type(pk.load_bundle("kernels.pkb").scale, pk.Kernel)
    except pk.CompileError as error:
        assert_type(error.message, str)

"""Memory: an allocation that the pool meets, dropped at once; and copies to and from pinned memory."""

from __future__ import annotations

import ctypes
import timeit
from functools import partial

import numpy as np

import polykern as pk
from benchmarks.peers import Library
from benchmarks.rows import Contender, Measure, Row, Target, WrongResultError, faster, timer

# For each library: its peer, and how a user asks it for an array.
EMPTY = {
    "cpu": {
        "polykern": ("polykern", "pk.empty(shape, np.float32, device=device)"),
        "torch": ("polykern:tensors", "torch.empty(shape, dtype=torch.float32)"),
    },
    "cuda": {
        "polykern": ("polykern:cuda", "pk.empty(shape, np.float32, device=device)"),
        "cupy": ("cupy", "cupy.empty(shape, np.float32)"),
        "torch": ("torch", "torch.empty(shape, dtype=torch.float32, device=device)"),
    },
}


def _allocation(statement: str, shape: tuple[int, ...], library: Library) -> Measure:
    names = {**vars(library), "np": np, "shape": shape}
    if "torch" in names:
        names["device"] = names["torch"].device(names["device"])
    if tuple(eval(statement, names).shape) != shape:
        raise WrongResultError(f"{statement} has the wrong shape")
    return timer(timeit.Timer(statement, globals=names).timeit, 2000)


def pool(device: str, scale: str) -> list[Row]:
    shape = (16,) if scale != "large" else (1024, 1024)
    contenders = [
        Contender(label, peer, partial(_allocation, statement, shape))
        for label, (peer, statement) in EMPTY[device].items()
    ]
    targets = [faster(1, label) for label in EMPTY[device] if label != "polykern"]
    return [Row("empty", " x ".join(map(str, shape)), contenders, targets)]


def with_polykern(target, source):
    def copy():
        pk.copy(target, source)
        queue.wait()

    queue = target.device.default_queue
    return copy


def with_driver(target, source):
    """The floor: the driver's own copy and wait, between the same two allocations."""
    driver, addresses = ctypes.CDLL("libcuda.so.1"), (target.native, source.native, source.nbytes)
    driver.cuCtxSetCurrent(ctypes.c_void_p(target.device.native))
    arguments = [*map(ctypes.c_void_p, addresses), None]

    def copy():
        if status := driver.cuMemcpyAsync(*arguments) or driver.cuStreamSynchronize(None):
            raise RuntimeError(f"the driver's copy returned {status}")

    return copy


def _copy(twin, kinds: tuple[str, str], length: int, library: Library) -> Measure:
    values = np.arange(length, dtype=np.int32)
    source = pk.asarray(values, device=library.device, memory=kinds[0])
    target = pk.zeros(length, np.int32, device=library.device, memory=kinds[1])
    library.finish()
    copy = twin(target, source)
    copy()
    if not np.array_equal(target.numpy(), values):
        raise WrongResultError("the copy differs from its source")
    return timer(lambda count, alive=(source, target): timeit.timeit(copy, number=count))


def copies(scale: str) -> list[Row]:
    length = {"quick": 1 << 10, "small": 1 << 22, "large": 1 << 26}[scale]
    return [
        Row(
            case,
            f"{length * 4 >> 10:,} KiB",
            [
                Contender(label, "polykern:cuda", partial(_copy, twin, kinds, length))
                for label, twin in (("polykern", with_polykern), ("driver", with_driver))
            ],
            [Target("95% of its rate", "driver", 0.95)],
        )
        for case, kinds in (("pinned_upload", ("host", "device")), ("pinned_download", ("device", "host")))
    ]

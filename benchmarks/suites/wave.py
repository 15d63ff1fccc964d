"""A step of examples/wave.py, beside the same kernels in CUDA C."""

from __future__ import annotations

from functools import partial

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem
from benchmarks.peers import Library
from benchmarks.rows import Contender, Measure, Row, Target, faster, timer

STEPS = 400  # of a batch, which starts from the first state: later the wave dies away
CHECKED_STEPS = 40

CUDA = """
#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__, int n)
#define IN const float* __restrict__
#define OUT float* __restrict__
#define CELL \\
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y; \\
    if (x >= n || y >= n) return; \\
    int i = y * n + x;
KERNEL(accelerate, OUT vx, OUT vy, IN p, float dt) { CELL
    vx[i] -= dt * (p[y * n + min(x + 1, n - 1)] - p[i]);
    vy[i] -= dt * (p[min(y + 1, n - 1) * n + x] - p[i]);
}
KERNEL(absorb, OUT field, IN kept) { CELL field[i] *= kept[i]; }
KERNEL(diverge, OUT d, IN vx, IN vy) { CELL
    d[i] = vx[i] - vx[y * n + max(x - 1, 0)] + vy[i] - vy[max(y - 1, 0) * n + x];
}
KERNEL(compress, OUT p, IN d, float dt) { CELL p[i] -= dt * d[i]; }
KERNEL(expose, OUT e, IN p, float dt) { CELL e[i] += dt * p[i] * p[i]; }"""


def _example():
    from examples import wave

    return wave


# Each of these takes the fields, and gives a call that takes so many steps.


def _repeated(step):
    def advance(steps):
        for _ in range(steps):
            step()

    return advance


def replayed(library, fields):
    return _repeated(_example().captured(fields).replay)


def replayed_at_once(library, fields):
    return _example().captured(fields).replay


def eagerly(library, fields):
    return _repeated(partial(_example().step, fields))


def _raw_kernels(library, fields):
    """One step, with its temporary and its arguments made beforehand."""
    pressure, vx, vy, exposure, kept = fields
    divergence, dt, n = library.cupy.empty_like(pressure), np.float32(_example().DT), len(pressure)
    launches = [
        ("accelerate", vx, vy, pressure, dt),
        ("absorb", vx, kept),
        ("absorb", vy, kept),
        ("diverge", divergence, vx, vy),
        ("compress", pressure, divergence, dt),
        ("absorb", pressure, kept),
        ("expose", exposure, pressure, dt),
    ]
    calls = [(library.kernel(CUDA, name), (*arguments, np.int32(n))) for name, *arguments in launches]
    grid, block = (-(-n // 32), -(-n // 8)), (32, 8)

    def step():
        for kernel, arguments in calls:
            kernel(grid, block, arguments)

    return step


def with_cupy(library, fields):
    return _repeated(_raw_kernels(library, fields))


def with_cuda_graph(library, fields):
    return _repeated(library.graph_of(_raw_kernels(library, fields)))


def _reference(fields, dt: float) -> tuple[np.ndarray, np.ndarray]:
    pressure, vx, vy, exposure, kept = (field.astype(np.float64) for field in fields)
    for _ in range(CHECKED_STEPS):
        vx = (vx - dt * np.diff(pressure, axis=1, append=pressure[:, -1:])) * kept
        vy = (vy - dt * np.diff(pressure, axis=0, append=pressure[-1:])) * kept
        divergence = np.diff(vx, axis=1, prepend=vx[:, :1]) + np.diff(vy, axis=0, prepend=vy[:1])
        pressure = (pressure - dt * divergence) * kept
        exposure += dt * pressure**2
    return pressure, exposure


def _step_time(way, size: int, library: Library) -> Measure:
    wave = _example()
    first = [field.numpy() for field in wave.double_slit(size, pk.device("cpu"))]
    fields = wave.Fields(*(library.upload(field.copy()) for field in first))
    advance = way(library, fields)
    advance(CHECKED_STEPS)
    library.finish()
    for expected, found in zip(_reference(first, wave.DT), (fields.pressure, fields.exposure), strict=True):
        Problem((), expected, 1e-4).check(library.download(found))

    def seconds(steps: int) -> float:
        for field, values in zip(fields, first, strict=True):
            pk.copy(field, values) if isinstance(field, pk.Array) else field.set(values)
        return library.seconds_until_done(partial(advance, steps), 1)

    return timer(seconds, STEPS)


def row(device: str, own: str, size: int) -> Row:
    ways = [
        ("polykern", own, replayed),
        ("polykern, replay(n)", own, replayed_at_once),
        ("polykern, eager", own, eagerly),
    ]
    targets = [Target("", "polykern, eager")]
    if device == "cuda":
        ways += [("cupy", "cupy", with_cupy), ("cuda graph", "cupy", with_cuda_graph)]
        targets = [faster(2, "cupy"), Target("", "cuda graph")]
    contenders = [Contender(label, peer, partial(_step_time, way, size)) for label, peer, way in ways]
    return Row("wave", f"{size} x {size}", contenders, targets)

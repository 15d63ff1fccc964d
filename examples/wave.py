"""Young's double slit, with sound: a 2-D acoustic solver on the best device, eager and as a graph.

Pressure and velocity live on a staggered grid and take turns (FDTD). Lengths are in cells, and the speed of
sound is 1. The step is seven small kernels; the graph makes two of them.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import NamedTuple

import numpy as np
from PIL import Image

import polykern as pk

DT = 0.5  # the scheme is stable below 1 / sqrt(2)
CROSSINGS = 1.1  # how long it runs, in the time that sound takes to cross the grid


@pk.kernel
def accelerate(vx, vy, pressure, dt):
    """Newton's law. A cell's velocities are those through its right and lower faces."""
    y, x = pk.global_id()
    height, width = pressure.shape
    vx[y, x] -= dt * (pressure[y, min(x + 1, width - 1)] - pressure[y, x])
    vy[y, x] -= dt * (pressure[min(y + 1, height - 1), x] - pressure[y, x])


@pk.kernel
def absorb(field, kept):
    y, x = pk.global_id()
    field[y, x] *= kept[y, x]


@pk.kernel
def diverge(divergence, vx, vy):
    y, x = pk.global_id()
    divergence[y, x] = vx[y, x] - vx[y, max(x - 1, 0)] + vy[y, x] - vy[max(y - 1, 0), x]


@pk.kernel
def compress(pressure, divergence, dt):
    """Conservation of mass."""
    y, x = pk.global_id()
    pressure[y, x] -= dt * divergence[y, x]


@pk.kernel
def expose(exposure, pressure, dt):
    """What a photographic plate would gather."""
    y, x = pk.global_id()
    exposure[y, x] += dt * pressure[y, x] * pressure[y, x]


class Fields(NamedTuple):
    pressure: pk.Array
    vx: pk.Array
    vy: pk.Array
    exposure: pk.Array
    kept: pk.Array  # the share that survives a step: 0 in the wall, and less than 1 near the edges


def double_slit(size: int, device: pk.Device) -> Fields:
    """A train of plane waves, on its way to a wall with two slits."""
    y, x = (np.indices((size, size)) + 0.5) / size
    wall = (abs(x - 0.42) < 0.012) & (abs(abs(y - 0.5) - 0.09) > 0.02)
    depth = np.maximum(np.maximum(abs(x - 0.5), abs(y - 0.5)) - 0.42, 0) / 0.08
    kept = np.where(wall, 0, np.exp(-120 / size * DT * depth**2))

    def train(x):
        return np.sin(2 * np.pi * x / 0.05) * np.exp(-(((x - 0.24) / 0.13) ** 4))

    fields = train(x), train(x + (0.5 + DT / 2) / size), 0 * x, 0 * x, kept
    return Fields(*(pk.asarray(field, np.float32, device=device) for field in fields))


def step(fields: Fields) -> None:
    """Advance by `DT`. In a graph nothing else can see `divergence`, which then stays in a register."""
    pressure, vx, vy, exposure, kept = fields
    size = pressure.shape
    divergence = pk.empty(size, np.float32, device=pressure.device)
    accelerate.launch(size, vx, vy, pressure, DT)
    absorb.launch(size, vx, kept)
    absorb.launch(size, vy, kept)
    diverge.launch(size, divergence, vx, vy)
    compress.launch(size, pressure, divergence, DT)
    absorb.launch(size, pressure, kept)
    expose.launch(size, exposure, pressure, DT)


def captured(fields: Fields) -> pk.Graph:
    with fields.pressure.device.default_queue.capture() as graph:
        step(fields)
    return graph


def picture(fields: Fields) -> Image.Image:
    """Pressure in red and blue, beside the exposure so far."""
    pressure, exposure = fields.pressure.numpy(), fields.exposure.numpy()
    level = np.tanh(3 * pressure)[..., None]
    waves = 1 - np.maximum(level, 0) * (0.2, 0.85, 0.9) - np.maximum(-level, 0) * (0.9, 0.6, 0.25)
    plate = np.tanh(np.sqrt(exposure / len(exposure)) * 14)[..., None] ** (1.2, 2, 5)
    both = np.hstack([waves, plate])
    both[np.tile(fields.kept.numpy() == 0, 2)] = 0.4
    return Image.fromarray((255 * both).astype(np.uint8))


def simulate(advance, fields: Fields, frames: int) -> tuple[list[Image.Image], float]:
    """The pictures, and the seconds that a step took. `advance(n)` takes `n` steps."""
    steps, pictures, times = max(round(CROSSINGS * len(fields.kept) / DT / frames), 1), [], []
    for _ in range(frames):
        start = time.perf_counter()
        advance(steps)
        fields.kept.device.wait()
        times.append((time.perf_counter() - start) / steps)
        pictures.append(picture(fields))
    return pictures, float(np.median(times))  # The first frame's time includes compiling.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=256, help="cells along each side")
    parser.add_argument("--frames", type=int, default=70)
    parser.add_argument("--device", help="a selector, such as cpu or cuda:0")
    parser.add_argument("--output", default="wave.gif")
    options = parser.parse_args()
    if options.size < 1 or options.frames < 1:
        parser.error("--size and --frames must be positive")
    try:
        device = pk.device(options.device)
    except pk.Error as error:
        sys.exit(str(error))

    eager, replayed = double_slit(options.size, device), double_slit(options.size, device)

    def advance_eagerly(steps):
        for _ in range(steps):
            step(eager)

    graph = captured(replayed)
    print(graph.explain())
    _, eager_seconds = simulate(advance_eagerly, eager, options.frames)
    pictures, graph_seconds = simulate(graph.replay, replayed, options.frames)
    print(f"a step takes {eager_seconds * 1e6:.1f} us eagerly, and {graph_seconds * 1e6:.1f} us in the graph")

    for name, first, second in zip(Fields._fields, eager, replayed, strict=True):
        np.testing.assert_allclose(second.numpy(), first.numpy(), rtol=1e-3, atol=1e-4, err_msg=name)
    try:
        pictures[0].save(options.output, save_all=True, append_images=pictures[1:], duration=50, loop=0)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot write the animation {options.output!r}: {error}")
    print(f"the two agree; wrote {options.output}")


if __name__ == "__main__":
    main()

"""Particles: Lennard-Jones forces from neighbour lists, and a step over an array of records."""

import itertools

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, blank, sample, uniform
from benchmarks.kernels.wide.twins import Source, case

CUTOFF_SQUARED = 3.5


def forces_problem(generator, n, width):
    """A shaken cubic lattice. A particle's list has some of its `width` nearest sites."""
    side = round(n ** (1 / 3))
    positions = uniform(generator, -0.1, 0.1, n, 3)
    positions += np.indices((side,) * 3, np.float32).reshape(3, n).T
    steps = sorted(itertools.product(range(-2, 3), repeat=3), key=np.linalg.norm)[1 : width + 1]
    offsets = np.sort(np.array(steps) @ (side * side, side, 1)).astype(np.int32)
    neighbours = np.arange(n, dtype=np.int32)[:, None] + offsets
    for end in neighbours[: offsets[-1]], neighbours[offsets[0] :]:
        end %= n
    counts = generator.integers(width * 2 // 3, width + 1, n, np.int32)
    where = sample(n, 4096)
    apart = positions[where, None].astype(np.float64) - positions[neighbours[where]]
    squared = (apart**2).sum(2)
    counted = (np.arange(width) < counts[where, None]) & (squared < CUTOFF_SQUARED)
    strength = counted * 24 * (2 / squared**7 - 1 / squared**4)
    expected = (strength[..., None] * apart).sum(1)
    return Problem((positions, neighbours, counts, blank(n, 3)), expected, 1e-5, where, 0.002)


@pk.kernel
def neighbour_forces(positions, neighbours, counts, forces):
    i = pk.global_id(0)
    x, y, z = positions[i, 0], positions[i, 1], positions[i, 2]
    fx = fy = fz = 0.0
    for k in range(counts[i]):
        j = neighbours[i, k]
        dx, dy, dz = x - positions[j, 0], y - positions[j, 1], z - positions[j, 2]
        squared = dx * dx + dy * dy + dz * dz
        if squared < CUTOFF_SQUARED:
            inverse = 1 / squared
            sixth = inverse * inverse * inverse
            strength = 24 * inverse * sixth * (2 * sixth - 1)
            fx += strength * dx
            fy += strength * dy
            fz += strength * dz
    forces[i, 0], forces[i, 1], forces[i, 2] = fx, fy, fz


def forces_with_numba(numba):
    real = np.float32

    def run(positions, neighbours, counts, forces):
        for i in numba.prange(counts.size):
            x, y, z = positions[i, 0], positions[i, 1], positions[i, 2]
            fx = fy = fz = real(0)
            for k in range(counts[i]):
                j = np.uint32(neighbours[i, k])
                dx, dy, dz = x - positions[j, 0], y - positions[j, 1], z - positions[j, 2]
                squared = dx * dx + dy * dy + dz * dz
                if squared < real(CUTOFF_SQUARED):
                    inverse = real(1) / squared
                    sixth = inverse * inverse * inverse
                    strength = real(24) * inverse * sixth * (real(2) * sixth - real(1))
                    fx += strength * dx
                    fy += strength * dy
                    fz += strength * dz
            forces[i, 0], forces[i, 1], forces[i, 2] = fx, fy, fz

    return run


FORCES = Source(
    "const float* positions, const int* neighbours, const int* counts, float* forces, int n, int width",
    {"i": "n"},
    f"""
    float x = positions[3 * i], y = positions[3 * i + 1], z = positions[3 * i + 2], fx = 0, fy = 0, fz = 0;
    for (int k = 0, count = counts[i]; k < count; k++) {{
        id j = neighbours[i * width + k];
        float dx = x - positions[3 * j], dy = y - positions[3 * j + 1], dz = z - positions[3 * j + 2];
        float squared = dx * dx + dy * dy + dz * dz;
        if (squared < {CUTOFF_SQUARED}f) {{
            float inverse = 1 / squared, sixth = inverse * inverse * inverse;
            float strength = 24 * inverse * sixth * (2 * sixth - 1);
            fx += strength * dx, fy += strength * dy, fz += strength * dz;
        }}
    }}
    forces[3 * i] = fx, forces[3 * i + 1] = fy, forces[3 * i + 2] = fz;
    """,
)

PARTICLE = np.dtype([(name, np.float32) for name in ("x", "y", "z", "vx", "vy", "vz", "mass", "charge")])


def records_problem(generator, n):
    table, dt, field = uniform(generator, 1, 2, n, 8), 0.25, 3.0
    where = sample(n, 4096)
    expected = table[where, :3] + dt * table[where, 3:6]
    expected[:, 2] += 0.5 * dt * dt * field * table[where, 7] / table[where, 6]
    return Problem((table.view(PARTICLE).reshape(n), dt, field, blank(n, 3)), expected, 1e-6, where)


@pk.kernel
def record_step(particles, dt, field, out):
    i = pk.global_id(0)
    p = particles[i]
    acceleration = field * p["charge"] / p["mass"]
    out[i, 0] = p["x"] + dt * p["vx"]
    out[i, 1] = p["y"] + dt * p["vy"]
    out[i, 2] = p["z"] + dt * (p["vz"] + 0.5 * acceleration * dt)


def records_with_numba(numba):
    def run(particles, dt, field, out):
        for i in numba.prange(particles.size):
            p = particles[i]
            acceleration = field * p["charge"] / p["mass"]
            out[i, 0] = p["x"] + dt * p["vx"]
            out[i, 1] = p["y"] + dt * p["vy"]
            out[i, 2] = p["z"] + dt * (p["vz"] + np.float32(0.5) * acceleration * dt)

    return run


RECORDS = Source(
    "const Particle* particles, float dt, float field, float* out, int n",
    {"i": "n"},
    """
    Particle p = particles[i];
    float acceleration = field * p.charge / p.mass;
    out[3 * i] = p.x + dt * p.vx;
    out[3 * i + 1] = p.y + dt * p.vy;
    out[3 * i + 2] = p.z + dt * (p.vz + 0.5f * acceleration * dt);
    """,
    "typedef struct { float x, y, z, vx, vy, vz, mass, charge; } Particle;",
)

CASES = [
    case(
        neighbour_forces,
        forces_problem,
        forces_with_numba,
        FORCES,
        quick=(7**3, 32),
        small=(12**3, 32),
        cpu=(64**3, 32),
        cuda=(100**3, 32),
    ),
    case(
        record_step,
        records_problem,
        records_with_numba,
        RECORDS,
        quick=(1001,),
        small=(1 << 14,),
        cpu=(3_000_000,),
        cuda=(5_000_000,),
    ),
]

"""Two galaxies pass each other and draw out tails. Every star pulls on every other, and G is 1."""

import math

import numpy as np
from command_line import run
from vectors import Vec3

import polykern as pk

DT = 0.02
SOFTENING = 0.15  # Each body is a cloud of this radius, so that close passes stay finite.
DISC_MASS = 0.1  # as a share of its galaxy's core
PIXELS = 640


@pk.kernel
def kick(velocity, position, mass, dt):
    i = pk.global_id(0)
    here, pull = Vec3(*position[i]), Vec3(0.0, 0.0, 0.0)
    for j in range(len(mass)):
        apart = Vec3(*position[j]) - here
        pull += mass[j] * pk.rsqrt(apart.dot(apart) + SOFTENING**2) ** 3 * apart
    velocity[i] += dt * pull


@pk.kernel
def drift(position, velocity, dt):
    i = pk.global_id(0)
    position[i] += dt * velocity[i]


@pk.kernel(float_type=np.float32)
def photograph(plate, position, half_width):
    """Count the stars in each pixel, with one plane for each galaxy."""
    i = pk.global_id(0)
    _, height, width = plate.shape
    x, y, _ = position[i] * (width / 2 / half_width)
    row, column = math.floor(height / 2 - y), math.floor(width / 2 + x)
    if 0 <= row < height and 0 <= column < width:
        pk.atomic_add(plate, (2 * i // len(position), row, column), 1)


def galaxy(generator, stars, centre, motion, tilt):
    """Positions, velocities and masses: a core of mass 1, and a disc of stars on circular orbits."""
    radius = np.sort(generator.uniform(0.02, 1.3, stars))
    angle = generator.uniform(0, 2 * np.pi, stars)
    inside = 1 + DISC_MASS * np.arange(stars) / stars
    speed = radius * np.sqrt(inside / (radius**2 + SOFTENING**2) ** 1.5)
    plane = np.array([[1, 0, 0], [0, np.cos(tilt), np.sin(tilt)]])
    position = (radius * [np.cos(angle), np.sin(angle)]).T @ plane
    velocity = (speed * [-np.sin(angle), np.cos(angle)]).T @ plane
    mass = np.full(stars, DISC_MASS / stars)
    return np.insert(position, 0, 0, 0) + centre, np.insert(velocity, 0, 0, 0) + motion, np.insert(mass, 0, 1)


def encounter(device, stars):
    generator, centre, motion = np.random.default_rng(1), np.array([2.4, -0.6, 0]), np.array([-0.26, 0.33, 0])
    both = galaxy(generator, stars, centre, motion, 0.1), galaxy(generator, stars, -centre, -motion, 0.6)
    return [pk.asarray(np.concatenate(pair), np.float32, device=device) for pair in zip(*both, strict=True)]


def advance(position, velocity, mass, steps):
    """The leapfrog scheme, which keeps momentum, and lets energy only wobble."""
    for _ in range(steps):
        drift.launch(mass.size, position, velocity, DT / 2)
        kick.launch(mass.size, velocity, position, mass, DT)
        drift.launch(mass.size, position, velocity, DT / 2)


def draw(device, size, steps):
    position, velocity, mass = encounter(device, size)
    advance(position, velocity, mass, steps)
    plate = pk.zeros((2, PIXELS * 9 // 16, PIXELS), np.float32, device=device)
    photograph.launch(mass.size, plate, position, 5.8)
    light = plate.numpy().transpose(1, 2, 0) @ [(1, 0.6, 0.25), (0.35, 0.6, 1)]
    return 1 - np.exp(-light * 60 / math.sqrt(size))


if __name__ == "__main__":
    run(draw, __doc__, size=(3000, "stars in each galaxy"), steps=(345, f"steps of {DT}"))

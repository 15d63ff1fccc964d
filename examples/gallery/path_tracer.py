"""A path tracer: matte, mirror and glass spheres, lit by a lamp and the sky. One work-item for each pixel."""

import math
from enum import IntEnum

import numpy as np
from command_line import run
from vectors import Vec3

import polykern as pk


class Material(IntEnum):
    MATTE = 0
    MIRROR = 1
    GLASS = 2
    LAMP = 3


SPHERE = np.dtype([("centre", "f4", 3), ("radius", "f4"), ("colour", "f4", 3), ("material", "i4")])
SCENE = [
    ((0, -300, 0), 300, (0.62, 0.6, 0.56), Material.MATTE),
    ((-2.2, 1, 0.6), 1, (0.8, 0.2, 0.12), Material.MATTE),
    ((0, 1, 0), 1, (1, 1, 1), Material.GLASS),
    ((2.2, 1, 0.6), 1, (0.9, 0.75, 0.45), Material.MIRROR),
    ((-1.1, 0.35, -1.6), 0.35, (0.8, 0.85, 0.9), Material.MIRROR),
    ((1.2, 0.35, -1.5), 0.35, (0.1, 0.3, 0.7), Material.MATTE),
    ((0.9, 0.5, 3), 0.5, (0.15, 0.55, 0.2), Material.MATTE),
    ((-7, 9, -2), 3.5, (9, 7.5, 5.5), Material.LAMP),
]
SKY = Vec3(0.22, 0.32, 0.52)
EYE = Vec3(0.0, 1.2, -8.0)  # It looks along z.
BOUNCES = 32
REFRACTIVE_INDEX = 1.5
CLEARANCE = 1e-3  # A ray starts this far from the surface that it leaves.


def nearest_hit(spheres, origin, direction):
    """The number of the first sphere on a ray, and its distance, which is infinite if there is none."""
    nearest, least = 0, math.inf
    for number, sphere in enumerate(spheres):
        to_centre = Vec3(*sphere["centre"]) - origin
        along = to_centre.dot(direction)
        discriminant = along**2 - to_centre.dot(to_centre) + sphere["radius"] ** 2
        if discriminant > 0:
            half_chord = math.sqrt(discriminant)
            distance = along - half_chord if along > half_chord else along + half_chord
            if 0 < distance < least:
                nearest, least = number, distance
    return nearest, least


def on_unit_sphere(u, v):
    height, angle = 2 * u - 1, 2 * math.pi * v
    radius = math.sqrt(1 - height**2)
    return Vec3(radius * math.cos(angle), radius * math.sin(angle), height)


def reflect(direction, normal):
    return direction - 2 * direction.dot(normal) * normal


def through_glass(direction, normal, ratio, chance):
    """Snell's law, or a reflection as often as Schlick's formula says."""
    cosine = -direction.dot(normal)
    sine_squared = ratio**2 * (1 - cosine**2)
    head_on = ((1 - ratio) / (1 + ratio)) ** 2
    if sine_squared >= 1 or chance < head_on + (1 - head_on) * (1 - cosine) ** 5:
        return reflect(direction, normal)
    return ratio * direction + (ratio * cosine - math.sqrt(1 - sine_squared)) * normal


def two_random(seed, *counter):
    first, second, _, _ = pk.random_bits(seed, counter)
    return np.float32(first >> 8) / 2**24, np.float32(second >> 8) / 2**24


def radiance(spheres, sky, origin, direction, pixel, sample):
    """The light that arrives along one random path."""
    kept = Vec3(1.0, 1.0, 1.0)
    for bounce in range(1, BOUNCES + 1):
        number, distance = nearest_hit(spheres, origin, direction)
        if distance == math.inf:
            return kept * sky
        sphere = spheres[number]
        kept *= Vec3(*sphere["colour"])
        point = origin + distance * direction
        outward = (point - Vec3(*sphere["centre"])).normalized()
        enters = direction.dot(outward) < 0
        normal = outward if enters else -outward
        u, v = two_random(pixel, sample, bounce)
        match sphere["material"]:
            case Material.LAMP:
                return kept
            case Material.MATTE:  # Lambert's cosine law. The sum is never zero.
                direction = 1.0001 * normal + on_unit_sphere(u, v)
            case Material.MIRROR:
                direction = reflect(direction, normal)
            case Material.GLASS:
                ratio = 1 / REFRACTIVE_INDEX if enters else REFRACTIVE_INDEX
                direction = through_glass(direction, normal, ratio, u)
            case material:
                raise ValueError(f"sphere {number} has the unknown material {material}")
        direction = direction.normalized()
        origin = point + math.copysign(CLEARANCE, direction.dot(normal)) * normal
    return Vec3(0.0, 0.0, 0.0)


@pk.kernel(float_type=np.float32)
def render(image, spheres, sky, samples):
    row, column = pk.global_id()
    height, width, _ = image.shape
    pixel = row * width + column
    total = Vec3(0.0, 0.0, 0.0)
    for sample in range(samples):
        u, v = two_random(pixel, sample, 0)
        direction = Vec3(column + u - width / 2, 0.4 * height - row - v, 1.1 * width).normalized()
        total += radiance(spheres, sky, EYE, direction, pixel, sample)
    image[row, column] = total / samples


def trace(device, scene, sky, shape, samples):
    image = pk.empty((*shape, 3), np.float32, device=device)
    render.launch(shape, image, pk.asarray(np.array(scene, SPHERE), device=device), sky, samples)
    return image.numpy()


def draw(device, size, samples):
    return trace(device, SCENE, SKY, (math.ceil(size * 9 / 16), size), samples) ** (1 / 2.2)


if __name__ == "__main__":
    run(draw, __doc__, size=(640, "the width in pixels"), samples=(256, "paths through each pixel"))

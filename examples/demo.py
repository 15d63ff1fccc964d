"""Turns a picture into a cartoon on the best device: edge-preserving smoothing, then ink along the edges."""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
import time
import timeit
import warnings

import numpy as np
from PIL import Image, ImageOps

import polykern as pk

RADIUS = 4  # of the smoothing window, in pixels
PASSES = 2
NEAR = 0.04  # how fast a neighbour's weight falls with its distance, squared
ALIKE = 40.0  # and with its difference in colour, squared
INK_FROM, INK_TO = 0.22, 0.6  # the edge strengths at which ink begins and is solid
SATURATION = 1.2
MARGIN = PASSES * RADIUS + 1  # what the filters take from each side


@pk.kernel
def smooth(image, out):
    """A bilateral filter: each pixel becomes the mean of its neighbours, weighted by how like it they are."""
    y, x = pk.global_id()
    red, green, blue = pixel(image, y + RADIUS, x + RADIUS)
    red_sum = green_sum = blue_sum = weights = 0.0
    for dy in range(2 * RADIUS + 1):
        for dx in range(2 * RADIUS + 1):
            r, g, b = pixel(image, y + dy, x + dx)
            difference = (r - red) ** 2 + (g - green) ** 2 + (b - blue) ** 2
            distance = np.float32((dy - RADIUS) ** 2 + (dx - RADIUS) ** 2)
            weight = math.exp(-ALIKE * difference - NEAR * distance)
            red_sum += weight * r
            green_sum += weight * g
            blue_sum += weight * b
            weights += weight
    out[0, y, x], out[1, y, x], out[2, y, x] = red_sum / weights, green_sum / weights, blue_sum / weights


@pk.kernel
def ink(image, out):
    """Livelier colours, darkened where Sobel's operator finds an edge."""
    y, x = pk.global_id()
    across = down = 0.0
    for k, weight in enumerate((1, 2, 1)):
        across += weight * (brightness(*pixel(image, y + k, x + 2)) - brightness(*pixel(image, y + k, x)))
        down += weight * (brightness(*pixel(image, y + 2, x + k)) - brightness(*pixel(image, y, x + k)))
    paper = clamp((INK_TO - math.sqrt(across * across + down * down)) / (INK_TO - INK_FROM))
    grey = brightness(*pixel(image, y + 1, x + 1))
    for channel in range(3):
        colour = clamp(grey + SATURATION * (image[channel, y + 1, x + 1] - grey))
        out[channel, y, x] = np.uint8(255 * colour * (0.1 + 0.9 * paper) + 0.5)


def pixel(image, y, x):
    return image[0, y, x], image[1, y, x], image[2, y, x]


def brightness(red, green, blue):
    return 0.299 * red + 0.587 * green + 0.114 * blue


def clamp(value):
    return min(max(value, 0.0), 1.0)


def with_polykern(image: np.ndarray, device: pk.Device) -> tuple[np.ndarray, float, float]:
    """The cartoon, the seconds of the first run, and those of a later one."""
    _, height, width = image.shape
    stages = [pk.asarray(image, device=device)]
    for _ in range(PASSES):
        height, width = height - 2 * RADIUS, width - 2 * RADIUS
        stages.append(pk.empty((3, height, width), np.float32, device=device))
    stages.append(pk.empty((3, height - 2, width - 2), np.uint8, device=device))

    def run() -> None:
        for kernel, source, out in zip([smooth] * PASSES + [ink], stages, stages[1:], strict=False):
            kernel.launch(out.shape[1:], source, out)
        device.default_queue.wait()

    first, *later = timeit.repeat(run, number=1, repeat=4)
    return stages[-1].numpy(), first, statistics.median(later)


def smooth_with_numpy(image: np.ndarray) -> np.ndarray:
    """The same filter in float32, in place, and in bands of rows that stay in the cache."""
    height, width = image.shape[1] - 2 * RADIUS, image.shape[2] - 2 * RADIUS
    out = np.zeros((3, height, width), np.float32)
    band = 1 + 16384 // width
    for top in range(0, height, band):
        sums = out[:, top : top + band]
        rows = sums.shape[1]
        own = image[:, top + RADIUS : top + RADIUS + rows, RADIUS : RADIUS + width].copy()
        scratch, weight, weights = np.empty_like(own), np.empty_like(own[0]), np.zeros_like(own[0])
        for dy, dx in np.ndindex(2 * RADIUS + 1, 2 * RADIUS + 1):
            other = image[:, top + dy : top + dy + rows, dx : dx + width]
            np.subtract(other, own, out=scratch)
            np.einsum("cyx,cyx->yx", scratch, scratch, out=weight)
            weight *= -ALIKE
            weight -= NEAR * ((dy - RADIUS) ** 2 + (dx - RADIUS) ** 2)
            weights += np.exp(weight, out=weight)
            sums += np.multiply(other, weight, out=scratch)
        sums /= weights
    return out


def with_numpy(image: np.ndarray) -> np.ndarray:
    for _ in range(PASSES):
        image = smooth_with_numpy(image)
    grey = brightness(*image)
    across, down = grey[:, 2:] - grey[:, :-2], grey[2:] - grey[:-2]
    across, down = across[:-2] + 2 * across[1:-1] + across[2:], down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    paper = np.clip((INK_TO - np.sqrt(across * across + down * down)) / (INK_TO - INK_FROM), 0, 1)
    grey = grey[1:-1, 1:-1]
    colour = np.clip(grey + SATURATION * (image[:, 1:-1, 1:-1] - grey), 0, 1)
    return (colour * (255 * (0.1 + 0.9 * paper)) + 0.5).astype(np.uint8)


def landscape(width: int) -> np.ndarray:
    """Hills and balloons at sunset, with a camera's grain for the filter to remove."""
    generator, height = np.random.default_rng(7), math.ceil(width * 5 / 8)
    y, x = np.ogrid[:height, :width]
    y, x = y / height, x / height

    def colour(red: float, green: float, blue: float) -> np.ndarray:
        return np.reshape([red, green, blue], (3, 1, 1))

    def paint(depth: np.ndarray, colours: np.ndarray) -> None:
        """Cover what lies inside a shape, given each pixel's depth in it."""
        picture[:] += np.clip(depth * height, 0, 1) * (colours - picture)

    sun = np.hypot(x - 1.1, y - 0.44)
    picture = colour(0.25, 0.42, 0.75) + y * colour(1.2, 0.4, -0.5) + 0 * x
    paint(0.1 - sun, colour(1, 0.98, 0.8))
    for layer in np.linspace(0, 1, 4):
        waves = sum(np.sin(1.9**k * 3 * x + generator.uniform(0, 7)) / 2.1**k for k in range(7))
        depth = y - (0.53 + 0.35 * layer + 0.05 * waves)
        paint(depth, colour(0.5, 0.33, 0.5) - layer * colour(0.45, 0.1, 0.3) + np.clip(depth, 0, 0.2) * 1.7)
    for left, top, size in (0.38, 0.27, 0.15), (0.74, 0.17, 0.07), (1.42, 0.2, 0.05):
        u, v = (x - left) / size, (y - top) / size
        half_width = np.where(v < 0.5, np.sqrt(np.clip(1 - v * v, 0, 1)), 1.28 - 0.83 * v) + 1e-6
        stripes = np.sin(7 * np.arcsin(np.clip(u / half_width, -1, 1)) + np.pi / 2) > 0
        cloth = np.where(stripes, colour(0.85, 0.15, 0.15), colour(1, 0.88, 0.55)) * (0.9 + 0.1 * u)
        paint(size * np.minimum(half_width - abs(u), 1.3 - v), cloth)
        paint(size * (0.13 - np.maximum(abs(u), abs(v - 1.5))), colour(0.3, 0.17, 0.1))
    return np.clip(picture + generator.normal(0, 0.035, picture.shape), 0, 1).astype(np.float32)


def read(path: str) -> tuple[np.ndarray, Image.Image | None]:
    """A picture, upright, as planes of red, green and blue from 0 to 1; and its transparency, if any."""
    with warnings.catch_warnings(action="ignore"), Image.open(path) as opened:
        picture = ImageOps.exif_transpose(opened)
    if picture.mode[0] in "IF":  # deep greys, which `convert` would clip at 255
        grey = np.nan_to_num(np.asarray(picture, np.float32), posinf=0, neginf=0)
        sixteen_bits = picture.mode.startswith("I;16") or (opened.format, picture.mode) == ("PPM", "I")
        white = 65535 if sixteen_bits else max(grey.max(), 1)
        return np.stack([np.maximum(grey / white, 0)] * 3), None
    coloured = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    planes = np.asarray(coloured).transpose(2, 0, 1)[:3].astype(np.float32, order="C") / 255
    return planes, coloured.getchannel("A") if coloured.mode == "RGBA" else None


def same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=os.path.expanduser, help="default: a generated landscape")
    parser.add_argument("--size", type=int, default=1280, help="the landscape's width; default: 1280")
    parser.add_argument("--output", help="default: demo.png, or demo-2.png if that is the input")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be positive")
    source = options.image or ""
    output = options.output or ("demo-2.png" if same_file(source, "demo.png") else "demo.png")
    if same_file(source, output):
        sys.exit(f"demo: will not write over the input, {source!r}")
    try:
        image, alpha = read(source) if source else (landscape(options.size), None)
    except Image.UnidentifiedImageError:
        sys.exit(f"demo: cannot read {source!r}: it is not a picture in a format that Pillow knows")
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        sys.exit(f"demo: cannot read {source!r}: {getattr(error, 'strerror', None) or error}")

    padded = np.pad(image, ((0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)), "edge")
    device = pk.device()
    print(f"Filtering {image.shape[2]} x {image.shape[1]} pixels on {device.name} ({device.backend})")
    cartoon, first_seconds, seconds = with_polykern(padded, device)
    print(
        f"  polykern {seconds * 1000:9.2f} ms  (first run, with any compiling: {first_seconds * 1000:.0f} ms)"
    )
    start = time.perf_counter()
    expected = with_numpy(padded)
    numpy_seconds = time.perf_counter() - start
    print(f"  NumPy    {numpy_seconds * 1000:9.2f} ms  ({numpy_seconds / seconds:.1f} times as long)")
    if (difference := abs(cartoon.astype(np.int16) - expected).max()) > 1:
        sys.exit(f"demo: the two pictures differ by {difference} of 255 levels")
    print("The two pictures agree to within 1 of 255 levels.")

    picture = Image.fromarray(cartoon.transpose(1, 2, 0))
    if alpha:
        picture.putalpha(alpha)
    try:
        picture.save(output)
    except (OSError, ValueError) as error:
        sys.exit(f"demo: cannot write {output!r}: {getattr(error, 'strerror', None) or error}")
    print(f"Wrote {output}")


if __name__ == "__main__":
    try:
        main()
    except pk.Error as error:
        sys.exit(f"demo: {error}")

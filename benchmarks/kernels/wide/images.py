"""8-bit images: interleaved RGB to grey, and Sobel's edges with clamped borders."""

import numpy as np

import polykern as pk
from benchmarks.kernels.case import Problem, noise, sample
from benchmarks.kernels.wide.twins import Source, case


def grey_problem(generator, height, width):
    image, rows = noise(generator, height, width, 3), sample(height, 64)
    expected = image[rows].astype(np.int32) @ (77, 150, 29) >> 8
    return Problem((image, np.zeros((height, width), np.uint8)), expected, 0, rows)


@pk.kernel
def rgb_to_grey(image, out):
    i, j = pk.global_id()
    red, green, blue = int(image[i, j, 0]), int(image[i, j, 1]), int(image[i, j, 2])
    out[i, j] = (77 * red + 150 * green + 29 * blue) >> 8


def grey_with_numba(numba):
    """Rows are flattened, so that the distance between pixels is a constant."""

    def run(image, out):
        height, width = out.shape
        rows = image.reshape(height, 3 * width)
        for i in numba.prange(height):
            row, result = rows[i], out[i]
            for j in range(width):
                result[j] = np.uint16(77 * row[3 * j] + 150 * row[3 * j + 1] + 29 * row[3 * j + 2]) >> 8

    return run


GREY = Source(
    "const uchar* image, uchar* out, int height, int width",
    {"i": "height", "j": "width"},
    """
    id at = i * width + j;
    out[at] = (77 * image[3 * at] + 150 * image[3 * at + 1] + 29 * image[3 * at + 2]) >> 8;
    """,
)


def sobel_problem(generator, height, width):
    image, rows = noise(generator, height, width) >> 2, sample(height, 64)
    above, own, below = (
        np.pad(image[np.clip(rows + step, 0, height - 1)], ((0, 0), (1, 1)), "edge").astype(np.int32)
        for step in (-1, 0, 1)
    )
    smooth, change = above + 2 * own + below, below - above
    across, down = smooth[:, 2:] - smooth[:, :-2], change[:, :-2] + 2 * change[:, 1:-1] + change[:, 2:]
    return Problem((image, np.zeros_like(image)), np.minimum(abs(across) + abs(down), 255), 0, rows)


@pk.kernel
def sobel(image, out):
    i, j = pk.global_id()
    height, width = image.shape

    def at(di, dj):
        return int(image[min(max(i + di, 0), height - 1), min(max(j + dj, 0), width - 1)])

    across = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1)
    down = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1)
    out[i, j] = min(abs(across) + abs(down), 255)


def sobel_with_numba(numba):
    """The ends of each row are peeled off by hand, so that the rest is vectorized."""
    whole = np.int16

    @numba.njit(inline="always")
    def edge(above, own, below, left, j, right):
        after = whole(above[right] + 2 * own[right] + below[right])
        before = whole(above[left] + 2 * own[left] + below[left])
        under = whole(below[left] + 2 * below[j] + below[right])
        over = whole(above[left] + 2 * above[j] + above[right])
        return min(whole(abs(whole(after - before)) + abs(whole(under - over))), whole(255))

    def run(image, out):
        height, width = image.shape
        for row in numba.prange(height):
            i = np.int64(row)
            above, own, below = image[max(i - 1, 0)], image[i], image[min(i + 1, height - 1)]
            result = out[i]
            result[0] = edge(above, own, below, 0, 0, 1)
            for j in range(width - 2):
                result[j + 1] = edge(above, own, below, j, j + 1, j + 2)
            result[width - 1] = edge(above, own, below, width - 2, width - 1, width - 1)

    return run


SOBEL = Source(
    "const uchar* image, uchar* out, int height, int width",
    {"i": "height", "j": "width"},
    """
    id own = i * width, above = i ? own - width : own, below = i + 1 < height ? own + width : own;
    id left = j ? j - 1 : j, right = j + 1 < width ? j + 1 : j;
    int across = image[above + right] + 2 * image[own + right] + image[below + right]
               - image[above + left] - 2 * image[own + left] - image[below + left];
    int down = image[below + left] + 2 * image[below + j] + image[below + right]
             - image[above + left] - 2 * image[above + j] - image[above + right];
    out[own + j] = min((int)(abs(across) + abs(down)), 255);
    """,
)

SIZES = {"quick": (37, 67), "small": (240, 320), "cpu": (4000, 6000), "cuda": (6000, 8000)}
CASES = [
    case(rgb_to_grey, grey_problem, grey_with_numba, GREY, **SIZES),
    case(sobel, sobel_problem, sobel_with_numba, SOBEL, **SIZES),
]

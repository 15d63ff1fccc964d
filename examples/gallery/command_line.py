"""What the gallery's programs share: their options, their device, and the writing of a picture."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import polykern as pk


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def run(draw, description, **counts):
    """Save the picture that `draw(device, **counts)` gives, as rows of red, green and blue from 0 to 1.

    Each count is an option, given as its default and its meaning.
    """
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--device", help="a selector, such as cpu or cuda:0 (the best)")
    parser.add_argument("--output", type=Path, default=f"{Path(parser.prog).stem}.png", help="(%(default)s)")
    options = vars(parser.parse_args())
    output = options.pop("output")
    if Image.registered_extensions().get(output.suffix.lower()) not in Image.SAVE:
        parser.error(f"{str(output)!r} must end as a picture's name does, such as in .png or .jpg")
    try:
        device = pk.device(options.pop("device"))
        start = time.perf_counter()
        colours = draw(device, **options)
        print(f"{time.perf_counter() - start:.2f} s on {device.name} ({device.backend}), with any compiling")
        Image.fromarray(np.uint8(255 * np.clip(colours, 0, 1) + 0.5)).save(output)
    except (pk.Error, MemoryError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"wrote {output}")

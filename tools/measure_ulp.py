"""Prints the maths functions' worst errors: `python tools/measure_ulp.py [--exhaustive] [NAME ...]`."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

import polykern as pk

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from maths.accuracy import FUNCTIONS, errors, evaluate, sample_arguments

SAMPLES = {np.float32: 2_000_000, np.float64: 100_000}
ROWS, COLUMNS = 256, 2**14


@pk.kernel
def find_suspects(function: pk.Const, floor_below: float, suspects: Any) -> None:
    """Each work-item keeps, of its share of all float32 numbers, the one that strays most from float64."""
    row, column = pk.global_id()
    worst, suspect = np.float64(0), np.float32(0)
    for step in range(2**32 // (ROWS * COLUMNS)):
        x = pk.bitcast(np.uint32((row * (2**32 // ROWS) + step * COLUMNS) + column), np.float32)
        result, expected = function(x), function(np.float64(x))
        magnitude = max(abs(expected), 1.0 if x < floor_below else 2.0**-126)
        binade = pk.bitcast(pk.bitcast(magnitude, np.uint64) >> 52 << 52, np.float64)
        error = abs(result - expected) / binade
        if not (np.isfinite(result) and np.isfinite(np.float32(expected))):
            agree = result == np.float32(expected) or (np.isnan(result) and np.isnan(expected))
            error = np.float64(0) if agree else np.float64(np.inf)
        if error > worst:
            worst, suspect = error, x
    suspects[row, column] = suspect


def exhaustive_arguments(device: Any, name: str) -> list[Any]:
    """The worst float32 arguments of all. The independent reference then measures these."""
    suspects = np.empty((ROWS, COLUMNS), np.float32)
    floor_below = -2.0 if name == "lgamma" else -math.inf
    spelling = FUNCTIONS[name].spelling
    find_suspects.launch(suspects.shape, spelling, floor_below, suspects, queue=device.default_queue)
    return [suspects.ravel()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--exhaustive", action="store_true", help="try every float32 on unary functions")
    options = parser.parse_args()
    device = pk.device(options.device)
    print("| Function | Bound | float32 | at | float64 | at |\n|---|---|---|---|---|---|")
    exceeded = False
    for name in options.names:
        function = FUNCTIONS[name]
        cells = [f"`{name}`", f"{function.bound:g}"]
        for dtype, count in SAMPLES.items():
            if options.exhaustive and dtype is np.float32 and function.arity == 1:
                arguments = exhaustive_arguments(device, name)
            else:
                arguments = sample_arguments(name, dtype, count)
            found = errors(name, arguments, evaluate(device, function.spelling, *arguments))
            cells += [f"{found.max():.2f}", ", ".join(str(x[found.argmax()]) for x in arguments)]
            exceeded |= found.max() > function.bound
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(exceeded)


if __name__ == "__main__":
    sys.exit(main())

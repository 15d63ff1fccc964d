"""Makes the kernel with tiles of a seed, compares it with NumPy, and shrinks it if it fails."""

import itertools
import time
from typing import NamedTuple

import polykern as pk
from tests.fuzz.search import Keeping
from tests.fuzz.tile_writer import Writer
from tests.language.oracle import define
from tests.tiles.tiling import check

_HEAD = """\
import numpy as np
from ml_dtypes import bfloat16
import polykern as pk
from tests.tiles.tiling import Part, numbers, packed
"""


class TileCase(NamedTuple):
    arrays: dict
    lines: list

    def source(self):
        """It defines `case`: the kernel and its arguments."""
        names, body = ", ".join(self.arrays), "\n".join(self.lines)
        made = "".join(f"{name} = {text}\n" for name, text in self.arrays.items())
        kernel = f"def kernel({names}, n):\n    i = pk.global_id(0)\n{body}"
        return f"{_HEAD}\n{kernel}\n\n{made}case = kernel, {names}, 3\n"

    def script(self, device):
        """A program that shows the case, to run from the repository's root."""
        call = f'compare(pk.device({str(device)!r}), """\n{self.source()}""")'
        return f"import polykern as pk\nfrom tests.fuzz.tile_search import compare\n\n{call}\n"


def compare(device, source):
    """Whether the kernel was too large for the device."""
    kernel, *arguments = define(source, "case")
    try:
        check(device, kernel, 2, *arguments)
    except pk.CompileError as error:
        if "bytes of local memory" not in str(error):
            raise
        return True
    return False


class TileTrial(Keeping):
    """What `search.Trial` is to a kernel without tiles."""

    writer = Writer

    def __init__(self, device, seed, before=lambda case: None):
        self.device, self.seed, self.before = device, seed, before
        self.outcomes = []
        written = Writer(seed)
        self._fails(TileCase(written.arrays, written.lines))

    def _compare(self, case):
        self.outcomes = [compare(self.device, case.source())]

    def shrink(self, seconds):
        """Leaves out statements, from the last to the first."""
        deadline = time.monotonic() + seconds
        for number in reversed(range(len(self.case.lines))):
            if time.monotonic() < deadline:
                self._fails(self.case._replace(lines=_without(self.case.lines, number)))
        return self

    def report(self):
        """The failure, as a script with the error in a comment."""
        text = f"seed {self.seed}\n{type(self.error).__name__}: {self.error}"
        return "".join(f"# {line}\n" for line in text.splitlines()) + self.case.script(self.device)


def _without(lines, number):
    deeper = " " * (len(lines[number]) - len(lines[number].lstrip()) + 1)
    return [*lines[:number], *itertools.dropwhile(lambda line: line.startswith(deeper), lines[number + 1 :])]

"""Which elements of a tile each thread of a team has."""

from __future__ import annotations

import math
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.ir.tiles import Shape
from polykern.language.groups import SUBGROUP_SIZE


class Spread(NamedTuple):
    """Along one axis a thread has, in its `turns`, runs of `run` neighbours, `step` apart, from `first` on.

    It is `number` among the `threads` that share the axis.
    """

    first: ir.Value
    step: int
    turns: int
    number: ir.Value
    threads: int
    run: int = 1
    fills_subgroups: bool = False  # each sub-group lies along this axis

    @property
    def slots(self) -> int:
        return self.turns * self.run

    @property
    def length(self) -> int:
        """What the threads cover together, which may pass the tile's end."""
        return self.slots * self.threads


class Layout(NamedTuple):
    rows: Spread
    columns: Spread

    @property
    def shape(self) -> Shape:
        return self.rows.length, self.columns.length


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def divided(builder: ir.Builder, value: ir.Value, divisor: int) -> list[ir.Value]:
    """The quotient and the remainder."""
    return [builder.binary(op, value, divisor) for op in ("floor_divide", "modulo")]


def grid(
    builder: ir.Builder,
    thread: ir.Value,
    threads: int,
    shape: Shape,
    longest_run: int,
    width: int,
    *,
    in_pairs: bool = False,
) -> Layout:
    """The threads stand in rows of `width`, or of what the tile's shape leaves, and take turns.

    `in_pairs`, neighbouring threads stand one above the other: a GPU then serves two of them with one read.
    """
    rows, columns = shape
    run = min(longest_run, power_of_two(columns), power_of_two(rows * columns // threads // 2 + 1))
    height = min(power_of_two(rows), threads // min(width, power_of_two(-(-columns // run)), threads))
    width = threads // height
    if not (in_pairs or columns % width):  # Runs that pass the tile's end would each need tests.
        run = math.gcd(run, columns // width)
    down, across = divided(builder, thread, width)
    if in_pairs and height > 1 and width < SUBGROUP_SIZE:
        pair, lower = divided(builder, thread, 2)
        down, across = divided(builder, pair, width)
        down = builder.binary("add", builder.binary("mul", down, 2), lower)
    return Layout(
        Spread(down, height, -(-rows // height), down, height),
        Spread(
            builder.binary("mul", across, run),
            width * run,
            -(-columns // (run * width)),
            across,
            width,
            run,
            width >= SUBGROUP_SIZE,
        ),
    )

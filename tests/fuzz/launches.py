"""Launches as plain data, from which the same arguments can be built twice, and written down."""

import functools
import math
from random import Random
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.fuzz.programs import FAR
from tests.fuzz.rare_types import FIELDS
from tests.language.oracle import edge_values

_COLUMNS = (5, 1, 3, 8, 16, 17, 33, 63, 64, 65, 70, 131)
_LOCAL_SIZES = {
    1: [(n,) for n in (8, 1, 2, 3, 5, 16, 24, 31, 32, 33, 48, 64, 65, 100, 128, 288)],
    2: [(2, 8), (1, 7), (3, 5), (4, 1), (8, 8), (2, 33), (16, 4), (5, 16), (3, 32), (7, 2)],
    3: [(2, 2, 4), (1, 1, 9), (2, 3, 5), (3, 1, 16), (4, 4, 4), (2, 5, 1), (2, 2, 17)],
}
_TWINS = {"twin": "out", "bins_twin": "bins", "plane_twin": "plane"}
_WHOLE = ("bins", "bins_twin", "cells", "counter")
_LAYOUTS = ("C", "C", "C", "C", "F", "reversed", "spaced", "broadcast")
_INPUTS = ("x", "y", "m", "idx", "grid")


class Array(NamedTuple):
    """The corner `shape` of an array of the shape `room`."""

    type: str
    shape: tuple
    room: tuple
    layout: str = "C"


class Launch(NamedTuple):
    """`arguments` maps parameters to numbers and `Array`s.

    `sharing` is "same" if twins are one array, and "interleaved" if `x` lies between the elements of `out`.
    """

    size: tuple
    arguments: dict
    seed: int
    sharing: str = ""
    local_size: tuple | None = None

    def build(self):
        """The arguments, and the blocks of memory that the arrays lie in."""
        values, blocks = dict(self.arguments), {}
        for name, array in self.arguments.items():
            if isinstance(array, Array):
                blocks[name], values[name] = self._array(name, array)
        for twin, name in _TWINS.items():
            if self.sharing == "same" and {twin, name} <= blocks.keys():
                values[twin] = values[name]
        if self.sharing == "interleaved" and {"out", "x"} <= blocks.keys() and values["out"].ndim == 1:
            block = blocks["out"] = np.zeros(2 * (len(values["out"]) + len(values["x"])), values["x"].dtype)
            for first, name in enumerate(("out", "x")):
                content, values[name] = values[name], block[first::2][: len(values[name])]
                values[name][:] = content
        return values, blocks

    def _array(self, name, array):
        random = np.random.default_rng([self.seed, *name.encode()])
        count, spacing = math.prod(array.room), 1 + (array.layout == "spaced")
        margin = 3 + spacing * count // min(array.room)  # a row on either side, which nothing may change
        block = _content(name, array.type, count * spacing + 2 * margin, self.size[-1], random)
        flat = block[margin:-margin:spacing][:: -1 if array.layout == "reversed" else 1]
        if name == "order":
            flat[:] = random.permutation(count)
        view = flat.reshape(array.room, order="F" if array.layout == "F" else "C")
        if array.layout == "broadcast" and name in _INPUTS:
            view = np.broadcast_to(view[:1], array.room)
        return block, view[tuple(map(slice, array.shape))]


@functools.cache
def _edge_values(type):
    return edge_values(getattr(np, type))


def _content(name, type, count, width, random):
    if type == "record":
        records = np.zeros(count, np.dtype(list(FIELDS.items()), align=True))
        for field, kind in FIELDS.items():
            records[field] = _content(name, kind, count, width, random)
        return records
    if type.startswith("complex"):
        return _content(name, f"float{int(type[7:]) // 2}", 2 * count, width, random).view(type)
    if type.endswith("float16"):
        with np.errstate(all="ignore"):
            narrow = ml_dtypes.bfloat16 if type == "bfloat16" else type
            return _content(name, "float32", count, width, random).astype(narrow)
    if name == "idx":
        return random.integers(-1, width + 2, count).astype(type)
    values = random.integers(-4 * (type[0] != "u"), 12, count).astype(type)
    if name in _WHOLE:
        return values
    if type.startswith("float"):
        values += random.random(count).astype(type) * (random.random(count) < 0.7)
    edges = random.random(count) < (0, 0.03, 0.3)[random.integers(3)]
    values[edges] = (special := _edge_values(type))[random.integers(len(special), size=edges.sum())]
    return values


def random_launches(program, seed):
    """Launches of one program. They mostly keep their layouts, so that they meet each other's guards."""
    launches, layouts, chooser = [], {}, Random(seed)
    group = chooser.choice(_LOCAL_SIZES[program.rank]) if program.has_groups else None
    for number in range(chooser.randint(1, 3)):
        if number == 0 or chooser.random() < 0.1:
            is_plain, salt = chooser.random() < 0.6, chooser.random()
            layouts = {n: "C" if is_plain else Random(f"{salt}{n}").choice(_LAYOUTS) for n in program.arrays}
            sharing = chooser.choice(["", "", "same", "interleaved"])
        width = chooser.choice(program.widths if program.rank == 1 else program.widths[:14])
        size = (*(chooser.randint(1, 3) for _ in range(program.rank - 1)), width)
        if program.rank > 1 and Random(f"{seed} long").random() < 0.3:  # Gangs may then lie along the first.
            size, layouts = size[::-1], {name: "F" if was == "C" else was for name, was in layouts.items()}
        if group:
            size = tuple(length * chooser.randint(1, 2 + (math.prod(group) < 20)) for length in group)
        columns = chooser.choice(_COLUMNS)
        scalars = {
            "a": chooser.choice([2, 0, 1, 3, 4]),
            "b": chooser.choice([1, -1, 0, 2, -3, 7]),
            "c": FAR // 2,
            "big": chooser.choice([3, -9, 699_999_999, 2**31, -(2**31) - 1, 2**40 + 5, 2**62, -(2**62)]),
            "s": chooser.choice([0.5, -3.0, 0.1, 0.0, 1e300]),
            "t": getattr(np, program.scalar_type)(chooser.choice([2, 0, 127])),
        }
        arrays = {
            name: _roomy(*program.arrays[name], size, columns, layouts[name]) for name in program.arrays
        }
        arguments = {name: (scalars | arrays)[name] for name in program.parameters}
        launches.append(Launch(size, arguments, chooser.randint(0, 999), sharing, group))
    return sorted(launches, key=lambda launch: -launch.size[-1])


def _roomy(type, extents, size, columns, layout):
    named = {"room": 2 * size[-1] + 6, "all": math.prod(size), "order": size[-1], "columns": columns}
    named["all columns"] = named["all"] * columns
    ids = iter(size if extents[0] == "ids" else size[-2::-1])
    shape = tuple(next(ids) if extent == "ids" else named.get(extent, extent) for extent in extents)
    return Array(type, shape, shape, layout)


def knobs(launch):
    """Ways to push a launch towards a fault: a function from a number to a launch, its value, its end."""

    def changed(name, value):
        return launch._replace(arguments=launch.arguments | {name: value})

    def cut(name, axis):
        array = launch.arguments[name]
        return lambda extent: changed(
            name, array._replace(shape=(*array.shape[:axis], extent, *array.shape[axis + 1 :]))
        )

    for name, value in launch.arguments.items():
        if "z" in launch.arguments and name not in ("z", "c"):
            continue
        if name == "c":
            yield functools.partial(changed, name), value, -FAR
        elif isinstance(value, Array) and name != "board":
            yield from (
                (cut(name, axis), extent, launch.seed % 2)
                for axis, extent in enumerate(value.shape)
                if extent > 1
            )
        elif name in ("a", "b"):
            yield from ((functools.partial(changed, name), value, end) for end in (-20, 40))

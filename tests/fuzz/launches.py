"""Launches as plain data, from which the same arguments can be built twice, and written down."""

import functools
import math
from random import Random
from typing import NamedTuple

import numpy as np

from tests.fuzz.programs import FAR
from tests.language.oracle import edge_values

_WIDTHS = (5, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 37, 63, 64, 65, 67, 130)
_LAYOUTS = ("C", "C", "C", "C", "F", "reversed", "spaced", "broadcast")
_INPUTS = ("x", "y", "m", "idx")


class Array(NamedTuple):
    """The corner `shape` of an array of the shape `room`."""

    type: str
    shape: tuple
    room: tuple
    layout: str = "C"


class Launch(NamedTuple):
    """`arguments` maps parameters to numbers and `Array`s.

    `sharing` is "same" if `twin` is `out`, and "interleaved" if `x` lies between the elements of `out`.
    """

    size: tuple
    arguments: dict
    seed: int
    sharing: str = ""

    def build(self):
        """The arguments, and the blocks of memory that the arrays lie in."""
        values, blocks = dict(self.arguments), {}
        for name, array in self.arguments.items():
            if isinstance(array, Array):
                blocks[name], values[name] = self._array(name, array)
        if self.sharing == "same" and {"out", "twin"} <= blocks.keys():
            values["twin"] = values["out"]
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


def _content(name, type, count, width, random):
    if name == "idx":
        return random.integers(-1, width + 2, count).astype(type)
    values = random.integers(-4 * (type[0] != "u"), 12, count).astype(type)
    if type.startswith("float"):
        values += random.random(count).astype(type) * (random.random(count) < 0.7)
    edges = random.random(count) < random.choice([0, 0.03, 0.3])
    values[edges] = random.choice(edge_values(getattr(np, type)), edges.sum())
    return values


def random_launches(program, seed):
    """Launches of one program. They mostly keep their layouts, so that they meet each other's guards."""
    launches, layouts, chooser = [], {}, Random(seed)
    for number in range(chooser.randint(1, 3)):
        if number == 0 or chooser.random() < 0.25:
            is_plain = chooser.random() < 0.5
            layouts = {name: "C" if is_plain else chooser.choice(_LAYOUTS) for name in program.arrays}
        widths = _WIDTHS if program.rank == 1 else _WIDTHS[:14]
        size = (*(chooser.randint(1, 3) for _ in range(program.rank - 1)), chooser.choice(widths))
        scalars = {
            "a": chooser.choice([2, 0, 1, 3, 4]),
            "b": chooser.choice([1, -1, 0, 2, -3, 7]),
            "c": FAR // 2,
            "big": chooser.choice([3, -9, 699_999_999, 2**31, -(2**31) - 1, 2**40 + 5, 2**62, -(2**62)]),
            "s": chooser.choice([0.5, -3.0, 0.1, 0.0, 1e300]),
            "t": getattr(np, program.scalar_type)(chooser.choice([2, 0, 127])),
        }
        arrays = {name: _roomy(*program.arrays[name], size, layouts[name]) for name in program.arrays}
        arguments = {name: (scalars | arrays)[name] for name in program.parameters}
        launches.append(
            Launch(size, arguments, chooser.randint(0, 999), chooser.choice(["", "same", "interleaved"]))
        )
    return launches


def _roomy(type, extents, size, layout):
    named = {"room": 2 * size[-1] + 6, "all": math.prod(size), "order": size[-1]}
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
        elif isinstance(value, Array):
            yield from (
                (cut(name, axis), extent, launch.seed % 2)
                for axis, extent in enumerate(value.shape)
                if extent > 1
            )
        elif name in ("a", "b"):
            yield from ((functools.partial(changed, name), value, end) for end in (-20, 40))

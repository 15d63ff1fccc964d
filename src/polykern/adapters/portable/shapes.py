"""Generated code that gives a launch its shape of group and its grid. Triples here are x, y, z."""

from __future__ import annotations

from polykern.adapters import geometry
from polykern.adapters.fields import Fields
from polykern.adapters.geometry import AXES
from polykern.native.builder import FALSE, I64, Function, Value, constant
from polykern.spec import Word

FEW_THREADS = 16  # fill a CPU's vector
MANY_THREADS = 256  # hide what it costs a CPU to start a group
GROUPS_PER_CORE = 4


def settle(f: Function, entry: Fields, words: Value, *, divide: bool) -> tuple[list[Value], list[Value]]:
    """The threads in a group and the number of groups, worked out only if the global size has changed.

    A foreign kernel with no local size gets a shape that divides its size if `divide` is set, and else groups
    of one, for the driver to gather. Its grid is never split, so this may return `TOO_MANY_GROUPS`.
    """
    size = [f.load(I64, f.offset(words, Word.GLOBAL_SIZE + n, I64)) for n in range(len(AXES))]
    differs = FALSE
    for axis, length in zip(AXES, size, strict=True):
        differs = f.or_(differs, f.compare("ne", length, entry[f"size_{axis}"]))
    with f.if_(differs):
        entry["size_x"] = 0
        for is_foreign in f.if_else(entry.is_set("is_foreign")):
            if is_foreign:
                _settle_foreign(f, entry, size, divide)
            else:
                _settle_compiled(f, entry, geometry.threads(f, entry, words))
        _keep(entry, "size", size)
    return _kept(entry, "shape"), _kept(entry, "grid")


def _keep(entry: Fields, name: str, triple: list[Value]) -> None:
    for axis, value in zip(AXES, triple, strict=True):
        entry[f"{name}_{axis}"] = value


def _kept(entry: Fields, name: str) -> list[Value]:
    return [entry[f"{name}_{axis}"] for axis in AXES]


def _settle_compiled(f: Function, entry: Fields, extent: list[Value]) -> None:
    for on_cpu in f.if_else(f.and_(entry.is_set("is_cpu"), f.not_(entry.is_set("block_x")))):
        shape = _one_of_few(f, entry, extent) if on_cpu else geometry.block(f, entry, entry, extent)
        _keep(entry, "shape", shape)
    _keep(entry, "grid", geometry.grid(f, entry, entry, extent, _kept(entry, "shape")))


def _settle_foreign(f: Function, entry: Fields, size: list[Value], divide: bool) -> None:
    _keep(entry, "shape", [f.intrinsic("umax", threads, 1) for threads in _kept(entry, "block")])
    if divide:
        with f.if_(f.not_(entry.is_set("block_x"))):
            _keep(entry, "shape", geometry.dividing_block(f, entry, entry, size))
    grid = [f.binary("udiv", *pair) for pair in zip(size, _kept(entry, "shape"), strict=True)]
    if divide:
        for blocks, most in zip(grid, _kept(entry, "most_blocks"), strict=True):
            geometry.refuse_if(f, f.compare("ugt", blocks, most))
    _keep(entry, "grid", grid)


def _one_of_few(f: Function, entry: Fields, extent: list[Value]) -> list[Value]:
    """A shape whose sides are 1, `FEW_THREADS` or `MANY_THREADS`: a CPU's driver may compile for each."""
    x, y, z = (f.intrinsic("umin", size, 1 << 20) for size in extent)
    plenty = f.mul(entry["multiprocessors"], GROUPS_PER_CORE * MANY_THREADS)
    is_large = f.compare("uge", f.mul(f.mul(x, y), z), plenty)
    room = f.intrinsic(
        "umin", f.select(is_large, constant(I64, MANY_THREADS), FEW_THREADS), entry["most_threads"]
    )
    shape = []
    for size in extent:
        side, most = constant(I64, 1), f.intrinsic("umin", size, room)
        for step in FEW_THREADS, MANY_THREADS:
            side = f.select(f.compare("uge", most, step), constant(I64, step), side)
        shape.append(side)
        room = f.binary("udiv", room, side)
    return shape

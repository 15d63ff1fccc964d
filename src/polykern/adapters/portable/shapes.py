"""Generated code that gives a launch its shape of group and its grid. Triples here are x, y, z."""

from __future__ import annotations

from polykern.adapters import geometry
from polykern.adapters.fields import Fields
from polykern.adapters.geometry import AXES
from polykern.native.builder import FALSE, I64, Function, Value, constant
from polykern.spec import Word

# A CPU's driver may compile for each shape, so its sides are few. Large ones hide the cost of a group.
SIDES = {16: 0, 256: 4, 4096: 32}  # each with the groups of that size that a core must get
LEAST_WIDTH = 4  # along x. With 1, PoCL may run a work-item twice
WHOLE_SIDES = 8  # along an axis, so that the last group, which runs with masks, matters little


def settle(f: Function, entry: Fields, words: Value) -> tuple[list[Value], list[Value]]:
    """The threads in a group and the number of groups, worked out only if the global size has changed.

    A foreign kernel's shape divides its size, and its grid is never split: this may return `TOO_MANY_GROUPS`.
    """
    size = [f.load(I64, f.offset(words, Word.GLOBAL_SIZE + n, I64)) for n in range(len(AXES))]
    differs = FALSE
    for axis, length in zip(AXES, size, strict=True):
        differs = f.or_(differs, f.compare("ne", length, entry[f"size_{axis}"]))
    with f.if_(differs):
        entry["size_x"] = 0
        for is_foreign in f.if_else(entry.is_set("is_foreign")):
            if is_foreign:
                _settle_foreign(f, entry, size)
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
    with f.if_(entry.is_set("runs_alone")):
        _keep(entry, "shape", [constant(I64, 1)] * len(AXES))


def _settle_foreign(f: Function, entry: Fields, size: list[Value]) -> None:
    _keep(entry, "shape", _kept(entry, "block"))
    with f.if_(f.not_(entry.is_set("block_x"))):
        _keep(entry, "shape", geometry.dividing_block(f, entry, entry, size))
    grid = [f.binary("udiv", *pair) for pair in zip(size, _kept(entry, "shape"), strict=True)]
    for blocks, most in zip(grid, _kept(entry, "most_blocks"), strict=True):
        geometry.refuse_if(f, f.compare("ugt", blocks, most))
    _keep(entry, "grid", grid)


def _one_of_few(f: Function, entry: Fields, extent: list[Value]) -> list[Value]:
    x, y, z = (f.intrinsic("umin", size, 1 << 20) for size in extent)
    share, room = f.binary("udiv", f.mul(f.mul(x, y), z), entry["multiprocessors"]), constant(I64, 1)
    for threads, groups in SIDES.items():
        room = f.select(f.compare("uge", share, threads * groups), constant(I64, threads), room)
    most = f.select(entry.is_set("strides"), constant(I64, geometry.MOST_THREADS), max(SIDES))
    room = f.intrinsic("umin", room, f.intrinsic("umin", most, entry["most_threads"]))
    shape: list[Value] = []
    for size in extent:
        side = constant(I64, 1) if shape else f.intrinsic("umin", room, LEAST_WIDTH)
        for step in SIDES:
            is_long = f.compare("uge", size, step * (WHOLE_SIDES if step > min(SIDES) else 1))
            suits = f.or_(is_long, f.compare("eq", f.and_(size, step - 1), 0))
            side = f.select(f.and_(suits, f.compare("uge", room, step)), constant(I64, step), side)
        shape.append(side)
        room = f.binary("udiv", room, side)
    return shape

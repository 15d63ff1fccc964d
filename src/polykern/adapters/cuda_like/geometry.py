"""Generated code that turns a launch's global size into threads and blocks. Triples here are x, y, z."""

from __future__ import annotations

from polykern.adapters.fields import Fields
from polykern.native.builder import I1, I64, Function, Operand, Value, constant
from polykern.spec import MAX_RANK, Word

AXES = "xyz"

WARP = 32
MOST_THREADS = 256
BLOCKS_PER_MULTIPROCESSOR = 4  # blocks shrink, down to a warp, until there are this many
RESIDENT_BLOCKS = 8  # of the most threads, on one multiprocessor
NARROW_ROW = 128  # a block takes a row of up to this many threads whole
WIDE_ROW = 1024  # from here on, a tile that is two warps wide wastes little
MOST_THREADS_Z = 64


def ceiling(f: Function, count: Value, size: Operand) -> Value:
    """How many of `size` it takes to cover a positive count."""
    return f.add(f.binary("udiv", f.sub(count, 1), size), 1)


def threads(f: Function, program: Fields, words: Value) -> list[Value]:
    """The threads that a launch needs along each axis."""
    sizes = []
    for axis in range(MAX_RANK):
        dimension = f.sub(program["rank"], axis + 1)
        size = f.load(I64, f.offset(words, f.add(dimension, Word.GLOBAL_SIZE), I64))
        sizes.append(f.select(f.compare("sge", dimension, 0), size, 1))
    return [ceiling(f, sizes[0], program["items_per_thread"]), *sizes[1:]]


def block(f: Function, device: Fields, program: Fields, extent: list[Value]) -> list[Value]:
    """The kernel's own shape of block, or else a good one for these threads."""
    shape = [f.variable(I64, program[f"block_{axis}"]) for axis in AXES]
    with f.if_(f.not_(program.is_set("block_x"))):
        for variable, size in zip(
            shape, _choose(f, _budget(f, device, program, extent), extent), strict=True
        ):
            variable.set(size)
    return [variable.get() for variable in shape]


def grid(
    f: Function, device: Fields, program: Fields, extent: list[Value], block: list[Value]
) -> list[Value]:
    """Blocks for all the threads; or, if those loop, no more than the GPU runs at once."""
    counts = [f.variable(I64, ceiling(f, *pair)) for pair in zip(extent, block, strict=True)]
    with f.if_(program.is_set("strides")):
        room = f.mul(device["multiprocessors"], RESIDENT_BLOCKS)
        for count in counts:
            count.set(f.intrinsic("umin", count.get(), room))
            room = f.binary("udiv", room, count.get())
    return [count.get() for count in counts]


def _budget(f: Function, device: Fields, program: Fields, extent: list[Value]) -> Value:
    """The threads in a block: a power of two, and few if the launch would otherwise leave the GPU idle."""
    x, y, z = (f.intrinsic("umin", size, 1 << 20) for size in extent)
    blocks = f.mul(device["multiprocessors"], BLOCKS_PER_MULTIPROCESSOR)
    wanted = f.intrinsic("umax", f.binary("udiv", f.mul(f.mul(x, y), z), blocks), WARP)
    most = f.intrinsic("umin", wanted, f.intrinsic("umin", program["most_threads"], MOST_THREADS))
    return f.binary("lshr", constant(I64, 1 << 63), f.intrinsic("ctlz", most, constant(I1, 0)))


def _choose(f: Function, budget: Value, extent: list[Value]) -> list[Value]:
    """A tile a warp or two wide, since neighbouring rows often share data, or as wide as a narrow row.

    What the other axes are too short to use goes back to x.
    """
    narrow = f.compare("ule", extent[0], f.intrinsic("umin", budget, NARROW_ROW))
    tile = f.select(f.compare("uge", extent[0], WIDE_ROW), constant(I64, 2 * WARP), WARP)
    x = f.select(narrow, extent[0], f.intrinsic("umin", budget, tile))
    y = _even_part(f, extent[1], f.binary("udiv", budget, x))
    z = _even_part(f, extent[2], f.intrinsic("umin", f.binary("udiv", budget, f.mul(x, y)), MOST_THREADS_Z))
    widest = f.intrinsic("umin", f.binary("udiv", budget, f.mul(y, z)), f.add(extent[0], WARP - 1))
    return [f.select(narrow, x, f.intrinsic("umax", x, f.and_(widest, -WARP))), y, z]


def _even_part(f: Function, count: Value, most: Value) -> Value:
    """The size of the fewest equal parts, of at most `most`, that cover a count."""
    size = f.variable(I64, count)
    with f.if_(f.compare("ugt", count, most)):
        size.set(ceiling(f, count, ceiling(f, count, most)))
    return size.get()

"""Generated code that turns a launch's global size into threads and blocks. Triples here are x, y, z.

`device` and `program` are any structures that have the fields read here, as `cuda_like.layout` names them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from polykern.adapters.fields import Fields
from polykern.adapters.statuses import TOO_MANY_GROUPS
from polykern.native.builder import I1, I64, Function, Operand, Value, Variable, constant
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
    return [f.mul(ceiling(f, sizes[0], program["items_per_thread"]), program["team"]), *sizes[1:]]


def block(
    f: Function,
    device: Fields,
    program: Fields,
    extent: list[Value],
    spread: Operand = BLOCKS_PER_MULTIPROCESSOR,
) -> list[Value]:
    """The kernel's own shape of block, or else a good one that gives each multiprocessor `spread` blocks."""
    shape = [f.variable(I64, program[f"block_{axis}"]) for axis in AXES]
    with f.if_(f.not_(program.is_set("block_x"))):
        for variable, size in zip(
            shape, _choose(f, _budget(f, device, program, extent, spread), extent), strict=True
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


@contextmanager
def parts(
    f: Function, device: Fields, grid: list[Value], status: Variable, words: Value
) -> Iterator[tuple[list[Value], list[Value]]]:
    """Loop over parts of the grid that are within the device's limits, until one fails.

    Gives each part's first block, which it also puts in the words, and its number of blocks.
    """
    done, origin, part = f.block(), [], []
    with ExitStack() as loops:
        for axis, blocks in zip(AXES, grid, strict=True):
            most = device[f"most_blocks_{axis}"]
            origin.append(loops.enter_context(f.for_range(0, blocks, most)))
            part.append(f.intrinsic("smin", f.sub(blocks, origin[-1]), most))
        for number, first in enumerate(origin, Word.GROUP_ORIGIN):
            f.store(first, f.offset(words, number, I64))
        yield origin, part
        f.jump_if(f.compare("ne", status.get(), 0), done, likely=False)
    f.start(done)


def _budget(f: Function, device: Fields, program: Fields, extent: list[Value], spread: Operand) -> Value:
    """The threads in a block: a power of two, and few if the launch would otherwise leave the GPU idle."""
    x, y, z = (f.intrinsic("umin", size, 1 << 20) for size in extent)
    blocks = f.mul(device["multiprocessors"], spread)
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


def dividing_block(f: Function, device: Fields, kernel: Fields, size: list[Value]) -> list[Value]:
    """The widest block that divides the size, once y and z have what keeps the grid within its limits."""
    most = kernel["most_threads"]
    budget = f.intrinsic("umin", most, MOST_THREADS)
    least_y = _divisor_from(f, size[1], ceiling(f, size[1], device["most_blocks_y"]), most)
    least_z = _divisor_from(f, size[2], ceiling(f, size[2], device["most_blocks_z"]), most)

    def room(*taken: Value) -> Value:
        return f.binary("udiv", budget, f.mul(*taken))

    x = _divisor_up_to(f, size[0], f.intrinsic("umax", room(least_y, least_z), 1))
    y = _divisor_up_to(f, size[1], f.intrinsic("umax", room(x, least_z), least_y))
    z = _divisor_up_to(
        f, size[2], f.intrinsic("umax", f.intrinsic("umin", room(x, y), MOST_THREADS_Z), least_z)
    )
    too_deep = f.compare("ugt", z, MOST_THREADS_Z)
    refuse_if(f, f.or_(too_deep, f.compare("ugt", f.mul(f.mul(x, y), z), most)))
    return [x, y, z]


def _divisor_from(f: Function, count: Value, least: Value, most: Value) -> Value:
    divisor = f.variable(I64, least)
    with f.loop() as loop:
        refuse_if(f, f.compare("ugt", divisor.get(), most))
        f.jump_if(f.compare("eq", f.binary("urem", count, divisor.get()), 0), loop.exit)
        divisor.set(f.add(divisor.get(), 1))
    return divisor.get()


def _divisor_up_to(f: Function, count: Value, most: Value) -> Value:
    """The greatest divisor; of whole warps, if there is one."""
    most = f.intrinsic("umin", most, count)
    in_warps = f.and_(f.compare("eq", f.and_(count, WARP - 1), 0), f.compare("uge", most, WARP))
    step = f.select(in_warps, constant(I64, WARP), 1)
    divisor = f.variable(I64, f.and_(most, f.mul(step, -1)))
    with f.loop() as loop:
        f.jump_if(f.compare("eq", f.binary("urem", count, divisor.get()), 0), loop.exit)
        divisor.set(f.sub(divisor.get(), step))
    return divisor.get()


def refuse_if(f: Function, condition: Value) -> None:
    """Return from the submit function, since no grid can hold the launch."""
    with f.if_(condition, likely=False):
        f.ret(TOO_MANY_GROUPS)

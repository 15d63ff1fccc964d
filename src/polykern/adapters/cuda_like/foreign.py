"""The generated submit function of foreign kernels.

Such a kernel tests no size and knows no origin, so its blocks divide the launch exactly and its grid is never
split. The driver is given the address of each parameter, and lays them out as the image says.
"""

from __future__ import annotations

from polykern.adapters.cuda_like.geometry import AXES, MOST_THREADS, MOST_THREADS_Z, WARP, ceiling
from polykern.adapters.cuda_like.layout import TOO_MANY_GROUPS, TOO_MUCH_LOCAL_MEMORY, Device, Foreign
from polykern.adapters.cuda_like.submit import in_context
from polykern.adapters.fields import Fields
from polykern.native.builder import FALSE, I32, I64, PTR, Function, Module, Value, constant
from polykern.spec import MAX_WORDS, Word


def generate() -> Module:
    module = Module()
    f = module.function("submit", I32, [PTR, PTR, PTR])
    kernel, (stream, words) = Fields(f, Foreign, f.parameters[0]), f.parameters[1:]
    device = Fields(f, Device, kernel["device"])
    size = [f.load(I64, f.offset(words, Word.GLOBAL_SIZE + n, I64)) for n in range(len(AXES))]
    changed = FALSE
    for axis, length in zip(AXES, size, strict=True):
        changed = f.or_(changed, f.compare("ne", length, kernel[f"size_{axis}"]))
    with f.if_(changed):
        _shape(f, device, kernel, size)

    local_bytes = f.select(
        kernel.is_set("local_word"), f.load(I64, f.offset(words, kernel["local_word"], I64)), 0
    )
    with f.if_(f.compare("ugt", local_bytes, kernel["most_local_bytes"]), likely=False):
        f.ret(TOO_MUCH_LOCAL_MEMORY)
    parameters = f.allocate(PTR, MAX_WORDS)
    with f.for_range(0, kernel["count"]) as index:
        word = f.load(I64, f.offset(kernel["parameters"], index, I64))
        f.store(f.offset(words, word, I64), f.offset(parameters, index, PTR))
    sizes = [kernel[f"{name}_{axis}"] for name in ("grid", "block") for axis in AXES]
    numbers = [f.resize(number, I32, signed=False) for number in (*sizes, local_bytes)]
    with in_context(f, device) as status:
        # The cooperative entry point has no last parameter, and ignores it.
        arguments = kernel["function"], *numbers, stream, parameters, constant(PTR, 0)
        status.set(f.call(kernel["launch"], I32, *arguments))
    f.ret(status.get())
    return module


def _shape(f: Function, device: Fields, kernel: Fields, size: list[Value]) -> None:
    """Work out the block and the grid for a size, and keep them for the next launch of that size."""
    kernel["size_x"] = 0
    with f.if_(f.not_(kernel.is_set("is_fixed"))):
        for axis, threads in zip(AXES, _choose(f, device, kernel, size), strict=True):
            kernel[f"block_{axis}"] = threads
    for axis, length in zip(AXES, size, strict=True):
        kernel[f"grid_{axis}"] = blocks = f.binary("udiv", length, kernel[f"block_{axis}"])
        _refuse_if(f, f.compare("ugt", blocks, device[f"most_blocks_{axis}"]))
    for axis, length in zip(AXES, size, strict=True):
        kernel[f"size_{axis}"] = length


def _choose(f: Function, device: Fields, kernel: Fields, size: list[Value]) -> list[Value]:
    """A block that is as wide as can be, once y and z have what keeps the grid within its limits."""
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
    _refuse_if(f, f.or_(too_deep, f.compare("ugt", f.mul(f.mul(x, y), z), most)))
    return [x, y, z]


def _divisor_from(f: Function, count: Value, least: Value, most: Value) -> Value:
    divisor = f.variable(I64, least)
    with f.loop() as loop:
        _refuse_if(f, f.compare("ugt", divisor.get(), most))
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


def _refuse_if(f: Function, condition: Value) -> None:
    with f.if_(condition, likely=False):
        f.ret(TOO_MANY_GROUPS)

"""The generated submit function of foreign kernels.

Such a kernel tests no size and knows no origin, so its blocks divide the launch exactly and its grid is never
split. The driver is given the address of each parameter, and lays them out as the image says.
"""

from __future__ import annotations

from polykern.adapters.cuda_like.api import Api
from polykern.adapters.cuda_like.layout import Device, Foreign
from polykern.adapters.cuda_like.submit import in_context
from polykern.adapters.fields import Fields
from polykern.adapters.geometry import AXES, dividing_block, refuse_if
from polykern.adapters.statuses import TOO_MUCH_LOCAL_MEMORY
from polykern.native.builder import FALSE, I32, I64, PTR, Function, Module, Value, constant
from polykern.spec import MAX_WORDS, Word


def generate(api: Api) -> Module:
    module = Module()
    f = module.function("submit", I32, [PTR, PTR, PTR])
    kernel, (stream, words) = Fields(f, Foreign, f.parameters[0]), f.parameters[1:]
    device = Fields(f, Device, kernel["device"])
    size = [f.load(I64, f.offset(words, Word.GLOBAL_SIZE + n, I64)) for n in range(len(AXES))]
    changed = FALSE
    for axis, length in zip(AXES, size, strict=True):
        changed = f.or_(changed, f.compare("ne", length, kernel[f"size_{axis}"]))
    with f.if_(changed):
        for length in size if api.most_threads_along_axis else ():
            refuse_if(f, f.compare("ugt", length, api.most_threads_along_axis or 0))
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
    with in_context(f, api, device) as status:
        # The cooperative entry point has no last parameter, and ignores it.
        arguments = kernel["function"], *numbers, stream, parameters, constant(PTR, 0)
        status.set(f.call(kernel["launch"], I32, *arguments))
    f.ret(status.get())
    return module


def _shape(f: Function, device: Fields, kernel: Fields, size: list[Value]) -> None:
    """Work out the block and the grid for a size, and keep them for the next launch of that size."""
    kernel["size_x"] = 0
    with f.if_(f.not_(kernel.is_set("is_fixed"))):
        for axis, threads in zip(AXES, dividing_block(f, device, kernel, size), strict=True):
            kernel[f"block_{axis}"] = threads
    for axis, length in zip(AXES, size, strict=True):
        kernel[f"grid_{axis}"] = blocks = f.binary("udiv", length, kernel[f"block_{axis}"])
        refuse_if(f, f.compare("ugt", blocks, device[f"most_blocks_{axis}"]))
    for axis, length in zip(AXES, size, strict=True):
        kernel[f"size_{axis}"] = length

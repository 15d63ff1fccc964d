"""The generated submit function, and the one that records a launch.

Each keeps the GIL, so no other thread can come between a kernel's arguments and its launch.
"""

from __future__ import annotations

from polykern.adapters import geometry
from polykern.adapters.fields import Fields
from polykern.adapters.opencl import polling
from polykern.adapters.opencl.api import CL
from polykern.adapters.opencl.layout import SLOTS, TWIN_BITS, TWIN_FACTOR, Commands, Device, Kernel
from polykern.adapters.portable import arguments, shapes
from polykern.adapters.portable.entry import Entry
from polykern.adapters.statuses import TOO_MUCH_LOCAL_MEMORY
from polykern.compiler.signature import ArrayWords
from polykern.native.builder import I32, I64, PTR, Function, Module, Value, Variable, constant
from polykern.spec import MAX_WORDS, OPAQUE_OFFSET_BITS, Passing

_NULL = constant(PTR, 0)
_NO_EVENTS = constant(I32, 0), _NULL, _NULL


def generate() -> Module:
    module = Module()
    _Submit(module.function("submit", I32, [PTR, PTR, PTR])).write()
    polling.define(module)
    return module


def generate_recording() -> Module:
    module = Module()
    _Record(module.function("record", I32, [PTR, PTR, PTR])).write()
    f = module.function("replay", I32, [PTR, PTR, PTR])
    commands, queue = Fields(f, Commands, f.parameters[0]), f.variable(PTR, f.parameters[1])
    Fields(f, Device, commands["device"])["refused"] = 0
    f.ret(f.call(commands["enqueue"], I32, constant(I32, 1), queue.address, commands["handle"], *_NO_EVENTS))
    return module


class _Submit:
    def __init__(self, f: Function) -> None:
        self.f = f
        state, self.queue, self.words = f.parameters
        self.entry, self.kernel = Fields(f, Entry, state), Fields(f, Kernel, state)
        self.device = Fields(f, Device, self.kernel["device"])
        self.status = f.variable(I32, 0)
        self.parts, self.part_count = f.allocate(PTR, MAX_WORDS), f.variable(I64, 0)  # sub-buffers to release

    def write(self) -> None:
        f, entry, device = self.f, self.entry, self.device
        shape, grid = shapes.settle(f, entry, self.words)
        done, at_argument = f.block(), f.variable(I64, -1)
        with f.if_(f.compare("sge", self.kernel["most_local_bytes"], 0), likely=False):
            self.check_local_memory(done)
        with geometry.parts(f, entry, grid, self.status, self.words) as (origin, part):
            with arguments.changed(f, entry, self.words, device["epoch"]) as (index, parameter):
                self.set_argument(f.resize(index, I32, signed=False), parameter)
                with f.if_(self.failed(), likely=False):
                    at_argument.set(index)
                    f.jump(done)
            self.enqueue(shape, origin, part)
        f.start(done)
        with f.for_range(0, self.part_count.get()) as index:
            f.call(device["release_buffer"], I32, f.load(PTR, f.offset(self.parts, index, PTR)))
        with f.if_(self.failed(), likely=False):
            device["refused"], device["refused_index"] = self.kernel.base, at_argument.get()
        f.ret(self.status.get())

    def failed(self) -> Value:
        return self.f.compare("ne", self.status.get(), 0)

    def word(self, index: Value) -> Value:
        return self.f.load(I64, self.f.offset(self.words, index, I64))

    def check_local_memory(self, refused: str) -> None:
        """Some drivers abort the process when a launch asks for too much."""
        f, total = self.f, arguments.local_bytes(self.f, self.entry, self.words)
        with f.if_(f.compare("ugt", total, self.kernel["most_local_bytes"])):
            self.status.set(TOO_MUCH_LOCAL_MEMORY)
            f.jump(refused)

    def set_argument(self, index: Value, parameter: Fields) -> None:
        f, device, handle, value = self.f, self.device, self.kernel["handle"], parameter["value"]
        size, source = f.variable(I64, parameter["nbytes"]), f.variable(PTR, parameter["bytes"])
        pointer, local, by_value, done = (f.block() for _ in range(4))
        cases = {Passing.POINTER: pointer, Passing.TABLE: pointer, Passing.LOCAL_MEMORY: local}
        f.switch(parameter["passing"], {int(passing): block for passing, block in cases.items()}, by_value)

        f.start(pointer)
        buffer = f.variable(PTR, 0)
        source.set(buffer.address)
        with f.if_(arguments.is_opaque(f, value)):
            self.find_buffer(buffer, parameter)
            f.jump_if(self.failed(), done, likely=False)
            f.jump(by_value)
        f.jump_if(f.not_(f.and_(device.is_set("set_address"), f.compare("ne", value, 0))), by_value)
        place = f.binary("lshr", f.mul(value, TWIN_FACTOR), 64 - TWIN_BITS)
        twin = f.offset(device["twins"], f.mul(place, 2), I64)
        source.set(f.offset(twin, 1, I64))
        f.jump_if(f.compare("eq", f.load(I64, twin), value), by_value)
        self.status.set(f.call(device["set_address"], I32, handle, index, f.cast("inttoptr", value, PTR)))
        f.jump(done)

        f.start(local)
        size.set(f.intrinsic("umax", value, 1))
        source.set(_NULL)

        f.start(by_value)
        self.status.set(f.call(device["set_value"], I32, handle, index, size.get(), source.get()))
        f.start(done)

    def find_buffer(self, buffer: Variable, parameter: Fields) -> None:
        """A word's buffer. A foreign kernel takes no offset, so it gets a sub-buffer over its array."""
        f, value = self.f, parameter["value"]
        slot = f.and_(f.binary("lshr", value, OPAQUE_OFFSET_BITS), SLOTS - 1)
        buffer.set(whole := f.load(PTR, f.offset(self.device["buffers"], slot, PTR)))
        offset = f.and_(value, (1 << OPAQUE_OFFSET_BITS) - 1)
        with f.if_(f.compare("ne", offset, 0), likely=False):
            nbytes = f.sub(self.word(f.add(parameter["word"], ArrayWords.at(0, 0).high)), value)
            with f.if_(f.compare("sgt", nbytes, 0)):
                region = self.triple([offset, nbytes])
                how = constant(I64, 0), constant(I32, CL.BUFFER_CREATE_TYPE_REGION), region
                buffer.set(f.call(self.device["create_part"], PTR, whole, *how, self.status.address))
                with f.if_(f.not_(self.failed())):
                    f.store(buffer.get(), f.offset(self.parts, self.part_count.get(), PTR))
                    self.part_count.set(f.add(self.part_count.get(), 1))
            parameter["value"] = -1  # The next launch sets it again.

    def triple(self, sizes: list[Value]) -> Value:
        block = self.f.allocate(I64, len(sizes))
        for index, size in enumerate(sizes):
            self.f.store(size, self.f.offset(block, index, I64))
        return block

    def enqueue(self, shape: list[Value], origin: list[Value], part: list[Value]) -> None:
        """A CPU's driver chooses a foreign kernel's groups itself. NVIDIA's would double a launch's cost."""
        f, entry = self.f, self.entry
        is_free = f.and_(entry.is_set("is_foreign"), f.not_(entry.is_set("block_x")))
        is_free = f.and_(is_free, entry.is_set("is_cpu"))
        local = f.select(is_free, _NULL, self.triple(shape))
        rank = f.resize(entry["rank"], I32, signed=False)
        offsets, sizes = (self.triple(list(map(f.mul, blocks, shape))) for blocks in (origin, part))
        is_first = f.compare("eq", f.or_(f.or_(origin[0], origin[1]), origin[2]), 0)
        ranges = f.select(is_first, _NULL, offsets), sizes, local
        self.status.set(self.launch(self.kernel["handle"], rank, *ranges))

    def launch(self, *kernel_and_ranges: Value) -> Value:
        return self.f.call(self.device["enqueue"], I32, self.queue, *kernel_and_ranges, *_NO_EVENTS)


class _Record(_Submit):
    """Its queue is a `Commands`, in which each launch follows the last."""

    def launch(self, *kernel_and_ranges: Value) -> Value:
        f, commands, point = self.f, Fields(self.f, Commands, self.queue), self.f.variable(I32, 0)
        after = commands["has_last"], f.select(commands.is_set("has_last"), commands.address("last"), _NULL)
        head = commands["handle"], _NULL, _NULL
        status = f.call(commands["add"], I32, *head, *kernel_and_ranges, *after, point.address, _NULL)
        commands["has_last"], commands["last"] = 1, point.get()
        return status

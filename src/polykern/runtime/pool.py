"""Pooled memory. A block remembers the streams that use it, so it can be handed out again at once."""

from __future__ import annotations

import gc
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from polykern.errors import ArgumentValueError, Error, OutOfMemoryError
from polykern.spec import Feature, MemoryKind

if TYPE_CHECKING:
    from polykern.adapters.interface import Memory
    from polykern.runtime.devices import OpenDevice
    from polykern.runtime.streams import Stream

_MOST_HOST_BYTES = 512 << 20
_KINDS = {kind.name.lower(): kind for kind in MemoryKind}


def memory_kind(memory: str) -> MemoryKind:
    if not isinstance(memory, str) or memory not in _KINDS:
        raise ArgumentValueError(f"memory must be one of {', '.join(map(repr, _KINDS))}, not {memory!r}")
    return _KINDS[memory]


class MemoryStats(NamedTuple):
    """One kind of a device's memory. Sizes are as the pool rounds them."""

    used_bytes: int  # by living arrays
    pooled_bytes: int  # kept for the next ones
    peak_bytes: int  # the most that those two have come to
    allocations: int  # requests that went to the driver
    reuses: int  # requests that the pool met


class Block:
    """An allocation, and the queued work that later work on it must follow."""

    __slots__ = (
        "address", "exposed", "kind", "memory", "opened", "reached_by", "reusable", "size", "users", "writer",
        "written_by",
    )  # fmt: skip

    def __init__(self, opened: OpenDevice, kind: MemoryKind, memory: Memory, size: int) -> None:
        self.opened = opened
        is_reached = kind is not MemoryKind.HOST or opened.device.info.reaches_host_memory
        self.reached_by = opened if is_reached else None  # the device whose kernels can use it in place
        self.kind = kind
        self.memory = memory
        self.size = size
        self.address = opened.context.word(memory, 0)
        self.exposed = False  # another library can reach it, so its commands stay out of backlogs
        self.reusable = True  # false once a stream that we cannot follow may be using it
        self.writer: Stream | None = None
        self.written_by = 0  # the number, in the writer's stream, of the launch that its values came from
        self.users: tuple[Stream, ...] = ()  # the writer, and those that have read it since


class Claim:
    """Returns a block to its pool when the last array over it goes."""

    __slots__ = ("block", "pool")

    block: Block  # `Pool.take` sets both, sparing every allocation a call
    pool: Pool

    def __del__(self) -> None:
        try:
            pool, block = self.pool, self.block
        except AttributeError:  # Ctrl-C came before they were set.
            return
        if not pool.opened.abandoned:
            pool.give_back(block)


class Loan:
    """Keeps another library's array alive while arrays over it, or their queued work, remain."""

    __slots__ = ("block", "owner")

    def __init__(self, block: Block, owner: object) -> None:
        self.block = block
        self.owner = owner

    def __del__(self) -> None:
        for stream in self.block.users:
            stream.hold_for_queued_work(self.owner)


@lru_cache(maxsize=1024)
def _size_class(nbytes: int) -> int:
    """Sizes are rounded up by at most an eighth, and at most 2 MiB."""
    step = min(max(1 << nbytes.bit_length() >> 4, 512), 2 << 20)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """The unused blocks of one kind on one device. Finalizers call it, so it takes no lock."""

    def __init__(self, opened: OpenDevice, kind: MemoryKind) -> None:
        self.opened = opened
        self.kind = kind
        self.unused_bytes = self.held_bytes = self.peak_bytes = self.allocations = self.reuses = 0
        self.limit = opened.device.info.memory_bytes // 4
        if opened.is_host or kind is MemoryKind.HOST:
            self.limit = min(self.limit, _MOST_HOST_BYTES)
        self._unused: dict[int, list[Block]] = {}
        self._condemned: list[Block] = []  # to be freed, whose work could not be waited for

    def stats(self) -> MemoryStats:
        unused = self.unused_bytes
        return MemoryStats(self.held_bytes - unused, unused, self.peak_bytes, self.allocations, self.reuses)

    def take(self, nbytes: int) -> Claim:
        size = _size_class(nbytes)
        try:
            block = self._unused[size].pop()
        except LookupError:
            block = None
        if block is None:
            block = Block(self.opened, self.kind, self._allocate(size), size)
            self.allocations += 1
            self.held_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        else:
            self.unused_bytes -= size
            self.reuses += 1
            block.written_by, block.exposed = 0, False
        claim = Claim()
        claim.pool, claim.block = self, block
        return claim

    def give_back(self, block: Block) -> None:
        size = block.size
        if self.opened.is_host:  # A backlog keeps its arrays, so the work on this one is done.
            block.users, block.writer = (), None
        if self.unused_bytes + size > self.limit or not block.reusable:
            if size > self.limit or not block.reusable:
                with suppress(Error):
                    self._free(block)
                return
            with suppress(Error):
                self.shrink(self.limit - size)
        self.unused_bytes += size
        try:
            self._unused[size].append(block)
        except KeyError:
            self._unused.setdefault(size, []).append(block)

    def shrink(self, nbytes: int) -> None:
        """Free unused blocks until no more than this many bytes are left."""
        with suppress(IndexError):
            while True:
                self._free(self._condemned.pop())
        for blocks in list(self._unused.values()):
            with suppress(IndexError):
                while self.unused_bytes > nbytes:
                    block = blocks.pop(0)
                    self.unused_bytes -= block.size
                    self._free(block)

    def _free(self, block: Block) -> None:
        try:
            for stream in block.users:
                stream.drain()
        except BaseException:
            self._condemned.append(block)
            raise
        self.held_bytes -= block.size
        self.opened.context.free(block.memory, self.kind)

    def _allocate(self, size: int) -> Memory:
        device = self.opened.device
        if self.kind is MemoryKind.SHARED and Feature.SHARED_MEMORY not in device.info.features:
            raise ArgumentValueError(f"{device} has no shared memory")
        if size >= 2**62:
            raise OutOfMemoryError(f"{device} cannot allocate {size:,} bytes")
        with suppress(OutOfMemoryError):
            return self.opened.context.allocate(size, self.kind)
        gc.collect()
        for stream in self.opened.streams.all():
            if stream.backlog:
                with suppress(Error):  # A callback cannot wait for its own queue.
                    stream.flush()
            if stream.held:
                stream.drain()
        self.opened.release_memory()
        try:
            return self.opened.context.allocate(size, self.kind)
        except OutOfMemoryError as error:
            held = f"polykern's arrays hold {self.held_bytes:,} bytes of {self.kind.name.lower()} memory"
            raise OutOfMemoryError(f"{error}; on {device}, {held}") from None

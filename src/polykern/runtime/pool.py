"""Pooled memory. A block remembers the streams that use it, so it can be handed out again at once."""

from __future__ import annotations

import gc
from contextlib import suppress
from typing import TYPE_CHECKING

from polykern.errors import Error, OutOfMemoryError
from polykern.spec import MemoryKind

if TYPE_CHECKING:
    from polykern.adapters.interface import Memory
    from polykern.runtime.devices import OpenDevice
    from polykern.runtime.streams import Stream

_MOST_HOST_BYTES = 512 << 20


class Block:
    """An allocation, and the queued work that later work on it must follow."""

    __slots__ = ("kind", "memory", "opened", "reusable", "size", "users", "writer", "written_by")

    def __init__(self, opened: OpenDevice, kind: MemoryKind, memory: Memory, size: int) -> None:
        self.opened = opened
        self.kind = kind
        self.memory = memory
        self.size = size
        self.reusable = True  # false once a stream that we cannot follow may be using it
        self.writer: Stream | None = None
        self.written_by = 0  # the number, in the writer's stream, of the launch that its values came from
        self.users: tuple[Stream, ...] = ()  # the writer, and those that have read it since


class Claim:
    """Returns a block to its pool when the last array over it goes."""

    __slots__ = ("block", "pool")

    def __init__(self, pool: Pool, block: Block) -> None:
        self.pool = pool
        self.block = block

    def __del__(self) -> None:
        if not self.pool.opened.abandoned:
            self.pool.give_back(self.block)


class Loan:
    """Keeps another library's array alive while arrays over it, or their queued work, remain."""

    __slots__ = ("block", "owner")

    def __init__(self, block: Block, owner: object) -> None:
        self.block = block
        self.owner = owner

    def __del__(self) -> None:
        if not self.block.opened.abandoned:
            with suppress(Error):
                for stream in self.block.users:
                    stream.hold(self.owner, stream.end())


def _size_class(nbytes: int) -> int:
    """Sizes are rounded up by at most an eighth, and at most 2 MiB."""
    step = min(max(1 << nbytes.bit_length() >> 4, 512), 2 << 20)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """The unused blocks of one kind on one device. Finalizers call it, so it takes no lock."""

    def __init__(self, opened: OpenDevice, kind: MemoryKind) -> None:
        self.opened = opened
        self.kind = kind
        self.unused_bytes = 0
        self.limit = opened.device.info.memory_bytes // 4
        if opened.is_host or kind is MemoryKind.HOST:
            self.limit = min(self.limit, _MOST_HOST_BYTES)
        self._unused: dict[int, list[Block]] = {}

    def take(self, nbytes: int) -> Claim:
        size = _size_class(nbytes)
        try:
            block = self._unused[size].pop()
        except LookupError:
            return Claim(self, Block(self.opened, self.kind, self._allocate(size), size))
        self.unused_bytes -= size
        block.written_by = 0
        return Claim(self, block)

    def give_back(self, block: Block) -> None:
        if self.unused_bytes + block.size > self.limit or not block.reusable:
            with suppress(Error):
                if block.size > self.limit or not block.reusable:
                    self._free(block)
                    return
                self.shrink(self.limit - block.size)
        self.unused_bytes += block.size
        self._unused.setdefault(block.size, []).append(block)

    def shrink(self, nbytes: int) -> None:
        """Free unused blocks until no more than this many bytes are left."""
        for blocks in list(self._unused.values()):
            with suppress(IndexError):
                while self.unused_bytes > nbytes:
                    block = blocks.pop(0)
                    self.unused_bytes -= block.size
                    self._free(block)

    def _free(self, block: Block) -> None:
        for stream in block.users:
            stream.drain()
        self.opened.context.free(block.memory, self.kind)

    def _allocate(self, size: int) -> Memory:
        if size >= 2**62:
            raise OutOfMemoryError(f"{self.opened.device} cannot allocate {size:,} bytes")
        with suppress(OutOfMemoryError):
            return self.opened.context.allocate(size, self.kind)
        gc.collect()
        for stream in self.opened.streams.all():
            if stream.held:
                stream.drain()
        self.opened.release_memory()
        return self.opened.context.allocate(size, self.kind)

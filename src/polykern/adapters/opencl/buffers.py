"""Plain buffers as words, and any allocation as a `cl_mem` for other libraries.

A buffer has no address, so it gets a slot in a table, and its bytes are the words `OPAQUE + (slot << 40) +
offset`. The runtime's tests of overlap and alignment hold for those as they do for addresses.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import weakref
from contextlib import suppress
from ctypes import c_size_t, c_uint64
from functools import partial

from polykern.adapters.fields import immortal
from polykern.adapters.interface import Imported
from polykern.adapters.opencl.api import CL
from polykern.adapters.opencl.hardware import Hardware
from polykern.adapters.opencl.layout import SLOTS, TWIN_BITS, TWIN_FACTOR, Device
from polykern.errors import ArgumentValueError, Error, OutOfMemoryError
from polykern.spec import OPAQUE, OPAQUE_OFFSET_BITS


def is_opaque(word: int) -> bool:
    return OPAQUE <= word < 2 * OPAQUE


_Twin = c_uint64 * 2


def _twin_place(address: int) -> int:
    return address * TWIN_FACTOR % 2**64 >> (64 - TWIN_BITS)


class Allocation:
    """`buffer` is its `cl_mem`; one that has an address gets that only when it is wanted."""

    __slots__ = ("__weakref__", "buffer", "nbytes", "parts", "word")

    def __init__(self, word: int, nbytes: int, buffer: int = 0) -> None:
        self.word = word
        self.nbytes = nbytes
        self.buffer = buffer
        self.parts: dict[int, int] = {}  # sub-buffers that went out, by offset


class Buffers:
    """Finalizers call it, so it takes no lock."""

    def __init__(self, hardware: Hardware, context: int, device: Device) -> None:
        self._driver = hardware.driver
        self._alignment = hardware.info.opaque_alignment
        self._context = context
        self._device = device
        self._table = immortal((c_uint64 * SLOTS).from_buffer(mmap.mmap(-1, 8 * SLOTS, mmap.MAP_PRIVATE)))
        device.buffers = ctypes.addressof(self._table)
        self._twins = immortal((_Twin * (1 << TWIN_BITS))())
        device.twins = ctypes.addressof(self._twins)
        self._slots, self._free_slots = itertools.count(1), list[int]()
        self.by_word: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()
        self._by_buffer: weakref.WeakValueDictionary[int, Allocation] = weakref.WeakValueDictionary()

    def add(self, buffer: int, nbytes: int) -> Allocation:
        """Give a buffer a slot. The reference to it is now this object's."""
        try:
            slot = self._free_slots.pop()
        except IndexError:
            slot = next(self._slots)
        if slot >= SLOTS:
            self._driver.call("clReleaseMemObject", buffer)
            raise OutOfMemoryError(f"an OpenCL device can have at most {SLOTS - 1:,} buffers at once")
        self._table[slot] = buffer
        allocation = Allocation(OPAQUE + (slot << OPAQUE_OFFSET_BITS), nbytes, buffer)
        self.by_word[allocation.word] = self._by_buffer[buffer] = allocation
        return allocation

    def add_twin(self, address: int) -> None:
        """Have launches pass a buffer over the allocation at an address, until another takes its place."""
        self._twins[_twin_place(address)] = _Twin(address, self.locate(address, 0)[0])

    def release(self, word: int, buffer: int, parts: dict[int, int]) -> None:
        """Release all the `cl_mem` of an allocation."""
        self._device.epoch += 1
        self.by_word.pop(word, None)
        self._by_buffer.pop(buffer, None)
        if is_opaque(word):
            self._table[slot := (word - OPAQUE) >> OPAQUE_OFFSET_BITS] = 0
            self._free_slots.append(slot)
        elif self._twins[_twin_place(word)][0] == word:
            self._twins[_twin_place(word)] = _Twin()
        for handle in filter(None, (*parts.values(), buffer)):
            self._driver.call("clReleaseMemObject", handle, slow=True)

    def locate(self, start: int, offset: int) -> tuple[int, int]:
        """The `cl_mem` that holds a byte, which is so many after a word, and its offset there."""
        if is_opaque(word := start + offset):
            slot, offset = divmod(word - OPAQUE, 1 << OPAQUE_OFFSET_BITS)
            return self._table[slot], offset
        allocation = self._holding(word, start)
        if allocation is None:
            raise ArgumentValueError("that array is not in memory of this OpenCL device")
        if not allocation.buffer:
            flags = CL.MEM_READ_WRITE | CL.MEM_USE_HOST_PTR
            over = self._driver.create(
                "clCreateBuffer", self._context, flags, allocation.nbytes, allocation.word
            )
            if allocation.buffer:  # Another thread has made one meanwhile.
                self._driver.call("clReleaseMemObject", over)
            else:
                allocation.buffer, self._by_buffer[over] = over, allocation
        return allocation.buffer, word - allocation.word

    def _holding(self, word: int, start: int) -> Allocation | None:
        """The allocation that has a word. `start` is a guess at its first, which spares a search."""
        if is_opaque(word):
            start = word >> OPAQUE_OFFSET_BITS << OPAQUE_OFFSET_BITS
        if found := self.by_word.get(start):
            return found
        known = filter(None, (reference() for reference in self.by_word.valuerefs()))
        return next((each for each in known if 0 <= word - each.word < each.nbytes), None)

    def part(self, start: int, offset: int) -> int:
        """A `cl_mem` that starts at such a byte."""
        allocation = self._holding(start + offset, start)
        buffer, offset = self.locate(start, offset)
        if not offset or not allocation:
            return buffer
        if offset % self._alignment:
            raise ArgumentValueError(
                f"this view starts {offset} bytes into its buffer, and OpenCL has a handle only at multiples "
                f"of {self._alignment}: use .copy() of it, or the whole array's handle with an offset"
            )
        if offset not in allocation.parts:
            region = (c_size_t * 2)(offset, allocation.nbytes - offset)
            part = self._driver.create("clCreateSubBuffer", buffer, 0, CL.BUFFER_CREATE_TYPE_REGION, region)
            if allocation.parts.setdefault(offset, part) != part:
                self._driver.call("clReleaseMemObject", part)
        return allocation.parts[offset]

    def borrow(self, handle: int) -> Imported:
        """Another library's buffer. Sub-buffers stand as their parent, so those that overlap are seen to."""
        number = partial(self._driver.number, "clGetMemObjectInfo")
        if number(handle, CL.MEM_TYPE) != CL.MEM_OBJECT_BUFFER:
            raise ArgumentValueError("that OpenCL memory object is an image or a pipe, not a buffer")
        whole = number(handle, CL.MEM_ASSOCIATED_MEMOBJECT)
        # Intel's CPU runtime names a parent that is no object for a buffer over SVM.
        if not whole or self._driver.result("clGetMemObjectInfo", whole, CL.MEM_SIZE, 0, None, None):
            whole = handle
        if (allocation := self._by_buffer.get(whole)) is None:
            self._driver.call("clRetainMemObject", whole)
            allocation = self.add(whole, number(whole, CL.MEM_SIZE))
            weakref.finalize(
                allocation, self._give_back, allocation.word, whole, allocation.parts
            ).atexit = False
        word = allocation.word + (number(handle, CL.MEM_OFFSET) if whole != handle else 0)
        writable = not number(handle, CL.MEM_FLAGS) & CL.MEM_READ_ONLY
        return Imported(word, number(handle, CL.MEM_SIZE), writable, allocation)

    def _give_back(self, word: int, buffer: int, parts: dict[int, int]) -> None:
        with suppress(Error):  # in a forked child
            self.release(word, buffer, parts)

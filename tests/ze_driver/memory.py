"""USM. As on Intel's GPUs, device memory is at the top of the address space, out of the host's reach."""

import bisect
import ctypes
import mmap
from operator import attrgetter

from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import Extension, Result
from ze_driver.state import Context, Used, demand, put, settings, typed

DEVICE_BITS = 0xFF << 56
_NO_RESERVE = 0x4000
_SOILED_BYTES = 1 << 20
_RELAXED = {
    s.RelaxedAllocationLimitsExpDesc.STYPE: Extension.RELAXED_ALLOCATION_LIMITS_EXP,
    s.RelaxedAllocationLimitsExtDesc.STYPE: Extension.RELAXED_ALLOCATION_LIMITS_EXT,
}

_libc = ctypes.PyDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_start = attrgetter("address")
allocations = []  # by address


class Allocation(Used):
    def __init__(self, context, kind, real, size):
        super().__init__()
        self.context, self.kind, self.size, self.is_freed = context, kind, size, False
        self.address = real | DEVICE_BITS * (kind in ("device", "variable"))
        bisect.insort(allocations, self, key=_start)

    def remove(self):
        self.demand_idle()
        self.is_freed = True
        del allocations[bisect.bisect_left(allocations, self.address, key=_start)]


def real(address):
    return address & ~DEVICE_BITS


def holding(address):
    index = bisect.bisect_right(allocations, address, key=_start)
    found = allocations[index - 1] if index else None
    return found if found and address < found.address + found.size else None


def spanned(context, address, size):
    """The allocation that holds some bytes; none for the host's own memory."""
    found = holding(address)
    demand(found or not address & DEVICE_BITS, f"{address:#x} is not allocated")
    demand(not found or address + size <= found.address + found.size, "the bytes run past their allocation")
    demand(not found or found.context is context, "the memory is of another context")
    return found


def _allocate(context, kind, extension, size, alignment, result):
    demand(alignment <= mmap.PAGESIZE, "the alignment is too large")
    relaxed = extension and s.RelaxedAllocationLimitsExpDesc.from_address(extension)
    demand(not relaxed or _RELAXED.get(relaxed.stype) in settings.extensions, "there is no such extension")
    if size > (settings.memory_bytes if relaxed and relaxed.flags else settings.most_allocated):
        return Result.ERROR_UNSUPPORTED_SIZE
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
    start = _libc.mmap(None, ctypes.c_size_t(size), access, flags, -1, ctypes.c_size_t(0))
    ctypes.memset(start, 0xA5, min(size, _SOILED_BYTES))
    put(result, Allocation(context, kind, start, size).address)


def zeMemAllocDevice(context, description, size, alignment, device, result):
    extension = typed(s.DeviceMemAllocDesc, description).pNext
    return _allocate(Context.having(context, device), "device", extension, size, alignment, result)


def zeMemAllocHost(context, description, size, alignment, result):
    extension = typed(s.HostMemAllocDesc, description).pNext
    return _allocate(Context.of(context), "host", extension, size, alignment, result)


def zeMemAllocShared(context, description, on_host, size, alignment, device, result):
    typed(s.HostMemAllocDesc, on_host)
    extension = typed(s.DeviceMemAllocDesc, description).pNext
    return _allocate(Context.having(context, device), "shared", extension, size, alignment, result)


def zeContextMakeMemoryResident(context, device, address, size):
    """Only now is it known whether there is room."""
    demand(spanned(owner := Context.having(context, device), address, size), "the memory is not USM")
    if sum(a.size for a in allocations if a.kind == "device" and a.context is owner) > settings.memory_bytes:
        return Result.ERROR_OUT_OF_DEVICE_MEMORY


def zeMemFree(context, address):
    found = spanned(Context.of(context), address, 1)
    demand(found and found.address == address and found.kind != "variable", "no allocation starts there")
    found.remove()
    _libc.munmap(ctypes.c_void_p(real(address)), ctypes.c_size_t(found.size))

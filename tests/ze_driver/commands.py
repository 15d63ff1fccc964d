"""Command lists, their commands, and events."""

import contextlib
import ctypes
import math
import time
from ctypes import byref, c_size_t, c_uint32

from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import Result, Ze
from polykern.spec import Passing
from ze_driver import discovery, memory, modules, opencl
from ze_driver.state import Context, Object, demand, handles, live, put, settings, typed

GARBAGE = 0xDEAD << 48  # in a timestamp's bits that are not valid


class CommandList(Object):
    pass


class RegularList(CommandList):
    is_closed = False


class ImmediateList(CommandList):
    issued = known = 0  # the number of commands, and of those that the application knows to be done
    end = None

    def follows(self):
        """For each list, the commands that are done when this one's are."""
        self.after = {other: number for other, number in self.after.items() if other.known < number}
        return self.after | {self: self.issued}

    def marker(self):
        self.end = self.end or opencl.Marker(self.queue)
        return self.end


class EventPool(Object):
    pass


class Event(Object):
    marker, is_signalled = None, False


@contextlib.contextmanager
def held_up(handle):
    """For tests: a list gets no further until the block ends."""
    gate = ctypes.c_void_p(opencl.create("clCreateUserEvent", opencl.context()))
    _append(
        handle, (0, 0, 0), (), lambda q: opencl.call("clEnqueueBarrierWithWaitList", q, 1, byref(gate), 0)
    )
    try:
        yield
    finally:
        opencl.call("clSetUserEventStatus", gate, 0)


def _learn(done):
    """Tell the application that commands are done. Only then does it see the timestamps that they wrote."""
    for commands, number in done.items():
        commands.known = max(commands.known, number)
        while commands.stamps and commands.stamps[0][0] <= number:
            _, address, marker, offset = commands.stamps.pop(0)
            ticks = marker.nanoseconds() * settings.ticks_per_second // 10**9 + offset
            put(memory.real(address), ticks % (1 << settings.timestamp_bits) | GARBAGE)


def _append(handle, events, used=(), enqueue=lambda queue: None):
    commands, (signal, count, awaited) = CommandList.of(handle), events
    if isinstance(commands, RegularList):
        demand(
            not commands.is_closed and not signal and not count, "the list is closed, or would need resets"
        )
        commands.used += used
        commands.stages[-1].append(enqueue)
        return
    awaited, signalled = list(map(Event.of, handles(awaited, count))), signal and Event.of(signal)
    for event in filter(None, (signalled, *awaited)):
        demand(event.pool.context is commands.context, "the event is of another context")
    demand(not signalled or not (signalled.marker or signalled.is_signalled), "the event has not been reset")
    for event in awaited:
        demand(event.marker or event.is_signalled, "nothing will signal the event, so the list would hang")
        demand(event.wait, "the event's scope makes no other list's writes visible")
        if event.marker:
            opencl.call("clEnqueueBarrierWithWaitList", commands.queue, 1, byref(event.marker.event), None)
            for other, number in event.after.items():
                commands.after[other] = max(number, commands.after.get(other, 0))
    enqueue(commands.queue)
    opencl.call("clFlush", commands.queue)
    commands.issued, commands.end = commands.issued + 1, None
    for each in filter(None, (commands, signalled, *awaited, *used)):
        each.uses[commands] = commands.issued
    if signalled:
        signalled.marker, signalled.after = commands.marker(), commands.follows()


def zeCommandListCreateImmediate(context, device, address, result):
    description = typed(s.CommandQueueDesc, address)
    demand(description.ordinal == discovery.COMPUTE_ORDINAL and not description.index, "no such engine")
    demand(description.flags & Ze.COMMAND_QUEUE_FLAG_IN_ORDER, "the commands would run in any order")
    demand(description.mode == Ze.COMMAND_QUEUE_MODE_ASYNCHRONOUS, "each command might block")
    owner = Context.having(context, device)
    queue = opencl.create(
        "clCreateCommandQueue", opencl.context(), opencl.device(), opencl.QUEUE_PROFILING_ENABLE
    )
    ImmediateList(result, context=owner, device=device, queue=queue, after={}, stamps=[])


def zeCommandListGetDeviceHandle(commands, result):
    put(result, CommandList.of(commands).device)


def zeCommandListReset(commands):
    CommandList.of(commands).demand_idle()


def zeCommandListDestroy(handle):
    (commands := CommandList.of(handle)).destroy()
    if isinstance(commands, ImmediateList):
        commands.end = None
        opencl.call("clReleaseCommandQueue", commands.queue)


def zeCommandListCreate(context, device, address, result):
    description = typed(s.CommandListDesc, address)
    demand(description.commandQueueGroupOrdinal == discovery.COMPUTE_ORDINAL, "no such engine")
    RegularList(result, context=Context.having(context, device), device=device, used=[], stages=[[]])


def zeCommandListClose(commands):
    RegularList.of(commands).is_closed = True


def zeCommandListImmediateAppendCommandListsExp(handle, count, lists, *events):
    """Between two barriers, the commands run backwards."""
    commands, (regular,) = ImmediateList.of(handle), map(RegularList.of, handles(lists, count))
    demand(
        regular.is_closed and regular.context is commands.context, "the list is open, or of another context"
    )
    regular.demand_idle()
    for each in regular.used:
        is_gone = each.is_freed if isinstance(each, memory.Allocation) else each.handle not in live
        demand(not is_gone, f"the list's {type(each).__name__} is gone")
    steps = [step for stage in regular.stages for step in reversed(stage)]
    _append(handle, events, [regular, *regular.used], lambda queue: [step(queue) for step in steps])


def zeCommandListHostSynchronize(handle, timeout):
    commands = ImmediateList.of(handle)
    demand(not timeout, "Ctrl-C could not interrupt the wait")
    if commands.known < commands.issued and not commands.marker().is_done():
        return Result.NOT_READY
    _learn(commands.follows())


def zeCommandListAppendBarrier(commands, *events):
    _append(commands, events)
    if isinstance(regular := live[commands], RegularList):
        regular.stages.append([])


def zeCommandListAppendWriteGlobalTimestamp(handle, address, *events):
    commands = CommandList.of(handle)
    allocation = memory.spanned(commands.context, address, 8)
    demand(allocation and not address % 8, "the device cannot write there")
    _append(handle, events, [allocation])
    commands.stamps.append((commands.issued, address, commands.marker(), settings.clock_offset))


def zeCommandListAppendMemoryCopy(commands, target, source, size, *events):
    demand(size and abs(target - source) >= size, "the bytes are none, or overlap")
    used = [memory.spanned(CommandList.of(commands).context, end, size) for end in (target, source)]
    ends = memory.real(target), memory.real(source)
    _append(commands, events, used, lambda q: opencl.call("clEnqueueMemcpyINTEL", q, 0, *ends, size, 0, 0, 0))


def zeCommandListAppendMemoryPrefetch(commands, address, size):
    allocation = memory.spanned(CommandList.of(commands).context, address, size)
    demand(allocation and allocation.kind == "shared", "the memory is not shared")
    _append(commands, (0, 0, 0), [allocation])


def _triple(address):
    return tuple((c_uint32 * 3).from_address(address))


def zeCommandListAppendLaunchKernel(commands, handle, counts, *events):
    kernel, grid, context = modules.Kernel.of(handle), _triple(counts), CommandList.of(commands).context
    demand(kernel.module.context is context, "the kernel is of another context")
    demand(kernel.group and len(kernel.arguments) == len(kernel.slots), "the group or an argument is not set")
    demand(all(0 < count <= settings.most_groups for count in grid), f"there cannot be {grid} groups")
    local_bytes = kernel.local_bytes + sum(a for a in kernel.arguments.values() if isinstance(a, int))
    demand(local_bytes <= settings.local_bytes, f"a group cannot have {local_bytes} bytes")
    used = [a for a in kernel.arguments.values() if isinstance(a, memory.Allocation)]
    for allocation in used:
        demand(not allocation.is_freed, "an argument's memory was freed after it was set")
        demand(allocation.context is context, "an argument is of another context")
        demand(allocation.size <= 4 << 30 or modules.STATELESS in kernel.module.flags, "offsets have 32 bits")
    sizes = (
        (c_size_t * 3)(*map(math.prod, zip(grid, kernel.group, strict=True))),
        (c_size_t * 3)(*kernel.group),
    )
    settled = dict(kernel.settings)

    def enqueue(queue):
        for index, (setter, *value) in settled.items():
            opencl.call(setter, kernel.kernel, index, *value)
        opencl.call("clEnqueueNDRangeKernel", queue, kernel.kernel, 3, None, *sizes, 0, None, None)

    _append(commands, events, [*used, kernel, kernel.module], enqueue)


def zeCommandListAppendLaunchCooperativeKernel(commands, kernel, counts, *events):
    """The groups do not really run at once."""
    demand(settings.cooperative, "the engine has no cooperative launch")
    most = modules.most_cooperating(modules.Kernel.of(kernel))
    demand(math.prod(_triple(counts)) <= most, "the groups cannot all run at once")
    zeCommandListAppendLaunchKernel(commands, kernel, counts, *events)


def zeCommandListAppendLaunchKernelWithArguments(commands, kernel, counts, group, values, extension, *events):
    demand(settings.api_version >= Ze.API_VERSION_1_14 and not extension, "the driver has no such thing")
    modules.zeKernelSetGroupSize(kernel, *_triple(group))
    slots = modules.Kernel.of(kernel).slots
    for index, (slot, value) in enumerate(zip(slots, handles(values, len(slots)), strict=True)):
        is_local = slot.passing is Passing.LOCAL_MEMORY
        given = (ctypes.c_size_t.from_address(value).value, 0) if is_local else (slot.nbytes, value)
        modules.zeKernelSetArgumentValue(kernel, index, *given)
    zeCommandListAppendLaunchKernel(commands, kernel, counts, *events)


def zeEventPoolCreate(context, address, count, devices, result):
    description, owner = typed(s.EventPoolDesc, address), Context.having(context, *handles(devices, count))
    EventPool(result, context=owner, flags=description.flags, count=description.count, taken=set())


def zeEventPoolDestroy(handle):
    demand(not EventPool.of(handle).taken, "its events must be destroyed first")
    EventPool.of(handle).destroy()


def zeEventCreate(handle, address, result):
    pool, description = EventPool.of(handle), typed(s.EventDesc, address)
    demand(description.index < pool.count and description.index not in pool.taken, "the index is not free")
    pool.taken.add(description.index)
    Event(result, pool=pool, index=description.index, signal=description.signal, wait=description.wait)


def zeEventDestroy(handle):
    (event := Event.of(handle)).destroy()
    event.pool.taken.remove(event.index)


def _on_host(handle):
    event = Event.of(handle)
    demand(event.pool.flags & Ze.EVENT_POOL_FLAG_HOST_VISIBLE, "the host cannot see the event")
    return event


def zeEventQueryStatus(handle):
    event = _on_host(handle)
    demand(event.signal & Ze.EVENT_SCOPE_FLAG_HOST, "the event's scope shows the host no writes")
    if event.marker and event.marker.is_done():
        _learn(event.after)
        event.marker, event.is_signalled = None, True
    return 0 if event.is_signalled else Result.NOT_READY


def zeEventHostSynchronize(event, timeout):
    demand(timeout <= 10**8, "Ctrl-C would have to wait")
    end = time.monotonic_ns() + timeout
    while (status := zeEventQueryStatus(event)) and time.monotonic_ns() < end:
        pass
    return status


def zeEventHostSignal(handle):
    _on_host(handle).is_signalled = True


def zeEventHostReset(handle):
    (event := _on_host(handle)).demand_idle()
    event.marker, event.is_signalled = None, False

"""The adapter's operations. A queue is an immediate in-order command list, and memory is USM."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from ctypes import addressof, c_int64, c_size_t, c_void_p, create_string_buffer
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from polykern.adapters import statuses
from polykern.adapters.fields import immortal
from polykern.adapters.groups import check_demand
from polykern.adapters.interface import (
    Adapter,
    Context,
    DeviceInfo,
    Image,
    Imported,
    Memory,
    Place,
    Submitter,
)
from polykern.adapters.level_zero import devices
from polykern.adapters.level_zero import structures as s
from polykern.adapters.level_zero.api import APPEND_LISTS, LAUNCH_WITH_ARGUMENTS, Extension, Result, Ze
from polykern.adapters.level_zero.events import Events
from polykern.adapters.level_zero.layout import TOO_MANY_AT_ONCE, Kernel, Shared
from polykern.adapters.level_zero.loader import Loader
from polykern.adapters.level_zero.modules import Modules
from polykern.adapters.portable import entry
from polykern.adapters.slots import Slot
from polykern.compiler.plan import Plan
from polykern.errors import ArgumentValueError
from polykern.native import routines
from polykern.native.builder import Module
from polykern.spec import DeviceType, MemoryKind

if TYPE_CHECKING:
    from polykern.adapters.recordings import Command, Recording

_ALIGNMENT = 64
_NO_EVENTS = None, 0, None
_RELAXED_LIMITS = {
    Extension.RELAXED_ALLOCATION_LIMITS_EXP: s.RelaxedAllocationLimitsExpDesc(
        flags=Ze.RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE
    ),
    Extension.RELAXED_ALLOCATION_LIMITS_EXT: s.RelaxedAllocationLimitsExtDesc(
        flags=Ze.RELAXED_ALLOCATION_LIMITS_EXT_FLAG_MAX_SIZE
    ),
}
_ANY_MEMORY = (
    Ze.KERNEL_INDIRECT_ACCESS_FLAG_HOST
    | Ze.KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
    | Ze.KERNEL_INDIRECT_ACCESS_FLAG_SHARED
)


def _generate() -> Module:
    from polykern.adapters.level_zero import submit

    return submit.generate()


def _word(address: int | None) -> int:
    """Words have a sign, and Intel's GPUs put their memory at the top of the address space."""
    return c_int64(address or 0).value


class _Owned:
    """What goes when a module does."""

    def __init__(self) -> None:
        self.kernels: list[int] = []
        self.tables: list[Memory] = []
        self.states: list[object] = []


class LevelZeroContext(Context):
    """A context of our own, for one device. It is never destroyed."""

    def __init__(self, loader: Loader, device: devices.Device) -> None:
        self._loader, self._device = loader, device
        self.native = loader.create(
            "zeContextCreateEx", device.driver.handle, s.ContextDesc(), 1, c_void_p(device.handle)
        )
        self._events = Events(loader, device, self.native)
        self._modules = Modules(loader, device, self.native)
        self._owned: dict[int, _Owned] = {}
        addresses, is_recent = loader.addresses, device.driver.api_version >= Ze.API_VERSION_1_14
        self._shared = shared = immortal(
            Shared(
                is_usable=True,
                launch_with_arguments=addresses.get(LAUNCH_WITH_ARGUMENTS) if is_recent else None,
                launch=addresses["zeCommandListAppendLaunchKernel"],
                launch_cooperative=addresses["zeCommandListAppendLaunchCooperativeKernel"],
                count_cooperative=addresses["zeKernelSuggestMaxCooperativeGroupCount"],
                set_argument=addresses["zeKernelSetArgumentValue"],
                set_group_size=addresses["zeKernelSetGroupSize"],
            )
        )
        os.register_at_fork(after_in_child=lambda: setattr(shared, "is_usable", False))
        self._submit = routines.load("level_zero", _generate, ["submit"])["submit"]

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        loader, device, address = self._loader, self._device, c_void_p()
        size, extension = min(max(nbytes, 1), 1 << 60), None
        if size > device.properties.maxMemAllocSize:  # which is 4 GiB on many GPUs with far more
            offered = [wish for name, wish in _RELAXED_LIMITS.items() if name in device.driver.extensions]
            extension = addressof(offered[0]) if offered else None
        there, here = s.DeviceMemAllocDesc(pNext=extension), s.HostMemAllocDesc(pNext=extension)
        symbol, arguments = {
            MemoryKind.DEVICE: ("zeMemAllocDevice", (there, size, _ALIGNMENT, device.handle)),
            MemoryKind.HOST: ("zeMemAllocHost", (here, size, _ALIGNMENT)),
            MemoryKind.SHARED: (
                "zeMemAllocShared",
                (there, s.HostMemAllocDesc(), size, _ALIGNMENT, device.handle),
            ),
        }[kind]
        status = loader.status(symbol, self.native, *arguments, address)
        # A driver may promise more than it has. Better to learn that now than in some launch.
        if kind is MemoryKind.DEVICE and not status:
            status = loader.status("zeContextMakeMemoryResident", self.native, device.handle, address, size)
            if status:
                loader.status("zeMemFree", self.native, address)
        if status:
            raise loader.error(status, f"cannot allocate {nbytes:,} bytes of {kind.name.lower()} memory")
        return Memory(_word(address.value), None if kind is MemoryKind.DEVICE else address.value)

    def free(self, memory: Memory, kind: MemoryKind) -> None:
        """This and the other releases fail only once the device is lost, and the object with it."""
        self._shared.epoch += 1
        self._loader.status("zeMemFree", self.native, memory.handle)

    def import_memory(self, handle: int) -> Imported:
        return Imported(_word(handle))

    def export_memory(self, memory: Memory, offset: int, exact: bool) -> tuple[int, int]:
        return self.word(memory, offset) % 2**64, 0

    def copy(self, queue: int, destination: Place, source: Place, nbytes: int) -> None:
        if destination.memory is None or source.memory is None:
            self.wait(queue)  # or the driver might, with the GIL and deaf to Ctrl-C
        if nbytes:
            ends = destination.address, source.address
            self._loader.call("zeCommandListAppendMemoryCopy", queue, *ends, nbytes, *_NO_EVENTS)

    def prefetch(self, queue: int, place: Place, nbytes: int, to_host: bool) -> None:
        if not to_host:  # Level Zero has no way to ask for that.
            self._loader.call("zeCommandListAppendMemoryPrefetch", queue, place.address, nbytes)

    def load(self, image: Image) -> int:
        self._owned[module := self._modules.load(image)] = _Owned()
        return module

    def prepare(self, program: int, plan: Plan) -> Submitter:
        loader, device, owned = self._loader, self._device, self._owned[program]
        handle = loader.create("zeKernelCreate", program, s.KernelDesc(pKernelName=plan.entry.encode()))
        try:
            properties = loader.filled("zeKernelGetProperties", handle, s.KernelProperties())
            if plan.call:
                self._check_foreign(plan, properties)
                loader.call("zeKernelSetIndirectAccess", handle, _ANY_MEMORY)  # A struct may hold addresses.
            state = Kernel(
                handle=handle,
                device=addressof(self._shared),
                is_cooperative=bool(plan.call and plan.call.cooperative),
                most_local_bytes=max(device.info.local_memory_bytes - properties.localMemSize, 0),
            )
            kept = entry.describe(state.entry, plan, self._limits(properties), self._table(plan, owned))
        except BaseException:
            loader.status("zeKernelDestroy", handle)
            raise
        parameters = (entry.Parameter * state.entry.count).from_address(state.entry.parameters)
        values = (c_void_p * len(parameters))(*(parameter.bytes for parameter in parameters))
        state.values = addressof(values)
        owned.kernels.append(handle)
        owned.states += state, kept, values
        return Submitter(self._submit, addressof(state))

    def _check_foreign(self, plan: Plan, properties: s.KernelProperties) -> None:
        """Against what the driver tells, which is all that is known of a native binary."""
        assert plan.call
        demanded = properties.requiredGroupSizeX, properties.requiredGroupSizeY, properties.requiredGroupSizeZ
        check_demand(plan.kernel_name, plan.local_size, demanded)
        if plan.call.cooperative and not self._device.is_cooperative:
            raise ArgumentValueError(f"{self._device.info.name} has no cooperative launch")

    def _limits(self, properties: s.KernelProperties) -> entry.Limits:
        info, compute = self._device.info, self._device.compute
        most_threads = properties.maxSubgroupSize * properties.maxNumSubgroups or info.max_local_size
        return entry.Limits(
            info.compute_units,
            info.type is DeviceType.CPU,
            min(most_threads, info.max_local_size),
            (compute.maxGroupSizeX, compute.maxGroupSizeY, compute.maxGroupSizeZ),
            (compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ),
        )

    @cached_property
    def _uploads(self) -> int:
        return self.make_queue()

    def _table(self, plan: Plan, owned: _Owned) -> int:
        if not plan.table:
            return 0
        content = create_string_buffer(base64.b64decode(plan.table))
        owned.tables.append(table := self.allocate(len(content), MemoryKind.DEVICE))
        owned.states.append(content)
        self.copy(self._uploads, Place(table, 0), Place(None, addressof(content)), len(content))
        self.wait(self._uploads)
        owned.states.remove(content)
        return table.handle

    def kernels(self, program: int) -> Mapping[str, Sequence[Slot]]:
        return self._modules.kernels(program)

    def variable(self, program: int, name: str) -> tuple[Memory, int | None] | None:
        size, address = c_size_t(), c_void_p()
        status = self._loader.status("zeModuleGetGlobalPointer", program, name.encode(), size, address)
        if status in (Result.ERROR_INVALID_GLOBAL_NAME, Result.ERROR_INVALID_ARGUMENT):
            return None
        if status:
            raise self._loader.error(status, "zeModuleGetGlobalPointer failed")
        return Memory(_word(address.value), None), size.value

    def binary(self, program: int) -> bytes:
        return self._modules.binary(program)

    def record_commands(self, queue: int, commands: Sequence[Command]) -> Recording | None:
        """Early drivers misordered such lists, and some refuse cooperative launches among others."""
        from polykern.adapters.level_zero.recordings import CommandLists

        is_plain = all(c.plan and not (c.plan.call and c.plan.call.cooperative) for c in commands)
        is_able = (
            self._device.driver.api_version >= Ze.API_VERSION_1_14 and APPEND_LISTS in self._loader.addresses
        )
        if len(commands) < 2 or not is_plain or not is_able:
            return None
        recording = CommandLists(self._loader, self._events, self._shared, commands)
        try:
            if status := recording.fill(self._device, self.native):
                raise self.error(status)
        except BaseException:
            recording.release()
            raise
        return recording

    def release_program(self, program: int) -> None:
        owned = self._owned.pop(program)
        for kernel in owned.kernels:
            self._loader.status("zeKernelDestroy", kernel)
        for table in owned.tables:
            self.free(table, MemoryKind.DEVICE)
        self._shared.epoch += 1  # Its variables were memory too.
        self._loader.status("zeModuleDestroy", program)

    def error(self, status: int) -> Exception:
        compute = self._device.compute
        if status == statuses.TOO_MUCH_LOCAL_MEMORY:
            return statuses.too_much_local_memory(compute.maxSharedLocalMemory)
        refusals = {
            statuses.TOO_MANY_GROUPS: "the launch needs too many groups: the device allows "
            f"{compute.maxGroupCountX, compute.maxGroupCountY, compute.maxGroupCountZ}",
            TOO_MANY_AT_ONCE: "the cooperative launch has more groups than the device can run at once",
        }
        if status in refusals:
            return ArgumentValueError(refusals[status])
        return self._loader.error(status, "the launch failed")

    def make_queue(self) -> int:
        wanted = s.CommandQueueDesc(
            ordinal=self._device.ordinal,
            flags=Ze.COMMAND_QUEUE_FLAG_IN_ORDER,
            mode=Ze.COMMAND_QUEUE_MODE_ASYNCHRONOUS,
        )
        queue = self._loader.create("zeCommandListCreateImmediate", self.native, self._device.handle, wanted)
        # That check of the validation layer takes a new immediate list for closed, and a reset one for open.
        if os.environ.get("ZE_ENABLE_HANDLE_LIFETIME") == "1":
            self._loader.call("zeCommandListReset", queue)
        return queue

    def release_queue(self, queue: int) -> None:
        self._loader.status("zeCommandListDestroy", queue)

    def record(self, queue: int, timed: bool) -> int:
        return self._events.record(queue, timed)

    def release_event(self, event: int) -> None:
        self._events.release(event)

    def is_done(self, event: int) -> bool:
        return self._events.is_done(event)

    def seconds_between(self, start: int, end: int) -> float:
        return self._events.seconds_between(start, end)

    def order_after(self, queue: int, event: int) -> None:
        self._events.order_after(queue, event)

    def wait(self, queue: int) -> None:
        self._loader.wait("zeCommandListHostSynchronize", queue, 0)

    def wait_event(self, event: int) -> None:
        self._loader.wait("zeEventQueryStatus", event)


class LevelZeroAdapter(Adapter):
    """Devices are in the loader's order, which follows `ZE_AFFINITY_MASK`."""

    @cached_property
    def _loader(self) -> Loader:
        return Loader()

    @cached_property
    def _found(self) -> tuple[list[devices.Device], list[str]]:
        return devices.find(self._loader)

    def devices(self) -> Sequence[DeviceInfo]:
        return [device.info for device in self._found[0]]

    def admit(self, kind: Literal["queue", "event", "memory"], handle: int, index: int | None) -> int:
        if not handle:
            raise ArgumentValueError(f"Level Zero has no default {kind}, so its handle cannot be null")
        return index or 0

    def problems(self) -> Sequence[str]:
        return self._found[1]

    def open(self, index: int) -> Context:
        return LevelZeroContext(self._loader, self._found[0][index])

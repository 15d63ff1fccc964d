"""The operations of an open device."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, byref, c_void_p
from functools import partial
from typing import NamedTuple

from polykern.adapters.compilers import Compiler
from polykern.adapters.fields import immortal
from polykern.adapters.groups import check_demand, too_large
from polykern.adapters.interface import Context, Image, Imported, Memory, Place, Submitter
from polykern.adapters.opencl import signatures
from polykern.adapters.opencl.api import CL, Status
from polykern.adapters.opencl.binaries import Kernels
from polykern.adapters.opencl.buffers import Buffers
from polykern.adapters.opencl.building import Builder
from polykern.adapters.opencl.driver import error_of, name_of
from polykern.adapters.opencl.events import Events
from polykern.adapters.opencl.hardware import Hardware, Scheme
from polykern.adapters.opencl.layout import Device, Kernel
from polykern.adapters.opencl.memory import Allocator
from polykern.adapters.portable.entry import Limits, describe
from polykern.adapters.recordings import Command, Recording
from polykern.adapters.slots import Slot
from polykern.adapters.statuses import TOO_MUCH_LOCAL_MEMORY, too_much_local_memory
from polykern.compiler.plan import Plan
from polykern.errors import ArgumentTypeError, ArgumentValueError, BinaryError, CompileError
from polykern.native import routines
from polykern.native.builder import Module
from polykern.spec import MemoryKind, Passing

_SET_ADDRESS = {Scheme.USM: "clSetKernelArgMemPointerINTEL", Scheme.SVM: "clSetKernelArgSVMPointer"}
_BAD_GROUP = Status.INVALID_WORK_GROUP_SIZE, Status.INVALID_WORK_ITEM_SIZE, Status.OUT_OF_RESOURCES

# OpenCL tells no limits of a grid, and drivers count in 32 bits or, on NVIDIA's GPUs, in 16 along y and z.
_MOST_THREADS_ALONG_AXIS = 1 << 30
_MOST_BLOCKS_ALONG_Y = 65535


class _Prepared(NamedTuple):
    state: Kernel
    plan: Plan
    most_threads: int
    kept: object


class _Program(NamedTuple):
    kernels: Kernels | None
    prepared: list[_Prepared]
    tables: list[Memory]


def _generate() -> Module:
    from polykern.adapters.opencl import submit

    return submit.generate()


class OpenClContext(Context):
    """One device in a `cl_context`, which is never released."""

    def __init__(self, hardware: Hardware, context: int) -> None:
        self.native = context
        self._hardware = hardware
        self._driver = hardware.driver
        addresses = hardware.driver.addresses
        self._device = immortal(
            Device(
                set_value=addresses["clSetKernelArg"],
                set_address=addresses.get(_SET_ADDRESS.get(hardware.scheme, "")),
                enqueue=addresses["clEnqueueNDRangeKernel"],
                create_part=addresses["clCreateSubBuffer"],
                release_buffer=addresses["clReleaseMemObject"],
                mark=addresses["clEnqueueMarkerWithWaitList"],
                flush=addresses["clFlush"],
                ask_event=addresses["clGetEventInfo"],
                wait_event=addresses["clWaitForEvents"],
            )
        )
        self._code = routines.load("opencl", _generate, ["submit", "poll_event", "run_waiter"], level=2)
        self._events = Events(hardware, addressof(self._device), self._code)
        self._buffers = Buffers(hardware, context, self._device)
        self._allocator = Allocator(hardware, context, self._buffers, self._events.wait_for_queue)
        self._builder = Builder(hardware, context)
        self._programs: dict[int, _Program] = {}

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        return self._allocator.allocate(nbytes, kind)

    def free(self, memory: Memory, kind: MemoryKind) -> None:
        self._allocator.free(memory.handle)

    def import_memory(self, handle: int) -> Imported:
        return self._buffers.borrow(handle) if handle else Imported(0)

    def export_memory(self, memory: Memory, offset: int, exact: bool) -> tuple[int, int]:
        if memory.host_address and not self._hardware.info.reaches_host_memory:
            raise ArgumentValueError(
                f"host memory has no handle on {self._hardware.info.name}: use np.asarray"
            )
        if not memory.handle:
            return 0, 0
        if exact:
            return self._buffers.part(memory.handle, offset), 0
        return self._buffers.locate(memory.handle, offset)

    def copy(self, queue: int, destination: Place, source: Place, nbytes: int) -> None:
        self._allocator.copy(queue, destination, source, nbytes)

    def load(self, image: Image) -> int:
        program, kernels = self._builder.load(image)
        self._programs[program] = _Program(kernels, [], [])
        return program

    def kernels(self, program: int) -> Mapping[str, Sequence[Slot] | None]:
        known = self._programs[program].kernels
        return signatures.kernels_of(self._driver, program) if known is None else known

    def binary(self, program: int) -> bytes | None:
        """A program from source has a binary already, which also keeps its signatures."""
        return self._builder.binary_of(program) if self._programs[program].kernels is None else None

    def languages(self) -> Mapping[str, Callable[[], Compiler]]:
        return {"opencl": lambda: self._builder}

    def prepare(self, program: int, plan: Plan) -> Submitter:
        self._check_parameters(program, plan)
        handle, status = self._driver.attempt("clCreateKernel", program, plan.entry.encode(), slow=True)
        if status:
            raise BinaryError(f"the driver cannot make kernel {plan.kernel_name} ({name_of(status)})")
        try:
            prepared = self._described(self._programs[program], handle, plan)
        except BaseException:
            self._driver.call("clReleaseKernel", handle)
            raise
        self._programs[program].prepared.append(prepared)
        return Submitter(self._code["submit"], addressof(prepared.state))

    def _check_parameters(self, program: int, plan: Plan) -> None:
        """A driver that runs on the host passes any number of bytes, whatever limit it states."""
        hardware, nbytes = self._hardware, 0
        for passed in plan.call.arguments if plan.call else plan.parameters:
            nbytes += -nbytes % passed.alignment + passed.nbytes
        if nbytes > hardware.most_parameter_bytes and not hardware.runs_on_host:
            raise ArgumentValueError(
                f"the arguments of kernel {plan.kernel_name} take {nbytes} bytes, and the limit of "
                f"{hardware.info.name} is {hardware.most_parameter_bytes}: put the numbers in an array"
            )
        if plan.call and any(
            s.spelling == signatures.OBJECT for s in self.kernels(program).get(plan.entry) or ()
        ):
            raise ArgumentTypeError(
                f"kernel {plan.kernel_name} takes {signatures.OBJECT}, which no launch can give"
            )

    def _described(self, program: _Program, handle: int, plan: Plan) -> _Prepared:
        info, question = self._hardware.info, ("clGetKernelWorkGroupInfo", handle, self._hardware.handle)
        number = partial(self._driver.number, *question)
        if plan.call:
            demanded = self._driver.numbers(*question, CL.KERNEL_COMPILE_WORK_GROUP_SIZE)
            check_demand(plan.kernel_name, plan.local_size, tuple(demanded))
            if plan.call.cooperative:
                raise ArgumentValueError("OpenCL has no cooperative launch")
        own_local_bytes = number(CL.KERNEL_LOCAL_MEM_SIZE)
        if plan.call and own_local_bytes > info.local_memory_bytes:
            raise CompileError(
                f"kernel {plan.kernel_name} needs {own_local_bytes} bytes of local memory, "
                f"and the limit of {info.name} is {info.local_memory_bytes}"
            )
        if plan.table:
            program.tables.append(self._allocator.constant(base64.b64decode(plan.table)))
        has_local = plan.call and any(
            passed.passing is Passing.LOCAL_MEMORY for passed in plan.call.arguments
        )
        most_local_bytes = info.local_memory_bytes - own_local_bytes if has_local else -1
        state = Kernel(device=addressof(self._device), handle=handle, most_local_bytes=most_local_bytes)
        most_threads = number(CL.KERNEL_WORK_GROUP_SIZE)
        # NVIDIA's driver runs larger groups than it says, so it is left to refuse a size that the user gave.
        allowed = info.max_local_size if plan.local_size else most_threads
        widest = plan.local_size[-1] if plan.local_size else min(most_threads, 256)
        grid = _MOST_THREADS_ALONG_AXIS // widest, _MOST_BLOCKS_ALONG_Y, _MOST_BLOCKS_ALONG_Y
        grid = (_MOST_THREADS_ALONG_AXIS,) * 3 if self._is_cpu else grid
        z, y, x = info.max_local_shape
        limits = Limits(
            info.compute_units, self._is_cpu, allowed, (x, y, z), (2**63 - 1,) * 3 if plan.call else grid
        )
        kept = describe(state.entry, plan, limits, program.tables[-1].handle if plan.table else 0)
        return _Prepared(state, plan, most_threads, kept)

    @property
    def _is_cpu(self) -> bool:
        return self._hardware.info.target.processor == "cpu"

    def release_program(self, program: int) -> None:
        _, prepared, tables = self._programs.pop(program)
        for each in prepared:
            self._driver.call("clReleaseKernel", each.state.handle, slow=True)
        for table in tables:
            self._allocator.free(table.handle)
        self._driver.call("clReleaseProgram", program, slow=True)

    def error(self, status: int) -> Exception:
        info, device = self._hardware.info, self._device
        everything = [each for program in list(self._programs.values()) for each in program.prepared]
        refused = next((each for each in everything if addressof(each.state) == device.refused), None)
        if refused is None:
            return error_of(status, "the launch failed")
        name, local_size = refused.plan.kernel_name, refused.plan.local_size
        if status == TOO_MUCH_LOCAL_MEMORY:
            return too_much_local_memory(info.local_memory_bytes)
        if device.refused_index >= 0 and refused.plan.call:
            return ArgumentTypeError(
                f"the driver refuses argument {device.refused_index} of kernel {name} ({name_of(status)}): "
                "check that item of its signature"
            )
        if status in _BAD_GROUP and local_size and math.prod(local_size) > refused.most_threads:
            return too_large(refused.plan, refused.most_threads)
        return error_of(status, f"the launch of kernel {name} failed")

    def record_commands(self, queue: int, commands: Sequence[Command]) -> Recording | None:
        from polykern.adapters.opencl import recordings

        return recordings.record(self._hardware, addressof(self._device), queue, commands)

    def make_queue(self) -> int:
        arguments = self.native, self._hardware.handle, CL.QUEUE_PROFILING_ENABLE
        return self._driver.create("clCreateCommandQueue", *arguments, slow=True)

    def release_queue(self, queue: int) -> None:
        self._driver.call("clReleaseCommandQueue", queue)

    def record(self, queue: int, timed: bool) -> int:
        return self._events.record(queue)

    def release_event(self, event: int) -> None:
        self._driver.call("clReleaseEvent", event)

    def is_done(self, event: int) -> bool:
        return self._events.is_done(event)

    def seconds_between(self, start: int, end: int) -> float:
        return self._events.seconds_between(start, end)

    def order_after(self, queue: int, event: int) -> None:
        self._driver.call("clEnqueueBarrierWithWaitList", queue, 1, byref(c_void_p(event)), None)

    def wait(self, queue: int) -> None:
        self._events.wait_for_queue(queue)

    def wait_event(self, event: int) -> None:
        self._events.wait(event)

"""The adapter's operations, over any `Api`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import (
    CFUNCTYPE,
    addressof,
    byref,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
    create_string_buffer,
)
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from polykern.adapters.cuda_like import tensor_maps
from polykern.adapters.cuda_like.api import Api
from polykern.adapters.cuda_like.driver import Driver
from polykern.adapters.cuda_like.layout import Device, Foreign, Program
from polykern.adapters.fields import immortal
from polykern.adapters.groups import fixed_block
from polykern.adapters.interface import Adapter, Context, DeviceInfo, Image, Memory, Place, Submitter
from polykern.adapters.statuses import TOO_MANY_GROUPS, TOO_MUCH_LOCAL_MEMORY, too_much_local_memory
from polykern.adapters.waiting import wait_until
from polykern.compiler.plan import Call, Plan
from polykern.errors import (
    ArgumentValueError,
    BinaryError,
    CaptureError,
    DriverError,
    Error,
    OutOfMemoryError,
)
from polykern.native import routines
from polykern.native.builder import Module
from polykern.spec import MemoryKind, Passing

if TYPE_CHECKING:
    from polykern.adapters.compilers import Compiler
    from polykern.adapters.cuda_like.graphs import Recorder
    from polykern.adapters.recordings import Command, Recording

_HOST = -1  # where a device is asked for
_LOG_BYTES = 8192
_MOST_SPARE_EVENTS = 64
# Blocks for each multiprocessor. With loops, many even out the work; without, starting them is the work.
_SPREAD = {True: 4, False: 2}


class CudaLikeContext(Context):
    """A device's primary context, which is the one that PyTorch and CuPy use. It is never released."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver = driver
        self._symbols = symbols = driver.api.symbols
        self._numbers = numbers = driver.api.numbers
        self._index = index
        self._prepared: dict[int, list[object]] = {}  # what each module and its submitters need
        self._twins: dict[int, tuple[int, Submitter] | None] = {}  # by module, with their own
        self._is_captured: dict[int, bool] = {}  # for each of our events
        self._reusable: set[int] = set()  # those that are neither timed nor captured
        self._spare_events: list[int] = []
        self.native = self._ordinal = driver.device(index)
        if driver.api.has_contexts:
            driver.call(symbols.retain_context, byref(context := c_void_p()), self._ordinal)
            self.native = context.value or 0
        self.target = driver.api.target(driver, index)
        self.device = device = Device(
            is_usable=True,
            context=self.native,
            current_context=driver.addresses[symbols.current_context],
            push_context=driver.addresses[symbols.push_context],
            pop_context=driver.addresses[symbols.pop_context],
            exchange_capture_mode=driver.addresses[symbols.exchange_capture_mode],
            launch=driver.addresses[symbols.launch],
            multiprocessors=driver.attribute(index, numbers.device_attribute_multiprocessor_count),
            most_blocks_x=driver.attribute(index, numbers.device_attribute_max_grid_dim_x),
            most_blocks_y=driver.attribute(index, numbers.device_attribute_max_grid_dim_y),
            most_blocks_z=driver.attribute(index, numbers.device_attribute_max_grid_dim_z),
        )
        os.register_at_fork(after_in_child=lambda: setattr(device, "is_usable", False))
        self._device = addressof(immortal(device))
        self._code = routines.load("cuda_like", self._generate, ["call", "submit"], driver.api.name)
        self._in_context = {
            symbol: CFUNCTYPE(result, c_void_p, c_void_p, *parameters)(self._code["call"])
            for symbol, (result, *parameters) in driver.api.prototypes().items()
        }

    def _generate(self) -> Module:
        from polykern.adapters.cuda_like import submit

        return submit.generate(self.driver.api)

    def status(self, symbol: str, *arguments: object) -> int:
        if status := int(self._in_context[symbol](self._device, self.driver.addresses[symbol], *arguments)):
            self.driver.forget_error()
        return status

    def call(self, symbol: str, *arguments: object) -> None:
        if status := self.status(symbol, *arguments):
            raise self.driver.error(status, f"{symbol} failed")

    def _create(self, symbol: str, *arguments: object) -> int:
        """The handle that an entry point writes through its first parameter."""
        handle = c_void_p()
        self.call(symbol, byref(handle), *arguments)
        return handle.value or 0

    def _destroy(self, symbol: str, handle: int) -> None:
        """This fails only once the context is lost (to a crash, a fork or exit), and the object with it."""
        self.status(symbol, handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        driver, symbols = self.driver, self._symbols
        earlier = byref(c_void_p()) if driver.api.has_contexts else driver.integer(symbols.current_context)
        driver.call(symbols.push_context, self.native)
        try:
            yield
        finally:
            driver.call(symbols.pop_context, earlier)

    def prefetch(self, queue: int, place: Place, nbytes: int, to_host: bool) -> None:
        self.call(self._symbols.prefetch, place.address, nbytes, _HOST if to_host else self._ordinal, queue)

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        symbols, numbers = self._symbols, self._numbers
        host = numbers.memhostalloc_portable | numbers.memhostalloc_devicemap
        symbol, flags = {
            MemoryKind.DEVICE: (symbols.allocate, []),
            MemoryKind.HOST: (symbols.allocate_host, [host | (numbers.memhostalloc_coherent or 0)]),
            MemoryKind.SHARED: (symbols.allocate_shared, [numbers.mem_attach_global]),
        }[kind]
        address = c_void_p()
        # A size that fits no size_t must fail as too large, not wrap round.
        if status := self.status(symbol, byref(address), min(max(nbytes, 1), 1 << 60), *flags):
            raise self.driver.error(status, f"cannot allocate {nbytes:,} bytes of {kind.name.lower()} memory")
        return Memory(address.value or 0, None if kind == MemoryKind.DEVICE else address.value)

    def free(self, memory: Memory, kind: MemoryKind) -> None:
        self._destroy(
            self._symbols.free_host if kind == MemoryKind.HOST else self._symbols.free, memory.handle
        )

    def copy(self, queue: int, destination: Place, source: Place, nbytes: int) -> None:
        if destination.memory is None or (
            source.memory is None and nbytes > self.driver.api.buffered_copy_bytes
        ):
            self.wait(queue)  # or the driver would, deaf to Ctrl-C
        elif source.memory is None:
            self._refuse_if_capturing(queue)
        direction = () if self._numbers.memcpy_default is None else (self._numbers.memcpy_default,)
        self.call(self._symbols.copy, destination.address, source.address, nbytes, *direction, queue)

    def load(self, image: Image) -> int:
        api, numbers = self.driver.api, self._numbers
        if image.format not in api.image_formats:
            raise BinaryError(f"{api.name} cannot load a {image.format.name} image")
        data, module, log = api.loadable(image, self.target), c_void_p(), create_string_buffer(_LOG_BYTES)
        options = (c_int * 2)(numbers.jit_error_log_buffer, numbers.jit_error_log_buffer_size_bytes)
        values = (c_void_p * 2)(addressof(log), len(log))
        if status := self.status(self._symbols.load_module, byref(module), data, 2, options, values):
            too_old = status == numbers.error_unsupported_ptx_version
            what = f"the {api.name} driver {'is too old to' if too_old else 'cannot'} load {image.name}"
            error = self.driver.error(status, what)
            kind = OutOfMemoryError if isinstance(error, OutOfMemoryError) else BinaryError
            raise kind(f"{error}\n{log.value.decode(errors='replace')}".strip())
        assert module.value
        self._prepared[module.value] = [data]  # HIP does not promise to copy it.
        return module.value

    def detached(self, submitter: Submitter) -> Submitter:
        return submitter

    def prepare(self, program: int, plan: Plan) -> Submitter:
        function = self._create(self._symbols.get_function, program, plan.entry.encode())
        most_threads = self._attribute(function, self._numbers.func_attribute_max_threads_per_block)
        x, y, z = fixed_block(plan, most_threads)
        shared = {"device": self._device, "function": function, "most_threads": most_threads}
        shared |= {"block_x": x, "block_y": y, "block_z": z}
        state: Program | Foreign
        if plan.call:
            state = Foreign(**shared, is_fixed=bool(x))
            submit = self._prepare_foreign(state, plan.call, self._prepared[program])
        else:
            if plan.scratch_bytes:
                self._allow_local_memory(function, plan.scratch_bytes)
            state = Program(
                **shared,
                parameter_bytes=8 * plan.words,
                rank=plan.rank,
                items_per_thread=plan.items_per_unit,
                team=plan.team,
                local_bytes=plan.scratch_bytes,
                strides=plan.strides,
                spread=_SPREAD[plan.has_loops],
            )
            if plan.descriptors:
                self._prepared[program].append(requests := tensor_maps.requests(plan.descriptors))
                state.map_count, state.map_requests = len(requests), addressof(requests)
                state.encode_map = self.driver.addresses[tensor_maps.ENCODE]
            state.module, submit = program, self._code["submit"]
        self._prepared[program].append(state)
        return Submitter(submit, addressof(state))

    def twin(
        self, submitter: Submitter, plan: Plan, rewrite: Callable[[bytes], bytes | None]
    ) -> Submitter | None:
        """The same kernel from its image rewritten, if that loads. It is released with the first."""
        program = Program.from_address(submitter.state).module
        if program not in self._twins:
            made = None
            with suppress(Error):
                if data := rewrite(cast(bytes, self._prepared[program][0])):
                    module = self.load(Image(plan.format, data, plan.kernel_name))
                    made = module, self.prepare(module, plan)
            self._twins.setdefault(program, made)
        return (self._twins[program] or (0, None))[1]

    def _prepare_foreign(self, state: Foreign, call: Call, kept: list[object]) -> int:
        from polykern.adapters.cuda_like import foreign

        numbers, symbols = self._numbers, self._symbols
        state.launch = self.driver.addresses[
            symbols.launch_cooperative if call.cooperative else symbols.launch
        ]
        words = []
        for passed in call.arguments:
            if passed.passing is Passing.LOCAL_MEMORY:
                limit = numbers.device_attribute_max_shared_memory_per_block_optin
                own = self._attribute(state.function, numbers.func_attribute_shared_size_bytes)
                state.local_word = passed.word
                state.most_local_bytes = self.driver.attribute(self._index, limit) - own
                self._allow_local_memory(state.function, state.most_local_bytes)
            else:
                words.append(passed.word)
        kept.append(parameters := (c_int64 * len(words))(*words))
        state.count, state.parameters = len(words), addressof(parameters)
        api = self.driver.api
        return routines.load("cuda_like_foreign", partial(foreign.generate, api), ["submit"], api.name)[
            "submit"
        ]

    def _attribute(self, function: int, attribute: int) -> int:
        value = c_int()
        self.call(self._symbols.function_attribute, byref(value), attribute, function)
        return value.value

    def _allow_local_memory(self, function: int, nbytes: int) -> None:
        attribute = self._numbers.func_attribute_max_dynamic_shared_size_bytes
        if self._symbols.set_function_attribute:
            self.call(self._symbols.set_function_attribute, function, attribute, nbytes)

    def kernels(self, program: int) -> Mapping[str, Sequence[int] | None]:
        from polykern.adapters.cuda_like import listing

        return listing.kernels(self, program)

    def variable(self, program: int, name: str) -> tuple[Memory, int | None] | None:
        address, size = c_void_p(), c_size_t()
        status = self.status(self._symbols.get_global, byref(address), byref(size), program, name.encode())
        if status and status != self._numbers.error_not_found:
            raise self.driver.error(status, f"{self._symbols.get_global} failed")
        return None if status else (Memory(address.value or 0, None), size.value)

    def languages(self) -> Mapping[str, Callable[[], Compiler]]:
        return {
            name: partial(load, self.driver.version[0]) for name, load in self.driver.api.languages.items()
        }

    @cached_property
    def _recorder(self) -> Recorder | None:
        from polykern.adapters.cuda_like.graphs import Recorder

        symbols = self.driver.api.graphs
        needed = symbols[: -len(symbols._field_defaults)]
        return Recorder(self, symbols) if self.driver.addresses.keys() >= set(needed) else None

    def record_commands(self, queue: int, commands: Sequence[Command]) -> Recording | None:
        return self._recorder.commands(commands) if self._recorder else None

    def record_native(self, function: Callable[[int], object]) -> Recording | None:
        return self._recorder.native(function) if self._recorder else None

    def _is_capturing(self, queue: int) -> bool:
        """Whether another library is making a graph of the stream's work, which then does not run."""
        capture = c_int(none := self._numbers.stream_capture_status_none)
        failed = queue and self.status(self._symbols.is_capturing, queue, byref(capture))
        return not failed and capture.value != none

    def _refuse_if_capturing(self, queue: int) -> None:
        if self._is_capturing(queue):
            raise CaptureError(
                f"the stream is being captured in a {self.driver.api.name} graph, which cannot hold a wait "
                "or a copy of a host array: do that outside the capture"
            )

    def release_program(self, program: int) -> None:
        if twin := self._twins.pop(program, None):
            self.release_program(twin[0])
        kept = self._prepared.pop(program)
        self._destroy(self._symbols.unload_module, program)
        kept.clear()

    def error(self, status: int) -> Exception:
        self.driver.forget_error()
        if status == TOO_MANY_GROUPS:
            device, most = self.device, self.driver.api.most_threads_along_axis
            limits = device.most_blocks_x, device.most_blocks_y, device.most_blocks_z
            return ArgumentValueError(
                f"the launch needs too many groups: a foreign kernel can have at most {limits}"
                + (f", and {most} work-items along each dimension" if most else "")
            )
        if status == TOO_MUCH_LOCAL_MEMORY:
            limit = self._numbers.device_attribute_max_shared_memory_per_block_optin
            return too_much_local_memory(self.driver.attribute(self._index, limit))
        return self.driver.error(status, "the launch failed")

    def make_queue(self) -> int:
        return self._create(self._symbols.create_stream, self._numbers.stream_non_blocking)

    def release_queue(self, queue: int) -> None:
        self._destroy(self._symbols.destroy_stream, queue)

    def record(self, queue: int, timed: bool) -> int:
        try:
            event = self._new_event(timed) if timed else self._spare_events.pop()
        except IndexError:
            event = self._new_event(timed)
        try:
            self.call(self._symbols.record_event, event, queue)
        except BaseException:
            self._destroy(self._symbols.destroy_event, event)
            raise
        self._is_captured[event] = is_captured = self._is_capturing(queue)
        if not (timed or is_captured):
            self._reusable.add(event)
        return event

    def _new_event(self, timed: bool) -> int:
        return self._create(self._symbols.create_event, 0 if timed else self._numbers.event_disable_timing)

    def release_event(self, event: int) -> None:
        """A stream that waits for it took its state at that time, so it may be recorded again at once."""
        self._is_captured.pop(event, None)
        is_reusable = event in self._reusable
        self._reusable.discard(event)
        if is_reusable and len(self._spare_events) < _MOST_SPARE_EVENTS:
            self._spare_events.append(event)
        else:
            self._destroy(self._symbols.destroy_event, event)

    def is_done(self, event: int) -> bool:
        """A captured event follows no work that runs, and asking about it would spoil the capture."""
        return self._is_captured.get(event) or self._is_ready(self._symbols.query_event, event)

    def seconds_between(self, start: int, end: int) -> float:
        milliseconds = c_float()
        self.call(self._symbols.elapsed_time, byref(milliseconds), start, end)
        return milliseconds.value / 1e3

    def order_after(self, queue: int, event: int) -> None:
        is_captured = self._is_captured.get(event)
        if is_captured is False and self._is_capturing(queue):
            self.wait_event(event)  # A graph cannot follow work outside it, but it runs later than this.
            return
        status = self.status(self._symbols.stream_wait_event, queue, event, 0)
        if status and not is_captured:
            raise self.driver.error(status, f"{self._symbols.stream_wait_event} failed")
        if status not in (0, self._numbers.error_invalid_value):  # which says that its capture has ended
            raise CaptureError(
                f"this must follow work that is being captured in a {self.driver.api.name} graph: give it "
                "the capturing stream, as queue=pk.Queue.from_native(stream, device)"
            )

    def wait(self, queue: int) -> None:
        self._refuse_if_capturing(queue)
        wait_until(partial(self._is_ready, self._symbols.query_stream, queue))

    def wait_event(self, event: int) -> None:
        wait_until(partial(self.is_done, event))

    def _is_ready(self, query: str, handle: int) -> bool:
        status = self.status(query, handle)
        if status and status != self._numbers.error_not_ready:
            raise self.driver.error(status, "queued work failed")
        return not status


class CudaLikeAdapter(Adapter):
    """Devices are in the driver's order, which is PyTorch's."""

    def __init__(self, api: Api) -> None:
        self._api = api

    @cached_property
    def _driver(self) -> Driver:
        return Driver(self._api)

    def devices(self) -> Sequence[DeviceInfo]:
        count = self._driver.integer(self._api.symbols.count_devices)
        if not count:
            raise DriverError(f"the {self._api.name} driver finds no device")
        return [self._driver.describe(index) for index in range(count)]

    def open(self, index: int) -> Context:
        return CudaLikeContext(self._driver, index)

    def locate(self, address: int) -> int | None:
        return self._driver.locate(address)

"""Recordings as the driver's graphs, which are made by capturing a private stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, addressof, byref, c_int, c_size_t, c_void_p
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from polykern.adapters.cuda_like import early_start
from polykern.adapters.cuda_like.api import Api, Graphs
from polykern.adapters.cuda_like.layout import Device, Edit, Foreign, Graph, Program
from polykern.adapters.interface import Submit, Submitter
from polykern.adapters.recordings import Command, Recording
from polykern.errors import CaptureError, Error
from polykern.native import routines
from polykern.native.builder import Module

if TYPE_CHECKING:
    from polykern.adapters.cuda_like.adapter import CudaLikeContext

FEWEST_COMMANDS = 2  # A graph of one saves nothing, and makes an update dearer.


def _generate(api: Api) -> Module:
    from polykern.adapters.cuda_like import graph_routines

    return graph_routines.generate(api)


class _Node(NamedTuple):
    handle: int  # of a command's last
    given: Submitter
    used: Submitter  # its twin, if it starts early or lets the next


class Recorder:
    """Makes one device's graphs."""

    def __init__(self, context: CudaLikeContext, symbols: Graphs) -> None:
        api = context.driver.api
        self.context, self.symbols = context, symbols
        self.code = routines.load("cuda_like_graphs", partial(_generate, api), ["replay", "edit"], api.name)
        self.editing_device = Device.from_buffer_copy(context.device)
        self.editing_device.launch = self.code["edit"]
        self._starts_early = symbols.set_edges in context.driver.addresses and early_start.is_offered(
            context.target
        )
        self._idle: list[int] = []  # Streams are kept, since a library may remember the one it was given.

    def commands(self, commands: Sequence[Command]) -> Recording | None:
        """None also if the driver refuses anything: each command in turn then runs, or gives its error."""
        if len(commands) < FEWEST_COMMANDS:
            return None
        if self._starts_early and all(map(early_start.is_tiny, commands)):
            commands = [command._replace(after=(n - 1,) if n else ()) for n, command in enumerate(commands)]
        nodes: list[_Node] = []
        try:
            add = partial(self._add, commands, self._twins(commands) if self._starts_early else {}, nodes)
            return self._record(add, "the commands", nodes)
        except Error:
            return None

    def native(self, function: Callable[[int], object]) -> Recording:
        return self._record(function, "the native command", ())

    def _record(self, work: Callable[[int], object], what: str, nodes: Sequence[_Node]) -> Recording:
        context, symbols = self.context, self.symbols
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = context.make_queue()
        template, executable = c_void_p(), c_void_p()
        try:
            try:
                mode = context.driver.api.numbers.stream_capture_mode_relaxed
                context.call(symbols.begin_capture, stream, mode)
                work(stream)
            finally:
                status = context.status(symbols.end_capture, stream, byref(template))
                if not status:  # Some drivers leave a stream unusable after a failed capture.
                    self._idle.append(stream)
            if status := status or context.status(symbols.instantiate, byref(executable), template, 0):
                error = context.driver.error(status, f"{what} cannot be part of a graph")
                raise CaptureError(f"{error}. It may only queue work on the stream that it is given")
        except BaseException:
            if template:
                context.status(symbols.destroy_graph, template)
            raise
        return _Executable(self, template.value or 0, executable.value or 0, nodes)

    def _twins(self, commands: Sequence[Command]) -> dict[int, Submitter]:
        """Of the small launches that follow just one other, and of those others."""
        small = {n for n, command in enumerate(commands) if early_start.is_small(command)}
        pairs = ((*commands[n].after, n) for n in small)
        twins = {}
        for index in {index for pair in pairs if len(pair) == 2 and pair[0] in small for index in pair}:
            submitter, plan = commands[index][:2]
            if plan and (twin := self.context.twin(submitter, plan, early_start.twin)):
                twins[index] = twin
        return twins

    def _add(
        self, commands: Sequence[Command], twins: Mapping[int, Submitter], nodes: list[_Node], stream: int
    ) -> None:
        """Submit each command behind just those that it must follow."""
        context, symbols = self.context, self.symbols
        replace = context.driver.api.numbers.stream_set_capture_dependencies
        capture, tails, count = c_int(), POINTER(c_void_p)(), c_size_t()
        early = early_start.Edge(from_port=early_start.PROGRAMMATIC_PORT, type=early_start.PROGRAMMATIC_TYPE)
        for index, command in enumerate(commands):
            after = (c_void_p * len(command.after))(*(nodes[earlier].handle for earlier in command.after))
            if index in twins and len(after) == 1 and command.after[0] in twins:
                context.call(symbols.set_edges, stream, after, byref(early), 1, replace)
            elif index and command.after != (index - 1,):
                context.call(symbols.set_dependencies, stream, after, len(after), replace)
            function, state = used = twins.get(index, command.submitter)
            if status := Submit(function)(state, stream, command.words.buffer_info()[0]):
                raise context.error(status)
            context.call(symbols.capture_info, stream, byref(capture), None, None, byref(tails), byref(count))
            if count.value != 1 or capture.value != context.driver.api.numbers.stream_capture_status_active:
                raise CaptureError("the driver did not capture a command")
            nodes.append(_Node(tails[0], command.submitter, used))


class _Executable(Recording):
    def __init__(self, recorder: Recorder, template: int, executable: int, nodes: Sequence[_Node]) -> None:
        self._recorder, self._nodes = recorder, nodes
        self._editors: dict[Submitter, tuple[Callable[[int, int, int], int], int, object]] = {}
        addresses = recorder.context.driver.addresses
        entry_points = {role: addresses.get(symbol) for role, symbol in recorder.symbols._asdict().items()}
        values = {"device": addressof(recorder.context.device), **entry_points}
        values |= {"template": template, "executable": executable}
        self._graph = Graph(*(values[name] for name, *_ in Graph._fields_))
        self._edit = Edit(*(values.get(name) for name, *_ in Edit._fields_))
        self._edit_address = addressof(self._edit)
        self._can_update = bool(self._edit.update_executable)
        self.submitter = Submitter(recorder.code["replay"], addressof(self._graph))

    def update(self, index: int, command: Command) -> bool:
        """The command's own submit function works out the node, as it would a launch."""
        handle, given, used = self._nodes[index]
        if not self._can_update or command.submitter != given:
            return False  # Another variant's grid may have other parts.
        submit, state, _ = self._editors.get(used) or self._editor(used, command)
        self._edit.node = handle
        return not submit(state, self._edit_address, command.words.buffer_info()[0])

    def _editor(
        self, submitter: Submitter, command: Command
    ) -> tuple[Callable[[int, int, int], int], int, object]:
        """A copy of a submitter's state that edits where it would launch."""
        function, original = submitter
        kind = Foreign if command.plan and command.plan.call else Program
        state = kind.from_buffer_copy(kind.from_address(original))
        state.device = addressof(self._recorder.editing_device)
        if kind is Foreign:
            state.launch = self._recorder.code["edit"]
        editor = self._editors[submitter] = Submit(function), addressof(state), state
        return editor

    def release(self) -> None:
        context, symbols = self._recorder.context, self._recorder.symbols
        context.status(symbols.destroy_executable, self._graph.executable)
        context.status(symbols.destroy_graph, self._graph.template)

"""A graph's life as plain data, and its four runs: eager, replayed, fused, and in another allowed order."""

import functools
import re
from random import Random
from typing import NamedTuple

import ml_dtypes
import numpy as np

import polykern as pk
from polykern.runtime.layout import strided
from tests.fuzz.harness import Difference, differing
from tests.fuzz.rare_types import FIELDS
from tests.language import oracle

_FIELDS = [
    ("tag", "u1"),
    ("mark", "u1"),
    ("count", "i2"),
    ("weight", "f4"),
]  # no padding, which copies may skip
_NAMED = {"record": np.dtype(_FIELDS), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
_NAMED["padded record"] = np.dtype(list(FIELDS.items()), align=True)
_REFUSAL = "an array that it has never stored"  # of an update that would show a dropped store


def dtype_of(type):
    return _NAMED.get(type) or np.dtype(type)


class View(NamedTuple):
    """A part of one of the case's memories. Its offset and strides count elements."""

    memory: int
    type: str
    shape: tuple
    strides: tuple
    offset: int

    def over(self, memory):
        dtype = dtype_of(self.type)
        strides, offset = [stride * dtype.itemsize for stride in self.strides], self.offset * dtype.itemsize
        if isinstance(memory, np.ndarray):
            return np.ndarray(self.shape, dtype, memory, offset, strides)
        return memory._moved(strided(dtype, self.shape, strides), offset)


class Call(NamedTuple):
    source: str
    size: tuple
    local_size: tuple | None
    arguments: tuple


class Copy(NamedTuple):
    arguments: tuple  # the target and the source


class Fill(NamedTuple):
    arguments: tuple  # the target and the value


class Replay(NamedTuple):
    n: int


class Update(NamedTuple):
    command: int
    position: int
    value: object


class Move(NamedTuple):
    how: str  # "swap" or "replace"
    first: int
    second: int


class GraphCase(NamedTuple):
    """Each of `memories` is the type of its first values, or a `launches.Launch` and a block's name in it.

    Only the graph keeps the `temporaries`.
    """

    memories: tuple
    nbytes: int
    temporaries: tuple
    commands: tuple
    actions: tuple
    in_numpy: bool = False  # on the CPU

    def script(self, device):
        """A program that shows the case, to run from the repository's root."""
        sources = dict.fromkeys(c.source for c in self.commands if isinstance(c, Call))
        commands = "".join(f"    {command!r},\n" for command in self.commands)
        for number, source in enumerate(sources):
            commands = commands.replace(repr(source), f"SOURCE_{number}")
        return (
            "import numpy as np\nimport polykern as pk\nfrom tests.fuzz.graph_cases import *\n"
            "from tests.fuzz.launches import Array, Launch\n\n"
            + "".join(f'SOURCE_{number} = """\n{source}"""\n' for number, source in enumerate(sources))
            + f"COMMANDS = (\n{commands})\nACTIONS = {self.actions!r}\n"
            + f"CASE = GraphCase{(*self[:3],)!r}"[:-1]
            + f", COMMANDS, ACTIONS, {self.in_numpy})\ncompare(pk.device({str(device)!r}), CASE)\n"
        )


@functools.lru_cache(maxsize=200)
def _kernel(source):
    return pk.kernel(oracle.define(source, bfloat16=ml_dtypes.bfloat16), strict=True)


def _block(launch, name):
    return launch.build()[1][name]


def _content(number, type, nbytes):
    if isinstance(type, tuple):
        return _block(*type).view(np.uint8).copy()
    random, dtype = np.random.default_rng(number), dtype_of(type)
    if dtype.kind in "iu" or dtype.names:
        return random.integers(256, size=nbytes, dtype=np.uint8)
    values = random.normal(size=nbytes // dtype.itemsize) * 9
    return (values > 0 if dtype.kind == "b" else values.astype(dtype)).view(np.uint8).copy()


class _Eager:
    """The oracle, which makes the calls that a graph stands for."""

    def __init__(self, device, case):
        self.device, self.case, self.commands = device, case, list(case.commands)
        contents = {n: _content(n, type, case.nbytes) for n, type in enumerate(case.memories)}
        if not (case.in_numpy and device.info.is_host):
            contents = {n: pk.asarray(content, device=device, copy=True) for n, content in contents.items()}
        self.memories, self.queue = contents, device.default_queue

    def value(self, argument):
        return argument.over(self.memories[argument.memory]) if isinstance(argument, View) else argument

    def issue(self):
        for command in self.commands:
            values = list(map(self.value, command.arguments))
            if isinstance(command, Call):
                _kernel(command.source).launch(command.size, *values, local_size=command.local_size)
            elif isinstance(command, Copy):
                pk.copy(*values)
            else:
                pk.asarray(values[0], copy=False).fill(values[1])

    def replay(self, n):
        for _ in range(n):
            self.issue()

    def update(self, command, position, value):
        arguments = list(self.commands[command].arguments)
        arguments[position] = value
        self.commands[command] = self.commands[command]._replace(arguments=tuple(arguments))

    def move(self, how, first, second):
        self.commands = moved(self.commands, Move(how, first, second))

    def outcome(self):
        """The bytes of each memory that is not temporary, or the fault."""
        steps = {Replay: self.replay, Update: self.update, Move: self.move}
        try:
            for action in self.case.actions:
                steps[type(action)](*action)
            self.device.wait()
        except pk.Error as error:
            if "work-item" not in str(error) and _REFUSAL not in str(error):
                raise
            return error
        kept = self.memories.keys() - self.case.temporaries
        return {number: np.array(self.memories[number]) for number in kept}


def moved(commands, move):
    new = {move.first: move.second} | ({move.second: move.first} if move.how == "swap" else {})

    def argument(old):
        return old._replace(memory=new.get(old.memory, old.memory)) if isinstance(old, View) else old

    return [command._replace(arguments=tuple(map(argument, command.arguments))) for command in commands]


class _Replayed(_Eager):
    fuses = False

    def __init__(self, device, case):
        super().__init__(device, case)
        with self.queue.capture(fuse=self.fuses) as self.graph:
            self.issue()
        for number in case.temporaries:
            del self.memories[number]

    def replay(self, n):
        self.graph.replay(n)

    def update(self, command, position, value):
        index = sum(isinstance(earlier, Call) for earlier in self.commands[:command])
        self.graph[index].update({position: self.value(value)})

    def move(self, how, first, second):
        getattr(self.graph, how)(self.memories[first], self.memories[second])


class _Fused(_Replayed):
    fuses = True


class _Reordered(_Fused):
    """Runs the steps one by one, in an order that only their dependencies limit."""

    def replay(self, n):
        schedule, random = self.graph._scheduled(), Random(n)
        self.device.wait()
        for _ in range(n):
            schedule.structure.note_replay()
            waiting = dict(enumerate(schedule.structure.after))
            while waiting:
                ready = [step for step, after in waiting.items() if waiting.keys().isdisjoint(after)]
                del waiting[step := random.choice([ready[-1], *ready])]
                schedule.work[step].program.submit(self.queue._stream, schedule.work[step].words)
        self.queue.wait()


class Summary(NamedTuple):
    commands: int
    fused: int  # of those
    drops_stores: bool
    faults: bool


def compare(device, case):
    """Raise unless every way of running the case gives the same bits, or every way faults."""
    expected = _Eager(device, case).outcome()
    for way in _Replayed, _Fused, _Reordered:
        run, name = way(device, case), way.__name__[1:].lower()
        explanation, steps = run.graph.explain(), run.graph._scheduled().structure.steps
        actual = run.outcome()
        if way.fuses and isinstance(actual, ValueError) and _REFUSAL in str(actual):
            continue
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            if isinstance(expected, dict) or isinstance(actual, dict):
                shown = [each if isinstance(each, Exception) else "none" for each in (actual, expected)]
                raise Difference(f"wrong fault when {name}: {shown[0]}, not {shown[1]}\n{explanation}")
            if not re.search(r"\(kernel kernel, work-item", str(actual)):
                raise Difference(f"nameless fault when {name}: {actual}")
            continue
        for number, content in expected.items():
            # The kernels of the other fuzzer store NaNs, whose payloads may differ.
            dtype = _block(*memory).dtype if isinstance(memory := case.memories[number], tuple) else np.uint8
            if (wrong := np.flatnonzero(differing(actual[number].view(dtype), content.view(dtype)))[:8]).size:
                raise Difference(f"wrong result when {name}: memory {number}, at {wrong}\n{explanation}")
    return Summary(
        sum(len(step.commands) for step in steps),
        sum(len(step.commands) for step in steps if step.fused),
        any(step.fused and step.fused.dropped for step in steps),
        isinstance(expected, Exception),
    )

"""Makes the graph of a seed, tries it, and shrinks it if it fails."""

import time
from random import Random

import hypothesis
import numpy as np

from tests.fuzz.graph_cases import Call, GraphCase, Replay, Update, View, compare
from tests.fuzz.graph_writer import Writer
from tests.fuzz.launches import random_launches
from tests.fuzz.search import CHOICE_BYTES, Keeping, programs_of
from tests.fuzz.themes import WRITERS

_ONE_RICH_IN = 8


class GraphTrial(Keeping):
    """What `search.Trial` is to a kernel. `outcomes` tells, for each command, whether it was fused."""

    writer = Writer

    def __init__(self, device, seed, before=lambda case: None):
        self.device, self.seed, self.before = device, seed, before
        self.summary = None
        self._fails((seed % _ONE_RICH_IN == _ONE_RICH_IN - 1 and _rich_case(seed)) or Writer(seed).case())
        commands, fused = self.summary[:2] if self.summary else (0, 0)
        self.outcomes = [number < fused for number in range(commands)]

    def _compare(self, case):
        self.summary = compare(self.device, case)

    def shrink(self, seconds):
        deadline = time.monotonic() + seconds
        while any(time.monotonic() < deadline and self._fails(case) for case in _smaller(self.case)):
            pass
        return self

    def report(self):
        """The failure, as a script with the error in a comment."""
        text = f"seed {self.seed}\n{type(self.error).__name__}: {self.error}"
        return "".join(f"# {line}\n" for line in text.splitlines()) + self.case.script(self.device)


def _rich_case(seed):
    """A kernel of the other fuzzer, which has every kind of statement, over two sets of arrays in turn."""
    programs = []

    @hypothesis.given(programs_of(WRITERS[seed % len(WRITERS)]))
    def keep(program):
        programs.append(program)

    keep.hypothesis.fuzz_one_input(Random(seed).randbytes(CHOICE_BYTES))
    if (
        not programs or "size * 20" in programs[0].source
    ):  # That takes more local memory than some devices have.
        return None
    first, memories, calls = random_launches(programs[0], seed)[0], [], []
    for launch in first, first._replace(seed=first.seed + 1):
        values, blocks = launch.build()
        numbers = {name: len(memories) + n for n, name in enumerate(blocks)}
        memories += ((launch, name) for name in blocks)
        arguments = (_view(v, blocks, numbers) if isinstance(v, np.ndarray) else v for v in values.values())
        calls.append(Call(programs[0].source, launch.size, launch.local_size, tuple(arguments)))
    temporaries = Random(seed).sample(range(len(memories)), len(memories) // 4)
    return GraphCase(tuple(memories), 0, tuple(temporaries), (*calls, calls[1]), (Replay(1),))


def _view(array, blocks, numbers):
    name = next(name for name, block in blocks.items() if np.may_share_memory(array, block))
    *strides, offset = (
        n // array.itemsize for n in (*array.strides, array.ctypes.data - blocks[name].ctypes.data)
    )
    type = "padded record" if array.dtype.names else array.dtype.name
    return View(numbers[name], type, array.shape, tuple(strides), offset)


def _smaller(case):
    """With fewer of the last actions, without a command, or with fewer temporaries."""
    for count in range(1, len(case.actions)):
        yield case._replace(actions=case.actions[:count])
    for gone in range(len(case.commands)):
        actions = tuple(
            action._replace(command=action.command - (action.command > gone))
            if isinstance(action, Update)
            else action
            for action in case.actions
            if not (isinstance(action, Update) and action.command == gone)
        )
        yield case._replace(commands=case.commands[:gone] + case.commands[gone + 1 :], actions=actions)
    for kept in case.temporaries:
        yield case._replace(temporaries=tuple(number for number in case.temporaries if number != kept))

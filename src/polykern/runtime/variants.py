"""The compiled variants of a trace, shared by the whole process, and the programs that devices load."""

from __future__ import annotations

import ctypes
import itertools
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import TYPE_CHECKING

from polykern.adapters.interface import Image, Submit
from polykern.errors import Error, InternalError, LocalMemoryError
from polykern.runtime import devices
from polykern.runtime.devices import observed
from polykern.runtime.locks import SETUP
from polykern.runtime.streams import CHECKED, LAUNCHES, PROGRAM_BITS, SITE, FaultRecord, Stream
from polykern.spec import Word

if TYPE_CHECKING:
    from polykern.compiler.guards import Condition
    from polykern.compiler.plan import Target, Variant
    from polykern.compiler.trace import Trace
    from polykern.runtime.devices import OpenDevice

MOST_SPECIALIZED = 8
_MOST_FAMILIES = 256  # kept beyond those that living kernels hold
_MOST_VERDICTS = 64
_UNLOAD_BATCH = 32  # Unloading waits for the device, so it is done seldom.

_FAULT_CLAIM, _FAULT_RECORD, _TAG = map(int, (Word.FAULT_CLAIM, Word.FAULT_RECORD, Word.TAG))

_numbers = itertools.count()
_families: OrderedDict[tuple[str, Target], Family] = OrderedDict()
_unused: deque[tuple[OpenDevice, int, list[int]]] = deque()


class Module:
    """An image, loaded on a device. It is unloaded some time after this object has gone."""

    def __init__(self, opened: OpenDevice, image: Image) -> None:
        self.unused: deque[tuple[OpenDevice, int, list[int]]] | None = None
        self.opened = opened
        self.numbers: list[int] = []  # of its programs
        self.handle = opened.context.load(image)
        self.unused = _unused

    def __del__(self) -> None:
        if self.unused is not None:
            self.unused.append((self.opened, self.handle, self.numbers))


class Program:
    """A variant, ready to launch on a device. Its image is loaded unless a module that holds it is given."""

    def __init__(self, opened: OpenDevice, variant: Variant, module: Module | None = None) -> None:
        self.opened = opened
        self.plan = variant.plan
        limit = opened.device.info.local_memory_bytes
        is_on_heap = opened.is_host or opened.device.info.target.name == "cpu"
        if not is_on_heap and variant.plan.scratch_bytes > limit:
            raise LocalMemoryError(
                f"kernel {self.plan.kernel_name} needs {self.plan.scratch_bytes} bytes of local memory, "
                f"and the limit of {opened.device.name} is {limit}"
            )
        self.number = next(_numbers) % (1 << PROGRAM_BITS)
        self.module = module or Module(opened, Image.of(variant))
        self.submitter = opened.context.prepare(self.module.handle, self.plan)
        self._submit = Submit(self.submitter.function)
        self.module.numbers.append(self.number)
        opened.streams.plans[self.number] = self.plan

    def submit(self, stream: Stream, words: Sequence[int]) -> None:
        """Launch it. On the host, where many threads launch at once, each launch has its own fault record."""
        block, state, record = array("q", words), stream.words, None
        if self.opened.is_host:
            claim, record = ctypes.c_int64(), FaultRecord()
            block[_FAULT_CLAIM], block[_FAULT_RECORD] = ctypes.addressof(claim), ctypes.addressof(record)
        else:
            block[_FAULT_CLAIM], block[_FAULT_RECORD] = stream.fault_words
            state[LAUNCHES] += 1
        block[_TAG] = state[LAUNCHES] << PROGRAM_BITS | self.number
        if devices.observer:
            with observed("launch", self.opened, queue=stream.handle, plan=self.plan, words=block):
                self._call(stream, block, record)
        else:
            self._call(stream, block, record)
        if self.plan.sites:
            state[CHECKED] += 1

    def _call(self, stream: Stream, block: array[int], record: ctypes.Array[ctypes.c_int64] | None) -> None:
        status = self._submit(self.submitter.state, stream.handle, block.buffer_info()[0])
        if status or (record and record[SITE]):
            raise self.failure(status, ctypes.addressof(record) if record else 0)

    def failure(self, status: int, record: int) -> Exception:
        """The error for a submit function's status or, if that is 0, for the fault record at an address."""
        if status:
            return self.opened.context.error(status)
        return self.plan.fault(list(FaultRecord.from_address(record)))


class Family:
    """The variants of one trace for one target. A launch runs the first whose guard holds."""

    is_foreign = False

    def __init__(self, digest: str, target: Target, variants: Sequence[Variant] = ()) -> None:
        """It starts with the variants given, or else with those in the cache."""
        from polykern.runtime import cache

        self.target = target
        self.variants = [] if target.is_source else list(variants or cache.load_variants(digest, target))
        self.programs: dict[tuple[OpenDevice, int], Program] = {}
        self._guards: dict[int, Callable[[Sequence[int]], bool]] = {}

    def admits(self, words: Sequence[int]) -> bool:
        """Whether some variant takes these words, or can be compiled to."""
        return True

    def find(self, words: Sequence[int]) -> int | None:
        for index, variant in enumerate(self.variants):
            if index not in self._guards:
                self._guards[index] = tester(variant.plan.guard)
            if self._guards[index](words):
                return index
        return None

    def loaded(self, opened: OpenDevice, words: Sequence[int]) -> Program | None:
        index = self.find(words)
        return None if index is None else self.programs.get((opened, index))

    def load(self, trace: Trace, opened: OpenDevice, words: Sequence[int]) -> Program:
        """The program for a launch, compiled first if no variant serves."""
        with SETUP:
            index = self.find(words)
            if index is None:
                with observed("compile", opened, kernel=trace.kernel.name):
                    index = self._compile(trace, words)
            if (opened, index) not in self.programs:
                self.programs[opened, index] = Program(opened, self.variants[index])
            program = self.programs[opened, index]
        unload_if_due()
        return program

    def _compile(self, trace: Trace, words: Sequence[int]) -> int:
        from polykern.compiler import build
        from polykern.runtime import cache

        variant = build.build(trace, self.target, words if len(self.variants) < MOST_SPECIALIZED else None)
        if not variant.plan.guard.holds(words):
            raise InternalError(f"kernel {variant.plan.kernel_name} was compiled with a guard that fails")
        self.variants.append(variant)
        if not self.target.is_source:
            cache.store_variants(trace.digest, self.target, self.variants)
        return len(self.variants) - 1


def tester(guard: Condition) -> Callable[[Sequence[int]], bool]:
    """`guard.holds` as compiled Python, which remembers its verdicts: launches mostly repeat their words."""
    holds, read = eval(f"lambda words: {_expression(guard)}", {}), itemgetter(0, *set(words_in(guard)))
    verdicts: dict[object, bool] = {}

    def test(words: Sequence[int]) -> bool:
        if (verdict := verdicts.get(key := read(words))) is None:
            if len(verdicts) >= _MOST_VERDICTS:
                verdicts.clear()
            verdict = verdicts[key] = bool(holds(words))
        return verdict

    return test


def words_in(condition: Condition) -> Iterator[int]:
    yield from (word for _, factors in condition.terms for word in factors)
    yield from (word for part in condition.parts for word in words_in(part))


def _expression(condition: Condition) -> str:
    if condition.kind == "sum":
        products = (f"{c:d}" + "".join(f" * words[{w:d}]" for w in factors) for c, factors in condition.terms)
        test = (
            f"% {condition.modulus:d} {'==' if condition.modulus > 0 else '!='}"
            if condition.modulus
            else ">="
        )
        return f"({' + '.join(products)}) {test} 0"
    joiner, empty = (" and ", "True") if condition.kind == "all" else (" or ", "False")
    return f"({joiner.join(map(_expression, condition.parts)) or empty})"


def family_of(trace: Trace, target: Target) -> Family:
    key = trace.digest, target
    if target.is_source:
        return Family(*key)
    with SETUP:
        family = _families[key] = _families.pop(key) if key in _families else Family(*key)
        if len(_families) > _MOST_FAMILIES:
            _families.popitem(last=False)
    return family


def unload_if_due() -> None:
    if len(_unused) >= _UNLOAD_BATCH:
        _unload()


def _unload() -> None:
    """Unload the programs that nothing holds. One's plan stays if a fault of its has yet to be raised."""
    for _ in range(len(_unused)):
        # A device may be lost, or another library capturing a stream. That is nothing to the caller.
        with suppress(Error, IndexError):
            _unload_one(*_unused.popleft())


def _unload_one(opened: OpenDevice, handle: int, numbers: list[int]) -> None:
    if opened.abandoned:
        return
    streams = [stream for stream in opened.streams.all() if stream.slot]
    try:
        for stream in streams:
            stream.drain()
    except BaseException:
        _unused.append((opened, handle, numbers))
        raise
    opened.context.release_program(handle)
    if not any(stream.fault_record()[SITE] for stream in streams):
        for number in numbers:
            del opened.streams.plans[number]

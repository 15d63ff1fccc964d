"""A run of launches that may become one kernel, and why the next may not join it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from polykern.compiler import ir
from polykern.compiler.fusion.reach import Reach, Reaches, may_collide
from polykern.compiler.ir.operations import TILE_OPERATIONS, WRITES
from polykern.compiler.plan import Target
from polykern.compiler.signature import ArgumentType, ArrayType, word_count
from polykern.compiler.trace import Trace
from polykern.spec import MAX_WORDS, Word

# Past these, compiling takes long and a launch more or less no longer matters.
_MOST_STATEMENTS = 2000
_MOST_ARRAYS = 32
_MOST_LOCAL_BYTES = 16 << 10
_MOST_PORTABLE_WORDS = 110  # OpenCL promises 1,024 bytes of parameters


class Facts:
    """What fusion needs to know of a trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.reaches = Reaches(trace)
        statements = list(ir.walk(trace.kernel.body))
        values = [statement for statement in statements if isinstance(statement, ir.Value)]
        self.length = len(statements)
        self.has_fence = any(value.op == "fence" for value in values)
        self.has_tiles = any(value.op in TILE_OPERATIONS for value in values)
        self.local_bytes = sum(v.data.bytes for v in values if v.op == "allocate" and v.data.space == "local")
        arguments = (v for v in values if isinstance(v.data, ir.Buffer) and v.data.space == "argument")
        self.read = {v.data.words.address for v in arguments if v.op != "store"}  # by tiles too
        self.writes = [access.op in WRITES for access in self.reaches.accesses]
        self.counts = [word_count(type) for type, _ in self.reaches.arguments]
        arrays = (range(w, w + word_count(t)) for t, w in self.reaches.arguments if isinstance(t, ArrayType))
        self.placing = itemgetter(*range(Word.GLOBAL_SIZE, Word.GROUP_ORIGIN), *chain(*arrays))
        """Picks the words of a launch's size and arrays."""


class Part(NamedTuple):
    """One launch, but for its numbers."""

    facts: Facts
    size: tuple[int, ...]
    reaches: Sequence[Reach]
    identities: Sequence[tuple[int, ...]]  # of its arguments: equal for equal arrays, and empty for the rest

    @staticmethod
    def of(facts: Facts, words: Sequence[int]) -> Part:
        size = tuple(words[Word.GLOBAL_SIZE : Word.GLOBAL_SIZE + facts.trace.signature.rank])
        identities = [
            (type.dtype.itemsize, *words[word : word + count]) if isinstance(type, ArrayType) else ()
            for (type, word), count in zip(facts.reaches.arguments, facts.counts, strict=True)
        ]
        return Part(facts, size, facts.reaches.of(words), identities)


class Argument(NamedTuple):
    """One of the fused kernel's: its type, its first word, and the part and word that it comes from."""

    type: ArgumentType
    word: int
    part: int
    source: int


class Run:
    """Equal arrays are one argument of the fused kernel. `places` has each part's first words in it."""

    def __init__(self, first: Part, target: Target) -> None:
        self.parts: list[Part] = []
        self.arguments: list[Argument] = []
        self.places: list[tuple[int, ...]] = []
        self.words = int(Word.ARGUMENTS)
        self.size = first.size
        self.local_size: tuple[int, ...] | None = None
        self._most_words = _MOST_PORTABLE_WORDS if target.is_portable else MAX_WORDS
        self._arrays: dict[tuple[int, ...], int] = {}
        self._touched: dict[tuple[Reach, bool], str] = {}  # each with the name of a kernel that does
        self._length = self._local_bytes = 0
        self.add(first)

    def add(self, part: Part) -> None:
        facts, places = part.facts, []
        for (type, source), key, count in zip(
            facts.reaches.arguments, part.identities, facts.counts, strict=True
        ):
            places.append(self._arrays.setdefault(key, self.words) if key else self.words)
            if places[-1] == self.words:
                self.arguments.append(Argument(type, self.words, len(self.parts), source))
                self.words += count
        self.parts.append(part)
        self.places.append(tuple(places))
        self.local_size = self.local_size or facts.trace.kernel.local_size
        self._length += facts.length
        self._local_bytes += facts.local_bytes
        self._touched |= dict.fromkeys(zip(part.reaches, facts.writes, strict=True), facts.trace.kernel.name)

    def obstacle(self, part: Part) -> str | None:
        """Why a launch cannot join the run."""
        facts, kernel = part.facts, part.facts.trace.kernel
        if facts.has_tiles or self.parts[0].facts.has_tiles:
            return "a kernel with tiles stays as it is"
        if part.size != self.size:
            return f"its global size is {_shown(part.size)}, not {_shown(self.size)}"
        if kernel.local_size and self.local_size and kernel.local_size != self.local_size:
            return f"its local size is {_shown(kernel.local_size)}, not {_shown(self.local_size)}"
        if facts.has_fence or self.parts[0].facts.has_fence:
            return "work-items that use pk.fence() may wait for each other"
        if not self._has_room(part):
            return "the fused kernel would be too large"
        for access, reach, writes in zip(facts.reaches.accesses, part.reaches, facts.writes, strict=True):
            for (earlier, wrote), name in self._touched.items():
                if (writes or wrote) and may_collide(earlier, reach, self.size):
                    return (
                        f"a work-item may {'write' if writes else 'read'} an element of {access.data.name} "
                        f"that another work-item of {name} {'writes' if wrote else 'reads'}"
                    )
        return None

    def _has_room(self, part: Part) -> bool:
        facts, words, arrays = part.facts, self.words, len(self._arrays)
        for key, count in zip(part.identities, facts.counts, strict=True):
            if key not in self._arrays:
                words, arrays = words + count, arrays + bool(key)
        local_bytes = self._local_bytes + facts.local_bytes
        return (
            self._length + facts.length <= _MOST_STATEMENTS
            and words <= self._most_words
            and arrays <= _MOST_ARRAYS
            and local_bytes <= max(_MOST_LOCAL_BYTES, self._local_bytes, facts.local_bytes)
        )


def _shown(size: tuple[int, ...]) -> str:
    return str(size if len(size) > 1 else size[0])

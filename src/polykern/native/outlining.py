"""Cuts a long function into pieces that are functions of their own.

LLVM's time grows with the square of a function's length, and only linearly with their number. Each piece has
one way in, and returns the number of the next. What passes between pieces lies in a frame on the stack.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from polykern.native.builder import I8, VOID, Function, Type, pointer

SHORTEST_PIECE = 2000  # lines; a cut may come as many later, to stay out of a loop
_LOOP_WEIGHT = 1000  # a cut through a loop is as bad as one through so many forward jumps
_ALIGNMENT = 64  # of each array
_RETURNED = "%returned"
_ATTRIBUTES = "nounwind noinline norecurse"  # With the last, a GPU's stack has a known size.
_VALUE, _TARGET = re.compile(r"%[vp]\d+"), re.compile(r"label %(b\d+)")


def cut(function: Function) -> None:
    """Rewrite a finished function, so that it only calls its pieces in turn."""
    function.terminate("unreachable")
    _Frame(function, _starts(function.lines)).write()


def _jumps(lines: Sequence[str]) -> dict[int, list[int]]:
    """For the line of each label, the lines that jump to it."""
    labels = {line[:-1]: number for number, line in enumerate(lines) if line[-1] == ":"}
    jumps = defaultdict(list)
    for number, line in enumerate(lines):
        if line.startswith(("br ", "switch ")):
            for label in _TARGET.findall(line):
                jumps[labels[label]].append(number)
    return jumps


def _starts(lines: Sequence[str]) -> list[int]:
    """Pieces begin where the fewest jumps pass by, and at any label that another piece jumps to."""
    jumps, changes = _jumps(lines), [0] * (len(lines) + 1)
    for label, sources in jumps.items():
        first, last = min(label, sources[0]), max(label - 1, sources[-1])
        weight = _LOOP_WEIGHT if last > label else 1
        changes[first + 1] += weight
        changes[last + 1] -= weight
    costs, cuts = list(accumulate(changes)), [0]
    while (earliest := cuts[-1] + SHORTEST_PIECE) + SHORTEST_PIECE < len(lines):
        cuts.append(min(range(earliest, earliest + SHORTEST_PIECE), key=costs.__getitem__))
    starts = set(cuts)
    while True:
        owners = _owners(sorted(starts), len(lines))
        entered = {label for label, each in jumps.items() if any(owners[s] != owners[label] for s in each)}
        if entered <= starts:
            return sorted(starts)
        starts |= entered


def _owners(starts: Sequence[int], length: int) -> list[int]:
    """The piece of each line."""
    return [n for n, (start, stop) in enumerate(pairwise([*starts, length])) for _ in range(stop - start)]


class _Frame:
    """A value that another piece uses is stored where it is defined. So is a variable, wherever it is set."""

    def __init__(self, function: Function, starts: Sequence[int]) -> None:
        self._function, self._name = function, function.address.ref.strip('@"')
        lines = function.lines
        self._pieces = [lines[start:stop] for start, stop in pairwise([*starts, len(lines)])]
        self._numbers = {piece[0][:-1]: n for n, piece in enumerate(self._pieces) if piece[0][-1] == ":"}
        self._used = [dict.fromkeys(_VALUE.findall("\n".join(piece))) for piece in self._pieces]
        owners = _owners(starts, len(lines) + 1)
        self._homes = {ref: owners[line] for ref, (_, line) in function.variables.items()}
        self._homes |= {line.split()[0]: owners[n] for n, line in enumerate(lines) if line[0] == "%"}
        arrays = {ref: size for ref, size in function.sizes.items() if ref not in function.variables}
        *offsets, self._array_bytes = accumulate((n + -n % _ALIGNMENT for n in arrays.values()), initial=0)
        self._arrays = dict(zip(arrays, offsets, strict=True))
        foreign = (ref for n, used in enumerate(self._used) for ref in used if self._homes.get(ref) != n)
        shared = (ref for ref in foreign if ref not in arrays)
        self._slots = {ref: slot for slot, ref in enumerate(dict.fromkeys([_RETURNED, *shared]))}
        self._type = f'%"{self._name}.frame"'
        self._pointer, self._space = pointer(space := function.module.stack_space).text, f"addrspace({space})"
        self._passed = f"{self._pointer} %frame, {self._pointer} %arrays"

    def write(self) -> None:
        function, module = self._function, self._function.module
        module.add(f"{self._type} = type {{{', '.join(self._type_of(ref).text for ref in self._slots)}}}")
        texts = ["\n".join(self._piece(number)) for number in range(len(self._pieces))]
        module.add("\n".join(texts))
        function.allocations = [
            f"%frame = alloca {self._type}, {self._space}",
            f"%arrays = alloca i8, i64 {self._array_bytes}, align {_ALIGNMENT}, {self._space}",
        ]
        function.lines = [self._address(_RETURNED)]
        for _, ref in function.parameters:
            if ref in self._slots:
                function.lines += self._address(ref), self._store(ref)
        function.lines.append("br label %piece0")
        for number in range(len(self._pieces)):
            cases = " ".join(f"i32 {n}, label %piece{n}" for n in self._successors(number).values())
            function.lines += (
                f"piece{number}:",
                f'%next{number} = call i32 @"{self._name}.{number}"({self._passed})',
                f"switch i32 %next{number}, label %end [{cases}]",
            )
        result = "void" if function.result is VOID else f"{function.result.text} {_RETURNED}"
        function.lines += "end:", self._load(_RETURNED, _RETURNED), f"ret {result}"

    def _successors(self, number: int) -> dict[str, int]:
        """The labels by which a piece is left. A piece that was cut within a block falls into the next."""
        piece, following = self._pieces[number], self._pieces[number + 1 : number + 2]
        labels = _TARGET.findall("\n".join(piece))
        found = {label: n for label in labels if (n := self._numbers.get(label, number)) != number}
        return found | {"onwards": number + 1} if following and following[0][0][-1] != ":" else found

    def _piece(self, number: int) -> Iterator[str]:
        variables, piece = self._function.variables, self._pieces[number]
        yield f'define internal i32 @"{self._name}.{number}"({self._passed}) {_ATTRIBUTES} {{'
        yield self._address(_RETURNED)
        for ref in self._used[number]:
            if ref in self._slots:
                yield self._address(ref)
            if ref in variables:
                type = self._type_of(ref).text
                yield f"{ref} = alloca {type}, {self._space}"
                if ref in self._slots:
                    yield self._load(ref, f"{ref}.old")
                    yield f"store {type} {ref}.old, {self._pointer} {ref}"
            elif ref in self._arrays:
                yield f"{ref} = getelementptr i8, {self._pointer} %arrays, i64 {self._arrays[ref]}"
            elif self._homes.get(ref) != number:
                yield self._load(ref, ref)
        if piece[0][-1] == ":":
            yield f"br label %{piece[0][:-1]}"
        for line in piece:
            yield from self._line(line)
        successors = self._successors(number)
        if "onwards" in successors:
            yield "br label %onwards"
        for label, successor in successors.items():
            yield f"{label}:\nret i32 {successor}"
        yield "}"

    def _line(self, line: str) -> Iterator[str]:
        first, _, rest = line.partition(" ")
        if first == "ret":
            if rest != "void":
                yield f"store {rest}, {self._pointer} {_RETURNED}.slot"
            yield "ret i32 -1"
            return
        yield line
        if first in self._slots:
            yield self._store(first)
        elif first == "store":
            for ref in _VALUE.findall(rest)[-1:]:
                if ref in self._slots and ref in self._function.variables:
                    yield line.replace(f"{self._pointer} {ref}", f"{self._pointer} {ref}.slot")

    def _type_of(self, ref: str) -> Type:
        function = self._function
        if ref == _RETURNED:
            return I8 if function.result is VOID else function.result
        return function.variables[ref][0] if ref in function.variables else function.types[ref]

    def _address(self, ref: str) -> str:
        field = f"i32 0, i32 {self._slots[ref]}"
        return f"{ref}.slot = getelementptr {self._type}, {self._pointer} %frame, {field}"

    def _load(self, ref: str, name: str) -> str:
        return f"{name} = load {self._type_of(ref).text}, {self._pointer} {ref}.slot"

    def _store(self, ref: str) -> str:
        return f"store {self._type_of(ref).text} {ref}, {self._pointer} {ref}.slot"

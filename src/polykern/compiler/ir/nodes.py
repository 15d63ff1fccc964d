"""The nodes of the IR.

A kernel's body is the code of one work-item: a block of statements. A statement is an instruction (a
`Value`, see `operations`), an `If`, a `Scope`, a `Loop` or a `Jump`. A value is visible to the rest of its
own block and to the blocks nested there. It leaves a block only by a jump, as the result of a scope, so that
`break`, `continue`, `return` and the end of an `if` are all one thing.

Leaves belong to no block and are visible everywhere:

- "constant": `data` is the number.
- "word": a word of the launch; `data` is a `Leaf` with its index.
- "global_id", "group_id", "local_id", "group_count", "group_size", "thread", "each_item", "is_hopeful":
  see `places`.
"""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from polykern.compiler.ir.operations import ALL_WRITES, OPERATIONS
from polykern.compiler.ir.types import BOOL, I64, Type
from polykern.compiler.signature import ArrayWords, Options

_serials = itertools.count(1)
_LEAVES = frozenset(
    {
        "constant",
        "word",
        "global_id",
        "group_id",
        "local_id",
        "group_count",
        "group_size",
        "thread",
        "each_item",
        "is_hopeful",
    }
)


class Value:
    """An instruction and its result; a leaf; or, as a "merge", a scope's result or a loop's parameter.

    `serial` orders values by creation; a leaf's is 0.
    """

    __slots__ = ("args", "data", "op", "serial", "type")

    def __init__(self, op: str, type: Type, args: tuple[Value, ...] = (), data: Any = None) -> None:
        self.op = op
        self.type = type
        self.args = args
        self.data = data
        self.serial = 0 if op in _LEAVES else next(_serials)

    def __repr__(self) -> str:
        return f"<{self.op} {self.type} {self.data if self.serial == 0 else self.serial}>"


class If:
    """Runs one of two blocks, then goes on unless that block jumped."""

    __slots__ = ("condition", "otherwise", "then")

    def __init__(self, condition: Value, then: Block, otherwise: Block) -> None:
        self.condition = condition
        self.then = then
        self.otherwise = otherwise


class Scope:
    """A block that ends only by jumping. `jumps` are those that land behind it, and give it its results."""

    __slots__ = ("body", "jumps", "results", "serial")

    def __init__(self) -> None:
        self.body: Block = []
        self.results: list[Value] = []
        self.jumps: list[Jump] = []
        self.serial = next(_serials)


class Loop:
    """Repeats a block until it jumps out. The parameters take `initial`, and after each trip `following`."""

    __slots__ = ("body", "following", "initial", "parameters")

    def __init__(
        self, parameters: Sequence[Value], initial: Sequence[Value], body: Block, following: Sequence[Value]
    ) -> None:
        self.parameters = parameters
        self.initial = initial
        self.body = body
        self.following = following


class Jump:
    """Leaves an enclosing scope, with a value for each of its results. It ends its block."""

    __slots__ = ("scope", "values")

    def __init__(self, scope: Scope, values: Sequence[Value]) -> None:
        self.scope = scope
        self.values = values


Statement: TypeAlias = Value | If | Scope | Loop | Jump
Block: TypeAlias = list[Statement]


class Buffer:
    """Memory of one element type. Its `space` is one of:

    - "argument": an array of the launch, which `words` describe;
    - "table": the constants in `content`;
    - "local", "private": `length` elements for each group, or for each work-item;
    - "accumulator": a running total of one thread, which only "accumulate" and "total" use.
    """

    __slots__ = ("content", "length", "name", "serial", "space", "type", "words")

    def __init__(
        self,
        name: str,
        type: Type,
        words: ArrayWords | None = None,
        content: builtins.bytes = b"",
        *,
        space: str = "",
        length: int = 0,
    ) -> None:
        self.name = name
        self.type = type
        self.words = words
        self.content = content
        self.space = space or ("argument" if words else "table")
        self.length = length
        self.serial = next(_serials)

    @property
    def bytes(self) -> int:
        return self.length * self.type.bytes


ALIGNMENT = 16


class Kernel(NamedTuple):
    """A work-item's code, with what is known about the launches that run it."""

    name: str
    rank: int
    words: int
    options: Options
    body: Block
    local_size: tuple[int, ...] | None = None  # set if it uses groups
    small: frozenset[Buffer] = frozenset()  # every offset into these fits in 32 bits, with room to spare
    is_modest: bool = False  # and so does every id and size
    # Each thread runs these once, before and after whichever work-items it is given.
    prologue: Sequence[Statement] = ()
    epilogue: Sequence[Statement] = ()
    is_relaxed: bool = False  # every check for overflow in it counts, whatever uses the result
    is_team: bool = False  # it had tiles, and each of its groups is one work-item of the launch
    aligned: frozenset[Buffer] = frozenset()  # these start at a multiple of `ALIGNMENT` bytes
    order: tuple[int, ...] = ()  # of the loops over its dimensions, if not the usual; a folded one has none
    block: tuple[int, int] | None = None  # rows and columns, if the last two loops go block by block
    crossed: tuple[Buffer, ...] = ()  # gangs lie across these

    @property
    def dimensions(self) -> Sequence[int]:
        """From the outermost loop's to that along which gangs lie."""
        return self.order or range(self.rank)


class Leaf(NamedTuple):
    """Which word or dimension a leaf stands for, and the bounds that it keeps if it is an integer."""

    number: int
    low: int
    high: int


def constant(type: Type, number: Any) -> Value:
    number = type.wrap(number)
    return leaf("constant", type, number.hex() if number != number else number, repr(number))


def word(type: Type, index: int, low: int | None = None, high: int | None = None) -> Value:
    bounds = type.low if low is None else low, type.high if high is None else high
    return leaf("word", type, Leaf(int(index), *bounds))


def address_word(index: int) -> Value:
    """An array's address, or an end of it. Its lower bound tells it from a length and from a scalar."""
    return word(I64, index, low=-1)


@lru_cache(maxsize=1 << 14)
def leaf(op: str, type: Type, data: Any, spelling: str = "") -> Value:
    """Equal leaves are one object, so that equal instructions look equal. `spelling` tells 0.0 from -0.0."""
    return Value(op, type, (), float(data) if isinstance(data, str) else data)


TRUE, FALSE = constant(BOOL, True), constant(BOOL, False)


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    """The blocks directly inside a statement."""
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, Scope | Loop) else ()


def operands_of(statement: Statement) -> Sequence[Value]:
    """The values that a statement itself reads, apart from those in its blocks."""
    match statement:
        case Value():
            return statement.args
        case If():
            return (statement.condition,)
        case Loop():
            return (*statement.initial, *statement.following)
        case Jump():
            return statement.values
    return ()


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement at any depth, in the order written."""
    pending = list(reversed(block))
    while pending:
        statement = pending.pop()
        yield statement
        if type(statement) is not Value:
            for inner in reversed(blocks_of(statement)):
                pending += reversed(inner)


def instructions(block: Sequence[Statement]) -> Iterator[Value]:
    return (statement for statement in walk(block) if type(statement) is Value)


def cost(block: Sequence[Statement]) -> int:
    """Roughly, in simple instructions, if each ran once."""
    return sum(OPERATIONS[value.op].cost for value in instructions(block))


def defined_in(block: Sequence[Statement]) -> set[Value]:
    """The instructions, results and parameters at any depth."""
    defined: set[Value] = set()
    for statement in walk(block):
        if isinstance(statement, Scope | Loop):
            defined.update(statement.results if isinstance(statement, Scope) else statement.parameters)
        elif isinstance(statement, Value):
            defined.add(statement)
    return defined


def exits(block: Block) -> Iterator[Scope]:
    """The scopes outside a block that it jumps to."""
    inside: set[Scope] = set()
    for statement in walk(block):
        if isinstance(statement, Scope):
            inside.add(statement)
        elif isinstance(statement, Jump) and statement.scope not in inside:
            yield statement.scope


def escapes(block: Block) -> bool:
    return any(exits(block))


def expectation(condition: Value) -> bool | None:
    """Whether a condition is nearly always true, or nearly never; None if that is not known."""
    if condition.op == "not":
        return {True: False, False: True, None: None}[expectation(condition.args[0])]
    return False if condition.op == "rarely" else None


def written_arrays(block: Block) -> frozenset[int]:
    """The arguments that it may write, each as the index of its first word."""
    return frozenset(v.data.words.address for v in instructions(block) if v.op in ALL_WRITES and v.data.words)


def has_loops(block: Block) -> bool:
    return any(isinstance(statement, Loop) for statement in walk(block))


def insert_before(block: Block, additions: Mapping[Statement, Block]) -> None:
    """Place each addition before its statement, at whatever depth that stands."""
    for statement in block:
        for inner in blocks_of(statement):
            insert_before(inner, additions)
    block[:] = [placed for statement in block for placed in (*additions.get(statement, ()), statement)]


def inputs_of_merges(block: Block) -> dict[Value, Sequence[Value]]:
    """For each result of a scope and parameter of a loop, the values that it may take."""
    inputs: dict[Value, Sequence[Value]] = {}
    for statement in walk(block):
        if isinstance(statement, Scope):
            inputs.update(
                zip(statement.results, zip(*(j.values for j in statement.jumps), strict=True), strict=True)
            )
        elif isinstance(statement, Loop):
            pairs = zip(statement.initial, statement.following, strict=True)
            inputs.update(zip(statement.parameters, pairs, strict=True))
    return inputs


def terminates(block: Block) -> bool:
    """Whether control never runs past the end of a block."""
    last = block[-1] if block else None
    if isinstance(last, If):
        return terminates(last.then) and terminates(last.otherwise)
    return isinstance(last, Jump | Loop)

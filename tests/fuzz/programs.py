"""Random kernels: statements around the expressions. Every loop ends, and no two work-items race."""

import re
from contextlib import contextmanager
from typing import NamedTuple

from tests.fuzz.expressions import (
    FLOATS,
    INTEGERS,
    SMALL,
    STORED,
    TYPES,
    WIDE,
    Expressions,
    Input,
    Name,
)
from tests.fuzz.forms import LIBRARY

ROW, FAR = 5, 4000
SCALARS = ("a", "b", "c", "big", "s", "t")
_IDS = ("p", "r", "i")
_SIZES = ("depth", "height", "n")
# Along the last dimension, the element that is a work-item's own.
_OWN = (
    "i",
    "i",
    "n - 1 - i",
    "2 * i",
    "i + 1",
    "(i + 1) % n",
    "order[i]",
    "i + a",
    "i ^ 1",
    "2 * (n - i) - 1",
)
# Loops whose variable {j} stays inside extent {n}, with the indices that they make safe.
_SWEEPS = (
    ("range({n})", "{j}", "{n} - 1 - {j}"),
    ("range(1, {n})", "{j}", "{j} - 1"),
    ("range({n} - 1)", "{j}", "{j} + 1"),
    ("range({n} - 1, -1, -1)", "{j}"),
    ("reversed(range({n}))", "{j}"),
    ("range(i, {n}, n)", "{j}"),
    ("range(0, {n} - 1, 2)", "{j}", "{j} + 1"),
    ("range({n} // 2)", "2 * {j}", "2 * {j} + 1"),
    ("range(max(i - 2, 0), min(i + 3, {n}))", "{j}"),
    ("range(min(i, {n} - 1), 0, -3)", "{j}", "{j} - 1"),
    ("range(i % 4, {n}, abs(b) + 3)", "{j}"),
    ("range(i + 1)", "{j}", "i - {j}"),
    ("range(a)", "i + {j}", "{j}"),
    ("range(3)", "i + {j}", "2 * i + {j}"),
    ("range(i, i + a)", "{j}"),
)


class Program(NamedTuple):
    """`arrays` has each array parameter's type and its extents, as numbers or names such as "room"."""

    source: str
    rank: int
    arrays: dict
    scalar_type: str
    parameters: tuple
    widths: tuple
    has_groups: bool


class Writer(Expressions):
    """Writes a kernel with a little of everything."""

    most_statements = 14
    leaves_one_block_in = 4
    ranks = 1, 1, 2, 1, 3
    widths = 5, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 37, 63, 64, 65, 67, 130
    has_groups = False

    def __init__(self, draw):
        super().__init__(draw)
        self.lines, self.helpers = [], []
        self.count = self.indent = self.loops = 0
        self.budget = self.number(2, self.most_statements)
        self.places = []  # `Name`s of the elements that are this work-item's own
        self.results = None  # in a helper, the types that it returns

    def program(self):
        rank = self.rank = self.pick(self.ranks)
        first, second, third, scalar = (self.pick(STORED) for _ in range(4))
        arrays = self.arrays = {
            "x": (first, ("room",)),
            "y": (second, ("room",)),
            "idx": ("int32", ("room",)),
        }
        arrays |= {"m": (third, ("room", "room")), "order": ("int32", ("order",))}
        self.inputs = [
            Input(name, type, len(shape)) for name, (type, shape) in arrays.items() if name != "order"
        ]
        arrays["z"] = "int32", (FAR,)
        self.names = [Name("big", "int", WIDE), Name("s", "float"), Name("t", scalar)]
        self.names += [Name(name, "int", 2**10) for name in ("b", "a", "n", *_IDS[-rank:])]
        for names, type, tail in (
            (("out", "twin"), first, ()),
            (("other",), second, ()),
            (("rows",), third, (ROW,)),
        ):
            own, shape = self._own(rank)
            for name in names:
                arrays[name] = type, (*shape, *tail)
                self.places.append(Name(f"{name}[{own}{', {}' * len(tail)}]", type))
        self.indent = 1
        self.say(f"{', '.join(_IDS[-rank:])} = pk.global_id({'0' * (rank == 1)})")
        self.say(f"{', '.join(_SIZES[-rank:])} = pk.global_size({'0' * (rank == 1)})")
        self.begin()
        for _ in range(self.number(0, 3)):
            self.declare()
        while self.budget > 0:
            self.statement()
        self.end()
        for name, type, kinds in (
            ("hashes", "int64", ("int", "bool_", *INTEGERS)),
            ("sums", "float64", ("float", *FLOATS)),
        ):
            terms = [
                f"np.{type}({n.text}) * {2 * k + 1}"
                for k, n in enumerate(self.names)
                if n.type in kinds and n.text[0] == "v"
            ]
            if terms:
                arrays[name] = type, ("ids",) * rank
                self.say(f"{name}[{', '.join(_IDS[-rank:])}] = {' + '.join(terms)}")
        body = "\n".join(self.lines)
        parameters = tuple(name for name in (*arrays, *SCALARS) if re.search(rf"\b{name}\b", body))
        source = "\n".join([*self.helpers, f"def kernel({', '.join(parameters)}):\n{body}\n"])
        source = "\n".join(
            [*(text for name, text in LIBRARY.items() if re.search(rf"\b{name}\b", source)), source]
        )
        arrays = {name: arrays[name] for name in parameters if name in arrays}
        return Program(source, rank, arrays, scalar, parameters, self.widths, self.has_groups)

    def begin(self):
        """Where a theme adds its own arrays and first lines."""

    def end(self):
        """Where a theme adds its last lines."""

    def _own(self, rank):
        """An index that no other work-item has, and the extents of an array for it."""
        outer = _IDS[-rank:-1]
        if rank > 1 and self.chance(4):
            return ("r * n + i" if rank == 2 else "(p * height + r) * n + i"), ("all",)
        indices, shape = [*outer, self.pick(_OWN)], [*["ids"] * len(outer), "room"]
        order = self.pick([1, 1, -1])
        return ", ".join(indices[::order]), tuple(shape[::order])

    def say(self, line):
        self.lines.append("    " * self.indent + line)

    def fresh(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    @contextmanager
    def nested(self, header, *, is_loop=False):
        self.say(header)
        saved = list(self.names), list(self.inputs), list(self.elements)
        self.indent, self.loops = self.indent + 1, self.loops + is_loop
        yield
        self.indent, self.loops = self.indent - 1, self.loops - is_loop
        self.names, self.inputs, self.elements = saved

    def block(self, *, may_leave=True):
        self.statement()
        while self.budget > 0 and self.chance(2):
            self.statement()
        if may_leave and self.chance(self.leaves_one_block_in):
            self.say(self.exit())

    def exit(self):
        word = self.pick(["break", "continue", "break", "return"] if self.loops else ["return"])
        return self.returning() if word == "return" else word

    def returning(self):
        return f"return {', '.join(self.value(type, 1) for type in self.results or ())}".rstrip()

    def statement(self):
        self.budget -= 1
        simple = self.store, self.assign, self.assign, self.declare, self.store
        if self.budget < 0 or self.indent > 4:
            return self.one_of(*simple[:3])
        loops = (self.counted_loop, self.while_loop, self.sweep, self.counted_loop) if self.loops < 3 else ()
        rare = self.leave, self.leave, self.swap, self.call, self.view, self.assertion
        rare += self.store_either, self.look_up
        return self.one_of(
            *simple, self.branch, self.branch, self.branch, self.guarded, self.guarded, *loops, *rare
        )

    # Simple statements

    def some_type(self):
        return self.pick(["int", *(array.type for array in self.inputs), "int", self.pick(TYPES)])

    def expression(self, name, depth=2):
        return self.int(depth, name.bound // 2).text if name.type == "int" else self.value(name.type, depth)

    def variable(self, type):
        """An int is assigned values up to half its bound, which leaves the rest for counting."""
        return Name(self.fresh("v"), type, WIDE if type == "int" and self.chance(4) else SMALL, True)

    def declare(self):
        name = self.variable(self.some_type())
        self.say(f"{name.text} = {self.expression(name, self.number(0, 3))}")
        self.names.append(name)

    def assign(self):
        names = [name for name in self.names if name.is_assignable]
        if not names:
            return self.declare()
        name = self.pick(names)
        if name.type == "bool_" or self.chance(3):
            return self.say(f"{name.text} = {self.expression(name)}")
        if name.type == "int":
            return self.say(f"{name.text} {self.pick(['+=', '-='])} {self.int(self.number(0, 2), 8).text}")
        return self.say(f"{name.text} {self.pick('+-*')}= {self.value(name.type, 2)}")

    def swap(self):
        names = [name for name in self.names if name.is_assignable]
        pairs = [(a, b) for a in names for b in names if a != b and a[1:] == b[1:]]
        if not pairs:
            return self.declare()
        first, second = self.pick(pairs)
        other = self.expression(second) if self.chance(2) else first.text
        return self.say(f"{first.text}, {second.text} = {second.text}, {other}")

    def place(self):
        place = self.pick(self.places)
        if "{}" in place.text:
            column = self.pick(["0", "1", f"{self.small_name()} % {ROW + self.slips()}"])
            return place._replace(text=place.text.format(column))
        return place

    def store(self):
        if self.results:
            return self.assign()
        place = self.place()
        if self.chance(3):
            self.elements.append(self.place())
        source = self.pick([place.type, place.type, "int"])
        return self.say(
            f"{place.text} {self.pick(['=', '+=', '=', '*='])} {self.operand(source, place.type, 2)}"
        )

    def store_either(self):
        """Every arm ends by storing to one element."""
        if self.results:
            return self.assign()
        place = self.place()
        for header in f"if {self.condition(1)}:", *[f"elif {self.condition(0)}:"] * self.chance(2), "else:":
            with self.nested(header):
                if self.chance(3):
                    self.assign()
                self.say(f"{place.text} = {self.value(place.type, 1)}")
        return None

    def look_up(self):
        self.use(Name(f"TABLE[{self.index(Input('TABLE', 'int16'), 0, 2)}]", "int16"))

    def assertion(self):
        test = self.condition(1) if self.slips() else f"{self.small_name()} != -{SMALL}"
        self.say(f"assert {test}")

    def view(self):
        array, name = self.pick(self.inputs), self.fresh("w")
        ends = [self.pick(["", "1", "-1", "i", "a", "-3", "b", "i + 4", "n"]) for _ in range(2)]
        part = f"{ends[0]}:{ends[1]}:{self.pick(['', '2', '-1', '-2', '(b or 1)', 'i % 3 + 1'])}"
        if array.ndim == 2:
            index = self.index(array, 0, 1)
            text = self.pick(
                [f"{array.text}[{index}]", f"{array.text}[{part}, i]", f"{array.text}.T[i, {part}]"]
            )
        else:
            alike = self.pick([other for other in self.inputs if other[1:] == array[1:]])
            text = f"{array.text}[{part}]"
            text = f"{text} if {self.condition(1)} else {alike.text}" if self.chance(2) else text
        self.say(f"{name} = {text}")
        with self.nested(f"if len({name}) > 0:"):
            self.inputs.insert(0, Input(name, array.type))
            self.use(Name(self.load(array.type, 1), array.type))
            self.block()

    def use(self, element):
        """Make an element count in the result."""
        self.elements.append(element)
        names = [n for n in self.names if n.is_assignable] + [p for p in self.places[:3] if not self.results]
        name = self.pick(names)
        if name.type in FLOATS or (name.type in INTEGERS and element.type in INTEGERS):
            self.say(f"{name.text} += np.{name.type}({element.text})")
        else:
            self.say(f"{name.text} {'^=' if name.type == 'bool_' else '+='} bool({element.text} > 2)")

    # Control flow

    def branch(self):
        with self.nested(f"if {self.condition(2)}:"):
            self.block()
        while self.budget > 0 and self.chance(4):
            with self.nested(f"elif {self.condition(1)}:"):
                self.block()
        if self.chance(2):
            with self.nested("else:"):
                self.block(may_leave=False)

    def leave(self):
        with self.nested(f"if {self.condition(2)}:"):
            self.say(self.exit())

    def guarded(self):
        array, indices, tests = self.pick(self.inputs), [], []
        for axis in range(array.ndim):
            indices.append(self.fresh("k"))
            self.say(f"{indices[-1]} = {self.offset(2)}")
            tests.append(f"({self.guard(indices[-1], self.extent(array, axis))})")
        element = Name(f"{array.text}[{', '.join(indices)}]", array.type)
        if self.slips():
            self.say(f"assert {' and '.join(tests)}")
            return self.use(element)
        if self.chance(3):
            with self.nested(f"if not ({' and '.join(tests)}):"):
                self.say(self.exit())
            return self.use(element)
        with self.nested(f"if {' and '.join(tests)}:"):
            self.use(element)
            return self.block()

    @contextmanager
    def loop(self, header, *names):
        with self.nested(header, is_loop=True):
            self.names += (Name(name, "int", 2**12) for name in names)
            yield
            self.block(may_leave=self.chance(4))
        if self.chance(4):
            with self.nested("else:"):
                self.block(may_leave=bool(self.loops))

    def trips(self):
        return self.one_of(
            lambda: self.pick(["i % 4", "3", "a % 5", "0", "1", "n % 4", "34" if not self.loops else "2"]),
            lambda: self.int(2, 5).text,
        )

    def counted_loop(self):
        j, start, trips = self.fresh("j"), self.int(1, 2**10).text, self.trips()
        iterables = (
            f"range({trips})",
            f"range({start}, {start} + {trips})",
            f"range({trips}, -1, -1)",
            f"range({start}, {start} + {trips}, {self.pick(['2', '-1', '(b or 1)', 'i % 3 - 1 or 2'])})",
            f"({start}, {trips}, 1)",
        )
        with self.loop(f"for {j} in {self.pick(iterables)}:", j):
            pass

    def while_loop(self):
        j, form = self.fresh("j"), self.number(0, 3)
        self.say(f"{j} = {self.int(1, 40).text if form == 3 else 0}")
        self.names.append(Name(j, "int", 2**12))
        limit = self.trips()
        tests = f"{j} < {limit}", f"{j} < 5 and ({self.condition(1)})", "True", f"{j} > 0"
        with self.loop(f"while {tests[form]}:"):
            self.say(f"{j} {self.pick(['//= 2', '>>= 2', '-= 11']) if form == 3 else '+= 1'}")
            if form == 2:
                with self.nested(f"if {j} > {limit}:"):
                    self.say("break")

    def sweep(self):
        if self.loops:
            return self.counted_loop()
        array, j = self.pick([array for array in self.inputs if array.ndim == 1]), self.fresh("j")
        if self.chance(4):
            item = self.fresh("e")
            with self.loop(
                f"for {j}, {item} in enumerate({array.text}[{self.pick([':7', 'i:i + 3', '::-5'])}]):", j
            ):
                return self.use(Name(item, array.type))
        iterable, *indices = (form.format(j=j, n=self.extent(array)) for form in self.pick(_SWEEPS))
        with self.loop(f"for {j} in {iterable}:", j):
            index = self.pick(indices) + (self.pick([" + 1", " - 1"]) if self.slips() else "")
            return self.use(Name(f"{array.text}[{index}]", array.type))

    def call(self):
        """Define a helper, which takes all that is in scope and that it uses, and call it."""
        if self.results or self.loops > 1:
            return self.branch()
        name, results = self.fresh("helper"), [self.some_type() for _ in range(self.number(1, 2))]
        saved = self.lines, self.indent, self.loops, self.elements
        self.lines, self.indent, self.loops, self.elements, self.results = [], 0, 0, [], results
        outer = [item.text for item in (*self.names, *self.inputs)]
        with self.nested(""):
            self.declare()
            self.block(may_leave=False)
            self.say(self.returning())
        body = "\n".join(self.lines)
        self.lines, self.indent, self.loops, self.elements = saved
        self.results = None
        parameters = ", ".join(text for text in outer if re.search(rf"\b{text}\b", body))
        self.helpers.append(f"def {name}({parameters}):{body}\n")
        targets = [Name(self.fresh("v"), type, 2 * SMALL, True) for type in results]
        self.say(f"{', '.join(target.text for target in targets)} = {name}({parameters})")
        return self.names.extend(targets)

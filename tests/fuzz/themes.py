"""Kernels that dwell on one part of the compiler, and so meet its rare cases far sooner."""

from contextlib import ExitStack

from tests.fuzz import forms
from tests.fuzz.cooperation import Atomics, Groups
from tests.fuzz.expressions import SMALL, STORED, Name
from tests.fuzz.programs import Writer
from tests.fuzz.rare_types import RareTypes, RareTypesInGroups


class Bounds(Writer):
    """Index arithmetic under conditions and in loops, for the proofs that remove checks."""

    most_statements = 6

    def statement(self):
        self.budget -= 1
        simple = self.reach, self.reach, self.count_on, self.name_a_formula
        nested = self.compare, self.compare, self.formula_loop, self.formula_loop
        return self.one_of(*simple, *(nested if self.budget >= 0 and self.indent < 4 else ()))

    def reach(self):
        self.use(self.far_element())

    def name_a_formula(self):
        self.say(f"{(name := self.fresh('v'))} = {self.formula(2)}")
        self.names.append(Name(name, "int", SMALL, True))

    def count_on(self):
        names = [name.text for name in self.names if name.is_assignable and name.type == "int"]
        if not names:
            return self.name_a_formula()
        step = self.pick(
            ["+= 1", "-= 1", "+= a", "+= b", "+= i % 3", "//= 2", "= " + self.pick(["i", "0", "n"])]
        )
        return self.say(f"{self.pick(names)} {step}")

    def compare(self):
        tests = [
            f"{self.formula(1)} {self.pick(['<', '>=', '<=', '>', '!=', '=='])} {self.formula(1)}"
            for _ in range(self.number(1, 2))
        ]
        test = self.pick([" and ", " or "]).join(tests)
        if self.chance(3):
            with self.nested(f"if {test}:"):
                self.say(self.exit())
        else:
            with self.nested(f"if {test}:"):
                self.block()
            with self.nested("else:"):
                self.statement()

    def formula_loop(self):
        j, start = self.fresh("j"), self.formula(1)
        span = self.pick(["a", "3", "i % 4", "-a", "b", *(("n", "i", "-i") if not self.loops else ())])
        step = self.pick(["1", "1", "-1", "2", "(b or 1)", "-3", "n"])
        if self.chance(3):
            self.say(f"{j}, end{j} = {start}, {start} + {span}")
            self.names.append(Name(j, "int"))
            with self.loop(f"while {j} {self.pick(['<', '<='])} end{j}:"):
                self.say(f"{j} += {self.pick(['1', '2', 'n', 'i % 2 + 1'])}")
        else:
            with self.loop(f"for {j} in range({start}, {start} + {span}, {step}):", j):
                pass


class Paths(Writer):
    """Dense branches, loops and exits, for the masks. Every statement leaves a mark that reaches memory."""

    most_statements = 16
    leaves_one_block_in = 2

    def statement(self):
        if not any(name.is_assignable for name in self.names):
            self.declare()
            self.declare()
        self.budget -= 1
        if not (self.loops or self.results) and self.budget >= 0:  # only there do exits carry values
            return self.one_of(self.call, self.counted_loop, self.while_loop, self.call, self.branch)
        loops = (self.counted_loop, self.while_loop) if self.loops < 3 else ()
        nested = (
            self.branch,
            self.branch,
            self.branch,
            self.branch,
            self.leave,
            self.leave,
            self.leave,
            *loops,
        )
        return self.one_of(
            self.mark, self.mark, self.swap, *(nested if self.budget >= 0 and self.indent < 6 else ())
        )

    def trips(self):
        return self.pick(["(i % 5 + 1)", "(a + 2)", "3", "(int(idx[i]) & 7)"])

    def some_type(self):
        return self.pick(["int", "int", self.inputs[0].type])

    def value(self, type, depth):
        if type == "int":
            return self.pick([str(self.number(0, 99)), self.small_name(), "int(idx[i])", "int(idx[a])"])
        return self.leaf(type)

    def expression(self, name, depth=2):
        return self.value(name.type, depth)

    def condition(self, depth):
        if depth > 1 and self.chance(4):
            return f"({self.condition(1)} {self.pick(['and', 'or'])} {self.condition(1)})"
        bit = f"{self.small_name()} & {self.pick('124')}"
        return self.pick(
            [f"idx[i] & {self.pick('124')}", bit, bit, f"i % {self.pick('357')}", super().condition(0)]
        )

    def mark(self):
        name = self.pick([name for name in self.names if name.is_assignable])
        value = self.value(name.type, 0)
        if not self.results and self.chance(4):
            self.record(name)
        elif self.chance(3):
            self.say(f"{name.text} = {value}")
        else:
            self.say(f"{name.text} = ({name.text} * 3 + {value}){' & 1023' * (name.type == 'int')}")

    def record(self, name):
        place, mark = self.places[0], f"np.int64({name.text} > 40) + {self.number(1, 9)}"
        self.say(f"{place.text} = {place.text} * 3 + np.{place.type}({mark})")

    def exit(self):
        line = super().exit()
        if line == "return":
            self.record(self.pick([name for name in self.names if name.is_assignable]))
        elif self.chance(2):
            self.mark()
        return line


class Exits(Paths):
    """Helpers and loops that are nothing but nested branches, most of which end by leaving with a value."""

    most_statements = 3
    widths = 37, 16, 33, 64, 9

    def statement(self):
        if self.loops or self.results:
            self.budget -= 1
            return self.fork(self.number(1, 2))
        self.budget -= 1
        self.declare()
        return self.one_of(self.call, self.call, self.counted_loop)

    def condition(self, depth):
        return self.pick(
            [f"idx[{self.pick(['i', 'i + 1', 'n - i'])}] & {self.pick('12')}", f"i % {self.pick('235')}"]
        )

    def fork(self, depth):
        with self.nested(f"if {self.condition(1)}:"):
            for _ in range(self.number(1, 2) if depth else 0):
                self.one_of(lambda: self.fork(depth - 1), lambda: self.fork(0), self.mark)
            if not depth or not self.chance(4):
                self.say(self.exit())


class Edges(Writer):
    """Stencils, for the split of a row into its interior and its edges."""

    most_statements = 5
    ranks = 1, 1, 1, 2
    widths = 70, 1, 2, 3, 9, 16, 31, 33, 34, 64, 65, 66, 97, 131, 128, 130, 193, 258, 300

    def statement(self):
        self.budget -= 1
        nested = (self.branch, self.leave, self.guarded, self.window) if self.budget >= 0 else ()
        return self.one_of(self.neighbour, self.neighbour, self.neighbour, self.choose, self.store, *nested)

    def offset(self, depth):
        steps = ["1", "2", "a", "b", "17", "0", "n // 2", *(n.text for n in self.names if n.text[0] == "j")]
        return f"(i {self.pick('+-')} {self.pick(steps[::-1])})"

    def limit(self):
        return self.pick(
            ["0", "n - 1", "n", "1", "a", "b", "n - a", "n // 2", "40", "n - 33", "big", "len(x)"]
        )

    def condition(self, depth):
        if depth > 0 and self.chance(3):
            form = self.pick(["({} and {})", "({} or {})", "(not ({}) and {})", "(({}) | ({}))"])
            return form.format(self.condition(depth - 1), self.condition(0))
        moving = self.pick(["i", "i", self.offset(0), f"np.int32({self.offset(0)})", "n - i"])
        sides = [moving, self.limit()][:: self.pick([1, -1])]
        return f" {self.pick(['<', '>', '==', '!=', '<=', '>='])} ".join(sides)

    def neighbour(self):
        array, k = self.pick(self.inputs), self.offset(0)
        n = self.pick(["n", "n", self.extent(array), "max(n - a, 1)", "(n // 2 + 1)"])
        ways = self.pick([forms.NEARLY_CONFINED if self.slips() else forms.CONFINED, forms.AT_EDGES])
        index = "a, " * (array.ndim - 1) + self.pick(ways).format(k=k, n=n)
        self.use(Name(f"{array.text}[{index}]", array.type))

    def choose(self):
        form = self.pick(["min({k}, {n})", "max({n}, {k})", "({k} if {c} else {n})", "({n} if {c} else {k})"])
        self.use(
            Name(f"np.int64({form.format(k=self.offset(0), n=self.limit(), c=self.condition(1))})", "int64")
        )

    def window(self):
        j = self.fresh("j")
        with self.loop(f"for {j} in {self.pick(['range(-1, 2)', 'range(-a, a)', '(-2, 5)'])}:", j):
            self.neighbour()


class Rows(Writer):
    """Each work-item walks along its own rows, which the compiler transposes or takes one at a time."""

    most_statements = 3
    ranks = (1,)
    widths = 5, 1, 3, 8, 9, 16, 17, 33, 37, 67

    def begin(self):
        self.is_flat = self.chance(4)
        shape = ("all columns",) if self.is_flat else ("ids", "columns")
        self.arrays["grid"] = self.pick(STORED), shape
        self.arrays |= dict.fromkeys(("plane", "plane_twin"), (self.pick(STORED), shape))
        self.say(f"columns = {'len(grid) // n' if self.is_flat else 'grid.shape[1]'}")
        self.declare()

    def statement(self):
        if self.loops or self.results:
            return self.one_of(self.assign, self.store, self.leave)
        self.budget -= 1
        return self.one_of(*[self.walk] * 4, self.total, *[self.branch, self.leave] * (self.budget >= 0))

    def cell(self, name, column):
        index = f"i * columns + {column}" if self.is_flat else self.pick(["i, {}", "i][{}"]).format(column)
        return Name(f"{name}[{index}]", self.arrays[name][0])

    def walk(self):
        j = self.fresh("j")
        spans = [("columns", j)] * 3 + [("a, columns", j), ("1, columns", j, f"{j} - 1")]
        spans += ("i % 5, columns", j), ("columns // 2", f"2 * {j}", f"2 * {j} + 1", j)
        spans += (("columns", j, j, f"columns - 1 - {j}", f"({j} + 1) % columns"),)
        span, *columns = self.pick([*spans, ("columns - 1", j, f"{j} + 1"), ("min(columns, 64 + b)", j)])
        stop = self.pick(
            [
                "(i + 1) * columns",
                "min(i * columns + columns, len(grid) - a)",
                "i * columns + min(a, columns)",
            ]
        )
        is_piece = self.is_flat and self.chance(2)
        head = f"for at{j} in range(i * columns, {stop}):" if is_piece else f"for {j} in range({span}):"
        with self.nested(head, is_loop=True):
            if is_piece:
                self.say(f"{j} = at{j} - i * columns")
                columns = [j]
            self.names.append(Name(j, "int", 2**12))
            self.elements.append(self.cell("grid", j))
            if self.chance(3):
                self.put_and_add(j)
            for _ in range(self.number(0, 2) + self.lines[-1].endswith((":", "columns"))):
                source = self.cell(self.pick(["grid", "grid", "plane", "plane_twin"]), self.pick(columns))
                source = self.window(j) if self.chance(8) else source
                self.one_of(
                    lambda source=source: self.put(source, self.pick(columns)),
                    lambda source=source: self.use(source),
                )
            if self.chance(6):
                self.one_of(self.leave, self.assign)

    def window(self, column):
        """A loop within the walk."""
        name, tap = self.fresh("w"), self.fresh("j")
        self.say(f"{name} = np.int32(0)")
        with self.nested(f"for {tap} in range({self.pick(['a', f'{column} % 3'])}):", is_loop=True):
            self.say(f"{name} += np.int32({self.cell('grid', f'({column} + {tap}) % columns').text} > 2)")
        return Name(name, "int32")

    def total(self):
        """Of integers, which may be taken in any order."""
        j, name, type = self.fresh("j"), self.fresh("v"), self.pick(["int32", "int64", "uint8", "int16"])
        element = self.cell("grid", j)
        term = f"np.{type}({element.text}{' > 2' * (element.type[0] not in 'iu' or self.chance(3))})"
        form = self.pick(
            ["{0} + {1}", "{0} - {1}", "max({0}, {1})", "{0} & {1}", "{0} + {1} if {1} & 2 else {0}"]
        )
        self.say(f"{name} = {self.leaf(type)}")
        with self.nested(f"for {j} in range({self.pick('0a')}, columns):", is_loop=True):
            self.say(f"{name} = {form.format(name, term)}")
        self.use(Name(name, type))

    def put_and_add(self, column):
        """As softmax does, which the compiler splits into two loops."""
        place, source, name = self.cell("plane", column), self.cell("grid", column), self.fresh("k")
        text = source.text if source.type[0] != "f" or place.type[0] == "f" else f"{source.text} > 2"
        self.say(f"{name} = np.{place.type}({text}) * 3 + {self.leaf(place.type)}")
        if is_first := self.chance(2):
            self.say(f"{place.text} = {name}")
        total = self.pick(
            [name for name in self.names if name.is_assignable and name.type != "bool_"] or self.places[:1]
        )
        is_safe = place.type[0] != "f" or total.type[0] == "f"
        if total.type in ("int", "float"):
            self.use(Name(name, place.type))
        else:
            self.say(f"{total.text} += np.{total.type}({name}{' > 2' * (not is_safe)})")
        if not is_first:
            self.say(f"{place.text} = {name}")

    def put(self, source, column):
        place = self.cell(self.pick(["plane", "plane", "plane_twin"]), column)
        text = source.text if source.type[0] != "f" or place.type[0] == "f" else f"{source.text} > 2"
        other = self.pick([self.literal(place.type), self.leaf(place.type), self.value(place.type, 1)])
        line = f"{place.text} {self.pick(['=', '=', '+='])} np.{place.type}({text}) + {other}"
        if self.chance(4):
            with self.nested(f"if {self.condition(0)}:"):
                return self.say(line)
        return self.say(line)


class Records(Rows):
    """Each work-item has a record or a small matrix, whose fields the compiler moves together."""

    most_statements = 12

    def begin(self):
        self.shape = self.pick([(3,), (4,), (5,), (6,), (9,), (2, 2), (3, 3), (2, 4)])
        self.own, self.is_flat = self.pick(["i", "i", "order[i]", "n - 1 - i"]), False
        for names in ["grid"], ["plane", "plane_twin"]:
            self.arrays |= dict.fromkeys(names, (self.pick(STORED), ("ids", *self.shape)))
        self.declare()

    def total(self):
        self.use(self.cell("grid", self.field()))

    def cell(self, name, column):
        return Name(f"{name}[{self.own}, {column}]", self.arrays[name][0])

    def field(self):
        return ", ".join(str(self.number(0, length - 1)) for length in self.shape)

    def walk(self):
        def source(field):
            return self.cell(self.pick(["grid", "grid", "plane", "plane_twin"]), field)

        if self.chance(2):
            for _ in range(self.number(1, 4)):
                self.put(source(self.field()), self.field())
            return
        counters = [self.fresh("j") for _ in self.shape]
        with ExitStack() as loops:
            for axis, j in enumerate(counters):
                length = self.pick([self.shape[axis], f"grid.shape[{axis + 1}]"])
                loops.enter_context(self.nested(f"for {j} in range({length}):", is_loop=True))
            field = ", ".join(counters)
            self.put(source(self.pick([field, field, self.field()])), field)


class Sparse(Writer):
    """Loops whose limits and indices are data, so that their checks stay, to be versioned or hoisted."""

    most_statements = 3

    def statement(self):
        if self.loops or self.results:
            return self.one_of(self.assign, self.store, self.assertion)
        self.budget -= 1
        j, k = self.fresh("j"), self.fresh("k")
        start = self.pick(
            ["abs(int(idx[i]))", "abs(int(idx[a]))", "idx[i] + 1", "i", "a", "int(idx[i]) + b + 4"]
        )
        self.say(f"{k} = {start}")
        trips = self.pick(["i % 4", "a", "(idx[i + 1] & 3)", "b % 5", "(i % 5 - 1)"])
        span, index = self.pick([(f"{k}, {k} + {trips}", j), (trips, f"{k} + {j}"), (trips, f"{j} + a")])
        with self.nested(f"for {j} in range({span}):", is_loop=True):
            for _ in range(self.number(1, 3)):
                self.one_of(*[lambda: self.fetch(index, k)] * 4, lambda: self.rely(j, k), self.statement)
            if self.chance(5):
                self.leave()
        return None

    def fetch(self, index, start):
        array = self.pick(self.inputs)
        place = self.pick([index, index, f"idx[{index}] + 1", start, f"{index} + 1"])
        self.use(Name(f"{array.text}[{'i, ' * (array.ndim - 1)}{place}]", array.type))

    def rely(self, j, start):
        """Something that every trip computes alike, and that is safe only behind a test that varies."""
        test = self.pick([f"{start} <= {j} + 200", f"{start} < {j} + len(z)", f"a != {j} + 9"])
        self.say(self.pick([f"assert {test}", f"if not {test}: break", f"if not {test}: continue"]))
        self.use(Name(self.pick([f"z[{start}]", "np.int32(100 // (9 - a))", "z[a * 150]"]), "int32"))


WRITERS = (Paths, Writer, Bounds, Groups, Edges, Rows, Atomics, Sparse, Exits, Groups, Writer)
WRITERS += RareTypes, RareTypesInGroups, Records

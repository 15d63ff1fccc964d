"""Kernels that dwell on one part of the compiler, and so meet its rare cases far sooner."""

from tests.fuzz.expressions import SMALL, Name
from tests.fuzz.programs import Writer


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


WRITERS = (Paths, Writer, Bounds, Writer, Paths)

"""Kernels whose work-items work together: atomics, barriers, local arrays and group operations."""

from contextlib import contextmanager

from tests.fuzz.expressions import FLOATS, INTEGERS, SMALL, STORED, Input, Name
from tests.fuzz.programs import Writer

_ATOMIC_TYPES = ("int32", "float32", "uint32", "int64", "float64", "uint64")
_BINS = ((7,), (1,), (256,), (4096,), (4097,), (3, 5), (70, 70))
# The element of a shared array that is a work-item's own.
_OWN = ("own", "own", "size - 1 - own", "(own + 1) % size", "(own + a) % size")


class Atomics(Writer):
    """Each array is updated in one way, and floats by small whole numbers, so the order does not matter."""

    most_statements = 7

    def begin(self):
        self.updates = {}
        for names in ("bins", "bins_twin"), ("cells",):
            type, shape = self.pick(_ATOMIC_TYPES), self.pick(_BINS)
            op = self.operation(type)
            self.arrays |= dict.fromkeys(names, (type, shape))
            self.updates |= {Input(name, type, len(shape)): op for name in names}
        self.arrays |= {"counter": ("int32", (1,)), "tickets": ("int32", (61,))}

    def operation(self, type):
        return self.pick(["add", "min", "max", "add", *["and", "or", "xor"] * (type in INTEGERS)])

    def statement(self):
        if self.results or self.chance(2):
            return super().statement()
        self.budget -= 1
        return self.one_of(*[self.atomic] * 7, self.ticket)

    def atomic(self):
        array = self.pick([*self.updates, *list(self.updates)[::2]])
        self.update(array, self.updates[array])

    def update(self, array, op):
        fixed = ["0", "a % {}", "{} - 1"]
        forms = self.pick([fixed, fixed, [*fixed, "r % {}"] if self.rank > 1 else ["i // 8 % {}"], [], []])
        indices = [
            self.pick(forms).format(self.extent(array, axis)) if forms else self.index(array, axis, 2)
            for axis in range(array.ndim)
        ]
        is_exact = array.type in INTEGERS and not self.chance(3)
        value = self.value(array.type, 1) if is_exact else self.pick(["1", f"abs({self.int(1, 50).text})"])
        self.say(f"pk.atomic_{op}({array.text}, ({', '.join(indices)}{',' * self.chance(2)}), {value})")

    def ticket(self):
        """Who draws which number is open, but the numbers drawn are not."""
        self.say("pk.atomic_add(tickets, int(pk.atomic_add(counter, 0, 1)) % len(tickets), 1)")


class Groups(Atomics):
    """Uniform control flow around barriers, with any code between them.

    Shared arrays are written only between two barriers, so they may be read anywhere else.
    """

    most_statements = 10
    has_groups = True

    def begin(self):
        super().begin()
        self.is_together, self.way_out, self.shared_loops = True, None, 0
        self.uniform, self.shared, self.private = ["a", "b", "n", "g"], [], []
        own, size, group = "pk.local_id(0)", "pk.local_size(0)", "pk.group_id(0)"
        for d in range(1, self.rank):
            own, size = f"({own}) * pk.local_size({d}) + pk.local_id({d})", f"{size} * pk.local_size({d})"
            group = f"({group}) * pk.group_count({d}) + pk.group_id({d})"
        self.say(f"own, size, g = {own}, {size}, {group}")
        self.names += [Name(name, "int", 2**10) for name in ("g", "size", "own")]
        if self.chance(4):
            self.arrays["board"] = self.pick(STORED), ("all",)
            self.say("ours = board[g * size : (g + 1) * size]")
            self.shared.append(Input("ours", self.arrays["board"][0]))
        self.declare()

    def end(self):
        if self.chance(2):
            self.part("return")

    @contextmanager
    def nested(self, header, *, is_loop=False):
        saved = list(self.uniform), list(self.shared), list(self.private)
        with super().nested(header, is_loop=is_loop):
            yield
        self.uniform, self.shared, self.private = saved

    def statement(self):
        if not self.is_together:
            if self.results or not self.chance(3):
                return Writer.statement(self)
            self.budget -= 1
            return self.one_of(self.read, self.keep, self.read, self.atomic)
        self.budget -= 1
        simple = self.collective, self.exchange, self.apart, self.collective, self.exchange, self.apart
        rare = self.barrier, self.shuffle, self.count_together, self.keep, self.read, self.tree, self.tally
        nested = (
            self.shared_branch,
            self.shared_loop,
            self.shared_loop,
            self.shared_exit,
            *[self.first_few] * 2,
        )
        return self.one_of(*simple, *rare, *(nested if self.budget >= 0 and self.indent < 4 else ()))

    # What each work-item does alone

    @contextmanager
    def alone(self, way_out=None):
        self.is_together, self.way_out = False, way_out
        yield
        self.is_together, self.way_out = True, None

    def exit(self):
        if self.results:
            return super().exit()
        ways = ["break", "continue"] * bool(self.loops) + [self.way_out] * bool(self.way_out)
        return self.pick(ways or ["pass"])

    def guarded(self):
        return super().guarded() if self.results or self.loops or self.way_out else self.branch()

    def apart(self):
        with self.alone():
            self.statement()

    def first_few(self):
        limit = self.pick(["1", "size // 2", "a", "32", "size - 1", "9", self.pick(self.uniform)])
        index = self.pick(["own", f"pk.local_id({self.number(0, self.rank - 1)})"])
        if is_whole_region := self.chance(2):
            self.barrier()
        for _ in range(self.number(1, 2)):
            with self.alone(), self.nested(f"if {index} {self.pick(['<', '==', '<', '>=', '<='])} {limit}:"):
                self.store()
                if self.chance(2):
                    self.block()
        if is_whole_region:
            self.barrier()

    def part(self, way_out):
        """Behind the last barrier of a kernel or of a trip, work-items may go their own ways."""
        with self.alone(way_out):
            with self.nested(f"if {self.condition(0)}:"):
                self.read()
                with self.nested(f"if {self.pick(['own % 3', 'own > 2', self.condition(0)])}:"):
                    self.say(way_out)
                self.assign()
            if self.chance(2):
                self.leave()
            self.block(may_leave=False)

    def read(self):
        if not (arrays := [*self.shared, *self.private]):
            return self.assign()
        array = self.pick(arrays[::-1])
        index = self.pick([*_OWN, "0"]) if array in self.shared and self.chance(2) else self.anywhere(array)
        return self.use(Name(f"{array.text}[{index}]", array.type))

    def anywhere(self, array):
        return self.pick(["0", self.index(array, 0, 2)])

    def keep(self):
        if not self.private or self.chance(3):
            self.private.append(array := Input(self.fresh("mine"), self.pick(STORED)))
            self.say(f"{array.text} = pk.private_array({self.pick([3, 1, 8, 21, 70])}, np.{array.type})")
            if self.chance(3):
                j = self.fresh("j")
                with self.nested(f"for {j} in range(len({array.text}){self.pick(['', ' - 1'])}):"):
                    self.say(f"{array.text}[{j}] = {self.value(array.type, 1)}")
            if self.chance(2):
                self.read()
        array = self.pick(self.private)
        self.say(f"{array.text}[{self.anywhere(array)}] {self.pick(['=', '+='])} {self.value(array.type, 1)}")
        self.read()

    # What they do together

    def barrier(self):
        self.say("pk.barrier()")

    def new_shared(self, types=STORED):
        self.shared.append(array := Input(self.fresh("ours"), self.pick(types)))
        self.say(
            f"{array.text} = pk.local_array(size{self.pick(['', '', ' + 3', ' * 20'])}, np.{array.type})"
        )
        return array

    def exchange(self):
        is_new = not self.shared or self.chance(3)
        array = self.new_shared() if is_new else self.pick(self.shared)
        if is_read := self.chance(3):
            self.read()
        self.say(f"{(value := self.fresh('k'))} = {self.value(array.type, 1)}")
        if is_read or not is_new:
            self.barrier()
        line = f"{array.text}[{self.pick(_OWN)}] {self.pick(['=', '=', '+='])} {value}"
        if self.chance(3):
            with self.nested(f"if {self.pick(['own < size // 2', 'own == 0', self.condition(0)])}:"):
                self.say(line)
        else:
            self.say(line)
        self.barrier()
        self.read()

    def tree(self):
        array, j = self.new_shared(), self.fresh("j")
        self.say(f"{array.text}[own] = {self.value(array.type, 1)}")
        self.say(f"{j} = size // 2")
        self.barrier()
        with self.nested(f"while {j} > 0:"):
            with self.nested(f"if own < {j}:"):
                self.say(f"{array.text}[own] += {array.text}[own + {j}]")
            self.barrier()
            self.say(f"{j} //= 2")
        self.read()

    def tally(self):
        saved, self.elements = self.elements, []  # which may name shared elements
        array = self.new_shared(_ATOMIC_TYPES)
        self.update(array, self.operation(array.type))
        self.barrier()
        self.elements = saved
        self.read()

    def receive(self, type, text):
        self.say(f"{(name := self.fresh('v'))} = {text}")
        self.use(Name(name, type if type != "int" else "float"))
        self.elements.pop()
        self.names.append(Name(name, type, SMALL, True))

    def collective(self):
        type, op = self.some_type(), self.pick(["sum", "max", "scan", "min", "sum", "any", "all"])
        function = f"pk.{self.pick(['group', 'group', 'subgroup'])}_{op}"
        if op in ("any", "all"):
            return self.receive("int", f"int({function}({self.condition(1)}))")
        text = f"{function}({self.value(type, 1)})"
        if type == "int":
            text += " % 1000003"
        elif op in ("min", "max"):
            text += " + 0" * (type in (*FLOATS, "float"))  # either zero may win
        elif type in ("bool_", "int8", "int16", "uint8", "uint16"):
            type = "uint32" if type[0] == "u" else "int32"
        return self.receive(type, text)

    def shuffle(self):
        type, distance = self.some_type(), self.pick(["1", "a", "16", "b", "own % 3", "31", "32", "5"])
        lanes = "min(size - 32 * pk.subgroup_id(), 32)"
        function, source = self.pick(
            [
                ("group_broadcast", f"{self.pick([*self.uniform, '0', '-1'])} % size"),
                *((f"subgroup_shuffle_{way}", distance) for way in ("down", "up", "xor")),
                ("subgroup_shuffle", f"(pk.subgroup_local_id() + {self.small_name()}) % {lanes}"),
                ("subgroup_broadcast", "a" if self.slips() else "0"),
            ]
        )
        self.receive(type, f"pk.{function}({self.value(type, 1)}, {source})")

    def shared_number(self):
        name = self.pick(self.uniform[::-1])
        return self.one_of(
            lambda: name,
            lambda: f"({name} + {self.pick(self.uniform)})",
            lambda: f"int(idx[{name} % 5])",
            lambda: f"pk.group_{self.pick(['max', 'sum', 'min'])}({self.int(0, 100).text})",
        )

    def shared_condition(self):
        return self.one_of(
            lambda: f"{self.shared_number()} {self.pick(['& 1', '% 3 == 0', '> 1', '& 2'])}",
            lambda: f"{self.pick(self.uniform[::-1])} % 2 == 0",
            lambda: f"pk.group_{self.pick(['any', 'all'])}({self.condition(0)})",
        )

    def count_together(self):
        counts = [name for name in self.uniform if name[0] == "u"]
        name = self.pick(counts) if counts and not self.chance(3) else self.fresh("u")
        self.say(f"{name} = ({self.shared_number()} + 1) % 11")
        if name not in counts:
            self.uniform.append(name)
            self.names.append(Name(name, "int", 11))

    def shared_block(self):
        self.block(may_leave=False)

    def shared_branch(self):
        with self.nested(f"if {self.shared_condition()}:"):
            self.shared_block()
        if self.chance(2):
            with self.nested("else:"):
                self.shared_block()

    def shared_exit(self):
        with self.nested(f"if {self.shared_condition()}:"):
            if self.chance(2):
                self.statement()
            self.say(self.pick([*["break", "continue"] * 2 * bool(self.shared_loops), "return"]))

    def shared_loop(self):
        j, trips = self.fresh("j"), self.pick(["a", "2", f"{self.shared_number()} % 4", "(g % 2 + 2)"])
        if is_while := self.chance(3):
            self.say(f"{j} = 0")
        self.shared_loops += 1
        with self.nested(f"while {j} < {trips}:" if is_while else f"for {j} in range({trips}):"):
            if is_while:
                self.say(f"{j} += 1")
            self.uniform.append(j)
            self.names.append(Name(j, "int", 8))
            self.shared_block()
            if self.chance(2):
                self.shared_exit()
                self.statement()
            if self.chance(3):
                self.part("continue")
        self.shared_loops -= 1

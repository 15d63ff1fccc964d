"""Kernels that also carry narrow floats, complex numbers and records through their control flow."""

from tests.fuzz.cooperation import Groups
from tests.fuzz.programs import Writer

FIELDS = {"tag": "uint8", "weight": "float32", "count": "int16", "wide": "float64"}
_NARROW = ("float16", "bfloat16")
_FORMS = ("({} + {})", "({} - {})", "({} * {})", "(-{})", "({} if {c} else {})", "({}, {})[i % 2]")
_NARROW_FORMS = (
    "({} / {})",
    "abs({})",
    "min({}, {})",
    "max({}, {})",
    "{T}(np.float32({}) * 3)",
    "{T}(i - a)",
)
_COMPLEX_FORMS = ("{}.conjugate()", "({} + 1j)", "({} - i)", "({} + {}.imag)", "{T}({}.real)")


class RareTypes(Writer):
    """`first` and `second` have the rare type; `samples` and `results` are arrays of it."""

    most_statements = 8

    def begin(self):
        super().begin()
        self.rare = self.pick([*_NARROW, "complex64", "complex128"])
        self.own_ids = ", ".join(("p", "r", "i")[-self.rank :])
        ids = ("ids",) * self.rank
        self.arrays |= {"samples": (self.rare, ("room",)), "results": (self.rare, ids)}
        self.arrays |= {"table": ("record", ("room",)), "records": ("record", ids)}
        self.say("first, second = samples[i], samples[a]")

    def end(self):
        self.say(f"results[{self.own_ids}] += first - second")
        super().end()

    def statement(self):
        if self.results or self.chance(2):
            return super().statement()
        return self.one_of(self.change, self.change, self.observe, self.fill)

    def rare_value(self, depth):
        if depth <= 0 or self.chance(4):
            return self.pick(["first", "second", f"samples[{self.pick(['i', 'a', 'n - i', '2 * i'])}]"])
        form = self.pick([*_FORMS, *(_NARROW_FORMS if self.rare in _NARROW else _COMPLEX_FORMS)])
        operands = [self.rare_value(depth - 1) for _ in range(form.count("{}"))]
        return form.format(*operands, c=self.condition(0), T="samples.dtype.type")

    def change(self):
        target = self.pick(["first", "second", f"results[{self.own_ids}]"])
        self.say(f"{target} {self.pick(['=', '+=', '-='])} {self.rare_value(2)}")

    def observe(self):
        part = "" if self.rare in _NARROW else self.pick([".real", ".imag"])
        test = self.pick([f"first{part} < second{part}", f"first != {self.rare_value(1)}"])
        self.say(f"records[{self.own_ids}]['tag'] += np.uint8({test})")

    def fill(self):
        record, source = f"records[{self.own_ids}]", f"table[{self.pick(['i', 'a', 'n - i', 'idx[i] + 1'])}]"
        field = self.pick(list(FIELDS))
        if self.chance(3):
            return self.say(f"{record} = {source}")
        place = self.pick([f"{record}[{field!r}]", f"records[{field!r}][{self.own_ids}]"])
        return self.say(f"{place} += {source}[{field!r}] * {self.value(FIELDS[field], 1)}")


class RareTypesInGroups(RareTypes, Groups):
    def change(self):
        if not self.is_together or self.chance(2):
            return super().change()
        function = self.pick(["pk.subgroup_shuffle_xor({}, 1)", "pk.group_broadcast({}, a % size)"])
        return self.say(f"first = {function.format(self.rare_value(1))}")

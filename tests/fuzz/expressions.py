"""Random expressions of a given type, for which the language's refinements cannot differ from CPython.

A type is NumPy's name for it, or "int" or "float" for Python's. Both sides of a merge have one type, a float
is tested before it becomes an integer, and each Python int comes with a bound that keeps it within 64 bits.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.fuzz import forms

INTEGERS = ("int32", "int64", "uint8", "uint32", "int16", "uint64", "int8", "uint16")
FLOATS = ("float32", "float64")
STORED = ("int32", "float32", "float64", *INTEGERS[1:])
TYPES = ("int", *STORED, "float", "bool_")
SMALL, WIDE = 2**24, 2**62


class Int(NamedTuple):
    """A Python int, and a bound on its size."""

    text: str
    bound: int


class Name(NamedTuple):
    text: str
    type: str
    bound: int = SMALL  # for a Python int
    is_assignable: bool = False


class Input(NamedTuple):
    """An array or a view that is only read."""

    text: str
    type: str
    ndim: int = 1


@st.composite
def _one_of(draw, makers):
    return makers[draw(st.integers(0, len(makers) - 1))]()


@cache
def _operand_types(type):
    """The pairs of types whose sum has this type."""
    samples = {"int": 1, "float": 1.0}
    values = {name: samples.get(name) or getattr(np, name)(1) for name in TYPES}
    return [(a, b) for a in TYPES for b in TYPES if (values[a] + values[b]).__class__ is getattr(np, type)]


class Expressions:
    """`names` and `inputs` are in scope. A risky program makes slips, which raise if they are reached."""

    def __init__(self, draw):
        self.draw = draw
        self.is_risky = self.chance(2)
        self.names, self.inputs = [], []
        self.elements = []  # `Name`s such as x[k], whose index has been tested

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def pick(self, options):
        """Shrinks towards the first."""
        return options[self.number(0, len(options) - 1)]

    def chance(self, one_in):
        return self.number(1, one_in) == one_in

    def slips(self):
        return self.is_risky and self.chance(5)

    def one_of(self, *makers):
        """What one of these functions makes, as a piece that Hypothesis can drop or replace whole."""
        return self.draw(_one_of(makers))

    # Arrays

    def extent(self, array, axis=0):
        options = [f"{array.text}.shape[{axis}]", f"len({array.text})", f"{array.text}.size"]
        return self.pick(options[: 1 + (axis == 0) + (array.ndim == 1)])

    def guard(self, index, extent):
        return self.pick(forms.NEARLY_INSIDE if self.slips() else forms.INSIDE).format(k=index, n=extent)

    def offset(self, depth):
        """An integer that is likely to be near an array's ends. It is never a negative literal."""
        return self.one_of(
            lambda: f"({self.small_name()} {self.pick('+-')} {self.pick(['1', '2', 'a', 'b', 'i', 'n'])})",
            self.small_name,
            lambda: f"({self.pick(forms.AFFINE)})",
            lambda: f"({self.small_name()} * {self.pick(['2', '3', '-1', 'b'])} + {self.small_name()})",
            lambda: f"(+{self.int(depth - 1, 2**40).text})",
            lambda: self.load("int32", 0) or "i",
            lambda: f"(+{self.formula(2)})",
        )

    def small_name(self):
        return self.pick([n.text for n in reversed(self.names) if n.type == "int" and n.bound <= SMALL])

    def index(self, array, axis, depth):
        if depth <= 0 or self.chance(2):
            is_whole = array.text in ("x", "y", "idx", "m")
            return self.pick(forms.AFFINE) if is_whole else f"i % {self.extent(array, axis)}"
        if self.slips() and self.chance(2):
            return self.offset(depth)
        form = self.pick(forms.NEARLY_CONFINED if self.slips() else forms.CONFINED)
        return form.format(k=self.offset(depth), n=self.extent(array, axis))

    def formula(self, depth):
        """Arithmetic that no reduction confines, of the kind that the compiler has to reason about."""
        if depth <= 0 or self.chance(5):
            return self.pick(["1", "2", "3", "8", "-2", "len(x)"]) if self.chance(4) else self.small_name()
        form = self.pick(forms.FORMULAS)
        values = {
            "d": self.pick(forms.DIVISORS),
            "c": self.condition(0),
            "big": self.pick(["big", "big", "2**31"]),
        }
        return form.format(*(self.formula(depth - 1) for _ in range(form.count("{}"))), **values)

    def far_element(self):
        """z is long and c is its middle, until the launch moves either to where this is just in bounds."""
        return Name(f"z[c + {self.formula(self.number(1, 3))}]", "int32")

    def load(self, type, depth):
        """An element of this type, if an array has one."""
        arrays = [array for array in self.inputs if array.type == type]
        if not arrays:
            return None
        array = self.pick(arrays)
        if array.ndim == 1 and depth > 0 and self.chance(3):
            index = self.offset(depth)
            test = self.guard(index, self.extent(array))
            return f"({array.text}[{index}] if {test} else {self.literal(type)})"
        indices = [self.index(array, axis, depth) for axis in range(array.ndim)]
        return f"{array.text}[{self.pick([', ', '][']).join(indices)}]"

    # Python ints

    def int(self, depth, limit=WIDE):
        text, bound = self._int(depth) if depth > 0 and not self.chance(4) else self._int_leaf()
        if bound <= limit:
            return Int(text, bound)
        size = min(self.pick([limit, 7, 64, 1000]), limit)
        options = (
            f"({text} % {size})",
            f"({text} & {size - 1})",
            f"min(max({text}, -{size}), {size})",
            f"({text} % {size} - {size // 2})",
        )
        return Int(self.pick(options), size)

    def _int_leaf(self):
        if self.chance(3):
            value = self.pick([1, 0, 2, 3, -1, 5, -7, 16, 33, 255, 2**31 - 1, -(2**31), 2**32 + 1, 10**12])
            return Int(f"({value})" if value < 0 else str(value), abs(value))
        name = self.pick([name for name in reversed(self.names) if name.type == "int"])
        return Int(name.text, name.bound)

    def _int(self, depth):
        depth -= 1

        def ring():
            op = self.pick(["+", "-", "*", "+", "&", "|", "^"])
            left = self.int(depth, WIDE // 4)
            right = self.int(depth, WIDE // max(left.bound, 1) if op == "*" else WIDE // 4)
            bound = left.bound * right.bound if op == "*" else 2 * max(left.bound, right.bound, 1)
            return Int(f"({left.text} {op} {right.text})", bound)

        def division():
            left, right = self.int(depth), self.int(depth, WIDE // 2)
            safe = [f"({right.text} | 1)", f"({right.text} or 3)", "n", "2", "3", "8", "-5", "1000003"]
            divisor = right.text if self.slips() else self.pick(safe)
            op = self.pick(["//", "%"])
            return Int(
                f"({left.text} {op} {divisor})", left.bound + 1 if op == "//" else max(right.bound + 1, 2**20)
            )

        def shift():
            left, amount = self.int(depth, 2**40), self.pick(["1", "5", f"({self.int(depth).text} & 15)"])
            op = self.pick([">>", "<<"])
            return Int(f"({left.text} {op} {amount})", left.bound << 15 if op == "<<" else left.bound)

        def low_bits():
            factor = self.pick([self.int(depth).text, "2654435761", "0x9E3779B97F4A7C15"])
            bits = self.pick([8, 16, 31, 32, 48])
            return Int(f"(({self.int(depth).text} * {factor} + {self.int(0).text}) & {2**bits - 1})", 2**bits)

        def choice():
            form = self.pick(
                [
                    "({0} if {c} else {1})",
                    "min({0}, {1})",
                    "max({0}, {1})",
                    "({0} or {1})",
                    "({0} and {1})",
                    "({0}, {1})[bool({c})]",
                ]
            )
            sides = self.int(depth), self.int(depth)
            test = self.condition(depth) if "{c}" in form else ""
            return Int(form.format(*(side.text for side in sides), c=test), max(side.bound for side in sides))

        def unary():
            text, bound = self.int(depth)
            return Int(self.pick(["(-{})", "abs({})", "(~{})"]).format(text), bound + 1)

        def from_integer():
            type = self.pick(INTEGERS)
            bits, text = np.iinfo(type).bits, self.value(type, depth)
            return Int(f"int({text})", 2**bits) if bits < 64 else Int(f"(int({text}) >> 3)", 2**61)

        def from_float():
            text = self.value(self.pick((*FLOATS, "float")), min(depth, 1))
            function = self.pick(["int", "math.floor", "math.ceil", "round"])
            return Int(f"({function}({text}) if abs({text}) < 1000 else 0)", 1000)

        def count():
            return Int(f"int(bool({self.condition(depth)}))", 1)

        return self.one_of(
            ring, ring, ring, division, choice, from_integer, shift, unary, low_bits, from_float, count
        )

    # Values of any type

    def literal(self, type):
        if type == "bool_":
            return self.pick(["np.True_", "np.False_"])
        if type in INTEGERS:
            limits = np.iinfo(type)
            return f"np.{type}({self.pick([1, 0, 3, 100, limits.max, limits.min, limits.max // 3])})"
        text = self.pick(["1.0", "0.5", "0.1", "(-2.25)", "0.0", "(-0.0)", "3.0", "1e10", "1e-30"])
        return text if type == "float" else f"np.{type}({text})"

    def leaf(self, type, depth=0):
        names = [name.text for name in reversed((*self.names, *self.elements)) if name.type == type]
        if names and not self.chance(4):
            return self.pick(names)
        if loaded := not self.chance(5) and self.load(type, depth):
            return loaded
        return self.literal(type) if self.chance(3) else self.cast(type, 0)

    def cast(self, type, depth):
        if type == "bool_":
            return f"np.bool_({self.condition(depth)})"
        function = "float" if type == "float" else f"np.{type}"
        sources = (
            [name.type for name in (*self.names, *self.inputs) if name.type in STORED]
            if depth <= 0
            else STORED
        )
        source = self.pick(["int", *(s for s in sources if type not in INTEGERS or s in INTEGERS)])
        return f"{function}({self.operand(source, type, depth)})"

    def operand(self, type, meets, depth):
        """A value that can be converted to the type that it meets."""
        if type != "int":
            return self.value(type, depth)
        if meets not in INTEGERS:
            return self.int(depth, 2**53).text
        text = self.int(depth, WIDE if self.slips() else min(np.iinfo(meets).max, WIDE)).text
        return f"abs({text})" if meets.startswith("u") and not self.slips() else text

    def value(self, type, depth):
        if type == "int":
            return self.int(depth, SMALL).text
        if depth <= 0 or self.chance(4):
            return self.leaf(type, depth)
        depth -= 1

        def same(form):
            return form.format(*(self.value(type, depth) for _ in range(form.count("{}"))))

        def arithmetic():
            if type == "float":
                return same(
                    self.pick(["({} + {})", "({} * {})", "({} - {})", "({} / 3)", "({} * i)", "(i - {})"])
                )
            types = self.pick(_operand_types(type)) if self.chance(2) else (type, self.pick([type, "int"]))
            left, right = (self.operand(t, type, depth) for t in types)
            if type == "bool_":
                return f"({left} {self.pick('&|^')} {right})" if "int" not in types else left
            if type in FLOATS:
                return f"({left} {self.pick('+*-/')} {right})"
            op = self.pick(["+", "*", "-", "^", "&", "|", ">>", "<<", "//", "%"])
            return (
                f"({left} {op} ({right} | np.{type}(1)))" if op in ("//", "%") else f"({left} {op} {right})"
            )

        def function():
            options = ["min({}, {})", "max({}, {})", "abs({})", "({}, {}, {})[i % 3]", "({} or {})"]
            options += ["(-{})"] * (type != "bool_") + ["(~{})", "np.minimum({}, {})"] * (type in INTEGERS)
            options += ["np.sqrt({})", "np.floor({})", "np.rint({})"] * (type in FLOATS)
            return same(self.pick(options))

        def choice():
            return f"({self.value(type, depth)} if {self.condition(depth)} else {self.value(type, depth)})"

        def load():
            return self.load(type, depth + 1) or self.cast(type, depth)

        return self.one_of(arithmetic, arithmetic, load, choice, function, lambda: self.cast(type, depth))

    def condition(self, depth):
        def comparison():
            return self.pick(["<", ">", "==", "!=", "<=", ">="])

        def divergent():
            return self.pick(
                ["i % 2", "i % 3 == 0", "i < a", "i > n // 2", "i == n - 1", "i & 4", "i > 0", "i != 5"]
            )

        def uniform():
            return self.pick(["a > 1", "b < 0", "n > 8", "a == b", "n % 2", "a", "True", "False"])

        def ints():
            return f"{self.int(depth - 1).text} {comparison()} {self.int(0).text}"

        def mixed():
            types = [name.type for name in (*self.names, *self.inputs) if name.type != "int"] or TYPES
            left, right = self.value(self.pick(types), depth - 1), self.value(self.pick([*types, "int"]), 0)
            return f"{left} {comparison()} {right}"

        def chain():
            low, middle, high = self.int(0).text, self.small_name(), self.int(depth - 1).text
            return f"{low} {comparison()} {middle} {comparison()} {high}"

        def logic():
            form = self.pick(["({} and {})", "({} or {})", "(not ({} and {}))", "(not ({}) or {})"])
            return form.format(self.condition(depth - 1), self.condition(depth - 1))

        def guarded():
            array, index = self.pick([a for a in self.inputs if a.ndim == 1]), self.offset(depth)
            return f"({self.guard(index, self.extent(array))} and {array.text}[{index}] > 2)"

        if depth <= 0:
            return self.one_of(
                divergent, uniform, lambda: f"{self.small_name()} {comparison()} {self.small_name()}"
            )
        return self.one_of(divergent, ints, mixed, uniform, logic, chain, guarded, mixed)

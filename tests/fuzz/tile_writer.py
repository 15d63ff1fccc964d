"""Writes a random kernel with tiles.

Its values are integers whose size is tracked, so every type holds them and every order of summing agrees.
Each work-item has its own slab of the arrays that are written.
"""

from random import Random
from typing import NamedTuple

SMALL = 9  # of what variables and arrays hold
FLOATS = "np.float32", "np.float32", "np.float16", "bfloat16", "np.float64"
TYPES = *FLOATS, "np.int32", "np.int8", "np.int64"
_NARROW = "np.float16", "bfloat16", "np.int8"
_LENGTHS = 1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 33, 48, 64
_VIEWS = "", "", "", ".T", "[..., 1:]", "[..., ::2]", "[..., ::-1, :]"


class Term(NamedTuple):
    text: str
    bound: int


class Writer:
    """`arrays` are the source of each argument, and `lines` that of the kernel's body."""

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.is_large = seed % 8 == 0  # with operands that Hopper's copy engine can fetch
        self.lengths = [random.choice((64, 128) if self.is_large else _LENGTHS) for _ in range(3)]
        self.types = [random.choice(TYPES), "np.float32"]
        self.factors = [random.choice(_NARROW[:2] if self.is_large else FLOATS)] * 2
        if not self.is_large and random.random() < 0.2:
            self.factors[1] = random.choice(FLOATS)
        self.depth = random.choice((8, 72, 200) if self.is_large else (0, 1, 7, 16, 33, 64, 270))
        self.arrays = self._arrays()
        self.tiles, self.numbers, self.lines, self.names = {}, ["i", "n"], [], 0
        self._block(1, random.randint(3, 8), in_loop=False)
        for name, (shape, _) in self.tiles.items():
            self.lines.append(f"    {self._store(f'results[i, {name[1:]}]', shape, name, '0')}")
        self.arrays["results"] = (
            f"np.zeros((2, {self.names}, {max(self.lengths)}, {max(self.lengths)}), 'f4')"
        )

    def _extent(self):
        length = self.random.choice(self.lengths)
        return max(length + self.random.choice((0, 0, 0, 8, -8) + (-1, 3, length) * (not self.is_large)), 1)

    def _array(self, shape, type):
        view = self.random.choice(_VIEWS[:4] if self.is_large else _VIEWS)
        *batch, rows, columns = shape
        columns = {"[..., 1:]": columns + 1, "[..., ::2]": 2 * columns}.get(view, columns)
        whole = (*batch, rows, columns)[:: -1 if view == ".T" else 1]
        return f"Part(numbers({whole}, {type}, {self.random.randrange(99)}), lambda x: x{view})"

    def _arrays(self):
        arrays = {
            name: self._array((2, self._extent(), self._extent()), type)
            for name, type in zip("xyz", (*self.types, self.types[0]), strict=True)
        }
        arrays["a"] = self._array((2, self._extent(), self.depth), self.factors[0])
        arrays["b"] = self._array((2, self.depth, self._extent()), self.factors[1])
        arrays["w"] = f"packed(numbers({self.depth, self._extent()}, {self.factors[1]}))"
        return arrays | {"counts": "np.zeros(3, np.int32)"} | ({"z": "x"} if self._chance(0.3) else {})

    def _chance(self, probability):
        return self.random.random() < probability

    def _pick(self, **weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def _shape(self):
        rows, columns = (self.random.choice(self.lengths) for _ in range(2))
        return self.random.choice([(rows, columns)] * 5 + [(rows, 1), (1, columns), (columns,)])

    def _start(self):
        number = self.random.choice(self.numbers)
        return self.random.choice(["0"] * 5 + ["1", "8", "16", number, f"8 * {number}"])

    def _origin(self, shape, start=None):
        return f"({', '.join(start or self._start() for _ in shape)},)"

    def _store(self, slab, shape, tile, start=None):
        return f"pk.tile_store({slab}{'[0]' * (len(shape) == 1)}, {self._origin(shape, start)}, {tile})"

    # Expressions

    def _within(self, term, type, bound):
        if term.bound <= bound:
            return term
        form = self._pick(clip=2, integer=3, modulo=1)
        if form == "clip":
            return Term(f"np.minimum(np.maximum({term.text}, -{SMALL}), {SMALL})", SMALL)
        if form == "modulo":
            return Term(f"({term.text} % 7 - 3)", 3)
        return Term(f"({term.text}.astype(np.int32) % 7 - 3).astype({type})", 3)

    def _converted(self, term, source, type):
        term = self._within(term, source, 100 if type in _NARROW else 10_000)
        return Term(f"{term.text}.astype({type})", term.bound)

    def _small(self, shape, type, depth):
        return self._within(self._tile(shape, type, depth), type, SMALL)

    def _broadcast(self, shape):
        return self.random.choice([shape, shape, shape[-1:], (shape[0], 1) if shape[1:] else (1,)])

    def _tile(self, shape, type, depth):
        """Its bound is at most 10,000, or 100 in a narrow type."""
        if depth <= 0:
            return self._leaf(shape, type)
        form = self._pick(leaf=2, binary=5, scalar=1, where=2, turn=2, reduce=2, product=3 * (len(shape) - 1))
        if form == "leaf":
            return self._leaf(shape, type)
        if form in ("binary", "where"):
            terms = [self._small(each, type, depth - 1) for each in (shape, self._broadcast(shape))]
            first, second = (term.text for term in self.random.sample(terms, 2))
            if form == "where":
                test = self._tile(self._broadcast(shape), self.random.choice(self.types), depth - 2).text
                return Term(f"np.where({test} > 0, {first}, {second})", SMALL)
            forms = "({} + {})", "({} - {})", "({} * {})", "np.maximum({}, {})", "({} // (abs({}) + 1))"
            return Term(self.random.choice(forms).format(first, second), SMALL * SMALL)
        if form == "scalar":
            term, number = self._small(shape, type, depth - 1), self.random.choice(self.numbers)
            if self._chance(0.3):
                return Term(f"({term.text} if {self._condition()} else -{term.text})", SMALL)
            return Term(f"({term.text} + {number})", 2 * SMALL)
        if form == "turn":
            term = self._tile(shape[::-1], type, depth - 1)
            return term._replace(text=f"{term.text}.T")
        return (self._reduced if form == "reduce" else self._product)(shape, type, depth - 1)

    def _leaf(self, shape, type):
        known = [(name, own) for name, own in self.tiles.items() if own[0] in (shape, shape[::-1])]
        form = self._pick(known=12 * bool(known), load=6, full=1, index=1)
        if form == "known":
            name, (own, source) = self.random.choice(known)
            text = name + ".T" * (own != shape or (own == shape[::-1] and self._chance(0.3)))
            return Term(text if source == type else f"{text}.astype({type})", SMALL)
        if form == "full":
            return Term(f"pk.tile_full({shape}, {self.random.choice(self.numbers)}, {type})", SMALL)
        if form == "index":
            down = f"3 * pk.tile_arange({shape[0]})[:, None] + " * (len(shape) - 1)
            return Term(f"(({down}pk.tile_arange({shape[-1]})) % 5).astype({type})", SMALL)
        slab = (
            f"{self.random.choice('xyz')}[i]{self.random.choice(['', '', '.T'])}{'[0]' * (len(shape) == 1)}"
        )
        return Term(f"pk.tile_load({slab}, {self._origin(shape)}, {shape}).astype({type})", SMALL)

    def _reduced(self, shape, type, depth):
        axis, source = self.random.randrange(2), self.random.choice(("np.float32", "np.int32", "np.int8"))
        if shape[1:] and shape[axis] > 1:
            line = self._reduced((1, shape[1]) if axis == 0 else (shape[0], 1), type, depth)
            line = self._within(line, type, SMALL)
            return Term(f"({self._small(shape, type, depth).text} - {line.text})", 2 * SMALL)
        length, how = self.random.choice(self.lengths), self.random.choice(("sum", "sum", "max", "min"))
        whole = (length, shape[-1]) if axis == 0 else (shape[0], length)
        text = f"{self._small(whole, source, depth).text}.{how}({axis}, keepdims={len(shape) == 2})"
        return self._converted(Term(text, SMALL * length), source, type)

    def _product(self, shape, type, depth):
        form, (rows, columns) = self._pick(arrays=3, tiles=3, left=1, right=1), shape
        left, right = self.factors
        if form == "tiles":
            inner = self.random.choice(self.lengths)
            a, b = self._small((rows, inner), left, depth), self._small((inner, columns), right, depth)
            return self._converted(Term(f"({a.text} @ {b.text})", SMALL**2 * inner), "np.float32", type)
        pairs = [("a[i]", "b[i]"), ("a[i]", "w"), ("b[i].T", "a[i].T"), ("a", "b")]
        operands, origin = list(self.random.choice(pairs[:3])), [self._start(), self._start()]
        if form == "arrays":
            own = [("y[i]", "y[i].T")] * (not self.is_large)
            operands = self.random.choice(pairs + own)
        elif self.depth <= 64:
            side, inner = form == "right", max(self.depth + self.random.choice((0, 3, 16)), 1)
            operands[side] = self._small((inner, columns) if side else (rows, inner), left, depth).text
            origin[side] = "0"
        text = f"pk.tile_matmul({', '.join(operands)}, ({', '.join(origin)}), {shape})"
        return self._converted(Term(text, 50_000), "np.float32", type)

    def _number(self):
        """A Python int from 0 to 4."""
        if self._chance(0.3):
            return f"int({self.random.choice('xyz')}[i, 0, 0]) % 5"
        if self._chance(0.2):
            return f"int(pk.atomic_add(counts, i + 1, {self.random.choice(self.numbers)})) % 5"
        tile, how = self._small(self._shape(), "np.float32", 1).text, self.random.choice(("sum", "max"))
        return f"int({tile}.{how}()) % 5"

    def _condition(self):
        return f"{self.random.choice(self.numbers)} {self.random.choice(('> 0', '== 1', '% 2 == 0', '< 3'))}"

    # Statements

    def _block(self, level, count, *, in_loop):
        tiles, numbers = dict(self.tiles), list(self.numbers)
        for _ in range(count):
            self._statement(level, in_loop)
        if level > 1:
            self.tiles, self.numbers = tiles, numbers

    def _name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names - 1}"

    def _statement(self, level, in_loop):
        def say(text):
            self.lines.append("    " * level + text)

        nests, known = level < 3 and bool(self.tiles), bool(self.tiles)
        form = self._pick(
            new=5,
            again=known * (7 if level > 1 else 1),
            store=3,
            number=1,
            effect=1,
            branch=2 * nests,
            loop=3 * nests,
            leave=2 if in_loop else 0.1,
        )
        if form == "new":
            shape, type = self._shape(), self.random.choice(self.types + self.factors[:1])
            say(f"{(name := self._name('t'))} = {self._small(shape, type, self.random.randint(0, 2)).text}")
            self.tiles[name] = shape, type
        elif form == "again":
            names = self.random.sample(list(self.tiles), self.random.randint(1, min(len(self.tiles), 3)))
            values = (self._small(*self.tiles[name], self.random.randint(0, 2)).text for name in names)
            say(f"{', '.join(names)} = {', '.join(values)}")
        elif form == "store":
            shape, slab = self._shape(), f"{self.random.choice('xyz')}[i]{self.random.choice(['', '', '.T'])}"
            say(self._store(slab, shape, self._small(shape, self.random.choice(self.types), 2).text))
        elif form == "number":
            say(f"{(name := self._name('s'))} = {self._number()}")
            self.numbers.append(name)
        elif form == "effect":
            forms = "pk.atomic_add(counts, 0, {})", "x[i, 0, 0] = {}", "y[i, -1, -1] = {}", "assert {} < 5"
            say(self.random.choice(forms).format(self._number()))
        elif form == "leave":
            say(f"if {self._condition()}:")
            say(f"    {self.random.choice(('break', 'continue')) if in_loop else 'return'}")
        elif form == "branch":
            for head in (f"if {self._condition()}:", "else:")[: self.random.randint(1, 2)]:
                say(head)
                self._block(level + 1, self.random.randint(1, 2), in_loop=in_loop)
        else:
            say(f"for {(name := self._name('k'))} in range({self.random.choice([*self.numbers, 'n', '2'])}):")
            self.numbers.append(name)
            self._block(level + 1, self.random.randint(1, 3), in_loop=True)
            self.numbers.remove(name)

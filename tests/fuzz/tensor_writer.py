"""Writes a random function of NumPy expressions. Each value has its exact result, and a bound on the error
of any way to compute it that rounds at most as often as NumPy does."""

import math
from random import Random
from typing import NamedTuple

import ml_dtypes
import numpy as np

_LENGTHS = 1, 1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 33, 64, 65, 100, 130, 256, 300
_RARE_LENGTHS = 0, 0, 1100, 4200, 9000, 33_000, 70_000
_LARGEST = 1000  # value
# Each is monotone, or has a slope of at most 1, on either side of 0.
_CURVES = (
    *("np.tanh({})", "np.exp({})", "np.sqrt(abs({}))", "np.log1p(abs({}))", "np.arctan({})", "{} ** 2"),
    *("{} ** 3", "1 / (abs({}) + 1)", "(abs({}) + 0.5) ** -0.5", "np.clip({}, -1, 0.5)", "np.maximum({}, 0)"),
)


class Value(NamedTuple):
    """`typed` has NumPy's shape and dtype, where float16 stands for the function's 16-bit float."""

    name: str
    text: str
    operands: tuple
    typed: np.ndarray
    exact: np.ndarray
    error: np.ndarray

    @property
    def shape(self):
        return self.typed.shape

    @property
    def most(self):
        return np.abs(self.exact) + self.error

    @property
    def is_float(self):
        return self.typed.dtype.kind == "f"


class _Unfit(Exception):
    """An operation does not suit its operands."""


def _evaluate(template, arrays):
    names = {f"v{n}": array for n, array in enumerate(arrays)}
    with np.errstate(all="ignore"):
        return np.asarray(eval(template.format(*names), {"np": np, "half": np.float16}, names))


class Writer:
    def __init__(self, seed, most_elements, has_float64=True):
        self.random, self._generator = Random(seed), np.random.default_rng(seed)
        self._most_elements, self._has_float64 = most_elements, has_float64
        choice = self.random.choice
        self.half = np.dtype(choice([np.float16, ml_dtypes.bfloat16]))
        self._dtype = choice(["float32", "float32", "float32", "float16", "float64"][: 4 + has_float64])
        self._lengths = [choice([n for n in _LENGTHS if n * n < 2 * most_elements]) for _ in range(3)]
        if self.random.random() < 0.25:
            self._lengths += [choice([n for n in _RARE_LENGTHS if n < most_elements]), 2]
        self.values, self.arguments, self.packed = [], {}, set()
        self._argument(self._shape(choice([0, 1, 2, 2, 2, 2, 3, 3, 3, 4])))
        kinds = self._unary, self._binary, self._select, self._reduce, self._view, self._product, self._join
        weights = [self.random.random() * weight for weight in (2, 4, 1, 4, 4, 4, 1)]
        for _ in range(self.random.randint(2, 16)):
            try:
                self.random.choices(kinds, weights)[0](self._recent())
            except _Unfit:
                pass
        self.results = [self.values[-1], *(self._recent() for _ in range(choice([0, 0, 1, 2])))]
        self.results = [each for each in self.results if each.name not in self.packed] or self.values[:1]

    def _recent(self):
        values = [value for value in self.values if value.name not in self.packed]
        return values[-1 - min(int(self.random.expovariate(0.8)), len(values) - 1)]

    def _shape(self, rank):
        while math.prod(shape := self.random.choices(self._lengths, k=rank)) > self._most_elements:
            rank -= self.random.random() < 0.1
        return tuple(shape)

    def _require_room(self, *lengths):
        if math.prod(max(n, 1) for n in lengths) > self._most_elements:
            raise _Unfit

    def _argument(self, shape, scale=1.0, dtypes=("float32", "float16", "int32", "int8", "bool")):
        if self.values:
            self._require_room(*shape)
        random = self.random
        dtype = np.dtype(self._dtype if random.random() < 0.85 else random.choice(dtypes))
        is_plain = random.random() < 0.7
        order = list(range(len(shape))) if is_plain else random.sample(range(len(shape)), len(shape))
        steps = [1 if is_plain else random.choice([1, 1, 1, 2, -1, 0]) for _ in shape]
        lengths = [shape[axis] * abs(step) + (not is_plain) for axis, step in zip(order, steps, strict=True)]
        data = np.asarray(self._generator.standard_normal(lengths) * (scale if dtype.kind == "f" else 3))
        data = np.array(data > 0 if dtype.kind == "b" else data, self.half if dtype == np.float16 else dtype)
        cuts = (slice(None, None, step or 1) for step in steps)
        ends = (slice(shape[axis] if step else 1) for axis, step in zip(order, steps, strict=True))
        array = np.broadcast_to(data[(*cuts, ...)][(*ends, ...)].transpose(np.argsort(order)), shape)
        self.arguments[name := f"x{len(self.values)}"] = array
        self.values.append(Value(name, "", (), array.astype(dtype), array.astype(float), np.zeros(shape)))
        return self.values[-1]

    def _unit(self, dtype):
        """The relative and the absolute error of a rounding."""
        if dtype.kind != "f":
            return 0, 0
        info = ml_dtypes.finfo(self.half if dtype == np.float16 else dtype)
        return float(info.eps) / 2, float(info.smallest_normal)

    def _add(self, template, operands, error, size=None, terms=0, roundings=2, exact=None):
        """`error` is what the operands' errors cause. Roundings are relative to `size`, and each of the
        `terms` of a sum adds one of at least 32 bits."""
        try:
            typed = _evaluate(template, [each.typed for each in operands])
        except TypeError:
            raise _Unfit from None
        if exact is None:
            exact = _evaluate(template, [each.exact for each in operands])
        exact, (unit, tiny) = np.asarray(exact, float), self._unit(typed.dtype)
        size = np.abs(exact) + error if size is None else size
        error = error + (unit * roundings + min(unit, 2**-24) * terms * 1.01) * size + tiny * roundings
        limit = {"b": 3, "i": 127}.get(typed.dtype.kind, _LARGEST)
        if not np.all(size + error <= limit) or (typed.dtype == np.float64 and not self._has_float64):
            raise _Unfit
        text = template.format(*(each.name for each in operands))
        names = tuple(each.name for each in operands)
        error = np.broadcast_to(error, typed.shape)
        self.values.append(Value(f"t{len(self.values)}", text, names, typed, exact, error))
        return self.values[-1]

    def _linear(self, template, *operands, bound=None, terms=0, roundings=2):
        """`bound` is the operation without its signs."""
        error, size = (
            _evaluate(bound or template, [getattr(each, part) for each in operands])
            for part in ("error", "most")
        )
        return self._add(template, operands, error, size, terms, roundings)

    def _bilinear(self, template, a, b, terms=0):
        size = _evaluate(template, [a.most, b.most])
        error = _evaluate(template, [a.error, b.most]) + _evaluate(template, [a.most, b.error])
        return self._add(template, (a, b), error, size, terms)

    def _number(self, a):
        """So that bools are not added as NumPy adds them."""
        return self._add("{}.astype(np.int32)", [a], a.error, exact=a.exact) if a.typed.dtype == bool else a

    def _float(self, a):
        return a if a.is_float else self._add("{}.astype(np.float32)", [a], a.error, exact=a.exact)

    def _partner(self, a):
        """Something that it can be broadcast with."""
        fitting = []
        for value in self.values:
            pairs = list(zip(a.shape[::-1], value.shape[::-1], strict=False))
            if value.name not in self.packed and all(n == m or 1 in (n, m) for n, m in pairs):
                fitting.append(value)
        if self.random.random() < 0.65:
            other = self.random.choice([each for each in fitting if each is not a] or fitting)
        else:
            rest = a.shape[self.random.randint(0, len(a.shape)) :]
            shape = [self.random.choice([n, n, n, 1] if n != 1 else [1, *self._lengths]) for n in rest]
            other = self._argument(tuple(shape))
        self._require_room(*np.broadcast_shapes(a.shape, other.shape))
        return other

    def _unary(self, a):
        choice, kind = self.random.choice, self.random.random()
        if kind < 0.2:
            dtype = choice(["np.float32", "half", "np.float64"])
            return self._add(f"{{}}.astype({dtype})", [a], a.error, exact=a.exact)
        if kind < 0.4:
            template = choice(["{} * 0.3", "{} / 7", "2 * {}", "-{}", "abs({})", "{}.copy()"])
            return self._linear(template, self._number(a), bound=template.lstrip("-"))
        if kind < 0.45:
            return self._add(choice(["np.zeros_like({})", "np.full_like({}, 1)"]), [a], 0)
        a, template = self._float(a), choice(_CURVES)
        low, high = a.exact - a.error, a.exact + a.error
        exact, *others = (_evaluate(template, [at]) for at in (a.exact, low, high, np.clip(0, low, high)))
        if not np.isfinite(others).all():
            raise _Unfit
        return self._add(template, [a], np.max([np.abs(other - exact) for other in others], 0), roundings=12)

    def _binary(self, a):
        a, b = self.random.sample([self._number(a), self._partner(a)], 2)
        template = self.random.choice(
            ["{} + {}", "{} - {}", "{} * {}", "np.maximum({}, {})", "np.minimum({}, {})"]
        )
        return (
            self._bilinear(template, a, b)
            if "*" in template
            else self._linear(template, a, b, bound="{} + {}")
        )

    def _select(self, a):
        b = self._partner(a)
        if self.random.random() < 0.25 and a.shape[1:]:
            return self._linear(
                f"np.{self.random.choice(['tril', 'triu'])}({{}}, {self.random.randint(-2, 2)})", a
            )
        is_unsure = (np.abs(a.exact - b.exact) <= a.error + b.error) & (a.error + b.error > 0)
        mask = self._add(f"{{}} {self.random.choice(['<', '>=', '!='])} {{}}", [a, b], is_unsure * 1.0)
        if self.random.random() < 0.3:
            return self._add("np.where({}, {}, 1)", [mask, a], a.error + mask.error * (a.most + 1))
        b = self._partner(mask)
        error = a.error + b.error + mask.error * (a.most + b.most)
        return self._add("np.where({}, {}, {})", [mask, a, b], error)

    def _reduce(self, a):
        random, rank = self.random, len(a.shape)
        some = tuple(random.sample(range(rank), random.randint(0, rank)))
        axis = random.choice([-1, -1, -1, random.randrange(rank), some, None] if rank else [None])
        count = math.prod(np.take(a.shape, range(rank) if axis is None else np.array(axis, int)).ravel())
        name = random.choice(["sum", "sum", "mean", "max", "max", "min", "std", "any"] if count else ["sum"])
        how = f"(axis={axis}, keepdims={random.random() < 0.6})"
        if name == "any":
            mask = self._add("{} > 2", [a], (np.abs(a.exact - 2) <= a.error) * 1.0)
            return self._linear("{}.any" + how, mask)
        bound = name if name in ("sum", "mean") else "max"
        terms = count * (name not in ("max", "min")) * (1 + (name == "std"))
        total = self._linear(f"{{}}.{name}{how}", a, bound=f"{{}}.{bound}{how}", terms=terms, roundings=4)
        if "True" in how and random.random() < 0.6:
            self._linear("{} - {}", self._number(a), total, bound="{} + {}")

    def _view(self, a):
        random, rank, shape = self.random, len(a.shape), list(a.shape)
        kind = random.randrange(7) if rank else 0
        if kind == 0 and rank < 4:
            template = f"np.expand_dims({{}}, {random.randint(0, rank)})"
        elif kind <= 2:
            template = random.choice([f"{{}}.transpose({random.sample(range(rank), rank)})", "{}.T"])
        elif kind == 3:
            choices = ":", ":", ":", "1:", ":-1", "::2", "::-1", "2:5", "None"
            parts = [random.choice(choices + ("0", "-1") * bool(n)) for n in shape]
            parts = [part if part != "None" else "None, :" if rank < 3 else ":" for part in parts]
            template = f"{{}}[{', '.join(random.choice([parts, ['...', parts[-1]], parts[:1]]))}]"
        elif kind == 4 and rank < 4:
            factor = random.choice([n for n in range(1, 17) if not shape[axis := rank - 1] % n])
            shape[axis:] = random.sample([factor, shape[axis] // factor], 2)
            template = f"{{}}.reshape({tuple(shape)})"
        elif kind == 5:
            axis = random.randrange(rank)
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
            template = f"{{}}.reshape({tuple(shape)})"
        else:
            shape = [random.choice(self._lengths) if n == 1 else n for n in [1] * (rank < 3) + shape]
            self._require_room(*shape)
            template = f"np.broadcast_to({{}}, {tuple(shape)})"
        return self._linear(template, a, roundings=0)

    def _product(self, a):
        random, a = self.random, self._float(a)
        if not a.shape:
            raise _Unfit
        is_left, length = random.random() < 0.75, random.choice(self._lengths)
        depth = a.shape[-1] if is_left else a.shape[-2:][0]
        own = [
            (value, is_turned)
            for value in self.values
            for is_turned in (False, True)[: len(value.shape)]
            if value.is_float and value.name not in self.packed and value.shape[:-2] in ((), a.shape[:-2])
            if value.shape[-2:][-1 if is_turned == is_left else 0] == depth
        ]
        if own and random.random() < 0.5:
            b, is_turned = random.choice(own)
            b = self._linear("{}.mT", b, roundings=0) if is_turned else b
        else:
            batch = random.choice([(), (), a.shape[:-2], tuple(random.choice([n, 1]) for n in a.shape[:-2])])
            shape = (*batch, *(depth, length)[:: 1 if is_left else -1]) if random.random() < 0.9 else (depth,)
            b = self._argument(shape, 1 / math.sqrt(depth or 1), ("float32", "float16"))
            if is_left and len(shape) == 2 and random.random() < 0.3:
                self.packed.add(b.name)
        a, b = (a, b) if is_left else (b, a)
        self._require_room(
            *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]
        )
        template = "{} @ {}"
        if a.shape[1:] and b.shape[1:] and b.name not in self.packed and random.random() < 0.15:
            template = (
                f"np.einsum('...ik,...kj->{random.choice(['...ij', '...ji', 'i...j', '...i'])}', {{}}, {{}})"
            )
        return self._bilinear(template, a, b, depth * (b.shape[-1] if "...i'" in template else 1))

    def _join(self, a):
        others = [each for each in self.values if each.shape == a.shape and each.name not in self.packed]
        parts = [a, *self.random.choices(others, k=self.random.randint(0, 2))]
        name = self.random.choice(["stack"] * (len(a.shape) < 4) + ["concatenate"] * bool(a.shape))
        axis = self.random.randrange(len(a.shape) + (name == "stack"))
        self._require_room(len(parts), *a.shape)
        return self._linear(f"np.{name}([{', '.join(['{}'] * len(parts))}], {axis})", *parts)

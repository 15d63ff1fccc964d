"""Random graphs. No launch races with itself, and most come close to what the one before them touched."""

import math
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.fuzz.graph_cases import Call, Copy, Fill, GraphCase, Move, Replay, Update, View, dtype_of, moved

_TYPES = ("bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "int32", "uint32", "float32")
_TYPES += "int64", "uint64", "float64", "complex64", "complex128", "record"
_SIZES = (
    (33,),
    (64,),
    (7,),
    (130,),
    (1,),
    (2,),
    (5, 16),
    (8, 8),
    (3, 9),
    (1, 12),
    (6, 1),
    (2, 3, 8),
    (4, 4, 4),
)
_SLACK = 3  # the most that an integer argument adds to an index
_ROW = 3
_SCRATCH = np.empty(1 << 22, np.uint8)  # room for any view, to ask NumPy which overlap
_FORMS = ("plain", "plain", "transposed", "flat", "row", "flat row")
# Along the last dimension: elements that are one work-item's alone, and others that it may read.
_OWN = ("i + a", "i + b", "i + 1", "n - 1 - i", "2 * i", "2 * i + 1", "(i + 1) % n", "i ^ 1", "n + a - i")
_OWN += "np.int32(i) + a", "np.uint8(i + 255) if n < 3 and a > 9 else i", "i + (a if b > 1 else 0)"
_SHARED = ("0", "a", "i // 2", "max(i - 1, 0)", "min(i + 1, n - 1)", "np.uint8(i * 64) // 64", "i * b // 3")
_SHARED += "int(v > 0) + i", "(i * i) % n", "i * (a % 2)"


class _Access(NamedTuple):
    view: View
    index: str  # "{j}" in it stands for a column of the work-item's own row
    is_own: bool = True


class _Kernel:
    """Writes one launch. `v` carries what it has read to what it writes."""

    def __init__(self, graph, size):
        self.graph, self.random, self.size, self.local_size = graph, graph.random, size, None
        self.uses, self.lines = [], []  # each use is an access, and whether it writes
        self.type = "np.float32" if "float" in graph.type else "np.int32"

    def launch(self):
        random, rank = self.random, len(self.size)
        ids, sizes = (", ".join(names[-rank:]) for names in (("p", "r", "i"), ("depth", "height", "n")))
        self.lines += (
            f"{ids} = pk.global_id({'0' * (rank == 1)})",
            f"{sizes} = pk.global_size({'0' * (rank == 1)})",
        )
        self.lines.append(f"v = {self.type}(s)")
        self.load()
        rare = self.load, self.store, self.branch, self.leave, self.loop, self.atomic, self.group, self.check
        for _ in range(random.choice([0, 0, 0, 1, 1, 2, 4])):
            random.choice([*rare, self.branch, self.loop, self.load, self.store])()
        if random.random() < 0.9:
            self.store()
        names = [f"x{number}" for number in range(len(self.uses))]
        source = f"def kernel(a, b, s, {', '.join(names)}):\n" + "".join(
            f"    {line}\n" for line in self.lines
        )
        integers = (
            (random.randint(0, 2), random.randint(0, 3)) if self.graph.is_wild() else self.graph.integers
        )
        scalars = *integers, random.choice([0.5, 3.0, -1.25])
        return Call(source, self.size, self.local_size, (*scalars, *(use.view for use, _ in self.uses)))

    def element(self, writes, column=None, make=None):
        """The text and type of an element that no other work-item of the launch disturbs."""
        tries = (make() if make else self.graph.access(self.size, writes, n > 20) for n in range(1000))
        access = next(each for each in tries if self.graph.is_safe([*self.uses, (each, writes)]))
        if (access, writes) not in self.uses or self.random.random() < 0.2:
            self.uses.append((access, writes))
        if access.is_own:
            self.graph.recent.append((self.size, access))
        index = access.index.format(j=column or self.random.randrange(_ROW))
        text, type = f"x{self.uses.index((access, writes))}[{index}]", access.view.type
        if type == "record":
            field, type = self.random.choice([("weight", "float32"), ("count", "int16"), ("tag", "uint8")])
            text += f"[{field!r}]"
        return text, type

    def say(self, indent, line):
        self.lines.append("    " * indent + line)

    def load(self, indent=0, column=None):
        text, type = self.element(False, column)
        value = f"{text}.real - {text}.imag" if "complex" in type else text
        self.say(indent, f"v = v * {0.75 if 'float' in self.type else 3} + {self.type}({value})")

    def store(self, indent=0, column=None):
        """No NaN is stored, since their payloads may differ."""
        text, type = self.element(True, column)
        value = "(v if abs(v) < 1e4 else np.float32(i))" if "float" in self.type else "v"
        if "complex" in type:
            value = f"np.float32({value}) * (1 + 2j)"
        cast = "bfloat16" if type == "bfloat16" else f"np.{type}"
        adds = "int" in type and self.random.random() < 0.3
        self.say(indent, f"{text} {'+' * adds}= {'v > 1' if type == 'bool' else f'{cast}({value})'}")

    def condition(self):
        return self.random.choice(["v > 2", "v < 0", "i % 3 == 0", "a > 0", "i < n - 1", "s > 1", "b == 1"])

    def branch(self):
        for header in [f"if {self.condition()}:", "else:"][: self.random.randint(1, 2)]:
            self.say(0, header)
            for _ in range(self.random.randint(1, 2)):
                self.random.choice([self.load, self.store, self.store])(1)

    def leave(self):
        if not self.local_size:
            self.lines += f"if {self.condition()}:", "    return"

    def loop(self):
        self.say(0, f"for j in range({self.random.choice([_ROW, 'a', 'i % 3', 'b'])}):")
        for _ in range(self.random.randint(2, 3)):
            self.random.choice([self.load, self.store])(1, self.random.choice(["j", "j", None]))
        if self.random.random() < 0.3:
            self.lines += f"    if {self.condition()}:", "        break"

    def atomic(self):
        def bins():
            view = self.graph.view((4,), self.random.randrange(len(self.graph.types)), "int32")
            return _Access(view, self.random.choice(["0", "i % 4", "int(v > 0)"]), False)

        def own():
            access = self.graph.access(self.size, True, True)
            return access._replace(view=self.graph.view(access.view.shape, access.view.memory, "int32"))

        is_own = self.random.random() < 0.4
        array, index = self.element(True, make=own if is_own else bins)[0][:-1].split("[", 1)
        call = (
            f"pk.atomic_{self.random.choice(['add', 'add', 'max', 'xor'])}({array}, ({index}), np.int32(v))"
        )
        if not is_own and any(f"({array}, " in line for line in self.lines):
            return  # Two kinds of atomic on one element would depend on their order.
        self.say(0, f"v += {self.type}({call} % 8)" if is_own else call)

    def group(self):
        if self.local_size or "    return" in self.lines:
            return
        width = self.graph.group_width if self.size[-1] % self.graph.group_width == 0 else self.size[-1]
        self.local_size, last = (*[1] * (len(self.size) - 1), width), len(self.size) - 1
        if self.random.random() < 0.5:
            return self.say(0, f"v += {self.type}(pk.group_sum(np.int32(v) % 4))")
        self.say(0, f"tile = pk.local_array({width}, {self.type})")
        self.lines += f"tile[pk.local_id({last})] = v", "pk.barrier()"
        return self.say(0, f"v += tile[{width - 1} - pk.local_id({last})]")

    def check(self):
        self.say(0, self.random.choice(["assert a + b < 5", f"v += {self.type}(7 // (a + b - 5))"]))


class Writer:
    def __init__(self, seed):
        random = self.random = Random(f"graph {seed}")
        self.size, self.type = random.choice(_SIZES), random.choice(["float32", "int32"])
        self.group_width, self.pitch = random.choice([2, 4, 8, 16]), random.choice([0, 2 * self.size[-1] + 6])
        usual = random.choice([self.type, self.type, random.choice(_TYPES)])
        self.types = [usual if random.random() < 0.8 else random.choice(_TYPES) for _ in range(7)]
        self.wildness = random.choice([0.02, 0.1, 0.1, 0.3])
        self.recent, self.uses = [], {}
        # A habit is the form that most indices have. With one, the same elements are used more often.
        self.habit = random.choice(
            [None, None, ("row", "i"), ("plain", "i + a"), (random.choice(_FORMS), random.choice(_OWN))]
        )
        self.reuse, self.integers = (
            random.choice([0.35, 0.8]),
            (random.choice([0, 1, 2]), random.choice([0, 1, 3])),
        )

    def is_wild(self):
        return self.random.random() < self.wildness

    def view(self, shape, memory, type=None, writes=True):
        """Most views of one memory start together and have the same strides."""
        random, lengths = self.random, list(shape)
        if len(shape) == len(self.size) > 1:
            lengths[-1] = max(shape[-1], self.pitch)
        order = range(len(shape))[:: -1 if self.is_wild() else 1]
        step = 1 + self.is_wild()
        strides = [
            step * math.prod(lengths[e] for e in order[order.index(d) + 1 :]) for d in range(len(shape))
        ]
        offset, axis = random.choice([1, 1, 2, 3]) * self.is_wild(), random.randrange(len(shape))
        if self.is_wild():
            offset, strides[axis] = offset + strides[axis] * (shape[axis] - 1), -strides[axis]
        elif self.is_wild() and not writes:
            strides[axis] = 0
        type = type or (random.choice(_TYPES) if self.is_wild() else self.types[memory])
        return View(memory, type, tuple(shape), tuple(strides), offset)

    def access(self, size, writes, is_fresh=False):
        """One that was made lately, or nearly that, or a new one."""
        random = self.random
        known = [access for its, access in self.recent[-6:] if its == size]
        memory = random.randrange(len(self.types))
        if known and not is_fresh and random.random() < (self.reuse if writes else 0.8):
            access = random.choice([known[-1], *known])
            if not self.is_wild():
                return access._replace(view=self.alias(access)) if random.random() < 0.2 else access
            memory, view = access.view.memory, access.view
            if random.random() < 0.5:
                return access._replace(view=view._replace(offset=view.offset + 1))
        elif not self.habit and random.random() > 2 * self.wildness:
            return _Access(self.view(size, memory, writes=writes), ", ".join(("p", "r", "i")[-len(size) :]))
        is_own = writes or random.random() < 0.6
        form, last = random.choice(_FORMS), random.choice([*_OWN, *["i"] * 8] if is_own else _SHARED)
        if self.habit and not self.is_wild():
            (form, last), is_own = self.habit, True
        indices, shape = [*("p", "r", "i")[-len(size) : -1], last], [*size[:-1], 2 * size[-1] + _SLACK + 1]
        match form:
            case "transposed":
                indices, shape = indices[::-1], shape[::-1]
            case "flat" if len(size) > 1:
                row = "r" if len(size) == 2 else "(p * height + r)"
                pitch = "n" if last in ("i", "i + a", "i + b", "i + 1", "n - 1 - i") else "(2 * n + 6)"
                indices, shape = [f"{row} * {pitch} + ({last})"], [math.prod(size[:-1]) * (2 * size[-1] + 6)]
            case "row":
                indices, shape = [*indices, "{j}"], [*shape, _ROW]
            case "flat row":
                indices[-1], shape[-1] = f"({last}) * {_ROW} + {{j}}", shape[-1] * _ROW
        return _Access(self.view(shape, memory, writes=writes), ", ".join(indices), is_own)

    def alias(self, access):
        """Another type, over a part of each of the same elements."""
        view, width = access.view, dtype_of(access.view.type).itemsize
        type = self.random.choice([each for each in _TYPES if dtype_of(each).itemsize <= width])
        parts = width // dtype_of(type).itemsize
        strides, offset = (
            tuple(parts * s for s in view.strides),
            parts * view.offset + self.random.randrange(parts),
        )
        return view._replace(type=type, strides=strides, offset=offset)

    def is_safe(self, uses):
        """Whether the last of a launch's uses is apart from each other, or is the very same element."""
        access, writes = uses[-1]
        if writes and 0 in access.view.strides:
            return False
        return all(
            not (writes or wrote)
            or access.view.memory != other.view.memory
            or (access == other and access.is_own)
            or not np.shares_memory(access.view.over(_SCRATCH), other.view.over(_SCRATCH))
            for other, wrote in uses[:-1]
        )

    def command(self, earlier):
        random, size = self.random, self.size
        if self.is_wild() and random.random() < 0.5:
            size = (*size[:-1], max(size[-1] - 1, 1))
        launches = [command for command in earlier if isinstance(command, Call)]
        kind = random.choice(["launch"] * 7 + ["copy", "fill"] + ["again"] * bool(launches))
        if kind == "again":
            return random.choice(launches)
        if kind == "launch":
            kernel = _Kernel(self, size)
            launch = kernel.launch()
            self.uses[launch.source] = kernel.uses
            return launch
        while 0 in (target := self.access(size, True).view).strides:
            pass
        self.recent += [(size, _Access(target, ", ".join(("p", "r", "i")[-len(size) :])))] * (
            target.shape == size
        )
        if kind == "fill":
            return Fill((target, (1, 2, 3, 4.5) if target.type == "record" else random.randint(0, 9)))
        source = self.access(size, False).view
        if source[1:3] != target[1:3]:
            source = self.view(target.shape, source.memory, target.type, writes=False)
        return Copy((target, source))

    def update(self, commands, index, visible):
        """Of a number, or of an array where the launch stays free of races."""
        random, launch = self.random, commands[index]
        position = random.choice([0, 0, 1, 2, random.randrange(len(launch.arguments))])
        if position < 3:
            return Update(
                index, position, random.choice([7.5, -2.0]) if position == 2 else random.randint(0, _SLACK)
            )
        old, views = launch.arguments[position], launch.arguments[3:]
        uses = [
            (use._replace(view=view), writes)
            for (use, writes), view in zip(self.uses[launch.source], views, strict=True)
        ]
        access, writes = uses.pop(position - 3)
        new = self.view(old.shape, random.choice(visible), old.type, writes)
        is_safe = self.is_safe([*uses, (access._replace(view=new), writes)])
        return Update(index, position, new) if is_safe else Replay(1)

    def case(self):
        random, commands = self.random, []
        for _ in range(random.choice([2, 3, 3, 4, 5, 8])):
            commands.append(self.command(commands))
        temporaries = random.sample(range(len(self.types)), random.choice([0, 1, 2, 4]))
        visible = [number for number in range(len(self.types) + 1) if number not in temporaries]
        self.types.append(self.type)  # a memory that no command uses yet
        now, actions = list(commands), [Replay(random.choice([1, 1, 2, 3]))]
        for _ in range(random.choice([0, 0, 1, 2, 4])):
            index = random.randrange(len(now))
            used = {a.memory for command in now for a in command.arguments if isinstance(a, View)}
            first, second = random.sample(visible, 2)
            if first in used and random.random() < 0.4:
                actions.append(Move("swap" if second in used else "replace", first, second))
                now = moved(now, actions[-1])
                for _ in range(random.choice([0, 1, 2]) * (second in used)):
                    actions += Replay(1), Move("swap", second, first)
                    now = moved(now, actions[-1])
            elif isinstance(now[index], Call):
                actions.append(update := self.update(now, index, visible))
                if isinstance(update, Update):
                    arguments = list(now[index].arguments)
                    arguments[update.position] = update.value
                    now[index] = now[index]._replace(arguments=tuple(arguments))
            actions.append(Replay(random.choice([1, 2, 0])))
        given = [a for command in commands for a in command.arguments] + [action[-1] for action in actions]
        ends = (byte_bounds(view.over(_SCRATCH))[1] for view in given if isinstance(view, View))
        memories, nbytes = tuple(self.types), (max(ends) - _SCRATCH.ctypes.data) // 16 * 16 + 32
        return GraphCase(
            memories, nbytes, tuple(temporaries), tuple(commands), tuple(actions), random.random() < 0.3
        )

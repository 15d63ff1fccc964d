"""What `pk` means to CPython, so that it can run a random kernel's text unchanged.

The work-items of a group are greenlets, which take turns to run up to their next barrier or group operation.
"""

import itertools
import operator
from functools import partial, partialmethod, reduce

import numpy as np
from greenlet import getcurrent, greenlet

from tests.language.oracle import quiet

_LANES = 32
_FAULTS = IndexError, ArithmeticError, ValueError, AssertionError


class _NoWrapping(np.ndarray):
    """The one refinement that the oracle needs: a computed negative index is out of bounds."""

    def __getitem__(self, index):
        return super().__getitem__(_not_negative(index))

    def __setitem__(self, index, value):
        super().__setitem__(_not_negative(index), value)


def _not_negative(index):
    for part in index if type(index) is tuple else (index,):
        if type(part) not in (slice, str) and part < 0:
            raise IndexError(f"index {part} is negative")
    return index


def _subgroups(values):
    return [values[first : first + _LANES] for first in range(0, len(values), _LANES)]


def _widened(values):
    if not isinstance(values[0], np.generic) or values[0].itemsize >= 4:
        return list(values)
    kind = values[0].dtype.kind
    return list(map(np.uint32 if kind == "u" else np.int32 if kind in "ib" else np.float32, values))


def _tree(values):
    for distance in 16, 8, 4, 2, 1:
        values = [*map(operator.add, values, values[distance:]), *values[max(len(values) - distance, 0) :]]
    return values[0]


def _sum(values):
    return _tree([_tree(part) for part in _subgroups(_widened(values))])


def _scan(values):
    scanned = []
    for part in _subgroups(_widened(values)):
        for distance in 1, 2, 4, 8, 16:
            part = [*part[:distance], *map(operator.add, part, part[distance:])]
        scanned += [scanned[-1] + value for value in part] if scanned else part
    return scanned


def _extreme(choose, values):
    return next((value for value in values if value != value), choose(values))


def _for_all(function):
    return lambda values: [function(values)] * len(values)


_COMBINATIONS = {
    "sum": _for_all(_sum),
    "min": _for_all(partial(_extreme, min)),
    "max": _for_all(partial(_extreme, max)),
    "any": _for_all(any),
    "all": _for_all(all),
    "scan": _scan,
}
_SHUFFLES = {"up": operator.sub, "down": operator.add, "xor": operator.xor}
_ATOMICS = {
    "add": operator.add,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


class _Polykern:
    """Stands for the module. `ids` and `rank` are the running work-item's ids and number in its group."""

    def __init__(self, size, group):
        self.size, self.group, self.ids, self.rank = size, group, (), 0

    def global_id(self, dimension=slice(None)):
        return self.ids[dimension]

    def global_size(self, dimension=slice(None)):
        return self.size[dimension]

    def local_size(self, dimension):
        return self.group[dimension]

    def local_id(self, dimension):
        return self.ids[dimension] % self.group[dimension]

    def group_id(self, dimension):
        return self.ids[dimension] // self.group[dimension]

    def group_count(self, dimension):
        return self.size[dimension] // self.group[dimension]

    def subgroup_id(self):
        return self.rank // _LANES

    def subgroup_local_id(self):
        return self.rank % _LANES

    def private_array(self, shape, dtype):
        return np.zeros(shape, dtype).view(_NoWrapping)

    def local_array(self, shape, dtype):
        return self._meet(_for_all(lambda _: self.private_array(shape, dtype)))

    def barrier(self):
        self._meet(list)

    def fence(self):
        pass

    def group_broadcast(self, value, index):
        return self._meet(_for_all(list), value)[_not_negative(index)]

    def subgroup_shuffle(self, value, lane):
        return self._in_subgroup(_for_all(list), value)[_not_negative(lane)]

    subgroup_broadcast = subgroup_shuffle

    def _shuffle(self, move, value, distance):
        values, lane = self._in_subgroup(_for_all(list), value), move(self.rank % _LANES, distance)
        return values[lane] if 0 <= lane < len(values) else value

    def _meet(self, function, value=None):
        """Wait for the group. The function takes all its values, and gives each work-item's result."""
        return getcurrent().parent.switch(function, value)

    def _in_subgroup(self, function, value):
        return self._meet(lambda values: reduce(operator.add, map(function, _subgroups(values))), value)

    def _atomic(self, combine, array, index, value):
        old = array[index]
        array[index] = combine(old, array.dtype.type(value))
        return old


for _prefix, _method, _table in (
    ("group", _Polykern._meet, _COMBINATIONS),
    ("subgroup", _Polykern._in_subgroup, _COMBINATIONS),
    ("subgroup_shuffle", _Polykern._shuffle, _SHUFFLES),
    ("atomic", _Polykern._atomic, _ATOMICS),
):
    for _name, _function in _table.items():
        setattr(_Polykern, f"{_prefix}_{_name}", partialmethod(_method, _function))


def _run_group(module, work, members, faults):
    items, results = [greenlet(work) for _ in members], [None] * len(members)
    while True:
        requests = []
        for module.rank, module.ids in enumerate(members):
            requests.append(items[module.rank].switch(results[module.rank]))
        if not faults.keys().isdisjoint(members):
            faults |= {ids: None for ids in members if ids not in faults}
            return
        if not any(requests):
            return
        results = requests[0][0]([value for _, value in requests])


def faults_of(function, size, group, arguments):
    """Run every work-item, and give the exception of each that raised, by its ids.

    The rest of its group has None: they need not stop at once, and what they then compute is unspecified.
    """
    arguments = [v.view(_NoWrapping) if isinstance(v, np.ndarray) else v for v in arguments]
    module, faults, names = _Polykern(size, group), {}, function.__globals__

    def work(_=None):
        try:
            function(*arguments)
        except _FAULTS as error:
            faults[module.ids] = error.with_traceback(None)

    real = dict(names)
    names |= {name: v.view(_NoWrapping) for name, v in real.items() if isinstance(v, np.ndarray)}
    names["pk"] = module
    try:
        with quiet():
            corners = itertools.product(*map(range, [0] * len(size), size, group or [1] * len(size)))
            for corner in corners:
                if group:
                    members = itertools.product(*map(range, corner, map(operator.add, corner, group)))
                    _run_group(module, _quietly(work), list(members), faults)
                else:
                    module.ids = corner
                    work()
    finally:
        names |= real
    return faults


def _quietly(work):
    """NumPy's error state is a context variable, which a greenlet does not inherit."""
    return np.errstate(all="ignore")(work)

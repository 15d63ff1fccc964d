"""Runs a random kernel on a device and in CPython, and compares what they do."""

import itertools
import random
import re
from typing import NamedTuple
from unittest import mock

import numpy as np

import polykern as pk
from polykern.compiler import build
from polykern.compiler.passes import fold_short_rows, halve_integers
from polykern.compiler.targets import cpu_lone_items, gpu_alignment
from tests.fuzz.emulation import faults_of
from tests.fuzz.launches import knobs
from tests.language import oracle

_FOREIGN = ("avx512", "neon", "cuda", "spirv")
ROUTES = (*["specialized"] * 10, *["few"] * 2, *["narrow"] * 4, *["general"] * 3, "narrow general", *_FOREIGN)
"""How a kernel is compiled. "narrow" is for 128-bit vectors, and "few" takes work-items to be long.
A target's name also compiles for that."""

_MOST_EDGES = 2
_numbers = itertools.count()


class Case(NamedTuple):
    """Compiling takes most of the time, so with `has_one_variant` a launch that needs another is left out.

    One that the first variant's guard accepts is still made, and that is where a wrong guard shows.
    """

    source: str
    launches: list
    route: str = "specialized"
    seeks_edges: bool = False
    has_one_variant: bool = False

    def script(self, device):
        """A program that shows the case, to run from the repository's root."""
        launches = "".join(f"    {launch!r},\n" for launch in self.launches)
        return (
            "import numpy as np\nimport polykern as pk\nfrom tests.fuzz.harness import Case, compare\n"
            f'from tests.fuzz.launches import Array, Launch\n\nSOURCE = """\n{self.source}"""\n'
            f"LAUNCHES = [\n{launches}]\n"
            f"compare(pk.device({str(device)!r}), Case(SOURCE, LAUNCHES, {', '.join(map(repr, self[2:]))}))\n"
        )


class Difference(AssertionError):
    """The device and the oracle disagree."""


class _NeedsAnotherVariant(BaseException):
    """Passes through the runtime."""


def _expected(function, launch):
    values, blocks = launch.build()
    return faults_of(function, launch.size, launch.local_size, values.values()), values, blocks


def _edges(function, launch):
    """Pairs of launches that differ by one in an extent or a scalar, of which only the second faults.

    A check that was proved away under a condition that is off by one shows there, and nowhere else.
    """
    found = list(knobs(launch))
    for make, good, bad in random.Random(launch.seed).sample(found, min(len(found), _MOST_EDGES)):
        if _expected(function, make(bad))[0]:
            while abs(good - bad) > 1:
                middle = (good + bad) // 2
                good, bad = (good, middle) if _expected(function, make(middle))[0] else (middle, bad)
            yield make(good)
        yield make(bad)


def differing(actual, expected):
    if actual.dtype.names:
        return np.any([differing(actual[name], expected[name]) for name in actual.dtype.names], axis=0)
    if actual.dtype.kind == "c":
        return differing(actual.real, expected.real) | differing(actual.imag, expected.imag)
    with oracle.quiet():
        return oracle.differing(actual, expected)


def _compare_launch(device, kernel, launch):
    """Whether the launch faults."""
    faults, expected_values, expected = _expected(kernel.__wrapped__, launch)
    values, blocks = launch.build()
    try:
        oracle.launch(device, kernel, launch.size, *values.values(), local_size=launch.local_size)
    except pk.Error as error:
        if not (found := re.search(r"work-item \(?([\d, ]+)", str(error))):
            raise
        wanted = faults.get(tuple(map(int, found[1].split(","))), "none")
        if isinstance(error, ZeroDivisionError) and isinstance(wanted, IndexError):
            if any(getattr(value, "size", 1) == 0 for value in values.values()):
                wanted = error  # x[k % len(x)], where NumPy's k % 0 gives 0
        if wanted is not None and not isinstance(error, type(wanted)):
            raise Difference(f"wrong fault: {error!r}, where Python has {wanted!r}\nin {launch}") from None
        for array in (
            *values.values(),
            *expected_values.values(),
        ):  # only what lies outside them is specified
            if isinstance(array, np.ndarray) and array.flags.writeable:
                array[...] = 0
    else:
        for ids, error in faults.items():
            raise Difference(f"missed fault: work-item {ids} raises {error!r} in Python\nin {launch}")
    for name, block in blocks.items():
        if (wrong := np.flatnonzero(differing(block, expected[name]))[:6]).size:
            raise Difference(
                f"wrong result: the memory of {name} at {wrong} holds {block[wrong]}, "
                f"not {expected[name][wrong]}\nin {launch}"
            )
    return bool(faults)


def _builder(case):
    """`build.build`, taking the case's route."""
    original, route, builds = build.build, case.route, itertools.count()

    def routed(trace, target, words):
        is_first = next(builds) == 0
        if case.has_one_variant and not is_first:
            raise _NeedsAnotherVariant
        if is_first and route in _FOREIGN:
            assert original(trace, build.named_target(route), words).image
        if "narrow" in route and target.triple.startswith("x86"):
            target = target._replace(processor="x86-64", features="")
        return original(trace, target, None if "general" in route else words)

    return routed


def compare(device, case, made=None):
    """Raise if the device differs from the oracle. Gives, for each launch made, whether it faults."""
    function = oracle.define(case.source)
    function.__name__ += str(next(_numbers))  # so that no other route's variants are found in a cache
    kernel, outcomes, made = pk.kernel(function, strict=True), [], [] if made is None else made

    def attempt(launches):
        for launch in launches:
            made.append(launch)
            try:
                outcomes.append(_compare_launch(device, kernel, launch))
            except _NeedsAnotherVariant:
                made.pop()
            except pk.CompileError as error:  # The largest local arrays pass some devices' limit.
                if not ("bytes of local memory" in str(error) and "size * 20" in case.source):
                    raise
                made.pop()

    with (
        mock.patch.object(build, "build", _builder(case)),
        # These are otherwise kept for launches too large for the oracle, and for kernels that they speed up.
        mock.patch.multiple(fold_short_rows, _SHORTEST_COLUMN=2, _FEWEST_ROWS=2),
        mock.patch.multiple(cpu_lone_items, _LONG=0 if case.route == "few" else 1 << 30, _ENOUGH_TRIPS=9),
        mock.patch.object(gpu_alignment, "_FEWEST_ITEMS", 2),
        mock.patch.object(halve_integers, "_SHARE", 0),
    ):
        attempt(case.launches)
        sound = [launch for launch, faults in zip(made, outcomes, strict=True) if not faults]
        if sound and case.seeks_edges:
            attempt(_edges(function, sound[-1]))
    return outcomes

"""Runs a random kernel on a device and in CPython, and has Hypothesis search for one on which they differ."""

import itertools
import random
import re
import time
from typing import NamedTuple
from unittest import mock

import hypothesis
import numpy as np
from hypothesis import strategies as st

import polykern as pk
from polykern.compiler import build
from tests.fuzz.launches import knobs, random_launches
from tests.fuzz.themes import WRITERS
from tests.language import oracle

ROUTES = (
    "specialized",
    "specialized",
    "narrow",
    "specialized",
    "general",
    "specialized",
    "narrow general",
    "foreign",
)
"""How a kernel is compiled. "narrow" is for 128-bit vectors; "foreign" also compiles for other machines."""

_FOREIGN = ("avx512", "neon", "cuda")
_MOST_EDGES = 2
_numbers = itertools.count()


class Case(NamedTuple):
    source: str
    launches: list
    route: str = "specialized"

    def script(self, device):
        """A program that shows the case, to run from the repository's root."""
        launches = "".join(f"    {launch!r},\n" for launch in self.launches)
        return (
            "import numpy as np\nimport polykern as pk\nfrom tests.fuzz.harness import Case, compare\n"
            f'from tests.fuzz.launches import Array, Launch\n\nSOURCE = """\n{self.source}"""\n'
            f"LAUNCHES = [\n{launches}]\n"
            f"compare(pk.device({str(device)!r}), Case(SOURCE, LAUNCHES, {self.route!r}))\n"
        )


class Difference(AssertionError):
    """The device and the oracle disagree."""


@st.composite
def cases(draw):
    """Launches come from a seed, since Hypothesis would favour sizes too small to fill a vector."""
    seed, writer = draw(st.integers(0, 2**32)), draw(st.sampled_from(WRITERS))(draw)
    route, program = writer.pick(ROUTES), writer.program()
    return Case(program.source, random_launches(program, seed), route)


class _NoWrapping(np.ndarray):
    """The one refinement that the oracle needs: a computed negative index is out of bounds."""

    def __getitem__(self, index):
        return super().__getitem__(_not_negative(index))

    def __setitem__(self, index, value):
        super().__setitem__(_not_negative(index), value)


def _not_negative(index):
    for part in index if type(index) is tuple else (index,):
        if type(part) is not slice and part < 0:
            raise IndexError(f"index {part} is negative")
    return index


def _expected(function, launch):
    values, blocks = launch.build()
    arguments = [v.view(_NoWrapping) if isinstance(v, np.ndarray) else v for v in values.values()]
    return oracle.faults_of(function, launch.size, *arguments), values, blocks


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


def _compare_launch(device, kernel, launch):
    """Whether the launch faults."""
    faults, expected_values, expected = _expected(kernel.__wrapped__, launch)
    values, blocks = launch.build()
    try:
        oracle.launch(device, kernel, launch.size, *values.values())
    except pk.Error as error:
        if not (found := re.search(r"work-item \(?([\d, ]+)", str(error))):
            raise
        wanted = faults.get(tuple(map(int, found[1].split(","))))
        if not isinstance(error, type(wanted)):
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
        if (wrong := np.flatnonzero(oracle.differing(block, expected[name]))[:6]).size:
            raise Difference(
                f"wrong result: the memory of {name} at {wrong} holds {block[wrong]}, "
                f"not {expected[name][wrong]}\nin {launch}"
            )
    return bool(faults)


def _builder(route):
    """`build.build`, taking a route."""
    original = build.build

    def routed(trace, target, words):
        for name in _FOREIGN if route == "foreign" else ():
            assert original(trace, build.named_target(name), words).image
        if "narrow" in route and target.triple.startswith("x86"):
            target = target._replace(processor="x86-64", features="")
        return original(trace, target, None if "general" in route else words)

    return routed


def compare(device, case):
    """Raise if the device differs from the oracle. Gives, for each launch made, whether it faults."""
    function = oracle.define(case.source)
    function.__name__ += str(next(_numbers))  # so that no other route's variants are found in a cache
    kernel, outcomes = pk.kernel(function, strict=True), []
    with mock.patch.object(build, "build", _builder(case.route)):
        for launch in case.launches:
            outcomes.append(_compare_launch(device, kernel, launch))
            if not outcomes[-1]:
                outcomes += (_compare_launch(device, kernel, edge) for edge in _edges(function, launch))
    return outcomes


class Search:
    """Tries distinct kernels until one fails, and then shrinks that one for a while."""

    class _Done(BaseException):
        """Passes through Hypothesis."""

    def __init__(self, device, kernels, *, shrink_seconds=60, before=lambda case: None):
        self.device, self.kernels, self.shrink_seconds, self.before = device, kernels, shrink_seconds, before
        self.sources, self.outcomes = set(), []
        self.case = self.error = self._deadline = None

    def run(self, seed):
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=20 * self.kernels,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        )
        @hypothesis.given(cases())
        def attempt(case):
            self._attempt(case)

        try:
            attempt()
        except self._Done:
            pass
        except Exception:
            if not self.error:
                raise
        return self

    def _attempt(self, case):
        if time.monotonic() > self._deadline if self.error else len(self.sources) >= self.kernels:
            raise self._Done
        if not self.error and case.source in self.sources:
            return
        self.sources.add(case.source)
        self.before(case)
        try:
            self.outcomes += compare(self.device, case)
        except Exception as error:
            self._deadline = self._deadline or time.monotonic() + self.shrink_seconds
            if not self.case or len(case.script("")) <= len(self.case.script("")):
                self.case, self.error = case, error
            raise

    def report(self):
        """The failure, as a script with the error in a comment."""
        comment = "".join(f"# {line}\n" for line in f"{type(self.error).__name__}: {self.error}".splitlines())
        return comment + self.case.script(self.device)

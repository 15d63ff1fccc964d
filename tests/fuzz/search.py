"""Makes the kernel of a seed, tries it, and shrinks it if it fails."""

import ast
import contextlib
import re
import time
from random import Random

import hypothesis
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from tests.fuzz.harness import ROUTES, Case, Difference, compare
from tests.fuzz.launches import random_launches
from tests.fuzz.themes import WRITERS

CHOICE_BYTES = 1 << 14
# Without these a loop might not end, or work-items might race.
_NEEDED = re.compile(r"pk\.barrier|j\d+ \S*= |if j\d+ > |ours\d* = ")


class _OutOfTime(BaseException):
    """Passes through Hypothesis."""


@st.composite
def programs_of(draw, writer):
    return writer(draw).program()


def kind_of(error):
    """The same for errors that seem to have one cause."""
    text = re.sub(r"\d+", "", str(error).partition(":" if isinstance(error, Difference) else "\n")[0])
    return f"{type(error).__name__} {text[:60]}"


class Keeping:
    """A trial that shrinks its own case. It has `before` and `_compare`."""

    case = error = kind = None

    def _fails(self, case):
        """Whether a case fails as the first did, and if so it is kept."""
        self.before(case)
        try:
            self._compare(case)
        except Exception as error:
            self.kind = self.kind or kind_of(error)
            if kind_of(error) == self.kind:
                self.case, self.error = case, error
                return True
        return False


class Trial:
    """`before` sees each case before it runs, in case it crashes. Hypothesis's search engine only shrinks."""

    def __init__(self, device, seed, before=lambda case: None):
        self.device, self.seed, self.before = device, seed, before
        self.writer = WRITERS[seed % len(WRITERS)]
        self.case = self.error = self.kind = None
        self.outcomes, self._deadline, self._database = [], float("inf"), InMemoryExampleDatabase()

        @hypothesis.settings(
            database=self._database,
            derandomize=False,  # the default in CI, which excludes a database
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=(hypothesis.Phase.reuse, hypothesis.Phase.shrink),
        )
        @hypothesis.given(programs_of(self.writer))
        def test(program):
            # Launches come from the seed, since Hypothesis would favour sizes too small to fill a vector.
            chooser, launches = Random(f"route {seed}"), random_launches(program, seed)
            route, has_one_variant = chooser.choice(ROUTES), chooser.random() < 0.75
            assert not self._fails(Case(program.source, launches, route, True, has_one_variant))

        self._test = test
        try:
            test.hypothesis.fuzz_one_input(Random(seed).randbytes(CHOICE_BYTES))
        except AssertionError:
            if not self.error:
                raise

    def _fails(self, case):
        """Whether a case fails as the first did. The shortest that does is kept, with its launches."""
        if time.monotonic() > self._deadline:
            raise _OutOfTime
        self.before(case)
        made = []
        try:
            self.outcomes += compare(self.device, case, made)
        except Exception as error:
            self.kind = self.kind or kind_of(error)
            if kind_of(error) != self.kind:
                return False
            if not self.case or len(case.source) <= len(self.case.source):
                self.case, self.error = Case(case.source, made, case.route), error
            return True
        return False

    def shrink(self, seconds):
        """Hypothesis simplifies the choices, and then statements are dropped, which is quicker."""
        for share, step in (0.3, self._test), (0.7, self._prune):
            self._deadline = time.monotonic() + share * seconds
            with contextlib.suppress(_OutOfTime, AssertionError, hypothesis.errors.HypothesisException):
                step()
        return self

    def _prune(self):
        self._fails(self.case._replace(launches=self.case.launches[-1:]))
        while sum(map(self._drop, range(self.case.source.count("\n"), 0, -1))):
            pass

    def _drop(self, line):
        """Try without the statement that starts on a line."""
        lines, nodes = self.case.source.splitlines(keepends=True), ast.walk(ast.parse(self.case.source))
        node = next((n for n in nodes if isinstance(n, ast.stmt) and n.lineno == line), None)
        if not node or isinstance(node, ast.Pass) or _NEEDED.match(lines[line - 1].lstrip()):
            return False
        if isinstance(node, ast.Break) and _NEEDED.match(lines[line - 2].lstrip()):
            return False
        before, after = "".join(lines[: line - 1]), "".join(lines[node.end_lineno :])
        filler = " " * node.col_offset + "pass\n" if lines[line - 2].endswith(":\n") else ""
        return self._fails(self.case._replace(source=before + filler + after))

    def report(self):
        """The failure, as a script with the error in a comment."""
        text = f"seed {self.seed} ({self.writer.__name__})\n{type(self.error).__name__}: {self.error}"
        return "".join(f"# {line}\n" for line in text.splitlines()) + self.case.script(self.device)

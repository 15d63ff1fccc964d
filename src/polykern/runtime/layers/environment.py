"""`POLYKERN_LAYERS`: layers that are on from the first use of a device until the process ends."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from functools import cache, partial

from polykern import adapters
from polykern.errors import ArgumentValueError
from polykern.runtime.layers import text
from polykern.runtime.layers.leaks import Leaks
from polykern.runtime.layers.log import Log
from polykern.runtime.layers.profiling import Profile
from polykern.runtime.layers.stack import Layer
from polykern.runtime.layers.timing import Span
from polykern.runtime.layers.tracing import DEFAULT_PATH, Nvtx, Trace
from polykern.runtime.locks import SETUP

_NAME = "POLYKERN_LAYERS"


class _Mock(Layer):
    """Wildcards, and so "gpu", choose the mock devices first."""

    operations: frozenset[str] = frozenset()

    def __init__(self) -> None:
        adapters.BY_NAME_ONLY.discard("mock")


class SummarizedTrace(Trace):
    """For a whole process: at its end it prints a profile's table, and where the timeline is."""

    def __init__(self, path: str | os.PathLike[str] = DEFAULT_PATH) -> None:
        super().__init__(path)
        self._profile = Profile()

    def add(self, span: Span) -> None:
        super().add(span)
        self._profile.add(span)

    def finish(self) -> None:
        super().finish()
        print(f"{self._profile}\npolykern: the trace is in {text.printable(self.path)}", file=sys.stderr)


class _Profile(Profile):
    def finish(self) -> None:
        super().finish()
        print(self, file=sys.stderr)  # The program's own output may be a pipe to another.


def _log(path: str | None = None) -> Log:
    return Log(open(path, "a", encoding="utf-8") if path else None)


_LAYERS: dict[str, Callable[..., Layer]] = {
    "trace": SummarizedTrace,
    "profile": partial(_Profile, show=False),
    "leaks": Leaks,
    "log": _log,
    "nvtx": Nvtx,
    "mock": _Mock,
}
_TAKE_A_PATH = {"trace", "log"}


def _parse(setting: str) -> dict[str, tuple[str, ...]]:
    """Each layer's name, and its path if it is given one."""
    chosen: dict[str, tuple[str, ...]] = {}
    for part in setting.split(","):
        name, equals, path = part.strip().partition("=")
        name, problem = name.lower(), None
        if name not in _LAYERS:
            problem = f"{name!r} is no layer; choose from {', '.join(_LAYERS)}, with commas between them"
        elif name in chosen:
            problem = f"{name} is there twice"
        elif equals and not (path and name in _TAKE_A_PATH):
            problem = f"{name}= needs a path" if name in _TAKE_A_PATH else f"{name} takes no value"
        if problem:
            raise ArgumentValueError(f"malformed {_NAME} {setting!r}: {problem}")
        chosen[name] = (path,) if path else ()
    return chosen


@cache
def _start() -> None:
    started: list[Layer] = []
    for name, values in _parse(os.environ[_NAME]).items():
        try:
            started.append(_LAYERS[name](*values).start())
        except (OSError, ArgumentValueError) as error:
            for layer in started:
                layer.stop()
            raise ArgumentValueError(f"{_NAME} cannot start {name}: {error}") from None
    for layer in started:
        atexit.register(layer.stop)


def apply() -> None:
    """It acts once, but a mistake is raised every time."""
    with SETUP:
        _start()

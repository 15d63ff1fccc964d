"""The call log."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import TextIO

from polykern.adapters.interface import Memory, Place
from polykern.errors import ArgumentTypeError
from polykern.runtime.layers import text
from polykern.runtime.layers.stack import Call, Layer


def _shown(value: object) -> str:
    match value:
        case Memory():
            return f"{value.handle:#x}"
        case Place():
            return f"{_shown(value.memory)}+{value.offset}" if value.memory else f"host {value.offset:#x}"
        case Enum() if value.name:
            return value.name.lower()
        case int() | float() | None:
            return str(value)
    return f"<{type(value).__name__}>"


def _line(call: Call) -> str:
    parts = [call.kernel] if call.kernel else []
    if call.operation == "launch":
        parts.append(f"global_size={text.global_size(call)}")
    hidden = {"kernel", "plan", "image", "words"}
    parts += (f"{name}={_shown(value)}" for name, value in call.arguments.items() if name not in hidden)
    return f"{call.device or 'host'} {call.operation}({', '.join(parts)})"


class Log(Layer):
    """Writes a line as each operation ends, with its arguments and its outcome; by default to stderr."""

    def __init__(self, file: TextIO | None = None) -> None:
        if file is not None and not hasattr(file, "write"):
            raise ArgumentTypeError(f"Log takes an open text file, not a {type(file).__name__}")
        self._file = file

    @contextmanager
    def around(self, call: Call) -> Iterator[None]:
        line = _line(call)
        try:
            yield
            line += "" if call.result is None else f" -> {_shown(call.result)}"
        except BaseException as error:
            first, _, _ = str(error).partition("\n")
            line += f" raised {type(error).__name__}: {first}"
            raise
        finally:
            with suppress(OSError):  # The operation has happened, and a closed pipe must not deny it.
                file = self._file or sys.stderr
                file.write(f"polykern: {text.printable(line)}\n")
                file.flush()

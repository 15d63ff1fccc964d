"""The errors that users see. Each derives from `Error` and from the built-in that Python would raise."""

from __future__ import annotations

from typing import NamedTuple


class Location(NamedTuple):
    """A span of one line of the user's source, with the calls that led to it."""

    file: str
    line: int
    function: str
    text: str
    start: int
    end: int
    caller: Location | None = None

    def render(self) -> str:
        """The location as a Python traceback shows it: outermost call first, with carets."""
        code = self.text.lstrip()
        indent = len(self.text) - len(code)
        margin = "".join(c if c == "\t" else " " for c in self.text[indent : self.start])
        own = (
            f'  File "{self.file}", line {self.line}, in {self.function}\n'
            f"    {code}\n"
            f"    {margin}{'^' * max(self.end - self.start, 1)}"
        )
        return f"{self.caller.render()}\n{own}" if self.caller else own


class Error(Exception):
    """The base of every polykern error."""

    def __reduce__(self) -> tuple[object, ...]:
        """Without this, Dask's tblib skips the constructor, which some of the built-in bases cannot bear."""
        return type(self), self.args, vars(self)

    def _render_traceback_(self) -> list[str]:
        from polykern import notebook

        return notebook.render_traceback(self, whole=isinstance(self, InternalError))


class CompileError(Error):
    """A kernel uses something that cannot be compiled."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.message}\n{self.location.render()}" if self.location else self.message


class BuildError(CompileError):
    """A compiler refused a program's source. `log` is what it said."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\n{log}".strip())
        self.args = message, log
        self.log = log


class LocalMemoryError(CompileError):
    """A kernel needs more local memory than its device has."""


class InternalError(Error):
    """A bug in polykern, never in the user's program."""


class DeviceNotFoundError(Error, LookupError):
    """No device matches a selector."""


class DriverError(Error, RuntimeError):
    """A driver is missing, or refused a call."""


class BinaryError(DriverError, ValueError):
    """A binary is damaged, of no known format, or for another device."""


class BundleError(Error, ValueError):
    """A bundle cannot be built, or a file is no bundle that this release can read."""


class MissingPackageError(ImportError, Error):
    """An optional package is not installed."""


class NameNotFoundError(Error, LookupError):
    """A program has no kernel or variable of some name."""


class OutOfMemoryError(Error, MemoryError):
    """A device has no memory left for an allocation."""


class ArgumentTypeError(Error, TypeError):
    """A call has the wrong number of arguments, or one of the wrong type."""


class ArgumentValueError(Error, ValueError):
    """An argument has the right type and a value that cannot be used."""


class OutOfBoundsError(Error, IndexError):
    """An index lies outside its array."""


class IntegerOverflowError(Error, OverflowError):
    """A Python int does not fit in 64 bits, or in the type that it meets."""


class DivisionByZeroError(Error, ZeroDivisionError):
    """A kernel divided an integer by zero."""


class KernelValueError(Error, ValueError):
    """A kernel gave an operation a value for which Python raises `ValueError`."""


class KernelAssertionError(Error, AssertionError):
    """An `assert` in a kernel failed."""


class KernelRuntimeError(Error, RuntimeError):
    """A kernel raised `RuntimeError`."""


class KernelNotImplementedError(KernelRuntimeError, NotImplementedError):
    """A kernel raised `NotImplementedError`."""


class RaceError(Error, RuntimeError):
    """Two work-items touched the same memory in no order. The python device finds this."""


class CaptureError(Error, RuntimeError):
    """Something cannot be part of a graph, or a graph has not been captured."""


class ExchangeError(Error, BufferError):
    """An array cannot be handed to another library in the way that it asks."""

"""The mode that forbids compiling kernels, for programs that must not pause to do so."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from polykern.errors import ArgumentTypeError, ArgumentValueError, CompileError

if TYPE_CHECKING:
    from polykern.compiler.plan import Target
    from polykern.compiler.trace import Trace

_VARIABLE = "POLYKERN_FORBID_COMPILING"
_forbidden: bool | None = None  # None leaves it to the variable


class forbid_compiling:
    """From now on, in every thread, raise `CompileError` in place of compiling a kernel.

    `forbid_compiling(False)` allows it again. In a `with` statement, either lasts until the block ends.
    """

    def __init__(self, forbidden: bool = True) -> None:
        global _forbidden
        if not isinstance(forbidden, bool):
            raise ArgumentTypeError(f"forbid_compiling takes True or False, not {forbidden!r}")
        self._before, _forbidden = _forbidden, forbidden

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _forbidden
        _forbidden = self._before


def forbidden_by() -> str | None:
    """What forbids compiling, if anything does."""
    if _forbidden is not None:
        return "pk.forbid_compiling()" if _forbidden else None
    setting = os.environ.get(_VARIABLE) or "0"
    if setting not in ("0", "1"):
        raise ArgumentValueError(f"{_VARIABLE} must be 0 or 1, not {setting!r}")
    return f"{_VARIABLE}=1" if setting == "1" else None


def is_exempt(trace: Trace) -> bool:
    """The runtime's fills and copies are, as its launcher is: no user could have bundled them."""
    return (trace.function.__module__ or "").startswith("polykern.runtime.")


def require(trace: Trace, target: Target) -> None:
    if not is_exempt(trace) and (cause := forbidden_by()):
        raise CompileError(
            f"kernel {trace.kernel.name} would have to be compiled for {target.processor}, and {cause} "
            "forbids that: load it from a bundle that was built for this device"
        )

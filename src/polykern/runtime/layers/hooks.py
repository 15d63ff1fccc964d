"""Running a test's code around operations, and making them fail."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from polykern.errors import ArgumentTypeError, ArgumentValueError, DriverError, OutOfMemoryError
from polykern.runtime import devices
from polykern.runtime.devices import Device
from polykern.runtime.layers.stack import OPERATIONS, Call, Layer


class Hook(Layer):
    """Calls `before(call)` and `after(call)` around one operation. If `before` raises, it does not run.

    `device` is a device or a selector; with none, the hook is on every device.
    """

    def __init__(
        self,
        operation: str,
        *,
        before: Callable[[Call], object] | None = None,
        after: Callable[[Call], object] | None = None,
        device: Device | str | None = None,
    ) -> None:
        if not isinstance(operation, str) or operation not in OPERATIONS:
            raise ArgumentValueError(
                f"{operation!r} is no operation; choose from {', '.join(sorted(OPERATIONS))}"
            )
        self.operations = frozenset({operation})
        self._before, self._after = before, after
        self._device = device if isinstance(device, Device | None) else devices.device(device)

    @contextmanager
    def around(self, call: Call) -> Iterator[None]:
        wanted = self._device in (None, call.device)
        if wanted and self._before:
            self._before(call)
        yield
        if wanted and self._after:
            self._after(call)


class Failure(Hook):
    """Lets `skip` calls of an operation through, then fails the next `times`, or with `None` all the rest.

    The error is by default what a driver would give: `OutOfMemoryError` for "allocate", else `DriverError`.
    """

    def __init__(
        self,
        operation: str,
        error: BaseException | None = None,
        *,
        skip: int = 0,
        times: int | None = None,
        device: Device | str | None = None,
    ) -> None:
        if not isinstance(error, BaseException | None):
            raise ArgumentTypeError(
                f"error must be an exception, such as pk.DriverError('lost'), not {error!r}"
            )
        for name, count in ("skip", skip), ("times", 0 if times is None else times):
            if not isinstance(count, int) or count < 0:
                raise ArgumentValueError(f"{name} must be an integer that is not negative, not {count!r}")
        super().__init__(operation, before=self._fail, device=device)
        self.failures = 0  # so far
        self._error, self._times = error, times
        self._numbers = itertools.count(-skip)

    def _fail(self, call: Call) -> None:
        number = next(self._numbers)
        if number >= 0 and (self._times is None or number < self._times):
            self.failures += 1
            if self._error is not None:
                raise self._error.with_traceback(None)
            usual = OutOfMemoryError if call.operation == "allocate" else DriverError
            raise usual(f"{call.operation} was made to fail")

"""The layers that are on, and the one place where they wrap an adapter's operations."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self, cast

from polykern.adapters.interface import Context
from polykern.errors import ArgumentValueError, Error
from polykern.runtime import devices, launcher
from polykern.runtime.locks import SETUP

if TYPE_CHECKING:
    from polykern.runtime.devices import Device, OpenDevice

# These ask nothing of the device.
_PURE = {"word", "import_memory", "export_memory", "error", "current", "interrupt", "languages"}
_METHODS = {
    name: tuple(inspect.signature(method).parameters)[1:]
    for name, method in vars(Context).items()
    if inspect.isfunction(method) and not name.startswith("_") and name not in _PURE
}
OPERATIONS = frozenset({*_METHODS, "launch", "compile", "read_source", "host_copy"})
"""All that a layer can see: the methods of `Context`, and the steps that the runtime reports itself."""


class Call:
    """One operation. `result` is set once it has returned."""

    __slots__ = ("arguments", "opened", "operation", "result")

    def __init__(self, operation: str, opened: OpenDevice | None, arguments: dict[str, Any]) -> None:
        self.operation = operation
        self.opened = opened
        self.arguments = arguments
        self.result: Any = None

    @property
    def device(self) -> Device | None:
        return self.opened.device if self.opened else None

    @property
    def kernel(self) -> str | None:
        """The name of the kernel that is being read, compiled, loaded or launched."""
        image, plan = self.arguments.get("image"), self.arguments.get("plan")
        name: str | None = image.name if image else plan.kernel_name if plan else self.arguments.get("kernel")
        return name


class Layer:
    """Sees the operations of every device and thread: in a `with` block, or from `start` to `stop`."""

    operations = OPERATIONS
    """Those that it sees. While they include "launch", no launch takes the native fast path."""

    innermost = False
    """Set by a layer that measures time, so that it does not measure the others."""

    def around(self, call: Call) -> AbstractContextManager[object]:
        """The operation runs inside this context, and not at all if entering it raises."""
        return nullcontext()

    def attach(self, opened: OpenDevice) -> None:
        """Called for each device that is open, or is opened, while the layer is on."""

    def finish(self) -> None:
        """Called once the layer is off."""

    def start(self) -> Self:
        with SETUP:
            if self in _layers:
                raise ArgumentValueError(f"this {type(self).__name__} layer is already on")
            _layers[self] = set()
            update()
        return self

    def settle(self, opened: OpenDevice) -> None:
        """Called for each device just before the layer goes off. It lets held-back work reach the adapter."""
        for stream in opened.streams.all():
            stream.flush()

    def stop(self) -> None:
        try:
            for opened in () if is_interrupted() else list(_layers.get(self, ())):
                if not opened.abandoned:
                    with suppress(Error):  # It is raised by the next wait.
                        self.settle(opened)
        finally:
            with SETUP:
                was_on = _layers.pop(self, None) is not None
                update()
            if was_on:
                self.finish()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *raised: object) -> None:
        self.stop()


_layers: dict[Layer, set[OpenDevice]] = {}  # with the devices that each has been attached to
_seeing: dict[str, list[Layer]] = {}  # by operation, the outermost first


def is_interrupted() -> bool:
    """Whether Ctrl-C is ending the block or the program. Nothing then waits for work that may be endless."""
    ending = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    return isinstance(ending, KeyboardInterrupt)


@contextmanager
def _observe(operation: str, opened: OpenDevice | None, arguments: dict[str, Any]) -> Iterator[Call]:
    call = Call(operation, opened, arguments)
    with ExitStack() as entered:
        for layer in _seeing.get(operation, ()):
            entered.enter_context(layer.around(call))
        yield call


class _Layered:
    """Stands in for a context while a layer is on."""

    def __init__(self, opened: OpenDevice) -> None:
        self.inner = opened.context
        for name in _METHODS:
            setattr(self, name, self._wrap(opened, name))

    def _wrap(self, opened: OpenDevice, name: str) -> Callable[..., Any]:
        def operation(*values: Any, **named: Any) -> Any:
            with _observe(name, opened, dict(zip(_METHODS[name], values, strict=False), **named)) as call:
                call.result = getattr(self.inner, name)(*values, **named)
            return call.result

        return operation

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def bare(opened: OpenDevice) -> Context:
    """The adapter's own context, for calls that no layer should see."""
    context: Context | _Layered = opened.context
    return context.inner if isinstance(context, _Layered) else context


def update() -> None:
    """Bring the runtime in line with the layers that are on. With none, nothing of theirs is left in it."""
    global _seeing
    ordered = sorted(_layers, key=lambda layer: layer.innermost)
    _seeing = {name: [layer for layer in ordered if name in layer.operations] for name in OPERATIONS}
    devices.observer = _observe if _layers else None
    launcher.divert(Layer, bool(_seeing["launch"]))
    for opened in devices._opened:
        if bool(_layers) != (opened.context is not bare(opened)):
            opened.context = cast(Context, _Layered(opened)) if _layers else bare(opened)
        for layer, attached in _layers.items():
            if opened not in attached:
                attached.add(opened)
                layer.attach(opened)


def _leave_to_parent() -> None:
    """A forked child shares the parent's files, and must not write its reports again."""
    _layers.clear()
    update()


os.register_at_fork(after_in_child=_leave_to_parent)

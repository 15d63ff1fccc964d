"""Whether this thread is capturing a graph. Capture touches no driver, so other threads go on as usual."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from polykern.errors import CaptureError

if TYPE_CHECKING:
    from polykern.runtime.devices import Device
    from polykern.runtime.graphs.capture import Capture


class _Thread(threading.local):
    capture: Capture | None = None


thread = _Thread()


def on(*devices: Device | None) -> Capture | None:
    """This thread's capture, if it is on one of these devices."""
    capture = thread.capture
    return capture if capture and capture.stream.opened.device in devices else None


def refuse(device: Device | None, what: str) -> None:
    if on(device):
        raise CaptureError(
            f"{what} cannot be part of a graph, and {device} is being captured: do it outside the `with`"
        )

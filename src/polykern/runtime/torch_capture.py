"""Keeps work from being silently left out of a graph that PyTorch is capturing. Nothing here imports it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from polykern.errors import CaptureError
from polykern.interop import dlpack, pytorch

if TYPE_CHECKING:
    from polykern.runtime.devices import Device
    from polykern.runtime.streams import Stream
    from polykern.runtime.views import View

MODULE, STARTED = "torch.cuda", "_initialized"


def has_started() -> bool | None:
    """None if it has not even been imported."""
    return getattr(sys.modules.get(MODULE), STARTED, None) if MODULE in sys.modules else None


def torch_on(device: Device) -> Any:
    """PyTorch, if it has started on this kind of device."""
    if has_started():
        torch = sys.modules["torch"]
        if device.info.dlpack_type == (dlpack.ROCM if torch.version.hip else dlpack.CUDA):
            return torch
    return None


def check_copy(target: View, source: View) -> None:
    if MODULE in sys.modules:
        view = source if target.is_on_host else target
        assert view.device
        check(target.stream or source.stream or view.device.open().streams.default, "this copy")


def check(stream: Stream, what: str) -> None:
    """Refuse work that was given no queue, if this thread is capturing another stream of its device."""
    if MODULE in sys.modules and (torch := torch_on(device := stream.opened.device)):
        is_elsewhere = torch._C._cuda_getCurrentRawStream(device.index) not in (0, stream.handle)
        if is_elsewhere and pytorch.is_capturing() and torch.cuda.current_device() == device.index:
            raise CaptureError(
                f"PyTorch is capturing a graph, and {what} would run now and be missing from it: give it the "
                "capturing stream, as queue=pk.Queue.from_native(torch.cuda.current_stream().cuda_stream, "
                "device), or another queue to run it now"
            )

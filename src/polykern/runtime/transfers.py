"""Copies and fills. An adapter copies only contiguous bytes; anything strided goes `by_kernel`."""

from __future__ import annotations

import itertools
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from polykern.adapters.interface import Place
from polykern.errors import ArgumentTypeError, ArgumentValueError
from polykern.interop import pytorch
from polykern.runtime import by_kernel, capturing, ordering, torch_capture
from polykern.runtime.array import allocate
from polykern.runtime.devices import host_device, observed
from polykern.runtime.layout import contiguous, strided
from polykern.runtime.views import View, converted, host_view, view_of
from polykern.spec import MemoryKind

if TYPE_CHECKING:
    from polykern.runtime.graphs.capture import Capture
    from polykern.runtime.pool import Block
    from polykern.runtime.streams import Stream


def copy(target: View, source: View, stream: Stream | None) -> None:
    """Copy between any two arrays of one shape and dtype."""
    _check_writable(target)
    if target.layout.dtype != source.layout.dtype:
        raise ArgumentTypeError(f"cannot copy {source.layout.dtype} into {target.layout.dtype}")
    if target.layout.shape != source.layout.shape:
        raise ArgumentValueError(f"cannot copy shape {source.layout.shape} into shape {target.layout.shape}")
    if capture := _capture_of(stream, target, source):
        return _capture_copy(capture, target, source, stream)
    if not stream and target.device and source.device:
        torch_capture.check_copy(target, source)
    if _copy_directly(target, source, stream):
        return None
    remote = [(name, view) for name, view in (("dst", target), ("src", source)) if not view.is_on_host]
    if stream and remote and all(view.device is not stream.opened.device for _, view in remote):
        ordering.common_device(remote, stream)
    if stream and stream.threaded and target.device is source.device is stream.opened.device:
        ordering.enqueue(stream, [source], [target], partial(_copy_on_host, target, source))
        return None
    ordering.settle_on_host(source, writes=False)
    ordering.settle_on_host(target, writes=True)
    if not remote:
        if stream:
            stream.wait()
        pytorch.mark_written([target.tensor] if target.tensor is not None else [])
        _copy_on_host(target, source)
    elif len(remote) == 2 and target.device is not source.device:
        own = {stream.opened.device: stream} if stream else {}
        assert target.device and source.device
        copy(target, on_host(source, own.get(source.device)), own.get(target.device))
    else:
        writer = source.block and source.block.writer
        if not stream and target.is_on_host and writer and not writer.transient:
            stream = writer  # A read-back then waits for no other queue.
        _copy_on(ordering.choose_stream(remote, stream), target, source)


def _copy_directly(target: View, source: View, stream: Stream | None) -> bool:
    """A short way for dense arrays of polykern's on one device, or one such and a NumPy array."""
    written, read, layout = target.block, source.block, target.layout
    block = written or read
    if not block or block.opened.is_host or not layout.size or layout.strides != source.layout.strides:
        return False
    if written and read:
        if read.opened is not written.opened:
            return False
    elif (other := source if written else target).device or other.tensor is not None:
        return False
    last = block.writer if read and not written and block.writer and not block.writer.transient else None
    stream = stream or last or block.opened.streams.default
    if stream.opened is not block.opened or not layout.is_dense or target.overlaps(source):
        return False
    copy_bytes(stream, target, source)
    if not (written and read):
        ordering.finish(stream, (target, source))
    return True


def on_host(view: View, stream: Stream | None) -> View:
    """The array itself if it is on the host, else a copy of it there."""
    if view.device:
        capturing.refuse(view.device, "reading an array back")
    if view.is_on_host:
        ordering.settle_on_host(view, writes=False)
        return view
    result = host_view(np.empty(view.layout.shape, view.layout.dtype))
    copy(result, view, stream)
    return result


def _copy_on_host(target: View, source: View) -> None:
    with observed("host_copy", None, nbytes=target.layout.nbytes):
        written, read = target.numpy(), source.numpy()
        # NumPy mishandles some overlaps between unequal strides.
        np.copyto(written, read.copy() if np.may_share_memory(written, read) else read)


def _copy_on(stream: Stream, target: View, source: View) -> None:
    """Copy arrays of which one at least is on the stream's device, and the other there or on the host."""
    layout = contiguous(target.layout.dtype, target.layout.shape)
    within = not target.is_on_host and not source.is_on_host
    overlapping = target.overlaps(source)  # A host array may be a view of host or shared memory.
    if not layout.size:
        return
    if target.layout.strides == source.layout.strides and target.layout.is_dense and not overlapping:
        copy_bytes(stream, target, source)
        if not within:
            ordering.finish(stream, (target, source))
    elif within and not overlapping:
        by_kernel.copy(target, source, stream)
    else:
        # Go by way of a contiguous array, on the host if the array there is not contiguous itself.
        if any(view.is_on_host and not view.layout.is_contiguous for view in (target, source)):
            between = host_view(np.empty(layout.shape, layout.dtype))
        else:
            between = allocate(stream.opened.device, MemoryKind.DEVICE, layout)._polykern_view()
        copy(between, source, None if source.is_on_host and between.is_on_host else stream)
        copy(target, between, stream)


def copy_bytes(stream: Stream, target: View, source: View) -> None:
    """Queue a copy of all the bytes that the source covers."""
    count = source.layout.high - source.layout.low
    command = partial(_queue_copy, stream, target.place(), source.place(), count)
    read, written = _ordered(source), _ordered(target)
    try:
        if read is None or written is None or not ordering.run_if_in_order(stream, read, written, command):
            ends = (
                [v._replace(device=None, block=None) if v.block and v.is_on_host else v]
                for v in (source, target)
            )
            ordering.enqueue(stream, next(ends), next(ends), command)
    except KeyboardInterrupt:  # An adapter may wait for the stream before it copies.
        stream.interrupted = True
        raise


def _queue_copy(stream: Stream, target: Place, source: Place, count: int) -> None:
    stream.context.copy(stream.handle, target, source, count)


def _ordered(view: View) -> tuple[Block, ...] | None:
    """The blocks of one end of a copy that its stream must follow; None for another library's array."""
    if view.block:
        return () if view.block.opened.is_host else (view.block,)
    return None if view.device or view.tensor is not None else ()


def fill(target: View, value: Any, stream: Stream | None = None) -> None:
    """Set every element of an array to one value."""
    _check_writable(target)
    element = converted(value, target.layout.dtype)
    if element.ndim:
        raise ArgumentValueError(f"an array is filled with one value, not with shape {element.shape}")
    ordering.common_device([("the array", target)], stream)
    if capture := _capture_of(stream, target):
        capture.check_queue(stream)
        with capture.transfer("fill"):
            by_kernel.fill(target, element, capture.stream, as_shaped=True)
    elif stream and stream.threaded:
        into, element = target.numpy(), element.copy()
        ordering.enqueue(stream, [], [target], lambda: np.copyto(into, element))
    elif target.is_on_host:
        ordering.settle_on_host(target, writes=True)
        np.copyto(target.numpy(), element)
    elif target.block and target.needs_staging:
        if stream:
            stream.wait()
        ordering.settle(target.block)
        np.copyto(target.numpy(), element)
    elif target.layout.size:
        by_kernel.fill(target, element, stream)


def _capture_of(stream: Stream | None, *views: View) -> Capture | None:
    """This thread's capture, if a transfer concerns its device. One among NumPy arrays is the CPU's."""
    if not capturing.thread.capture:
        return None
    devices = [stream.opened.device if stream else None, *(view.device for view in views)]
    return capturing.on(*devices) if any(devices) else capturing.on(host_device())


def _capture_copy(capture: Capture, target: View, source: View, stream: Stream | None) -> None:
    """In a graph a copy is a kernel, which can be fused with others."""
    device = capture.stream.opened.device
    capture.check_queue(stream)
    for view in target, source:
        if view.device not in (None, device) or (view.needs_staging and not device.info.is_host):
            capturing.refuse(device, "a copy to or from the host or another device")
    ends = [target, source]
    if target.overlaps(source):
        ends.insert(1, allocate(device, MemoryKind.DEVICE, contiguous(*target.layout[:2]))._polykern_view())
    with capture.transfer("copy"):
        for into, out_of in reversed(list(itertools.pairwise(ends))):
            by_kernel.copy(into, out_of, capture.stream, as_shaped=True)


def assign(target: View, value: Any) -> None:
    """`target[...] = value`: the value is broadcast, and converted if it is on the host."""
    source = view_of(value, "the value")
    # A graph must copy what an array holds at each replay, and cannot convert it now.
    if source is None or (source.is_on_host and not capturing.on(target.device)):
        values = converted(on_host(source, None).numpy() if source else value, target.layout.dtype)
        if not values.ndim:
            fill(target, values)
            return
        source = host_view(values)
    shape, strides = target.layout.shape, source.layout.strides
    padding = len(shape) - len(strides)
    lengths = (1,) * padding + source.layout.shape
    if padding >= 0 and all(own in (1, length) for own, length in zip(lengths, shape, strict=True)):
        steps = [s if n > 1 else 0 for n, s in zip(lengths, (0,) * padding + strides, strict=True)]
        source = source.moved(strided(source.layout.dtype, shape, steps))
    copy(target, source, None)


def _check_writable(target: View) -> None:
    if not target.writable:
        raise ArgumentValueError("the destination is read-only")

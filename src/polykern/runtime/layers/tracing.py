"""A timeline in the Trace Event format, which Perfetto and chrome://tracing open; and NVTX ranges."""

from __future__ import annotations

import json
import os
import threading
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any, BinaryIO, Self

from polykern.errors import ArgumentValueError
from polykern.runtime.layers.stack import Call, Layer
from polykern.runtime.layers.timing import Span, Timing

DEFAULT_PATH = "polykern-trace-{pid}.json"
_BATCH = 256  # events that are written at once
_MOST_NAMED = 4096  # tracks whose names are remembered; naming one again does no harm
_HOST = "host"


class Nvtx(Layer):
    """Marks launches, copies, compiles and waits as ranges in the domain "polykern", for NVIDIA's Nsight."""

    operations = Timing.operations - {"record"}

    def __init__(self) -> None:
        if not find_spec("nvtx"):
            raise ArgumentValueError("the nvtx layer needs NVIDIA's nvtx package: pip install nvtx")
        self._nvtx = import_module("nvtx")

    def around(self, call: Call) -> Any:
        return self._nvtx.annotate(f"{call.operation} {call.kernel or ''}".strip(), domain="polykern")


class Trace(Timing):
    """Writes a timeline as it goes: a track for each thread, and one for each queue of each device.

    `{pid}` in the path becomes the process's id. If the nvtx package is installed, `Nvtx` is on too.
    """

    def __init__(self, path: str | os.PathLike[str] = DEFAULT_PATH) -> None:
        super().__init__()
        self.path = os.path.abspath(os.fspath(path).replace("{pid}", str(os.getpid())))
        self._nvtx = Nvtx() if find_spec("nvtx") else None
        self._file: BinaryIO | None = None
        self._batch: list[str] = []
        self._processes: dict[str, int] = {}
        self._named: set[tuple[int, int]] = set()
        self._origin = 0.0
        self._failure: OSError | None = None

    def start(self) -> Self:
        if not self._file:
            # Unbuffered, or a forked child would write what the parent has buffered a second time.
            self._file = open(self.path, "wb", buffering=0)  # noqa: SIM115
            self._origin, self._failure = time.perf_counter(), None
            self._processes.clear()
            self._named.clear()
            self._batch = ["[\n"]
            self._process(_HOST)
        super().start()
        if self._nvtx:
            self._nvtx.start()
        return self

    def add(self, span: Span) -> None:
        if not self._file:
            return
        if span.queue is None:
            process, track = self._process(_HOST), threading.get_native_id()
            label = threading.current_thread().name
        else:
            # Viewers take ids of 32 bits, and a queue's handle may be an address.
            process, track = self._process(span.device), span.queue % (2**31 - 1) + 1
            label = f"queue {span.queue:#x}" if span.queue else "default queue"
        if (process, track) not in self._named:
            if len(self._named) > _MOST_NAMED:
                self._named.clear()
            self._named.add((process, track))
            self._put(ph="M", name="thread_name", pid=process, tid=track, args={"name": label})
        self._put(
            ph="X",
            name=span.name,
            cat=span.kind,
            pid=process,
            tid=track,
            ts=round((span.start - self._origin) * 1e6, 3),
            dur=round(span.seconds * 1e6, 3),
            args={**span.details, "device": span.device} if span.device else span.details,
        )
        if len(self._batch) >= _BATCH:
            self._write()

    def _process(self, name: str) -> int:
        """A viewer groups tracks by process, so each device is shown as one."""
        if name not in self._processes:
            self._processes[name] = len(self._processes) + 1
            self._put(ph="M", name="process_name", pid=self._processes[name], args={"name": name})
        return self._processes[name]

    def _put(self, **event: Any) -> None:
        first = self._batch == ["[\n"]
        self._batch.append(("" if first else ",\n") + json.dumps(event))

    def _write(self) -> None:
        """A full disk must not fail the operation that was being traced: `finish` raises it."""
        assert self._file
        data, self._batch = "".join(self._batch).encode(), []
        try:
            while data and not self._failure:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._failure = OSError(error.errno, error.strerror, self.path)

    def finish(self) -> None:
        if self._nvtx:
            self._nvtx.stop()
        try:
            super().finish()
        finally:
            with self._adding:
                assert self._file
                self._batch.append("\n]\n")
                self._write()
                self._file.close()
                self._file = None
        if self._failure:
            raise self._failure

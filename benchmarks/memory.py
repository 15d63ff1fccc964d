"""The most memory that one call takes, beyond what was held before it."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

from benchmarks.peers import Library, PolykernCuda, Run, Torch

_RESET_PEAK = "5"  # See proc_pid_clear_refs(5).


def peak_bytes(library: Library, run: Run) -> int:
    """On a GPU by the library's allocator, and on a CPU by the resident pages that Linux counts."""
    if isinstance(library, PolykernCuda):
        library.device.release_memory()
        before = library.device.memory_stats().used_bytes
        run()
        after = library.device.memory_stats()
        return after.used_bytes + after.pooled_bytes - before
    if isinstance(library, Torch) and library.device == "cuda":
        cuda = library.torch.cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        run()
        return cuda.max_memory_allocated() - before
    if hasattr(library, "pk"):
        library.device.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = _resident_peak()
    run()
    return _resident_peak() - before


def _resident_peak() -> int:
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

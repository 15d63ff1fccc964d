"""Asks Linux for huge pages under a large output that PyTorch or XLA has just allocated, as NumPy does for
its own. The first write to ordinary pages takes several times as long as a kernel."""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from typing import Any

ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
PAGE_BYTES = 2 << 20
LEAST_BYTES = 2 * PAGE_BYTES  # which hold a whole page, wherever they start


@cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def is_worthwhile(nbytes: int) -> bool:
    return ADVICE is not None and nbytes >= LEAST_BYTES


def advise(address: int, nbytes: int) -> None:
    """For the whole pages among some bytes. A refusal changes only the speed."""
    start = address + -address % PAGE_BYTES
    _madvise()(start, (address + nbytes - start) & -PAGE_BYTES, ADVICE)

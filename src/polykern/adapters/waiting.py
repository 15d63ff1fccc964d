"""Waits that Ctrl-C interrupts, which no driver's own do."""

from __future__ import annotations

import time
from collections.abc import Callable

_SPIN_SECONDS = 0.005
_NAP_FRACTION = 0.01  # of the time already waited, which bounds what sleeping adds to a wait
_LONGEST_NAP_SECONDS = 0.002


def wait_until(is_ready: Callable[[], bool]) -> None:
    start = time.perf_counter()
    while not is_ready():
        if (waited := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(waited * _NAP_FRACTION, _LONGEST_NAP_SECONDS))

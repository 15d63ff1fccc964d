"""The runtime's locks, and what becomes of them in a forked child."""

from __future__ import annotations

import os
import threading
import weakref

SETUP = threading.RLock()
"""Under it the runtime opens devices and compiles, so that each happens once."""

# A fork waits for it: the child would inherit a half-made device, or LLVM's own lock held for ever.
os.register_at_fork(before=SETUP.acquire, after_in_parent=SETUP.release, after_in_child=SETUP.release)

_guarded: weakref.WeakSet[Guarded] = weakref.WeakSet()


class Guarded:
    """Has a lock of its own. A forked child gets a new one, since it lacks the thread that may hold it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _guarded.add(self)


def _renew() -> None:
    for guarded in _guarded:
        guarded._lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)

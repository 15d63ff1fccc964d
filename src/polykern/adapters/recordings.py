"""What an adapter supplies if its driver can replay many commands by one call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from ctypes import Structure, c_void_p
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from polykern.adapters.interface import Submitter
    from polykern.compiler.plan import Plan


class Command(NamedTuple):
    """A launch, as `submit` would get it; or with no plan, a recording that `record_native` gave."""

    submitter: Submitter
    plan: Plan | None
    words: array[int]
    after: tuple[int, ...]  # the earlier commands that it must follow. It may run beside any other
    recording: Recording | None = None


class Launch(Structure):
    """A call of a submit function, as a generated loop reads it."""

    _fields_ = (("function", c_void_p), ("state", c_void_p), ("words", c_void_p))


class Recording(ABC):
    """Commands that the driver holds. The runtime keeps their programs and memory, and calls it from one
    thread at a time."""

    submitter: Submitter
    """Queues them all once, in the queue's order, and ignores its words. Earlier replays may be running."""

    def update(self, index: int, command: Command) -> bool:
        """Give one launch other words for later replays. After False, the recording is not used again."""
        return False

    @abstractmethod
    def release(self) -> None:
        """Called once no queued work uses it."""

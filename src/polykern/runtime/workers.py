"""The device and the cores that a process has as a Dask worker. Nothing here imports Dask."""

from __future__ import annotations

import copy
import sys
import weakref
from typing import Any

from polykern.errors import Error
from polykern.runtime.devices import Device, host_device

assigned: weakref.WeakKeyDictionary[Any, Device | Error] = weakref.WeakKeyDictionary()
"""What the plugin found for each worker."""


def own_device() -> Device | None:
    """That of the worker whose task this is, or else of the worker whose process this is."""
    if not assigned:
        return None
    try:
        found = assigned.get(sys.modules["distributed"].get_worker())
    except ValueError:
        found = next((each for worker, each in list(assigned.items()) if has_own_process(worker)), None)
    if isinstance(found, Error):
        raise copy.copy(found)
    return found


def has_own_process(worker: Any) -> bool:
    """Workers that are threads of their client talk through queues."""
    return not worker.scheduler.address.startswith("inproc://")


def worker_device() -> Device:
    """The device that `pk.dask_plugin` gave this Dask worker. Anywhere else it is the CPU."""
    return own_device() or host_device()

"""How many threads the process should run kernels on."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from polykern.errors import ArgumentValueError

MOST_THREADS = 4096

_MEMBERSHIP = "/proc/self/cgroup"
_CGROUPS = "/sys/fs/cgroup"

share: int | None = None
"""Set where processes have divided the cores among them."""


def thread_count() -> int:
    """`POLYKERN_NUM_THREADS`, or else the process's share of the cores that are available."""
    if setting := os.environ.get("POLYKERN_NUM_THREADS", "").strip():
        with suppress(ValueError):
            if 1 <= int(setting) <= MOST_THREADS:
                return int(setting)
        raise ArgumentValueError(
            f"POLYKERN_NUM_THREADS must be a whole number from 1 to {MOST_THREADS}, not {setting!r}"
        )
    return min(available(), share or _dask_threads() or MOST_THREADS)


def _dask_threads() -> int:
    """What Dask has given the workers of this process, unless they are only threads of their client."""
    workers = list(getattr(getattr(sys.modules.get("distributed.worker"), "Worker", None), "_instances", ()))
    running = [worker for worker in workers if worker.status.name in ("running", "paused")]
    return sum(w.state.nthreads for w in running if not w.scheduler.address.startswith("inproc://"))


def available() -> int:
    """The cores that affinity and cgroup quotas leave to the process."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min([len(allowed_cores()), *_quotas()])


def allowed_cores() -> set[int]:
    """The process's affinity, which is its first thread's: another thread may be pinned to fewer."""
    return os.sched_getaffinity(os.getpid())


def _quotas() -> Iterator[int]:
    """The quota, in cores, of each cgroup that the process is in, directly or not."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            files = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # In a container the path may be the host's, and the container's own group the root of the mount.
        names = path.rstrip("/").split("/")
        for depth in range(len(names)):
            folder = os.path.join(_CGROUPS, controllers, *names[: depth + 1])
            match " ".join(_read(os.path.join(folder, file)) for file in files).split():
                case [quota, period] if quota.isdecimal():
                    yield math.ceil(int(quota) / int(period))


def _read(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""

"""The worker plugin, and its counterpart on the scheduler."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin

from polykern import adapters
from polykern.errors import ArgumentTypeError, Error
from polykern.interop.dask.seating import Seat, Seating
from polykern.runtime import devices, workers

_SHARE = "polykern-share"


class _Usher(SchedulerPlugin):  # type: ignore[misc]
    """On the scheduler: seats workers, and tells each when its share of the cores changes."""

    name = "polykern"

    def start(self, scheduler: Any) -> None:
        self._scheduler, self._seating = scheduler, Seating()
        self._told: dict[str, int] = {}
        scheduler.handlers["polykern_seat"] = self._seat

    def _seat(
        self, address: str, choices: Sequence[str], visible: str, allowed: str, cores: int
    ) -> tuple[str, int]:
        worker = self._scheduler.workers[address]
        seat = Seat(worker.host, visible, "", allowed, cores, worker.nthreads)
        device = self._seating.add(address, seat, choices)
        self._told.pop(address, None)
        self._share(worker.host)
        return device, self._told[address]

    def remove_worker(self, scheduler: Any, worker: str, **keywords: Any) -> None:
        if seat := self._seating.seats.pop(worker, None):
            del self._told[worker]
            self._share(seat.host)

    def _share(self, host: str) -> None:
        for address, cores in self._seating.shares(host).items():
            if self._told.get(address) != cores and address in self._scheduler.stream_comms:
                self._scheduler.worker_send(address, {"op": _SHARE, "cores": cores})
            self._told[address] = cores


class DaskPlugin(WorkerPlugin):  # type: ignore[misc]
    """On each worker: takes a device and a share of the cores. `pk.dask_plugin` makes one."""

    name = "polykern"

    def __init__(self, selector: str | None = None) -> None:
        if not isinstance(selector, str | None):
            raise ArgumentTypeError(f"pk.dask_plugin takes a device selector such as 'gpu', not {selector!r}")
        self.selector = selector

    async def setup(self, worker: Any) -> None:
        """Only the best backend counts: two may list the same processor."""
        try:
            backend = devices.device(self.selector).backend
        except Error as error:
            workers.assigned[worker] = error  # Dask only logs it for a worker that joins later.
            raise
        choices = {str(each): each for each in devices.devices(self.selector) if each.backend == backend}
        masks = sorted(
            item for item in os.environ.items() if item[0].endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))
        )
        allowed, cores = adapters.host_cores()
        told = []

        def take_share(cores: int) -> None:
            told.append(cores)
            if worker in workers.assigned:
                self._limit(worker, cores)

        worker.stream_handlers[_SHARE] = take_share
        await worker.scheduler.register_scheduler_plugin(plugin=pickle.dumps(_Usher()), idempotent=True)
        device, share = await worker.scheduler.polykern_seat(
            address=worker.address,
            choices=list(choices),
            visible=repr(masks),
            allowed=repr(sorted(allowed)),
            cores=cores,
        )
        workers.assigned[worker] = choices[device]
        self._limit(worker, told[-1] if told else share)

    def teardown(self, worker: Any) -> None:
        workers.assigned.pop(worker, None)
        self._limit(worker, None)

    @staticmethod
    def _limit(worker: Any, cores: int | None) -> None:
        if workers.has_own_process(worker):
            adapters.limit_host_threads(cores)

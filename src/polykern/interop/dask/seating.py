"""Which device and how many cores each worker has. The scheduler keeps this, since it alone sees them all."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Seat(NamedTuple):
    """Workers compete only on one host, and only if they are allowed the same devices, or the same cores."""

    host: str
    visible: Hashable  # what tells which devices its numbers stand for
    device: str
    allowed: Hashable
    cores: int
    threads: int  # of Dask's


class Seating:
    def __init__(self) -> None:
        self.seats: dict[str, Seat] = {}

    def add(self, address: str, seat: Seat, devices: Sequence[str]) -> str:
        """Give a worker the device that the fewest have. Nobody's is changed, since it holds their arrays."""
        self.seats.pop(address, None)
        users = Counter(other.device for other in self.seats.values() if other[:2] == seat[:2])
        self.seats[address] = seat._replace(device=min(devices, key=users.__getitem__))
        return self.seats[address].device

    def shares(self, host: str) -> dict[str, int]:
        """The cores of a host's workers, in proportion to their threads, and one at least."""
        groups: defaultdict[Hashable, dict[str, Seat]] = defaultdict(dict)
        for address, seat in self.seats.items():
            if seat.host == host:
                groups[seat.allowed][address] = seat
        shares = {}
        for seats in groups.values():
            cores, threads = max(s.cores for s in seats.values()), sum(s.threads for s in seats.values())
            for address, seat in seats.items():
                shares[address] = max(min(cores * seat.threads // threads, seat.cores), 1)
                cores, threads = cores - shares[address], threads - seat.threads
        return shares

"""Heat spreading over a plate whose rows are shared among MPI ranks, which swap their edge rows at each step.

mpiexec -n 4 python examples/halo_exchange.py
"""

from __future__ import annotations

import argparse
import os

import numpy as np
from mpi4py import MPI

import polykern as pk


@pk.kernel(strict=True)
def diffuse(new, old):
    """Both arrays have a halo row above and below the rank's own. The plate's surroundings stay at 0."""
    row, j = pk.global_id()
    i = row + 1
    left = old[i, j - 1] if j > 0 else 0
    right = old[i, j + 1] if j < old.shape[1] - 1 else 0
    new[i, j] = old[i, j] + 0.2 * (old[i - 1, j] + old[i + 1, j] + left + right - 4 * old[i, j])


def own_device(comm):
    """The ranks of one host take turns with its best devices, and split its cores."""
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    cores = len(os.sched_getaffinity(0))
    sharing = host.allgather(os.sched_getaffinity(0)).count(os.sched_getaffinity(0))
    os.environ.setdefault("POLYKERN_NUM_THREADS", str(max(cores // sharing, 1)))
    devices = pk.devices(pk.device().backend)
    return devices[host.rank % len(devices)]


def exchange(comm, field):
    """The rows go through the host, so any MPI library will do."""
    above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    for edge, receiver, halo, sender in (1, above, -1, below), (-2, below, 0, above):
        row = np.zeros(field.shape[1], field.dtype)
        comm.Sendrecv(field[edge].numpy(), receiver, recvbuf=row, source=sender)
        field[halo] = row


def simulate(comm, device, size, steps):
    """The whole plate on rank 0. It starts with a hot square in the middle."""
    rows = np.array_split(np.arange(size), comm.size)[comm.rank]
    is_hot = abs(np.arange(size) - size / 2) < size / 4
    start = np.pad(np.outer(is_hot[rows], is_hot), ((1, 1), (0, 0))).astype(np.float32)
    old, new = pk.asarray(start, device=device), pk.asarray(start, device=device)
    for _ in range(steps):
        exchange(comm, old)
        diffuse.launch((len(rows), size), new, old)
        old, new = new, old
    parts = comm.gather(old[1:-1].numpy())
    return np.concatenate(parts) if parts else None


def main():
    comm = MPI.COMM_WORLD
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=512, help="the plate's side, in cells (512)")
    parser.add_argument("--steps", type=int, default=200, help="(200)")
    options = parser.parse_args()
    if options.size < comm.size or options.steps < 0:
        parser.error("--size must be at least the number of ranks, and --steps cannot be negative")
    device = own_device(comm)
    plate = simulate(comm, device, options.size, options.steps)
    if comm.rank == 0:
        alone = simulate(MPI.COMM_SELF, device, options.size, options.steps)
        if not np.array_equal(plate, alone):
            raise SystemExit("the ranks' result differs from that of one process")
        print(f"{comm.size} ranks agree with one; the plate holds {plate.sum(dtype=float):.3f} of heat")


if __name__ == "__main__":
    main()

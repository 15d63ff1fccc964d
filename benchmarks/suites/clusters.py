"""A compute-bound kernel over a Dask array, on a local cluster of single-threaded workers and in one process.

It starts processes of its own, so it runs alone: `python -m benchmarks.suites.clusters`. It needs Linux.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import polykern as pk
from benchmarks import report
from benchmarks.peers import cores
from benchmarks.rows import Row, Target, WrongResultError, within
from polykern import adapters

BLOCKS = 64
TRIPS = 256
PERIOD = 4093  # of the input, so that NumPy can check every element


@pk.kernel(strict=True)
def logistic(y, rates):
    i = pk.global_id(0)
    x = np.float32(0.5)
    for _ in range(TRIPS):
        x = rates[i] * x * (1 - x)
    y[i] = x


RATES = np.linspace(2.5, 4, PERIOD, dtype=np.float32)


def repeated(values, start, stop):
    return np.resize(np.roll(values, -start % PERIOD), stop - start)


def rates_of(block_info):
    return repeated(RATES, *block_info[None]["array-location"][0])


def count_wrong(block, block_info):
    expected = np.full(PERIOD, 0.5, np.float32)
    for _ in range(TRIPS):
        expected = RATES * expected * (1 - expected)
    return np.count_nonzero(block != repeated(expected, *block_info[0]["array-location"][0]), keepdims=True)


def require_right(wrong):
    if wrong:
        raise WrongResultError(f"{wrong} elements differ from NumPy's")


def median_seconds(label, run, rounds, is_gone=lambda: True):
    """Each round's result is kept until it has been timed, and gone before the next."""
    samples, result = [], None
    for _ in range(rounds):
        result = None
        while not is_gone():
            time.sleep(0.01)
        start = time.perf_counter()
        result = run()
        samples.append(time.perf_counter() - start)
    print(f"{label}:", *(report.figure(each, "seconds") for each in samples), flush=True)
    return statistics.median(samples), result


def in_process(length, threads, rounds):
    """Like a Dask task, it allocates its output."""

    def run():
        logistic.launch(length, y := np.empty_like(rates), rates)
        return y

    adapters.limit_host_threads(threads)
    rates = repeated(RATES, 0, length)
    logistic.launch(length // BLOCKS, np.empty_like(rates), rates)
    seconds, y = median_seconds("in process", run, rounds)
    require_right(count_wrong(y, [{"array-location": [(0, length)]}])[0])
    return seconds


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def watch_compiles(dask_worker, folder):
    """With a cache of its own, so that no worker is spared the work by another."""
    if not hasattr(dask_worker, "compiles"):
        os.environ["POLYKERN_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        dask_worker.compiles = pk.profile(show=False).__enter__()


def count_compiles(dask_worker):
    dask_worker.compiles.__exit__(None, None, None)
    return sum(row.calls for row in dask_worker.compiles.compiles if row[1:3] == ("logistic", "compile"))


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


class OnCluster:
    def __init__(self, client, length, folder):
        import dask.array as da

        self.client, self.folder = client, folder
        self.function = pk.dask_function(logistic, outputs={"y": "rates"})
        self.rates = da.map_blocks(rates_of, chunks=((length // BLOCKS,) * BLOCKS,), meta=RATES[:0])

    def check(self, y):
        require_right(y.map_blocks(count_wrong, chunks=(1,), meta=np.zeros(0, int)).sum().compute())

    def grow(self, workers):
        """Each worker runs one block, so that compiling is not timed."""
        self.client.cluster.scale(workers)
        self.client.wait_for_workers(workers)
        self.client.run(watch_compiles, folder=self.folder)
        first = [block.sum() for block in self.function(self.rates).blocks.ravel()[:workers]]
        self.client.gather(
            [
                self.client.compute(each, workers=w)
                for each, w in zip(first, self.client.nthreads(), strict=True)
            ]
        )

    def blocks_held(self):
        """The most that a worker's memory grows while it makes, maps and sums blocks."""
        before = self.client.run(reset_peak)
        self.check(self.function(self.rates))
        peaks = self.client.run(memory, "VmHWM")
        return max(peaks[worker] - before[worker] for worker in peaks) * BLOCKS / self.rates.nbytes

    def seconds(self, rounds):
        """From the call, which builds the graph, until the whole result is in the workers' memory."""
        from distributed import wait

        def run():
            wait(y := self.function(rates).persist())
            return y

        def only_inputs_are_held():
            held = self.client.run(lambda dask_worker: {key[0] for key in dask_worker.data})
            return set().union(*held.values()) == {rates.name}

        wait(rates := self.rates.persist())
        seconds, y = median_seconds(
            f"workers, {len(self.client.nthreads())}", run, rounds, only_inputs_are_held
        )
        self.check(y)
        return seconds


def measure(length, workers, rounds):
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0, "silence_logs": 40}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # It serves HTTP even so.
    own = in_process(length, workers, rounds)
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(n_workers=1, threads_per_worker=1, **settings) as cluster,
        Client(cluster) as client,
    ):
        job = OnCluster(client, length, folder)
        job.grow(1)
        one = job.seconds(1)
        job.grow(workers)
        held, many = job.blocks_held(), job.seconds(rounds)
        compiles = max(client.run(count_compiles).values())
    size, results = (
        f"{length * 4 >> 20} MiB, {workers} workers",
        {"polykern": many, "in process": own, "1 worker": one},
    )
    targets = within(25, "in process"), Target("80% scaling", "1 worker", 0.8 * workers)
    lines = list(report.verdicts("dask", Row("logistic", size, [], targets), results))
    for case, figure, most in ("compiles", compiles, 1), ("blocks held", held, 8):
        verdict = "met" if figure <= most else "MISSED"
        lines.append(
            ("dask", f"{case} by a worker", size, f"{figure:.2g}", "", "", "", f"{most} at most", verdict)
        )
    return lines


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.suites.clusters", description=__doc__)
    parser.add_argument(
        "--workers", type=int, default=min(cores(), 8), help="(8, or as many as there are cores)"
    )
    parser.add_argument("--mebibytes", type=int, default=1024, help="the size of the array (1024)")
    parser.add_argument("--rounds", type=int, default=3, help="(3)")
    options = parser.parse_args()
    if min(vars(options).values()) < 1 or options.workers > BLOCKS:
        parser.error(f"each option must be at least 1, and there can be {BLOCKS} workers at most")
    print(report.machine({}), end="\n\n", flush=True)
    print(f"\n{report.table(measure(options.mebibytes << 18, options.workers, options.rounds))}")


if __name__ == "__main__":
    main()

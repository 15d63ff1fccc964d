"""Threads that launch, allocate, collect garbage and replay graphs, and check every result."""

import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
from runtime.kernels import assign, gather, increment

import polykern as pk

LAUNCHES = 1000  # of a round, not counting fills, copies or the launch that faults
_REPLAYS, _CAPTURED = 20, 3


class Sample(NamedTuple):
    launches: int
    seconds: float
    resident_bytes: int
    python_objects: int
    used_bytes: int  # by arrays on the device
    held_bytes: int  # the same with the pool's


def one_round(device, number, shared):
    """All that it makes is garbage at its end, and some of that in a cycle."""
    queue = device.queue() if number % 8 == 0 else device.default_queue
    length = 16 << number % 7
    x, y = (pk.zeros(length, np.int64, device=device) for _ in range(2))
    with queue.capture(fuse=number % 2 == 0) as graph:
        increment.launch(length, x)
        assign.launch(length, between := pk.empty(length, np.int64, device=device), x)
        assign.launch(length, y, between)
    del between
    graph.replay(_REPLAYS)
    for _ in range(10):
        assign.launch(16, scratch := pk.empty(length, np.int64, device=device), shared, queue=queue)
    plain = LAUNCHES - _REPLAYS * _CAPTURED - 10
    for _ in range(plain):
        increment.launch(length, y)
    if number % 16 == 0:  # Its queue is this round's own.
        try:
            gather.launch(1, x, shared, 16, queue=queue)
            queue.wait()
        except IndexError:
            pass
        else:
            raise AssertionError("a fault was lost")
    cycle = [graph, queue, queue.record(), x]
    cycle.append(cycle)
    assert (y.numpy() == _REPLAYS + plain).all() and (scratch[:16].numpy() == np.arange(16)).all()
    if number % 64 == 5:
        gc.collect(1)


def soak(device, launches, threads=8, samples=10, seconds=float("inf")):
    """Gives a sample of memory after each equal part. `seconds` ends it early, in shorter parts."""
    shared, numbers = pk.asarray(np.arange(16), device=device), itertools.count()
    for number in range(16):  # Compile everything first.
        one_round(device, number, shared)
    start, done = time.monotonic(), 0

    def work(rounds, deadline):
        for count in range(rounds):
            if count and time.monotonic() > deadline:
                return count
            one_round(device, next(numbers), shared)
        return rounds

    with ThreadPoolExecutor(threads) as pool:
        for part in range(1, samples + 1):
            rounds, deadline = (
                -(-launches // (LAUNCHES * threads * samples)),
                start + seconds * part / samples,
            )
            done += LAUNCHES * sum(pool.map(work, [rounds] * threads, [deadline] * threads))
            gc.collect()
            device.wait()
            gc.collect()
            used, pooled, *_ = device.memory_stats()
            memory = psutil.Process().memory_info().rss, len(gc.get_objects()), used, used + pooled
            yield Sample(done, time.monotonic() - start, *memory)

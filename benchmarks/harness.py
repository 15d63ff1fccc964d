"""Measures rows. Each peer has a process of its own, since LLVMs clash and idle thread pools spin.

Peers take turns, round after round, so that drift in the machine's speed reaches all of them alike.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.peers import PEERS, cold_caches
from benchmarks.rows import Contender, Measure, Row

PATIENCE_SECONDS = 300


class Failure(NamedTuple):
    reason: str


Results = dict[str, float | Failure]
"""A row's figures by label."""


class Address(NamedTuple):
    """Where a process finds a row: twins do not pickle, so it builds the suite for itself."""

    suite: str
    scale: str
    index: int


class _Server:
    """A peer's side of the pipe."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.measures: dict[str, Measure] = {}

    def open(self) -> str:
        self.library = PEERS[self.peer].open()
        return self.library.description

    def prepare(self, address: Address, label: str) -> None:
        from benchmarks.suites import SUITES  # imports polykern, which must see the peer's environment

        row = SUITES[address.suite](address.scale)[address.index]
        contender = next(contender for contender in row.contenders if contender.label == label)
        self.measures[label] = contender.prepare(self.library)

    def measure(self, label: str) -> float:
        return self.measures[label]()

    def clear(self) -> None:
        self.measures.clear()


def _settle() -> None:
    """Wait, for at most half a second, until this process's threads have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _serve(peer: str, scratch: str, pipe: Connection) -> None:
    tempfile.tempdir = tempfile.mkdtemp(dir=scratch)
    os.environ.update(cold_caches(tempfile.tempdir) | PEERS[peer].environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers' banners
    server = _Server(peer)
    try:
        while True:
            method, *arguments = pipe.recv()
            try:
                reply = getattr(server, method)(*arguments)
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                reply = Failure(f"{type(error).__name__}: {first_line}")
            _settle()
            pipe.send(reply)
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass


class _Worker:
    """The harness's side of the pipe. A crash or a hang is one more failure."""

    def __init__(self, peer: str, scratch: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(peer, scratch, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def send(self, *request: object) -> None:
        with suppress(ConnectionError):  # `receive` reports it
            self.pipe.send(request)

    def receive(self) -> Any:
        if not self.pipe.poll(PATIENCE_SECONDS):
            self.stop()
            return Failure(f"no answer in {PATIENCE_SECONDS} s")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            return Failure(f"its process ended with status {self.process.exitcode}")

    def ask(self, *request: object) -> Any:
        self.send(*request)
        return self.receive()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


class Harness:
    """The peers' processes. `descriptions` has each one's version, or why it is absent."""

    def __init__(self, peers: Iterable[str], scratch: str) -> None:
        self.scratch = scratch
        self.workers: dict[str, _Worker] = {}
        self.descriptions = self._start(peers)

    def _start(self, peers: Iterable[str]) -> dict[str, str | Failure]:
        started = {peer: _Worker(peer, self.scratch) for peer in peers}
        for worker in started.values():
            worker.send("open")
        replies = {peer: worker.receive() for peer, worker in started.items()}
        for peer, worker in started.items():
            if isinstance(replies[peer], Failure):
                worker.stop()
            else:
                self.workers[peer] = worker
        return replies

    def _prepare(self, address: Address, contenders: Sequence[Contender]) -> Results:
        """All peers prepare at once. Gives the failures."""
        for contender in contenders:
            self.workers[contender.peer].send("prepare", address, contender.label)
        replies = {contender.label: self.workers[contender.peer].receive() for contender in contenders}
        return {label: reply for label, reply in replies.items() if reply}

    def measure(self, address: Address, row: Row, rounds: int) -> Results:
        """The median of each present contender's rounds."""
        contenders = [contender for contender in row.contenders if contender.peer in self.workers]
        failures = self._prepare(address, contenders)
        samples: dict[str, list[float]] = {contender.label: [] for contender in contenders}
        for _ in range(row.rounds or rounds):
            for label, peer, _ in contenders:
                if label not in failures:
                    reply = self.workers[peer].ask("measure", label)
                    if isinstance(reply, Failure):
                        failures[label] = reply
                    else:
                        samples[label].append(reply)
        peers = {contender.peer for contender in contenders}
        self._start([peer for peer in peers if self.workers[peer].ask("clear")])  # those that have died
        return {label: failures.get(label) or statistics.median(values) for label, values in samples.items()}

    def close(self) -> None:
        for worker in self.workers.values():
            worker.stop()

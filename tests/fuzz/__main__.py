"""A long run of the fuzzer: `python -m tests.fuzz --kernels 20000 --jobs 16`, from the repository's root."""

import argparse
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import zlib
from pathlib import Path

import polykern as pk
from tests.fuzz import emulation
from tests.fuzz.graph_search import GraphTrial
from tests.fuzz.search import Trial
from tests.fuzz.tensor_search import FunctionTrial
from tests.fuzz.tile_search import TileTrial

_ORACLE_SECONDS = 10
_HANG_SECONDS = 60
_MOST_CRASHES = 5
_SUBJECTS = {
    "tiles": (TileTrial, "kernels with tiles", "launches", "too large for the device"),
    "functions": (FunctionTrial, "functions", "kernels", "with products"),
    "graphs": (GraphTrial, "graphs", "commands", "fused"),
    "kernels": (Trial, "kernels", "launches", "fault"),
}
_FORK = multiprocessing.get_context("fork")  # only the workers open a driver


class _SlowOracle(BaseException):
    """CPython takes too long over a kernel, which is then left out and not counted."""


class Run:
    """What the workers share. Each keeps its case in a note, which outlives a crash or a hang."""

    def __init__(self, options, folder):
        self.options, self.folder, self.start = options, Path(folder), time.monotonic()
        subject = next(name for name in _SUBJECTS if getattr(options, name) is not None)
        self.count, (self.trial, *self.words) = getattr(options, subject), _SUBJECTS[subject]
        self.lock = _FORK.Lock()
        self.taken, self.kernels, self.launches, self.faults, self.failures = (
            _FORK.RawValue("q") for _ in range(5)
        )

    def seconds_left(self):
        return self.start + self.options.seconds - time.monotonic()

    def seeds(self):
        while self.seconds_left() > 0:
            with self.lock:
                number = self.taken.value
                self.taken.value += 1
            if number >= self.count:
                return
            yield self.options.seed + number

    def work(self):
        def give_up_if_in_oracle(_, frame):
            if any(caller.f_globals is vars(emulation) for caller, _ in traceback.walk_stack(frame)):
                raise _SlowOracle

        def before(case):
            note.write_text(f"# seed {seed}\n{case.script(device)}", encoding="utf-8")
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True, file=sys.__stderr__)

        faulthandler.enable(sys.__stderr__)
        signal.signal(signal.SIGALRM, give_up_if_in_oracle)
        gc.freeze()
        gc.set_threshold(50_000)
        device, note = pk.device(self.options.device), self.folder / f"{os.getpid()}.py"
        for seed in self.seeds():
            signal.setitimer(signal.ITIMER_REAL, _ORACLE_SECONDS, 0.1)
            try:
                trial = self.trial(device, seed, before)
            except _SlowOracle:
                continue
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            with self.lock:
                self.kernels.value += bool(trial.outcomes or trial.error)
                self.launches.value += len(trial.outcomes)
                self.faults.value += sum(trial.outcomes)
                self.failures.value += bool(trial.error)
            if trial.error:
                self.tell(trial)

    def tell(self, trial):
        """Only the first failure of its kind and theme is shrunk."""
        kind = f"({trial.writer.__name__}) {trial.kind}"
        try:
            (self.folder / f"failure {zlib.crc32(kind.encode())}").touch(exist_ok=False)
        except FileExistsError:
            text = f"# seed {trial.seed}: another {kind}"
        else:
            text = trial.shrink(min(self.options.shrink, self.seconds_left())).report()
        with self.lock:
            print(text, flush=True)

    def supervise(self):
        """Run the workers, and replace any that dies."""
        workers, wanted, crashes = {}, self.options.jobs, 0
        while wanted or workers:
            for _ in range(wanted):
                (worker := _FORK.Process(target=self.work)).start()
                workers[worker.sentinel] = worker
            worker = workers.pop(multiprocessing.connection.wait(workers)[0])
            worker.join()
            if worker.exitcode:
                crashes, note = crashes + 1, self.folder / f"{worker.pid}.py"
                script = note.read_text(encoding="utf-8") if note.exists() else ""
                print(f"# a worker died with status {worker.exitcode}\n{script}", flush=True)
            wanted = int(bool(worker.exitcode) and crashes < _MOST_CRASHES)
        made, parts, marked = self.words
        print(
            f"# {self.kernels.value} {made} from seed {self.options.seed} in {self.launches.value} {parts} "
            f"({self.faults.value} {marked}) and {time.monotonic() - self.start:.0f} s: "
            f"{self.failures.value} failed, {crashes} crashed"
        )
        return bool(self.failures.value or crashes)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description="Compare random kernels with CPython."
    )
    parser.add_argument("--kernels", type=int, default=1000)
    parser.add_argument("--graphs", type=int, help="compare so many graphs with eager launches instead")
    parser.add_argument("--tiles", type=int, help="compare so many kernels with tiles with NumPy instead")
    parser.add_argument("--functions", type=int, help="compare so many fused functions with NumPy instead")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no kernel after so long")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="that of the first kernel")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shrink", type=float, default=20, help="seconds to spend on shrinking a failure")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="polykern-fuzz-") as folder:
        os.environ["POLYKERN_CACHE_DIR"] = str(Path(folder, "cache"))
        os.environ.setdefault("POLYKERN_NUM_THREADS", "2")
        return Run(options, folder).supervise()


if __name__ == "__main__":
    sys.exit(main())

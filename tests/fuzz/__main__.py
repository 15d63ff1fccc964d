"""A long run of the fuzzer: `python -m tests.fuzz --kernels 20000`, from the repository's root."""

import argparse
import faulthandler
import multiprocessing
import os
import random
import sys
import tempfile
from pathlib import Path

import polykern as pk
from tests.fuzz.harness import Search

_BATCH = 200  # kernels from one seed
_HANG_SECONDS = 300


def _work(options, job, note):
    """Run this job's share. The note holds the case at hand, which outlives a crash or a hang."""

    def before(case):
        note.write_text(case.script(options.device), encoding="utf-8")
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)

    faulthandler.enable()
    for first in range(job * _BATCH, options.kernels, options.jobs * _BATCH):
        seed, count = options.seed + first // _BATCH, min(_BATCH, options.kernels - first)
        search = Search(pk.device(options.device), count, shrink_seconds=options.shrink, before=before).run(
            seed
        )
        if search.error:
            note.write_text(f"# seed {seed}\n{search.report()}", encoding="utf-8")
            sys.exit(1)
        launches, faults = len(search.outcomes), sum(search.outcomes)
        print(
            f"# seed {seed}: {len(search.sources)} kernels agree in {launches} launches ({faults} fault)",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description="Compare random kernels with CPython."
    )
    parser.add_argument("--kernels", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shrink", type=float, default=60, help="seconds to spend on shrinking a failure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="polykern-fuzz-") as folder:
        os.environ["POLYKERN_CACHE_DIR"] = folder
        notes = [Path(folder, f"job-{job}.py") for job in range(options.jobs)]
        fork = multiprocessing.get_context("fork").Process  # no driver is open yet
        workers = [fork(target=_work, args=(options, job, note)) for job, note in enumerate(notes)]
        for worker in workers:
            worker.start()
        for worker, note in zip(workers, notes, strict=True):
            worker.join()
            if worker.exitcode and note.exists():
                print(f"# failed with status {worker.exitcode}\n{note.read_text(encoding='utf-8')}")
    return any(worker.exitcode for worker in workers)


if __name__ == "__main__":
    sys.exit(main())

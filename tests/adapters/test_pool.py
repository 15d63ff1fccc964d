"""The thread pool. Each scenario has a process of its own, with a known number of threads.

Where a scenario needs threads to overlap, its units wait for each other, so that nothing depends on speed.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from adapters import images
from adapters.images import FOREVER, Kernel, Visits

from polykern.native.builder import F32, I8, I32, I64, PTR, VOID, constant

THREADS = 7
HEAVY = 10**7  # a cost at which any launch of several units is shared


def isolated(*thread_counts):
    """Make a test of a scenario, which must exit cleanly and in silence."""

    def decorate(scenario):
        @pytest.mark.parametrize("threads", thread_counts)
        def test(threads):
            code = f"from adapters.test_pool import *; {scenario.__name__}.scenario({threads})"
            path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
            environment = os.environ | {"POLYKERN_NUM_THREADS": str(threads), "PYTHONPATH": path}
            command = [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", code]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
            assert (done.returncode, done.stderr) == (0, ""), done.stderr

        test.scenario = scenario
        return test

    return decorate


def meet(unit):
    """Word 1: a counter. Loops until all units are running at once, each on a thread of its own."""
    f = unit.f
    counter = f.cast("inttoptr", unit.word(1), PTR)
    f.atomic("add", counter, constant(I64, 1))
    with f.loop() as loop:
        f.jump_if(f.compare("sge", f.load(I64, counter, ordering="seq_cst"), unit.word(0)), loop.exit)
        unit.spin(constant(I64, 1 << 14))
        f.call("sched_yield", I32)


def counter():
    return np.zeros(1, np.int64)


def assert_all_threads_work(threads):
    assert Kernel(meet, has_loops=True)(threads, counter()) == 0


def native_threads():
    return set(map(int, os.listdir("/proc/self/task")))


def after(seconds, handler):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)


@isolated(1, 2, THREADS)
def test_every_unit_runs_once_whatever_the_hints_and_the_history(threads):
    random = np.random.default_rng(0)
    for cost, has_loops in (1, False), (1, True), (300, True), (HEAVY, False):
        kernel = Kernel(images.visit, cost=cost, has_loops=has_loops)
        for _ in range(400):
            units = int(2 ** random.uniform(0, 13))
            trips = random.integers(0, 10 ** random.integers(0, 4), units)
            trips[random.integers(units)] = random.choice([0, 200_000])
            assert Visits(trips).run(kernel).each_ran_once


@isolated(THREADS)
def test_threads_start_only_for_long_launches_and_sleep_when_idle(threads):
    before = native_threads()
    assert Kernel(images.count)(100, np.zeros(100, np.int64)) == 0
    assert native_threads() == before
    for _ in range(2):
        assert_all_threads_work(threads)
        workers = native_threads() - before
        assert len(workers) == threads - 1
        while any(Path(f"/proc/self/task/{w}/stat").read_text().split(") ")[1][0] != "S" for w in workers):
            time.sleep(0.01)


@isolated(THREADS)
def test_a_launch_that_was_tiny_until_now_gets_all_threads(threads):
    kernel = Kernel(meet, has_loops=True)
    for _ in range(100):
        assert kernel(threads, np.full(1, threads)) == 0
    assert kernel(threads, counter()) == 0


@isolated(THREADS)
def test_a_kernel_moves_to_the_pool_and_back(threads):
    kernel = Kernel(images.visit, has_loops=True)
    for trips, shared in (3, False), (1000, True), (3, False):  # too few to poll
        assert any((Visits([trips] * 32).run(kernel).thread_count > 1) == shared for _ in range(20_000))


@isolated(THREADS)
def test_a_launch_does_not_wait_for_workers_that_never_run(threads):
    before = native_threads()
    assert_all_threads_work(threads)
    libc = ctypes.CDLL(None)
    visits = Visits([0] * threads)

    def meet_and_name(unit):
        meet(unit)
        unit.f.store(unit.f.call("pthread_self", I64), unit.element(2))

    assert Kernel(meet_and_name, has_loops=True)(threads, counter(), visits.threads) == 0
    assert len(native_threads() - before) == threads - 1
    time.sleep(0.2)
    # Workers block most signals, but not this one; its handler then parks them for good.
    libc.signal(signal.SIGFPE, libc.pause)
    for worker in set(visits.threads.tolist()) - {threading.get_ident()}:
        signal.pthread_kill(worker, signal.SIGFPE)
    time.sleep(0.2)
    visits = Visits([10_000] * 1000).run(Kernel(images.visit, cost=HEAVY))
    assert visits.each_ran_once
    assert visits.thread_count == 1


@isolated(1, THREADS)
def test_launches_from_eight_threads(threads):
    kernel, results = Kernel(images.visit, has_loops=True), []

    def launch(seed):
        random = np.random.default_rng(seed)
        for _ in range(150):
            trips = np.full(random.integers(1, 200), random.choice([1, 500, 5000]))
            results.append(Visits(trips).run(kernel).each_ran_once)

    launchers = [threading.Thread(target=launch, args=(seed,)) for seed in range(8)]
    for launcher in launchers:
        launcher.start()
    for launcher in launchers:
        launcher.join()
    assert results == [True] * 1200


@isolated(THREADS)
def test_one_fault_stops_every_thread(threads):
    kernel = Kernel(images.visit, cost=HEAVY, has_loops=True)
    for faulting in range(threads):
        Visits([-1 if unit == faulting else FOREVER for unit in range(threads)]).run(kernel)
        assert Visits([100_000] * 50).run(kernel).each_ran_once
    assert Visits([-1] * 100_000).run(kernel).counts.sum() <= threads


@isolated(1, THREADS)
def test_ctrl_c_stops_any_kernel(threads):
    def only_workers_loop(unit):
        meet(unit)
        with unit.f.if_(unit.f.compare("ne", unit.f.call("pthread_self", I64), unit.word(2))):
            unit.spin(constant(I64, FOREVER))

    looping, waiting = Kernel(images.visit, has_loops=True), Kernel(only_workers_loop, has_loops=True)
    without_loops = Kernel(lambda unit: unit.f.call("pthread_testcancel", VOID))
    launches = [
        lambda: Visits([FOREVER]).run(looping),
        lambda: Visits([FOREVER] * 100).run(looping),
        lambda: without_loops(1 << 50),
        lambda: waiting(max(threads, 2), counter(), threading.get_ident()),
    ]
    for launch in launches:
        # Only a launch that releases the GIL lets this thread run.
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            launch()
        assert_all_threads_work(threads)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@isolated(1, THREADS)
def test_a_signal_handler_may_launch_and_let_the_kernel_go_on(threads):
    kernel, inner, arrived = Kernel(meet, has_loops=True), Kernel(images.visit, cost=HEAVY), counter()
    results = []

    def handler(*_):
        results.append(Visits([100_000] * 50).run(inner).each_ran_once)
        arrived[0] = 1000

    after(0.1, handler)
    assert kernel(100, arrived) == 0
    assert results == [True]


@isolated(THREADS)
def test_scratch_is_aligned_and_private_and_stacks_are_deep(threads):
    def use_memory(nbytes):
        def body(unit):
            f = unit.f
            scratch = f.load(PTR, f.offset(unit.context, 8))
            for memory, size in (scratch, nbytes), (f.allocate(I8, 4 << 20), 4 << 20):
                f.call("memset", PTR, memory, f.resize(unit.index, I32, signed=False), constant(I64, size))
            meet(unit)
            last = f.resize(f.load(I8, f.offset(scratch, nbytes - 1)), I64, signed=False)
            f.store(f.add(f.cast("ptrtoint", scratch, I64), last), unit.element(2))

        return Kernel(body, has_loops=True, scratch_bytes=nbytes)

    for nbytes in 100, 3 << 20, 1000:
        found = np.zeros(threads, np.int64)
        assert use_memory(nbytes)(threads, counter(), found) == 0
        assert (found % 64).tolist() == list(range(threads))
        assert np.diff(np.sort(found // 64 * 64)).min() >= nbytes


@isolated(THREADS)
def test_all_threads_compute_in_the_default_floating_point_mode(threads):
    def divide(unit):
        meet(unit)
        third = unit.f.binary("fdiv", unit.f.cast("sitofp", unit.word(3), F32), 3.0)
        unit.f.store(third, unit.element(2))

    kernel, thirds, expected = (
        Kernel(divide, has_loops=True),
        np.zeros((threads, 2), np.float32),
        np.float32(1 / 3),
    )
    toward_zero = 0xC00 if os.uname().machine == "x86_64" else 0xC00000
    assert ctypes.CDLL("libm.so.6").fesetround(toward_zero) == 0
    assert kernel(threads, counter(), thirds, 1) == 0
    assert (thirds[:, 0] == expected).all()
    assert np.float32(1) / np.float32(3) < expected


@isolated(THREADS)
def test_workers_do_not_inherit_a_pinned_launchers_core(threads):
    allowed, found = os.sched_getaffinity(0), []

    def launch():
        before = native_threads()
        os.sched_setaffinity(0, {min(allowed)})
        assert_all_threads_work(threads)
        found.extend(map(os.sched_getaffinity, [0, *native_threads() - before]))

    launcher = threading.Thread(target=launch)
    launcher.start()
    launcher.join()
    assert found == [{min(allowed)}] + [allowed] * (threads - 1)


def start_endless_launch():
    visits = Visits([FOREVER] * 100)
    threading.Thread(target=visits.run, args=(Kernel(images.visit, has_loops=True),), daemon=True).start()
    while not visits.counts.any():
        time.sleep(0.01)


@isolated(3)
def test_the_pool_works_after_a_fork_in_the_middle_of_a_launch(threads):
    assert_all_threads_work(threads)
    start_endless_launch()

    def fork():
        if (child := os.fork()) == 0:
            try:
                assert_all_threads_work(threads)
                after(0.05, lambda *_: os._exit(0))
                Visits([FOREVER] * 10).run(Kernel(images.visit, has_loops=True))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    fork()
    forker = threading.Thread(target=fork)
    forker.start()
    forker.join()


@isolated(1, 3)
def test_exit_is_clean_with_daemon_threads_in_launches(threads):
    def launch_for_ever(kernel):
        while True:
            Visits([2000] * 100).run(kernel)

    for _ in range(2):
        start_endless_launch()
        threading.Thread(target=launch_for_ever, args=(Kernel(images.visit),), daemon=True).start()
    time.sleep(0.05)

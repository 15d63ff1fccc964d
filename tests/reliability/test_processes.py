"""What may befall a busy process: a fork, Ctrl-C, its exit, being killed, and a full disk."""

import os
import subprocess
import sys

import pytest
from runtime.conftest import script  # noqa: F401

from polykern import store

# ruff: noqa: F811

BUSY = """
    import faulthandler, itertools, signal, threading, time, warnings
    from reliability.soak import one_round
    from runtime.kernels import increment

    faulthandler.dump_traceback_later(110, exit=True)
    warnings.simplefilter("ignore", DeprecationWarning)
    device, times = pk.device(os.environ["DEVICE"]), int(os.environ.get("TIMES", 20))
    shared, numbers = pk.asarray(np.arange(16), device=device), itertools.count()
    for number in range(2):
        one_round(device, number, shared)

    def keep_doing(action):
        def loop():
            while True:
                action()

        threading.Thread(target=loop, daemon=True).start()

    def work():
        one_round(device, next(numbers), shared)
"""


def test_a_child_of_a_busy_process_can_use_all_that_its_threads_were_using(script):
    result = script(
        BUSY
        + """
    x, centre = np.zeros(1 << 20), pk.fuse(lambda x: x - x.max())
    with device.default_queue.capture() as graph:
        increment.launch(x.size, x)
    graph.replay(), centre(x)
    for action in work, work, lambda: graph.replay(9), lambda: centre(x):
        keep_doing(action)
    for number in range(times // 2):
        time.sleep(0.002)
        if not os.fork():
            signal.alarm(60)
            x[:] = 0
            graph.replay(2)
            one_round(device, number, pk.asarray(np.arange(16), device=device))
            is_native = not pk.runtime.launcher.is_diverted()
            os._exit(not (is_native and (x == 2).all() and not centre(x).any()))
        assert os.wait()[1] == 0
    """,
        DEVICE="cpu",
    )
    assert not result.stderr


@pytest.mark.parametrize("name", ["cpu", "mock"])
def test_work_goes_on_after_ctrl_c_at_any_moment(script, name):
    script(
        BUSY
        + """
    def interrupt(_, frame):
        '''Python mishandles one that comes in a finalizer, or just as a `with` ends or a thread starts.'''
        unsafe = "__del__", "__exit__", "remove", "_remove", "start", "submit"
        while frame and frame.f_code.co_name not in unsafe:
            frame = frame.f_back
        if not frame:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 1e-4)

    signal.signal(signal.SIGALRM, interrupt)
    for delay in np.random.default_rng(0).uniform(1e-5, 5e-3, times):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                work()
        except KeyboardInterrupt:
            pass
        for _ in range(4):
            try:
                device.wait()
                break
            except pk.Error as error:
                assert "Ctrl-C" in str(error) or isinstance(error, IndexError)
        work()
        assert not pk.runtime.launcher.is_diverted()
    """,
        DEVICE=name,
    )


@pytest.mark.parametrize("name", ["cpu", "mock"])
def test_a_busy_process_exits(script, name):
    source = """
    def work():
        number = next(numbers)
        one_round(device, number + (number % 16 == 0), shared)  # The exit would take a fault from its thread.
        if number > 30:
            is_busy.set()

    is_busy = threading.Event()
    for _ in range(4):
        keep_doing(work)
    is_busy.wait()
    """
    assert not script(BUSY + source, DEVICE=name).stderr


WRITER = """
import itertools
from polykern import store

store.LIMIT_BYTES = 4 << 20
store._hash_source = lambda: b""
for number in itertools.count():
    store.write(bytes([number % 256]) * (1 << 18), number % 4)
    print(flush=True)
"""


def test_a_writer_that_is_killed_leaves_whole_entries_or_none(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "_fingerprint", lambda: b"")
    for writes in range(4, 4 + int(os.environ.get("TIMES", 4))):
        with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as writer:
            assert len(writer.stdout.read(writes)) == writes
            while writes % 2 and not any(name.startswith("draft") for name in os.listdir(store.location())):
                assert writer.poll() is None
            writer.kill()
        entries = [entry for key in range(4) if (entry := store.read(key)) is not None]
        assert entries and all(entry == entry[:1] * (1 << 18) for entry in entries)
        assert store.usage()[1] < 6 << 20  # What the dead left is trimmed with the rest.


def test_with_a_full_disk_kernels_run_and_no_file_is_spoiled(script, tmp_path):
    (tmp_path / "old.pkb").write_text("an earlier bundle")
    result = script(
        f"""
        import resource
        from runtime.kernels import increment

        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        for _ in range(3):
            increment.launch(4, x := np.zeros(4))
        increment.example(4, x)
        try:
            pk.build_bundle({{"increment": increment}}, {str(tmp_path / "old.pkb")!r}, ["cpu"])
        except (OSError, pk.BundleError):
            print(x.sum())
        """,
        POLYKERN_CACHE_DIR=str(tmp_path / "cache"),
    )
    assert result.stdout == "4.0\n" and result.stderr.count("RuntimeWarning") == 1
    assert (tmp_path / "old.pkb").read_text() == "an earlier bundle"
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {
        "old.pkb",
        "program.py",
        "ledger",
    }

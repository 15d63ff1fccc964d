"""A real cluster of processes on loopback. The mock backend gives its workers two devices to share."""

import linecache
import os
import signal
import time

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, Event, LocalCluster, get_worker

import polykern as pk
from polykern.adapters.native_cpu import adapter, cores
from polykern.interop.dask.seating import Seat, Seating

PATIENCE = 120
CORES = 12  # that the workers are told they have

NOTEBOOK = {
    "<cell-1>": """
import enum, os, numpy as np, polykern as pk
from typing import NamedTuple
class Line(NamedTuple):
    slope: float
    def at(self, x):
        return self.slope * x
def twice(v):
    return 2 * v
""",
    "<cell-2>": """
@pk.kernel
def fill(out, line: Line, function: pk.Const = abs, shift=0):
    out[pk.global_id(0) + shift] = function(line.at(pk.global_id(0)))  # the line

def run(*arguments):
    out = pk.zeros(4, device=pk.worker_device())
    fill.launch(4, out, *arguments)
    return out.numpy().tolist()

def watch():
    import builtins, tempfile
    os.environ["POLYKERN_CACHE_DIR"] = tempfile.mkdtemp(dir=os.environ["POLYKERN_CACHE_DIR"])
    builtins.profile = pk.profile(show=False).__enter__()

def steps(name):
    import builtins
    builtins.profile.__exit__(None, None, None)
    return {row.step: row.calls for row in builtins.profile.compiles if row.name == name}
""",
}


@pytest.fixture(scope="module")
def client():
    preload = f"from polykern.adapters.native_cpu import cores\ncores.available = lambda: {CORES}\n"
    settings = dict(host="127.0.0.1", dashboard_address=None, memory_limit=0, silence_logs=50)
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # It serves HTTP even so.
    with (
        pytest.MonkeyPatch.context() as patch,
        dask.config.set(
            {"distributed.nanny.pre-spawn-environ": {}, "distributed.worker.profile.enabled": False}
        ),
    ):
        patch.delenv("POLYKERN_NUM_THREADS", raising=False)
        with (
            LocalCluster(n_workers=2, threads_per_worker=1, preload=[preload], **settings) as cluster,
            Client(cluster, timeout=PATIENCE, set_as_default=False) as client,
        ):
            yield client


@pytest.fixture
def notebook(monkeypatch):
    names = {"__name__": "__main__"}

    def run(file, cell):
        monkeypatch.setitem(linecache.cache, file, (len(cell), None, cell.splitlines(keepends=True), file))
        exec(compile(cell, file, "exec"), names)

    for item in NOTEBOOK.items():
        run(*item)
    return names | {"cell": run, "names": names}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def seats(client):
    """Each worker's device, and the threads of its pool once a long launch has started that."""

    def look():
        x = np.ones(1 << 20)
        for _ in range(4):
            smooth.launch(x.size, np.empty_like(x), x)
        return str(pk.worker_device()), adapter._process.threads

    return sorted(client.run(look, on_error="ignore").values())


@pk.kernel
def smooth(y, x):
    i, n = pk.global_id(0), len(x)
    y[i] = x[(i - 1) % n] + 2 * x[i] + x[(i + 1) % n] + i


def smoothed(x):
    return np.roll(x, 1) + 2 * x + np.roll(x, -1) + np.arange(len(x))


def test_without_the_plugin_a_worker_keeps_to_its_threads(client):
    assert seats(client) == [("native_cpu:0", 1)] * 2


def test_a_notebooks_kernel_is_compiled_once_and_never_taken_for_its_successor(client, notebook):
    line, names = notebook["Line"](-1.5), notebook["names"]
    client.run(notebook["watch"])
    futures = [client.submit(notebook["run"], line, pure=False) for _ in range(20)]
    assert client.gather(futures) == [[0, 1.5, 3, 4.5]] * 20
    steps = list(client.run(notebook["steps"], "fill").values())
    assert {"read_source": 1, "compile": 1, "load": 1} in steps
    assert all(max(each.values(), default=0) <= 1 for each in steps)
    assert client.submit(notebook["run"], line, notebook["twice"]).result() == [0, -3, -6, -9]
    old = client.submit(notebook["run"], line)
    old.result()
    notebook["cell"]("<cell-3>", "@pk.kernel\ndef fill(out, line):\n    out[pk.global_id(0)] = 7\n")
    assert client.submit(names["run"], line).result() == [7] * 4 != old.result()


def test_a_fault_reaches_the_client_with_its_line(client, notebook):
    with pytest.raises(
        pk.OutOfBoundsError, match=r'(?s)index 4 is out of bounds.*"<cell-2>", line 4.*the line'
    ):
        client.submit(notebook["run"], notebook["Line"](1.0), abs, 1).result()
    with pytest.raises(pk.CompileError, match=r"(?s)cannot be called.*the line"):
        client.submit(notebook["run"], notebook["Line"](1.0), sorted).result()
    function = pk.dask_function(smooth, outputs={"y": "x"}, size=41)
    with pytest.raises(IndexError, match=r"(?s)work-item 40.*y\[i\] = x"):
        client.compute(function(da.ones(40, chunks=10))).result()


def test_the_plugin_hands_out_devices_and_cores_and_arrays_land_there(client):
    with pytest.raises(pk.DeviceNotFoundError, match="mock:7"):
        client.register_plugin(pk.dask_plugin("mock:7"))
    with pytest.raises(pk.DeviceNotFoundError, match="mock:7"):
        client.submit(pk.worker_device, pure=False).result()
    client.register_plugin(pk.dask_plugin("mock"))
    eventually(lambda: seats(client) == [("mock:0", 6), ("mock:1", 6)])

    first, second = client.nthreads()
    values = np.arange(100_000.0).reshape(-1, 4)
    made = client.submit(lambda: pk.asarray(values, device=pk.worker_device()).T[::-1], workers=first)
    arrived = client.submit(lambda x: (x.device is pk.worker_device(), x.numpy()), made, workers=second)
    assert arrived.result()[0] and np.array_equal(arrived.result()[1], values.T[::-1])
    assert client.nbytes(summary=False)[made.key] >= values.nbytes
    np.testing.assert_array_equal(made.result().numpy(), values.T[::-1])


def test_a_worker_is_killed_midway_and_another_joins(client):
    client.register_plugin(pk.dask_plugin("mock"))
    values = np.random.default_rng(0).integers(0, 9, 4000).astype(float)

    def held_up(block, block_id=None):
        if block_id == (13,) and not Event("go on").is_set():
            get_worker().log_event("held up", os.getpid())
            Event("go on").wait(PATIENCE)
        return block

    step = pk.dask_function(smooth, outputs={"y": "x"})
    halfway = step(da.from_array(values, 200)).map_blocks(held_up, meta=values[:0])
    future = client.compute(step(halfway))
    eventually(lambda: client.get_events("held up"))
    victim = client.get_events("held up")[0][1]
    assert victim in client.run(os.getpid).values() and not future.done()
    os.kill(victim, signal.SIGKILL)
    Event("go on", client).set()
    np.testing.assert_array_equal(future.result(PATIENCE), smoothed(smoothed(values)))

    eventually(lambda: seats(client) == [("mock:0", 6), ("mock:1", 6)])
    assert victim not in client.run(os.getpid).values()
    client.cluster.scale(3)
    eventually(lambda: seats(client) == [("mock:0", 4), ("mock:0", 4), ("mock:1", 4)])
    client.unregister_worker_plugin("polykern")
    assert seats(client) == [("native_cpu:0", 1)] * 3


def test_on_a_gpu(client):
    if not pk.devices("gpu"):
        pytest.skip("there is no GPU")
    client.register_plugin(pk.dask_plugin("gpu"))
    values = np.arange(1 << 20, dtype=np.float64)
    step = pk.dask_function(smooth, outputs={"y": "x"})
    result = client.compute(step(step(da.from_array(values, 100_000)))).result(PATIENCE)
    np.testing.assert_array_equal(result, smoothed(smoothed(values)))
    gpus = set(map(str, pk.devices("gpu")))
    assert set(client.run(lambda: str(pk.worker_device())).values()) <= gpus
    sent = client.scatter(pk.asarray(values))
    place, back = client.submit(lambda x: (str(x.device), x[::2]), sent).result(PATIENCE)
    assert {place, str(back.device)} <= gpus and np.array_equal(back.numpy(), values[::2])
    with pytest.raises(IndexError, match=r"y\[i\] = x"):
        client.compute(pk.dask_function(smooth, outputs={"y": "x"}, size=41)(da.ones(40, chunks=10))).result()


def test_seats_on_several_hosts():
    seating, two = Seating(), ["gpu:0", "gpu:1"]

    def add(address, host="a", visible="", allowed="0-7", cores=8, threads=1):
        return seating.add(address, Seat(host, visible, "", allowed, cores, threads), two)

    assert [add(1), add(2, "b"), add(3), add(4, threads=2), add(5, "b")] == [two[n] for n in (0, 0, 1, 0, 1)]
    assert seating.shares("a") == {1: 2, 3: 2, 4: 4} and seating.shares("b") == {2: 4, 5: 4}
    del seating.seats[3]
    assert add(6) == "gpu:1" and add(7, visible="1,0", allowed="8-9", cores=2) == "gpu:0"
    assert seating.shares("a") == {1: 2, 4: 4, 6: 2, 7: 2}
    for address in range(10, 19):
        add(address, "b")
    assert set(seating.shares("b").values()) == {1}
    for address in 20, 21, 22:
        add(address, "c")
    assert seating.shares("c") == {20: 2, 21: 3, 22: 3}


def test_the_setting_overrides_a_share(monkeypatch):
    monkeypatch.setattr(cores, "share", 1)
    monkeypatch.setenv("POLYKERN_NUM_THREADS", "3")
    assert cores.thread_count() == 3

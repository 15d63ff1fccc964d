"""Workloads on a new mock device, of whose adapter's operations one is made to fail."""

import gc
import itertools
import sys
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from runtime.fake import FakeAdapter, Foreign
from runtime.kernels import assign, gather, increment, saxpy

import polykern as pk
from polykern.runtime import devices, variants
from polykern.runtime.layers.stack import OPERATIONS

VALUES = np.arange(24, dtype=np.float32)
RELEASES = {"free": "memory", "release_event": "events", "release_queue": "queues"}


def memory(device, step):
    for kind in "device", "host", "shared":
        x = step(lambda: pk.asarray(VALUES.reshape(4, 6), device=device, memory=kind))
        y = step(lambda: pk.zeros((6, 4), np.float32, device=device))
        step(lambda: pk.copy(y, x.T))
        assert (step(y[::2].numpy) == VALUES.reshape(4, 6).T[::2]).all()
        x = y = None
        step(device.release_memory)


def launches(device, step):
    x, y = (step(lambda: pk.asarray(VALUES, device=device)) for _ in range(2))
    for _ in range(3):
        step(lambda: assign.launch(24, y, x))
    out = np.zeros(48, np.float32)
    step(lambda: assign.launch(24, out[::2], y))
    step(lambda: assign.launch(24, x, VALUES[::-1].copy()))
    assert (out[::2] == VALUES).all() and (step(x.numpy) == VALUES[::-1]).all()


def faults(device, step):
    x, queue = step(lambda: pk.asarray(VALUES, device=device)), step(device.queue)
    step(lambda: gather.launch(2, x, x, 99, queue=queue))
    try:
        step(queue.wait)
    except IndexError as error:
        assert "99" in str(error)
    else:
        raise AssertionError("the fault was lost")
    step(lambda: gather.launch(1, x, x, 7, queue=queue))
    assert step(x.numpy)[0] == 7


def queues(device, step):
    x, y = (step(lambda: pk.empty(24, np.float32, device=device)) for _ in range(2))
    first, second = step(device.queue), step(device.queue)
    start = step(first.record)
    step(lambda: x.fill(5, queue=first))
    step(lambda: second.wait_for(first.record()))
    step(lambda: assign.launch(24, y, x, queue=second))
    step(lambda: x.fill(6, queue=device.queue()))
    assert step(lambda: second.record().seconds_since(start)) >= 0 and step(lambda: start.done)
    assert (step(y.numpy) == 5).all() and (step(x.numpy) == 6).all()


def callbacks(device, step):
    """A failure behind a callback is raised by a later call, so all is queued again."""
    x, queue = step(lambda: pk.empty(4, device=device, memory="shared")), step(device.queue)

    def queue_all():
        go = threading.Event()
        try:
            queue.call(lambda values: (go.wait(), values.fill(3)), x)
            increment.launch(4, x, queue=queue)
            event = queue.record()
        finally:
            go.set()
        event.wait()
        queue.wait()
        return x.numpy()

    assert (step(queue_all) == 4).all()


def other_libraries(device, step):
    x, queue = step(lambda: pk.empty(24, np.float32, device=device)), step(device.queue)
    step(lambda: assign.launch(24, x, Foreign(device, VALUES, stream=0), queue=queue))
    assert (step(x.numpy) == VALUES).all()
    step(lambda: assign.launch(24, x, pk.asarray(Foreign(device, -VALUES, stream=0)), queue=queue))
    assert (step(x.numpy) == -VALUES).all()
    step(lambda: x.__dlpack__(stream=queue.native))


def graphs(device, step):
    x, y, z = (step(lambda: pk.asarray(VALUES, device=device)) for _ in range(3))
    queue = step(device.queue)

    def capture():
        with queue.capture() as graph:
            pk.copy(between := pk.empty(24, np.float32, device=device), x)
            saxpy.launch(24, 2.0, x, between)
            assign.launch(24, y, between[::-1])
        return graph

    graph = step(capture)
    step(lambda: graph.replay(2))
    step(lambda: graph.update(a=4.0))
    step(lambda: graph.replace(y, z))
    step(lambda: graph.replay(queue=device.default_queue))
    assert (step(y.numpy) == 3 * VALUES[::-1]).all() and (step(z.numpy) == 5 * VALUES[::-1]).all()


def bundles(device, step):
    bundle = pk.load_bundle(Path(__file__).parents[1] / "bundles/format_1.pkb")
    x = step(lambda: pk.asarray(VALUES, device=device))

    def launch():
        bundle.saxpy.launch(24, x, y := pk.asarray(VALUES, device=device))
        return y.numpy()

    assert (step(launch) == 3 * VALUES).all()


def fused_functions(device, step):
    x = step(lambda: pk.asarray(VALUES.reshape(4, 6), device=device))
    function = pk.fuse(lambda x: x - x.max(axis=0))
    for _ in range(2):
        assert (step(lambda: function(x).numpy()) == np.arange(-18, 1, 6)[:, None]).all()


WORKLOADS = memory, launches, faults, queues, callbacks, other_libraries, graphs, bundles, fused_functions


WAYS = {"once": (pk.DriverError, False), "lost": (pk.DriverError, True), "Ctrl-C": (KeyboardInterrupt, False)}
ROUTES = "layer", "adapter", "relay"  # The last is an adapter whose kernels cannot reach the host's memory.


class Fuse:
    """Fails the operation of some number: once, or with `lasts` all from there on, as a lost device does."""

    def __init__(self, number, kind=pk.DriverError, lasts=False):
        self.number, self.kind, self.lasts = number, kind, lasts
        self.numbers, self.failed = itertools.count(), []

    def before(self, operation):
        if self.kind is KeyboardInterrupt and not operation.startswith("wait"):
            return
        if (number := next(self.numbers)) == self.number or (self.lasts and self.failed):
            self.failed.append(operation)
            raise self.kind(f"{operation} {number} was made to fail")

    def step(self, action):
        """An action that can be repeated, and is if it meets the one failure."""
        try:
            return action()
        except self.kind as error:
            if self.lasts or "made to fail" not in str(error):
                raise
        return action()


class _Hooked(pk.layers.Layer):
    operations = OPERATIONS - {"read_source", "compile", "host_copy"}

    def __init__(self, fuse, device):
        self.fuse, self.device = fuse, device

    def around(self, call):
        if call.device is self.device:
            self.fuse.before(call.operation)
        return nullcontext()


class _Adapter(FakeAdapter.func):
    """Without a layer, launches and replays take their native paths, and opening a device can fail too."""

    def __init__(self, fuse):
        super().__init__(*FakeAdapter.args)
        self.fuse, self.contexts, self.depth = fuse, [], threading.local()

    def open(self, index):
        self.contexts.append(context := super().open(index))
        for name in OPERATIONS & set(dir(context)) if self.fuse else ():
            setattr(context, name, self._failing(name, getattr(context, name)))
        return context

    def _failing(self, name, method):
        def operation(*arguments):
            if vars(self.depth):
                return method(*arguments)
            self.fuse.before(name)
            self.depth.is_within = True
            try:
                return method(*arguments)
            finally:
                del self.depth.is_within

        return operation


@contextmanager
def new_device(fuse, route):
    by_layer = route == "layer"
    adapter = _Adapter(None if by_layer else fuse)
    info = adapter.devices()[0]._replace(reaches_host_memory=route != "relay")
    device = devices.Device("failing", 0, info, adapter)
    devices._backends["failing"], others = devices._Backend((device,), ""), dict(devices._backends)
    devices._backends.update({name: devices._backends.pop(name) for name in others if name != "failing"})
    rivals = [each for each in devices._opened if each.device.info.dlpack_type == info.dlpack_type]
    for rival in rivals:  # One that another test has opened would be given this device's foreign arrays.
        devices._opened.remove(rival)
    try:
        with _Hooked(fuse, device) if by_layer else nullcontext():
            yield device
    finally:
        del devices._backends["failing"]
        devices._opened += rivals
        if opened := device._opened:
            opened.abandoned = True
            devices._opened.remove(opened)


def held(device):
    """What the adapter still holds, once the runtime has had every chance to give it back."""
    for _ in range(3):
        gc.collect()
        device.wait()
        device.release_memory()
        device.open().streams._destroy_dropped()
    variants._unload()
    contexts, opened = device._adapter.contexts, device.open()
    assert all(pool.stats()[:2] == (0, 0) for pool in opened.pools.values())
    modules = [each for each in gc.get_objects() if type(each) is variants.Module and each.unused is not None]
    return Counter(
        memory=sum(len(context.sizes) for context in contexts),
        events=sum(len(context.events) for context in contexts),
        queues=sum(len(context.queues) - 1 for context in contexts),
        programs=sum(len(context.programs) for context in contexts)
        - sum(m.opened is opened for m in modules),
    )


def survives(workload, fuse, usual, route):
    """Run a workload to its end, or to the device's. Only what the adapter refused to release may be left."""
    with new_device(fuse, route) as device:
        try:
            workload(device, fuse.step)
        except pk.DriverError as error:
            if not fuse.lasts or "made to fail" not in str(error):
                raise
        fuse.number, fuse.count = None, next(fuse.numbers)
        if fuse.lasts and fuse.failed:
            gc.collect()
            variants._unload()
            increment.launch(1, x := np.zeros(1))
            assert x[0] == 1
            return None
        left = held(device)
    if usual is not None:
        refused = Counter(RELEASES[operation] for operation in fuse.failed if operation in RELEASES)
        assert not left - usual - refused, f"{left} are left, and usually {usual}"
    return left


def sweep(workload, way, route, stride=1):
    """Fail each operation of a workload in turn. Gives those that failed."""
    gc.freeze()  # Collections then look only at what the workload makes.
    hook, ignored = sys.unraisablehook, set()
    sys.unraisablehook = lambda unraisable: ignored.add(unraisable.exc_type)
    try:
        usual, failed = survives(workload, counter := Fuse(None, *WAYS[way]), None, route), Counter()
        for number in range(0, counter.count, stride):
            try:
                survives(workload, fuse := Fuse(number, *WAYS[way]), usual, route)
            except BaseException as error:
                raise AssertionError(f"after operation {number}, {fuse.failed[:1]}, failed") from error
            failed.update(fuse.failed[:1])
            gc.freeze()
    finally:
        gc.unfreeze()
        sys.unraisablehook = hook
    # Python prints one that comes while a finalizer waits, and goes on.
    assert ignored <= {KeyboardInterrupt}
    return failed

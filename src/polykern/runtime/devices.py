"""Finding devices. A backend is loaded when a selector first allows it, and a device opened when used."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from polykern import adapters
from polykern.errors import ArgumentTypeError, ArgumentValueError, DeviceNotFoundError, DriverError, Error
from polykern.runtime import capturing
from polykern.runtime.device_streams import Streams
from polykern.runtime.locks import SETUP
from polykern.runtime.pool import MemoryStats, Pool, memory_kind
from polykern.runtime.queues import Queue
from polykern.runtime.selector import BACKEND_NAMES, Selector, parse
from polykern.spec import DeviceType, MemoryKind

if TYPE_CHECKING:
    from polykern.adapters.interface import Adapter, Context, DeviceInfo

_FILTER = "ONEAPI_DEVICE_SELECTOR"

_UNOBSERVED = nullcontext()

observer: Callable[[str, OpenDevice | None, dict[str, Any]], AbstractContextManager[object]] | None = None
"""Set by `runtime.layers` while a layer is on."""


def observed(operation: str, opened: OpenDevice | None, **arguments: Any) -> AbstractContextManager[object]:
    """Shows the layers a step that is no method of `Context`: those they wrap themselves."""
    return observer(operation, opened, arguments) if observer else _UNOBSERVED


class OpenDevice:
    """What the runtime holds for a device that is in use."""

    def __init__(self, device: Device, context: Context) -> None:
        self.device = device
        self.context = context
        self.is_host = device.info.is_host
        self.abandoned = False  # at exit or after a fork: finalizers must leave the driver alone
        self.pools = {kind: Pool(self, kind) for kind in MemoryKind}
        self.streams = Streams(self)

    def start(self) -> None:
        """The part of opening that calls the adapter. It can be repeated if it fails."""
        self.streams.start()
        self.default_queue = Queue(self.streams.default)

    def release_memory(self) -> None:
        self.streams.release_finished()
        for pool in self.pools.values():
            pool.shrink(0)


class Device:
    """A processor that runs kernels. `pk.device` and `pk.devices` give the one object that stands for it."""

    def __init__(self, backend: str, index: int, info: DeviceInfo, adapter: Adapter) -> None:
        self.backend = backend
        self.index = index
        self.info = info
        self._adapter = adapter
        self._opened: OpenDevice | None = None
        self._starting: OpenDevice | None = None
        self._inherited = False

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def native(self) -> int:
        """The driver's handle for the open device: a `CUcontext`, say, or a `cl_context`. 0 if none."""
        return self.open().context.native

    @property
    def default_queue(self) -> Queue:
        """Where work goes if no queue is given. It is the driver's default stream, if there is one."""
        return self.open().default_queue

    def queue(self) -> Queue:
        """A new in-order queue, whose work may run beside that of the others."""
        return Queue(self.open().streams.create())

    def wait(self) -> None:
        """Wait for all that polykern has queued on the device, on other libraries' streams too."""
        capturing.refuse(self, "a wait")
        try:
            for stream in self.open().streams.all():
                stream.wait()
        except Error as error:
            raise error.with_traceback(None) from None

    def memory_stats(self, memory: str = "device") -> MemoryStats:
        """What the pool for "device", "host" or "shared" memory holds, and how it has done."""
        return self.open().pools[memory_kind(memory)].stats()

    def release_memory(self) -> None:
        """Give the driver back the memory that is pooled and unused."""
        self.open().release_memory()

    def admit(self, kind: Literal["queue", "event", "memory"], handle: int) -> None:
        """Check that another library's object can be used here. Call it before `open`."""
        self._adapter.admit(kind, handle, self.index)

    def open(self) -> OpenDevice:
        """The runtime's own state for the device."""
        if self._opened is None:
            with SETUP:
                if self._inherited:
                    raise DriverError(
                        f"{self} was opened before this process was forked, and cannot be used in it: "
                        "start processes with 'spawn' or 'forkserver'"
                    )
                if self._opened is None:
                    self._starting = self._starting or OpenDevice(self, self._adapter.open(self.index))
                    self._starting.start()
                    self._opened, self._starting = self._starting, None
                    _opened.append(self._opened)
                    if observer:
                        from polykern.runtime.layers import stack

                        stack.update()
        return self._opened

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"

    def __repr__(self) -> str:
        return f"<pk.Device {self} {self.name!r}>"

    def _repr_html_(self) -> str | None:
        return _Devices([self])._repr_html_()

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


class _Devices(list[Device]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str | None:
        from polykern.runtime import display

        return display.device_table(self) if self and all(type(each) is Device for each in self) else None


class _Backend(NamedTuple):
    devices: tuple[Device, ...]
    absence: str  # why there are none
    problems: Callable[[], Sequence[str]] = tuple


_backends: dict[str, _Backend] = {}
_opened: list[OpenDevice] = []


def _load(name: str) -> _Backend:
    if name not in _backends:
        with SETUP:
            if name not in _backends:
                _backends[name] = _discover(name)
    return _backends[name]


def _discover(name: str) -> _Backend:
    if name not in adapters.BACKENDS:
        return _Backend((), "this version of polykern has no adapter for it")
    try:
        adapter = adapters.BACKENDS[name]()
        found = tuple(Device(name, index, info, adapter) for index, info in enumerate(adapter.devices()))
    except DriverError as error:
        return _Backend((), str(error))
    except Exception as error:  # One broken adapter must not hide the others.
        return _Backend((), f"its adapter failed with {type(error).__name__}: {error}")
    return _Backend(found, "its driver lists no device", adapter.problems)


def _names() -> tuple[str, ...]:
    return tuple(dict.fromkeys((*adapters.BACKENDS, *BACKEND_NAMES)))


def _parse(text: str, source: str) -> Selector:
    try:
        return parse(text, _names(), source)
    except ArgumentValueError:
        adapters.add_outside_backends()
    return parse(text, _names(), source)


def _candidates(wanted: Selector) -> Iterator[str]:
    """The backends that a selector allows. Finding outside ones is slow, so it is left until they are due."""
    named, built_in = {term.backend for term in wanted.accepted}, tuple(adapters.BACKENDS)

    def chosen(name: str) -> bool:
        return wanted.may_select(name) and (name in named or name not in adapters.BY_NAME_ONLY)

    yield from filter(chosen, built_in)
    if not named.issubset(built_in):
        adapters.add_outside_backends()
        yield from filter(chosen, (name for name in _names() if name not in built_in))


def _matches(selector: str | None, reasons: dict[str, str]) -> Iterator[Device]:
    """The devices that match, best first: a driver's device that is no GPU comes after the host itself."""
    later = []
    for found in _by_backend(selector, reasons):
        if found.info.type is DeviceType.GPU or found.info.is_host or found.backend in adapters.BY_NAME_ONLY:
            yield found
        else:
            later.append(found)
    yield from later


def _by_backend(selector: str | None, reasons: dict[str, str]) -> Iterator[Device]:
    """`reasons` gets, for each backend that was tried, why it may have none."""
    if not isinstance(selector, str | None):
        raise ArgumentTypeError(f"a device selector is a string such as 'gpu' or 'cuda:0', not {selector!r}")
    if os.environ.get("POLYKERN_LAYERS"):
        from polykern.runtime.layers import environment

        environment.apply()
    setting = os.environ.get(_FILTER) or "*:*"
    allowed = _parse(setting, _FILTER)
    wanted = _parse("*:*" if selector is None else selector, "device selector")
    for name in _candidates(wanted):
        reasons[name] = f"excluded by {_FILTER}={setting}"
        if allowed.may_select(name):
            backend = _load(name)
            matching = [d for d in backend.devices if wanted.selects(name, d.index, d.info.type)]
            yield from (d for d in matching if allowed.selects(name, d.index, d.info.type))
            if not matching:
                listed = ", ".join(f"{d} ({d.info.type.name}, {d.name})" for d in backend.devices)
                reason = f"it has only {listed}" if listed else backend.absence
                reasons[name] = "; ".join((reason, *backend.problems()))


def _search(selector: str | None) -> tuple[list[Device], dict[str, str]]:
    """All the devices that match, and for each backend that the selector allows why it may have none."""
    reasons: dict[str, str] = {}
    return list(_matches(selector, reasons)), reasons


def devices(selector: str | None = None) -> list[Device]:
    """All the devices that match a selector such as "gpu", "cuda:0" or "*:*;!hip:*", best first."""
    return _Devices(_search(selector)[0])


def device(selector: str | None = None) -> Device:
    """The best device that matches a selector, else `DeviceNotFoundError`."""
    reasons: dict[str, str] = {}
    for found in _matches(selector, reasons):
        return found
    wanted = "is available" if selector is None else f"matches {selector!r}"
    raise DeviceNotFoundError(f"no device {wanted}" + "".join(f"\n  {n}: {r}" for n, r in reasons.items()))


@lru_cache(maxsize=64)
def _remembered(selector: str, setting: str | None, *backends: str) -> Device:
    return device(selector)


def selected(selector: str) -> Device:
    """`device(selector)` for what is called often. The answer holds while all that it depends on does."""
    return _remembered(selector, os.environ.get(_FILTER), *adapters.BACKENDS)


_host: list[Device] = []


def host_device() -> Device:
    """The device on which work runs when nothing names another."""
    if not _host:
        _host.append(device("cpu"))
    return _host[0]


def device_holding(address: int, type: int) -> Device | None:
    """The device of a DLPack type whose memory is at an address. Any of them may hold a null one."""
    for candidate in chain([opened.device for opened in _opened], _matches(None, {})):
        if candidate.info.dlpack_type == type and (
            not address or candidate._adapter.locate(address) == candidate.index
        ):
            return candidate
    return None


def dlpack_device(type: int, index: int) -> Device:
    """The device that DLPack knows by these numbers."""
    known = (d for backend in list(_backends.values()) for d in backend.devices)
    for candidate in chain(known, _matches(None, {})):
        if candidate.info.dlpack_type == type and candidate.index == index:
            return candidate
    raise DeviceNotFoundError(f"no available device is DLPack's device {index} of type {type}")


@atexit.register
def _report_faults() -> None:
    for opened in _opened:
        try:
            for fault in opened.streams.last_faults():
                name = type(fault).__name__
                print(
                    f"polykern: a fault on {opened.device} was never raised\n{name}: {fault}", file=sys.stderr
                )
        except Error as error:
            print(f"polykern: work queued on {opened.device} failed: {error}", file=sys.stderr)
        finally:
            opened.abandoned = True


def _abandon_drivers() -> None:
    """In a forked child. Even the host memory that a driver had mapped may be gone."""
    for opened in _opened:
        opened.streams.forget_threads()
    for opened in [opened for opened in _opened if not opened.is_host]:
        _opened.remove(opened)
        opened.abandoned = opened.device._inherited = True
        opened.device._opened = None
        opened.streams.disable()


os.register_at_fork(after_in_child=_abandon_drivers)

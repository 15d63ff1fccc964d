"""What a backend supplies. Validation, pooling and lifetimes are the runtime's, not an adapter's.

Queues, events and programs are opaque integers. A failed operation raises a `polykern.Error`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import PYFUNCTYPE, c_int32, c_void_p
from typing import TYPE_CHECKING, Literal, NamedTuple

from polykern.compiler.plan import Plan, Target, Variant
from polykern.errors import DriverError
from polykern.spec import DeviceType, Feature, ImageFormat, MemoryKind

if TYPE_CHECKING:
    from polykern.adapters.compilers import Compiler
    from polykern.adapters.recordings import Command, Recording
    from polykern.adapters.slots import Slot
    from polykern.compiler.script import Script


class DeviceInfo(NamedTuple):
    """A device's identity and limits."""

    name: str
    type: DeviceType
    target: Target
    compute_units: int
    memory_bytes: int
    max_local_size: int  # work-items in one group
    max_local_shape: tuple[int, int, int]  # the same along each dimension, the fastest-varying last
    local_memory_bytes: int
    is_host: bool  # kernels run on the host's own memory, so host arrays need no staging
    dlpack_type: int  # the DLDeviceType of its device memory
    features: Feature = Feature(0)
    uuid: str | None = None  # in the usual form with hyphens, if the driver gives one
    reaches_host_memory: bool = True  # if not, only copies use `MemoryKind.HOST`, and launches stage it
    is_simulated: bool = False  # an interpreter runs its images, so conformance gives it less to do
    opaque_alignment: int = 1  # of an opaque word that a foreign kernel can take as a pointer
    binary_format: ImageFormat | None = None  # of foreign binaries but SPIR-V, if only the driver can tell


class Memory(NamedTuple):
    """An allocation. `handle` means something only to the adapter; see `Context.word`."""

    handle: int
    host_address: int | None  # set if the host may read and write it directly


class Imported(NamedTuple):
    """Memory that another library allocated."""

    word: int  # of its first byte
    nbytes: int | None = None
    writable: bool = True
    keeper: object = None  # the word is valid while this lives


class Place(NamedTuple):
    """One end of a copy: a byte offset into an allocation, or with no allocation a host address."""

    memory: Memory | None
    offset: int

    @property
    def address(self) -> int:
        """For an adapter whose handles are addresses."""
        return self.offset + (self.memory.handle if self.memory else 0)


class Image(NamedTuple):
    """Code to load: compiled, cached, bundled or foreign. The runtime has checked a foreign one's headers."""

    format: ImageFormat
    data: bytes
    name: str  # what errors call it
    script: Script | None = None

    @staticmethod
    def of(variant: Variant) -> Image:
        return Image(variant.plan.format, variant.image, variant.plan.kernel_name, variant.script)


def uuid_text(raw: bytes) -> str:
    """For `DeviceInfo.uuid`. Importing the `uuid` module would slow every start."""
    return "-".join(part.hex() for part in (raw[:4], raw[4:6], raw[6:8], raw[8:10], raw[10:]))


class Submitter(NamedTuple):
    """A native `int32 submit(void *state, void *queue, int64 *words)` that launches one variant.

    It is called from any thread, with the GIL held, for a launch of at least one work-item. It may change
    `Word.GROUP_ORIGIN`. It returns 0, or `PYTHON_ERROR`, or a status for `Context.error`. A work-item's
    fault is no failure of `submit`: the runtime finds it in the fault record.
    """

    function: int
    state: int


Submit = PYFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
"""The type through which Python calls a `Submitter`'s function."""

PYTHON_ERROR = -1
"""The status with which a submit function says that it has set a Python exception, as for Ctrl-C."""


class Context(ABC):
    """An open device. Every operation may be called from any thread."""

    native = 0
    """The driver's own handle for it, if there is one."""

    def current(self) -> AbstractContextManager[object]:
        """Within this, the thread's own calls of the driver reach this device."""
        return nullcontext()

    def prefetch(self, queue: int, place: Place, nbytes: int, to_host: bool) -> None:
        """With `Feature.PREFETCH`: queue a move of shared memory to the device or the host."""
        raise NotImplementedError

    def interrupt(self, thread: int) -> None:  # noqa: B027
        """On the host: make this thread's launches end early, until this is called again with 0."""

    @abstractmethod
    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        """At least one byte, aligned to 64 or more; else `OutOfMemoryError`."""

    @abstractmethod
    def free(self, memory: Memory, kind: MemoryKind) -> None:
        """Give back an allocation that no queued work uses."""

    def word(self, memory: Memory, offset: int) -> int:
        """The launch word by which a kernel finds this byte of an allocation."""
        return memory.handle + offset

    def import_memory(self, handle: int) -> Imported:
        """The memory behind one of the driver's own handles."""
        return Imported(handle)

    def export_memory(self, memory: Memory, offset: int, exact: bool) -> tuple[int, int]:
        """The driver's own handle for a byte of an allocation, and the bytes to add to it: 0 if `exact`."""
        return self.word(memory, offset), 0

    @abstractmethod
    def copy(self, queue: int, destination: Place, source: Place, nbytes: int) -> None:
        """Queue a copy of contiguous bytes that do not overlap."""

    @abstractmethod
    def load(self, image: Image) -> int:
        """Load an image, giving a program; else `BinaryError`."""

    @abstractmethod
    def prepare(self, program: int, plan: Plan) -> Submitter:
        """How to launch the plan's entry of a program; valid until that is released."""

    def detached(self, submitter: Submitter) -> Submitter:
        """The same for callers that do not hold the GIL, as XLA's threads do not."""
        raise DriverError("only Python can launch a kernel on this device")

    def kernels(self, program: int) -> Mapping[str, Sequence[int | Slot] | None]:
        """The entries that the driver finds in a program, with their parameters or the sizes of these."""
        return {}

    def variable(self, program: int, name: str) -> tuple[Memory, int | None] | None:
        """A program's global variable if there is one, with its size in bytes if the driver tells it."""
        return None

    def binary(self, program: int) -> bytes | None:
        """What the driver has built of a program, in the device's `binary_format`, if it tells."""
        return None

    def languages(self) -> Mapping[str, Callable[[], Compiler]]:
        """The source languages that can be built for the device, the usual one first."""
        return {}

    def record_commands(self, queue: int, commands: Sequence[Command]) -> Recording | None:
        """These commands for replays on one queue; None where submitting each in turn is as good."""
        return None

    def record_native(self, function: Callable[[int], object]) -> Recording | None:
        """Call a function with a queue that only records its work; or give None and call nothing."""
        return None

    @abstractmethod
    def release_program(self, program: int) -> None:
        """Unload a program that no queued work uses."""

    @abstractmethod
    def error(self, status: int) -> Exception:
        """What a submit function's status means."""

    @abstractmethod
    def make_queue(self) -> int:
        """An in-order queue. Where the driver has streams, this is the stream's own handle."""

    @abstractmethod
    def release_queue(self, queue: int) -> None:
        """Destroy a queue once its work is done."""

    @abstractmethod
    def record(self, queue: int, timed: bool) -> int:
        """An event that is done when all that the queue holds now is."""

    @abstractmethod
    def release_event(self, event: int) -> None:
        """Destroy an event, done or not."""

    @abstractmethod
    def is_done(self, event: int) -> bool:
        """Whether an event is done, without waiting."""

    @abstractmethod
    def seconds_between(self, start: int, end: int) -> float:
        """The device's time between two timed events that are done."""

    @abstractmethod
    def order_after(self, queue: int, event: int) -> None:
        """Make the queue's later work wait for an event of this device."""

    @abstractmethod
    def wait(self, queue: int) -> None:
        """Block until the queue is empty. Other threads run meanwhile, and Ctrl-C interrupts it."""

    @abstractmethod
    def wait_event(self, event: int) -> None:
        """Block until the event is done, in the same way."""


class Adapter(ABC):
    """A backend. Importing its module and creating it touch no driver."""

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]:
        """Load the driver and list its devices; `DriverError` says why that is impossible."""

    @abstractmethod
    def open(self, index: int) -> Context:
        """Open one of those devices."""

    def admit(self, kind: Literal["queue", "event", "memory"], handle: int, index: int | None) -> int:
        """Meet another library's object, perhaps before any device is open, and give its device's index.

        That must be `index`, if one is given. `ArgumentValueError` says why the object cannot be used.
        """
        return index or 0

    def problems(self) -> Sequence[str]:
        """Why devices may be missing from the list, such as one broken driver among several."""
        return ()

    def locate(self, address: int) -> int | None:
        """The index of the device whose memory this is, if the driver can tell."""
        return None

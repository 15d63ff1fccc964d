"""The memory that the generated code and Python share."""

from ctypes import Structure, c_int32, c_int64, c_void_p

from polykern.adapters.portable.entry import Entry
from polykern.spec import OPAQUE, OPAQUE_OFFSET_BITS

SLOTS = OPAQUE >> OPAQUE_OFFSET_BITS
"""The plain buffers that a device can have at once."""


TWIN_BITS = 12
TWIN_FACTOR = 0x9E3779B97F4A7C15
"""The top bits of an address times this are its place in the table of twins."""


class Device(Structure):
    """An open device."""

    _fields_ = (
        ("set_value", c_void_p),  # these nine are the driver's entry points
        ("set_address", c_void_p),  # null if all memory is plain buffers
        ("enqueue", c_void_p),
        ("create_part", c_void_p),
        ("release_buffer", c_void_p),
        ("mark", c_void_p),
        ("flush", c_void_p),
        ("ask_event", c_void_p),
        ("wait_event", c_void_p),
        ("buffers", c_void_p),  # the `cl_mem` of each slot
        ("twins", c_void_p),  # pairs of an address and a `cl_mem` that is quicker to pass in its place
        ("epoch", c_int64),  # counts the frees
        ("refused", c_void_p),  # the `Kernel` whose launch failed last
        ("refused_index", c_int64),  # of the argument at which it did, or -1
    )


class Waiter(Structure):
    """A thread that blocks in the driver on behalf of one that Ctrl-C must reach."""

    _fields_ = (
        ("go", c_int64 * 8),  # room for any C library's `sem_t`
        ("done", c_int64 * 8),
        ("device", c_void_p),
        ("event", c_void_p),
    )


class Commands(Structure):
    """A command buffer: what `record` adds to, and the state of its `Submitter`."""

    _fields_ = (
        ("device", c_void_p),
        ("handle", c_void_p),
        ("add", c_void_p),  # these two are the driver's entry points
        ("enqueue", c_void_p),
        ("has_last", c_int32),
        ("last", c_int32),  # the sync point of the last command
    )


class Kernel(Structure):
    """The state of a `Submitter`."""

    _fields_ = (
        ("entry", Entry),
        ("device", c_void_p),
        ("handle", c_void_p),
        ("most_local_bytes", c_int64),  # of all its parameters together; -1 if none is local memory
    )

"""The memory that the generated code and Python share."""

from ctypes import Structure, c_int64, c_void_p

from polykern.adapters.portable.entry import Entry

TOO_MANY_AT_ONCE = -0x7100
"""The status of a cooperative launch whose groups cannot all run at once."""


class Shared(Structure):
    """An open device. Each pointer is an entry point of the loader."""

    _fields_ = (
        ("is_usable", c_int64),  # false after a fork
        ("epoch", c_int64),  # rises when memory is freed
        ("launch_with_arguments", c_void_p),  # null where the driver lacks it
        ("launch", c_void_p),
        ("launch_cooperative", c_void_p),
        ("count_cooperative", c_void_p),
        ("set_argument", c_void_p),
        ("set_group_size", c_void_p),
    )


class Kernel(Structure):
    """The state of a `Submitter`."""

    _fields_ = (
        ("entry", Entry),
        ("handle", c_void_p),
        ("device", c_void_p),
        ("values", c_void_p),  # the address of each parameter's value
        ("is_cooperative", c_int64),
        ("most_local_bytes", c_int64),  # that the arguments may ask for
        *((f"group_{axis}", c_int64) for axis in "xyz"),  # the size that was last set; 0 before
    )


TURNS = 2


class Turn(Structure):
    """One of a recording's command lists, and the event that tells when the device is done with it."""

    _fields_ = (("commands", c_void_p), ("event", c_void_p), ("is_queued", c_int64))


class Replay(Structure):
    """The state of a recording's `Submitter`."""

    _fields_ = (
        ("device", c_void_p),
        ("append_lists", c_void_p),  # these three are entry points; this is null where the driver lacks it
        ("synchronize", c_void_p),
        ("reset", c_void_p),
        ("patience", c_int64),  # in nanoseconds
        ("count", c_int64),
        ("launches", c_void_p),
        ("next", c_int64),
        ("turns", Turn * TURNS),
    )

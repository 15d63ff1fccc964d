"""The memory that the generated code and Python share."""

from ctypes import Structure, c_int64, c_void_p

CALL_ARGUMENTS = 5
"""The most arguments of any entry point but the launch."""


class Device(Structure):
    """An open device."""

    _fields_ = (
        ("is_usable", c_int64),  # not after a fork
        ("context", c_void_p),  # its primary context, or its number
        ("current_context", c_void_p),  # these four are the driver's entry points
        ("push_context", c_void_p),
        ("pop_context", c_void_p),
        ("launch", c_void_p),
        ("multiprocessors", c_int64),
        ("most_blocks_x", c_int64),
        ("most_blocks_y", c_int64),
        ("most_blocks_z", c_int64),
    )


class Program(Structure):
    """The state of a `Submitter`."""

    _fields_ = (
        ("device", c_void_p),
        ("function", c_void_p),
        ("parameter_bytes", c_int64),
        ("rank", c_int64),
        ("items_per_thread", c_int64),
        ("most_threads", c_int64),  # in a block, given the registers that the kernel uses
        ("local_bytes", c_int64),
        ("strides", c_int64),
        ("block_x", c_int64),  # all 0 if any shape will do
        ("block_y", c_int64),
        ("block_z", c_int64),
    )


class Foreign(Structure):
    """The state of a foreign kernel's `Submitter`. Only a thread that holds the GIL uses it."""

    _fields_ = (
        ("device", c_void_p),
        ("function", c_void_p),
        ("launch", c_void_p),  # the driver's entry point, plain or cooperative
        ("count", c_int64),
        ("parameters", c_void_p),  # the index of each one's first word
        ("local_word", c_int64),  # 0 unless the launch gives a number of bytes
        ("most_local_bytes", c_int64),
        ("most_threads", c_int64),
        ("is_fixed", c_int64),  # whether the block is the user's
        *((f"{name}_{axis}", c_int64) for name in ("size", "block", "grid") for axis in "xyz"),  # the last
    )

"""The memory that the generated code and Python share."""

from ctypes import Structure, c_int32, c_int64, c_void_p

CALL_ARGUMENTS = 6
"""The most arguments of any entry point but the launch."""


class Device(Structure):
    """An open device."""

    _fields_ = (
        ("is_usable", c_int64),  # not after a fork
        ("context", c_void_p),  # its primary context, or its number
        ("current_context", c_void_p),  # these five are the driver's entry points
        ("push_context", c_void_p),
        ("pop_context", c_void_p),
        ("exchange_capture_mode", c_void_p),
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
        ("module", c_void_p),
        ("function", c_void_p),
        ("parameter_bytes", c_int64),
        ("rank", c_int64),
        ("items_per_thread", c_int64),
        ("team", c_int64),
        ("most_threads", c_int64),  # in a block, given the registers that the kernel uses
        ("local_bytes", c_int64),
        ("strides", c_int64),
        ("spread", c_int64),  # the blocks that each multiprocessor should get
        ("block_x", c_int64),  # all 0 if any shape will do
        ("block_y", c_int64),
        ("block_z", c_int64),
        ("map_count", c_int64),
        ("map_requests", c_void_p),
        ("encode_map", c_void_p),  # the driver's entry point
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


class Graph(Structure):
    """The state of a recording's `Submitter`."""

    _fields_ = (
        ("device", c_void_p),
        ("template", c_void_p),  # the graph that the executable one was made from
        ("executable", c_void_p),
        ("launch_graph", c_void_p),  # the rest are the driver's entry points
        ("capture_info", c_void_p),
        ("add_child", c_void_p),
        ("set_dependencies", c_void_p),
    )


class Edit(Structure):
    """A node that is to get other parameters."""

    _fields_ = (
        ("executable", c_void_p),
        ("node", c_void_p),  # null once it has them
        ("update_executable", c_void_p),  # these two are the driver's entry points
        ("update_template", c_void_p),
    )


class KernelNode(Structure):
    """`CUDA_KERNEL_NODE_PARAMS_v1`."""

    _fields_ = (
        ("func", c_void_p),
        *((f"{name}Dim{axis}", c_int32) for name in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_int32),
        ("kernelParams", c_void_p),
        ("extra", c_void_p),
    )

"""Every number that is stored or crosses the adapter boundary. A number is never reused or shifted."""

from enum import IntEnum, IntFlag


class Word(IntEnum):
    """The head of a launch's block of 64-bit words. The arguments follow it (see `compiler.signature`)."""

    FAULT_CLAIM = 0  # address of an int32 in device memory: the first faulting work-item turns 0 into 1
    FAULT_RECORD = 1  # address of the record that it then fills, which the host can read (see `Record`)
    TAG = 2  # chosen by the runtime and copied into the record, to tell which variant faulted
    GLOBAL_SIZE = 3  # three words, in the kernel's order; those past the launch's rank hold 1
    GROUP_ORIGIN = 6  # three words: the index of the grid's first block along x, y and z; 0 unless split
    ARGUMENTS = 9


class Record(IntEnum):
    """The 64-bit words of a fault record."""

    SITE = 0  # 1 + an index into the plan's sites; written last, so nonzero means that the rest is there
    TAG = 1
    WORK_ITEM = 2  # three words
    VALUES = 5  # what the site's message shows
    LENGTH = 32


class FaultKind(IntEnum):
    """What a work-item did wrong."""

    INDEX = 1
    OVERFLOW = 2
    ZERO_DIVISION = 3
    VALUE = 4
    ASSERTION = 5
    RACE = 6
    TYPE = 7
    RUNTIME = 8
    NOT_IMPLEMENTED = 9
    OTHER = 10


class ImageFormat(IntEnum):
    """What the bytes of an image are."""

    CPU_OBJECT = 1
    PTX = 2
    PYTHON = 3  # no bytes: the variant holds a `Script`
    CUBIN = 4
    FATBIN = 5
    OPENCL_C = 6  # source text
    SPIRV = 7
    OPENCL_BINARY = 8  # whatever a driver gives as a program's binary
    LEVEL_ZERO_NATIVE = 9
    AMDGPU_OBJECT = 10  # relocatable: the adapter links it
    AMDGPU_CODE_OBJECT = 11
    OFFLOAD_BUNDLE = 12  # Clang's container of code objects


class Passing(IntEnum):
    """How an entry that does not take the words as they are takes one argument."""

    POINTER = 1
    INTEGER = 2  # or a bool
    FLOAT = 3  # float32 or float64
    BYTES = 4  # anything else by value
    LOCAL_MEMORY = 5  # the word is a number of bytes
    OFFSET = 6  # an int64: the bytes from the pointer just before it to what the word stands for
    TABLE = 7  # a pointer to device memory that holds the plan's `table`; there is no word


class MemoryKind(IntEnum):
    """Where an allocation lives."""

    DEVICE = 1
    HOST = 2  # on the host, and accessible to the device
    SHARED = 3  # migrates between them


class DeviceType(IntEnum):
    """The device types of `ONEAPI_DEVICE_SELECTOR`."""

    CPU = 1
    GPU = 2
    FPGA = 3


class Feature(IntFlag):
    """What a device may lack. It has only those that its adapter declares."""

    FLOAT64 = 1
    SHARED_MEMORY = 2  # `memory="shared"`
    PREFETCH = 4  # shared memory can be moved ahead of its use
    CONCURRENT_QUEUES = 8  # the queues of `device.queue()` run beside each other and beside the caller
    NATIVE_HANDLES = 16  # queues and events are a driver's objects, which other libraries can use


BUNDLE_FORMAT = 3  # rises when an earlier release could not read a bundle; a later one reads every format
IMAGE_ABI = 1  # rises when the words, `Plan` or an image's interface change; stored images are then ignored

OPAQUE = 1 << 60
"""From here to twice this, a pointer's word is no address: it numbers a buffer, above a byte offset."""
OPAQUE_OFFSET_BITS = 40

MAX_RANK = 3
MAX_ARRAY_DIMENSIONS = 12  # an index and a shape must fit in a fault record together
MAX_WORDS = 500  # a GPU takes 4 KiB of parameters

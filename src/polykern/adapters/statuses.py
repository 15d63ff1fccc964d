"""What generated code returns in place of a driver's status. No driver uses these numbers."""

from polykern.errors import ArgumentValueError, DriverError

FORKED = -0x7002
"""The status of any call in a process forked from the one that opened the driver."""

TOO_MANY_GROUPS = -0x7003
"""The status of a foreign kernel's launch whose grid is past the device's limits."""

TOO_MUCH_LOCAL_MEMORY = -0x7004
"""The status of one that asks for more than the kernel's own local memory leaves."""


def too_much_local_memory(limit: int) -> ArgumentValueError:
    """The error for `TOO_MUCH_LOCAL_MEMORY`."""
    return ArgumentValueError(
        f"the launch's local memory and the kernel's own exceed the device's limit of {limit} bytes"
    )


def forked(driver: str) -> DriverError:
    """The error for `FORKED`."""
    return DriverError(
        f"{driver} cannot be used in a process forked after it was opened; "
        "start the process with multiprocessing's 'spawn' method"
    )

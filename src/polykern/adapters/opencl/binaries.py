"""A driver's binary, with what was known of it when it was built from source and is lost from it after."""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping
from typing import NamedTuple

from polykern.adapters.slots import Slot
from polykern.errors import BinaryError
from polykern.spec import Passing

_MAGIC = b"polykern OpenCL binary\n"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_POCL_MAGIC = b"poclbin\0"
_POCL_HEADER = struct.Struct("<16xIIQI41x")  # its version, kernels, flags and files
_POCL_VERSIONS = range(9, 12)
_POCL_HAS_VARIABLES = 2  # and then their size follows the header

Kernels = Mapping[str, tuple[Slot, ...] | None]


class Binary(NamedTuple):
    data: bytes
    options: str = ""
    kernels: Kernels | None = None

    def packed(self) -> bytes:
        content = json.dumps((self.options, self.kernels)).encode() + b"\n" + self.data
        return _MAGIC + hashlib.sha256(content).digest() + content


def unpacked(data: bytes) -> Binary:
    """What `packed` wrote, or else a driver's binary as it is."""
    if not data.startswith(_MAGIC):
        if data.startswith(_POCL_MAGIC) and not _is_whole_for_pocl(data):
            raise BinaryError("the binary is truncated or damaged: it ends within one of PoCL's records")
        return Binary(data)
    start = len(_MAGIC) + _CHECKSUM_BYTES
    if data[len(_MAGIC) : start] != hashlib.sha256(data[start:]).digest():
        raise BinaryError("the binary is truncated or damaged: its checksum is wrong")
    line, _, binary = data[start:].partition(b"\n")
    options, kernels = json.loads(line)
    return Binary(binary, options, {name: tuple(map(_slot, slots)) for name, slots in kernels.items()})


def _is_whole_for_pocl(data: bytes) -> bool:
    """PoCL aborts on one that is not. Each file, and then each kernel, starts with its length."""
    try:
        version, kernels, flags, files = _POCL_HEADER.unpack_from(data)
        if version not in _POCL_VERSIONS:
            return True
        end = _POCL_HEADER.size + (8 if flags & _POCL_HAS_VARIABLES else 0)
        for record in range(min(files + kernels, len(data))):
            end += struct.unpack_from("<Q", data, end)[0] + (8 if record < files else 0)
    except (struct.error, OverflowError):
        return False
    return end <= len(data)


def _slot(fields: list[object]) -> Slot:
    slot = Slot._make(fields)
    return slot._replace(passing=slot.passing and Passing(slot.passing))

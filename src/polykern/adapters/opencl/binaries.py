"""A driver's binary, with what was known of it when it was built from source and is lost from it after."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from polykern.adapters.slots import Slot
from polykern.errors import BinaryError
from polykern.spec import Passing

_MAGIC = b"polykern OpenCL binary\n"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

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
        return Binary(data)
    start = len(_MAGIC) + _CHECKSUM_BYTES
    if data[len(_MAGIC) : start] != hashlib.sha256(data[start:]).digest():
        raise BinaryError("the binary is truncated or damaged: its checksum is wrong")
    line, _, binary = data[start:].partition(b"\n")
    options, kernels = json.loads(line)
    return Binary(binary, options, {name: tuple(map(_slot, slots)) for name, slots in kernels.items()})


def _slot(fields: list[object]) -> Slot:
    slot = Slot._make(fields)
    return slot._replace(passing=slot.passing and Passing(slot.passing))

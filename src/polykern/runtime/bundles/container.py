"""A bundle's bytes: a header, then sections, of which the first is the index.

The header is the magic number, the format's number (32 bits), the count of the bytes that follow the header
(64 bits) and their SHA-256. A section is its length (64 bits) and its bytes. Numbers are little-endian.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from polykern.errors import BundleError, Error
from polykern.spec import BUNDLE_FORMAT

MAGIC = b"\x89PKB\r\n\x1a\n"  # as in PNG, so that a transfer as text shows
_HEADER = struct.Struct("<8sIQ32s")
_LENGTH = struct.Struct("<Q")


def encoded(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()


def pack(sections: Sequence[bytes]) -> bytes:
    content = b"".join(_LENGTH.pack(len(section)) + section for section in sections)
    return _HEADER.pack(MAGIC, BUNDLE_FORMAT, len(content), hashlib.sha256(content).digest()) + content


def unpack(data: bytes, name: str) -> list[bytes]:
    """The sections. `name` is what errors call the file."""
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise BundleError(f"{name} is not a polykern bundle")
    if len(data) < _HEADER.size:
        raise BundleError(f"{name} is truncated: it has only {len(data)} bytes")
    (_, format, length, checksum), content = _HEADER.unpack_from(data), data[_HEADER.size :]
    if format > BUNDLE_FORMAT:
        raise BundleError(
            f"{name} is a bundle of format {format}, and this polykern reads formats up to {BUNDLE_FORMAT}: "
            "upgrade polykern"
        )
    if len(content) < length:
        raise BundleError(f"{name} is truncated: it has {len(data)} of {_HEADER.size + length} bytes")
    if not format or len(content) > length or hashlib.sha256(content).digest() != checksum:
        raise BundleError(f"{name} is damaged: its header and checksum do not match its content")
    sections, end = [], 0
    with reading(name):
        while end < length:
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(content, end)[0]
            sections.append(content[start:end])
        if end > length:
            raise ValueError("a section runs past the end")
    return sections


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Around the use of a bundle's data, which may have any shape."""
    try:
        yield
    except Error:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as e:
        raise BundleError(f"{name} is damaged: {type(e).__name__}: {e!s:.200}") from None

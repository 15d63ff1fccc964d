"""Recognising a binary, and checking its headers and lengths before a driver or a linker sees them."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

from polykern.adapters.slots import Slot, Variable
from polykern.compiler.plan import Target
from polykern.errors import BinaryError
from polykern.runtime.programs import amdgpu, elf, objects, spirv
from polykern.spec import ImageFormat

_CUDA_MACHINE = 190
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_FATBIN_HEADER = struct.Struct("<6xHQ")  # its own size, and that of what follows
_FATBIN_MEMBER = struct.Struct("<H2xIQI20xQ16x")  # kind, the same two sizes, the compressed size, flags
_FATBIN_CUBIN = 2
_FATBIN_COMPRESSED = 0x2000 | 0x8000

_PTX_NOISE = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_PTX_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^()]*)\))?")
_PTX_PARAMETER = re.compile(
    r"\.param\s*(?:\.align\s+(\d{1,9})\s*)?(?:\.v(\d)\s*)?\.([bsuf])(\d{1,3})\b[^\[]*(?:\[\s*(\d{1,9})\s*\])?"
)


class Binary(NamedTuple):
    """A checked binary. What it does not tell is `None`, and is asked of the driver."""

    format: ImageFormat
    data: bytes
    kernels: Mapping[str, tuple[Slot, ...] | None] | None = None
    variables: Mapping[str, Variable] | None = None
    local_sizes: Mapping[str, tuple[int, ...]] = {}  # x first, of the kernels that demand one


def recognised(data: bytes, target: Target, own: ImageFormat | None = None) -> Binary:
    """A binary for a device with this target, else `BinaryError`. `own` is its `binary_format`."""
    if own and not data.startswith(spirv.MAGIC):
        elf.require(data, "it is empty")
        if data.startswith(elf.MAGIC):
            elf.File(data, is_container=True)
        return Binary(own, data)
    read = next((read for magic, read in _READERS.items() if data.startswith(magic)), _ptx)
    return read(data, target)


def _elf(data: bytes, target: Target) -> Binary:
    file = elf.File(data)
    if file.machine == _CUDA_MACHINE:
        return Binary(ImageFormat.CUBIN, data)
    if file.machine == amdgpu.MACHINE:
        return _amdgpu(data, target)
    data = objects.linkable(file, target.triple)
    variables = {
        name: Variable(symbol.size, bool(file.sections[symbol.section].flags & elf.WRITABLE))
        for name, symbol in objects.exports(file, objects.VARIABLE).items()
    }
    return Binary(
        ImageFormat.CPU_OBJECT, data, dict.fromkeys(objects.exports(file, objects.FUNCTION)), variables
    )


def _amdgpu(data: bytes, target: Target) -> Binary:
    code = amdgpu.read(data, target)
    return Binary(code.format, data, code.kernels, local_sizes=code.local_sizes)


def _fatbin(data: bytes, target: Target) -> Binary:
    elf.require(len(data) >= _FATBIN_HEADER.size, "its header is cut short")
    offset, size = _FATBIN_HEADER.unpack_from(data)
    end = offset + size
    elf.require(_FATBIN_HEADER.size <= offset < end <= len(data), f"it has {len(data)} bytes of {end}")
    while offset < end:
        elf.require(offset + _FATBIN_MEMBER.size <= end, "a member's header is cut short")
        kind, header, size, compressed, flags = _FATBIN_MEMBER.unpack_from(data, offset)
        start, offset = offset + header, offset + header + size
        elf.require(header >= _FATBIN_MEMBER.size and offset <= end, "a member runs past its end")
        if flags & _FATBIN_COMPRESSED:
            elf.require(compressed <= size, "a member runs past its end")
        elif kind == _FATBIN_CUBIN:
            elf.File(data[start:offset])
    return Binary(ImageFormat.FATBIN, data)


def _ptx(data: bytes, target: Target) -> Binary:
    data = data.rstrip(b"\0")
    text = _PTX_NOISE.sub(" ", data.decode("latin-1"))
    if not text.lstrip().startswith(".version"):
        found = f"it starts with {data[:16]!r}" if data else "it is empty"
        raise BinaryError(f"the binary is not PTX, a cubin, a fatbin, a bundle, SPIR-V or ELF: {found}")
    elf.require(b"\0" not in data and ".target" in text, "its PTX is not whole")
    is_closed = all(text.count(left) == text.count(right) for left, right in ("{}", "()"))
    elf.require(is_closed and text.rfind(".entry") <= text.rfind("}"), "its PTX ends within a function")
    return Binary(ImageFormat.PTX, data, {name: _slots(listed) for name, listed in _PTX_ENTRY.findall(text)})


def _slots(listed: str) -> tuple[Slot, ...]:
    slots = []
    for declaration in filter(None, map(str.strip, listed.split(","))):
        if not (found := _PTX_PARAMETER.fullmatch(declaration)):
            raise BinaryError(f"the PTX has a parameter that cannot be passed: {declaration:.200}")
        alignment, lanes, kind, bits, count = found.groups()
        is_float = None if kind == "b" or count or lanes else kind == "f"
        nbytes = int(bits) // 8 * int(lanes or 1) * int(count or 1)
        slots.append(Slot(nbytes, int(alignment) if alignment else None, is_float))
    return tuple(slots)


_READERS: dict[bytes, Callable[[bytes, Target], Binary]] = {
    elf.MAGIC: _elf,
    _FATBIN_MAGIC: _fatbin,
    amdgpu.BUNDLE_MAGIC: _amdgpu,
    amdgpu.COMPRESSED_MAGIC: _amdgpu,
    spirv.MAGIC: lambda data, target: Binary(ImageFormat.SPIRV, data, *spirv.read(data)),
}

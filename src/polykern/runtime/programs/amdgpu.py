"""AMD's code objects and Clang's bundles of them, whose metadata tells their processor and their kernels."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from polykern.adapters.slots import Slot
from polykern.compiler.plan import Target
from polykern.errors import BinaryError
from polykern.runtime.programs import elf
from polykern.spec import ImageFormat

MACHINE = 224
BUNDLE_MAGIC, COMPRESSED_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"

_LINKED = 3  # a file's type
_NOTE = struct.Struct("<III")  # the sizes of its name and its content, and its type
_METADATA = b"AMDGPU\0", 32
_MOST_ITEMS = 1 << 17  # of a list in the metadata, for which room is made before they are read
_COUNT = struct.Struct("<Q")
_ENTRY = struct.Struct("<QQQ")  # a member's offset and size, and the length of its name


class Code(NamedTuple):
    format: ImageFormat
    processor: str  # or a family, such as "gfx11-generic"
    kernels: dict[str, tuple[Slot, ...]]
    local_sizes: dict[str, tuple[int, ...]]


def read(data: bytes, target: Target) -> Code:
    """The code that a device will take from an object or a bundle, else `BinaryError`."""
    if data.startswith(COMPRESSED_MAGIC):
        raise BinaryError("the binary is a compressed offload bundle: build it with --no-offload-compress")
    is_bundle = data.startswith(BUNDLE_MAGIC)
    found = [_code(elf.File(member)) for member in (_members(data) if is_bundle else [data])]
    # The driver knows which processors belong to a family.
    fitting = [code for code in found if code.processor == target.processor]
    fitting += (code for code in found if code.processor.endswith("-generic") and target.name == "amdgpu")
    if not fitting:
        built = " and ".join(dict.fromkeys(code.processor for code in found)) or "no AMD GPU"
        raise BinaryError(f"the binary has code for {built}, and the device is {target.processor}")
    return fitting[0]._replace(format=ImageFormat.OFFLOAD_BUNDLE) if is_bundle else fitting[0]


def _members(data: bytes) -> Iterator[bytes]:
    """Those for AMD's GPUs."""
    place, total = len(BUNDLE_MAGIC) + _COUNT.size, 0
    elf.require(place <= len(data), "its header is cut short")
    for _ in range(*_COUNT.unpack_from(data, len(BUNDLE_MAGIC))):
        elf.require(place + _ENTRY.size <= len(data), "its header is cut short")
        offset, size, length = _ENTRY.unpack_from(data, place)
        start, place = place + _ENTRY.size, place + _ENTRY.size + length
        elf.require(max(place, offset + size) <= len(data), f"a member runs past its {len(data)} bytes")
        if b"-amdgcn-" in data[start:place]:
            elf.require(data.startswith(elf.MAGIC, offset), "a member is no code object")
            elf.require((total := total + size) <= len(data), "its members overlap")
            yield data[offset : offset + size]


def _code(file: elf.File) -> Code:
    import msgpack

    elf.require(file.machine == MACHINE, "a member is no code object")
    if file.type != _LINKED:  # The linker would end the process over a damaged one.
        raise BinaryError("the binary is an object that has not been linked: link it with ld.lld -shared")
    processor, kernels, local_sizes = "", {}, {}
    try:
        for packed in _metadata(file):  # one for each object that was linked
            metadata = msgpack.unpackb(packed, max_array_len=min(len(packed), _MOST_ITEMS))
            processor = metadata.get("amdhsa.target", "").partition("--")[2].partition(":")[0]
            for kernel in metadata["amdhsa.kernels"]:
                name = str(kernel[".name"])
                given = (a for a in kernel.get(".args", ()) if not a[".value_kind"].startswith("hidden_"))
                kernels[name] = tuple(Slot(int(argument[".size"])) for argument in given)
                if any(required := kernel.get(".reqd_workgroup_size", ())):
                    local_sizes[name] = tuple(map(int, required))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        elf.require(False, "its metadata cannot be read")
    if not processor:
        raise BinaryError("the binary has no metadata of code object version 4 or later: build it again")
    return Code(ImageFormat.AMDGPU_CODE_OBJECT, processor, kernels, local_sizes)


def _metadata(file: elf.File) -> Iterator[bytes]:
    for section in file.sections:
        place, end = section.offset, section.offset + section.size
        while section.type == elf.NOTES and place + _NOTE.size <= end:
            name_size, size, type = _NOTE.unpack_from(file.data, place)
            name = place + _NOTE.size
            content = name + name_size + -name_size % 4
            place = content + size + -size % 4
            elf.require(content + size <= end, "a note runs past its section")
            if (file.data[name : name + name_size], type) == _METADATA:
                yield file.data[content : content + size]

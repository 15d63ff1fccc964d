"""Damaged input for each parser, which must give a result or one of polykern's errors."""

import copy
import functools
import json
import os
import random
import struct
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from bundles import shipped
from bundles.test_format import FORMATS
from programs.sources import fatbin

import polykern as pk
from polykern import store
from polykern.adapters.opencl import binaries
from polykern.adapters.slots import Slot
from polykern.compiler import build
from polykern.compiler.ir import serial_reader, serial_writer
from polykern.conformance import spirv_program
from polykern.runtime import cache, selector
from polykern.runtime.bundles import container
from polykern.runtime.bundles.examples import examples_of
from polykern.runtime.programs import amdgpu, formats, mangling, signatures, spirv
from polykern.runtime.programs.spirv import Spv
from polykern.spec import ImageFormat

_ODD_NUMBERS = 0, 1, 2, 7, 8, 64, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1
_ODD_ITEMS = None, True, -1, 0, 1, 13, 1 << 31, 1 << 70, 0.5, float("nan"), "", "\0", "\udc80", "void", [], {}
_SELECTORS = "cuda:0,2", "*:*;!hip:*", "opencl:gpu;level_zero:0.1.*", "!*:cpu", "GPU"
_SYMBOLS = "_Z3putPi", "_ZN5maths5scaleIdEEvT_PKS1_PS1_", "_Z1fPFviE6__halfRA3_KSt4pairIiN1a1bILi3EEEE"
_KERNELS = shipped.saxpy, shipped.mixture, shipped.reversed_sums, shipped.products, shipped.shifted_rows


def damaged(data, chance):
    """With a few bytes, fields or runs changed. Headers and tables lie near the ends."""
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 4))):
        near = min(int(chance.expovariate(1 / 300)), len(data))
        at = chance.choice((chance.randint(0, len(data)), near, len(data) - near))
        start, width = chance.randint(0, len(data)), chance.choice((1, 2, 4, 8))
        match chance.randrange(8):
            case 0:
                del data[at : chance.choice((at + width, None))]
            case 1:
                data[at:at] = data[start : start + width * 4] * chance.choice((1, 1, 3000))
            case 2 | 3:
                data[at : at + 1] = chance.choice((chance.randbytes(1), data[start : start + 1] or b"?"))
            case _:
                number = chance.choice((*_ODD_NUMBERS, len(data), chance.randrange(100)))
                at -= at % width
                data[at : at + width] = (number % 256**width).to_bytes(width, "little")
    return bytes(data)


def _places(data):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(item, list | dict):
            yield from _places(item)


def damaged_json(text, chance):
    data = json.loads(text)
    (holder, key), (other, its_key) = chance.sample(list(_places(data)), 2)
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(other[its_key]) if chance.random() < 0.5 else chance.choice(_ODD_ITEMS)
    return data


@functools.cache
def _trace(kernel):
    return examples_of(kernel)[0].trace


@functools.cache
def _variant(target):
    return build.build(_trace(shipped.saxpy), build.named_target(target), None)


def _patched(data, offset, number):
    return data[:offset] + struct.pack("<H", number) + data[offset + 2 :]


def _code_object():
    return _patched(_variant("gfx942").image, 16, 3)  # as if it had been linked


def _offload_bundle(member, copies=1):
    name = b"hipv4-amdgcn-amd-amdhsa--gfx942"
    start = len(amdgpu.BUNDLE_MAGIC) + 8 + copies * (24 + len(name))
    entry = struct.pack("<QQQ", start, len(member), len(name)) + name
    return amdgpu.BUNDLE_MAGIC + struct.pack("<Q", copies) + entry * copies + member


_BINARIES = {
    "ELF": ("sse2", lambda: _variant("sse2").image),
    "PTX": ("sm_80", lambda: _variant("sm_80").image),
    "fatbin": ("sm_90", lambda: fatbin(_patched(_variant("sse2").image, 18, 190))),
    "SPIR-V": ("spirv", spirv_program.binary),
    "AMDGPU": ("gfx942", _code_object),
    "offload bundle": ("gfx942", lambda: _offload_bundle(_code_object())),
}


def _binary(name, chance):
    target, make = _BINARIES[name]
    formats.recognised(damaged(make(), chance), build.named_target(target))


def _linked_object(chance):
    pk.Program.from_binary(damaged(_variant("cpu").image, chance), "cpu")


def _opencl_binary(chance):
    pocl = b"poclbin\0" + struct.pack("<8xIIQI41xQ8xQ8x", 9, 1, 0, 1, 8, 16)
    binaries.unpacked(
        damaged(chance.choice((pocl, binaries.Binary(pocl, "", {"k": (Slot(8),)}).packed())), chance)
    )


def _selector(chance):
    text = damaged(chance.choice(_SELECTORS).encode(), chance).decode(errors="surrogateescape")
    selector.parse(text, selector.BACKEND_NAMES).may_select("cuda")


def _symbol(chance):
    symbol = damaged(chance.choice(_SYMBOLS).encode(), chance).decode(errors="replace")
    declared = mangling.declaration_of(symbol)
    slots = (Slot(8),) * len(declared.parameters or "?")
    signatures.settled(declared.name, None, slots, declared.parameters, ImageFormat.CUBIN)


@functools.cache
def _sections():
    return container.unpack(FORMATS[-1].read_bytes(), "")


def _bundle_bytes(chance):
    whole = container.pack([b'{"writer": "", "abi": 1, "kernels": {}}', b"a section"])
    pk.Bundle(damaged(whole, chance), "the bundle")


def _bundle_index(chance):
    """With a right checksum, and as far as choosing a launch's images. Those are trusted."""
    text, *rest = _sections()
    index = json.loads(text)
    name, kernel = chance.choice([(kernel.__name__, kernel) for kernel in _KERNELS])
    index["kernels"] = {name: index["kernels"][name]}
    with mock.patch.object(container, "unpack") as unpack:
        unpack.return_value = [container.encoded(damaged_json(json.dumps(index), chance)), *rest]
        bundle = pk.Bundle(b"", "the bundle")
    str(bundle)
    size, arguments, local_size = _launches()[name]
    bundle[name]._dispatcher.checked((size, *arguments), {"local_size": local_size})


@functools.cache
def _launches():
    x, grid, rows = np.zeros(64, np.int32), np.zeros((4, 5), np.float32), np.zeros((4, 5), np.int32)
    line = shipped.Line(0.5, np.float32(1))
    return {
        "saxpy": (4, (grid[0], grid[1]), None),
        "mixture": ((4, 5), (np.zeros((4, 5)), x, line, shipped.math.sin), None),
        "reversed_sums": (64, (x, x, x), 8),
        "products": (1, (grid, grid, grid), None),
        "shifted_rows": (4, (rows, rows), None),
    }


@functools.cache
def _stored_ir(kernel):
    return json.dumps(serial_writer.write(_trace(kernel).kernel, _trace(kernel).signature))


def _ir(chance):
    kernel = chance.choice(_KERNELS)
    with container.reading("the bundle"):
        serial_reader.read(damaged_json(_stored_ir(kernel), chance), _trace(kernel).signature)


def _cache_entry(chance):
    variant, target = _variant("sse2"), build.named_target("sse2")
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, POLYKERN_CACHE_DIR=folder):
        with mock.patch.object(store, "_hash_source", store._fingerprint):
            cache.store_variants("digest", target, [variant])
        (path,) = Path(store.location()).glob("?" * 64)
        path.write_bytes(damaged(path.read_bytes(), chance))
        if not (found := cache.load_variants("digest", target)):
            raise pk.Error("a miss")
        assert found == [variant]


PARSERS = {
    "selector": _selector,
    "bundle": _bundle_bytes,
    "bundle index": _bundle_index,
    "IR": _ir,
    "cache entry": _cache_entry,
    **{name: functools.partial(_binary, name) for name in _BINARIES},
    "linked object": _linked_object,
    "OpenCL binary": _opencl_binary,
    "mangled name": _symbol,
}


def fuzz(name, seeds):
    """Counts the inputs that are read and refused. Any other exception is a failure, and is named."""
    outcomes = Counter()
    for seed in seeds:
        try:
            PARSERS[name](random.Random(seed))
            outcomes["read"] += 1
        except pk.Error as error:
            outcomes[f"FAILED {error!r:.200}" if isinstance(error, pk.InternalError) else "refused"] += 1
        except Exception as error:
            outcomes[f"FAILED with seed {seed}: {error!r:.200}"] += 1
    return outcomes


# Small inputs that a careless reader would take hours or gigabytes over.


def _spirv(*instructions):
    instructions = (
        (Spv.OpMemoryModel, Spv.AddressingModelPhysical64, 2),
        (Spv.OpEntryPoint, Spv.ExecutionModelKernel, 1, ord("k")),
        (Spv.OpTypeInt, 10, 8, 0),
        *instructions,
        (Spv.OpFunction, 0, 1, 0, 0),
        (Spv.OpFunctionParameter, 70, 2),
        (Spv.OpFunctionEnd,),
    )
    words = [word for opcode, *rest in instructions for word in (1 + len(rest) << 16 | opcode, *rest)]
    return spirv.MAGIC + struct.pack(f"<16x{len(words)}I", *words)


def _elf(machine, type, *sections):
    """Each section is a type, a link, the size of an entry, its bytes, and how many headers it has."""
    content, headers = b"", [bytes(64)]
    for kind, link, entry, data, copies in sections:
        headers += [
            struct.pack("<II16xQQIIQQ", 0, kind, 64 + len(content), len(data), link, 0, 0, entry)
        ] * copies
        content += data + bytes(-len(data) % 8)
    fields = 2, 1, 1, type, machine, 64 + len(content), 64, 0, 0, 64, len(headers), 1
    return struct.pack("<4sBBB9xHH20xQ4x6H", b"\x7fELF", *fields) + content + b"".join(headers)


_PTX = b".version 8.0\n.target sm_80\n"
_NAMES, _SYMBOL_TABLE = (3, 0, 0, b"\0", 1), (2, 1, 24, bytes(24), 1)
_LISTS = b"\xdd\0\x20\0\0" * 1000 + bytes(1 << 21)
_NOTE = struct.pack("<III8s", 7, len(_LISTS), 32, b"AMDGPU")

BOMBS = {
    "comments that never end": lambda: _PTX + b"/* " * 10**6,
    "lists that never end": lambda: _PTX + b")" * 10**6 + b".entry k(" * 10**6 + b"{}",
    "a long number": lambda: _PTX + b".entry k(.param .b8 p[" + b"9" * 10**4 + b"]) {}",
    "types that double": lambda: _spirv(*((Spv.OpTypeStruct, n + 1, n, n) for n in range(10, 70))),
    "decorations that double": lambda: _spirv(
        (Spv.OpDecorate, 3, Spv.DecorationConstant),
        *[(Spv.OpGroupDecorate, 3, 4), (Spv.OpGroupDecorate, 4, 3)] * 99,
    ),
    "one long name for all symbols": lambda: _elf(
        190, 2, (3, 0, 0, b"n" * 10**6 + b"\0", 1), (2, 1, 24, bytes(24 * 10**5), 1)
    ),
    "one section many times": lambda: _elf(
        224, 3, _NAMES, _SYMBOL_TABLE, (7, 0, 0, bytes(12 * 10**5), 60000)
    ),
    "lists that claim much room": lambda: _elf(224, 3, _NAMES, _SYMBOL_TABLE, (7, 0, 0, _NOTE + _LISTS, 1)),
    "one member many times": lambda: _offload_bundle(_code_object() + bytes(1 << 23), 10**6),
}


def defuse(name):
    try:
        formats.recognised(BOMBS[name](), build.named_target("gfx942"))
    except pk.BinaryError as error:
        return f"refused: {error}"
    return "read"

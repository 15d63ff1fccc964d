"""Checks of a CPU object. LLVM's linker trusts its input, and aborts on what it does not support."""

from __future__ import annotations

import ctypes
import struct
from contextlib import suppress

from polykern.errors import BinaryError
from polykern.runtime.programs import elf

MACHINES = {62: "x86_64", 183: "aarch64"}
FUNCTION, VARIABLE = 2, 1  # a symbol's types

_RELOCATABLE = 1
_MOST_BYTES = 1 << 29  # so that code reaches all data
_MOST_ALIGNMENT = 4096
# Nothing, bytes, symbols, names, relocations, notes, zeros and groups; then types of LLVM and of processors.
_SECTION_TYPES = {0, 1, 2, 3, 4, 7, 8, 17}
_FIRST_IGNORED_TYPE = 0x6FFF4C00
_CONSTRUCTORS = {14, 15, 16}
_DEFAULT_VISIBILITY = 0
_UNWINDING = ".eh_frame"

# The relocations of position-independent code, each with the number of bytes that it writes.
_RELOCATIONS = {
    "x86_64": {1: 8, 2: 4, 4: 4, 9: 4, 24: 8, 25: 8, 27: 8, 29: 8, 41: 4, 42: 4},
    "aarch64": {257: 8, 260: 8}
    | dict.fromkeys((261, 264, 266, 268, 269, 273, 274, 275, 277, 278, 279, 280, 282, 283), 4)
    | dict.fromkeys((284, 285, 286, 299, 311, 312), 4),
}
# Those among them that reach a symbol outside the object, however far it is.
_FAR = {
    "x86_64": {1, 4, 9, 24, 25, 27, 29, 41, 42},
    "aarch64": {257, 260, 264, 266, 268, 269, 282, 283, 311, 312},
}
# A C compiler calls these of its own accord: for complex products, wide division or vectorized maths.
_SUPPORT_LIBRARIES = ("libgcc_s.so.1", "libmvec.so.1")


def linkable(file: elf.File, triple: str) -> bytes:
    """An object as the linker may see it: checked, and without its debugging and unwinding tables."""
    machine, wanted = MACHINES.get(file.machine, f"machine {file.machine}"), triple.partition("-")[0]
    if machine != wanted or "linux" not in triple:
        raise BinaryError(
            f"the binary is an ELF object for {machine}, and the device runs {triple or 'none'}"
        )
    if file.type != _RELOCATABLE:
        raise BinaryError("the binary is an executable or a shared library: compile an object, with -c -fPIC")
    file = elf.File(_stripped(file))
    _check_sections(file)
    _check_symbols(file)
    for section, offset, type, symbol, addend in file.relocations():
        if type not in _RELOCATIONS[machine] or (
            symbol.section == elf.UNDEFINED and type not in _FAR[machine]
        ):
            raise BinaryError(
                f"the object has a relocation of type {type}: compile it with -fPIC, and no -mcmodel"
            )
        fits = section.type != elf.NO_BYTES and offset + _RELOCATIONS[machine][type] <= section.size
        elf.require(fits, "a relocation lies outside its section")
        elf.require(abs(addend) <= _MOST_BYTES, "a relocation reaches too far")
        elf.require(symbol.section != elf.ABSOLUTE, "a relocation has no symbol")
        elf.require(symbol.name or symbol.section != elf.UNDEFINED, "a relocation has no symbol")
    return file.data


def exports(file: elf.File, type: int) -> dict[str, elf.Symbol]:
    """The functions or the variables that an object offers."""
    return {
        symbol.name: symbol
        for symbol in file.symbols
        if symbol.is_global
        and (symbol.type, symbol.visibility) == (type, _DEFAULT_VISIBILITY)
        and elf.UNDEFINED < symbol.section < len(file.sections)
    }


def _stripped(file: elf.File) -> bytes:
    """Sections that no kernel needs lose their relocations, and the unwinding table its name."""
    data = bytearray(file.data)
    (table,) = struct.unpack_from("<Q", data, 40)
    for index, section in enumerate(file.sections):
        if file.section_names[index] == _UNWINDING:
            struct.pack_into("<I", data, table + 64 * index, 0)
        if section.type == elf.RELOCATIONS and section.info < len(file.sections):
            is_loaded = file.sections[section.info].flags & elf.ALLOCATED
            if not is_loaded or file.section_names[section.info] == _UNWINDING:
                struct.pack_into("<Q", data, table + 64 * index + 32, 0)
    return bytes(data)


def _check_sections(file: elf.File) -> None:
    elf.require(not any(file.sections[0]), "its first section is not empty")
    for section in file.sections:
        if section.flags & elf.THREAD_LOCAL or section.type in _CONSTRUCTORS:
            raise BinaryError(
                "the object has thread-local variables or constructors, which are not supported"
            )
        elf.require(section.type in _SECTION_TYPES or section.type >= _FIRST_IGNORED_TYPE, "a section's type")
        elf.require(section.alignment.bit_count() <= 1, "a section's alignment is no power of two")
        elf.require(section.type == elf.NO_BYTES or section.offset + section.size <= len(file.data), "a size")
    too_aligned = any(section.alignment > _MOST_ALIGNMENT for section in file.sections)
    if too_aligned or sum(section.size for section in file.sections) > _MOST_BYTES:
        raise BinaryError(
            f"the object takes more than {_MOST_BYTES:,} bytes, or is aligned to more than {_MOST_ALIGNMENT}"
        )


def _check_symbols(file: elf.File) -> None:
    elf.require(file.symbols and not any(file.symbols[0]), "its first symbol is not empty")
    names = set()
    for symbol in file.symbols[1:]:
        elf.require(symbol.type <= 4, f"symbol {symbol.name!r} has an unsupported type")
        if symbol.is_global:
            elf.require(symbol.name and symbol.name not in names, "a symbol is repeated or has no name")
            names.add(symbol.name)
        if symbol.section == elf.UNDEFINED:
            elf.require(symbol.is_global and symbol.type <= FUNCTION, "a local symbol is not defined")
            if symbol.name != "_GLOBAL_OFFSET_TABLE_" and not _has(symbol.name):
                raise BinaryError(f"the object uses {symbol.name!r}, which this process does not have")
        elif symbol.section < len(file.sections):
            section = file.sections[symbol.section]
            elf.require(symbol.value + symbol.size <= section.size, "a symbol lies outside its section")
            elf.require(section.flags & elf.ALLOCATED or not symbol.is_global, "a symbol is not loaded")
        elif symbol.section != elf.ABSOLUTE or symbol.is_global:
            raise BinaryError(
                f"the object's {symbol.name!r} is in no section: compile it with -fno-common -fno-lto"
            )


def _has(name: str) -> bool:
    """Whether the process exports a name, once the support library that defines it is loaded."""
    for library in None, *_SUPPORT_LIBRARIES:
        with suppress(AttributeError, ValueError, OSError):
            if ctypes.CDLL(library)[name]:
                return bool(ctypes.CDLL(library, ctypes.RTLD_GLOBAL)[name])
    return False

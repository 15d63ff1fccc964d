"""64-bit little-endian ELF files, read so that every offset and index in their tables is checked."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from polykern.errors import BinaryError

MAGIC = b"\x7fELF"
WRITABLE, ALLOCATED, EXECUTABLE, THREAD_LOCAL = 0x1, 0x2, 0x4, 0x400  # a section's flags
SYMBOLS, STRINGS, RELOCATIONS, NOTES, NO_BYTES, DYNAMIC_SYMBOLS = 2, 3, 4, 7, 8, 11  # its types
UNDEFINED, ABSOLUTE = 0, 0xFFF1  # in place of a symbol's section

_HEADER = struct.Struct("<4sBBB9xHH12xQQ4xHHHHHH")
_SEGMENT = struct.Struct("<8xQ16xQ16x")
_SECTION = struct.Struct("<IIQ8xQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_FIRST_VENDOR_TYPE = 0x70000000
_MOST_SHARING = 16  # Names may share their bytes, but come to no more than so many times the file.


class Section(NamedTuple):
    name_offset: int
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    name: str
    is_global: bool
    type: int
    visibility: int
    section: int
    value: int
    size: int


class Relocation(NamedTuple):
    section: Section  # the one that it changes
    offset: int
    type: int
    symbol: Symbol
    addend: int


def require(condition: object, what: str) -> None:
    if not condition:
        raise BinaryError(f"the binary is truncated or damaged: {what}")


class File:
    """An ELF file whose sections and segments all lie within it."""

    def __init__(self, data: bytes, *, is_container: bool = False) -> None:
        """A driver's container may have any version, and no names or symbols."""
        self.data = data
        header = _HEADER.unpack(self._span(0, _HEADER.size, "its header"))
        _, width, order, version, self.type, self.machine, segments, sections, size, *tables, names = header
        segment_size, segment_count, section_size, section_count = tables
        if (width, order) != (2, 1) or (version != 1 and not is_container):
            raise BinaryError("the binary is not 64-bit little-endian ELF")
        require(size == _HEADER.size and section_size == _SECTION.size, "its header has wrong sizes")
        require(segment_size == _SEGMENT.size or not segment_count, "its header has wrong sizes")
        table = self._span(segments, segment_count * _SEGMENT.size, "its table of segments")
        for offset, length in _SEGMENT.iter_unpack(table):
            self._span(offset, length, "a segment")
        table = self._span(sections, section_count * _SECTION.size, "its table of sections")
        self.sections = list(map(Section._make, _SECTION.iter_unpack(table)))
        for section in self.sections:
            # A vendor's own kind of memory may take no room in the file either.
            is_reserved = section.type >= _FIRST_VENDOR_TYPE and section.flags & ALLOCATED
            if section.type != NO_BYTES and not (is_reserved and section.flags & WRITABLE):
                self._span(section.offset, section.size, "a section")
        if is_container:
            return
        for type in RELOCATIONS, NOTES:
            require(sum(s.size for s in self.sections if s.type == type) <= len(data), "its tables overlap")
        self._room_for_names = _MOST_SHARING * len(data)
        strings = self._strings(names)
        self.section_names = [self._text(strings, section.name_offset) for section in self.sections]
        self.symbols = list(self._symbols())

    def relocations(self) -> Iterator[Relocation]:
        for table in self.sections:
            if table.type == RELOCATIONS:
                require(self._section(table.link).type == SYMBOLS, "relocations have no symbols")
                changed = self._section(table.info)
                for offset, type, symbol, addend in _RELOCATION.iter_unpack(
                    self._entries(table, _RELOCATION)
                ):
                    require(symbol < len(self.symbols), "a relocation's symbol is missing")
                    yield Relocation(changed, offset, type, self.symbols[symbol], addend)

    def _symbols(self) -> Iterator[Symbol]:
        full, stripped = ([s for s in self.sections if s.type == t] for t in (SYMBOLS, DYNAMIC_SYMBOLS))
        tables = full or stripped
        require(len(tables) == 1, "it needs one table of symbols")
        strings = self._strings(tables[0].link)
        for name, info, other, section, value, size in _SYMBOL.iter_unpack(self._entries(tables[0], _SYMBOL)):
            require(section < len(self.sections) or section >= 0xFF00, "a symbol's section is missing")
            require(info >> 4 in (0, 1, 2, 10), "a symbol has an unknown binding")
            text = self._text(strings, name)
            yield Symbol(text, info >> 4 != 0, info & 15, other & 3, section, value, size)

    def _span(self, offset: int, size: int, what: str) -> memoryview:
        require(offset + size <= len(self.data), f"{what} runs past its {len(self.data)} bytes")
        return memoryview(self.data)[offset : offset + size]

    def _section(self, index: int) -> Section:
        require(0 < index < len(self.sections), "a section is missing")
        return self.sections[index]

    def _entries(self, table: Section, entry: struct.Struct) -> memoryview:
        fits = table.entry_size == entry.size and not table.size % entry.size and not table.offset % 8
        require(fits, "a table has the wrong shape")
        return self._span(table.offset, table.size, "a table")

    def _strings(self, index: int) -> bytes:
        section = self._section(index)
        strings = bytes(self._span(section.offset, section.size, "a table of names"))
        require(section.type == STRINGS and strings.endswith(b"\0"), "a table of names is broken")
        return strings

    def _text(self, strings: bytes, offset: int) -> str:
        require(offset < len(strings), "a name is missing")
        end = strings.index(b"\0", offset)
        self._room_for_names -= end - offset
        require(self._room_for_names >= 0, "its names overlap")
        return strings[offset:end].decode(errors="replace")

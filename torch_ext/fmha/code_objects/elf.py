"""Sections and notes of an ELF image.

This uses pyelftools' record layouts but not its ELFFile, which wants a stream, rebuilds those layouts for
each of a library's thousands of images, and believes the counts in a corrupt header.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from elftools.elf.structs import ELFStructs

from fmha.code_objects.binary import FormatError, Table, take, unpack

MAGIC = b"\x7fELF"
_INDEX_IN_FIRST_SECTION = 0xFFFF


@dataclass(frozen=True)
class Section:
    name: str
    type: str | int
    offset: int
    size: int
    link: int
    info: int


@functools.cache
def _layouts(bits: int, little_endian: bool) -> ELFStructs:
    layouts = ELFStructs(little_endian=little_endian, elfclass=bits)
    layouts.create_basic_structs()
    layouts.create_advanced_structs()
    return layouts


class Elf:
    def __init__(self, data: memoryview) -> None:
        self._data, self._contents = data, Table(data)
        elf_class, byte_order, self.abi_version = unpack("4xBB2xB", data, 0, "the ELF header")
        if elf_class not in (1, 2) or byte_order not in (1, 2):
            raise FormatError(f"corrupt ELF header: class {elf_class}, byte order {byte_order}")
        self.bits = 32 * elf_class
        self._layouts = _layouts(self.bits, byte_order == 1)
        header = self._record(self._layouts.Elf_Ehdr, data, 0, "the ELF header")
        self.machine: str | int = header.e_machine
        self.flags: int = header.e_flags
        # In a cubin this table comes last, so nothing else would notice a cut there.
        take(data, header.e_phoff, header.e_phnum * header.e_phentsize, "the ELF program table")
        self.sections = self._read_sections(header)
        self.by_name = {section.name: section for section in self.sections}

    def contents(self, section: Section) -> memoryview:
        if section.type == "SHT_NOBITS":
            return self._data[:0]
        return self._contents.take(section.offset, section.size, f"section {section.name[:80]}")

    def contents_of(self, name: str) -> memoryview:
        """Empty if there is no such section."""
        return self.contents(self.by_name[name]) if name in self.by_name else self._data[:0]

    def notes(self) -> Iterator[tuple[bytes, int, memoryview]]:
        """Yields (owner, type, description)."""
        for section in self.sections:
            data = self.contents(section) if section.type == "SHT_NOTE" else self._data[:0]
            offset = 0
            while offset < len(data):
                owner_size, size, note_type = unpack("<III", data, offset, "an ELF note")
                owner = take(data, offset + 12, owner_size, "an ELF note")
                offset += 12 + owner_size + -owner_size % 4
                yield bytes(owner).rstrip(b"\0"), note_type, take(data, offset, size, "an ELF note")
                offset += size + -size % 4

    def _read_sections(self, header: Any) -> list[Section]:
        if header.e_shoff == 0:
            raise FormatError("the ELF section table has been removed")
        layout, what = self._layouts.Elf_Shdr, "the ELF section table"
        # Numbers too large for the header are kept in section 0.
        first = self._record(layout, self._data, header.e_shoff, what)
        count = header.e_shnum or first.sh_size
        names_index = first.sh_link if header.e_shstrndx == _INDEX_IN_FIRST_SECTION else header.e_shstrndx
        if header.e_shentsize != layout.sizeof() or names_index >= count:
            raise FormatError("corrupt ELF header: it does not describe a section table")
        table = take(self._data, header.e_shoff, count * header.e_shentsize, what)
        rows = [
            layout.parse(bytes(table[at : at + header.e_shentsize]))
            for at in range(0, len(table), header.e_shentsize)
        ]
        names = take(self._data, rows[names_index].sh_offset, rows[names_index].sh_size, "the section names")
        name_table = Table(names)
        return [
            Section(
                name_table.string(row.sh_name, "a section name"),
                row.sh_type,
                row.sh_offset,
                row.sh_size,
                row.sh_link,
                row.sh_info,
            )
            for row in rows
        ]

    @staticmethod
    def _record(layout: Any, data: memoryview, offset: int, what: str) -> Any:
        return layout.parse(bytes(take(data, offset, layout.sizeof(), what)))

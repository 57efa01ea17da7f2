"""NVIDIA's images: cubins and PTX.

NVIDIA does not document a cubin's attributes. The numbers here are those that `cuobjdump -elf` names, and
the tests compare the results with its own.
"""

import re
import struct
from collections.abc import Iterator

from fmha.code_objects.binary import FormatError, Table, printable, starts_with, take, unpack
from fmha.code_objects.elf import Elf
from fmha.code_objects.model import CodeObject, Kernel

_SYMBOL = struct.Struct("<IBBH16x")
_SYMBOL_IS_KERNEL = 0x10  # in st_other, where pyelftools sees only padding

_SIZED_VALUE = 4  # other attribute formats keep their value in the size field
_FRAME_SIZE, _MIN_STACK_SIZE, _REGISTER_COUNT, _TOOLKIT_VERSION, _ANNOTATIONS = 0x11, 0x12, 0x2F, 0x37, 0x55
_ACCELERATOR_TARGET = 0x09
_SPILL_OR_REFILL = 1
_UNBOUNDED_STACK = 0xFFFFFFFF  # recursion
_FIRST_TOOLKIT_KNOWN_TO_MARK_SPILLS = 128

# Comments and the preprocessor's lines. Unterminated forms match too, which keeps the scan linear.
_PTX_COMMENT = rb"(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)"
_PTX_COMMENT_OR_STRING = re.compile(_PTX_COMMENT + rb'|"[^"]*"|"[^\n]*', re.DOTALL)
_PTX_BLANKS = re.compile(rb"(?:\xef\xbb\xbf|\s+|%s){1,1000}" % _PTX_COMMENT, re.DOTALL)
_PTX_PRAGMA = re.compile(rb"\.pragma[\s,]*;")  # its strings are gone by then
_PTX_TARGET = re.compile(rb"\.target\s+(?:sm|compute)_(\d+[a-z]?)")
_PTX_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\.version\s+\d+\.\d+\s*" + _PTX_TARGET.pattern)
_PTX_ENTRY = re.compile(rb"\.entry\b\s*([\w$%]+)[^{;]*([{;]?)")


def read_cubin(elf: Elf, image: bytes) -> CodeObject:
    if elf.bits != 64:
        return CodeObject(_cubin_target(elf), "cubin", image, warnings=("32-bit: kernels not read",))
    return CodeObject(_cubin_target(elf), "cubin", image, tuple(_cubin_kernels(elf)))


def is_ptx(data: memoryview) -> bool:
    start = _skip_blanks(data, 0)
    if not starts_with(data[start:], b".version"):
        return False
    return bytes(data[_skip_blanks(data, start + len(b".version")) :][:1]).isdigit()


def _skip_blanks(data: memoryview, offset: int) -> int:
    while blanks := _PTX_BLANKS.match(data, offset):
        offset = blanks.end()
    return offset


def read_ptx(data: memoryview) -> CodeObject:
    image = bytes(data).rstrip(b"\0")  # containers add a terminator and padding
    code = _PTX_PRAGMA.sub(b" ", _PTX_COMMENT_OR_STRING.sub(b" ", image))
    if not _PTX_START.match(code):
        raise FormatError("corrupt PTX: it does not start with .version and .target")
    entries = _PTX_ENTRY.findall(code)
    if code.count(b"{") != code.count(b"}") or any(not after for _, after in entries):
        raise FormatError("cut or corrupt: the PTX ends inside a function")
    kernels = tuple(Kernel(printable(name)) for name, after in entries if after == b"{")
    target = _PTX_TARGET.findall(code)[-1]  # a later directive replaces the first
    return CodeObject(f"sm_{target.decode()}", "ptx", image, kernels)


def _cubin_target(elf: Elf) -> str:
    if elf.abi_version < 8:
        return f"sm_{elf.flags & 0xFF}{'a' if elf.flags & 0x800 else ''}"
    name = f"sm_{elf.flags >> 8 & 0xFF}"
    # CUDA 12 marks "a" in the flags, and CUDA 13 in an attribute.
    compatibility = dict(_attributes(elf.contents_of(".nv.compat")))
    if elf.flags & 0x8 or any(compatibility.get(_ACCELERATOR_TARGET, b"")):
        return name + "a"
    # The only trace of "f" is the recorded command line.
    return name + "f" if f"-arch {name}f".encode() in bytes(elf.contents_of(".note.nv.tkinfo")) else name


def _attributes(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    offset = 0
    while offset < len(data):
        value_format, attribute, size = unpack("<BBH", data, offset, "a cubin attribute")
        offset += 4
        if value_format == _SIZED_VALUE:
            yield attribute, take(data, offset, size, "a cubin attribute")
            offset += size
        else:
            yield attribute, data[offset - 2 : offset]


def _cubin_kernels(elf: Elf) -> Iterator[Kernel]:
    figures = {}
    for attribute, value in _attributes(elf.contents_of(".nv.info")):
        if attribute in (_FRAME_SIZE, _MIN_STACK_SIZE, _REGISTER_COUNT):
            symbol, figure = unpack("<II", value, 0, "a cubin attribute")
            figures[attribute, symbol] = figure

    symbols, names = elf.contents_of(".symtab"), Table(elf.contents_of(".strtab"))
    if len(symbols) % _SYMBOL.size:
        raise FormatError("cut or corrupt: the cubin's symbol table ends inside a symbol")
    for symbol, (name_offset, _, other, section) in enumerate(_SYMBOL.iter_unpack(symbols)):
        if not other & _SYMBOL_IS_KERNEL or section == 0:
            continue
        name = names.string(name_offset, "a symbol name")
        text, shared = elf.by_name.get(f".text.{name}"), elf.by_name.get(f".nv.shared.{name}")
        # Until the device link, only the kernel's own frame is known.
        stack = figures.get((_MIN_STACK_SIZE, symbol), figures.get((_FRAME_SIZE, symbol)))
        yield Kernel(
            name,
            registers=figures.get((_REGISTER_COUNT, symbol), text.info >> 24 if text else None),
            shared_bytes=shared.size if shared else 0,
            scratch_bytes=None if stack == _UNBOUNDED_STACK else stack,
            spills=_count_spills(elf.contents_of(f".nv.info.{name}"), stack),
        )


def _count_spills(info: memoryview, stack: int | None) -> int | None:
    spills = toolkit = 0
    for attribute, value in _attributes(info):
        if attribute == _TOOLKIT_VERSION:
            toolkit = int.from_bytes(value, "little")
        elif attribute == _ANNOTATIONS:
            marks = struct.iter_unpack("<I4x", value[: len(value) // 8 * 8])
            spills += sum(mark == _SPILL_OR_REFILL for (mark,) in marks)
    return spills if spills or stack == 0 or toolkit >= _FIRST_TOOLKIT_KNOWN_TO_MARK_SPILLS else None

"""From a path to code objects: finds the containers in a file, and reads each image in them."""

import mmap
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from fmha.code_objects import amd, archive, containers, elf, nvidia
from fmha.code_objects.binary import DEFAULT_MAX_BYTES, Decompressor, FormatError, starts_with
from fmha.code_objects.model import UNKNOWN_TARGET, UNREAD, CodeObject, Entry
from fmha.code_objects.targets import disagree, parse_target

_CONTAINER_SECTIONS = (".nv_fatbin", "__nv_relfatbin", ".hip_fatbin", ".llvm.offloading")
_BUNDLE_SECTION_PREFIX = containers.BUNDLE_MAGIC.decode()  # -fgpu-rdc gives each entry a section
_GPU_ELF_READERS: dict[str | int, Callable[[elf.Elf, bytes], CodeObject]] = {
    "EM_CUDA": nvidia.read_cubin,
    "EM_AMDGPU": amd.read_hsaco,
}
_OPAQUE_KINDS = {b"BC\xc0\xde": "bitcode", b"\xde\xc0\x17\x0b": "bitcode", b"\x03\x02\x23\x07": "spirv"}


def read_code_objects(path: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES) -> list[CodeObject]:
    """All GPU images in a file, in the file's order. Host code is left out.

    A part that cannot be searched, such as an archive member in LLVM bitcode, is one of the kind `UNREAD`.

    Raises FormatError, naming the file, if it is cut or corrupt or a payload expands past `max_bytes`.
    """
    return list(iter_code_objects(path, max_bytes))


def iter_code_objects(
    path: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES
) -> Iterator[CodeObject]:
    """Like `read_code_objects`, with one image in memory at a time."""
    try:
        data = _map(path)
        decompressor = Decompressor(len(data), max_bytes)
        if archive.is_archive(data):
            for name, member in archive.members(data):
                yield from _read_member(name, member, decompressor)
        elif (entries := _entries(data, decompressor)) is not None:
            yield from map(_read_entry, entries)
        else:
            raise FormatError("not an ELF file, archive, fatbin, offload bundle, offload binary or PTX")
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None
    except MemoryError:
        raise MemoryError(f"while reading {os.fspath(path)}") from None
    except OSError as error:  # mmap's name no file
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _map(path: str | os.PathLike[str]) -> memoryview:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # before open(), which would wait for a pipe's writer
        raise FormatError("not a regular file")
    if status.st_size == 0:
        raise FormatError("the file is empty")
    with open(path, "rb") as file:
        # Unmapped when the last view of it goes.
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _entries(data: memoryview, decompressor: Decompressor) -> Iterable[Entry] | None:
    """None if the format is unknown."""
    if starts_with(data, elf.MAGIC):
        return _elf_entries(data, decompressor)
    if containers.is_container(data):
        return containers.split_containers(data, decompressor)
    return [Entry(data)] if nvidia.is_ptx(data) else None


def _read_member(name: str, data: memoryview | None, decompressor: Decompressor) -> Iterator[CodeObject]:
    if data is None:  # its name is a path, which is the file's text and so not ours to open
        entries: Iterable[Entry] = [_unread("a thin archive only points to it; inspect that file itself")]
    elif (found := _entries(data, decompressor)) is not None:
        entries = found
    elif _OPAQUE_KINDS.get(bytes(data[:4])) == "bitcode":
        entries = [_unread("it is LLVM bitcode, as from -flto; inspect the linked library")]
    else:
        why = "it is itself an archive" if archive.is_archive(data) else "its format is unknown"
        entries = [_unread(why)] if data else []
    try:
        for entry in entries:
            yield _read_entry(entry, name)
    except FormatError as error:
        raise FormatError(f"{error}, in the member {name}") from None


def _unread(why: str) -> Entry:
    return Entry(memoryview(b""), why_unread=why)


def _elf_entries(data: memoryview, decompressor: Decompressor) -> Iterator[Entry]:
    file = elf.Elf(data)
    if file.machine in _GPU_ELF_READERS:
        yield Entry(data)
        return
    for section in file.sections:
        if section.name.startswith(".gnu.lto_.lto.") and _is_slim(file.contents(section)):
            yield _unread("it is GCC's intermediate code, from -flto; inspect the linked library")
        elif section.name in _CONTAINER_SECTIONS and section.type == "SHT_NOBITS":
            yield _unread(f"the contents of its section {section.name} have been removed")
        elif section.name in _CONTAINER_SECTIONS:
            yield from containers.split_containers(file.contents(section), decompressor)
        elif section.name.startswith(_BUNDLE_SECTION_PREFIX):
            entry_id = section.name.removeprefix(_BUNDLE_SECTION_PREFIX)
            yield from containers.bundle_entry(entry_id, file.contents(section))


def _is_slim(lto_header: memoryview) -> bool:
    """Whether GCC wrote no machine code or data beside its intermediate code."""
    return any(lto_header[4:5])


def _read_entry(entry: Entry, member: str | None = None) -> CodeObject:
    if entry.why_unread:
        part = "the file" if member is None else f"the member {member}"
        warning = f"{part} was not read: {entry.why_unread}"
        return CodeObject(UNKNOWN_TARGET, UNREAD, b"", warnings=(warning,), member=member)
    try:
        code = _read_image(entry)
    except FormatError as error:
        raise FormatError(f"{error}, in the image for {entry.target}" if entry.target else error) from None
    warnings = code.warnings
    if entry.target and disagree(entry.target, code.target, code.kind):
        warnings += (f"the container says {entry.target}, but the image is for {code.target}",)
    # A loader chooses by the label, so that is the target wherever there is one.
    labelled = entry.target and (parse_target(entry.target) or code.target == UNKNOWN_TARGET)
    return replace(
        code,
        target=entry.target if entry.target and labelled else code.target,
        container=entry.container,
        compression=entry.compression,
        warnings=warnings,
        member=member,
    )


def _read_image(entry: Entry) -> CodeObject:
    data = entry.payload
    if entry.scrambled:
        warning = "scrambled by NVIDIA's tools: kept as stored"
        return CodeObject(UNKNOWN_TARGET, entry.kind or "unknown", bytes(data), warnings=(warning,))
    if entry.kind not in (None, "cubin", "ptx"):
        return CodeObject(UNKNOWN_TARGET, entry.kind, bytes(data))
    if entry.kind == "ptx" or (entry.kind is None and nvidia.is_ptx(data)):
        return nvidia.read_ptx(data)
    if starts_with(data, elf.MAGIC):
        file = elf.Elf(data)
        if file.machine in _GPU_ELF_READERS:
            return _GPU_ELF_READERS[file.machine](file, bytes(data))
    if entry.kind == "cubin":
        raise FormatError("corrupt fatbin: an entry marked as a cubin is not one")
    return CodeObject(UNKNOWN_TARGET, _OPAQUE_KINDS.get(bytes(data[:4]), "unknown"), bytes(data))

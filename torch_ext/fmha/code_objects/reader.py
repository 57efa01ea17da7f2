"""From a path to code objects: finds the containers in a file, and reads each image in them."""

import mmap
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import replace

from fmha.code_objects import amd, containers, elf, nvidia
from fmha.code_objects.binary import DEFAULT_MAX_BYTES, Decompressor, FormatError, starts_with, take, unpack
from fmha.code_objects.model import UNKNOWN_TARGET, CodeObject, Entry
from fmha.code_objects.targets import disagree, parse_target

_ARCHIVE_MAGIC = b"!<arch>\n"
_CONTAINER_SECTIONS = (".nv_fatbin", "__nv_relfatbin", ".hip_fatbin", ".llvm.offloading")
_BUNDLE_SECTION_PREFIX = containers.BUNDLE_MAGIC.decode()  # -fgpu-rdc gives each entry a section
_GPU_ELF_READERS: dict[str | int, Callable[[elf.Elf, bytes], CodeObject]] = {
    "EM_CUDA": nvidia.read_cubin,
    "EM_AMDGPU": amd.read_hsaco,
}
_OPAQUE_KINDS = {b"BC\xc0\xde": "bitcode", b"\xde\xc0\x17\x0b": "bitcode", b"\x03\x02\x23\x07": "spirv"}


def read_code_objects(path: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES) -> list[CodeObject]:
    """All GPU images in a file, in the file's order. Host code is left out.

    Raises FormatError, naming the file, if it is cut or corrupt or a payload expands past `max_bytes`.
    """
    return list(iter_code_objects(path, max_bytes))


def iter_code_objects(
    path: str | os.PathLike[str], max_bytes: int = DEFAULT_MAX_BYTES
) -> Iterator[CodeObject]:
    """Like `read_code_objects`, with one image in memory at a time."""
    try:
        data = _map(path)
        for entry in _entries(data, Decompressor(len(data), max_bytes)):
            yield _read_entry(entry)
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None


def _map(path: str | os.PathLike[str]) -> memoryview:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # before open(), which would wait for a pipe's writer
        raise FormatError("not a regular file")
    if status.st_size == 0:
        raise FormatError("the file is empty")
    with open(path, "rb") as file:
        # Unmapped when the last view of it goes.
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _entries(data: memoryview, decompressor: Decompressor) -> Iterator[Entry]:
    if starts_with(data, _ARCHIVE_MAGIC):
        for member in _archive_members(data):
            if starts_with(member, elf.MAGIC):
                yield from _elf_entries(member, decompressor)
            elif containers.is_container(member):
                yield from containers.split_containers(member, decompressor)
    elif starts_with(data, elf.MAGIC):
        yield from _elf_entries(data, decompressor)
    elif containers.is_container(data):
        yield from containers.split_containers(data, decompressor)
    elif nvidia.is_ptx(data):
        yield Entry(data)
    else:
        raise FormatError("not an ELF file, archive, fatbin, offload bundle, offload binary or PTX")


def _archive_members(data: memoryview) -> Iterator[memoryview]:
    offset = len(_ARCHIVE_MAGIC)
    while offset < len(data):
        digits, end_mark = unpack("48x10s2s", data, offset, "an archive member's header")
        if end_mark != b"`\n" or not digits.strip().isdigit():
            raise FormatError(f"corrupt archive: no member starts at byte {offset}")
        size = int(digits)
        yield take(data, offset + 60, size, "an archive member")
        offset += 60 + size + size % 2


def _elf_entries(data: memoryview, decompressor: Decompressor) -> Iterator[Entry]:
    file = elf.Elf(data)
    if file.machine in _GPU_ELF_READERS:
        yield Entry(data)
        return
    for section in file.sections:
        if section.name in _CONTAINER_SECTIONS:
            yield from containers.split_containers(file.contents(section), decompressor)
        elif section.name.startswith(_BUNDLE_SECTION_PREFIX):
            entry_id = section.name.removeprefix(_BUNDLE_SECTION_PREFIX)
            yield from containers.bundle_entry(entry_id, file.contents(section))


def _read_entry(entry: Entry) -> CodeObject:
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

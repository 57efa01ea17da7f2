"""Splits containers into entries: CUDA fatbins, clang offload bundles and llvm-offload-binary packages.

Each reader takes the bytes from its magic number on, yields the entries, and returns how many bytes the
container took: a linker joins many of them in one section.
"""

import hashlib
import struct
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

from fmha.code_objects.binary import (
    Decompressor,
    FormatError,
    Table,
    printable,
    skip_padding,
    starts_with,
    take,
    unpack,
)
from fmha.code_objects.model import Entry

FATBIN_MAGIC = b"\x50\xed\x55\xba"
BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_BUNDLE_MAGIC = b"CCOB"
PACKAGE_MAGIC = b"\x10\xff\x10\xad"

_HOST_TRIPLES = ("x86_64", "aarch64", "powerpc", "ppc64", "riscv", "s390x")  # OpenMP can offload to these

Entries = Generator[Entry, None, int]

# Kind, header size, padded size, compressed size, SM number, flags, scrambling key, expanded size.
_FATBIN_ENTRY = "<H2xIQI8xI8xQQQ"
_FATBIN_ENTRY_BYTES = 64
_FATBIN_KINDS = {1: "ptx", 2: "cubin", 8: "ltoir"}
_FATBIN_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_FATBIN_COMPRESSIONS = {0x1000: "zlib", 0x2000: "lz4", 0x8000: "zstd"}

# After the magic, version and method: [total size,] expanded size, the first half of an MD5 sum.
_COMPRESSED_BUNDLE_HEADERS = {1: ("<I8s", 20), 2: ("<II8s", 24), 3: ("<QQ8s", 32)}
_BUNDLE_COMPRESSIONS = {0: "zlib", 1: "zstd"}

_PACKAGE_ENTRY = "<H2xIQQQQ"
_PACKAGE_ENTRY_BYTES = 40
# By version: the offsets of a key and its value, and from version 2 the value's size.
_PACKAGE_STRINGS = {1: struct.Struct("<QQ"), 2: struct.Struct("<QQQ")}
_PACKAGE_HAS_NO_IMAGE = 1
_PACKAGE_FATBIN = 4
_PACKAGE_LAST_KNOWN_KIND = 6


def is_container(data: memoryview) -> bool:
    return any(starts_with(data, magic) for magic in _READERS)


def split_containers(data: memoryview, decompressor: Decompressor) -> Iterator[Entry]:
    """Yields the entries of all the containers that lie in `data`, with zero padding between them."""
    offset = 0
    while (offset := skip_padding(data, offset)) < len(data):
        rest = data[offset:]
        read = next((read for magic, read in _READERS.items() if starts_with(rest, magic)), None)
        if read is None:
            raise FormatError(
                f"cut or corrupt: no container starts at byte {offset} (found {rest[:4].hex()})"
            )
        offset += yield from read(rest, decompressor)


def bundle_entry(entry_id: str, payload: memoryview) -> Iterator[Entry]:
    """Yields the entry with an id like hipv4-amdgcn-amd-amdhsa--gfx942:xnack-, unless it is the host's."""
    offload_kind, _, triple_and_target = entry_id.partition("-")
    if offload_kind == "host" or triple_and_target.startswith(_HOST_TRIPLES):
        return
    # Older bundlers wrote a triple of three parts rather than four, so counting dashes will not do.
    starts = [at for prefix in ("-gfx", "-sm_") if (at := triple_and_target.find(prefix)) >= 0]
    target = triple_and_target[min(starts) + 1 :] if starts else triple_and_target.rstrip("-")
    yield Entry(payload, target, container="bundle")


def _read_fatbin(data: memoryview, decompressor: Decompressor) -> Entries:
    version, offset, size = unpack("<4xHHQ", data, 0, "the fatbin header")
    if version != 1 or offset < 16:
        raise FormatError(f"unsupported fatbin: version {version} with a header of {offset} bytes")
    data = take(data, 0, offset + size, "the fatbin")
    while offset < len(data):
        kind, header_size, padded_size, compressed_size, sm, flags, key, expanded_size = unpack(
            _FATBIN_ENTRY, data, offset, "a fatbin entry's header"
        )
        if header_size < _FATBIN_ENTRY_BYTES:
            raise FormatError(f"corrupt fatbin: an entry's header has {header_size} bytes")
        payload = take(data, offset + header_size, padded_size, "a fatbin entry")
        offset += header_size + padded_size
        suffix = next((suffix for bit, suffix in _FATBIN_SUFFIXES.items() if flags & bit), "")
        compression = next((method for bit, method in _FATBIN_COMPRESSIONS.items() if flags & bit), None)
        if compression:
            payload = take(payload, 0, compressed_size, "a compressed fatbin entry")
            if not key:
                payload, _ = decompressor.expand(compression, payload, expanded_size)
        kind_name = _FATBIN_KINDS.get(kind, f"unknown-{kind}")
        yield Entry(
            payload, f"sm_{sm}{suffix}" if sm else None, kind_name, "fatbin", compression, scrambled=key != 0
        )
    return len(data)


def _read_bundle(data: memoryview, _: Decompressor) -> Entries:
    (count,) = unpack("<Q", data, len(BUNDLE_MAGIC), "the bundle header")
    offset = len(BUNDLE_MAGIC) + 8
    take(data, offset, 24 * count, "the bundle's table")
    end = total = 0
    for _index in range(count):
        start, size, id_size = unpack("<QQQ", data, offset, "the bundle's table")
        if not 0 < id_size <= 1024:
            raise FormatError(f"corrupt bundle: an entry's id has {id_size} bytes")
        entry_id = printable(take(data, offset + 24, id_size, "a bundle entry's id"))
        offset += 24 + id_size
        payload = take(data, start, size, "a bundle entry")
        end, total = max(end, start + size), total + size
        if total > end:
            raise FormatError("corrupt bundle: its entries overlap")
        yield from bundle_entry(entry_id, payload)
    return max(end, offset)


def _read_compressed_bundle(data: memoryview, decompressor: Decompressor) -> Entries:
    version, method = unpack("<4xHH", data, 0, "the compressed bundle's header")
    if version not in _COMPRESSED_BUNDLE_HEADERS or method not in _BUNDLE_COMPRESSIONS:
        raise FormatError(f"unsupported compressed bundle: version {version}, method {method}")
    layout, header_size = _COMPRESSED_BUNDLE_HEADERS[version]
    *total_size, expanded_size, checksum = unpack(layout, data, 8, "the compressed bundle's header")
    if total_size:
        data = take(data, 0, total_size[0], "the compressed bundle")
    compression = _BUNDLE_COMPRESSIONS[method]
    bundle, used = decompressor.expand(compression, data[header_size:], expanded_size)
    if hashlib.md5(bundle, usedforsecurity=False).digest()[:8] != checksum:
        raise FormatError("corrupt compressed bundle: its checksum does not match")
    if not starts_with(bundle, BUNDLE_MAGIC):
        raise FormatError("unsupported compressed bundle: it does not hold a binary bundle")
    for entry in _read_bundle(bundle, decompressor):
        yield replace(entry, compression=compression)
    return header_size + used


def _read_package(data: memoryview, decompressor: Decompressor) -> Entries:
    version, size, table_offset, count = unpack("<4xIQQQ", data, 0, "the offload binary's header")
    if version not in _PACKAGE_STRINGS:
        raise FormatError(f"unsupported offload binary: version {version}; versions 1 and 2 are read")
    if size < 32:
        raise FormatError(f"corrupt offload binary: it has {size} bytes")
    data = take(data, 0, size, "the offload binary")
    count = 1 if version == 1 else count  # version 1 keeps the size of its one entry in that field
    table = take(data, table_offset, count * _PACKAGE_ENTRY_BYTES, "the offload binary's table")
    pair, texts, total = _PACKAGE_STRINGS[version], Table(data), 0
    for offset in range(0, len(table), _PACKAGE_ENTRY_BYTES):
        kind, flags, pairs_offset, pair_count, start, image_size = unpack(
            _PACKAGE_ENTRY, table, offset, "an entry"
        )
        if version > 1 and flags & _PACKAGE_HAS_NO_IMAGE:
            continue
        pairs = take(data, pairs_offset, pair.size * pair_count, "the offload binary's strings")
        payload = take(data, start, image_size, "the offload binary's image")
        total += len(pairs) + len(payload)
        if total > size:
            raise FormatError("corrupt offload binary: its entries overlap")
        strings = {}
        for key, value, *value_size in pair.iter_unpack(pairs):
            strings[texts.string(key, "a string")] = (
                printable(texts.take(value, value_size[0], "a string"))
                if value_size
                else texts.string(value, "a string")
            )
        if kind == _PACKAGE_FATBIN and starts_with(payload, FATBIN_MAGIC):
            yield from _read_fatbin(payload, decompressor)
        elif not strings.get("triple", "").startswith(_HOST_TRIPLES):
            # The tool derives the known kinds from a file's extension, so the payload is the better witness.
            kind_name = f"unknown-{kind}" if kind > _PACKAGE_LAST_KNOWN_KIND else None
            yield Entry(payload, strings.get("arch") or strings.get("triple"), kind_name, "offload-binary")
    return size


_READERS: dict[bytes, Callable[[memoryview, Decompressor], Entries]] = {
    FATBIN_MAGIC: _read_fatbin,
    BUNDLE_MAGIC: _read_bundle,
    COMPRESSED_BUNDLE_MAGIC: _read_compressed_bundle,
    PACKAGE_MAGIC: _read_package,
}

"""Bounds-checked reads and capped decompression. Every size and offset in a file is untrusted."""

import re
import struct
import zlib
from typing import Any

import lz4.block
import zstandard

DEFAULT_MAX_BYTES = 1 << 30
# All payloads together may exceed the cap by this many times the file's size. Real libraries hold many
# gigabytes in small pieces, while a small file must not buy a long wait with many payloads under the cap.
MAX_EXPANSION = 256

_NUL = re.compile(b"\0")
_NOT_NUL = re.compile(b"[^\0]")
_MAX_SHARING = 16
_FREELY_SHARED_BYTES = 256  # any number of sections may have one short name, such as .group
_STREAM_STEP = 4096  # neither decoder takes an output limit, so small inputs bound each step's output
_LZ4_MAX_RATIO = 255


class FormatError(ValueError):
    """The file is cut, corrupt, over the decompression cap, or of no known format."""


def take(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    if offset + size > len(data):
        raise FormatError(f"cut or corrupt: {what} ends at byte {offset + size} of {len(data)}")
    return data[offset : offset + size]


def unpack(layout: str, data: memoryview, offset: int, what: str) -> tuple[Any, ...]:
    return struct.unpack(layout, take(data, offset, struct.calcsize(layout), what))


def starts_with(data: memoryview, magic: bytes) -> bool:
    return data[: len(magic)] == magic


def skip_padding(data: memoryview, offset: int) -> int:
    found = _NOT_NUL.search(data, offset)
    return found.start() if found else len(data)


def printable(raw: bytes | memoryview) -> str:
    """Names end up on a terminal, so control characters are escaped."""
    text = str(raw, "utf-8", "backslashreplace")
    return text if text.isprintable() else text.encode("unicode_escape").decode()


class Table:
    """Bytes that a file's records point into. Records may share them, but not so often as to stall us."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._allowance = _MAX_SHARING * len(data)

    def take(self, offset: int, size: int, what: str) -> memoryview:
        part = take(self._data, offset, size, what)
        self._allowance -= max(0, size - _FREELY_SHARED_BYTES)
        if self._allowance < 0:
            raise FormatError(f"corrupt: {what} overlaps many others")
        return part

    def string(self, offset: int, what: str) -> str:
        end = _NUL.search(self._data, offset) if offset < len(self._data) else None
        if end is None:
            raise FormatError(f"cut or corrupt: {what} at byte {offset} has no end")
        return printable(self.take(offset, end.start() - offset, what))


class Decompressor:
    """Decompresses the payloads of one file, within the cap."""

    def __init__(self, file_bytes: int, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._max_total = max_bytes + MAX_EXPANSION * file_bytes
        self._total = 0

    def expand(self, method: str, data: memoryview, size: int) -> tuple[memoryview, int]:
        """Returns exactly `size` decompressed bytes, and how many bytes of `data` they came from."""
        self._charge(size)
        try:
            output, used = _expand_lz4(data, size) if method == "lz4" else _expand_stream(method, data, size)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError, zlib.error, OverflowError) as error:
            raise FormatError(f"corrupt {method} data ({error})") from None
        if len(output) != size:
            raise FormatError(f"corrupt {method} data: it does not expand to the declared {size} bytes")
        return memoryview(output), used

    def _charge(self, size: int) -> None:
        self._total += size
        if size > self._max_bytes:
            raise FormatError(f"a payload expands to {size} bytes, over the cap of {self._max_bytes}")
        if self._total > self._max_total:
            raise FormatError(f"the payloads together expand past the cap of {self._max_total} bytes")


def _expand_lz4(data: memoryview, size: int) -> tuple[bytes, int]:
    if size > _LZ4_MAX_RATIO * len(data):  # the decoder would allocate all of it first
        raise FormatError(f"corrupt lz4 data: {len(data)} bytes cannot expand to {size}")
    return lz4.block.decompress(data, uncompressed_size=size), len(data)


def _expand_stream(method: str, data: memoryview, size: int) -> tuple[bytearray, int]:
    decoder = zstandard.ZstdDecompressor().decompressobj() if method == "zstd" else zlib.decompressobj()
    output = bytearray()
    used = 0
    while not decoder.eof and len(output) <= size:
        step = data[used : used + _STREAM_STEP]
        if not step:
            raise FormatError(f"cut or corrupt: the {method} data ends early")
        output += decoder.decompress(step)
        used += len(step)
    return output, used - len(decoder.unused_data)

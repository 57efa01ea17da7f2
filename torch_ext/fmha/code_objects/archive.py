"""Static archives: the GNU and BSD formats, and thin ones."""

import re
from collections.abc import Iterator

from fmha.code_objects.binary import FormatError, printable, starts_with, take, unpack

_MAGIC, _THIN_MAGIC = b"!<arch>\n", b"!<thin>\n"
_HEADER_BYTES = 60
_LONGEST_NAME = 4096
_LONG_NAMES = b"//"
_INDEXES = re.compile(rb"/|//|/SYM64/|/<ECSYMBOLS>/|__\.SYMDEF(_64)?( SORTED)?|__\.LIBDEP/?")


def is_archive(data: memoryview) -> bool:
    return starts_with(data, _MAGIC) or starts_with(data, _THIN_MAGIC)


def members(data: memoryview) -> Iterator[tuple[str, memoryview | None]]:
    """Yields each member's name and contents. A thin archive holds no contents."""
    thin, long_names = starts_with(data, _THIN_MAGIC), data[:0]
    offset = len(_MAGIC)
    while offset < len(data):
        name, digits, end_mark = unpack("16s32x10s2s", data, offset, "an archive member's header")
        if end_mark != b"`\n" or not digits.strip().isdigit():
            raise FormatError(f"corrupt archive: no member starts at byte {offset}")
        name = name.rstrip()
        elsewhere = thin and not _INDEXES.fullmatch(name)
        size = 0 if elsewhere else int(digits)
        contents = take(data, offset + _HEADER_BYTES, size, "an archive member")
        offset += _HEADER_BYTES + size + size % 2
        if name == _LONG_NAMES:
            long_names = contents
        elif gnu := re.match(rb"/(\d+)", name):
            name = bytes(long_names[int(gnu[1]) :][:_LONGEST_NAME]).partition(b"\n")[0]
        elif bsd := re.fullmatch(rb"#1/(\d+)", name):  # the name leads the contents
            padded = take(contents, 0, int(bsd[1]), "an archive member's name")
            name, contents = bytes(padded[:_LONGEST_NAME]).rstrip(b"\0"), contents[len(padded) :]
        if not _INDEXES.fullmatch(name):
            yield printable(name.removesuffix(b"/")), None if elsewhere else contents

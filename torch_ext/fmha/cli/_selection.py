"""What `inspect` and `unpack` share: the decompression cap, and choosing images by target."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from fmha.code_objects import DEFAULT_MAX_BYTES, UNREAD, CodeObject, iter_code_objects


def add_cap_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-mib",
        type=_mebibytes,
        default=DEFAULT_MAX_BYTES >> 20,
        metavar="N",
        help="refuse a payload that decompresses to more than N MiB (default: %(default)s)",
    )


def select(
    path: Path, args: argparse.Namespace, matches: Callable[[CodeObject, str], bool]
) -> Iterator[tuple[int, CodeObject]]:
    """Yields the images that match `--target` and the unread parts, which may, each with its position."""
    present: dict[str, None] = {}
    unread: list[str] = []
    found = False
    for index, code in enumerate(iter_code_objects(path, args.max_mib << 20)):
        if code.kind == UNREAD:
            unread += code.warnings
            yield index, code
            continue
        present[f"{code.target} ({code.kind})"] = None
        if args.target is None or matches(code, args.target):
            found = True
            yield index, code
    if args.target is not None and not found:
        holds = [f"it holds {', '.join(present) or 'no GPU code'}"] if present or not unread else []
        scope = " in what was read" if unread else ""
        raise ValueError("; ".join([f"{path}: no image for {args.target}{scope}", *holds, *unread]))


def _mebibytes(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)

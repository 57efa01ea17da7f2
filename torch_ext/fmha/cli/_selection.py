"""What `inspect` and `unpack` share: the decompression cap, and choosing images by target."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from fmha.code_objects import DEFAULT_MAX_BYTES, CodeObject, iter_code_objects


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
    """Yields the images that match `--target`, each with its position among all in the file."""
    present: dict[str, None] = {}
    found = False
    for index, code in enumerate(iter_code_objects(path, args.max_mib << 20)):
        present[f"{code.target} ({code.kind})"] = None
        if args.target is None or matches(code, args.target):
            found = True
            yield index, code
    if args.target is not None and not found:
        raise ValueError(
            f"{path}: no image for {args.target}; it holds {', '.join(present) or 'no GPU code'}"
        )


def _mebibytes(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)

"""`fmha unpack`: write the GPU images in a file out to a folder."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from fmha.cli._selection import add_cap_option, select
from fmha.code_objects import UNREAD, CodeObject, parse_target, serves

_EXTENSIONS = {
    "cubin": "cubin",
    "ptx": "ptx",
    "hsaco": "hsaco",
    "ltoir": "ltoir",
    "bitcode": "bc",
    "spirv": "spv",
}


def add_parser(subparsers: Any) -> None:
    summary = "write out the GPU images in a file, byte for byte"
    parser = subparsers.add_parser("unpack", help=summary, description=summary)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--target", metavar="T", help="only images that run on T, such as sm_103 or gfx942:xnack-"
    )
    parser.add_argument(
        "--output", "-o", type=Path, required=True, metavar="DIR", help="made if it is missing"
    )
    parser.add_argument("--force", action="store_true", help="replace files that are already there")
    add_cap_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    output: Path = args.output
    nearest = next(folder for folder in (output, *output.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest}: not a folder")
    if not os.access(nearest, os.W_OK):
        raise ValueError(f"{nearest}: no permission to write here")
    # Staged on the same file system, so that a fault late in the input leaves nothing behind.
    with tempfile.TemporaryDirectory(prefix=".fmha-unpack-", dir=nearest) as staging:
        warnings: dict[str, tuple[str, ...]] = {}
        unread: list[str] = []
        for index, code in select(
            args.file, args, lambda code, target: serves(code.target, target, code.kind)
        ):
            if code.kind == UNREAD:
                unread += code.warnings
                continue
            name = _file_name(args.file, index, code)
            Path(staging, name).write_bytes(code.image)
            warnings[name] = code.warnings
        if not warnings:
            raise ValueError(f"{args.file}: {'; '.join(unread) or 'it holds no GPU code'}")
        for name in warnings:
            _check_free(output / name, args.force)
        output.mkdir(parents=True, exist_ok=True)
        for name in warnings:
            os.replace(Path(staging, name), output / name)  # replaces a link rather than writing through it
    for name, messages in warnings.items():
        print(output / name)
        for message in messages:
            print(f"fmha unpack: warning: {name}: {message}", file=sys.stderr)
    for message in unread:
        print(f"fmha unpack: warning: {message}", file=sys.stderr)
    return 0


def _check_free(path: Path, force: bool) -> None:
    if path.is_dir() and not path.is_symlink():
        raise ValueError(f"{path} is a folder; nothing was written")
    if os.path.lexists(path) and not force:
        raise ValueError(f"{path} exists; nothing was written (--force replaces it)")


def _file_name(source: Path, index: int, code: CodeObject) -> str:
    # The target is spelled anew from its parsed form, and the kind is our own word: no text from the file.
    target = str(parse_target(code.target) or "unknown").replace(":", "_")
    return f"{source.name}.{index}.{target}.{_EXTENSIONS.get(code.kind, f'{code.kind}.bin')}"

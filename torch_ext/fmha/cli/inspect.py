"""`fmha inspect`: list the GPU code in a file."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fmha._core import library
from fmha.cli._selection import add_cap_option, select
from fmha.code_objects import UNREAD, CodeObject, parse_target

_COLUMNS = {
    "registers": "regs",
    "scalar_registers": "sregs",
    "shared_bytes": "shared",
    "scratch_bytes": "scratch",
    "spills": "spills",
    "scalar_spills": "sspills",
}


def add_parser(subparsers: Any) -> None:
    summary = "list the GPU code in fmha's library or in another file"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE", help="default: fmha's own library")
    parser.add_argument(
        "--target", metavar="T", help="only this exact target, such as sm_100f or gfx942:xnack-"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_cap_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    path = args.file or library.PATH
    # Nothing is printed until the whole file has been read: half a listing looks like a whole one.
    objects = [_describe(index, code) for index, code in select(path, args, _has_target)]
    if args.json:
        print(json.dumps({"file": str(path), "objects": objects}, indent=2))
    else:
        _print_listing(path, objects)
    return 0


def _has_target(code: CodeObject, target: str) -> bool:
    # Parsed, so that the order of AMD's features does not matter.
    return (parse_target(code.target) or code.target) == (parse_target(target) or target)


def _describe(index: int, code: CodeObject) -> dict[str, Any]:
    return {
        "index": index,
        "target": code.target,
        "kind": code.kind,
        "bytes": len(code.image),
        "member": code.member,
        "container": code.container,
        "compression": code.compression,
        "warnings": code.warnings,
        "kernels": [vars(kernel) for kernel in code.kernels],
    }


def _print_listing(path: Path, objects: list[dict[str, Any]]) -> None:
    images = [code for code in objects if code["kind"] != UNREAD]
    for code in objects:
        if code["kind"] == UNREAD:
            print(f"[{code['index']}]", *code["warnings"])
            continue
        storage = [f"{code['bytes']} bytes", code["container"], code["compression"], code["member"]]
        print(f"[{code['index']}] {code['target']} {code['kind']} ({', '.join(filter(None, storage))})")
        for warning in code["warnings"]:
            print(f"  warning: {warning}")
        _print_kernels(code["kernels"])
    totals = []
    if images:
        targets = ", ".join(dict.fromkeys(code["target"] for code in images))
        kernels = sum(len(code["kernels"]) for code in images)
        totals.append(f"images: {len(images)}; kernels: {kernels}; targets: {targets}")
    if unread := len(objects) - len(images):
        totals.append(f"parts not read: {unread}")
    print(f"{path}: {'; '.join(totals) or 'no GPU code'}")


def _print_kernels(kernels: list[dict[str, Any]]) -> None:
    fields = [field for field in _COLUMNS if any(kernel[field] is not None for kernel in kernels)]
    headers = [*(_COLUMNS[field] for field in fields), "kernel"] if fields else []
    rows = [[*(kernel[field] for field in fields), kernel["name"]] for kernel in kernels]
    if rows:
        alignment = [*["right"] * len(fields), "left"]
        table = tabulate(rows, headers, "plain", missingval="?", disable_numparse=True, colalign=alignment)
        print(textwrap.indent(table, "  "))

"""Runs all the checks of machine code on every AMD kernel in a library or code object."""

import argparse
from pathlib import Path

from tools import toolchain
from tools.amd_code.checks import report
from tools.cross_compile import library_path
from tools.machine_code import read_kernels


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.amd_code", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="by default, `make cross`'s")
    files = parser.parse_args().files or [library_path("gfx942")]
    kernels = []
    for file in files:
        if not file.is_file():
            raise SystemExit(f"{file} is missing; `make cross` builds a library for AMD")
        if not (own := [kernel for kernel in read_kernels(file) if kernel.target.startswith("gfx")]):
            raise SystemExit(f"{file} has no AMD kernel")
        kernels += own
    raise SystemExit(0 if report(kernels) else 1)


if __name__ == "__main__":
    try:
        main()
    except toolchain.MissingToolError as error:
        raise SystemExit(str(error)) from None

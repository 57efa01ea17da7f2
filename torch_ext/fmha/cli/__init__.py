"""The `fmha` command. Each subcommand is a module whose `add_parser` sets a `run(args) -> int` default."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

COMMANDS = [
    "inspect",
    "unpack",
    "doctor",
    "replay",
    "bench",
]

EXIT_BAD_INPUT = 2  # as argparse does; 1 is left for a check that ran and failed


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fmha", description="Tools for the fmha attention operator.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    argv = sys.argv[1:] if argv is None else argv
    # A command runs without the other commands' libraries, which a GPU runner may lack.
    for command in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        importlib.import_module(f"{__name__}.{command}").add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader (`| head`) has left. Without this, the flush at exit would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError) as error:
        print(f"fmha {args.command}: {_one_line(error)}", file=sys.stderr)
        return EXIT_BAD_INPUT
    return status


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines())

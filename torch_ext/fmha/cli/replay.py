"""`fmha replay`: run a saved case against the reference."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tabulate import tabulate

import fmha
from fmha._utils.errors import one_line
from fmha.cli._devices import require_device

if TYPE_CHECKING:
    from fmha.testing.cases import Case

_SHOWN_VALUES = 12
# Python would look in the working directory first, where a case may have come with other files.
_CHILD = """
import sys
sys.path = [*filter(None, sys.path), sys.argv.pop(1)]
from fmha.cli import main
sys.exit(main())
"""


def add_parser(subparsers: Any) -> None:
    summary = "run a saved case in a fresh process and compare it with the reference"
    parser = subparsers.add_parser("replay", help=summary, description=summary)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--show", action="store_true", help="print the case's fields and run nothing")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if the call ran on one)")
    parser.add_argument(
        "--in-process", action="store_true", help="start no child process, as under a debugger"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from fmha.testing.cases import load_case, read_header

    if args.show:
        _show(load_case(args.file))
        return 0
    device = _choose_device(args.device, read_header(args.file).device)
    if not args.in_process:
        return _replay_in_child(args.file, device)
    failure = _check(args.file, device)
    print(f"{args.file} on {device}: {failure or 'matches the reference'}")
    return 1 if failure else 0


def _choose_device(asked: str | None, saved_device: str) -> str:
    if asked is not None:
        require_device(asked)
        return asked
    if saved_device == "cpu":
        return "cpu"
    if torch.cuda.device_count():
        return "cuda"
    print(f"The call ran on {saved_device}, but there is no GPU here: using the CPU.", file=sys.stderr)
    return "cpu"


def _replay_in_child(path: Path, device: str) -> int:
    """A fault kills the process that has it, so another one must be left to say so."""
    command = [sys.executable, "-c", _CHILD, str(Path(fmha.__file__).parents[1])]
    command += ["replay", "--in-process", "--device", device, "--", str(path)]
    environment = {name: value for name, value in os.environ.items() if name != "FMHA_CAPTURE"}
    status = subprocess.run(command, env=environment).returncode
    if status >= 0:
        return status
    print(f"{path} on {device}: crashed: {signal.strsignal(-status)} (signal {-status})")
    return 1


def _check(path: Path, device: str) -> str | None:
    """What went wrong, if anything."""
    from fmha.testing import assert_close, load_case

    case, stage = load_case(path, device), "bad arguments"
    try:
        fmha.validate(*case.batch.args, **case.batch.options)
        stage = "the call failed"
        out, lse = case.run(fmha)
        result = out.cpu(), None if lse is None else lse.cpu()  # a GPU's fault surfaces here
    except RuntimeError as error:
        return f"{stage}: {one_line(error)}"
    # The reference reads its own copy, which no stray write has reached. One is in memory at a time.
    del case
    pristine = load_case(path).batch
    try:
        assert_close(result, *pristine.args, **pristine.options)
    except AssertionError as error:
        return f"differs from the reference: {error}"
    return None


def _show(case: "Case") -> None:
    from fmha.testing.case_header import INPUTS, VERSION

    outputs = {name: x for name, x in (("out", case.out), ("lse", case.lse)) if x is not None}
    fields = {
        "version": VERSION,
        "operator": "batch_prefill_out" if outputs else "batch_prefill",
        "device": case.saved_device,
        "stored pages": f"{len(case.stored_pages)}: {_abridged(case.stored_pages, len(case.stored_pages))}",
        **dict(zip(INPUTS, case.batch.args, strict=True)),
        **outputs,
        **case.batch.options,
    }
    rows = [(name, _describe(x) if isinstance(x, torch.Tensor) else str(x)) for name, x in fields.items()]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))


def _describe(tensor: torch.Tensor) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} strides {list(tensor.stride())}"
    if tensor.dtype not in (torch.int32, torch.int64):
        return text  # the rest is users' data, and this listing may be pasted in public
    first = torch.take(tensor, torch.arange(min(tensor.numel(), _SHOWN_VALUES)))
    return f"{text} = {_abridged(first.tolist(), tensor.numel())}"


def _abridged(values: list[int], count: int) -> str:
    return " ".join(map(str, values[:_SHOWN_VALUES])) + (" ..." if count > _SHOWN_VALUES else "")

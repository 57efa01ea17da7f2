"""`fmha replay`: run a saved case against the reference."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import fmha

if TYPE_CHECKING:
    from fmha.testing.cases import Case

_SHOWN_VALUES = 12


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
    from fmha.testing import load_case

    case = load_case(args.file)
    if args.show:
        _show(case)
        return 0
    device = _choose_device(args.device, case)
    if not args.in_process:
        return _replay_in_child(args.file, device)
    failure = _check(case, load_case(args.file, device))
    print(f"{args.file} on {device}: {failure or 'matches the reference'}")
    return 1 if failure else 0


def _choose_device(asked: str | None, case: "Case") -> str:
    gpus = torch.cuda.device_count()
    if asked is None:
        if case.saved_device != "cpu" and not gpus:
            print(
                f"The call ran on {case.saved_device}, but there is no GPU here: using the CPU.",
                file=sys.stderr,
            )
        return "cuda" if gpus and case.saved_device != "cpu" else "cpu"
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if asked not in present:
        raise ValueError(f"no device {asked!r} here; there is {', '.join(present)}")
    return asked


def _replay_in_child(path: Path, device: str) -> int:
    """A fault kills the process that has it, so another one must be left to say so."""
    command = [sys.executable, "-m", "fmha", "replay", "--in-process", "--device", device, "--", str(path)]
    environment = {name: value for name, value in os.environ.items() if name != "FMHA_CAPTURE"}
    status = subprocess.run(command, env=environment).returncode
    if status >= 0:
        return status
    print(f"{path} on {device}: crashed: {signal.strsignal(-status)} (signal {-status})")
    return 1


def _check(pristine: "Case", case: "Case") -> str | None:
    """What went wrong, if anything. The reference reads its own copy, which no stray write can reach."""
    from fmha.testing import assert_close

    args, options = pristine.batch.args, pristine.batch.options
    stage = "bad arguments"
    try:
        fmha.validate(*args, **options)
        stage = "the call failed"
        out, lse = case.run(fmha)
        result = out.cpu(), None if lse is None else lse.cpu()  # a GPU's fault surfaces here
    except RuntimeError as error:
        return f"{stage}: {str(error).splitlines()[0]}"
    try:
        assert_close(result, *args, **options)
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
    for name, value in fields.items():
        print(f"{name:<18} {_describe(value) if isinstance(value, torch.Tensor) else value}")


def _describe(tensor: torch.Tensor) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} strides {list(tensor.stride())}"
    if tensor.dtype not in (torch.int32, torch.int64):
        return text  # the rest is users' data, and this listing may be pasted in public
    first = torch.take(tensor, torch.arange(min(tensor.numel(), _SHOWN_VALUES)))
    return f"{text} = {_abridged(first.tolist(), tensor.numel())}"


def _abridged(values: list[int], count: int) -> str:
    return " ".join(map(str, values[:_SHOWN_VALUES])) + (" ..." if count > _SHOWN_VALUES else "")

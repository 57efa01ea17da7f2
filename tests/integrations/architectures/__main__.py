"""Holds every architecture of transformers to its own eager attention, as a small random model.

    python -m tests.integrations.architectures [MODEL_TYPE...]

Each must be equal, or be refused by name. Nothing is downloaded.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from unittest import mock

os.environ |= dict(HF_HUB_OFFLINE="1", TQDM_DISABLE="1")  # some default configs name a backbone on the hub

import torch
import transformers

from fmha.integrations.transformers.lazy_mask import Pattern
from tests.integrations.architectures.check import EQUAL, FAILED, NOT_BUILT, REFUSED, Outcome, check

# For each architecture. The wall clock is only for a hang, since a busy machine stretches it.
CPU_SECONDS, SECONDS = 120, 600
BYTES = 3 << 30
# Of all architectures. A change that keeps the sweep from building models must not pass for success.
MIN_EQUAL_SHARE = 0.35


def check_in_child(model_type: str) -> Outcome:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(model_type, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else Outcome(FAILED, f"it took over {SECONDS} s")
    except EOFError:
        child.join()
        return Outcome(FAILED, f"its process ended with status {child.exitcode}")
    finally:
        child.kill()
        child.join()


def _report(model_type: str, sender: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    sender.send(check(model_type))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model_types", nargs="*", help="each of these must be built; by default, all are tried"
    )
    named = parser.parse_args().model_types
    known = sorted(transformers.CONFIG_MAPPING.keys())
    if unknown := [name for name in named if name not in known]:
        parser.error(f"transformers {transformers.__version__} has no model type {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    # This also imports the common modules, once for all children.
    with mock.patch(
        "fmha.integrations.transformers.masks.read_mask", return_value=Pattern(dict(causal=True))
    ):
        if check("mistral").status != FAILED:
            sys.exit("The sweep does not notice attention that ignores padding and windows.")
    gc.freeze()

    start, counts = time.monotonic(), Counter[str]()
    for model_type in named or known:
        began = time.monotonic()
        status, detail = check_in_child(model_type)
        counts[status] += 1
        print(f"{model_type}: {status} in {time.monotonic() - began:.1f} s: {detail}", flush=True)
    totals = ", ".join(f"{counts[status]} {status}" for status in (EQUAL, REFUSED, NOT_BUILT, FAILED))
    print(f"transformers {transformers.__version__}: {totals} in {time.monotonic() - start:.0f} s")
    too_few = counts[NOT_BUILT] if named else counts[EQUAL] < MIN_EQUAL_SHARE * len(known)
    if too_few:
        print("Too few architectures were built and compared.", file=sys.stderr)
    return int(bool(counts[FAILED] or too_few))


if __name__ == "__main__":
    sys.exit(main())

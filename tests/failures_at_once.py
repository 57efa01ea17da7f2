"""A pytest plugin for ci/gpu, so that neither a run that is cut off nor one fault hides other results."""

import os
import sys

import torch

IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def pytest_runtest_logreport(report):
    """pytest itself explains failures only at the end."""
    if report.failed and not IS_WORKER:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", file=sys.stderr, flush=True)


def pytest_runtest_logfinish():
    """After a fault every call on the GPU fails, so the worker ends, and xdist starts another."""
    try:
        if IS_WORKER and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)

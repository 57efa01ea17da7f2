"""A pytest plugin for ci/gpu. pytest explains failures only at the end, and a run may be cut off."""

import os
import sys


def pytest_runtest_logreport(report):
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", file=sys.stderr, flush=True)

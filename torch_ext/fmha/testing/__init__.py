"""Tools for testing paged attention: a float64 reference, a batch builder, checks and timers."""

from .aiter_style import benchmark, checkAllclose, perftest, run_perftest
from .batch import DESCALES, TABLES, Batch, make_batch
from .cases import load_case, save_case
from .compare import assert_close
from .layouts import LAYOUTS
from .reference import reference

__all__ = [
    "DESCALES",
    "LAYOUTS",
    "TABLES",
    "Batch",
    "assert_close",
    "benchmark",
    "checkAllclose",
    "load_case",
    "make_batch",
    "perftest",
    "reference",
    "run_perftest",
    "save_case",
]

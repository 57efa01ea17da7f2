"""Tools for testing paged attention: a float64 reference, a batch builder, checks and timers."""

from fmha._utils.conversions import dequantize

from .aiter_style import benchmark, checkAllclose, perftest, run_perftest
from .batch import DESCALES, TABLES, Batch, make_batch
from .cases import load_case, save_case
from .compare import assert_close
from .layouts import LAYOUTS
from .quantization import reference_quantize_kv
from .reference import reference
from .selection import Selection, assert_selected, make_selection, reference_select_keys

__all__ = [
    "DESCALES",
    "LAYOUTS",
    "TABLES",
    "Batch",
    "Selection",
    "assert_close",
    "assert_selected",
    "benchmark",
    "checkAllclose",
    "dequantize",
    "load_case",
    "make_batch",
    "make_selection",
    "perftest",
    "reference",
    "reference_quantize_kv",
    "reference_select_keys",
    "run_perftest",
    "save_case",
]

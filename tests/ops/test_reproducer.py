"""AICK-1171: a kernel that looks ahead in the page table reads past its end.

The stray entry is never used, so every number is right. Here the table ends at an unreadable page.
"""

import signal

import pytest
import torch

from fmha.testing import assert_close, make_batch
from tests.backends import EMULATED, on
from tests.guard_page import run_guarded
from tests.helpers import BF16, E4M3, assert_rows, ramp, run_python

REPORTED_LENGTH = 2042
REDUCED_LENGTH = 122  # also six tokens short of a whole number of pages and of key tiles

DESCALED = dict(cache_dtype=E4M3, k_descale="page", v_descale="page")
reported_cases = pytest.mark.parametrize(
    ("pool_pages", "layout", "descales"),
    [
        pytest.param(pages, layout, descales, id=f"{pages}-{layout}{'-descaled' if descales else ''}")
        for layout in ("nhd", "vectorized")
        for pages, descales in [*((pages, {}) for pages in (160, 164, 168, 176, 208, 256)), (160, DESCALED)]
    ],
)


def reported_batch(length, pool_pages=160, layout="nhd", **descales):
    """The table is a shuffle of the pool's first pages, with no slack. The other pages hold NaN."""
    sizes = dict(heads=10, kv_heads=1, head_dim=128, dtype=BF16)
    batch = make_batch([length], [length], **sizes, layout=layout, table="csr", causal=True, **descales)

    def grown(x):
        spare = torch.full((pool_pages - len(x), *x.shape[1:]), torch.nan)
        return torch.cat([x, spare.to(x.dtype)])

    pools = {name: grown(batch.options[name]) for name in ("k_descale", "v_descale") if name in descales}
    return batch.replace(k_cache=grown(batch.k_cache), v_cache=grown(batch.v_cache), **pools)


@pytest.fixture(scope="module")
def check_reported():
    """The reference takes seconds at full size, so a result equal to one that passed is not judged again."""
    passed = {}

    def check(backend, length, pool_pages, layout, descales):
        with torch.device(backend.device):
            batch = reported_batch(length, pool_pages, layout, **descales)
        [result] = run_guarded(backend, [batch])
        problem = (length, bool(descales))
        if problem not in passed or not all(map(torch.equal, result, passed[problem])):
            assert_close(result, *batch.args, **batch.options)
            passed[problem] = result

    return check


@reported_cases
def test_reported_shape(backend, check_reported, pool_pages, layout, descales):
    length = REDUCED_LENGTH if backend.emulated else REPORTED_LENGTH
    check_reported(backend, length, pool_pages, layout, descales)


@pytest.mark.slow
@on(*EMULATED)
@reported_cases
def test_reported_shape_emulated_at_full_size(backend, check_reported, pool_pages, layout, descales):
    check_reported(backend, REPORTED_LENGTH, pool_pages, layout, descales)


@pytest.mark.parametrize("descale", ["none", "tensor", "page"])
@pytest.mark.parametrize(
    ("page_size", "layout"),
    [(1, "nhd"), (16, "nhd"), (1024, "nhd"), (16, "vectorized"), (1024, "vectorized")],
)
def test_lengths_around_tile_edges(backend, page_size, layout, descale):
    batches, last_rows = [], []
    for kv_len in (1, 127, 128, 129, 2048):
        options = dict(page_size=page_size, layout=layout)
        if descale != "none":
            one = torch.ones((-(-kv_len // page_size), 1, 1) if descale == "page" else 1)
            options |= dict(k_descale=one, v_descale=one)
        for q_len in (1, 129):  # the decode kernel and that for long prefills
            batches.append(ramp([q_len], [kv_len], **options))
            # An empty last request has no entry of its own: its first one would be the unreadable page.
            batches.append(ramp([q_len, 1], [kv_len, 0], table="csr", **options))
            last_rows += [[(kv_len - 1) / 2], [(kv_len - 1) / 2, 0]]

    for (out, _), expected in zip(run_guarded(backend, batches), last_rows, strict=True):
        assert_rows(out[-len(expected) :], expected)


def test_the_guard_page_is_unreadable():
    child = run_python(
        "-c",
        "import ctypes, torch; from tests.guard_page import guarded\n"
        "table = guarded(torch.arange(5, dtype=torch.int32))\n"
        "for i in (4, 5): print(ctypes.c_int32.from_address(table.data_ptr() + 4 * i).value, flush=True)",
    )
    assert child.stdout == "4\n"
    assert child.returncode == -signal.SIGSEGV

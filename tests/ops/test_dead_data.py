"""Dead slots and entries change no bit, and a live NaN stays in its request or row."""

import math

import pytest
import torch

from fmha.testing import make_batch
from tests.helpers import E4M3, INT32_MAX, assert_rows, assert_same_bits, by_token, ramp, rows_of, simple

kernels = pytest.mark.parametrize(
    "options",
    [
        {},
        dict(num_splits=3),
        dict(layout="vectorized"),
        dict(cache_dtype=E4M3, k_descale="token", v_descale="page"),
    ],
    ids=["plain", "split", "vectorized", "descaled"],
)


@kernels
@pytest.mark.parametrize(
    ("q_len", "kv_len", "window"),
    [
        (1, 1, {}),
        (1, 17, {}),
        (130, 137, {}),
        (3, 150, dict(window_left=20, sink_tokens=3)),
        (130, 230, dict(window_left=5)),
        (3, 150, dict(q_offsets=[40])),
    ],
    ids=str,
)
def test_dead_slots_change_no_bit(backend, q_len, kv_len, window, options):
    """NaN or inf in a slot that no row sees never gets in, even as 0 x NaN in P.V (flash-attention 2374)."""
    zeroed, *poisoned = (
        simple([q_len], [kv_len], pool_pages=20, poison=poison, **window, **options)
        for poison in (0, math.nan, math.inf)
    )
    expected = backend.check(zeroed)
    for batch in poisoned:
        assert_same_bits(backend.run(batch), expected)


@pytest.mark.parametrize("table", ["block", "csr"])
@pytest.mark.parametrize("freed", [-1, INT32_MAX, 2**40])
def test_pages_freed_behind_the_window(backend, table, freed):
    """Block table entries left of the sliding window are neither followed nor refused (vllm 30887)."""
    batch = ramp(
        [1], [40], window_left=3, table=table, index_dtype=torch.int64 if freed > INT32_MAX else torch.int32
    )
    assert batch.v_cache[:, :, 0, 0].isfinite().sum() == 4
    batch.page_table.view(-1)[:2] = freed
    assert_rows(backend.run(batch)[0], 37.5)


def test_fp8_window_over_a_partial_last_tile(backend):
    """FP8, a sliding window and a partial last tile together do not hang (flashinfer 3578)."""
    backend.check(simple([257], [257], head_dim=128, page_size=32, dtype=E4M3, window_left=511))


@kernels
@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_in_a_live_slot_stays_in_its_request(backend, name, options):
    def run(value):
        values = by_token([1] * 25 + [value] + [1] * 34)
        return backend.run(make_batch([3, 2, 3], [20, 20, 20], heads=2, **{name: values}, **options))

    clean, spoiled = run(1), run(math.nan)
    assert spoiled[0][3:5].isnan().all()
    assert_same_bits(rows_of(spoiled, [0, 1, 2, 5, 6, 7]), rows_of(clean, [0, 1, 2, 5, 6, 7]))


@kernels
@pytest.mark.parametrize("q_len", [5, 70])
def test_nan_in_a_q_row_stays_in_that_row(backend, q_len, options):
    batch = make_batch([q_len, 1], [150, 20], heads=2, kv_heads=1, causal=True, **options)
    clean = backend.check(batch)
    batch.q[3, :, 9] = math.nan
    spoiled = backend.run(batch)
    assert spoiled[0][3].isnan().all()
    assert spoiled[1][:, 3].isnan().all()
    others = torch.arange(q_len + 1) != 3
    assert_same_bits(rows_of(spoiled, others), rows_of(clean, others))

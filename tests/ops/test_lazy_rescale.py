"""The GPU kernels let `row_max` lag behind a row's true maximum, and fold the scale into the exponential."""

import math

import pytest
import torch

from tests.backends import GPU_LIKE, ROWS_FOR_KERNEL, kinds, on
from tests.helpers import BF16, FP16, assert_rows, assert_same_bits, by_token, rows_of, simple

KEYS = 400


def scoring(backend, kind, scores, q, **options):
    """Row i scores `q[i] * scores[j]` exactly on key j, so the bound allows nothing for rounded scores."""
    rows = torch.as_tensor(q, dtype=torch.float32)[:, None, None] * torch.eye(8)[0]
    # Without splits, a short prefill would go to the kernel for long ones.
    shape = dict(head_dim=8, softmax_scale=1.0, causal=False, num_splits=2 if kind == "short prefill" else 1)
    batch = simple([len(rows)], [len(scores)], q=rows, k=by_token(scores), **shape | options)
    return backend.expect_kernel(kind, batch)


@kinds()
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_scores_that_rise_with_every_tile(backend, kind, dtype):
    """From well within the lag to far past the range of fp16, for each 32 keys."""
    slopes = 2.0 ** (torch.arange(ROWS_FOR_KERNEL[kind]) % 8 * 3 % 8 - 3)
    backend.check(scoring(backend, kind, torch.arange(KEYS) // 8, slopes, dtype=dtype))


@kinds()
@pytest.mark.parametrize("scale", [0.0, -0.25, 2.0**-70, 2.0**10, 2.0**40, -(2.0**40), 2.0**70])
def test_any_scale_under_a_mask(backend, kind, scale):
    scores = torch.arange(KEYS) * 37 % 101 - 50
    backend.check(
        scoring(
            backend,
            kind,
            scores,
            [1] * ROWS_FOR_KERNEL[kind],
            dtype=BF16,
            softmax_scale=scale,
            causal=True,
            window_left=150,
        )
    )


@kinds()
def test_huge_scores_that_lie_close_together(backend, kind):
    """Their maximum is subtracted apart from the scale, which must still reach the differences."""
    batch = scoring(backend, kind, torch.arange(KEYS) % 16, [1] * ROWS_FOR_KERNEL[kind], softmax_scale=0.25)
    batch.q[..., 1], batch.k_cache[..., 1] = 2, 8192
    backend.check(batch)


@on(*GPU_LIKE)
@kinds()
@pytest.mark.parametrize("neighbours", [40, 1e4], ids=["rising", "huge"])
def test_a_row_keeps_its_bits_whatever_its_neighbours_score(backend, kind, neighbours):
    scores = torch.linspace(0, 12, KEYS)
    alone, among = (
        backend.run(
            scoring(backend, kind, scores, [0.7] + [others] * (ROWS_FOR_KERNEL[kind] - 1), softmax_scale=0.9)
        )
        for others in (0, neighbours)
    )
    assert_same_bits(rows_of(among, slice(0, 1)), rows_of(alone, slice(0, 1)))


@pytest.mark.parametrize("q_len", [1, 20, 130])
@pytest.mark.parametrize("first_score", [2.0**27, 2.0**27 + 16, -(2.0**27) - 16])
def test_the_lag_does_not_round_up_beside_a_huge_maximum(backend, q_len, first_score):
    """These lie 16 apart in fp32. There max + 8 can round to max + 16, and 2^16 overflows fp16."""
    q, k = torch.zeros(8), torch.zeros(257, 1, 8)
    q[:2] = torch.tensor([2**14, 1])
    k[..., 0], k[..., 1] = first_score // 2**14, first_score % 2**14
    k[-1, :, 1] += 16
    batch = simple([q_len], [257], q=q, k=k, v=1, head_dim=8, causal=False, num_splits=1)
    assert_rows(backend.run(batch, softmax_scale=math.log(2))[0], 1)

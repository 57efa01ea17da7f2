"""AMD's kernels for long prefills, each at the edges of its tiles, iterations and cache."""

import math

import pytest
import torch

from fmha.testing import make_batch
from tests.backends import on
from tests.helpers import BF16, E4M3, E4M3_FNUZ, assert_same_bits, rows_of

pytestmark = on("gfx942", "gfx950")

# Head sizes that leave part of a swizzle atom to be padded.
FORMS = {
    "d64": dict(head_dim=40, v_head_dim=24),
    "d128": dict(head_dim=72, v_head_dim=120),
    "d192_128": dict(head_dim=136, v_head_dim=128),
    "d256": dict(head_dim=200, v_head_dim=248),
    "fp8_d128": dict(head_dim=112, v_head_dim=80, cache_dtype=E4M3_FNUZ, k_descale="head"),
    "softcap_d128": dict(head_dim=72, v_head_dim=120, logits_soft_cap=2.0),
    "softcap_d256": dict(head_dim=200, v_head_dim=136, logits_soft_cap=2.0),
    "alibi_d128": dict(head_dim=72, v_head_dim=120, alibi_slopes=torch.tensor([0.02])),
    "alibi_d256": dict(head_dim=200, v_head_dim=136, alibi_slopes=torch.tensor([0.02])),
    "vectorized_d128": dict(head_dim=120, v_head_dim=72, layout="vectorized", page_size=8),
    "vectorized_fp8_d128": dict(head_dim=80, v_head_dim=112, layout="vectorized", cache_dtype=E4M3),
}
every_form = pytest.mark.parametrize("form", FORMS)


def batch_of(backend, form, q_lens, kv_lens, **options):
    defaults = dict(heads=1, dtype=BF16, causal=True, table="csr", num_splits=1)
    batch = make_batch(q_lens, kv_lens, **defaults | FORMS[form] | options)
    assert backend.kernels_of(batch)[0].endswith(f"_{form}_bf16")
    return backend.expect_kernel("long prefill", batch)


@pytest.mark.parametrize("form", ["d64", "vectorized_d128"])
def test_a_last_tile_of_every_length(backend, form):
    backend.check(batch_of(backend, form, [129] * 5, [1, 64, 70, 128, 160], causal=False))


@every_form
def test_dead_keys_on_both_sides_of_a_window_with_sinks_and_splits(backend, form):
    window = dict(window_left=101, sink_tokens=3, num_splits=2, pool_pages=60)
    zeroed, poisoned = (batch_of(backend, form, [130], [403], poison=x, **window) for x in (0, math.nan))
    assert_same_bits(backend.run(poisoned), backend.check(zeroed))


@every_form
def test_a_bad_page_spoils_its_own_request_alone(backend, form):
    batch = batch_of(backend, form, [129, 129], [20, 20], causal=False)
    expected = backend.check(batch)
    batch.page_table[-1] = len(batch.k_cache)
    result = backend.run(batch)
    assert_same_bits(rows_of(result, slice(129)), rows_of(expected, slice(129)))
    assert all(x.isnan().all() for x in rows_of(result, slice(129, None)))


@pytest.mark.parametrize("page_size", [1, 7])
def test_warps_that_finish_early_still_load_for_the_others(backend, page_size):
    backend.check(batch_of(backend, "d64", [256], [300], page_size=page_size))


@pytest.mark.parametrize(
    "options",
    [
        dict(logits_soft_cap=70.0, softmax_scale=9.0),
        dict(logits_soft_cap=2.0, alibi_slopes=torch.tensor([0.02, 0.3])),
        dict(sink_logits=torch.tensor([3.0, -1.0]), sink_tokens=40, window_left=70),
    ],
    ids=["unusual soft cap", "soft cap and ALiBi", "sinks"],
)
def test_options_that_keep_the_fast_loader(backend, options):
    backend.check(batch_of(backend, "d64", [70], [300], heads=2, kv_heads=1, **options))


@pytest.mark.parametrize("scale", [1e-6, 0.1, 30.0, 0.0, -0.1])
@pytest.mark.parametrize("cap", [1.0, 50.0])
def test_the_inlined_soft_cap_from_tiny_scores_to_saturated_ones(backend, cap, scale):
    """The first rows have few keys, so `lse` is near 0 and has the tightest bound."""
    options = dict(logits_soft_cap=cap, softmax_scale=scale, sink_logits=torch.tensor([-9.0]))
    backend.check(batch_of(backend, "softcap_d128", [70], [70], dtype=BF16, **options))


@pytest.mark.parametrize("causal", [False, True])
def test_alibis_steps_in_descending_order_across_a_flush(backend, causal):
    slopes = dict(alibi_slopes=torch.tensor([2e-4]), head_dim=8, v_head_dim=8)
    backend.check(batch_of(backend, "alibi_d128", [65], [4300], causal=causal, q_offsets=[4200], **slopes))

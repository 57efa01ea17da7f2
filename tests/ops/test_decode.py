"""The decode kernels: requests of at most 16 packed rows, at any page size and in every layout."""

import pytest
import torch

from fmha.testing import make_batch
from tests.backends import EMULATED, GPU_LIKE, on
from tests.helpers import BF16, E4M3, E4M3_FNUZ, FP16, assert_lse, assert_rows, assert_same_bits, ramp

on_gpus = on(*GPU_LIKE)


def decoded(backend, batch):
    assert len(backend.kernels_of(batch)) == 1
    return backend.expect_kernel("decode", batch)


def steps(q_lens, kv_lens, **options):
    defaults = dict(heads=4, kv_heads=1, head_dim=128, dtype=BF16, causal=True, max_seqlen_q=max(q_lens))
    return make_batch(q_lens, kv_lens, **defaults | options)


@on_gpus
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("layout", "page_size"),
    [("nhd", 1), ("nhd", 3), ("hnd", 16), ("nhd", 100), ("vectorized", 16), ("vectorized", 48)],
)
def test_page_sizes_and_layouts(backend, layout, page_size, fp8):
    stored = dict(layout=layout, page_size=page_size, cache_dtype=backend.native_fp8 if fp8 else None)
    batch = steps([1, 4, 2, 1], [301, 77, 0, 1], **stored, window_left=250, sink_tokens=5)
    backend.check(decoded(backend, batch))


@on_gpus
@pytest.mark.parametrize("layout", ["nhd", "vectorized"])
@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(16, 128), (96, 48), (112, 112)])
def test_heads_smaller_than_the_kernels(backend, head_dim, v_head_dim, layout):
    for cache_dtype in (None, backend.native_fp8):
        shape = dict(head_dim=head_dim, v_head_dim=v_head_dim, layout=layout, cache_dtype=cache_dtype)
        backend.check(decoded(backend, steps([3], [150], **shape, dtype=FP16)))


@on_gpus
def test_a_tree_of_draft_tokens_with_every_score_option(backend):
    scores = dict(logits_soft_cap=3.0, alibi_slopes=torch.linspace(0, 0.1, 4), sink_logits=torch.arange(4.0))
    batch = steps([4, 3], [700, 90], mask_density=0.6, **scores, k_descale="request", v_descale="head")
    backend.check(decoded(backend, batch))


@on_gpus
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("fp8", [E4M3, E4M3_FNUZ], ids=str)
def test_every_fp8_byte(backend, fp8, dtype):
    """Request b has one key, which holds byte b in one channel of K and in the next of V."""
    values = torch.arange(256, dtype=torch.uint8).view(fp8).float()
    batch = steps([1] * 256, [1] * 256, heads=1, page_size=1, dtype=dtype, cache_dtype=fp8, q=1, k=0, v=0)
    pages, channels = batch.page_table[:, 0].long(), torch.arange(256) % 128
    for cache, shift in ((batch.k_cache, 0), (batch.v_cache, 1)):
        cache.view(torch.uint8)[pages, 0, 0, channels.roll(shift)] = torch.arange(256, dtype=torch.uint8)
    out, lse = backend.run(decoded(backend, batch), softmax_scale=1.0)
    assert_rows(out[torch.arange(256), :, channels.roll(1), None], values)
    torch.testing.assert_close(lse[0], values, equal_nan=True)


@on_gpus
@pytest.mark.parametrize("kv_len", [31, 32, 33, 127, 128, 129, 257])
def test_each_key_is_counted_by_one_warp(backend, kv_len):
    out, lse = backend.run(decoded(backend, ramp([1], [kv_len], max_seqlen_q=1)))
    assert_rows(out, (kv_len - 1) / 2)
    assert_lse(lse, torch.tensor(float(kv_len)).log())


@on_gpus
def test_a_wrong_hint_sends_a_prefill_through_them(backend):
    batch = steps([1, 21, 0, 70], [300, 21, 9, 700], max_seqlen_q=1)
    backend.check(decoded(backend, batch))


@on_gpus
def test_without_splits_the_hint_changes_no_bit(backend):
    batch = steps([1, 21], [300, 90], num_splits=1)
    assert_same_bits(backend.run(batch, max_seqlen_q=1), backend.check(batch))


@on(*EMULATED)
@pytest.mark.parametrize("fp8", [False, True])
def test_each_live_byte_is_loaded_once_and_a_quarter_of_the_products_are_useful(backend, fp8):
    backend.check(steps([1], [1024], cache_dtype=backend.native_fp8 if fp8 else None))
    assert backend.ops.counts.cache_bytes == 1024 * 2 * 128 * (1 if fp8 else 2)
    assert backend.ops.counts.multiply_adds == 4 * (4 * 1024 * 2 * 128)

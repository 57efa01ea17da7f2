"""`attn_mask`: bool or additive, with any strides and any sizes of 1."""

import math
from itertools import product

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fmha
from fmha.testing import make_batch, reference
from tests.backends import on
from tests.guard_page import run_guarded
from tests.helpers import (
    BF16,
    E4M3,
    FP16,
    FP32,
    MLA,
    assert_lse,
    assert_rows,
    assert_same_bits,
    ramp,
    strided,
)

Q_LENS, KV_LENS = [1, 19, 0, 3], [101, 70, 4, 0]
SHAPE = (4, 6, 19, 101)


def batch_of(**options):
    return make_batch(Q_LENS, KV_LENS, **dict(heads=6, kv_heads=2, head_dim=32, dtype=BF16) | options)


def drawn(shape=SHAPE, dtype=FP32):
    visible = torch.rand(shape) < 0.8
    return (
        visible
        if dtype == torch.bool
        else (3 * torch.randn(shape)).masked_fill(~visible, -math.inf).to(dtype)
    )


@pytest.mark.parametrize("dtype", [torch.bool, FP32], ids=str)
def test_the_reference_means_what_torch_does(dtype):
    batch = make_batch([5] * 3, [9] * 3, heads=4, kv_heads=2, page_size=9, shuffle=False)
    mask = drawn((3, 4, 5, 9), dtype)
    q, k, v = (x.double().transpose(1, 2) for x in (batch.q.view(3, 5, 4, -1), batch.k_cache, batch.v_cache))
    expected = scaled_dot_product_attention(
        q, k, v, mask if dtype == torch.bool else mask.double(), enable_gqa=True
    )
    out, _ = reference(*batch.args, **batch.options, attn_mask=mask)
    torch.testing.assert_close(out, expected.transpose(1, 2).flatten(0, 1))


@pytest.mark.parametrize("sizes", list(product(*((1, size) for size in SHAPE))), ids=str)
def test_any_size_may_be_broadcast(backend, sizes):
    backend.check(batch_of(), attn_mask=drawn(sizes, torch.bool if sum(sizes) % 2 else FP32))


@pytest.mark.parametrize(
    ("dtype", "mask_dtype"), [(BF16, torch.bool), (FP16, FP16), (BF16, BF16), (E4M3, FP32)], ids=str
)
def test_strides_and_spare_entries_change_no_bit(backend, dtype, mask_dtype):
    batch, mask = batch_of(dtype=dtype), drawn(dtype=mask_dtype)
    expected = backend.check(batch, attn_mask=mask)
    larger = torch.nn.functional.pad(mask, (0, 3, 0, 2), value=1 if mask_dtype == torch.bool else math.nan)
    for other in (strided(mask), mask.mT.contiguous().mT, larger):
        assert_same_bits(backend.run(batch, attn_mask=other), expected)


@pytest.mark.parametrize(
    "options",
    [
        dict(causal=True, window_left=40, sink_tokens=2, sink_logits=torch.arange(6.0), num_splits=3),
        dict(logits_soft_cap=1.5, alibi_slopes=torch.linspace(0, 0.1, 6), mask_density=0.7),
        dict(softmax_scale=-0.2, cache_dtype=E4M3, layout="vectorized", k_descale="token", v_descale="page"),
        dict(softmax_scale=0.0, attention_chunk=30, key_spans=[(3, 40)] * 23),
        dict(top_k=(2, 7), key_block_size=6, causal=True),
        dict(batch_invariant=True, head_dim=256),
        MLA | dict(heads=6),
    ],
    ids=" ".join,
)
def test_with_other_options(backend, options):
    backend.check(batch_of(**options), attn_mask=drawn())


def test_a_hidden_score_or_bias_may_be_anything(backend):
    batch = ramp([2], [4], k=torch.tensor([0, math.nan, 0, 0])[:, None, None])
    mask = torch.tensor([[0, -math.inf, 0, math.nan], [-math.inf] * 4])[None, None]
    out, lse = backend.run(batch, attn_mask=mask)
    assert_rows(out, [1, 0])
    assert_lse(lse, [math.log(2), -math.inf])


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("rows", [3, 51])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_the_lowest_finite_bias_absorbs_scores_and_hides_nothing(backend, dtype, rows, num_splits):
    """So a row of them averages the values, as in PyTorch."""
    lowest = torch.finfo(dtype).min
    mask = torch.full((3, 201), lowest)
    mask[1, 7], mask[2, 9] = 0, lowest * 0.875
    batch = ramp([rows], [201], dtype=BF16, causal=False, num_splits=num_splits)
    q, mask = torch.randn_like(batch.q), mask.repeat(rows // 3, 1)[None, None].to(dtype)
    out, lse = backend.check(batch, q=q, attn_mask=mask)
    assert_rows(out, [100, 7, 9] * (rows // 3))
    assert_lse(lse[:, ::3], lowest)


def test_no_entry_past_the_end_is_read(backend):
    batches = [
        make_batch([rows], [keys], heads=1, attn_mask=drawn((1, 1, rows, keys), dtype))
        for rows, keys in ((1, 17), (18, 99))
        for dtype in (torch.bool, FP16, FP32)
    ]
    for batch, result in zip(batches, run_guarded(backend, batches), strict=True):
        assert_same_bits(result, backend.run(batch))


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 1, 18, 101), "request 1: it has 19 rows, but attn_mask has 18"),
        ((1, 1, 1, 100), "request 0: it has 101 keys, but attn_mask has 100"),
        ((1, 1, 0, 1), "request 0: it has 1 rows, but attn_mask has 0"),
    ],
)
def test_a_request_larger_than_the_mask_is_named(shape, cause):
    batch = batch_of(attn_mask=torch.zeros(shape))
    for function in (fmha.batch_prefill, fmha.validate):
        with pytest.raises(RuntimeError, match=cause):
            function(*batch.args, **batch.options)
    with pytest.raises(ValueError, match="attn_mask is"):
        reference(*batch.args, **batch.options)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (torch.zeros(19, 101), r"shape \[B, Hq, Q, K\] = \[4, 6, \*, \*\].* got \[19, 101\]"),
        (torch.zeros(2, 1, 1, 1), r"got \[2, 1, 1, 1\]"),
        (torch.zeros(1, 2, 1, 1), r"got \[1, 2, 1, 1\]"),
        (torch.zeros(1, 1, 1, 1, dtype=FP16), "got float16 beside q of bfloat16"),
        (torch.zeros(1, 1, 1, 1, dtype=torch.uint8), "got uint8"),
    ],
)
def test_a_wrong_shape_or_dtype_is_named(backend, mask, cause):
    with pytest.raises(RuntimeError, match=f"attn_mask .*{cause}"):
        backend.run(batch_of(), attn_mask=mask)


@on("cpu")
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("rows", [1, 200])
def test_hidden_tiles_are_not_multiplied(backend, rows, dtype):
    """A NaN in V would reach the rows through a probability of 0."""
    batch = make_batch([rows], [600], heads=2, kv_heads=1, dtype=dtype, page_size=96, shuffle=False)
    mask = torch.ones(1, 1, rows, 600, dtype=torch.bool)
    mask[..., :96], mask[..., :96, 288:384] = False, False
    expected = backend.check(batch, attn_mask=mask)[0][:96]
    batch.v_cache[[0, 3]] = math.nan
    assert torch.equal(backend.run(batch, attn_mask=mask)[0][:96], expected)

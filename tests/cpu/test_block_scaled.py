"""The CPU's routes from a block-scaled cache to its GEMMs, and its vector code that writes one."""

import pytest
import torch

import fmha
from fmha._utils.conversions import decode, encode
from fmha.testing import assert_close, make_batch, reference_quantize_kv
from tests.helpers import BF16, E4M3, E5M2, E8M0, FP4, FP16, FP32, INT8, assert_same_bits

# A decode panel, a prefill panel with fp32 products, and one whose P.V is in integers on some sets.
PANELS = [1, 13, 40], [75, 50, 130]


def check(batch):
    assert_close(fmha.batch_prefill(*batch.args, **batch.options), *batch.args, **batch.options)


@pytest.mark.parametrize("descale_dtype", [E4M3, E8M0, FP32])
@pytest.mark.parametrize(("head_dim", "group_size"), [(64, 16), (128, 32), (48, 16), (96, 48), (128, 64)])
def test_fp4_groups_in_and_across_the_blocks_of_a_lookup(head_dim, group_size, descale_dtype):
    scaling = dict(cache_dtype=FP4, group_size=group_size, descale_dtype=descale_dtype)
    check(make_batch(*PANELS, heads=2, head_dim=head_dim, dtype=BF16, **scaling))


@pytest.mark.parametrize("cache_dtype", [INT8, FP4])
@pytest.mark.parametrize("head_dim", [16, 80, 128])
def test_every_block_of_rows_of_the_decode_panel(cache_dtype, head_dim):
    scaling = dict(cache_dtype=cache_dtype, k_descale="token", v_descale="token")
    check(make_batch(range(1, 13), range(29, 41), heads=1, head_dim=head_dim, **scaling))


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3, INT8, FP4])
@pytest.mark.parametrize("tails", [dict(tail_dim=8), dict(v_tail_dim=24)], ids=str)
def test_k_and_v_take_different_routes(cache_dtype, tails):
    sizes = dict(head_dim=32 + tails.get("tail_dim", 0), v_head_dim=32 + tails.get("v_tail_dim", 0))
    check(make_batch(*PANELS, heads=2, dtype=BF16, cache_dtype=cache_dtype, **sizes, **tails))


@pytest.mark.parametrize(
    "scaling",
    [dict(cache_dtype=INT8, group_size=96), dict(cache_dtype=FP4, group_size=16, descale_dtype=E4M3)],
    ids=["int8", "fp4"],
)
def test_v_from_the_rows_of_k_has_the_bits_of_a_copy(scaling):
    batch = make_batch(*PANELS, heads=2, head_dim=96, v_head_dim=48, v_inside_k=True, dtype=BF16, **scaling)
    copy = batch.replace(v_cache=batch.v_cache.view(torch.uint8).clone().view(batch.v_cache.dtype))
    assert_same_bits(*(fmha.batch_prefill(*call.args, **call.options) for call in (batch, copy)))


@pytest.mark.parametrize("cache_dtype", [BF16, FP16, INT8])
def test_a_long_dot_product_of_fp32_queries_after_a_large_term(cache_dtype):
    q, k = torch.randn(8, 8, 576), torch.randn(400, 8, 576)
    q[..., 0], k[..., 0] = 200, 127
    sizes = dict(heads=8, head_dim=576, v_head_dim=16)
    check(make_batch([1] * 8, [50] * 8, q=q, k=k, dtype=FP32, cache_dtype=cache_dtype, **sizes))


def test_requests_with_their_own_descale_beside_a_tail_share_no_prefix():
    one = make_batch([2], [400], heads=1, head_dim=32, tail_dim=16, cache_dtype=INT8)
    table, lengths = one.page_table.expand(2, -1), one.options["seqlens_k"].expand(2)
    descale = torch.tensor([[0.01], [0.03]])
    check(one.replace(cu_seqlens_q=torch.arange(3), page_table=table, seqlens_k=lengths, k_descale=descale))


def every_value(dtype):
    """As rows of one head. Neighbours are alike, so that a group's values fill its range."""
    return torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1, 64)


def empty(rows, channels, dtype):
    size = channels // 2 if dtype == FP4 else channels * dtype.itemsize
    return torch.zeros(rows, 1, 1, size, dtype=torch.uint8).view(dtype)


def assert_same_values(actual, expected):
    torch.testing.assert_close(decode(actual), decode(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("cache_dtype", [INT8, FP4, BF16, FP16])
def test_append_rounds_and_saturates_every_value(cache_dtype):
    x = every_value(FP16).float() * torch.tensor([1, 2.0**112])[:, None, None, None]
    x = x.flatten(0, 1)
    cache = empty(len(x), 64, cache_dtype)
    fmha.append_kv(x, None, cache, None, torch.arange(len(x)), k_descale=0.75)
    assert_same_values(cache[:, 0], encode(x / 0.75, cache_dtype))


@pytest.mark.parametrize("cache_dtype", [INT8, FP4, E4M3, E5M2])
@pytest.mark.parametrize("descale_dtype", [FP32, E4M3, E8M0])
def test_quantize_takes_every_value(cache_dtype, descale_dtype):
    x, results = every_value(BF16), []
    for quantize in (fmha.quantize_kv, reference_quantize_kv):
        results.append((empty(len(x), 64, cache_dtype), empty(len(x), 4, descale_dtype)))
        quantize(x, *results[-1], torch.arange(len(x)))
    for actual, expected in zip(*results, strict=True):
        assert_same_values(actual, expected)


def test_of_two_rows_with_one_slot_the_later_wins(set_threads):
    set_threads(3)
    x, slots = torch.randn(1000, 1, 32), torch.arange(1000) % 100
    results = [(empty(100, 32, INT8), empty(100, 2, FP32)) for _ in range(2)]
    fmha.quantize_kv(x, *results[0], slots)
    fmha.quantize_kv(x[-100:], *results[1], slots[-100:])
    assert_same_bits(*results)

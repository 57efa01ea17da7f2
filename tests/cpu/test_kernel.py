"""The edges of the CPU kernel's own structure. test_instruction_sets.py repeats this file on each set."""

import math
import os

import pytest
import torch

import fmha
from fmha.testing import assert_close, make_batch
from tests.helpers import BF16, E4M3, E4M3_FNUZ, FP16, FP32, assert_same_bits, bits, by_token, simple

E5M2 = torch.float8_e5m2

# One row takes the decode panel on every instruction set, and 13 take the prefill panel.
both_panels = pytest.mark.parametrize("rows", [1, 13])
# Where the processor multiplies bf16, that dtype has GEMMs of its own.
both_products = pytest.mark.parametrize("dtype", [FP32, BF16])


def run(batch):
    return fmha.batch_prefill(*batch.args, **batch.options)


def check(batch):
    assert_close(run(batch), *batch.args, **batch.options)


def test_the_instruction_set_is_the_one_asked_for():
    name = os.environ.get("FMHA_CPU_ISA")
    accepted = [name] if name else ["amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"]
    assert torch.ops.fmha.describe_backend(torch.empty(0)) in accepted


@both_panels
@pytest.mark.parametrize("head_size", [128, 576])
@pytest.mark.parametrize("channels", [[0], [1, 40]], ids=str)
def test_a_long_dot_product_after_a_large_term(rows, head_size, channels):
    """Each later term would be rounded at the last place of the large one."""
    batch = make_batch(
        [rows] * 8, [50] * 8, heads=8, kv_heads=8, head_dim=head_size, v_head_dim=16, dtype=FP32
    )
    batch.q[..., channels] = 100
    batch.k_cache[..., channels] += 200
    check(batch)


@both_products
def test_every_row_count_of_a_panel_and_the_ends_of_a_task(dtype):
    q_lens = [*range(1, 51), 96, 97, 192, 193, 384, 385]
    check(simple(q_lens, [q_len + 70 for q_len in q_lens], head_dim=24, dtype=dtype))


@both_products
@both_panels
def test_every_key_count_of_a_tile(rows, dtype):
    check(simple([rows] * 100, range(1, 101), head_dim=16, dtype=dtype, causal=False))


@pytest.mark.parametrize("head_dim", [8, 40, 112, 248, 256])
def test_head_sizes(head_dim):
    check(simple([1, 2, 7, 30, 50], [40] * 5, head_dim=head_dim, v_head_dim=264 - head_dim, dtype=BF16))


@pytest.mark.parametrize("v_inside_k", [False, True])
@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(576, 512), (512, 512), (304, 272), (48, 16)])
@pytest.mark.parametrize(("cache_dtype", "descale"), [(BF16, None), (E4M3, "head"), (E5M2, "token")])
def test_large_heads_and_values_inside_keys(cache_dtype, descale, head_dim, v_head_dim, v_inside_k):
    shape = dict(head_dim=head_dim, v_head_dim=v_head_dim, v_inside_k=v_inside_k, heads=4, kv_heads=2)
    cache = dict(dtype=BF16, cache_dtype=cache_dtype, k_descale=descale, v_descale=descale)
    check(make_batch([1, 2, 7, 30], [40, 33, 70, 130], causal=True, **shape, **cache))


@pytest.mark.parametrize("layout", ["nhd", "vectorized"])
@pytest.mark.parametrize(("top_k", "block"), [(70, 1), ((2, 9), 13), (3, 64)])
@pytest.mark.parametrize("group", [1, 16, 50])
def test_lists_that_end_anywhere_in_a_tile(group, top_k, block, layout):
    shape = dict(heads=2 * group, kv_heads=2, head_dim=32, dtype=BF16, layout=layout, v_descale="token")
    masks = dict(causal=True, window_left=150, mask_density=0.8, alibi_slopes=torch.rand(2 * group) / 20)
    check(make_batch([1, 3, 2], [300, 90, 5], top_k=top_k, key_block_size=block, **shape, **masks))


@pytest.mark.parametrize("heads", [1, 13])
def test_spans_far_from_the_window_and_the_chunk(heads):
    spans = [(-1, -1), (3, 40), (390, 2**31 - 1), (200, 100), (95, 97)]
    masks = dict(causal=True, window_left=20, attention_chunk=51, sink_tokens=2, key_spans=spans * 2)
    check(make_batch([5, 5], [400, 500], q_offsets=[304, 0], heads=heads, kv_heads=1, dtype=BF16, **masks))


@pytest.mark.parametrize("head_dim", [16, 64, 112])
@pytest.mark.parametrize("cache_dtype", [None, E4M3, E4M3_FNUZ, E5M2])
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_keys_read_in_place_and_gathered_give_the_same_bits(dtype, cache_dtype, head_dim):
    options = dict(kv_heads=2, head_dim=head_dim, dtype=dtype, cache_dtype=cache_dtype)
    options |= dict(k_descale="token", v_descale="request")
    linear, vectorized = (
        make_batch([1, 3, 40], [70, 130, 100], layout=layout, **options) for layout in ("nhd", "vectorized")
    )
    check(linear)
    assert_same_bits(run(vectorized), run(linear))


@pytest.mark.parametrize("channel_step", [1, 2])
@pytest.mark.parametrize("dtype", [FP32, BF16, E4M3])
@both_panels
def test_whole_and_partly_dead_runs_of_vectorized_values(rows, dtype, channel_step):
    """The window starts and ends at every place in a run, which holds up to 16 keys."""
    options = dict(dtype=FP32 if dtype == FP32 else BF16, cache_dtype=dtype, heads=2, page_size=32)
    masks = dict(causal=True, window_left=40, sink_tokens=3)
    linear, vectorized = (
        make_batch([rows] * 40, range(45, 85), layout=layout, v_descale="token", **options, **masks)
        for layout in ("nhd", "vectorized")
    )
    spread = vectorized.v_cache.repeat_interleave(channel_step, dim=3)[:, :, :, ::channel_step]
    check(linear)
    assert_same_bits(run(vectorized.replace(v_cache=spread)), run(linear))


@pytest.mark.parametrize("num_splits", [1, 3])
def test_all_options_together(num_splits):
    masks = dict(
        causal=True, window_left=110, sink_tokens=5, mask_density=0.8, sink_logits=torch.arange(10.0)
    )
    scores = dict(
        logits_soft_cap=3.0, alibi_slopes=torch.linspace(0, 0.1, 10), k_descale="token", v_descale="page"
    )
    shape = dict(heads=10, kv_heads=10, page_size=5, dtype=FP32, padding_rows=2)
    check(
        make_batch([1, 3, 11, 120], [300, 120, 140, 400], num_splits=num_splits, **masks, **scores, **shape)
    )


@pytest.mark.parametrize("dtype", [FP16, BF16, E4M3, E4M3_FNUZ, E5M2])
@both_panels
def test_every_stored_value_is_read_and_written_exactly(dtype, rows):
    codes = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    values = codes.view(dtype).view(-1, 1, 1, 256)
    out_dtype = dtype if dtype.itemsize == 2 else BF16
    count = len(values)
    batch = simple(
        [rows] * count,
        [1] * count,
        head_dim=256,
        page_size=1,
        dtype=out_dtype,
        cache_dtype=dtype,
        causal=False,
        shuffle=False,
    )
    out, _ = run(batch.replace(v_cache=values))
    expected = values[:, 0].to(out_dtype).repeat_interleave(rows, 0)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("num_splits", [1, 3])
@both_panels
def test_a_head_of_subnormal_values_beside_an_ordinary_one(rows, num_splits):
    """A bf16 dot product flushes them, so the fp32 kernel has to redo those rows and no others."""
    batch = make_batch([rows], [700], heads=2, kv_heads=2, dtype=BF16, causal=True, num_splits=num_splits)
    tiny = batch.v_cache.clone()
    tiny[:, :, 1] = 2.0**-130
    out, _ = run(batch.replace(v_cache=tiny))
    assert (out[:, 1] == 2.0**-130).all()
    assert torch.equal(out[:, 0], run(batch)[0][:, 0])


def one_score_per_request(scores, rows, keys, **options):
    """The last key of request b scores `scores[b]` and has V = 1. Any other has score and V of 0."""
    last = by_token([0] * (keys - 1) + [1]).repeat(len(scores), 1, 1)
    q = by_token(scores).repeat_interleave(rows, 0) * torch.eye(8)[0]
    lengths = [rows] * len(scores), [keys] * len(scores)
    return simple(*lengths, q=q, k=last, v=last, head_dim=8, dtype=FP32, causal=False, **options)


@both_panels
def test_exp2_is_accurate_over_its_range(rows):
    powers = torch.cat([torch.linspace(-120, 0, 2001), torch.tensor([-200, -1e30])])
    out, _ = run(one_score_per_request(powers, rows, keys=2, softmax_scale=math.log(2)))
    weights = powers.double().exp2()
    torch.testing.assert_close(out[::rows, 0, 0], (weights / (1 + weights)).float(), rtol=5e-7, atol=0)


@both_panels
def test_tanh_is_accurate_near_zero_and_saturates(rows):
    scores = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(-10, 10, 1001)])
    _, lse = run(one_score_per_request(scores, rows, keys=1, softmax_scale=1.0, logits_soft_cap=1.0))
    torch.testing.assert_close(lse[0, ::rows], scores.double().tanh().float(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("cap", [0.0, 30.0])
@both_panels
def test_a_nan_score_reaches_its_row_alone(rows, cap):
    out, lse = run(one_score_per_request([1, math.nan, 1], rows, keys=2, logits_soft_cap=cap))
    expected = [False] * rows + [True] * rows + [False] * rows
    assert out[:, 0, 0].isnan().tolist() == lse[0].isnan().tolist() == expected


@both_products
def test_the_cut_into_tasks_changes_no_bit_without_splits(set_threads, dtype):
    batch = make_batch(
        [1, 9, 300],
        [900, 700, 333],
        heads=20,
        kv_heads=10,
        dtype=dtype,
        causal=True,
        window_left=250,
        num_splits=1,
    )
    set_threads(1)
    alone = run(batch)
    for threads in (2, 7):
        set_threads(threads)
        assert_same_bits(run(batch), alone)


def test_nor_does_it_move_the_segments_of_a_long_sum(set_threads):
    # The rows end on either side of a segment's end, which is 64 tiles of 96 keys on.
    shape = dict(heads=1, head_dim=8, dtype=FP32, causal=True, num_splits=1)
    for options in (dict(), dict(window_left=6200, sink_tokens=3)):
        batch = make_batch([700, 2], [6600, 6600], **shape, **options)
        set_threads(1)
        alone = run(batch)
        assert_close(alone, *batch.args, **batch.options)
        set_threads(7)
        assert_same_bits(run(batch), alone)


def test_what_one_call_leaves_in_the_scratch_never_reaches_the_next(set_threads):
    set_threads(1)
    descales = dict(k_descale="token", v_descale="token")
    for cache_dtype, layout in ((BF16, "nhd"), (BF16, "vectorized"), (E4M3, "vectorized")):
        options = dict(heads=3, kv_heads=1, dtype=BF16, cache_dtype=cache_dtype, layout=layout, **descales)
        wide = make_batch([1, 40], [96, 96], head_dim=256, q=math.nan, k=math.nan, v=math.nan, **options)
        run(wide.replace(**{name: wide.options[name] * math.nan for name in descales}))
        check(make_batch([1, 40], [5, 41], head_dim=24 if cache_dtype == BF16 else 48, **options))


def test_a_rows_bits_do_not_depend_on_where_its_panels_window_begins():
    """AMX sums 32 keys apart from the rest. The two chunks' panels begin 14 keys from each other."""
    shape = dict(heads=4, kv_heads=4, head_dim=256, dtype=BF16)
    whole = make_batch([400], [700], causal=True, window_left=250, batch_invariant=True, **shape)
    later = whole.replace(q=whole.q[14:], cu_seqlens_q=whole.cu_seqlens_q.clamp(max=386))
    assert torch.equal(run(later)[0], run(whole)[0][14:])


def test_calls_take_turns_with_torchs_own_use_of_the_matrix_unit():
    batch, dense = make_batch([40], [100], dtype=BF16), torch.randn(1, 2, 128, 64).bfloat16()

    def in_turn():
        attention = torch.nn.functional.scaled_dot_product_attention(dense, dense, dense)
        return attention, run(batch)[0], dense @ dense.mT, run(batch)[0]

    assert all(map(torch.equal, in_turn(), in_turn()))


def test_fp8_matmul_computes_as_usual():
    batch = make_batch([1, 40], [70, 100], dtype=E4M3)
    assert_same_bits(run(batch.replace(fp8_matmul=True)), run(batch))


def test_more_splits_than_the_scratch_holds(set_threads):
    set_threads(2)
    check(make_batch([1] * 12 + [60], [700] * 13, heads=2, head_dim=16, dtype=FP32, num_splits=1000))


@pytest.mark.parametrize("descale", [None, 0.3, -7.0])
@pytest.mark.parametrize("cache_dtype", [E4M3, E4M3_FNUZ, E5M2])
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_every_value_is_appended_as_torch_rounds_it(dtype, cache_dtype, descale):
    rows = torch.arange(2**16).to(torch.int16).view(dtype).view(-1, 1, 256)
    cache, largest = torch.zeros(rows.shape).to(cache_dtype), torch.finfo(cache_dtype).max
    fmha.append_kv(rows, None, cache, None, torch.arange(len(rows)), k_descale=descale)
    expected = (rows.float() / torch.tensor([descale or 1.0])).clamp(-largest, largest).to(cache_dtype)
    assert torch.equal(cache.float().isnan(), rows.isnan())
    assert torch.equal(bits(cache)[~rows.isnan()], bits(expected)[~rows.isnan()])


def test_of_two_rows_with_one_slot_the_later_is_kept(set_threads):
    set_threads(4)
    rows = by_token(range(100)).expand(100, 4, 8).contiguous()
    k_cache, v_cache = torch.zeros(2, 1, 1, 4, 8)
    fmha.append_kv(rows, -rows, k_cache, v_cache, torch.zeros(100, dtype=torch.int32))
    assert (k_cache == 99).all()
    assert (v_cache == -99).all()

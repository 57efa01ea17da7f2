"""The edges of the CPU kernel's own structure. test_instruction_sets.py repeats this file on each set."""

import math
import os

import pytest
import torch

import fmha
from fmha.testing import assert_close, make_batch
from tests.helpers import BF16, E4M3, E4M3_FNUZ, FP16, FP32, assert_same_bits, by_token, simple

# One row takes the short panel on every instruction set, and 13 take the tall one.
both_panels = pytest.mark.parametrize("rows", [1, 13])


def run(batch):
    return fmha.batch_prefill(*batch.args, **batch.options)


def check(batch):
    assert_close(run(batch), *batch.args, **batch.options)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_instruction_set_is_the_one_asked_for():
    accepted = [name] if (name := os.environ.get("FMHA_CPU_ISA")) else ["avx512", "avx2", "portable"]
    assert torch.ops.fmha.describe_backend(torch.empty(0)) in accepted


def test_every_row_count_of_a_panel_and_the_ends_of_a_task():
    q_lens = [*range(1, 51), 96, 97, 192, 193, 384, 385]
    check(simple(q_lens, [q_len + 70 for q_len in q_lens], head_dim=24, dtype=FP32))


@both_panels
def test_every_key_count_of_a_tile(rows):
    check(simple([rows] * 100, range(1, 101), head_dim=16, dtype=FP32, causal=False))


@pytest.mark.parametrize("head_dim", [8, 40, 112, 248, 256])
def test_head_sizes(head_dim):
    check(simple([1, 2, 7, 30, 50], [40] * 5, head_dim=head_dim, v_head_dim=264 - head_dim, dtype=BF16))


@pytest.mark.parametrize("cache_dtype", [None, E4M3, E4M3_FNUZ])
@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_keys_read_in_place_and_widened_give_the_same_bits(dtype, cache_dtype):
    options = dict(kv_heads=2, dtype=dtype, cache_dtype=cache_dtype, k_descale="head", v_descale="request")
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


@pytest.mark.parametrize("dtype", [FP16, BF16, E4M3, E4M3_FNUZ])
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


def test_the_cut_into_tasks_changes_no_bit_without_splits(set_threads):
    batch = make_batch(
        [1, 9, 300],
        [900, 700, 333],
        heads=20,
        kv_heads=10,
        dtype=FP32,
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


def test_more_splits_than_the_scratch_holds(set_threads):
    set_threads(2)
    check(make_batch([1] * 12 + [60], [700] * 13, heads=2, head_dim=16, dtype=FP32, num_splits=1000))


def test_of_two_rows_with_one_slot_the_later_is_kept(set_threads):
    set_threads(4)
    rows = by_token(range(100)).expand(100, 4, 8).contiguous()
    k_cache, v_cache = torch.zeros(2, 1, 1, 4, 8)
    fmha.append_kv(rows, -rows, k_cache, v_cache, torch.zeros(100, dtype=torch.int32))
    assert (k_cache == 99).all()
    assert (v_cache == -99).all()

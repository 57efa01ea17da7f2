"""Requests whose tables begin with the same pages. test_instruction_sets.py repeats this file on each set."""

import math

import pytest
import torch

import fmha
from fmha.testing import assert_close, make_batch
from tests.cpu.test_kernel import check, run
from tests.helpers import BF16, E4M3, FP16, FP32, assert_same_bits, rows_of


def sharing(q_lens, kv_lens, shared, page_size=16, **options):
    """`shared[b]` is (a, n) if request b has its first n keys in the pages of request a."""
    shape = dict(heads=8, kv_heads=2, head_dim=32, dtype=FP32, causal=True, page_size=page_size)
    batch = make_batch(q_lens, kv_lens, **shape | options | dict(poison=0.0))
    for request, (other, keys) in shared.items():
        batch.page_table[request, : keys // page_size] = batch.page_table[other, : keys // page_size]
    return batch


def unshared(batch):
    """The same values, with each request in pages of its own."""
    pages = batch.page_table.flatten().clamp(max=len(batch.k_cache) - 1).long()
    table = torch.arange(len(pages)).view_as(batch.page_table)
    return batch.replace(k_cache=batch.k_cache[pages], v_cache=batch.v_cache[pages], page_table=table)


def tree(**options):
    """Five requests share 400 keys, three of those 900, and two of those 1,400. Two others share 500."""
    shared = {2: (0, 400), 3: (0, 900), 5: (3, 1400), 7: (0, 400), 6: (1, 500)}
    q_lens, kv_lens = [1, 2, 1, 3, 1, 1, 12, 5, 40], [1000, 700, 450, 1500, 800, 1600, 520, 410, 500]
    return sharing(q_lens, kv_lens, shared, **options)


@pytest.mark.parametrize("page_size", [1, 16, 100])
@pytest.mark.parametrize("dtype", [FP32, FP16, BF16])
def test_a_tree_of_prefixes(dtype, page_size):
    check(tree(dtype=dtype, page_size=page_size))


def test_only_the_requests_that_share_are_computed_otherwise(set_threads):
    set_threads(1)
    batch = tree()
    differs = (run(batch)[0] != run(unshared(batch))[0]).flatten(1).any(1)
    by_request = differs.tensor_split(batch.cu_seqlens_q[1:-1].long())
    assert [bool(rows.any()) for rows in by_request] == [True] * 4 + [False] + [True] * 3 + [False]


@pytest.mark.parametrize(
    "options",
    [
        dict(sink_logits=torch.arange(8.0), logits_soft_cap=2.0, sink_tokens=100, num_splits=3),
        dict(dtype=BF16, cache_dtype=E4M3, k_descale="token", v_descale="head", layout="vectorized"),
        dict(dtype=BF16, heads=16, kv_heads=1, head_dim=576, v_head_dim=512, v_inside_k=True),
        dict(window_left=990),
        dict(attention_chunk=1024),
        dict(causal=False),
        dict(q_offsets=[2000, 698, 390, 1497, 0, 700, 480, 2, 0]),
        dict(alibi_slopes=torch.linspace(0, 0.01, 8)),
        dict(mask_density=0.5),
        dict(top_k=500),
        dict(key_spans=[(0, 1200)] * 66, q_offsets=[500] * 9),
        *({name: "request"} for name in ("q_descale", "k_descale", "v_descale")),
    ],
    ids=" ".join,
)
def test_options(options):
    check(tree(**options))


@pytest.mark.parametrize("options", [dict(num_splits=1), dict(batch_invariant=True)], ids=" ".join)
def test_where_bits_are_promised_nothing_is_shared(options):
    batch = tree(**options)
    assert_same_bits(run(batch), run(unshared(batch)))


@pytest.mark.parametrize("keys", [479, 480, 481, 482, 483])
def test_rows_that_lie_in_the_shared_pages(keys):
    check(sharing([3, 3, 1], [keys, 600, 480], {0: (1, 496), 2: (1, 480)}))


def test_pages_that_agree_only_after_the_first():
    batch = sharing([1, 1], [600, 600], {1: (0, 600)})
    batch.page_table[1, 3] = batch.page_table[1, 4]
    check(batch)


def test_a_nan_in_one_requests_q_reaches_no_other():
    batch = sharing([1] * 12, [500] * 12, dict.fromkeys(range(12), (0, 480)), dtype=BF16)
    clean = run(batch)
    batch.q[0] = math.nan
    assert_same_bits(rows_of(run(batch), slice(1, None)), rows_of(clean, slice(1, None)))


def test_the_result_may_take_the_place_of_q():
    batch = tree()
    q = batch.q.clone()
    fmha.batch_prefill_out(q, *batch.args[1:], q, **batch.options)
    assert torch.equal(q, run(batch)[0])


def test_more_requests_than_the_scratch_holds():
    count, one = 600, sharing([1], [400], {}, heads=16, kv_heads=1, head_dim=512)
    many = one.replace(
        q=one.q.expand(count, -1, -1),
        cu_seqlens_q=torch.arange(count + 1),
        page_table=one.page_table.expand(count, -1),
        seqlens_k=torch.full((count,), 400),
    )
    result = run(many)
    assert not torch.equal(result[0][0], result[0][-1])  # the last were left out
    for row in (0, count - 1):
        assert_close(rows_of(result, [row]), *one.args, **one.options)

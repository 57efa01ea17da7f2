"""Split-KV gives right results, a call repeats its bits, and `num_splits=1` is batch invariant."""

import pytest
import torch

from fmha.testing import make_batch
from tests.backends import on
from tests.helpers import BF16, E4M3, INT32_MAX, MLA, assert_same_bits, rows_of


def mixed_batch(**options):
    return make_batch([1, 70, 4, 1], [1500, 200, 700, 3], heads=2, kv_heads=1, causal=True, **options)


@pytest.mark.parametrize("num_splits", [0, 2, 5, 64, INT32_MAX, 2**40])
def test_decode_rows_beside_a_prefill(backend, num_splits):
    batch = mixed_batch(num_splits=num_splits, sink_logits=torch.tensor([1.0, 6.0]))
    assert_same_bits(backend.check(batch), backend.run(batch))


def test_split_whose_keys_are_all_masked(backend):
    mask = torch.arange(600) >= 590
    masked = dict(custom_mask=torch.cat([mask, mask.flip(0)]), mask_indptr=torch.tensor([0, 1200]))
    backend.check(make_batch([2], [600], heads=1, num_splits=4, **masked))


@pytest.mark.parametrize("num_splits", [0, 1, 3])
@pytest.mark.parametrize(("max_seqlen_q", "max_seqlen_k"), [(70, 1500), (1, 1), (INT32_MAX, 2**40)])
def test_hints_cannot_make_a_result_wrong(backend, max_seqlen_q, max_seqlen_k, num_splits):
    batch = mixed_batch(num_splits=num_splits)
    hinted = backend.check(batch, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    if num_splits == 1:
        assert_same_bits(hinted, backend.run(batch))


@pytest.mark.parametrize(
    ("q_len", "kv_len", "options"),
    [
        (512, 512, {}),
        (1, 900, {}),
        (5, 300, dict(dtype=BF16, window_left=99)),
        (40, 90, dict(cache_dtype=E4M3)),
    ],
    ids=["prefill", "decode", "window", "fp8"],
)
def test_batch_mates_change_no_bit(backend, q_len, kv_len, options):
    """Without split-KV, the rest of the batch does not choose a request's tile or path (flashinfer 2424)."""
    q_lens, kv_lens = [1 + i % 3 for i in range(64)], [3 + i for i in range(64)]
    q_lens[20], kv_lens[20] = q_len, kv_len
    if q_len < 512:
        q_lens[40] = 300  # a mate that takes the kernel for long prefills
    crowd = make_batch(q_lens, kv_lens, heads=1, causal=True, num_splits=1, **options)
    rows = slice(*crowd.cu_seqlens_q[20:22].tolist())
    alone = crowd.replace(
        q=crowd.q[rows],
        cu_seqlens_q=torch.tensor([0, q_len]),
        page_table=crowd.page_table[20:21],
        seqlens_k=torch.tensor([kv_len]),
    )
    assert_same_bits(rows_of(backend.run(crowd), rows), backend.check(alone))


@pytest.mark.parametrize(
    "options",
    [
        dict(attention_chunk=100),
        dict(window_left=9, key_spans=[(3, 200)] * 12),
        dict(top_k=90),
        MLA | dict(heads=4),
    ],
    ids=["chunk", "spans", "lists", "MLA"],
)
def test_batch_mates_change_no_bit_of_chosen_keys_or_mla(backend, options):
    crowd = make_batch(
        [2, 9, 1], [290, 30, 500], **dict(heads=4, kv_heads=1) | options, causal=True, num_splits=1
    )
    own = {name: x[:2] for name, x in crowd.options.items() if name in ("key_spans", "key_indices")}
    tables = dict(page_table=crowd.page_table[:1, :19], seqlens_k=torch.tensor([290]))
    alone = crowd.replace(q=crowd.q[:2], cu_seqlens_q=torch.tensor([0, 2]), **tables, **own)
    assert_same_bits(rows_of(backend.run(crowd), slice(2)), backend.check(alone))


@pytest.mark.parametrize(
    "placement", [dict(shuffle=False), dict(pool_pages=400, table_slack=50), dict(table="csr")], ids=str
)
def test_page_placement_changes_no_bit(backend, placement):
    assert_same_bits(
        backend.run(mixed_batch(num_splits=1, **placement)), backend.check(mixed_batch(num_splits=1))
    )


@on("cpu")
@pytest.mark.parametrize("threads", [2, 3, 8])
def test_thread_count(backend, threads, set_threads):
    batch = make_batch([1, 300, 4], [9000, 400, 700], heads=4, kv_heads=2, causal=True)
    set_threads(1)
    serial = backend.run(batch, num_splits=1)
    set_threads(threads)
    assert_same_bits(backend.run(batch, num_splits=1), serial)
    # Which thread takes which part varies from call to call; the bits may not.
    first = backend.check(batch)
    for _ in range(5):
        assert_same_bits(backend.run(batch), first)

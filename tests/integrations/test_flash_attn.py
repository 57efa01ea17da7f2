import pytest
import torch

from fmha.compat.flash_attn import flash_attn_func, flash_attn_varlen_func
from fmha.compat.flash_attn.bert_padding import pad_input, unpad_input
from fmha.testing import assert_close, make_batch
from tests.helpers import strided
from tests.integrations.layouts import as_rows, batched, ragged

Q_LENS, KV_LENS = [5, 0, 20], [37, 16, 9]
CU_SEQLENS_K = torch.tensor([0, 37, 53, 62], dtype=torch.int32)


def dense_batch(**options):
    batch, tensors = ragged(Q_LENS, KV_LENS, **options)
    return batch, tensors[:4]


def test_dense_keys_with_every_score_option():
    slopes = torch.linspace(0.1, 0.9, 12).view(3, 4)
    batch, tensors = dense_batch(
        softmax_scale=0.2, window_left=7, window_right=2, logits_soft_cap=3.0, alibi_slopes=slopes
    )
    out, lse, probabilities = flash_attn_varlen_func(
        *tensors, CU_SEQLENS_K, 20, 37, 0.0, 0.2, False, (7, 2), 3.0, slopes, True, True
    )
    assert not lse.isneginf().any()
    assert_close((out, lse.where(lse != torch.inf, -torch.inf)), *batch.args, **batch.options)
    assert probabilities.numel() == 0


def test_seqused_k_shortens_dense_keys():
    batch, tensors = dense_batch(causal=True)
    used = torch.tensor([30, 0, 9], dtype=torch.int32)
    out = flash_attn_varlen_func(*tensors, CU_SEQLENS_K, 20, 37, causal=True, seqused_k=used)
    assert_close(out, *batch.args, **batch.options, seqlens_k=used)


@pytest.mark.parametrize("lengths", ["cu_seqlens_k", "seqused_k"])
def test_paged_keys(lengths):
    batch = make_batch(Q_LENS, KV_LENS, kv_heads=2, causal=True)
    starts, used = (CU_SEQLENS_K, None) if lengths == "cu_seqlens_k" else (None, CU_SEQLENS_K.diff())
    out = flash_attn_varlen_func(
        *batch.args[:4], starts, 20, 37, causal=True, block_table=batch.page_table, seqused_k=used
    )
    assert_close(out, *batch.args, **batch.options)


@pytest.mark.parametrize("paged", [False, True])
def test_strided_channels_are_copied(paged):
    batch, (q, k, v, cu_seqlens_q) = dense_batch()
    if paged:
        batch = make_batch(Q_LENS, KV_LENS)
    tensors = (strided(batch.q), *batch.args[1:3]) if paged else map(strided, (q, k, v))
    table = batch.page_table if paged else None
    out = flash_attn_varlen_func(*tensors, cu_seqlens_q, CU_SEQLENS_K, 20, 37, block_table=table)
    assert_close(out, *batch.args, **batch.options)


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(59, 59), (3, 64), (64, 20)])
def test_dense_heads_of_any_size(head_dim, v_head_dim):
    batch, tensors = dense_batch(head_dim=head_dim, v_head_dim=v_head_dim)
    out, lse, _ = flash_attn_varlen_func(*tensors, CU_SEQLENS_K, 20, 37, return_attn_probs=True)
    assert out.is_contiguous()
    assert_close((out, lse), *batch.args, **batch.options)


def test_hints_given_as_tensors_compile():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(q, k, v, cu_q, cu_k):
        return flash_attn_varlen_func(q, k, v, cu_q, cu_k, cu_q.diff().max(), cu_k.diff().max())

    batch, tensors = dense_batch()
    assert_close(attend(*tensors, CU_SEQLENS_K), *batch.args, **batch.options)


def test_bad_arguments_are_named():
    _, tensors = dense_batch()
    paged = make_batch(Q_LENS, KV_LENS)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_varlen_func(*tensors, CU_SEQLENS_K, 20, 37, dropout_p=0.1)
    with pytest.raises(ValueError, match="q has the head size 59, but k has 64"):
        flash_attn_varlen_func(tensors[0][..., :59], *tensors[1:], CU_SEQLENS_K, 20, 37)
    with pytest.raises(ValueError, match="cu_seqlens_k is needed"):
        flash_attn_varlen_func(*tensors, None, 20, 37)
    with pytest.raises(ValueError, match="without block_table, k must be"):
        flash_attn_varlen_func(*paged.args[:4], CU_SEQLENS_K, 20, 37)
    with pytest.raises(ValueError, match="cu_seqlens_k or seqused_k"):
        flash_attn_varlen_func(*paged.args[:4], None, 20, 37, block_table=paged.page_table)


@pytest.mark.parametrize("head_dim", [64, 59])
def test_batched_keys_with_every_score_option(head_dim):
    slopes = torch.linspace(0.1, 0.9, 12).view(3, 4)
    scores = dict(softmax_scale=0.2, window_left=7, window_right=2, logits_soft_cap=3.0, alibi_slopes=slopes)
    batch, tensors = batched(5, 21, head_dim=head_dim, **scores)
    out, lse, probabilities = flash_attn_func(*tensors, 0.0, 0.2, False, (7, 2), 3.0, slopes, True, True)
    assert (out.shape, lse.shape, probabilities.numel()) == ((3, 5, 4, head_dim), (3, 4, 5), 0)
    assert_close(as_rows(out, lse), *batch.args, **batch.options)


@pytest.mark.parametrize("keys", [0, 3])
def test_a_batched_row_without_keys_has_an_lse_of_plus_infinity(keys):
    q, (k, v) = torch.randn(2, 5, 4, 8), torch.randn(2, 2, keys, 2, 8)
    out, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (lse[..., : 5 - keys] == torch.inf).all()
    assert lse[..., 5 - keys :].isfinite().all()
    assert (out[:, : 5 - keys] == 0).all()


def test_so_has_a_packed_row():
    q, (k, v), starts = torch.randn(2, 4, 8), torch.randn(2, 1, 2, 8), torch.tensor([[0, 2], [0, 1]])
    out, lse, _ = flash_attn_varlen_func(q, k, v, *starts, 2, 1, causal=True, return_attn_probs=True)
    assert (lse[:, 0] == torch.inf).all()
    assert lse[:, 1].isfinite().all()
    assert not out[0].any()


def test_a_batched_call_compiles():
    batch, tensors = batched(5, 21, causal=True)
    out = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")(*tensors, causal=True)
    assert_close(out.flatten(0, 1), *batch.args, **batch.options)


def test_bad_batched_arguments_are_named():
    _, (q, k, v) = batched(5, 21)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_func(q, k, v, 0.1)
    with pytest.raises(ValueError, match=r"q must be .* got \[5, 4, 64\] without"):
        flash_attn_func(q[0], k, v)


def test_padding_is_removed_and_restored():
    states = torch.arange(1.0, 9.0).view(2, 4, 1)
    used, unused = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1]]), torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    rows, indices, starts, longest, lengths = unpad_input(states, used, unused)
    assert (indices.tolist(), starts.tolist(), longest) == ([1, 2, 3, 4, 5, 6, 7], [0, 3, 7], 4)
    assert lengths.tolist() == [2, 4]
    assert pad_input(rows, indices, 2, 4)[..., 0].tolist() == [[0, 2, 3, 4], [5, 6, 7, 8]]

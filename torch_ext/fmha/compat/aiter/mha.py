"""aiter's prefill over paged and over packed keys."""

from collections.abc import Sequence

from torch import Tensor

from fmha import ops
from fmha._utils.errors import refuse
from fmha.compat._adapter import attend, attend_paged, window


def mha_batch_prefill_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    kv_last_page_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    seqlen_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    kv_block_descale: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    sink_size: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `out`, or `(out, lse)` with `return_lse`.

    With `deterministic`, a row's bits depend neither on the batch nor on how its request is cut into chunks.
    """
    refuse(dropout_p=dropout_p != 0, return_attn_probs=return_attn_probs)
    if block_table is not None and seqlen_k is None:
        raise ValueError("fmha: block_table needs seqlen_k")
    if kv_block_descale is not None:
        if k_descale is not None or v_descale is not None:
            raise ValueError("fmha: give kv_block_descale, or k_descale and v_descale, but not both")
        if kv_block_descale.dim() != 3 or kv_block_descale.shape[2] != 2:
            raise ValueError(f"fmha: kv_block_descale must be [P, Hk, 2], got {list(kv_block_descale.shape)}")
        k_descale, v_descale = kv_block_descale[:, None].unbind(-1)

    # aiter's callers always pass the 1-D table, and may leave anything in the parts that it overrides.
    pages_of_one_token = k.dim() == 3 or (k.dim() == 4 and k.shape[1] == 1)
    options = window(window_size) | ops.make_options(
        seqlens_k=seqlen_k,
        kv_indptr=kv_indptr if block_table is None else None,
        kv_last_page_lens=None if pages_of_one_token or seqlen_k is not None else kv_last_page_lens,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=softmax_scale,
        causal=causal,
        sink_tokens=sink_size,
        sink_logits=sink_ptr,
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        batch_invariant=deterministic,
    )
    table = kv_page_indices if block_table is None else block_table
    out, lse = attend_paged(q, k, v, cu_seqlens_q, table, out, **options)
    return (out, lse) if return_lse else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    min_seqlen_q: int | None = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `out`, or `(out, lse)` with `return_lse`. A third entry of `window_size` counts sink tokens."""
    refuse(
        min_seqlen_q=min_seqlen_q,
        dropout_p=dropout_p != 0,
        bias=bias is not None,
        return_attn_probs=return_attn_probs,
        cu_seqlens_q_padded=cu_seqlens_q_padded is not None,
        cu_seqlens_k_padded=cu_seqlens_k_padded is not None,
    )
    sink_tokens = 0
    if window_size is not None and len(window_size) == 3:
        *window_size, sink_tokens = window_size
    options = window(window_size) | ops.make_options(
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=softmax_scale,
        causal=causal,
        sink_tokens=sink_tokens,
        sink_logits=sink_ptr,
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        batch_invariant=deterministic,
    )
    out, lse = attend(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table=block_table, out=out, **options)
    return (out, lse) if return_lse else out

"""flash-attn 2's `flash_attn_varlen_func`. See docs/flash-attn.md."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmha import ops
from fmha._copies import with_padded_heads, with_unit_stride
from fmha._refusal import refuse


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Returns `out`, or `(out, lse, empty tensor)` with `return_attn_probs`, as flash-attn without dropout.

    `seqused_k`, from vLLM's fork, gives each request's number of keys. With `deterministic`, a request's
    bits do not depend on the rest of the batch.
    """
    refuse(dropout_p=dropout_p != 0)
    if len(window_size) != 2:
        raise ValueError(f"fmha: window_size must be (left, right), got {window_size}")
    head_size, value_size = q.shape[-1], v.shape[-1]
    if block_table is None:
        if k.dim() != 3:
            raise ValueError(f"fmha: without block_table, k must be [tokens, Hk, D], got {list(k.shape)}")
        if cu_seqlens_k is None:
            raise ValueError("fmha: without block_table, cu_seqlens_k is needed")
        q, k, v = with_padded_heads(q, k, v)
        if softmax_scale is None and q.shape[-1] != head_size:
            softmax_scale = head_size**-0.5
        # Dense keys are a pool of one-token pages that happen to be in order.
        table, kv_indptr = torch.arange(len(k), dtype=torch.int32, device=k.device), cu_seqlens_k
    else:
        q, table, kv_indptr = with_unit_stride(q), block_table, None  # a paged cache is never copied
        if seqused_k is None:
            if cu_seqlens_k is None:
                raise ValueError("fmha: block_table needs cu_seqlens_k or seqused_k")
            seqused_k = cu_seqlens_k.diff()

    out, lse = ops.batch_prefill(
        q,
        k,
        v,
        cu_seqlens_q,
        table,
        seqlens_k=seqused_k,
        kv_indptr=kv_indptr,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=softmax_scale,
        causal=causal,
        window_left=window_size[0],
        window_right=window_size[1],
        logits_soft_cap=softcap,
        alibi_slopes=alibi_slopes,
        num_splits=1 if deterministic else 0,
    )
    if v.shape[-1] != value_size:
        out = out[..., :value_size].contiguous()
    return (out, lse, q.new_empty(0)) if return_attn_probs else out

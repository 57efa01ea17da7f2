"""vLLM's fork of flash-attn, `vllm.vllm_flash_attn`. See docs/flash-attn.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmha import ops
from fmha._context_parallel.round_robin import round_robin_causal
from fmha._utils.errors import refuse
from fmha.compat import _adapter

DEFAULT_FA_VERSION = 2


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int | Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int | Tensor,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = DEFAULT_FA_VERSION,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns `out`, or `(out, lse)` with `return_softmax_lse`. `fa_version` chooses only `lse`'s form."""
    _check_version(fa_version)
    refuse(
        dropout_p=dropout_p != 0,
        return_attn_probs=return_attn_probs,
        output_scale=output_scale is not None,
        mask_mod=mask_mod is not None,
        block_sparse_tensors=block_sparse_tensors is not None,
        aux_tensors=aux_tensors is not None,
        aux_tensor_leading_dims=aux_tensor_leading_dims is not None,
        dynamic_causal=dynamic_causal is not None,
        gather_kv_indices=gather_kv_indices is not None,
        gather_kv_valid_length=gather_kv_valid_length is not None,
    )
    options = ops.make_options(
        seqlens_k=seqused_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale,  # q_v does not count
        causal=causal,
        logits_soft_cap=softcap,
        alibi_slopes=alibi_slopes,
        sink_logits=s_aux,
    )
    options |= _adapter.window(window_size)
    options |= _adapter.splits(num_splits)
    options |= _adapter.fp8_descales(q, k, q_descale, k_descale, v_descale)
    if cp_world_size != 1:
        windowed = window_size is not None and max(window_size) >= 0
        refuse(**{"cp_world_size with window_size or alibi_slopes": windowed or alibi_slopes is not None})
        if causal:
            if cp_tot_seqused_k is None:
                raise ValueError("fmha: causal with cp_world_size needs cp_tot_seqused_k")
            options |= round_robin_causal(cu_seqlens_q, len(q), cp_tot_seqused_k, cp_world_size, cp_rank)
    out, lse = _adapter.attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, block_table=block_table, qv=q_v, out=out, **options
    )
    if not return_softmax_lse:
        return out
    if fa_version == 2:
        return out, _adapter.empty_rows_as_plus_inf(lse)
    return out, lse.T.contiguous() if fa_version == 4 and q_v is not None else lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Empty: the op schedules each call itself."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def is_fa_version_supported(fa_version: int) -> bool:
    return fa_version_unsupported_reason(fa_version) is None


def fa_version_unsupported_reason(fa_version: int) -> str | None:
    """vLLM would count on version 4's own arguments if that were offered."""
    _check_version(fa_version)
    return "fmha has no mask_mod, output_scale or gather_kv_indices" if fa_version == 4 else None


def _check_version(fa_version: int) -> None:
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fmha: fa_version is {fa_version}; accepted: 2, 3, 4")

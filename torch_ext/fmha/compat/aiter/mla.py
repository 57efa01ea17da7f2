"""aiter's absorbed MLA, in which V is the first channels of the one cache."""

import torch
from torch import Tensor

from fmha import ops
from fmha._context_parallel.round_robin import round_robin_causal
from fmha._utils.errors import refuse
from fmha.compat._adapter import attend_paged, fp8_descales


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor | None,
    max_seqlen_q: int | Tensor,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Fills `o`. Returns it as the result of one split, `[T, 1, H, Dv]`, and `lse [T, H]` if asked."""
    refuse(return_logits=return_logits)
    if kv_buffer.dim() == 4 and (page_size not in (1, kv_buffer.shape[1]) or nhead_kv != kv_buffer.shape[2]):
        raise ValueError(
            f"fmha: page_size is {page_size}, nhead_kv {nhead_kv}, but kv_buffer is {list(kv_buffer.shape)}"
        )
    options = fp8_descales(q, kv_buffer, q_scale, kv_scale, kv_scale)
    options |= _options(max_seqlen_q, sm_scale, logit_cap, num_kv_splits, causal)
    if cp_world_size != 1 and causal:
        if g_kv_indptr is None:
            raise ValueError("fmha: causal with cp_world_size needs g_kv_indptr")
        total_keys = g_kv_indptr[: len(qo_indptr)].diff()
        options |= round_robin_causal(qo_indptr, len(q), total_keys, cp_world_size, cp_rank)
    lse = _attend(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, options)
    return o[:, None], lse.T.contiguous() if return_lse else None


def mla_prefill_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor | None,
    max_seqlen_q: int | Tensor,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal. Fills `o`, and returns it with `lse [T, 1, H, 1]`."""
    options = _options(max_seqlen_q, sm_scale, logit_cap, num_kv_splits, causal=True)
    lse = _attend(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, options)
    return o, lse.T.contiguous()[:, None, :, None]


def _options(
    max_seqlen_q: int | Tensor, scale: float | None, cap: float, splits: int | None, causal: bool
) -> ops.Options:
    return ops.make_options(
        max_seqlen_q=max_seqlen_q,
        softmax_scale=scale,
        logits_soft_cap=max(cap, 0.0),
        num_splits=splits or 0,
        causal=causal,
    )


def _attend(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_lens: Tensor | None,
    options: ops.Options,
) -> Tensor:
    refuse(**{"a uint8 kv_buffer, whose rows pack their scales": cache.dtype == torch.uint8})
    if cache.dim() != 4:
        raise ValueError(f"fmha: kv_buffer must be [P, S, Hk, D], got {list(cache.shape)}")
    # The batch is as long as `qo_indptr` says. Engines pass longer buffers for the rest.
    requests = len(qo_indptr) - 1
    options["kv_indptr"] = kv_indptr[: requests + 1]
    if cache.shape[1] > 1 and last_page_lens is not None:
        options["kv_last_page_lens"] = last_page_lens[:requests]
    return attend_paged(q, cache, cache[..., : out.shape[-1]], qo_indptr, kv_indices, out, **options)[1]

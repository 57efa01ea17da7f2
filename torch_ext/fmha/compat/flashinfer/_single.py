"""FlashInfer's attention for one request, as a batch of one whose keys are one page."""

import torch
from torch import Tensor

from fmha._utils.copies import with_unit_stride
from fmha._utils.varlen import dense_page_table, uniform_cu_seqlens

from ._arguments import Result, Scale, descaled_queries, product
from ._nvfp4 import is_nvfp4
from ._paged_prefill import BatchPrefillWithPagedKVCacheWrapper


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: tuple[Tensor, Tensor] | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> Result:
    """q is `[rows, Hq, D]`, and K and V `[keys, Hk, D]`, or `[Hk, keys, D]` in the layout `HND`."""
    wrapper = BatchPrefillWithPagedKVCacheWrapper(q.new_empty(0), kv_layout, backend=backend)
    if (q.dim(), k.dim(), v.dim()) != (3, 3, 3):
        raise ValueError(f"fmha: q, k and v must have three dimensions, got {q.dim()}, {k.dim()}, {v.dim()}")
    is_fp4 = is_nvfp4(k.dtype)
    token_dim = int(kv_layout == "HND")
    keys, kv_heads = k.shape[token_dim], k.shape[1 - token_dim]
    pages, page_size = min(keys, 1), max(keys, 1)

    def as_pages(x: Tensor) -> Tensor:
        return x.unflatten(token_dim, (pages, page_size)).movedim(token_dim, 0)

    q, q_scale = descaled_queries(q, kv_heads, (scale_q, scale_k, scale_v), o_dtype)
    wrapper.plan(
        uniform_cu_seqlens(1, len(q), q.device),
        uniform_cu_seqlens(1, pages, q.device),
        dense_page_table(pages, q.device),
        q.new_full((1,), page_size, dtype=torch.int32),
        q.shape[1],
        kv_heads,
        q.shape[2],
        page_size,
        v.shape[2] * (2 if is_fp4 else 1),
        custom_mask,
        packed_custom_mask,
        causal,
        pos_encoding_mode,
        sm_scale=sm_scale,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
        o_data_type=o_dtype,
        max_token_per_sequence=len(q),
        max_sequence_kv=keys,
        use_token_head_sf=kv_cache_sf is not None and not is_fp4,
    )
    return wrapper.run(
        q,
        (as_pages(with_unit_stride(k)), as_pages(with_unit_stride(v))),
        q_scale=q_scale,
        k_scale=product(scale_k, k_scale),
        v_scale=product(scale_v, v_scale),
        return_lse=return_lse,
        kv_cache_sf=None if kv_cache_sf is None else (as_pages(kv_cache_sf[0]), as_pages(kv_cache_sf[1])),
    )


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Result:
    """q is `[Hq, D]`. Returns `out`, or with `return_lse` also `lse [Hq]`, in base 2."""
    if q.dim() != 2:
        raise ValueError(f"fmha: q must be [Hq, D], got {list(q.shape)}")
    result = single_prefill_with_kv_cache(
        q[None],
        k,
        v,
        causal=True,
        kv_layout=kv_layout,
        pos_encoding_mode=pos_encoding_mode,
        sm_scale=sm_scale,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        rope_scale=rope_scale,
        rope_theta=rope_theta,
        return_lse=return_lse,
        k_scale=product(q_scale, k_scale),
        v_scale=v_scale,
    )
    return result[0] if isinstance(result, Tensor) else (result[0][0], result[1][0])

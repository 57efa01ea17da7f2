"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor

from fmha import ops
from fmha._utils.copies import with_padded_heads
from fmha._utils.errors import refuse
from fmha._utils.varlen import dense_page_table, uniform_cu_seqlens

from . import masks, paged_cache
from .lazy_mask import Pattern

# What some models pass to change their scores. Other keywords are the model's own, passed to every layer.
_UNSUPPORTED = ("position_bias", "head_mask", "indices", "block_indices", "sinks")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `[B, heads, tokens, size]` to `[B, tokens, heads, size]`, and no attention weights."""
    refuse(
        dropout=dropout != 0,
        output_attentions=wants_weights(module, kwargs),
        **{name: kwargs.get(name) is not None for name in _UNSUPPORTED},
    )
    options = ops.make_options(
        softmax_scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        logits_soft_cap=softcap or 0.0,
        sink_logits=None if s_aux is None else s_aux.float(),
    )
    batch, _, q_len, _ = query.shape
    if paged_cache.is_generate_batch(kwargs):
        options |= _flag_options(module, is_causal, sliding_window)
    if paged_cache.is_left_to_attention(kwargs):
        key, value = paged_cache.update_in_attention(module, key, value, kwargs)
    if (cache := kwargs.get(paged_cache.KEYWORD)) is not None:
        return cache.attend(query, key, value, options)[None], None
    if isinstance(kwargs.get("cu_seq_lens_k"), dict):  # caching would have picked this layer's entry
        raise NotImplementedError(
            "fmha does not support generate_batch for a layer that reads another's keys"
        )

    packing = (
        None if kwargs.get("cu_seq_lens_q") is None else (kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"])
    )
    pattern = Pattern()
    if attention_mask is not None:
        pattern, query = masks.read_mask(attention_mask, module, query, key.shape[2], s_aux is not None)
        options |= masks.mask_options(pattern, packing, batch, q_len, key.shape[2])
    q, k, v = with_padded_heads(*(_tokens_first(states) for states in (query, key, value)))
    if packing is not None and "custom_mask" not in options:
        out = _attend_packed(q, k, v, *packing, options)
    else:
        out, lse = _attend_dense(q, k, v, options)
        if pattern.averages_empty_rows:
            out = _with_empty_rows_averaged(out, lse, v)
    return out[..., : value.shape[-1]].contiguous().unflatten(0, (batch, q_len)), None


def wants_weights(module: torch.nn.Module, kwargs: dict[str, Any]) -> bool:
    """Whether the call asks for attention weights, or says nothing and the config does."""
    asked = kwargs.get("output_attentions")
    return getattr(getattr(module, "config", None), "output_attentions", False) if asked is None else asked


def _flag_options(
    module: torch.nn.Module, is_causal: bool | None, window: int | tuple[int, int] | None
) -> ops.Options:
    """A layer's flags are written for flash-attn. Eager attention ignores them, and goes by the mask."""
    if isinstance(window, int):  # a size that counts the row's own position
        window = (window - 1, window - 1)
    left, right = window or (-1, -1)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return ops.make_options(causal=causal, window_left=left, window_right=right)


def _tokens_first(states: Tensor) -> Tensor:
    device = states.device.type
    if torch.is_autocast_enabled(device):  # rotary embedding leaves q and k in fp32
        states = states.to(torch.get_autocast_dtype(device))
    return states.transpose(1, 2)


def _attend_dense(q: Tensor, k: Tensor, v: Tensor, options: ops.Options) -> tuple[Tensor, Tensor]:
    """Each request's keys are one page, so a dense cache is read where it lies."""
    batch, q_len, kv_len = len(q), q.shape[1], k.shape[1]
    cu_seqlens_q, table = uniform_cu_seqlens(batch, q_len, q.device), dense_page_table(batch, q.device)
    options = options | ops.make_options(
        seqlens_k=table.new_full((batch,), kv_len), max_seqlen_q=q_len, max_seqlen_k=kv_len
    )
    return ops.batch_prefill(q.flatten(0, 1), k, v, cu_seqlens_q, table[:, None], **options)


def _with_empty_rows_averaged(out: Tensor, lse: Tensor, v: Tensor) -> Tensor:
    """The op gives 0 for a row that sees no key. In eager attention the mask swallows all of its scores."""
    batch, _, kv_heads, size = v.shape
    groups = (batch, len(out) // batch, kv_heads, -1)
    is_empty = lse.T.isneginf().reshape(*groups, 1)
    return torch.where(is_empty, v.mean(1)[:, None, :, None], out.view(*groups, size)).view_as(out)


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: ops.Options
) -> Tensor:
    """Requests lie end to end; each key is one page."""
    q, k, v = (states.flatten(0, 1) for states in (q, k, v))
    table = dense_page_table(len(k), k.device)
    return ops.batch_prefill(
        q, k, v, cu_seqlens_q, table, **options | ops.make_options(kv_indptr=cu_seqlens_k)
    )[0]

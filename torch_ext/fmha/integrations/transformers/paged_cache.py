"""Reads `generate_batch`'s paged cache in place.

The stock `PagedAttentionCache.update` gathers every request's keys and values into a new tensor, in each
layer and step. For our models it only hands the pool to the attention function, which writes and reads it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache, continuous_api, initialization
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.cache_allocators import (
    FullAttentionCacheAllocator,
    SlidingAttentionCacheAllocator,
)
from transformers.utils.generic import is_flash_attention_requested

from fmha import ops
from fmha._utils.varlen import dense_page_table

KEYWORD = "fmha_cache"
# The attribute in which new keys note the layer that cached them.
_CACHED_BY = "fmha_cached_by"
# The attribute in which a cache notes that a layer has updated it.
_UPDATED = "fmha_updated"
_CHANGED_AFTER_CACHING = (
    "fmha does not support generate_batch for a model that changes K or V after caching them"
)


@dataclass
class LayerCache:
    """One layer's pool of one-token pages, and this step's slots in it."""

    new_key: Tensor
    new_value: Tensor
    k_pool: Tensor
    v_pool: Tensor
    read_slots: Tensor  # empty if no request has earlier keys
    write_slots: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    hints: ops.Options
    window: int | None  # the size of the ring in which a sliding layer keeps its keys

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: ops.Options) -> Tensor:
        if key is not self.new_key or value is not self.new_value:
            raise NotImplementedError(_CHANGED_AFTER_CACHING)
        q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
        options = options | self.hints
        if self.window is not None:
            options["window_left"] = self.window - 1  # not every model passes its window on
            out = self._attend_ring(q, k, v, options)
            ops.append_kv(k, v, self.k_pool, self.v_pool, self.write_slots)
            return out
        ops.append_kv(k, v, self.k_pool, self.v_pool, self.write_slots)
        table = self.read_slots if len(self.read_slots) else self.write_slots
        options["kv_indptr"] = self.cu_seqlens_k
        return ops.batch_prefill(q, self.k_pool, self.v_pool, self.cu_seqlens_q, table, **options)[0]

    def _attend_ring(self, q: Tensor, k: Tensor, v: Tensor, options: ops.Options) -> Tensor:
        """A sliding layer's new keys will overwrite ones still needed, so old and new are read apart."""
        cu_seqlens_q = self.cu_seqlens_q
        options["kv_indptr"] = cu_seqlens_q
        new = ops.batch_prefill(q, k, v, cu_seqlens_q, dense_page_table(len(k), k.device), **options)
        if not len(self.read_slots):
            return new[0]
        # Each request's read slots end with one placeholder for each new key.
        old_lens = self.cu_seqlens_k.diff() - cu_seqlens_q.diff()
        options |= ops.make_options(
            kv_indptr=self.cu_seqlens_k, seqlens_k=old_lens, q_offsets=old_lens, sink_logits=None
        )
        old = ops.batch_prefill(q, self.k_pool, self.v_pool, cu_seqlens_q, self.read_slots, **options)
        outs, lses = zip(new, old, strict=True)
        return ops.merge_states(torch.stack(outs), torch.stack(lses))[0]


def attend_step(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, options: ops.Options, kwargs: dict[str, Any]
) -> tuple[Tensor | None, Tensor, Tensor]:
    """A layer's result, or else None and the K and V that the stock cache has gathered for it."""
    if is_left_to_attention(kwargs):
        key, value = update_in_attention(layer, key, value, kwargs)
    if (cache := kwargs.get(KEYWORD)) is not None:
        return cache.attend(query, key, value, options)[None], key, value
    if isinstance(kwargs.get("cu_seq_lens_k"), dict):  # caching would have picked this layer's entry
        raise NotImplementedError(
            "fmha does not support generate_batch for a layer that reads another's keys"
        )
    return None, key, value


def is_left_to_attention(kwargs: dict[str, Any]) -> bool:
    """Before transformers 5.24 a model does not update the paged cache, but passes it on."""
    return isinstance(kwargs.get("cache"), PagedAttentionCache)


@torch.compiler.disable
def update_in_attention(
    layer: Any, key: Tensor, value: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    if getattr(key, _CACHED_BY, None) == layer.layer_idx:  # a second V would overwrite the first
        raise NotImplementedError(_CHANGED_AFTER_CACHING)
    setattr(key, _CACHED_BY, layer.layer_idx)
    return kwargs["cache"].update(key, value, layer.layer_idx, kwargs)


def require_update(model: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    """After a step. Layers that drop the cache would attend to this step's tokens alone, in silence."""
    if is_left_to_attention(kwargs) and not hasattr(kwargs["cache"], _UPDATED):
        raise NotImplementedError(
            f"fmha does not support generate_batch for {type(model).__name__}: "
            "it does not pass the cache on to its attention"
        )


def pass_lengths_to(implementation: str) -> None:
    """`generate_batch` takes a name that it does not know only if that contains "flash".

    Only its own modules are told that ours does. A model must not be, or it would thin out its masks.
    """

    def takes_lengths(
        config: Any = None, requested_attention_implementation: str | None = None, version: Any = None
    ) -> bool:
        name = requested_attention_implementation if config is None else config._attn_implementation
        if name == implementation:
            return version is None
        return is_flash_attention_requested(config, requested_attention_implementation, version)

    for module in (cache, continuous_api, initialization):
        if hasattr(module, "is_flash_attention_requested"):
            module.is_flash_attention_requested = takes_lengths  # type: ignore[attr-defined]


def defer_updates_for(implementation: str) -> None:
    """Wraps `PagedAttentionCache.update`. Models with another attention keep the stock behaviour."""
    stock_update = PagedAttentionCache.update

    @torch.compiler.disable
    def update(
        self: PagedAttentionCache,
        key_states: Tensor,
        value_states: Tensor,
        layer_idx: int,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Tensor]:
        setattr(self, _UPDATED, True)
        allocator = self.layer_to_allocator[layer_idx]
        # The other kind holds MLA latents, which the model must gather to expand them.
        holds_heads = type(allocator) in (FullAttentionCacheAllocator, SlidingAttentionCacheAllocator)
        if self.config._attn_implementation != implementation or not holds_heads:
            return stock_update(self, key_states, value_states, layer_idx, kwargs)
        k_pool, v_pool = allocator._kv_token_views[layer_idx]  # type: ignore[attr-defined]
        if (key_states.shape[-1], value_states.shape[-1]) != (k_pool.shape[-1], v_pool.shape[-1]):
            raise NotImplementedError(
                "fmha does not support generate_batch with head sizes other than its pool's; "
                "MLA needs transformers 5.25"
            )
        kwargs[KEYWORD] = LayerCache(
            new_key=key_states,
            new_value=value_states,
            k_pool=k_pool[: len(v_pool)],  # both views run to the end of one buffer, and V starts later
            v_pool=v_pool,
            read_slots=kwargs["read_index"][allocator.index],
            write_slots=kwargs["write_index"][allocator.index],
            cu_seqlens_q=kwargs["cu_seq_lens_q"],
            cu_seqlens_k=kwargs["cu_seq_lens_k"][allocator.layer_type],
            hints=ops.make_options(
                max_seqlen_q=kwargs["max_length_q"], max_seqlen_k=kwargs["max_length_k"][allocator.layer_type]
            ),
            window=allocator.sliding_window
            if isinstance(allocator, SlidingAttentionCacheAllocator)
            else None,
        )
        return key_states, value_states

    PagedAttentionCache.update = update  # type: ignore[method-assign]

"""One layer of plain attention: decoder, encoder or cross."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from fmha import formats, ops
from fmha._utils.errors import refuse
from fmha._utils.varlen import dense_page_table

from . import caches
from .context_parallel import ShardedContext
from .metadata import FmhaMetadata

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class FmhaImpl(AttentionImpl):
    supports_dcp = True
    can_return_lse_for_decode = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | Tensor | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        known = *caches.PLAIN, *caches.FP8, *caches.SCALED
        refuse(**{f"kv_cache_dtype {kv_cache_dtype}": kv_cache_dtype not in known})
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.attn_type, self.kv_cache_dtype = float(scale), attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        for weights in (sinks, alibi_slopes):
            if isinstance(weights, torch.nn.Parameter):
                # The op reads fp32. A copy would cost a kernel in every call, or miss a trainer's updates.
                weights.data = weights.data.float()
        self.sinks, self.alibi_slopes = sinks, alibi_slopes
        self._views: caches.Remembered[list[formats.Views]] = caches.Remembered()
        self._slopes: Tensor | None = None
        reach = -1 if sliding_window is None else sliding_window - 1  # vLLM counts the row's own position
        self.sliding_window = (reach, reach)
        self.logits_soft_cap = logits_soft_cap or 0.0
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        if self.dcp_world_size > 1 and attn_type not in _WITHOUT_CACHE:
            # A rank's keys are not at their own positions, and the new keys must be at hand.
            unshardable = {
                "a sliding window": sliding_window is not None,
                "ALiBi": alibi_slopes is not None,
                "cross attention": attn_type == AttentionType.ENCODER_DECODER,
                "a shared KV cache": kv_sharing_target_layer_name is not None,
            }
            refuse(**{f"{name} with decode context parallelism": has for name, has in unshardable.items()})
            self._sharded_context = ShardedContext()

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _WITHOUT_CACHE or kv_cache.numel() == 0:
            return
        rows = len(slot_mapping)  # key and value may be padded further
        k, v = self._views.get(kv_cache, self._view_cache, layer.head_size_v)
        if self.kv_cache_dtype in caches.SCALED:
            scales = (layer._k_scale, layer._v_scale) if self.kv_cache_dtype == caches.NVFP4 else ()
            formats.write(key[:rows], value[:rows], k, v, slot_mapping, *scales)
        else:
            descales: Any = self._descales(layer, k, v)
            ops.append_kv(key[:rows], value[:rows], k.cache, v.cache, slot_mapping, **descales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FmhaMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        refuse(output_scale=output_scale is not None, output_block_scale=output_block_scale is not None)
        if self.alibi_slopes is not None and self._slopes is None:
            # Not sooner: vLLM's deepest sleep discards what was allocated while the model was built.
            self._slopes = torch.as_tensor(self.alibi_slopes, device=query.device)
        step = attn_metadata
        if step is None:  # vLLM is measuring memory
            return output.zero_()
        options = self._options(layer, query, step)
        if self.attn_type in _WITHOUT_CACHE:
            k, v, table = key, value, dense_page_table(len(key), key.device)
            options |= ops.Options(kv_indptr=step.query_start_loc, causal=False)
        else:
            views = self._views.get(kv_cache, self._view_cache, layer.head_size_v)
            k, v, stored = views[0].cache, views[1].cache, self._descales(layer, *views)
            if self.kv_cache_dtype == caches.NVFP4:  # which also has one scale for all of K, and one for V
                q_scale = caches.q_descale(layer, query)
                stored["q_descale"] = layer._k_scale if q_scale is None else q_scale * layer._k_scale
                stored["out_scale"] = layer._v_scale
            if step.local_context_lens is not None:
                out = self._sharded_context.attend(query, (key, value), (k, v), step, options, stored)
                return output.copy_(out)
            table = step.block_table
            options |= stored | ops.Options(seqlens_k=step.seq_lens)
        # Graph padding needs no care: rows that no request owns, and requests without keys, give zeros.
        ops.batch_prefill_out(query, k, v, step.query_start_loc, table, output, **options)
        return output

    def _options(self, layer: Any, query: Tensor, step: FmhaMetadata) -> ops.Options:
        return ops.Options(
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_seq_len,
            softmax_scale=self.scale,
            q_descale=caches.q_descale(layer, query),
            causal=step.causal,
            window_left=self.sliding_window[0],
            window_right=self.sliding_window[1],
            sink_logits=self.sinks,
            logits_soft_cap=self.logits_soft_cap,
            alibi_slopes=self._slopes,
            batch_invariant=self.batch_invariant,
            key_spans=self._key_spans(layer, len(query), step),
        )

    def _key_spans(self, layer: Any, rows: int, step: FmhaMetadata) -> Tensor | None:
        spans = step.mm_prefix_query_range_tensor
        if spans is None or not layer.use_mm_prefix:  # Gemma 4's full layers stay causal
            return None
        if layer.mm_prefix_clamp_sliding_window:
            spans = step.spans_by_window.get(layer.sliding_window, spans)
        return spans[:rows]

    def _descales(self, layer: Any, k: formats.Views, v: formats.Views) -> ops.Options:
        if self.kv_cache_dtype in caches.FP8:
            return ops.Options(k_descale=layer._k_scale, v_descale=layer._v_scale)
        return formats.options(k, v) if self.kv_cache_dtype in caches.SCALED else ops.Options()

    def _view_cache(self, kv_cache: Tensor, v_size: int) -> list[formats.Views]:
        """K and V in vLLM's `[P, Hk, S, n]`, where each token has its K and then its V."""
        name, sizes, both = self.kv_cache_dtype, (self.head_size, v_size), kv_cache.transpose(1, 2)
        if name in caches.SCALED:
            form, rows = (
                caches.scaled_format(name),
                both.split([caches.row_bytes(name, n) for n in sizes], -1),
            )
            return [form.views(row[..., : form.token_bytes(n)]) for row, n in zip(rows, sizes, strict=True)]
        return [caches.unscaled_views(part, name) for part in both.split(sizes, -1)]

"""SGLang's pools with descales for groups of channels, which we write and read in place."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.plugins.hook_registry import HookType
from torch import Tensor

from fmha import formats, ops
from fmha._utils.errors import refuse

from . import NAME
from .patches import hook, swapped

# For the sizes of the groups, the pools' own shapes count: SGLang's MX variant of FP4 has groups of 16.
_FP4_RECIPES = {"nvfp4": "nvfp4", "fp4_e4m3_block16": "nvfp4", "fp4_mx_block16": "mxfp4"}


def pages_of(buffer: Tensor, page_size: int) -> Tensor:
    """A `[P, S, Hk, D]` view of a pool's `[slots, Hk, D]` or `[P, Hk, S, D]`."""
    if buffer.dim() == 4:
        return buffer.transpose(1, 2)
    return buffer[: len(buffer) // page_size * page_size].unflatten(0, (-1, page_size))


@dataclass
class QuantizedCache:
    """One layer's part of a pool."""

    k: formats.Views
    v: formats.Views
    v_is_in_k: bool = False
    has_global_descales: bool = False

    @classmethod
    def of(cls, pool: Any, layer_id: int, page_size: int) -> "QuantizedCache | None":
        """None for a pool of plain values."""
        index = layer_id - pool.start_layer

        def views(name: str, values: list[Tensor], descales: list[Tensor]) -> formats.Views:
            form, rows = formats.get(name), values[index]
            groups = descales[index].view(*rows.shape[:2], -1).view(form.descale_dtype)
            return formats.Views(pages_of(rows.view(form.dtype), page_size), pages_of(groups, page_size))

        if isinstance(pool, pools.MLATokenToKVPool):
            if isinstance(pool, pools.MLATokenToKVPoolFP4):  # whichever recipe was asked for
                k = views("mxfp4", pool.kv_buffer, pool.kv_scale_buffer)
            elif pool.dsa_kv_cache_store_fp8:
                k = formats.get("fp8_ds_mla").views(pages_of(pool.kv_buffer[index], page_size))
            else:
                return None
            return cls(k, k.first(pool.kv_lora_rank), v_is_in_k=True)
        if isinstance(pool, pools.MHATokenToKVPoolMXFP8):
            name = "mxfp8"
        elif pool.is_quantized_kv_cache:
            name = _FP4_RECIPES[pool.quant_method.name]
        else:
            return None
        k, v = (
            views(name, pool.k_buffer, pool.k_scale_buffer),
            views(name, pool.v_buffer, pool.v_scale_buffer),
        )
        return cls(k, v, has_global_descales=pool.quant_method.needs_global_scale())

    def write(self, layer: RadixAttention, k: Tensor, v: Tensor, slots: Tensor) -> None:
        if self.v_is_in_k:
            ops.quantize_kv(k, self.k.cache, self.k.descale, slots, tail=self.k.tail)
        else:
            scales = (layer.k_scale, layer.v_scale) if self.has_global_descales else ()
            formats.write(k, v, self.k, self.v, slots, *scales)

    def options(self, layer: RadixAttention) -> ops.Options:
        options = formats.options(self.k, self.v)
        if self.has_global_descales:
            options |= ops.Options(q_descale=layer.k_scale, out_scale=layer.v_scale)
        return options


def check_pool(pool: Any) -> None:
    """Before the first batch, for pools that a model or a platform chooses by itself."""
    if type(pool) in (pools.MLATokenToKVPool, pools.MLATokenToKVPoolFP4, pools.DSATokenToKVPool):
        return
    is_known = isinstance(pool, pools.MHATokenToKVPool) and not isinstance(pool, pools.MHATokenToKVPoolFP4)
    refuse(**{f"the KV pool {type(pool).__name__}": not is_known})
    recipe = pool.quant_method.name
    refuse(
        **{
            f"the cache recipe {recipe}": pool.is_quantized_kv_cache and recipe not in _FP4_RECIPES,
            "permuted descales": getattr(pool, "mxfp8_sf_interleaved", False)
            or getattr(pool, "native_k_scale_buffer", None),
            f"kv_cache_layout {pool.kv_cache_layout}": pool.kv_cache_layout not in ("nhd", "hnd"),
        }
    )


@functools.cache
def admit_block_scaled_pools() -> None:
    from sglang.srt.layers.quantization import fp4_kv_cache_quant_method as recipes

    ours, packed = (
        recipes.KVCacheBackendMatcher(frozenset({NAME})),
        recipes.KVCacheAttentionAccessKind.NATIVE_FP4,
    )
    recipes.KV_CACHE_ATTENTION_ACCESS_REGISTRY["nvfp4"] += tuple(
        recipes.KVCacheAttentionAccess(phase, packed, ours, torch.uint8)
        for phase in recipes.KVCacheAttentionPhase
    )
    # On a B200 it would permute the descales for TensorRT-LLM's kernels.
    recipes.KV_CACHE_QUANT_REGISTRY["nvfp4"] = functools.partial(
        recipes.NVFP4KVCacheMethod, native_scale_layout=False
    )
    # SGLang's test of the dtype is false on any device but NVIDIA's, and it would then allocate no descales.
    target = "sglang.srt.utils.device.is_float4_e2m1fn_x2"
    hook(target, lambda dtype: dtype == torch.float4_e2m1fn_x2, HookType.REPLACE)
    # On ROCm, RoPE kernels would write plain values into the pool.
    target = "sglang.srt.layers.attention.fused_set_kv_buffer.enable_fused_set_kv_buffer"
    hook(target, lambda forward_batch: False, HookType.REPLACE)


@functools.cache
def admit_fp8_on_a_cpu() -> None:
    hook("sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.configure", _configure_as_on_a_gpu)


def _configure_as_on_a_gpu(configure: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """That module asks for the platform's kind only to keep FP8 to its own AMX kernels."""
    from sglang.srt.mem_cache import kv_cache_configurator as module

    platform = copy.copy(module.current_platform)
    platform.is_cpu = lambda: False
    with swapped(module, current_platform=platform):
        return configure(*args, **options)

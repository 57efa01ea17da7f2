"""FlashInfer's NVFP4 caches: uint8 tensors of two channels a byte, and E4M3 descales beside them."""

import torch
from torch import Tensor

from fmha import formats
from fmha._core.dtypes import E4M3, FP4

_GROUP_SIZE = formats.get("nvfp4").group_size


def is_nvfp4(dtype: torch.dtype) -> bool:
    return dtype in (torch.uint8, FP4)


def views(caches: tuple[Tensor, Tensor], descales: tuple[Tensor, Tensor] | None) -> list[formats.Views]:
    """Of K and V, whose tensors are all `[P, S, Hk, n]`."""
    if descales is None:
        raise ValueError("fmha: a uint8 cache is NVFP4, and needs kv_cache_sf")
    for cache, descale in zip(caches, descales, strict=True):
        if not is_nvfp4(cache.dtype) or descale.dtype not in (E4M3, torch.uint8):
            raise ValueError(
                "fmha: an NVFP4 cache must be uint8, and kv_cache_sf float8_e4m3fn or uint8, "
                f"got {cache.dtype} and {descale.dtype}"
            )
        if 2 * cache.shape[-1] / descale.shape[-1] != _GROUP_SIZE:
            raise ValueError(
                f"fmha: kv_cache_sf must have an entry for each {_GROUP_SIZE} channels, "
                f"got {descale.shape[-1]} for {2 * cache.shape[-1]}"
            )
    return [formats.Views(x.view(FP4), y.view(E4M3)) for x, y in zip(caches, descales, strict=True)]

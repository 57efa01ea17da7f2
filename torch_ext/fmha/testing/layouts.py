"""The ways in which engines lay out a paged cache."""

import torch
from torch import Tensor

from fmha import formats
from fmha._core.dtypes import FP4
from fmha._utils.conversions import as_bits

LAYOUTS = ("nhd", "hnd", "fused", "interleaved", "flat", "vectorized")


def arrange_caches(k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Dense `[P, S, Hk, D]` pools, rearranged into one of `LAYOUTS` and shaped as the op takes them."""
    page_size, kv_heads, head_dim = k.shape[1:]
    if k.dtype == FP4:  # few ops take it
        k, v = arrange_caches(as_bits(k), as_bits(v), layout)
        return k.view(FP4), v.view(FP4)
    if layout == "nhd":
        return k, v
    if layout == "hnd":
        return _dense(k.transpose(1, 2)).transpose(1, 2), _dense(v.transpose(1, 2)).transpose(1, 2)
    if layout == "fused":  # each page holds its K, then its V: [P, 2, S, Hk, D] when the sizes are equal
        halves = torch.cat([k.flatten(1), v.flatten(1)], dim=1).tensor_split([k.shape[1:].numel()], dim=1)
        return halves[0].unflatten(1, k.shape[1:]), halves[1].unflatten(1, v.shape[1:])
    if layout == "interleaved":  # [P, Hk, S, D + Dv]
        both = _dense(torch.cat([k, v], dim=3).transpose(1, 2)).transpose(1, 2)
        return both[..., :head_dim], both[..., head_dim:]
    if layout == "flat":
        if page_size != 1:
            raise ValueError(f"layout 'flat' needs page_size 1, not {page_size}")
        return k[:, 0], v[:, 0]
    if layout == "vectorized":
        x = 16 // k.element_size()
        if page_size % x or head_dim % x:
            raise ValueError(f"layout 'vectorized' needs {x} to divide page_size and head_dim")
        k = k.reshape(len(k), page_size, kv_heads, head_dim // x, x).permute(0, 2, 3, 1, 4)
        v = v.reshape(len(v), page_size // x, x, kv_heads, v.shape[3]).permute(0, 3, 1, 4, 2)
        return _dense(k), _dense(v)
    raise ValueError(f"layout is {layout!r}; accepted: {', '.join(LAYOUTS)}")


def arrange_in_pools(sides: list[formats.Views], name: str, layout: str) -> list[formats.Views]:
    """Copies K, and V if it is given, into pools of a format that have one of the first four `LAYOUTS`."""
    if layout not in LAYOUTS[:4]:
        raise ValueError(f"layout is {layout!r}; accepted with a cache_format: {', '.join(LAYOUTS[:4])}")
    form = formats.get(name)
    pages, page_size, heads, _ = sides[0].cache.shape
    pools = [form.allocate(pages, page_size, heads, side.head_size) for side in sides]
    if layout != "nhd":
        pools = list(arrange_caches(pools[0], pools[1] if sides[1:] else pools[0][..., :0], layout))
    arranged = []
    for pool in pools[: len(sides)]:
        pool.fill_(0xFF)  # NaN, in the padding
        arranged.append(form.views(pool))
    for side, views in zip(sides, arranged, strict=True):
        for source, view in zip(side, views, strict=True):
            if source is not None and view is not None:
                as_bits(view).copy_(as_bits(source))
    return arranged


def _dense(x: Tensor) -> Tensor:
    # `contiguous` would keep odd strides on dimensions of size 1.
    return x.clone(memory_format=torch.contiguous_format)

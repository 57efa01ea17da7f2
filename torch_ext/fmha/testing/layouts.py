"""The ways in which engines lay out a paged cache."""

import torch
from torch import Tensor

LAYOUTS = ("nhd", "hnd", "fused", "interleaved", "flat", "vectorized")


def arrange_caches(k: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Dense `[P, S, Hk, D]` pools, rearranged into one of `LAYOUTS` and shaped as the op takes them."""
    page_size, kv_heads, head_dim = k.shape[1:]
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


def _dense(x: Tensor) -> Tensor:
    # `contiguous` would keep odd strides on dimensions of size 1.
    return x.clone(memory_format=torch.contiguous_format)

"""The copies that flash-attn and aiter make of tensors that their kernels cannot read, as ours cannot."""

import torch
from torch import Tensor

_HEAD_SIZE_STEP = 8


def with_unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def with_padded_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q and dense K and V as the op takes them. Zero channels change no score, but the default scale."""
    if q.shape[-1] != k.shape[-1]:  # padding could hide it from the op
        raise ValueError(f"fmha: q has the head size {q.shape[-1]}, but k has {k.shape[-1]}")
    return _padded(q), _padded(k), _padded(v)


def _padded(x: Tensor) -> Tensor:
    missing = -x.shape[-1] % _HEAD_SIZE_STEP
    return with_unit_stride(torch.nn.functional.pad(x, (0, missing)) if missing else x)

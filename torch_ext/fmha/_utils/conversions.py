"""Conversions to and from the quantized dtypes, in plain PyTorch."""

import torch
from torch import Tensor

from fmha._core.dtypes import E8M0, FP4

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_SIGN = 8


def as_bits(x: Tensor) -> Tensor:
    """Not every device can index or copy the one-byte dtypes, but all can do so with bytes."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


def largest_value(dtype: torch.dtype) -> float:
    return _FP4_MAGNITUDES[-1] if dtype == FP4 else 127.0 if dtype == torch.int8 else torch.finfo(dtype).max


def decode(x: Tensor) -> Tensor:
    """`x` in float64, with an element for each channel."""
    if x.dtype == E8M0:
        return (as_bits(x).double() - 127).exp2().masked_fill(as_bits(x) == 255, torch.nan)
    if x.dtype != FP4:
        return x.double()
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float64, device=x.device)
    codes = torch.stack([as_bits(x) & 15, as_bits(x) >> 4], -1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to nearest even, and saturates. int8 and FP4 have no NaN, and hold 0 for it."""
    limit = largest_value(dtype)
    values = values.float().clamp(-limit, limit)
    if dtype == torch.int8:
        return values.nan_to_num(0.0).round().to(dtype)
    if dtype != FP4:
        return values.to(dtype)
    values = values.nan_to_num(0.0)
    size = values.abs()
    # The codes are evenly spaced up to 2, from there to 4, and from there to 6.
    codes = torch.where(
        size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    )
    codes = codes.to(torch.uint8) + _FP4_SIGN * values.signbit().to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(FP4)


def descaled(values: Tensor, descales: Tensor) -> Tensor:
    """`[..., n]` times `[..., G]`, which has an entry for each of G equal groups of channels."""
    groups = descales.shape[-1]
    return (values.unflatten(-1, (groups, values.shape[-1] // groups)) * descales[..., None]).flatten(-2)


def dequantize(cache: Tensor, descale: Tensor, tail: Tensor | None = None) -> Tensor:
    """What a linear cache with a descale `[P, S, Hk, G]` holds, as float64 `[P, S, Hk, D]`."""
    values = descaled(decode(with_tokens(cache)), decode(descale))
    return values if tail is None else torch.cat([values, with_tokens(tail).double()], -1)


def with_tokens(pool: Tensor) -> Tensor:
    return pool[:, None] if pool.dim() == 3 else pool

"""The reference for `quantize_kv`."""

import torch
from torch import Tensor

from fmha._core.dtypes import E4M3, E8M0, value_size
from fmha._utils.conversions import as_bits, decode, encode, largest_value, with_tokens


def reference_quantize_kv(
    x: Tensor,
    cache: Tensor,
    descale: Tensor,
    slots: Tensor,
    *,
    tail: Tensor | None = None,
    global_descale: Tensor | float | None = None,
    v: Tensor | None = None,
    v_cache: Tensor | None = None,
    v_descale: Tensor | None = None,
    v_tail: Tensor | None = None,
    v_global_descale: Tensor | float | None = None,
) -> None:
    """`fmha.quantize_kv`. It divides in fp32, as the op does, so the two write the same values."""
    if v is not None:
        if v_cache is None or v_descale is None:
            raise ValueError("writing V needs v, v_cache and v_descale")
        reference_quantize_kv(v, v_cache, v_descale, slots, tail=v_tail, global_descale=v_global_descale)
    pages, page_size, _, groups = descale.shape
    if ((slots < -1) | (slots >= pages * page_size)).any():
        raise ValueError(f"slots holds an entry that is neither -1 nor in {pages} pages of {page_size}")
    x, slots, channels = x[slots >= 0], slots[slots >= 0].long(), value_size(cache)
    values = x[..., :channels].float()
    if global_descale is not None:
        divisor = torch.as_tensor(global_descale, dtype=torch.float32, device=x.device)
        values = _divided(values, divisor.reshape(-1, 1))
    values = values.unflatten(-1, (groups, channels // groups))
    scales = _rounded_up(values.abs().amax(-1).double() / largest_value(cache.dtype), descale.dtype)
    quotients = _divided(values, decode(scales).float()[..., None]).flatten(-2)
    written = [(cache, encode(quotients, cache.dtype)), (descale, scales)]
    if tail is not None:
        written += [
            (tail, x[..., channels:] if x.dtype == tail.dtype else encode(x[..., channels:], tail.dtype))
        ]
    for pool, rows in written:
        as_bits(with_tokens(pool))[slots // page_size, slots % page_size] = as_bits(rows)


def _divided(values: Tensor, divisors: Tensor) -> Tensor:
    return torch.where((values == 0) & (divisors == 0), 0.0, values / divisors)


def _rounded_up(wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """The least descale that is no smaller, or else the largest; NaN for one that is not finite."""
    if dtype == torch.float32:
        nearest = wanted.float()
        above = nearest.nextafter(torch.full_like(nearest, torch.inf))
        return torch.where(nearest < wanted, above, nearest).masked_fill(~wanted.isfinite(), torch.nan)
    nan_code = {E4M3: 127, E8M0: 255}[dtype]
    held = decode(torch.arange(nan_code, dtype=torch.uint8, device=wanted.device).view(dtype))
    codes = torch.searchsorted(held, wanted.contiguous()).clamp(max=nan_code - 1)
    return codes.masked_fill(~wanted.isfinite(), nan_code).to(torch.uint8).view(dtype)

"""The mask that a model builds once for each forward pass, and what it means to the op."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from fmha import ops

# Set on a full mask that hides at least what the layer's `causal` and window do. With it the kernel skips
# those tiles; without it the result is the same.
_REFINES_FLAGS = "fmha_refines_flags"


def make_mask(**request: Any) -> Tensor | None:
    """The padding (`[B, keys]` or None) if a layer's `causal` says the rest, else `[B, 1, rows, keys]`."""
    padding, q_offset = request.get("attention_mask"), request.get("q_offset", 0)
    window, end = request.get("local_size"), request.get("kv_offset", 0) + request["kv_length"]
    # A static cache has unused slots after the rows, and keeps its offset on the device.
    rows_are_last = isinstance(q_offset, int) and q_offset + request["q_length"] == end
    causal = request.get("allow_is_causal_skip") and rows_are_last
    bidirectional = request.get("allow_is_bidirectional_skip") and (rows_are_last or window is None)
    # Some models (Qwen2-MoE, PhiMoE) tell their window only to the mask, so the mask must hold it.
    window_matters = window is not None and request["kv_length"] > window
    if (causal or bidirectional) and not window_matters and (padding is None or padding.shape[-1] == end):
        return padding
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask = sdpa_mask(**request)
    assert mask is not None
    mask = mask.contiguous()  # once, not in every layer
    setattr(mask, _REFINES_FLAGS, bool(causal or bidirectional))
    return mask


def mask_options(
    mask: Tensor, packing: tuple[Tensor, Tensor] | None, batch: int, q_len: int, kv_len: int
) -> ops.Options:
    """The options for `mask`, and for `packing`: the offsets of the rows and keys of packed prompts."""
    options = ops.Options()
    if mask.dim() == 2:
        mask = mask[:, None, None, -kv_len:].bool()
    elif mask.dim() == 4 and mask.shape[1] == 1 and mask.dtype == torch.bool:
        if not getattr(mask, _REFINES_FLAGS, False):
            options = ops.Options(causal=False, window_left=-1, window_right=-1)
    else:
        raise NotImplementedError(
            f"fmha does not support an attention_mask of {mask.dtype} {list(mask.shape)}; "
            "accepted: [B, keys], or bool [B, 1, rows, keys]"
        )
    if packing is not None:
        rows, keys = _owners(packing[0], batch, q_len), _owners(packing[1], batch, kv_len)
        mask = mask & (rows[:, None, :, None] == keys[:, None, None, :])
    options["custom_mask"] = mask.expand(batch, 1, q_len, kv_len).contiguous().view(-1)
    options["mask_indptr"] = torch.arange(batch + 1, device=mask.device) * (q_len * kv_len)
    return options


def _owners(offsets: Tensor, batch: int, length: int) -> Tensor:
    """`[batch, length]`: which packed prompt each token is part of."""
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    return torch.searchsorted(offsets, tokens, right=True)

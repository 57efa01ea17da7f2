"""The mask that a model builds once for each forward pass, and what it means to the op."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from fmha import ops


def make_mask(**request: Any) -> Tensor | None:
    """The padding (`[B, keys]` or None) if `causal` and a window say the rest, else `[B, 1, rows, keys]`."""
    padding, q_offset = request.get("attention_mask"), request.get("q_offset", 0)
    end = request.get("kv_offset", 0) + request["kv_length"]
    # A static cache has unused slots after the rows, and keeps its offset on the device.
    rows_are_last = isinstance(q_offset, int) and q_offset + request["q_length"] == end
    causal = request.get("allow_is_causal_skip") and rows_are_last
    bidirectional = request.get("allow_is_bidirectional_skip") and (
        rows_are_last or request.get("local_size") is None
    )
    if (causal or bidirectional) and (padding is None or padding.shape[-1] == end):
        return padding
    request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**request)


def mask_options(mask: Tensor | None, batch: int, q_len: int, kv_len: int) -> ops.Options:
    """What a mask changes in the options of a call on `batch` requests of equal lengths."""
    if mask is None:
        return {}
    options = ops.Options()
    if mask.dim() == 2:
        mask = mask[:, None, None, -kv_len:].bool()
    elif mask.dim() == 4 and mask.shape[1] == 1 and mask.dtype == torch.bool:
        options = ops.Options(causal=False, window_left=-1, window_right=-1)  # the mask says everything
    else:
        raise NotImplementedError(
            f"fmha does not support an attention_mask of {mask.dtype} {list(mask.shape)}; "
            "accepted: [B, keys], or bool [B, 1, rows, keys]"
        )
    options["custom_mask"] = mask.expand(batch, 1, q_len, kv_len).contiguous().view(-1)
    options["mask_indptr"] = torch.arange(batch + 1, device=mask.device) * (q_len * kv_len)
    return options

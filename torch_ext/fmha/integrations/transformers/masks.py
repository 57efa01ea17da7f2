"""The mask that a model builds once for each forward pass, and what it means to the op."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from fmha import ops
from fmha._utils.varlen import locate_rows

from . import additive_masks
from .lazy_mask import LazyMask, Pattern, lazy_mask


def make_mask(**request: Any) -> Tensor | None:
    """Eager attention's mask, from the arguments of transformers' `eager_mask`."""
    padding, q_offset = request.get("attention_mask"), request.get("q_offset", 0)
    rows, keys, window = request["q_length"], request["kv_length"], request.get("local_size")
    end = request.get("kv_offset", 0) + keys
    # Eager attention gets no mask for unpadded keys that are fewer than the window, however many the rows.
    may_skip = request.get("allow_is_bidirectional_skip") and (window is None or keys < window)
    if may_skip and padding is None:
        return None

    # A static cache has unused slots after the rows, and keeps its offset on the device.
    rows_are_last = isinstance(q_offset, int) and q_offset + rows == end
    function = request.get("mask_function", masking_utils.causal_mask_function)
    if function is masking_utils.bidirectional_mask_function:
        causal, bidirectional, window = False, True, None
    elif function is masking_utils.causal_mask_function:
        causal, bidirectional, window = rows_are_last, False, None
    else:
        # The skips are allowed only if the model has laid nothing over the window or chunk.
        is_local = window is not None and rows_are_last
        causal = bool(is_local and request.get("allow_is_causal_skip"))
        bidirectional = bool(is_local and request.get("allow_is_bidirectional_skip"))
    # A cache drops old keys, and a chunk's edge may lie among the few that it keeps.
    chunked = window is not None and window == getattr(request.get("config"), "attention_chunk_size", None)
    window_matters = window is not None and max(rows, end if chunked else keys) > window

    reach = -1
    if (causal or bidirectional) and not window_matters and (padding is None or padding.shape[-1] == end):
        visible = None if padding is None else padding[:, None, None, -keys:].bool()
    else:
        request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        visible = masking_utils.sdpa_mask(**request)
        assert visible is not None
        if may_skip and padding is not None:
            visible = visible | padding.all()
        elif window and window_matters and (causal or bidirectional):
            reach = window - causal  # only a causal window or chunk counts the row's own position
        visible = visible.bool().contiguous()  # once, not in every layer
    # A decoding step's token sees itself, so the step is spared a second pass over the values.
    is_decoding = rows == 1 and (causal or isinstance(q_offset, Tensor)) and not bidirectional
    pattern = Pattern(causal, reach, visible, averages_empty_rows=visible is not None and not is_decoding)
    shape = (request["batch_size"], 1, rows, keys)
    return lazy_mask(pattern, shape, request.get("dtype", torch.float32), request.get("device", "cpu"))


def read_mask(
    mask: Tensor, layer: torch.nn.Module, query: Tensor, kv_len: int, has_sinks: bool
) -> tuple[Pattern, Tensor]:
    """The pattern and the query with which the op gives eager attention's result for `mask`."""
    shape = [len(query), 1, query.shape[2], kv_len]
    _check_form(mask, shape)
    if isinstance(mask, LazyMask) and mask.dense is None and list(mask.shape[2:]) == shape[2:]:
        return mask.pattern, query
    if mask.is_floating_point():
        additive_masks.check_values(mask, layer)
        mask, query = additive_masks.as_boolean(mask, query, has_sinks)
    return Pattern(visible=mask), query


def _check_form(mask: Tensor, shape: list[int]) -> None:
    if mask.dim() != 4 or mask.shape[1] != 1 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise NotImplementedError(
            f"fmha does not support an attention_mask of {mask.dtype} {list(mask.shape)} in a layer; "
            "accepted: bool or float [B, 1, rows, keys]"
        )
    if any(size != 1 and size != full for size, full in zip(mask.shape, shape, strict=True)):
        raise ValueError(f"fmha: attention_mask is {list(mask.shape)}, which does not broadcast to {shape}")


def mask_options(
    pattern: Pattern, packing: tuple[Tensor, Tensor] | None, batch: int, q_len: int, kv_len: int
) -> ops.Options:
    """The options for `pattern`, and for `packing`: the offsets of the rows and keys of packed prompts."""
    causal, reach, visible, _ = pattern
    options = ops.make_options(causal=causal, window_left=reach, window_right=reach)
    if visible is None:
        return options
    if packing is not None:
        rows, keys = _sequence_ids(packing[0], batch, q_len), _sequence_ids(packing[1], batch, kv_len)
        visible = visible & (rows[:, None, :, None] == keys[:, None, None, :])
    options["custom_mask"] = visible.expand(batch, 1, q_len, kv_len).contiguous().view(-1)
    options["mask_indptr"] = torch.arange(batch + 1, device=visible.device) * (q_len * kv_len)
    return options


def _sequence_ids(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    """For each token of `[batch, length]`, the packed prompt to which it belongs, or -1 for padding."""
    request, _, valid = locate_rows(cu_seqlens, batch * length)
    return request.where(valid, -1).view(batch, length)

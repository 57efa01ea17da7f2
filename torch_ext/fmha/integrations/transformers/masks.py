"""The mask that a model builds once for each forward pass, and what it means to the op."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fmha import ops
from fmha._utils.errors import refuse
from fmha._utils.varlen import locate_rows

from . import padding as padded
from .dense_batch import Shape
from .lazy_mask import LazyMask, Pattern, computed, lazy_mask

_NO_MASK = Pattern({})


def make_mask(**request: Any) -> Tensor | None:
    """Eager attention's mask, from the arguments of transformers' `eager_mask`."""
    # For a model whose `forward` is called past its hooks.
    refuse(output_attentions=getattr(request.get("config"), "output_attentions", False))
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

    shape = (request["batch_size"], 1, rows, keys)
    # A decoding step's token sees itself, so the step is spared a second pass over the values.
    is_decoding = rows == 1 and (causal or isinstance(q_offset, Tensor)) and not bidirectional

    def masked(visible: Tensor, reach: int = -1) -> Pattern:
        """`visible` hides what lies beyond `reach` too, but this way the kernel need not look."""
        options = ops.make_options(causal=causal, window_left=reach, window_right=reach)
        visible = visible.bool()
        return Pattern(options | _hiding(visible, shape), visible, causal, not is_decoding)

    if (causal or bidirectional) and not window_matters and (padding is None or padding.shape[-1] == end):
        # A step that sees every key needs no mask, and making even a lazy one would show in a small model.
        if is_decoding and request.get("allow_is_causal_skip") and _is_known_to_be_full(padding):
            return None
        if padding is None:
            pattern = Pattern({"causal": causal}, causal=causal)
        else:
            real = padding[:, -keys:]
            lengths = (
                padded.pattern_of(real, rows, causal) if _may_become_lengths(real, shape, causal) else None
            )
            pattern = lengths or masked(real[:, None, None])
    else:
        request.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        visible = masking_utils.sdpa_mask(**request)
        assert visible is not None
        if may_skip and padding is not None:
            pattern = masked(visible | padding.all())
        elif window and window_matters and (causal or bidirectional):
            pattern = masked(visible, window - causal)  # only a causal one counts the row's own position
        else:
            pattern = masked(visible)
    return lazy_mask(pattern, shape, request.get("dtype", torch.float32), request.get("device", "cpu"))


def _can_be_read(padding: Tensor) -> bool:
    return not (is_tracing(padding) or padding.is_meta)


def _is_known_to_be_full(padding: Tensor | None) -> bool:
    return padding is None or (_can_be_read(padding) and bool(padding.all()))


def _may_become_lengths(padding: Tensor, shape: Shape, causal: bool) -> bool:
    batch, _, rows, keys = shape
    if causal and rows == 1 and padding.is_cpu:
        return False  # the kernel reads the padding in place, faster than Python could count it
    return len(padding) == batch and keys > 0 and _can_be_read(padding)


def read_mask(
    mask: Tensor | None,
    bias: Tensor | None,
    packing: tuple[Tensor, Tensor] | None,
    shape: Shape,
) -> Pattern:
    """The pattern with which the op gives eager attention's result for a layer's mask and position bias.

    `packing` has the offsets of the rows and keys of packed prompts. They become part of the pattern, unless
    it is empty otherwise.
    """
    batch, _, rows, keys = shape
    if mask is None:
        pattern = _NO_MASK
    elif type(mask) is LazyMask and mask.dense is None and mask.sizes == (batch, 1, rows, keys):
        pattern = mask.pattern
    elif _checked("attention_mask", mask, shape).dtype == torch.bool:
        pattern = Pattern(_hiding(mask, shape), mask)
    else:
        pattern, bias = _NO_MASK, computed(mask) if bias is None else bias + mask
    if packing is not None and (pattern.visible is not None or bias is not None):
        row_ids, key_ids = _sequence_ids(packing[0], batch, rows), _sequence_ids(packing[1], batch, keys)
        visible = row_ids[:, None, :, None] == key_ids[:, None, None, :]
        visible = visible if pattern.visible is None else visible & pattern.visible
        options = ops.make_options(causal=pattern.causal) | _hiding(visible, shape)
        pattern = pattern._replace(options=options, visible=visible)
    if bias is None:
        return pattern
    bias = _checked("position_bias", bias, shape)
    if (hiding := pattern.options.get("attn_mask")) is not None:
        bias = bias.where(hiding, -torch.inf)
    return pattern._replace(options=pattern.options | ops.make_options(attn_mask=bias))


def _checked(name: str, mask: Tensor, shape: Shape) -> Tensor:
    if mask.dim() != 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise NotImplementedError(
            f"fmha does not support {name} of {mask.dtype} {list(mask.shape)} in a layer; "
            "accepted: bool or float [B, heads, rows, keys]"
        )
    if any(size != 1 and size != full for size, full in zip(mask.shape, shape, strict=True)):
        raise ValueError(f"fmha: {name} is {list(mask.shape)}, which does not broadcast to {list(shape)}")
    return mask


def _hiding(visible: Tensor, shape: Shape) -> ops.Options:
    """The options for a bool mask. A GPU's faster kernels take only `custom_mask`, which is worth a copy."""
    if visible.is_cpu or visible.shape[1] > 1:
        return ops.make_options(attn_mask=visible)
    return _as_custom_mask(visible, shape)


def _as_custom_mask(visible: Tensor, shape: Shape) -> ops.Options:
    batch, _, rows, keys = shape
    return ops.make_options(
        custom_mask=visible.expand(batch, 1, rows, keys).flatten(),
        mask_indptr=torch.arange(batch + 1, device=visible.device) * (rows * keys),
    )


def _sequence_ids(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    """For each token of `[batch, length]`, the packed prompt to which it belongs, or -1 for padding."""
    request, _, valid = locate_rows(cu_seqlens, batch * length)
    return request.where(valid, -1).view(batch, length)

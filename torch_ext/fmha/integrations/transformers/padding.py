"""Turns a batch's padding mask into lengths or spans."""

import numpy as np
import torch
from torch import Tensor

from fmha import ops

from .lazy_mask import Pattern

_BEFORE_EVERY_KEY = -(2**31)


def pattern_of(padding: Tensor, rows: int, causal: bool) -> Pattern | None:
    """None unless the real keys of each request in `[B, keys]` are adjacent. This waits for the device."""
    real = padding.bool().numpy(force=True)
    if real.all():
        return Pattern(ops.make_options(causal=causal), causal=causal)
    batch, keys = real.shape
    firsts, ends = real.argmax(1), keys - real[:, ::-1].argmax(1)
    if (ends - firsts != real.sum(1)).any():
        return None

    def indices(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(padding.device)

    visible, first_position = padding[:, None, None].bool(), keys - rows
    if not firsts.any():
        offsets = indices(np.full(batch, first_position))
        options = ops.make_options(causal=causal, seqlens_k=indices(ends), q_offsets=offsets)
    else:
        # A length cannot hide the first keys. So each row's keys become its span, and the rows move to where
        # the causal mask hides all others.
        spans = np.empty((batch, rows, 2), np.int64)
        spans[..., 0] = firsts[:, None]
        spans[..., 1] = np.minimum(ends[:, None] - 1, np.arange(first_position, keys) if causal else keys)
        offsets = indices(np.full(batch, _BEFORE_EVERY_KEY))
        options = ops.make_options(causal=True, q_offsets=offsets, key_spans=indices(spans.reshape(-1, 2)))
    has_empty_rows = causal and rows > 1 and bool(firsts.max() > first_position)
    return Pattern(options, visible, causal, has_empty_rows)

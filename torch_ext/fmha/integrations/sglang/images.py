"""Gemma's image tokens, which see each other. SGLang's models tell only its own back ends about them."""

from itertools import zip_longest
from typing import Any, Literal

import torch
from torch import Tensor

from fmha._utils.errors import refuse


def layers_with_spans(config: Any) -> Literal["all", "sliding"] | None:
    """In which layers of this model an image's tokens see each other."""
    if "Gemma3ForConditionalGeneration" in config.architectures:
        return "all"
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":  # Gemma 4
        return "sliding"
    return None


def image_spans(batch: Any) -> Tensor | None:
    """`[T, 3]`: the first and last key of each row's image, or -1, and the row's own position."""
    rows, found = [], False
    requests = zip_longest(batch.mm_inputs, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu)
    for inputs, start, count in requests:  # padding requests have no inputs
        spans = torch.full((count, 3), -1)
        spans[:, 2] = torch.arange(start, start + count)
        # A video has an offset for each frame.
        images = [item for item in inputs.mm_items if item.is_image() or item.is_video()] if inputs else []
        for first, last in (offsets for image in images for offsets in image.offsets):
            refuse(**{"a prefill chunk that ends inside an image": first < start + count <= last})
            if first < start + count and last >= start:
                spans[max(first - start, 0) : last + 1 - start, :2] = torch.tensor([first, last])
                found = True
        rows.append(spans)
    return torch.cat(rows).to(batch.seq_lens.device, non_blocking=True) if found else None


def key_spans(spans: Tensor, window: int) -> Tensor:
    """The op's form of `image_spans`. As in transformers, a sliding window also cuts an image's left side."""
    first, last, positions = spans.unbind(1)
    return spans[:, :2] if window < 0 else torch.stack([first.maximum(positions - window), last], 1)

"""Restates a call that an earlier release saved, so that it still gives the result that it gave then."""

from itertools import accumulate

import torch

from .batch import Batch
from .paging import page_size_of, request_table


def without_spare_mask_entries(batch: Batch) -> Batch:
    """Release 0.1.0 ignored the entries after a request's matrix. A call that it refused is left as it is."""
    mask, starts = batch.options.get("custom_mask"), batch.options.get("mask_indptr")
    if mask is None or starts is None or mask.dim() != 1:
        return batch
    try:
        page_size = page_size_of(batch.k_cache)
        sizes = [
            rows * request_table(b, batch.page_table, page_size, batch.options)[1]
            for b, rows in enumerate(batch.cu_seqlens_q.diff().tolist())
        ]
        bounds = zip(starts[:-1].tolist(), starts[1:].tolist(), sizes, strict=True)
        used = [(begin, end, size) for begin, end, size in bounds if size]
        fits = all(0 <= begin < begin + size <= min(end, len(mask)) for begin, end, size in used)
        if not fits or all(begin + size == end for begin, end, size in used):
            return batch
        return batch.replace(
            custom_mask=torch.cat([mask[begin : begin + size] for begin, _, size in used]),
            mask_indptr=starts.new_tensor([0, *accumulate(sizes)]),
        )
    except (
        IndexError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
    ):  # its metadata may be wrong in any way
        return batch

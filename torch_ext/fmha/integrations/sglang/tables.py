"""Page tables in the CSR form, from SGLang's `req_to_token`, which lists the slot of every token.

The op cannot read that in place: `kv_indptr` has to ascend, and a batch takes its rows in any order.
"""

import torch
from torch import Tensor

from fmha._utils.varlen import cu_seqlens_of, find_requests


def first_slots(
    req_to_token: Tensor, starts: Tensor, lens: Tensor, most_keys: int, page_size: int
) -> tuple[Tensor, Tensor]:
    """The first slot of each page, and `kv_indptr`. The cost follows the sum of the lengths.

    Request b has `lens[b]` tokens from `starts[b]` of the flat `req_to_token`. `most_keys` bounds their sum,
    so that nothing waits for the device. Spare entries hold some slot or other.
    """
    kv_indptr = cu_seqlens_of(lens if page_size == 1 else (lens + (page_size - 1)) // page_size)
    count = (most_keys + len(lens) * (page_size - 1)) // page_size
    entries = torch.arange(count, device=lens.device)
    requests = find_requests(kv_indptr, entries)
    tokens = starts.sub(kv_indptr[:-1], alpha=page_size)[requests].add_(entries, alpha=page_size)
    return req_to_token.view(-1)[tokens.clamp_(max=req_to_token.numel() - 1)], kv_indptr

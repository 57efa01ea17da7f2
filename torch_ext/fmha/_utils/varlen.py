"""Index arithmetic for varlen (ragged) batches and their page tables. Nothing here waits for the device."""

import torch
from torch import Tensor

from fmha.ops import Options


def cu_seqlens_of(seqlens: Tensor) -> Tensor:
    """The cumulative lengths `[B + 1]` of the lengths `[B]`, as int64."""
    return torch.nn.functional.pad(seqlens.cumsum(0), (1, 0))


def uniform_cu_seqlens(requests: int, seqlen: int, device: torch.device) -> Tensor:
    """The cumulative lengths of requests that all have `seqlen` tokens."""
    return torch.arange(requests + 1, dtype=torch.int32, device=device) * seqlen


def find_requests(cu_seqlens: Tensor, rows: Tensor) -> Tensor:
    """The request to which each of these rows belongs. A padding row after the last request gets that one."""
    return torch.searchsorted(cu_seqlens.contiguous(), rows, right=True).clamp_(1, len(cu_seqlens) - 1) - 1


def locate_rows(cu_seqlens: Tensor, total_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's request, its index in that request, and whether it is valid.

    A padding row is not valid, and gets request 0 and index 0.
    """
    rows = torch.arange(total_rows, device=cu_seqlens.device)
    valid = (rows >= cu_seqlens[0]) & (rows < cu_seqlens[-1])
    request = find_requests(cu_seqlens, rows) * valid
    return request, (rows - cu_seqlens[request]) * valid, valid


def dense_page_table(pages: int, device: torch.device) -> Tensor:
    """The page table with which the op reads K and V that are not paged, without copying them.

    For packed `[tokens, Hk, D]`, each token is a page and `cu_seqlens_k` serves as `kv_indptr`. For batched
    `[B, tokens, Hk, D]`, each request is a page and `table[:, None]` is the block table.
    """
    return torch.arange(pages, dtype=torch.int32, device=device)


def slots_of(block_table: Tensor, page_size: int, request: Tensor, position: Tensor) -> Tensor:
    """The cache slots of these tokens. A position that is outside the block table gets -1."""
    entry = (position // page_size).clamp(0, block_table.shape[1] - 1)
    slots = block_table[request, entry].long() * page_size + position % page_size
    return slots.where(entry == position // page_size, -1)


def seqlens_k_of(options: Options, page_size: int) -> Tensor:
    """Each request's number of keys, whichever options give it. A request without pages has no keys."""
    if (seqlens_k := options.get("seqlens_k")) is not None:
        return seqlens_k
    kv_indptr, last_page_lens = options.get("kv_indptr"), options.get("kv_last_page_lens")
    assert kv_indptr is not None
    pages = kv_indptr.diff()
    if last_page_lens is None:  # the op allows this only for pages of one token
        return pages
    return ((pages - 1) * page_size + last_page_lens).where(pages > 0, 0)

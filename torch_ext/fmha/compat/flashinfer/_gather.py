"""Copies the pages of a table, for keys that must be changed before the op can read them."""

import torch
from torch import Tensor

from fmha._utils.conversions import as_bits


def gather_pages(table: Tensor, *pools: Tensor) -> tuple[Tensor, list[Tensor]]:
    """A table for the copies, and a copy of each pool with one page for each entry of `table`.

    An entry outside the pool becomes -1, so the op still reports it if a request uses it.
    """
    ids, pages = table.flatten(), len(pools[0])
    is_valid = (ids >= 0) & (ids < pages)
    own = torch.arange(len(ids), dtype=torch.int32, device=ids.device).where(is_valid, -1)
    copies = [as_bits(pool)[ids.where(is_valid, 0)].view(pool.dtype) if pages else pool for pool in pools]
    return own.view(table.shape), copies

"""The causal mask of a rank when an engine distributes a request's keys round-robin over the ranks."""

import torch
from torch import Tensor

from fmha import ops
from fmha._utils.varlen import locate_rows

_BEFORE_ALL_KEYS = -(2**31) + 1


def round_robin_causal(
    cu_seqlens_q: Tensor, rows: int, total_keys: Tensor, world_size: int, rank: int
) -> ops.Options:
    """The causal mask of one rank, whose key j is key `j * world_size + rank` of `total_keys [B]`."""
    if not 0 <= rank < world_size:
        raise ValueError(f"fmha: cp_rank is {rank}, but cp_world_size is {world_size}")
    request, index, _ = locate_rows(cu_seqlens_q, rows)
    last = ((total_keys - cu_seqlens_q.diff())[request] + index - rank) // world_size
    return keys_up_to(last, total_keys)


def keys_up_to(last: Tensor, lengths: Tensor) -> ops.Options:
    """Row t sees keys 0 to `last[t]`, wherever it stands. `lengths` is any index tensor of shape `[B]`."""
    # The rows stand before all keys, so the causal mask hides all but each row's span.
    return ops.make_options(
        causal=True,
        q_offsets=torch.full_like(lengths, _BEFORE_ALL_KEYS),
        key_spans=torch.stack([torch.zeros_like(last), last], 1),
    )

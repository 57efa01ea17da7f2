"""FlashInfer's forms of caches, dtypes and choices."""

import math

import torch
from torch import Tensor

from fmha._core.autograd import unlock_history

PairOrStack = Tensor | tuple[Tensor, Tensor]
Scale = float | Tensor | None
DType = str | torch.dtype
Result = Tensor | tuple[Tensor, Tensor]

LOG2_E = math.log2(math.e)


def check_choice(name: str, value: str, *accepted: str) -> None:
    if value not in accepted:
        raise ValueError(f"fmha: {name} is {value!r}; accepted: {', '.join(accepted)}")


def as_dtype(name: str, given: DType) -> torch.dtype:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"fmha: {name} is {given!r}, which is not a torch dtype")
    return dtype


def unless_one(scale: Scale) -> Scale:
    return None if not isinstance(scale, Tensor) and scale == 1 else scale


def split_pages(name: str, both: PairOrStack, kv_layout: str, rank: int = 4) -> tuple[Tensor, Tensor]:
    """Views of the K part and the V part, with tokens before heads."""
    parts = both.unbind(1) if isinstance(both, Tensor) else both
    if len(parts) != 2 or any(part.dim() not in (rank - 1, rank) for part in parts):
        raise ValueError(
            f"fmha: {name} must be two tensors of rank {rank} ({rank - 1} for pages of one token), "
            "or them stacked in dim 1"
        )
    for part in parts:
        unlock_history(part)
    token_dim = 2 if kv_layout == "HND" else 1
    k, v = (part.movedim(token_dim, 1) if part.dim() == rank else part.unsqueeze(1) for part in parts)
    return k, v

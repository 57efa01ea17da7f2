"""Which keys a request has and sees, and where they lie in a paged cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

# Wider than any distance between a row and a key, and small enough that sums stay inside int64.
_UNBOUNDED = 1 << 40


@dataclass(frozen=True)
class Window:
    """The keys that a row sees, before any custom mask."""

    left: int
    right: int
    sink_tokens: int

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Window":
        left = options.get("window_left", -1)
        right = 0 if options.get("causal") else options.get("window_right", -1)
        left, right = (_UNBOUNDED if side == -1 else min(side, _UNBOUNDED) for side in (left, right))
        return cls(left, right, min(options.get("sink_tokens", 0), _UNBOUNDED))

    def sees(self, position: Tensor, key: Tensor) -> Tensor:
        return (key <= position + self.right) & ((key >= position - self.left) | (key < self.sink_tokens))

    def live_keys(self, offset: int, q_len: int, kv_len: int, device: torch.device | str = "cpu") -> Tensor:
        """The keys seen by at least one of the `q_len` rows that start at position `offset`."""
        end = max(0, min(kv_len, offset + q_len + self.right)) if q_len else 0
        begin = max(0, min(end, offset - self.left))
        sinks = torch.arange(min(self.sink_tokens, begin), device=device)
        return torch.cat([sinks, torch.arange(begin, end, device=device)])


def page_size_of(k_cache: Tensor) -> int:
    return 1 if k_cache.dim() == 3 else k_cache.shape[1 if k_cache.dim() == 4 else 3]


def request_table(
    b: int, page_table: Tensor, page_size: int, options: Mapping[str, Any]
) -> tuple[Tensor, int]:
    """Request `b`'s table entries and key count, from either form of table."""
    if page_table.dim() == 2:
        entries = page_table[b]
    else:
        begin, end = options["kv_indptr"][b : b + 2].tolist()
        if not 0 <= begin <= end <= len(page_table):
            raise ValueError(f"kv_indptr gives request {b} entries {begin}..{end} of {len(page_table)}")
        entries = page_table[begin:end]

    if page_table.dim() == 1 and len(entries) == 0 and options.get("seqlens_k") is None:
        kv_len = 0
    elif options.get("seqlens_k") is not None:
        kv_len = int(options["seqlens_k"][b])
    elif options.get("kv_last_page_lens") is not None:
        kv_len = (len(entries) - 1) * page_size + int(options["kv_last_page_lens"][b])
    else:
        kv_len = len(entries)
    if not 0 <= kv_len <= len(entries) * page_size:
        raise ValueError(f"request {b} has {kv_len} keys in {len(entries)} pages of {page_size}")
    return entries, kv_len


def gather_slots(cache: Tensor, pages: Tensor, tokens: Tensor, role: Literal["k", "v"]) -> Tensor:
    """The given slots of a cache in any layout, as float64 `[slots, Hk, D]`."""
    # Not every device can index FP8 tensors, but all can index bytes.
    raw = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    if cache.dim() == 3:
        slots = raw[pages]
    elif cache.dim() == 4:
        slots = raw[pages, tokens]
    elif role == "k":
        slots = raw[pages, :, :, tokens].flatten(2)
    else:
        slots = raw[pages, :, tokens // cache.shape[4], :, tokens % cache.shape[4]]
    return slots.view(cache.dtype).double()


def gather_descale(descale: Tensor | None, b: int, pages: Tensor, tokens: Tensor) -> Tensor:
    """A descale of any form for request `b`, shaped to multiply `[slots, Hk, D]`."""
    if descale is None:
        return torch.ones(1, dtype=torch.float64, device=pages.device)
    if descale.dim() == 2:
        descale = descale[b]
    elif descale.dim() == 3:
        descale = descale[pages, tokens if descale.shape[1] > 1 else 0]
    return descale.double()[..., None]

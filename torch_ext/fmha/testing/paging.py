"""Which keys a request has and sees, and where they lie in a paged cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fmha._utils.conversions import as_bits, decode, descaled

# Wider than any distance between a row and a key, and small enough that sums stay inside int64.
_UNBOUNDED = 1 << 40


@dataclass(frozen=True)
class Window:
    """The keys that a row sees by its position and its span, before any list or custom mask.

    `spans` is always the rows' part of `key_spans`, or None.
    """

    left: int
    right: int
    sink_tokens: int
    chunk: int = 0

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Window":
        left = options.get("window_left", -1)
        right = 0 if options.get("causal") else options.get("window_right", -1)
        left, right = (_UNBOUNDED if side == -1 else min(side, _UNBOUNDED) for side in (left, right))
        sinks, chunk = (min(options.get(name, 0), _UNBOUNDED) for name in ("sink_tokens", "attention_chunk"))
        return cls(left, right, sinks, chunk)

    def sees(self, position: Tensor, key: Tensor, spans: Tensor | None = None) -> Tensor:
        near = key >= position - self.left
        if self.chunk:
            near &= key // self.chunk == position // self.chunk
        seen = (key <= position + self.right) & (near | (key < self.sink_tokens))
        return seen if spans is None else seen | ((spans[:, :1] <= key) & (key <= spans[:, 1:]))

    def live_keys(
        self,
        offset: int,
        q_len: int,
        kv_len: int,
        device: torch.device | str = "cpu",
        spans: Tensor | None = None,
    ) -> Tensor:
        """The keys seen by at least one of the `q_len` rows that start at position `offset`.

        With spans, also all that lie between those.
        """
        end = max(0, min(kv_len, offset + q_len + self.right)) if q_len else 0
        begin, sinks = max(0, offset - self.left), range(min(self.sink_tokens, end))
        if self.chunk:
            begin = max(begin, offset // self.chunk * self.chunk)
            end = min(end, ((offset + q_len - 1) // self.chunk + 1) * self.chunk)
        runs = [sinks, range(max(begin, sinks.stop), end)]
        if spans is not None:
            runs += [range(max(first, 0), min(last + 1, kv_len)) for first, last in spans.tolist()]
        runs = [run for run in runs if run] or [range(0)]
        if spans is not None:
            runs = [range(min(run.start for run in runs), max(run.stop for run in runs))]
        return torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])


class KeyLists:
    """Some rows of `key_indices`, in a request of `kv_len` keys."""

    def __init__(self, key_indices: Tensor, block_size: int, kv_len: int) -> None:
        lists = key_indices[:, None] if key_indices.dim() == 2 else key_indices
        self._blocks = lists.long().transpose(0, 1).sort().values.contiguous()  # [Hk or 1, rows, n]
        self._block_size, self._kv_len = max(1, min(block_size, kv_len)), kv_len

    def keys(self) -> Tensor:
        """Those that some list names, in order."""
        blocks = self._blocks.unique()
        blocks = blocks[(blocks >= 0) & (blocks < -(-self._kv_len // self._block_size))]
        keys = blocks[:, None] * self._block_size + torch.arange(self._block_size, device=blocks.device)
        return keys[keys < self._kv_len]

    def counts(self, keys: Tensor) -> Tensor:
        """How often each list names each key: `[Hk or 1, rows, keys]`."""
        blocks = (keys // self._block_size).expand(*self._blocks.shape[:2], -1).contiguous()
        return torch.searchsorted(self._blocks, blocks, right=True) - torch.searchsorted(self._blocks, blocks)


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


def gather_values(
    call: Mapping[str, Any], role: Literal["k", "v"], b: int, pages: Tensor, tokens: Tensor
) -> Tensor:
    """Request `b`'s K or V in the given slots, descaled and with its tail, as float64 `[slots, Hk, D]`."""
    stored = gather_slots(call[f"{role}_cache"], pages, tokens, role)
    values = descaled(stored, gather_descale(call.get(f"{role}_descale"), b, pages, tokens))
    tail = call.get(f"{role}_tail")
    return values if tail is None else torch.cat([values, gather_slots(tail, pages, tokens, role)], -1)


def gather_slots(cache: Tensor, pages: Tensor, tokens: Tensor, role: Literal["k", "v"]) -> Tensor:
    """The given slots of a cache in any layout, as float64 `[slots, Hk, D]`."""
    raw = as_bits(cache)
    if cache.dim() == 3:
        slots = raw[pages]
    elif cache.dim() == 4:
        slots = raw[pages, tokens]
    elif role == "k":
        slots = raw[pages, :, :, tokens].flatten(2)
    else:
        slots = raw[pages, :, tokens // cache.shape[4], :, tokens % cache.shape[4]]
    return decode(slots.view(cache.dtype))


def gather_descale(descale: Tensor | None, b: int, pages: Tensor, tokens: Tensor) -> Tensor:
    """A descale of any form for request `b`, which broadcasts to `[slots, Hk, G]`."""
    if descale is None:
        return torch.ones(1, dtype=torch.float64, device=pages.device)
    if descale.dim() == 4:
        return gather_slots(descale, pages, tokens, "k")
    if descale.dim() == 2:
        descale = descale[b]
    elif descale.dim() == 3:
        descale = descale[pages, tokens if descale.shape[1] > 1 else 0]
    return descale.double()[..., None]

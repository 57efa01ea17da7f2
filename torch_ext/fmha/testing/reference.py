"""The operator in float64 PyTorch, written for clarity. It shares no code with the kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .paging import Window, gather_descale, gather_slots, page_size_of, request_table

# Rows are taken in chunks of about this many scores, so memory does not grow with q_len x kv_len.
_SCORES_PER_CHUNK = 1 << 20

Rounding = Callable[[Tensor], Tensor]


def exact(x: Tensor) -> Tensor:
    return x


@dataclass
class Chunk:
    """Consecutive rows of one request, with the keys that their windows reach."""

    rows: slice
    q: Tensor  # [Hk, group, rows, D], descaled, as are k and v
    k: Tensor  # [Hk, 1, keys, D]
    v: Tensor  # [Hk, 1, keys, Dv]
    visible: Tensor  # [rows, keys]
    bias: Tensor | None  # [Hk, group, rows, keys]
    sinks: Tensor | None  # [Hk, group, 1]
    scale: float
    soft_cap: float

    def scores(self, rounded: Rounding = exact) -> Tensor:
        s = rounded(rounded(rounded(self.q) @ rounded(self.k).mT) * self.scale)
        if self.soft_cap > 0:
            s = rounded(self.soft_cap * torch.tanh(s / self.soft_cap))
        if self.bias is not None:
            s = rounded(s + self.bias)
        return s.masked_fill_(~self.visible, -torch.inf)

    def softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities and lse. The sink is one more column, which has no value."""
        sinks = scores.new_tensor(-torch.inf) if self.sinks is None else self.sinks
        scores = torch.cat([scores, sinks.expand(scores.shape[:-1])[..., None]], dim=-1)
        top = scores.amax(-1, keepdim=True)
        empty = top == -torch.inf
        weights = scores.sub_(top.masked_fill(empty, 0)).exp_()
        total = weights.sum(-1, keepdim=True)
        return weights.div_(total.masked_fill(empty, 1))[..., :-1], (top + total.log())[..., 0]


def chunks(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cu_seqlens_q: Tensor, page_table: Tensor, **options: Any
) -> Iterator[Chunk]:
    """Splits a call into dense problems, reading live slots and live table entries only."""
    option = options.get
    heads, head_dim = q.shape[1:]
    kv_heads = k_cache.shape[2 if k_cache.dim() == 4 else 1]
    page_size = page_size_of(k_cache)
    window = Window.from_options(options)
    scale = head_dim**-0.5 if option("softmax_scale") is None else options["softmax_scale"]
    sinks, slopes = option("sink_logits"), option("alibi_slopes")
    starts = cu_seqlens_q.tolist()

    for b in range(len(starts) - 1):
        q_len = starts[b + 1] - starts[b]
        if q_len < 0 or starts[b] < 0 or starts[b + 1] > len(q):
            raise ValueError(f"cu_seqlens_q gives request {b} rows {starts[b]}..{starts[b + 1]} of {len(q)}")
        entries, kv_len = request_table(b, page_table, page_size, options)
        offset = kv_len - q_len if option("q_offsets") is None else int(options["q_offsets"][b])
        keys = window.live_keys(offset, q_len, kv_len, q.device)
        pages, tokens = entries[keys // page_size].long(), keys % page_size
        if ((pages < 0) | (pages >= len(k_cache))).any():
            raise ValueError(f"page_table gives request {b} a live page outside the pool of {len(k_cache)}")

        k = gather_slots(k_cache, pages, tokens, "k") * gather_descale(option("k_descale"), b, pages, tokens)
        v = gather_slots(v_cache, pages, tokens, "v") * gather_descale(option("v_descale"), b, pages, tokens)
        step = max(1, _SCORES_PER_CHUNK // max(1, heads * len(keys)))
        for first in range(0, q_len, step):
            i = torch.arange(first, min(first + step, q_len), device=q.device)
            rows = slice(starts[b] + first, starts[b] + first + len(i))
            visible = window.sees(offset + i[:, None], keys)
            reached = visible.any(0)
            visible, j = visible[:, reached], keys[reached]
            if option("custom_mask") is not None:
                visible &= options["custom_mask"][int(options["mask_indptr"][b]) + i[:, None] * kv_len + j]

            bias = None
            if slopes is not None:
                slope = (slopes[b] if slopes.dim() == 2 else slopes).double().reshape(kv_heads, -1, 1, 1)
                bias = -slope * (offset + i[:, None] - j).abs()
            grouped_q = q[rows].double().unflatten(1, (kv_heads, -1))
            grouped_q = grouped_q * gather_descale(option("q_descale"), b, pages, tokens)[..., None]
            yield Chunk(
                rows=rows,
                q=grouped_q.permute(1, 2, 0, 3),
                k=k[reached].transpose(0, 1)[:, None],
                v=v[reached].transpose(0, 1)[:, None],
                visible=visible,
                bias=bias,
                sinks=None if sinks is None else sinks.double().reshape(kv_heads, -1, 1),
                scale=scale,
                soft_cap=option("logits_soft_cap", 0.0),
            )


def padding_result(q: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor]:
    """`out` and `lse` in float64, as they are when no request owns a row."""
    rows, heads = q.shape[:2]
    v_dim = v_cache.shape[3 if v_cache.dim() == 5 else -1]
    out = torch.zeros(rows, heads, v_dim, dtype=torch.float64, device=q.device)
    return out, out.new_full((heads, rows), -torch.inf)


def store(result: tuple[Tensor, Tensor], rows: slice, out: Tensor, lse: Tensor) -> None:
    """Writes a chunk's `[Hk, group, rows, ...]` results into the op's layouts."""
    result[0][rows] = out.flatten(0, 1).transpose(0, 1)
    result[1][:, rows] = lse.flatten(0, 1)


def reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    *,
    seqlens_k: Tensor | None = None,
    kv_indptr: Tensor | None = None,
    kv_last_page_lens: Tensor | None = None,
    q_offsets: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    sink_tokens: int = 0,
    sink_logits: Tensor | None = None,
    logits_soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    custom_mask: Tensor | None = None,
    mask_indptr: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor]:
    """`fmha.batch_prefill` in float64, on the arguments' device. Returns `(out, lse)`, both float64.

    The scheduling hints and `num_splits` do not change the mathematics, and are ignored.
    """
    arguments = dict(locals())
    result = padding_result(q, v_cache)
    for chunk in chunks(**arguments):
        probabilities, lse = chunk.softmax(chunk.scores())
        store(result, chunk.rows, probabilities @ chunk.v, lse)
    return result

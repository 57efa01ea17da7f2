"""Translates the chunks, spans and top-k indices of whole requests to one rank's shard of their keys."""

import torch
from torch import Tensor

from fmha._utils.varlen import locate_rows
from fmha.ops import Options

INT32_MIN = -(2**31)
_FAR = 2**40  # beyond every position, and small enough that sums stay inside int64
_MAX_EXPANDED_KEYS = 1 << 16


def options_for_shard(
    rows: int, cu_seqlens_q: Tensor, positions: Tensor, key_starts: Tensor, options: Options
) -> Options:
    """The options that must change. `positions` has each request's first row, in the whole request."""
    spans, lists = options.get("key_spans"), options.get("key_indices")
    chunk = options.get("attention_chunk", 0)
    changes = Options()
    if spans is None and lists is None and chunk <= 0:
        return changes
    _refuse_unsupported_combinations(options)

    request, index, _ = locate_rows(cu_seqlens_q, rows)

    def by_row(values: Tensor) -> Tensor:  # a batch may have padding rows and no request
        return torch.nn.functional.pad(values.long(), (0, 1))[request]

    if spans is not None:
        spans = _checked("key_spans", spans, rows, ranks=(2,))
    elif chunk > 0:
        # The op's chunks begin at its first key, and a shard begins anywhere. So each row's keys become
        # its span, and the row moves before all keys, where the causal mask hides all but the span.
        spans = _window_within_chunk(by_row(positions) + index, min(chunk, _FAR), options)
        changes |= Options(attention_chunk=0, causal=True, q_offsets=torch.full_like(positions, INT32_MIN))
    if spans is not None:
        changes["key_spans"] = spans - by_row(key_starts)[:, None]
    if lists is not None:
        keys = _expand_blocks(
            _checked("key_indices", lists, rows, ranks=(2, 3)), options.get("key_block_size", 1)
        )
        starts = by_row(key_starts).view(rows, *[1] * (keys.dim() - 1))
        changes |= Options(key_indices=keys - starts, key_block_size=1)
    return changes


def _refuse_unsupported_combinations(options: Options) -> None:
    has_spans, has_sinks = options.get("key_spans") is not None, options.get("sink_tokens", 0) > 0
    has_chunk = options.get("attention_chunk", 0) > 0
    for pair, given in {
        "attention_chunk with key_spans": has_chunk and has_spans,
        "attention_chunk with sink_tokens": has_chunk and has_sinks,
        "attention_chunk with alibi_slopes": has_chunk and options.get("alibi_slopes") is not None,
        "key_spans with sink_tokens and window_left": has_spans
        and has_sinks
        and options.get("window_left", -1) >= 0,
    }.items():
        if given:
            raise NotImplementedError(f"fmha: context_parallel_prefill does not take {pair}")


def _checked(name: str, indices: Tensor, rows: int, ranks: tuple[int, ...]) -> Tensor:
    """Returns `indices` as int64. Arithmetic would hide a wrong dtype or shape from the op's own checks."""
    if indices.dtype not in (torch.int32, torch.int64) or indices.dim() not in ranks or len(indices) != rows:
        raise ValueError(
            f"fmha: {name} must be int32 or int64, of rank {' or '.join(map(str, ranks))} with {rows} rows, "
            f"got {indices.dtype} {list(indices.shape)}"
        )
    return indices.long().clamp(-1, _FAR)


def _window_within_chunk(position: Tensor, chunk: int, options: Options) -> Tensor:
    left, right = (
        options.get("window_left", -1),
        0 if options.get("causal") else options.get("window_right", -1),
    )
    first = position // chunk * chunk
    last = first + chunk - 1
    if left >= 0:
        first = first.maximum(position - min(left, _FAR))
    if right >= 0:
        last = last.minimum(position + min(right, _FAR))
    return torch.stack([first, last], dim=1)


def _expand_blocks(blocks: Tensor, block_size: int) -> Tensor:
    """Each block's keys, since a shard may begin inside a block."""
    if block_size == 1:
        return blocks
    if block_size < 1 or max(blocks.shape[-1], 1) * block_size > _MAX_EXPANDED_KEYS:
        raise ValueError(
            f"fmha: context_parallel_prefill takes a key_block_size of 1 or more, with up to "
            f"{_MAX_EXPANDED_KEYS} keys in a row's blocks, got {blocks.shape[-1]} blocks of {block_size}"
        )
    return (blocks[..., None] * block_size + torch.arange(block_size, device=blocks.device)).flatten(-2)

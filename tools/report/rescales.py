"""How often a warp rescales its output on the benchmark's inputs, by the rule of softmax.h.

That is worked out from the scores, for AMD's steps of 32 packed rows and 32 keys, on one KV head.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fmha.bench.workloads import Shape, parse_requests

_STEP = 32
_WORKLOADS = ("prefill", "chunk", "ragged", "prefill-4k")
_THRESHOLDS = (0, 8)


def count_steps(logits: Tensor, threshold: int) -> tuple[int, int]:
    """Of the steps that a warp sees after its first: those in which a row's maximum is raised, and all.

    `logits` are `[packed rows, keys]`, in base 2, and -inf where hidden.
    """
    padding = (0, -logits.shape[1] % _STEP, 0, -logits.shape[0] % _STEP)
    padded = torch.nn.functional.pad(logits, padding, value=-math.inf)
    row_max, *maxima = padded.unflatten(1, (-1, _STEP)).amax(2).unflatten(0, (-1, _STEP)).unbind(2)
    rescaled = seen = 0
    for maximum in maxima:
        moves = maximum > row_max + threshold
        row_max = torch.where(moves, maximum, row_max)
        rescaled += int(moves.any(1).sum())
        seen += int(maximum.isfinite().any(1).sum())
    return rescaled, seen


def _logits(q_len: int, kv_len: int) -> Tensor:
    """The benchmark draws q and K from the standard normal distribution."""
    shape, generator = Shape(), torch.Generator().manual_seed(0)
    group = shape.heads // shape.kv_heads
    q, k = (torch.randn(rows, shape.head_dim, generator=generator) for rows in (q_len * group, kv_len))
    positions = torch.arange(q_len * group) // group + kv_len - q_len
    logits = (q * (shape.head_dim**-0.5 * math.log2(math.e))) @ k.T
    return logits.masked_fill_(torch.arange(kv_len) > positions[:, None], -math.inf)


def rows() -> Iterator[tuple[str, dict[str, float]]]:
    for name in _WORKLOADS:
        requests = [_logits(*request) for request in dict.fromkeys(parse_requests(name, on_gpu=False))]
        row = {}
        for threshold in _THRESHOLDS:
            rescaled, seen = map(
                sum, zip(*(count_steps(logits, threshold) for logits in requests), strict=True)
            )
            row[f"% of steps at threshold {threshold}"] = round(100 * rescaled / seen, 1)
        yield name, row

"""Attends over K and V that are not paged. Each request's keys are one page, so they are read in place."""

from functools import lru_cache

import torch
from torch import Tensor

from fmha import ops
from fmha._utils.varlen import dense_page_table, uniform_cu_seqlens

Shape = tuple[int, int, int, int]  # requests, query heads, rows and keys


def attend(q: Tensor, k: Tensor, v: Tensor, shape: Shape, options: ops.Options) -> tuple[Tensor, Tensor]:
    """q, K and V are `[B, tokens, heads, size]`. The layers of a pass get the same index tensors."""
    batch, _, rows, keys = shape
    if _may_cache_tensors(q):
        # A stream may not read what another has not yet written.
        device, stream = (_CPU, None) if q.is_cpu else (q.device, torch.cuda.current_stream(q.device))
        (starts, table), lengths = (
            _cached_rows(batch, rows, device, stream),
            _cached_lengths(batch, keys, device, stream),
        )
    else:
        (starts, table), lengths = _rows(batch, rows, q.device), _lengths(batch, keys, q.device)
    options.setdefault("seqlens_k", lengths)
    if not q.is_cpu:
        options |= ops.make_options(max_seqlen_q=rows, max_seqlen_k=keys)
    return ops.batch_prefill(q.flatten(0, 1), k, v, starts, table, **options)


def _may_cache_tensors(q: Tensor) -> bool:
    """A traced graph must make its own, and so must a CUDA graph, which would outlive ours."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(q) is not Tensor:
        return False
    return q.is_cpu or (q.is_cuda and not torch.cuda.is_current_stream_capturing())


def _rows(batch: int, rows: int, device: torch.device, _stream: object = None) -> tuple[Tensor, Tensor]:
    return uniform_cu_seqlens(batch, rows, device), dense_page_table(batch, device)[:, None]


def _lengths(batch: int, keys: int, device: torch.device, _stream: object = None) -> Tensor:
    return torch.full((batch,), keys, dtype=torch.int32, device=device)


_CPU = torch.device("cpu")
_cached_rows, _cached_lengths = lru_cache(16)(_rows), lru_cache(16)(_lengths)

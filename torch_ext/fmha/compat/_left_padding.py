"""flash-attn's `cache_leftpad`. A request may start inside a page, so each of its tokens becomes a page."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from fmha import ops
from fmha._core.composite import define_op
from fmha._core.tracing import batch_prefill_results
from fmha._utils.errors import refuse
from fmha._utils.varlen import cu_seqlens_of, locate_rows, slots_of
from fmha.compat._latents import attend_joined


def require_adjoining_pages(*caches: Tensor) -> None:
    apart = any(min(x.shape[:2]) > 1 and x.stride(0) != x.shape[1] * x.stride(1) for x in caches)
    refuse(**{"cache_leftpad over a cache whose pages do not adjoin": apart})


def attend_left_padded(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    padding: Tensor,
    joins_latents: bool,
    **options: Unpack[ops.Options],
) -> tuple[Tensor, Tensor]:
    """`seqlens_k` counts the padding. It is one op, because on the CPU the lengths decide a tensor's size."""
    inputs, options = ops.prefill_arguments(
        "batch_prefill", (q, k_cache, v_cache, cu_seqlens_q, page_table), options
    )
    return _SKIP_AND_ATTEND(*inputs, padding, joins_latents, **options)


def live_slots(table: Tensor, cache: Tensor, padding: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """A CSR table of the tokens in use, and its offsets. This reads the lengths on the host."""
    starts = cu_seqlens_of((ends - padding).clamp(min=0))
    request, index, _ = locate_rows(starts, int(starts[-1]))
    return slots_of(table, cache.shape[1], request, padding[request] + index), starts


def all_slots(table: Tensor, cache: Tensor, padding: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The same without waiting for the device: four bytes for every token that the table can hold."""
    pages, page_size = cache.shape[:2]
    dtype = torch.int32 if (pages + 1) * page_size < 2**31 else torch.int64
    first_slots = table.clamp(-1, pages).to(dtype) * page_size  # a bad id must not overflow into a good one
    slots = first_slots[..., None] + torch.arange(page_size, dtype=dtype, device=table.device)
    starts = torch.arange(len(table) + 1, device=table.device) * (table.shape[1] * page_size)
    return slots.flatten(), starts + torch.nn.functional.pad(padding, (0, 1))


def _skip_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    table: Tensor,
    padding: Tensor,
    joins_latents: bool,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    capacity, ends = table.shape[1] * k_cache.shape[1], options["seqlens_k"].long()
    is_valid = (padding >= 0) & (padding <= ends) & (ends <= capacity)
    if q.is_cpu and not is_valid.all():
        b = int(is_valid.logical_not().nonzero()[0])
        raise RuntimeError(
            f"fmha: request {b}: cache_leftpad is {int(padding[b])} and its length is {int(ends[b])}; "
            f"they must be in order, from 0 to the {capacity} tokens that its pages hold"
        )
    options["seqlens_k"] = (ends - padding).where(is_valid, -1)  # which gives that request NaN on a GPU
    options["max_seqlen_k"] = options.get("max_seqlen_k") or capacity
    find_slots = live_slots if q.is_cpu else all_slots
    slots, options["kv_indptr"] = find_slots(table, k_cache, padding.clamp(0, capacity), ends)
    attend = attend_joined if joins_latents else ops.batch_prefill
    return attend(q, k_cache.flatten(0, 1), v_cache.flatten(0, 1), cu_seqlens_q, slots, **options)


_SKIP_AND_ATTEND = define_op(
    "_batch_prefill_left_padded",
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor cu_seqlens_q, Tensor page_table, Tensor padding, "
    "bool joins_latents",
    _skip_and_attend,
    lambda q, _k, v, *_, **__: batch_prefill_results(q, v),
)

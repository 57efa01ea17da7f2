"""Writing to a paged cache, and its index arithmetic."""

import math

import torch
from torch import Tensor

from fmha import formats
from fmha._utils.copies import overwrite, with_unit_stride
from fmha._utils.varlen import locate_rows
from fmha.compat._adapter import check_choice
from fmha.compat._kvcache import append

from . import _nvfp4
from ._arguments import PairOrStack, Scale, refuse_given, split_pages


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PairOrStack,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Writes row t to position `positions[t]` of request `batch_indices[t]`; a request of -1 skips it."""
    check_choice("kv_layout", kv_layout, "NHD", "HND")
    k_cache, v_cache = split_pages("paged_kv_cache", paged_kv_cache, kv_layout)
    slots = _slots(batch_indices, positions, kv_indices, kv_indptr, k_cache)
    append(append_key, append_value, k_cache, v_cache, slots)


def nvfp4_quantize_append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PairOrStack,
    kv_cache_sf: PairOrStack,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    k_scale: float,
    v_scale: float,
    kv_layout: str = "NHD",
) -> None:
    """`append_paged_kv_cache` for an NVFP4 cache. `k_scale` and `v_scale` are the global descales."""
    k, v = _nvfp4_views(paged_kv_cache, kv_cache_sf, k_scale, v_scale, kv_layout)
    slots = _slots(batch_indices, positions, kv_indices, kv_indptr, k.cache)
    formats.write(with_unit_stride(append_key), with_unit_stride(append_value), k, v, slots, k_scale, v_scale)


def nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
    append_key: Tensor,
    append_value: Tensor,
    slot_mapping: Tensor,
    paged_kv_cache: PairOrStack,
    kv_cache_sf: PairOrStack,
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    kv_layout: str = "NHD",
    nvfp4_4over6: object = None,
) -> None:
    """Quantizes row t into `slot_mapping[t]`. It skips a row whose slot is negative, or that has none."""
    refuse_given(nvfp4_4over6=nvfp4_4over6)
    k, v = _nvfp4_views(paged_kv_cache, kv_cache_sf, k_scale, v_scale, kv_layout)
    new_k, new_v = (with_unit_stride(x[: len(slot_mapping)]) for x in (append_key, append_value))
    formats.write(new_k, new_v, k, v, slot_mapping.clamp(min=-1), k_scale, v_scale)


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`append_paged_kv_cache` for the two parts of an MLA cache, which have no dimension for heads."""
    parts = append_ckv, append_kpe, ckv_cache, kpe_cache
    if [x.dim() for x in parts] != [2, 2, 3, 3]:
        raise ValueError(
            f"fmha: the rows must be [T, D] and the caches [P, S, D], got {[list(x.shape) for x in parts]}"
        )
    ckv, kpe, ckv_cache, kpe_cache = (x.unsqueeze(-2) for x in parts)
    if kpe.shape[-1] == kpe_cache.shape[-1] == 0:  # a model without RoPE; the op may write one part twice
        kpe, kpe_cache = ckv, ckv_cache
    tables = kv_indices, kv_indptr, kv_last_page_len
    append_paged_kv_cache(ckv, kpe, batch_indices, positions, (ckv_cache, kpe_cache), *tables)


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each new row's request and position, given the lengths after the append. Padding gets -1 and 0."""
    request, index, valid = locate_rows(append_indptr, nnz)
    position = (seq_lens - append_indptr.diff())[request] + index
    return _into(batch_indices, request.where(valid, -1)), _into(positions, position * valid)


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    return (kv_indptr.diff() - 1).relu() * page_size + kv_last_page_len


def _slots(
    batch_indices: Tensor, positions: Tensor, kv_indices: Tensor, kv_indptr: Tensor, cache: Tensor
) -> Tensor:
    pages, page_size = cache.shape[:2]
    request = batch_indices.clamp(0, len(kv_indptr) - 2)
    entry = kv_indptr[request] + positions // page_size
    # A row outside its request's pages gets a slot outside the pool, and never another request's.
    valid = (request == batch_indices) & (positions >= 0) & (entry < kv_indptr[request + 1])
    page = torch.nn.functional.pad(kv_indices, (0, 1), value=pages)[entry.where(valid, -1)]
    return (page.long() * page_size + positions % page_size).where(batch_indices != -1, -1)


def _nvfp4_views(
    cache: PairOrStack, cache_scales: PairOrStack, k_scale: Scale, v_scale: Scale, kv_layout: str
) -> list[formats.Views]:
    check_choice("kv_layout", kv_layout, "NHD", "HND")
    for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
        if not isinstance(scale, Tensor) and not 0 < (scale or 0) < math.inf:  # a tensor's value needs a wait
            raise ValueError(f"fmha: {name} must be positive and finite, got {scale}")
    caches = split_pages("paged_kv_cache", cache, kv_layout)
    return _nvfp4.views(caches, split_pages("kv_cache_sf", cache_scales, kv_layout))


def _into(buffer: Tensor | None, values: Tensor) -> Tensor:
    return values.int() if buffer is None else overwrite(buffer, values)

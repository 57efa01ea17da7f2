"""What the prefill and decode wrappers over a paged cache share."""

from typing import Any

import torch
from torch import Tensor

from fmha import ops
from fmha._utils.errors import refuse
from fmha._utils.varlen import seqlens_k_of

from ._arguments import PairOrStack, Result, Scale, split_pages
from ._nvfp4 import is_nvfp4
from ._wrapper import Wrapper


class PagedWrapper(Wrapper):
    _BUFFER_SUFFIX = "buf"  # how the constructor's arguments end

    _paged_kv_indptr_buf: Tensor | None
    _paged_kv_indices_buf: Tensor | None
    _paged_kv_last_page_len_buf: Tensor | None

    def _place_pages(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        page_size: int,
        seq_lens: Tensor | None,
        block_tables: Tensor | None,
        non_blocking: bool,
    ) -> tuple[Tensor, ops.Options]:
        """The op's table, and the options that go with it."""
        graph = self.is_cuda_graph_enabled
        refuse(**{"block_tables with use_cuda_graph": graph and block_tables is not None})

        def place(name: str, tensor: Tensor) -> Tensor:
            buffer = f"paged_kv_{name}_{self._BUFFER_SUFFIX}"
            return self._buffers.place(buffer, tensor, non_blocking, may_be_shorter=name == "indices")

        def page_ids(tensor: Tensor) -> Tensor:  # FlashInfer reads them in place if they are on its GPU
            return tensor.to(self.device, non_blocking=non_blocking, copy=tensor.is_cpu)

        self._paged_kv_indptr_buf = indptr = place("indptr", indptr)
        self._paged_kv_indices_buf = indices = place("indices", indices) if graph else page_ids(indices)
        if seq_lens is not None:
            seq_lens = seq_lens.flatten().to(self.device, torch.int32, non_blocking, copy=True)
            if seq_lens.shape != last_page_len.shape:
                raise ValueError(
                    f"fmha: seq_lens has {len(seq_lens)} entries for {len(last_page_len)} requests"
                )
            if graph:  # it must read the buffers, which engines refill without a plan
                last_page_len, seq_lens = seq_lens - (indptr.diff() - 1) * page_size, None
        self._paged_kv_last_page_len_buf = last_page_len = place("last_page_len", last_page_len)

        options = ops.make_options(kv_indptr=indptr)
        if seq_lens is None:
            options["kv_last_page_lens"] = last_page_len
        else:
            options["seqlens_k"] = seq_lens
        if block_tables is None:
            return indices, options
        if block_tables.dim() != 2:
            raise ValueError(f"fmha: block_tables must be [B, pages], got {list(block_tables.shape)}")
        return page_ids(block_tables).int(), ops.make_options(seqlens_k=seqlens_k_of(options, page_size))

    def _run_paged(
        self,
        q: Tensor,
        cache: PairOrStack,
        args: tuple[Any, ...],
        scales: tuple[Scale, Scale, Scale],
        kv_cache_sf: PairOrStack | None,
        window_left: int | None,
        sinks: Tensor | None,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Result:
        options, sinks = self._variant(args, sinks)
        caches, cache_scales = split_pages("paged_kv_cache", cache, self._kv_layout), None
        if kv_cache_sf is not None:
            rank = 4 if is_nvfp4(caches[0].dtype) else 3
            cache_scales = split_pages("kv_cache_sf", kv_cache_sf, self._kv_layout, rank)
        k, v, descales = self._caches_and_descales(caches, scales, cache_scales)
        options |= descales
        if window_left is not None:
            options["window_left"] = window_left
        return self._attend(q, k, v, options, sinks, out, lse, return_lse, lse_base, lse_layout)

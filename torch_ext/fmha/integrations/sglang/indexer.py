"""What SGLang's indexer for DeepSeek's sparse attention asks a back end, to choose each row's top-k keys."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import BaseIndexerMetadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from fmha._utils.varlen import cu_seqlens_of, find_requests

from .metadata import Metadata


class IndexerMetadata(BaseIndexerMetadata):
    # The indexer then leaves its results as positions in the request, which is what the op takes.
    force_unfused_topk = True
    attn_metadata = SimpleNamespace(topk_indices_offset=None, shard_q_bounds=None)

    def __init__(self, step: Metadata, batch: ForwardBatch, context: int, page_size: int) -> None:
        self._top_k = DSATopKBackend(get_exec().kernel.dsa_topk_backend).topk_func
        self._lens, self._host_lens = step.seqlens_k.int(), batch.seq_lens_cpu
        self._rows = [1] * len(self._lens) if batch.forward_mode.is_decode() else batch.extend_seq_lens_cpu
        device, ends = self._lens.device, step.cu_seqlens_q[1:]
        rows = torch.arange(sum(self._rows), device=device)
        self._requests = find_requests(step.cu_seqlens_q, rows).int()
        self._row_lens = ((self._lens - ends + 1)[self._requests] + rows).int()
        self._first_keys = cu_seqlens_of(self._lens)[self._requests].int()

        assert step.kv_indptr is not None
        longest, table = int(step.hints.get("max_seqlen_k", context)), step.page_tables[IdSpaceKind.FULL]
        entries = step.kv_indptr[:-1, None] + torch.arange(-(-longest // page_size), device=device)
        self._table = table[entries.clamp_(max=len(table) - 1)]

    def topk_transform(
        self, logits: Tensor, topk: int, ks: Tensor | None = None, ke_offset: Tensor | None = None, **_: Any
    ) -> Tensor:
        """`ke_offset` has the rows' lengths if these are only some rows. The rest is for making slots."""
        return self._top_k(logits, self._row_lens if ke_offset is None else ke_offset, topk, row_starts=ks)

    def get_seqlens_int32(self) -> Tensor:
        return self._lens

    get_indexer_seq_len = get_seqlens_int32

    def get_indexer_seq_len_cpu(self) -> Tensor:
        return self._host_lens

    def get_seqlens_expanded(self) -> Tensor:
        return self._row_lens

    def get_dsa_extend_len_cpu(self) -> list[int]:
        return self._rows

    def get_token_to_batch_idx(self) -> Tensor:
        return self._requests

    def get_indexer_kvcache_range(self) -> tuple[Tensor, Tensor]:
        """Each row's keys among those of all requests, end to end."""
        return self._first_keys, self._first_keys + self._row_lens

    def get_page_table_64(self) -> Tensor:
        return self._table

    get_page_table_1 = get_page_table_64  # asked for only if pages have one token

"""FlashInfer's paged prefill with attention sinks."""

from typing import Any

import torch
from torch import Tensor

from fmha import ops
from fmha._utils.errors import refuse

from .prefill import BatchPrefillWithPagedKVCacheWrapper


class BatchAttentionWithAttentionSinkWrapper(BatchPrefillWithPagedKVCacheWrapper):
    """Called as `run(q, cache, sinks, sm_scale)`. The dtypes, sizes and window that count are the plan's."""

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
    ) -> None:
        refuse(pos_encoding_mode=pos_encoding_mode != "NONE")
        pages = paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf
        buffers = qo_indptr_buf, *pages, custom_mask_buf, mask_indptr_buf
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers, backend)

    def _variant(self, args: tuple[Any, ...], sinks: Tensor | None) -> tuple[ops.Options, Tensor | None]:
        if len(args) != 2 or sinks is not None:
            raise ValueError("fmha: this wrapper is called as run(q, cache, sinks, sm_scale), by position")
        return ops.make_options(softmax_scale=args[1]), args[0]

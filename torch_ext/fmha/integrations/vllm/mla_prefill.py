"""MLA's long prefills, for which vLLM expands the latents into dense keys and values."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from fmha import ops
from fmha._utils.errors import refuse
from fmha._utils.varlen import dense_page_table

from . import NAME


class FmhaMlaPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return NAME

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        refuse(out=out is not None, output_scale=output_scale is not None)
        starts, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        options = ops.Options(kv_indptr=starts, max_seqlen_q=longest, max_seqlen_k=longest, causal=True)
        result = self._attend(q, k, v, starts, options)
        return result if return_softmax_lse else result[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        refuse(out=out is not None)
        options = ops.Options(
            kv_indptr=chunk.cu_seq_lens, max_seqlen_q=chunk.max_query_len, max_seqlen_k=chunk.max_seq_len
        )
        return self._attend(q, k, v, chunk.query_start_loc, options)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, options: ops.Options
    ) -> tuple[Tensor, Tensor]:
        in_order = dense_page_table(len(k), k.device)
        return ops.batch_prefill(q, k, v, starts, in_order, **options | ops.Options(softmax_scale=self.scale))

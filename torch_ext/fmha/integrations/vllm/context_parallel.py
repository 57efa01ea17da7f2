"""Plain attention under vLLM's decode context parallelism, where ranks share KV heads and split the keys."""

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from fmha import ops
from fmha._utils.varlen import dense_page_table

from .metadata import FmhaMetadata

KeysAndValues = tuple[Tensor, Tensor]


class ShardedContext:
    def __init__(self) -> None:
        all_to_all = get_current_vllm_config().parallel_config.dcp_comm_backend == "a2a"
        self._combine = dcp_a2a_lse_reduce if all_to_all else cp_lse_ag_out_rs

    def attend(
        self,
        q: Tensor,
        new: KeysAndValues,
        cache: KeysAndValues,
        step: FmhaMetadata,
        options: ops.Options,
        descales: ops.Options,
    ) -> Tensor:
        """Every rank has the step's new keys, and only its share of the earlier ones.

        So all ranks' heads attend to that share, which needs no mask, and the results return to the heads'
        owners. Each then adds the new keys, and the sinks.
        """
        group, starts = get_dcp_group(), step.query_start_loc
        all_heads = group.all_gather(q.contiguous(), dim=1)
        share = ops.Options(seqlens_k=step.local_context_lens, causal=False, sink_logits=None)
        out, lse = ops.batch_prefill(
            all_heads, *cache, starts, step.block_table, **options | descales | share
        )
        earlier_out, earlier_lse = self._combine(out, lse.T.contiguous(), group, return_lse=True)

        in_order = dense_page_table(len(new[0]), q.device)
        own_rows = ops.Options(kv_indptr=starts, max_seqlen_k=step.max_query_len)
        out, lse = ops.batch_prefill(q, *new, starts, in_order, **options | own_rows)
        return ops.merge_states(torch.stack([earlier_out, out]), torch.stack([earlier_lse.T, lse]))[0]

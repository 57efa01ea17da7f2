"""Turns SGLang's batches into the op's lengths, page tables and masks."""

from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from torch import Tensor

from fmha import ops
from fmha._utils.errors import refuse
from fmha._utils.varlen import cu_seqlens_of

from . import images
from .metadata import GraphBuffers, Metadata
from .tables import first_slots
from .trees import Tree

_EXTEND_MODES = (ForwardMode.EXTEND, ForwardMode.MIXED, ForwardMode.DRAFT_EXTEND_V2)


class Planner:
    def __init__(self, model_runner: Any) -> None:
        model = model_runner.model_config
        self._requests, self._runner_ids = model_runner.req_to_token_pool, model_runner.runner_ids
        self._context = self._requests.req_to_token.shape[1]
        self._has_encoder = model.is_encoder_decoder
        # A decoder's tokens follow its encoder's in the middle of a page.
        self.page_size = 1 if self._has_encoder else model_runner.page_size
        self.layers_with_spans = images.layers_with_spans(model.hf_config)
        self._pools = [IdSpaceKind.FULL]
        if model_runner.token_to_kv_pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW):
            self._pools.append(IdSpaceKind.SLIDING_WINDOW)

    def graph_buffers(self, requests: int, rows: int) -> GraphBuffers:
        return GraphBuffers(requests, rows, self._context, self.page_size)

    def describe(self, batch: ForwardBatch) -> Metadata:
        mode, starts = batch.forward_mode, batch.req_pool_indices.long() * self._context
        if mode.is_target_verify():
            return self._describe_verification(batch, starts)
        refuse(**{f"forward_mode {mode.name}": not mode.is_decode() and mode not in _EXTEND_MODES})
        if mode.is_decode():
            cu_seqlens_q, hints = _uniform_rows(batch.seq_lens, 1)
        else:
            cu_seqlens_q, hints = cu_seqlens_of(batch.extend_seq_lens), ops.Options()
        encoder = None
        if self._has_encoder:
            # This waits for a GPU, as SGLang's own back ends do: a replay has no copy on the host.
            lens = batch.encoder_lens.cpu()
            encoder = self._metadata(cu_seqlens_q, hints, starts, batch.encoder_lens, lens)
            starts = starts + batch.encoder_lens
        step = self._metadata(cu_seqlens_q, hints, starts, batch.seq_lens, self._host_lens(batch))
        step.encoder = encoder
        if self.layers_with_spans and mode.is_extend() and batch.contains_mm_inputs():
            step.image_spans = images.image_spans(batch)
        return step

    def describe_drafts(self, batch: ForwardBatch, branches: int, steps: int) -> Metadata:
        """Each branch as a request, with room for `steps` tokens that `seqlens_k` does not count yet."""
        starts = (batch.req_pool_indices.long() * self._context).repeat_interleave(branches)
        cached = batch.seq_lens.repeat_interleave(branches)
        host_lens = self._host_lens(batch).repeat_interleave(branches) + steps
        slots, kv_indptr = self._first_slots(starts, cached + steps, host_lens)
        if branches > 1:  # their slots follow each other in the request's row; pages have one token
            drafted = cached[:, None] + torch.arange(steps, device=cached.device)
            branch_starts = starts + torch.arange(len(starts), device=cached.device) % branches * steps
            own_slots = self._requests.req_to_token.view(-1)[branch_starts[:, None] + drafted]
            slots[kv_indptr[:-1, None] + drafted] = own_slots
        cu_seqlens_q, hints = _uniform_rows(cached, 1)
        hints["max_seqlen_k"] = _longest(host_lens)
        return Metadata(cu_seqlens_q, cached, self._page_tables(slots), hints, kv_indptr)

    def _describe_verification(self, batch: ForwardBatch, starts: Tensor) -> Metadata:
        drafts = batch.spec_info
        size = drafts.draft_token_num
        lens, host_lens = batch.seq_lens + size, self._host_lens(batch) + size
        step = self._metadata(*_uniform_rows(lens, size), starts, lens, host_lens)
        if drafts.tree_topk != 1:  # a chain's mask is the causal one
            step.tree = Tree.of(drafts.custom_mask, lens, size, int(host_lens.sum()))
        return step

    def _host_lens(self, batch: ForwardBatch) -> Tensor:
        """The lengths, or bounds on them."""
        if batch.seq_lens_cpu is None:
            return torch.full((len(batch.seq_lens),), self._context, device="cpu")
        return batch.seq_lens_cpu

    def _metadata(
        self, cu_seqlens_q: Tensor, hints: ops.Options, starts: Tensor, lens: Tensor, host_lens: Tensor
    ) -> Metadata:
        slots, kv_indptr = self._first_slots(starts, lens, host_lens)
        hints = hints | ops.Options(max_seqlen_k=_longest(host_lens))
        return Metadata(cu_seqlens_q, lens, self._page_tables(slots), hints, kv_indptr)

    def _first_slots(self, starts: Tensor, lens: Tensor, host_lens: Tensor) -> tuple[Tensor, Tensor]:
        return first_slots(self._requests.req_to_token, starts, lens, int(host_lens.sum()), self.page_size)

    def _page_tables(self, slots: Tensor) -> dict[IdSpaceKind, Tensor]:
        tables = {}
        for pool in self._pools:
            ids = slots if pool == IdSpaceKind.FULL else self._runner_ids.ids_in(pool, slots)
            tables[pool] = ids if self.page_size == 1 else ids // self.page_size
        return tables


def _uniform_rows(lens: Tensor, rows: int) -> tuple[Tensor, ops.Options]:
    return torch.arange(0, len(lens) * rows + 1, rows, device=lens.device), ops.Options(max_seqlen_q=rows)


def _longest(host_lens: Tensor) -> int:
    """Under data parallelism, an idle rank's batch may have no requests."""
    return int(host_lens.max()) if len(host_lens) else 0

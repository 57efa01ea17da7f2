"""What FlashInfer's wrappers share: their attributes, and the call that `run` makes."""

from typing import Any

import torch
from torch import Tensor

from fmha import formats, ops
from fmha._utils.errors import refuse
from fmha._utils.varlen import dense_page_table
from fmha.compat._adapter import check_choice

from . import _nvfp4
from ._alibi import alibi
from ._arguments import Result, Scale, product, unless_one
from ._buffers import Buffers
from ._lse import check_lse, with_lse
from ._masks import add_mask
from ._plan import Plan, planned
from ._rope import Rope


class Wrapper:
    """Engines read and set FlashInfer's private attributes, so those keep its names."""

    _is_sink_variant = False

    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        backend: str,
        graph_buffers: dict[str, Tensor | None] | None,
        batch_invariant: bool,
    ) -> None:
        check_choice("kv_layout", kv_layout, "NHD", "HND")
        check_choice("backend", backend, "auto", "fa2", "fa3", "cutlass")
        self.device = workspace.device
        self.is_cuda_graph_enabled = graph_buffers is not None
        self._kv_layout = kv_layout
        self._backend = "fa2" if backend == "auto" else backend
        self._batch_invariant = batch_invariant
        self._buffers = Buffers(self.device, graph_buffers)
        self._plan: Plan | None = None
        self._max_total_num_rows: int | None = None
        self._pin_memory_int_workspace_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.reset_workspace_buffer(workspace, workspace.new_empty(0, dtype=torch.uint8))
        self._set_scores(False, "NONE", -1, None, None)

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """The op needs no workspace, so these are only kept for the caller."""
        self._float_workspace_buffer = float_workspace_buffer
        self._int_workspace_buffer = int_workspace_buffer

    def _set_scores(
        self,
        causal: bool,
        pos_encoding_mode: str,
        window_left: int,
        logits_soft_cap: float | None,
        sm_scale: float | None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> None:
        check_choice("pos_encoding_mode", pos_encoding_mode, "NONE", "ROPE_LLAMA", "ALIBI")
        self._rope = Rope(rope_scale or 1.0, rope_theta or 1e4)
        self._causal = causal
        self._pos_encoding_mode = pos_encoding_mode
        self._window_left = window_left
        self._logits_soft_cap = logits_soft_cap or 0.0
        self._sm_scale = sm_scale

    def _splits(self, fixed_split_size: int | None, disable_split_kv: bool) -> ops.Options:
        """A caller fixes the split size so that the batch changes no bit, which here means no split."""
        unsplit = disable_split_kv or (fixed_split_size or 0) > 0
        return ops.make_options(num_splits=1 if unsplit else 0, batch_invariant=self._batch_invariant)

    def _set_plan_with_mask(
        self, plan: Plan, custom_mask: Tensor | None, packed_custom_mask: Tensor | None, non_blocking: bool
    ) -> None:
        mask = add_mask(plan, self._buffers, custom_mask, packed_custom_mask, non_blocking)
        if not self.is_cuda_graph_enabled:  # under a graph, this attribute stays the caller's buffer
            self._custom_mask_buf = mask
        self._plan = plan

    def _planned(self) -> Plan:
        return planned(self._plan)

    def _variant(self, args: tuple[Any, ...], sinks: Tensor | None) -> tuple[ops.Options, Tensor | None]:
        """The options and sinks that `run`'s extra arguments stand for."""
        if not self._is_sink_variant:
            refuse(args=args)
            return ops.make_options(), sinks
        if len(args) != 2 or sinks is not None:
            raise ValueError("fmha: this wrapper is called as run(q, cache, sinks, sm_scale), by position")
        return ops.make_options(softmax_scale=args[1]), args[0]

    def _caches_and_descales(
        self,
        caches: tuple[Tensor, Tensor],
        scales: tuple[Scale, Scale, Scale],
        cache_scales: tuple[Tensor, Tensor] | None,
    ) -> tuple[Tensor, Tensor, ops.Options]:
        """K and V in the op's dtype, and the options for the scales of q, K and V and for `kv_cache_sf`."""
        q, k, v = (unless_one(scale) for scale in scales)
        if _nvfp4.is_nvfp4(caches[0].dtype):
            keys, values = _nvfp4.views(caches, cache_scales)
            global_descales = ops.make_options(q_descale=product(q, k), out_scale=v)
            return keys.cache, values.cache, formats.options(keys, values) | global_descales
        if self._planned().scales_per_token:
            if cache_scales is None or k is not None or v is not None:
                raise ValueError("fmha: use_token_head_sf needs kv_cache_sf, and no k_scale or v_scale")
            k, v = cache_scales
        elif cache_scales is not None:
            raise ValueError("fmha: kv_cache_sf needs an NVFP4 cache, or use_token_head_sf")
        return *caches, ops.make_options(q_descale=q, k_descale=k, v_descale=v)

    def _attend(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        given: ops.Options,
        sinks: Tensor | None,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        lse_base: str,
        lse_layout: str,
    ) -> Result:
        plan = self._planned()
        plan.layer.check(q, k_cache, v_cache)
        check_lse(lse, q, lse_layout, lse_base)
        rows = len(q)
        if self._max_total_num_rows is not None and rows > self._max_total_num_rows:
            raise ValueError(f"fmha: q has {rows} rows, but max_total_num_rows is {self._max_total_num_rows}")

        options = plan.options | ops.make_options(
            causal=self._causal and "custom_mask" not in plan.options,
            window_left=self._window_left,
            logits_soft_cap=self._logits_soft_cap,
            softmax_scale=self._sm_scale,
            sink_logits=sinks,
        )
        options |= given
        shift = None
        if self._pos_encoding_mode == "ALIBI":
            biased, shift = alibi(q, plan.qo_indptr, plan.kv_lens(), options)
            options |= biased
        table = dense_page_table(len(k_cache), q.device) if plan.page_table is None else plan.page_table
        if self._pos_encoding_mode == "ROPE_LLAMA":
            q, k_cache, v_cache, table = self._rope.apply(q, k_cache, v_cache, table, plan, options)
        out, natural = plan.attend(q, k_cache, v_cache, table, out, options)
        if shift is not None:
            natural = natural + shift
        return with_lse(out, natural, lse, return_lse, lse_base, lse_layout)

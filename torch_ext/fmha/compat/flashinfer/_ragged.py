"""FlashInfer's prefill over packed keys."""

from functools import partialmethod
from typing import Any

from torch import Tensor

from fmha import ops
from fmha._utils.copies import with_unit_stride
from fmha._utils.errors import refuse
from fmha.compat._adapter import hint

from ._arguments import DType, PairOrStack, Result, Scale
from ._masks import reserve_mask
from ._plan import Layer, Plan
from ._variants import is_sink_variant
from ._wrapper import Wrapper


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    """K and V are `[tokens, Hk, D]`, or `[Hk, tokens, D]` in the layout `HND`."""

    _sinks: Tensor | None = None  # `run` has no such argument, so callers set this

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        refuse(variant_owns_mask=variant_owns_mask)
        self._is_sink_variant = is_sink_variant(jit_args, jit_kwargs)
        buffers = {"qo_indptr_buf": qo_indptr_buf, "kv_indptr_buf": kv_indptr_buf} if use_cuda_graph else None
        super().__init__(float_workspace_buffer, kv_layout, backend, buffers, batch_invariant)
        reserve_mask(self._buffers, custom_mask_buf, mask_indptr_buf)
        self._custom_mask_buf = custom_mask_buf

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
    ) -> None:
        """Moves the batch's description to the device. It never waits for one."""
        refuse(
            prefix_len_ptr=prefix_len_ptr is not None,
            token_pos_in_items_ptr=token_pos_in_items_ptr is not None,
            token_pos_in_items_len=token_pos_in_items_len,
            max_item_len_ptr=max_item_len_ptr is not None,
            seq_lens_q=seq_lens_q is not None,
            v_indptr=v_indptr is not None,
            o_indptr=o_indptr is not None,
            use_token_head_sf=use_token_head_sf,
            **{"seq_lens with use_cuda_graph": seq_lens is not None and self.is_cuda_graph_enabled},
        )
        dtypes = q_data_type, kv_data_type, o_data_type
        layer = Layer((num_qo_heads, num_kv_heads), (head_dim_qk, head_dim_vo), 1, dtypes)
        self._set_scores(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        qo_indptr = self._buffers.place("qo_indptr_buf", qo_indptr, non_blocking)
        options = self._splits(fixed_split_size, disable_split_kv) | ops.make_options(
            kv_indptr=self._buffers.place("kv_indptr_buf", kv_indptr, non_blocking),
            max_seqlen_q=hint(max_token_per_sequence, uniform_q_len),
            max_seqlen_k=hint(max_sequence_kv),
        )
        if seq_lens is not None:
            options["seqlens_k"] = self._buffers.place("seq_lens", seq_lens.flatten().int(), non_blocking)
        plan = Plan(qo_indptr, None, options, layer, scales_per_token=False)
        self._set_plan_with_mask(plan, custom_mask, packed_custom_mask, non_blocking)

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Any,
        q_scale: Scale = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        kv_cache_sf: PairOrStack | None = None,
    ) -> Result:
        """Returns `out`, or `(out, lse)` with `return_lse`; by default `lse` is `[T, Hq]`, in base 2."""
        options, sinks = self._variant(args, self._sinks)
        refuse(o_scale=o_scale is not None)

        def as_pages(both: PairOrStack) -> tuple[Tensor, Tensor]:
            parts = both.unbind(1) if isinstance(both, Tensor) else both
            token_dim = int(self._kv_layout == "HND")
            k, v = (with_unit_stride(x).movedim(token_dim, 0)[:, None] for x in parts)
            return k, v

        cache_scales = None if kv_cache_sf is None else as_pages(kv_cache_sf)
        k, v, descales = self._caches_and_descales(
            as_pages((k, v)), (q_scale, k_scale, v_scale), cache_scales
        )
        return self._attend(q, k, v, options | descales, sinks, out, lse, return_lse, lse_base, lse_layout)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Result:
        """The older form of `run`, whose arguments replace the plan's."""
        self._set_scores(
            causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = partialmethod(run, return_lse=True)
    forward_return_lse = partialmethod(forward, return_lse=True)

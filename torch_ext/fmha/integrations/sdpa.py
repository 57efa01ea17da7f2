"""fmha as torch's flash attention, behind `scaled_dot_product_attention` and `varlen_attn`. See docs/sdpa.md.

`import fmha` offers the name. This module is loaded when that is first activated.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmha import ops
from fmha._utils.errors import refuse
from fmha.compat import _adapter

_CPU_SDPA = "aten::_scaled_dot_product_flash_attention_for_cpu"
# A GPU's SDPA calls the first of these. torch 2.10 lacks the second.
_FORWARD, _FORWARD_INTO = "_flash_attention_forward", "_flash_attention_forward_no_dropout_inplace"
_MOST_GPU_HEAD_SIZE = 256  # above it the kernels are the slow ones on most targets


class Activation:
    """Overrides torch's kernels until `remove`."""

    def __init__(self) -> None:
        self._aten, self._own = (
            torch.library.Library("aten", "IMPL"),
            torch.library.Library("fmha", "FRAGMENT"),
        )
        # torch_ext/csrc/cpu/dense_ops.cpp hands back through this op what it does not take.
        self._own.define(
            "_torch_sdpa(Tensor q, Tensor k, Tensor v, float dropout_p, bool is_causal, *, "
            "Tensor? attn_mask, float? scale) -> (Tensor, Tensor)"
        )
        stock_sdpa = torch.library.get_kernel(_CPU_SDPA, "CPU")
        self._own.impl("_torch_sdpa", partial(_call_stock, stock_sdpa), "CPU", with_keyset=True)
        keys = ["CPU", "CUDA"] if torch.ops.fmha.built_targets() else ["CPU"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, ours in ((_FORWARD, _forward), (_FORWARD_INTO, _forward_into)):
                for key in keys if hasattr(torch.ops.aten, name) else ():
                    stock = torch.library.get_kernel(f"aten::{name}", key) if key == "CUDA" else None
                    self._aten.impl(name, partial(_ours_or_stock, ours, stock), key, with_keyset=True)
            # torch warns of a process's first override, and past this filter if C++ makes it.
            self._aten.impl(_CPU_SDPA, partial(_call_stock, stock_sdpa), "CPU", with_keyset=True)
        torch.ops.fmha._override_cpu_sdpa(True)

    def remove(self) -> None:
        torch.ops.fmha._override_cpu_sdpa(False)
        del self._aten, self._own  # a library's kernels end with it


def _call_stock(kernel: Any, keyset: Any, *args: Any, **options: Any) -> Any:
    return kernel.call_boxed(keyset, *args, **options)


def _ours_or_stock(ours: Callable[..., Any], stock: Any, keyset: Any, *args: Any, **options: Any) -> Any:
    """The op checks its arguments before it launches anything. On the CPU, torch has no kernel of its own."""
    try:
        return ours(*args, **options)
    except (RuntimeError, ValueError):
        if stock is None:
            raise
    return _call_stock(stock, keyset, *args, **options)


def _forward(q: Tensor, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    like = torch.empty_like(q)  # a compiled graph expects these strides
    out, lse = _attend(None if like.is_contiguous() else like, q, *args, **options)
    # The state of dropout's generator, which torch's backward pass takes in any case.
    seed_shape, dtype = ((), torch.int64) if torch.version.hip else ((2,), torch.uint64)
    return out, lse, q.new_empty(seed_shape, dtype=dtype), q.new_empty((), dtype=dtype), q.new_empty(0)


def _forward_into(*args: Any, **options: Any) -> Tensor:
    return _attend(*args, **options)[1]


def _attend(
    out: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """These are flash-attn 2's layouts and conventions."""
    refuse(
        dropout_p=dropout_p != 0,
        return_debug_mask=return_debug_mask,
        head_size=q.is_cuda and q.shape[-1] > _MOST_GPU_HEAD_SIZE,
    )
    options = _adapter.splits(num_splits or 0) | ops.make_options(
        causal=is_causal,
        softmax_scale=scale,
        window_left=-1 if window_size_left is None else max(window_size_left, -1),
        window_right=-1 if window_size_right is None else max(window_size_right, -1),
        seqlens_k=seqused_k,
        alibi_slopes=alibi_slopes,
        max_seqlen_q=max_q,
        max_seqlen_k=max_k,
    )
    out, lse = _adapter.attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, block_table=block_table, out=out, **options
    )
    return out, _adapter.empty_rows_as_plus_inf(lse)

"""Converts the batch layouts of flash-attn, aiter and FlashInfer to one call of the op."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import Unpack

from fmha import ops
from fmha._utils.copies import cat, needs_padding, overwrite, with_padded_heads, with_unit_stride
from fmha._utils.varlen import dense_page_table, uniform_cu_seqlens
from fmha.compat._latents import attend_joined, joined
from fmha.compat._left_padding import attend_left_padded
from fmha.compat._unused_rows import UsedRows


def attend_paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    out: Tensor | None = None,
    **options: Unpack[ops.Options],
) -> tuple[Tensor, Tensor]:
    """The op, into `out` if that is given. A cache is never copied."""
    tensors = with_unit_stride(q), k_cache, v_cache, cu_seqlens_q, page_table
    if out is None:
        return ops.batch_prefill(*tensors, **options)
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)
    ops.batch_prefill_out(*tensors, out, lse, **options)
    return out, lse


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    block_table: Tensor | None = None,
    leftpad: Tensor | None = None,
    seqused_q: Tensor | None = None,
    qv: Tensor | None = None,
    out: Tensor | None = None,
    **options: Unpack[ops.Options],
) -> tuple[Tensor, Tensor]:
    """Attention in flash-attn's layouts.

    With `cu_seqlens_q`, q is `[T, Hq, D]` and `lse` `[Hq, T]`. Without, they are `[B, rows, Hq, D]` and
    `[B, Hq, rows]`. K and V are pages, or else packed or batched. `qv . v` is added to each score.
    With `seqused_q`, each request has only that many of its first rows, and the others are padding.
    """
    batch_shape = q.shape[:-2]
    q, starts = packed("q", q, cu_seqlens_q)
    if cu_seqlens_q is None:
        options["max_seqlen_q"] = batch_shape[1]
    # Only when it runs can a compiled call see where a cache's K and V lie.
    join_later = qv is not None and block_table is not None and torch.compiler.is_compiling()
    if qv is not None:
        if qv.shape != (*batch_shape, q.shape[1], v.shape[-1]):
            raise ValueError(f"fmha: qv must have q's shape with v's head size, got {list(qv.shape)}")
        q = cat([qv.flatten(0, -3), q], -1)
        if not join_later:
            k = joined(v, k, may_copy=block_table is None)
            v = k[..., : v.shape[-1]]

    head_size, value_size = q.shape[-1], v.shape[-1]
    # flash-attn also copies a cache whose head size its kernels cannot read.
    if block_table is None or (qv is None and k.dim() == 4 and needs_padding(q, v)):
        q, k, v = with_padded_heads(q, k, v)
        if options.get("softmax_scale") is None and q.shape[-1] != head_size:
            options["softmax_scale"] = head_size**-0.5
    if block_table is None:
        k, v, block_table = _as_pages(k, v, cu_seqlens_k, options)
    elif options.get("seqlens_k") is None:
        if cu_seqlens_k is None:
            raise ValueError("fmha: block_table needs cu_seqlens_k or seqused_k")
        options["seqlens_k"] = cu_seqlens_k.diff()

    used = None if seqused_q is None else UsedRows(starts, seqused_q, len(q))
    if used is not None:
        q, starts = q[used.sources], used.cu_seqlens

    if leftpad is not None:
        q = with_unit_stride(q)
        result, lse = attend_left_padded(q, k, v, starts, block_table, leftpad, join_later, **options)
    elif join_later:
        result, lse = attend_joined(q, k, v, starts, block_table, **options)
    elif cu_seqlens_q is not None and v.shape[-1] == value_size and used is None:
        return attend_paged(q, k, v, starts, block_table, out, **options)
    else:
        result, lse = attend_paged(q, k, v, starts, block_table, **options)
    if used is not None:
        result, lse = used.restore(result, lse)
    result = result[..., :value_size].unflatten(0, batch_shape).contiguous()
    if cu_seqlens_q is None:
        lse = lse.unflatten(1, batch_shape).transpose(0, 1).contiguous()
    return into(out, result), lse


def into(out: Tensor | None, result: Tensor) -> Tensor:
    """`result`, in the caller's `out` if there is one."""
    if out is not None and out.shape != result.shape:
        raise ValueError(f"fmha: out must be {list(result.shape)}, got {list(out.shape)}")
    return result if out is None else overwrite(out, result)


def packed(name: str, x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """`x` as `[T, H, D]`, and where each request's rows start."""
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"fmha: {name} must be [tokens, H, D] with cumulative lengths, or [B, tokens, H, D] without; "
            f"got {list(x.shape)} {'without' if cu_seqlens is None else 'with'}"
        )
    if cu_seqlens is None:
        return x.flatten(0, 1), uniform_cu_seqlens(len(x), x.shape[1], x.device)
    return x, cu_seqlens


def unstacked(name: str, x: Tensor, parts: int, rank: int) -> tuple[Tensor, ...]:
    """Views of the q, K and V that flash-attn's packed functions take in one tensor."""
    if x.dim() != rank or x.shape[-3] != parts:
        leading = "B, tokens" if rank == 5 else "tokens"
        raise ValueError(f"fmha: {name} must be [{leading}, {parts}, H, D], got {list(x.shape)}")
    return x.unbind(-3)


def check_choice(name: str, value: str | int, *accepted: str | int) -> None:
    if value not in accepted:
        raise ValueError(f"fmha: {name} is {value!r}; accepted: {', '.join(map(str, accepted))}")


def window(window_size: Sequence[int] | None) -> ops.Options:
    if window_size is None:
        return ops.make_options()
    if len(window_size) != 2:
        raise ValueError(f"fmha: window_size must be (left, right), got {window_size}")
    return ops.make_options(window_left=window_size[0], window_right=window_size[1])


def hint(*lengths: int | Tensor | None) -> int | Tensor:
    """The first that is given, as the op's `max_seqlen_q` or `max_seqlen_k`."""
    return next((length for length in lengths if length is not None), 0)


def fp8_descales(
    q: Tensor, k: Tensor, q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None
) -> ops.Options:
    """Engines pass descales whatever the dtype, and the peers read them only for FP8."""
    return ops.make_options(
        q_descale=q_descale if q.element_size() == 1 else None,
        k_descale=k_descale if k.element_size() == 1 else None,
        v_descale=v_descale if k.element_size() == 1 else None,
    )


def splits(num_splits: int) -> ops.Options:
    """vLLM and SGLang ask for one split in their deterministic modes, which need more than not splitting."""
    return ops.make_options(num_splits=num_splits, batch_invariant=num_splits == 1)


def empty_rows_as_plus_inf(lse: Tensor) -> Tensor:
    """As flash-attn 2 marks a row that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _as_pages(
    k: Tensor, v: Tensor, cu_seqlens_k: Tensor | None, options: ops.Options
) -> tuple[Tensor, Tensor, Tensor]:
    """Dense keys as a pool and its table. The table's other parts go into `options`."""
    if cu_seqlens_k is None and k.dim() == 4:
        if k.shape[1]:  # a page for each request
            if options.get("seqlens_k") is None:
                options["seqlens_k"] = k.new_full((len(k),), k.shape[1], dtype=torch.int32)
            options["max_seqlen_k"] = k.shape[1]
            return k, v, dense_page_table(len(k), k.device)[:, None]
        (k, cu_seqlens_k), v = packed("k", k, None), v.flatten(0, 1)
    if k.dim() != 3:
        raise ValueError(f"fmha: without block_table, k must be [tokens, Hk, D], got {list(k.shape)}")
    if cu_seqlens_k is None:
        raise ValueError("fmha: without block_table, cu_seqlens_k is needed")
    options["kv_indptr"] = cu_seqlens_k
    return k, v, dense_page_table(len(k), k.device)

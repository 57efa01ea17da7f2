"""The GPU kernels that are installed. A "dense" route gets its keys gathered and dequantized, untimed."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha.testing import Batch

from . import mla_peer
from .routes import Call, Route, causal_bias, dense_requests, pages_of_requests
from .workloads import Workload

_FLASHINFER_WORKSPACE_BYTES = 256 << 20
_FLASH_ATTN_PAGE_MULTIPLE = 256
_MOST_FLEX_COMPILATIONS = 2

Operands = tuple[Tensor, Tensor, Tensor]


def routes(workload: Workload) -> list[Route]:
    found = [Route("torch flash", "dense", torch_flash), Route("flex_attention", "dense", flex)]
    if not torch.version.hip:
        found.append(Route("torch cuDNN", "dense", partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION)))
    if find_spec("aiter"):
        found.append(Route("aiter", "paged", aiter))
    if find_spec("flashinfer"):
        found.append(Route("FlashInfer", "paged", flashinfer))
    if find_spec("flash_attn"):
        paged = workload.shape.page_size % _FLASH_ATTN_PAGE_MULTIPLE == 0 and not workload.shape.cache_dtype
        prepare = partial(flash_attn, module="flash_attn", paged=paged)
        found.append(Route("flash-attn", "paged" if paged else "dense", prepare))
    if find_spec("flash_attn_interface"):
        found.append(
            Route("flash-attn 3", "dense", partial(flash_attn, module="flash_attn_interface", paged=False))
        )
    return mla_peer.in_place_of(workload, found) if workload.shape.v_inside_k else found


def torch_flash(workload: Workload, batch: Batch) -> Call:
    # Unlike `is_causal` in the public function, this op aligns the mask with the last key.
    arguments = (batch.q, *_dense(workload, batch), *_ragged_lengths(workload, batch))
    run = partial(torch.ops.aten._flash_attention_forward, *arguments, 0.0, workload.shape.causal, False)
    return Call(run, _first)


def sdpa(workload: Workload, batch: Batch, backend: SDPBackend) -> Call:
    def bind(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
        q_len, kv_len = q.shape[2], k.shape[2]
        masked = workload.shape.causal and q_len > 1
        bias = causal_bias(q_len, kv_len, q.dtype, q.device) if masked and q_len < kv_len else None
        is_causal = masked and bias is None
        return partial(scaled_dot_product_attention, q, k, v, bias, is_causal=is_causal, enable_gqa=True)

    calls = [bind(*operands) for operands in _equal_runs(workload, batch)]

    def run() -> list[Tensor]:
        with sdpa_kernel(backend):
            return [call() for call in calls]

    return Call(run, _join_runs)


def flex(workload: Workload, batch: Batch) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # or earlier workloads would use up the limit on recompilation
    compiled = torch.compile(flex_attention, dynamic=False)

    def bind(operands: Operands, visible: Callable[..., Tensor] | None) -> Callable[[], Any]:
        q, k, _ = operands
        mask = visible and create_block_mask(visible, None, None, q.shape[2], k.shape[2], device=q.device)
        return partial(compiled, *operands, block_mask=mask, enable_gqa=True)

    def causal(q: Tensor, k: Tensor, _: Tensor) -> Callable[..., Tensor] | None:
        offset = k.shape[2] - q.shape[2]
        return (
            (lambda b, h, row, key: key <= row + offset) if workload.shape.causal and q.shape[2] > 1 else None
        )

    runs = _equal_runs(workload, batch)
    if len(runs) <= _MOST_FLEX_COMPILATIONS:
        calls = [bind(operands, causal(*operands)) for operands in runs]
    else:
        q, k, v = (rows.transpose(0, 1)[None] for rows in (batch.q, *_dense(workload, batch)))
        first, last = _key_bounds(workload, q.device)
        calls = [bind((q, k, v), lambda b, h, row, key: (first[row] <= key) & (key <= last[row]))]
    return Call(lambda: [call() for call in calls], _join_runs)


def aiter(workload: Workload, batch: Batch) -> Call:
    kv_indptr, pages, last_page_lens = _flat_table(workload, batch)
    pages = torch.nn.functional.pad(pages, (0, 256))  # its kernel may read past the end
    run = partial(
        import_module("aiter").mha_batch_prefill_func,
        *(batch.q, batch.k_cache, batch.v_cache, batch.cu_seqlens_q, kv_indptr, pages),
        *(max(workload.q_lens), max(workload.kv_lens)),
        causal=workload.shape.causal,
        kv_last_page_lens=last_page_lens,
    )
    return Call(run, _first)


def flashinfer(workload: Workload, batch: Batch) -> Call:
    shape = workload.shape
    workspace = batch.q.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
    wrapper.plan(
        *(batch.cu_seqlens_q, *_flat_table(workload, batch)),
        *(shape.heads, shape.kv_heads, shape.head_dim, shape.page_size),
        causal=shape.causal,
        q_data_type=shape.dtype,
        kv_data_type=shape.kv_dtype,
    )
    return Call(partial(wrapper.run, batch.q, (batch.k_cache, batch.v_cache)), _first)


def flash_attn(workload: Workload, batch: Batch, module: str, paged: bool) -> Call:
    k, v = (batch.k_cache, batch.v_cache) if paged else _dense(workload, batch)
    run = partial(
        import_module(module).flash_attn_varlen_func,
        *(batch.q, k, v, *_ragged_lengths(workload, batch)),
        causal=workload.shape.causal,
        **({"block_table": batch.page_table} if paged else {}),
    )
    return Call(run, _first)


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _dense(workload: Workload, batch: Batch) -> tuple[Tensor, Tensor]:
    _, k, v = zip(*dense_requests(workload, batch), strict=True)
    return torch.cat(k), torch.cat(v)


def _ragged_lengths(workload: Workload, batch: Batch) -> tuple[Tensor, Tensor, int, int]:
    cu_seqlens_k = batch.cu_seqlens_q.new_tensor([0, *accumulate(workload.kv_lens)])
    return batch.cu_seqlens_q, cu_seqlens_k, max(workload.q_lens), max(workload.kv_lens)


def _flat_table(workload: Workload, batch: Batch) -> Operands:
    pages = pages_of_requests(workload, batch)
    last_page_lens = [(kv_len - 1) % workload.shape.page_size + 1 for kv_len in workload.kv_lens]
    as_indices = batch.page_table.new_tensor
    return as_indices([0, *accumulate(map(len, pages))]), torch.cat(pages), as_indices(last_page_lens)


def _equal_runs(workload: Workload, batch: Batch) -> list[Operands]:
    """q, K and V as `[B, heads, tokens, D]`, for each run of requests of equal lengths."""
    runs = [(len(list(same)), *lengths) for lengths, same in groupby(workload.requests)]

    def cut(rows: Tensor, length_index: int) -> list[Tensor]:
        pieces = rows.split([run[0] * run[length_index] for run in runs])
        return [
            piece.unflatten(0, (run[0], -1)).transpose(1, 2) for piece, run in zip(pieces, runs, strict=True)
        ]

    k, v = _dense(workload, batch)
    return list(zip(cut(batch.q, 1), cut(k, 2), cut(v, 2), strict=True))


def _join_runs(outs: list[Tensor]) -> Tensor:
    return torch.cat([out.transpose(1, 2).flatten(0, 1) for out in outs])


def _key_bounds(workload: Workload, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first and last key that each row sees, when all requests lie end to end."""
    bounds = [
        (end - kv_len, end - q_len + row if workload.shape.causal else end - 1)
        for (q_len, kv_len), end in zip(workload.requests, accumulate(workload.kv_lens), strict=True)
        for row in range(q_len)
    ]
    first, last = torch.tensor(bounds, device=device).T.contiguous()
    return first, last

"""PyTorch on an absorbed MLA decode: gather the latents once, and use them as K and V for all heads."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fmha.testing import Batch

from .routes import Call, Route, left_out
from .workloads import Workload, dtype_name

# From q `[B, Hq, D]`, the latents `[B, keys, D]` and Dv, to `[B, Hq, Dv]`. Heads serve as rows.
Attend = Callable[[Tensor, Tensor, int], Tensor]


def _bmm(q: Tensor, latents: Tensor, v_head_dim: int) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ latents.mT
    return scores.softmax(-1) @ latents[..., :v_head_dim]


def _transposed_bmm(q: Tensor, latents: Tensor, v_head_dim: int) -> Tensor:
    scores = latents @ (q * q.shape[-1] ** -0.5).mT
    return scores.mT.softmax(-1) @ latents[..., :v_head_dim]


def _sdpa(q: Tensor, latents: Tensor, v_head_dim: int) -> Tensor:
    # The CPU's fused kernel needs equal head sizes, so all of K stands for V.
    k = latents[:, None]
    return scaled_dot_product_attention(q[:, None], k, k)[:, 0, :, :v_head_dim]


_METHODS: dict[str, Attend] = {"bmm": _bmm, "transposed bmm": _transposed_bmm, "sdpa": _sdpa}


def routes(workload: Workload) -> list[Route]:
    """One request at a time keeps its latents in the CPU's cache; all at once makes fewer calls."""
    dtypes = dict.fromkeys([torch.float32, workload.shape.dtype])
    return [
        Route(
            "PyTorch",
            f"{dtype_name(dtype)}, {method}" + (", batched" if batched else ""),
            partial(_prepare, dtype=dtype, attend=_METHODS[method], batched=batched),
        )
        for dtype, method, batched in product(dtypes, _METHODS, (False, True))
    ]


def in_place_of(workload: Workload, others: Sequence[Route]) -> list[Route]:
    """These routes, and the reason why other peers' do not run."""
    return routes(workload) + left_out(others, "this benchmark does not call it for absorbed MLA")


def _prepare(workload: Workload, batch: Batch, dtype: torch.dtype, attend: Attend, batched: bool) -> Call:
    shape, kv_len = workload.shape, workload.kv_lens[0]
    if shape.kv_heads > 1 or set(workload.requests) != {(1, kv_len)} or (shape.top_k or 0) > kv_len:
        raise NotImplementedError("it takes decodes of one length on one KV head, with full lists")
    step, keys = len(batch.q) if batched else 1, shape.top_k or kv_len
    # What is gathered: tokens if there are lists, or else whole pages.
    source = batch.k_cache.flatten(0, 1) if shape.top_k else batch.k_cache
    gathered = source.new_empty(step * (shape.top_k or batch.page_table.shape[1]), *source.shape[1:])
    latents = gathered.view(step, -1, shape.head_dim)[:, :keys]
    converted = latents if latents.dtype == dtype else torch.empty_like(latents, dtype=dtype)

    def slots() -> Tensor:
        """Timed, since each layer has its own lists."""
        listed = batch.options["key_indices"].long()
        return (
            batch.page_table.gather(1, listed // shape.page_size) * shape.page_size + listed % shape.page_size
        )

    def run() -> Tensor:
        out = batch.q.new_empty(*batch.q.shape[:2], shape.value_size)
        parts = batch.q.to(dtype), out, slots() if shape.top_k else batch.page_table
        for q, own_out, indices in zip(*(part.split(step) for part in parts), strict=True):
            torch.index_select(source, 0, indices.flatten(), out=gathered)
            own_out.copy_(attend(q, converted.copy_(latents), shape.value_size))
        return out

    return Call(run)

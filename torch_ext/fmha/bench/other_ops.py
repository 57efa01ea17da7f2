"""The routes and checks of `select_keys` and `quantize_kv`."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import fmha
from fmha._utils.conversions import as_bits, decode, descaled
from fmha.testing import Batch, Selection, assert_selected, reference_quantize_kv
from fmha.testing.batch import copy_of

from .checks import WrongOutput
from .routes import Call, Route, gather, pages_of_requests
from .workloads import Workload, dtype_name

_CHECKED_ROWS = 8
_LEAST_AGREEMENT = 0.9  # a peer's 16-bit scores choose other keys near the cut


def _selection(batch: Batch, top_k: int) -> Selection:
    options = {
        name: x for name, x in batch.options.items() if name in ("seqlens_k", "k_descale", "max_seqlen_k")
    }
    weights = batch.q[..., 0].float()
    return Selection(batch.q, batch.k_cache, weights, batch.cu_seqlens_q, batch.page_table, top_k, options)


def _select(workload: Workload, batch: Batch) -> Call:
    call = _selection(batch, workload.top_k)
    return Call(partial(fmha.select_keys, *call.args, **call.options))


class SelectedKeys:
    """As `OurOutput`. The reference judges rows from every part of the batch."""

    def __init__(self, lists: Tensor, batch: Batch) -> None:
        self._lists, call = lists.clone(), _selection(batch, lists.shape[1])
        starts, lengths = batch.cu_seqlens_q, batch.options["seqlens_k"]
        for row in torch.linspace(0, len(lists) - 1, _CHECKED_ROWS).long().unique().tolist():
            b, rows = int((starts <= row).sum()) - 1, slice(row, row + 1)
            alone = call.replace(
                q=call.q[rows],
                weights=call.weights[rows],
                cu_seqlens_q=starts.new_tensor([0, 1]),
                page_table=call.page_table[b, None],
                seqlens_k=lengths[b, None] - (starts[b + 1] - 1 - row),
            )
            try:
                assert_selected(lists[rows], *alone.args, **alone.options)
            except AssertionError as error:
                raise WrongOutput(f"request {b}, with row {row} alone: {error}") from error

    def compare_with_peer(self, theirs: Tensor) -> None:
        ours, theirs = self._lists, theirs.int().sort().values
        found = theirs.gather(1, torch.searchsorted(theirs, ours).clamp(max=ours.shape[1] - 1)) == ours
        if (agreement := float(found[ours >= 0].float().mean())) < _LEAST_AGREEMENT:
            raise ValueError(f"it chose only {agreement:.0%} of fmha's keys")

    def compare_with_repeat(self, again: Tensor) -> None:
        if not torch.equal(again, self._lists):
            raise WrongOutput("a repeated call chose other keys")


def _select_in_pytorch(workload: Workload, batch: Batch, dtype: torch.dtype, chunk: int) -> Call:
    call, pages = _selection(batch, workload.top_k), pages_of_requests(workload, batch)
    descale = call.options.get("k_descale")

    def keys_of(own_pages: Tensor, kv_len: int) -> tuple[Tensor, Tensor | None]:
        """With the descales, if each key has one: as they are positive, they can multiply its score."""
        k = gather(as_bits(call.k_cache), own_pages, kv_len).view(call.k_cache.dtype)[:, 0]
        if descale is None:
            return k.to(dtype), None
        scales = gather(as_bits(descale), own_pages, kv_len).view(descale.dtype)[:, 0]
        if scales.shape[1] == 1:
            return k.to(dtype), scales[:, 0].float()
        return descaled(decode(k), decode(scales)).to(dtype), None

    def run() -> Tensor:
        lists = torch.full((len(call.q), call.top_k), -1, device=call.q.device)
        parts = (x.split(workload.q_lens) for x in (call.q.to(dtype), call.weights.to(dtype), lists))
        for q, weights, own, own_pages, kv_len in zip(*parts, pages, workload.kv_lens, strict=True):
            k, scales = keys_of(own_pages, kv_len)
            for first in range(0, len(q), chunk):
                rows = slice(first, first + chunk)
                end = kv_len - len(q) + min(first + chunk, len(q))
                scores = (weights[rows, None] @ (q[rows] @ k[:end].T).relu_())[:, 0].float()
                if scales is not None:
                    scores *= scales[:end]
                scores[:, -len(scores) :] += scores.new_full((len(scores),) * 2, -torch.inf).triu_(1)
                best = scores.topk(min(call.top_k, end), sorted=False)
                own[rows, : min(call.top_k, end)] = best.indices.where(best.values > -torch.inf, -1)
        return lists

    return Call(run)


def _written(batch: Batch) -> list[Tensor]:
    return [
        batch.k_cache,
        *(batch.options[name] for name in ("k_descale", "k_tail") if name in batch.options),
    ]


def _bytes_of(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x.contiguous().view(torch.uint8).flatten() for x in tensors])


def _quantize_arguments(batch: Batch, written: list[Tensor]) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    page_size, tokens = batch.k_cache.shape[1], torch.arange(len(batch.q), device=batch.q.device)
    slots = batch.page_table[0, tokens // page_size] * page_size + tokens % page_size
    return (batch.q, *written[:2], slots), dict(zip(["tail"], written[2:], strict=False))


def _quantize(_workload: Workload, batch: Batch) -> Call:
    args, options = _quantize_arguments(batch, _written(batch))
    return Call(partial(fmha.quantize_kv, *args, **options), lambda _: _bytes_of(_written(batch)))


class QuantizedRows:
    """As `OurOutput`. Every byte must be the reference's."""

    def __init__(self, written: Tensor, batch: Batch) -> None:
        expected = copy_of(_written(batch))
        args, options = _quantize_arguments(batch, expected)
        reference_quantize_kv(*args, **options)
        self._expected = _bytes_of(expected)
        self.compare_with_repeat(written)

    def compare_with_peer(self, theirs: Tensor) -> None:
        if not torch.equal(theirs, self._expected):
            raise ValueError("it wrote other bytes than fmha")

    def compare_with_repeat(self, again: Tensor) -> None:
        if wrong := int((again != self._expected).sum()):
            raise WrongOutput(f"{wrong} bytes of the pool differ from the reference's")


# For each op, our route and what checks its results.
OURS: dict[str, tuple[Route, Any]] = {
    "select_keys": (Route("fmha", "paged", _select), SelectedKeys),
    "quantize_kv": (Route("fmha", "paged", _quantize), QuantizedRows),
}


def peers(workload: Workload) -> list[Route]:
    """`quantize_kv` has none, and is judged by its share of the memory's bandwidth."""
    if workload.op != "select_keys":
        return []
    dtypes = dict.fromkeys([torch.float32, workload.shape.dtype])
    return [
        Route(
            "PyTorch",
            f"{dtype_name(dtype)}, {chunk} rows at a time",
            partial(_select_in_pytorch, dtype=dtype, chunk=chunk),
        )
        for dtype, chunk in product(dtypes, (16, 256) if max(workload.q_lens) > 16 else (16,))
    ]

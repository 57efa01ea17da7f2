"""Holds fmha's output to float64, so that no time is reported for a wrong result.

The reference is too slow for every row of a large workload. So it judges rows from every part of the batch,
and then every row on which there is any doubt.
"""

import random
from bisect import bisect_right
from collections.abc import Iterable
from itertools import groupby, pairwise

import torch
from torch import Tensor

from fmha.testing import Batch, assert_close

_PARTS = 128
_MOST_MASK_ENTRIES = 1 << 26


class WrongOutput(Exception):
    """Of fmha."""


class OurOutput:
    """Raises `WrongOutput` as soon as any row is shown to be wrong."""

    def __init__(self, out: Tensor, batch: Batch) -> None:
        self._out, self._batch = out.clone(), batch  # a graph's replay would overwrite it
        self._starts: list[int] = batch.cu_seqlens_q.tolist()
        self._confirmed: set[int] = set()
        self._confirm(_rows_where(~out.isfinite())[:1])
        self._confirm(_rows_of_every_part(self._starts))

    def compare_with_peer(self, theirs: Tensor) -> None:
        """Peers promise no error bound, so this allows a few roundings of each row's largest value."""
        allowed = max(4 * torch.finfo(self._out.dtype).eps, 1e-4) * self._out.abs().amax(-1).float()
        error = (theirs - self._out).abs().amax(-1).float()
        if disputed := _rows_where(~(error <= allowed)):
            self._confirm(disputed)
            raise ValueError(
                f"differs from fmha by up to {float(error.max()):.3g} in {len(disputed)} row(s), "
                "where float64 confirms fmha"
            )

    def compare_with_repeat(self, again: Tensor) -> None:
        self._judge(again, _rows_where(again != self._out))

    def _confirm(self, rows: Iterable[int]) -> None:
        fresh = sorted(set(rows) - self._confirmed)
        self._judge(self._out, fresh)
        self._confirmed.update(fresh)

    def _judge(self, out: Tensor, ascending_rows: list[int]) -> None:
        for request, group in groupby(ascending_rows, lambda row: bisect_right(self._starts, row) - 1):
            kv_len = int(self._batch.options["seqlens_k"][request])
            for rows in torch.tensor(list(group), device=out.device).split(
                max(1, _MOST_MASK_ENTRIES // kv_len)
            ):
                sample = self._call_of_rows(request, rows, kv_len)
                try:
                    assert_close(out[rows], *sample.args, **sample.options)
                except AssertionError as error:
                    place = f"request {request}, in {len(rows)} row(s) chosen from {rows[0]} to {rows[-1]}"
                    raise WrongOutput(f"{place}: {error}") from error

    def _call_of_rows(self, request: int, rows: Tensor, kv_len: int) -> Batch:
        """The rows need not be adjacent, so a mask says which keys each of them sees."""
        batch = self._batch
        sample = batch.replace(
            q=batch.q[rows],
            cu_seqlens_q=rows.new_tensor([0, len(rows)]),
            page_table=batch.page_table[request, None],
            seqlens_k=batch.options["seqlens_k"][request, None],
        )
        if "key_indices" in batch.options:
            sample = sample.replace(key_indices=batch.options["key_indices"][rows])
        if not batch.options.get("causal"):
            return sample
        positions = rows + (kv_len - self._starts[request + 1])
        visible = (torch.arange(kv_len, device=rows.device) <= positions[:, None]).flatten()
        return sample.replace(
            causal=False, custom_mask=visible, mask_indptr=rows.new_tensor([0, len(visible)])
        )


def _rows_where(elements: Tensor) -> list[int]:
    return elements.flatten(1).any(1).nonzero().flatten().tolist()


def _rows_of_every_part(starts: list[int]) -> list[int]:
    """Cuts both the rows and the requests into equal parts, since one request may own nearly all rows."""
    chance = random.Random(0)

    def one_of_each_part(count: int) -> list[int]:
        edges = sorted({count * part // _PARTS for part in range(_PARTS + 1)})
        return [0, count - 1, *(chance.randrange(*part) for part in pairwise(edges))]

    last_rows = [starts[request + 1] - 1 for request in one_of_each_part(len(starts) - 1)]
    return last_rows + one_of_each_part(starts[-1])

"""What each mutant is run on: the hard cases, and those that need a long context or the emulator."""

import torch

from tests.backends import Backend
from tests.kernels.changing_metadata import append_while_slots_change, attend_while_changing
from tests.safety.hard_cases import HARD_CASES, batch_of


def a_long_decode_beside_a_prefill(backend: Backend) -> None:
    """The decode's outputs are so small that a bound for the whole batch would pass anything."""
    for num_splits in (1, 0):
        backend.check(batch_of([1, 70], [32768, 70], num_splits=num_splits))


def a_long_prefill(backend: Backend) -> None:
    backend.check(batch_of([33], [17000], num_splits=1))


def long_sums_at_the_extremes(backend: Backend) -> None:
    keys = torch.arange(9000)
    mask = torch.cat([keys > 8990, keys < 0])
    hidden = dict(custom_mask=mask, mask_indptr=torch.tensor([0, len(mask)]))
    backend.check(batch_of([2], [len(keys)], num_splits=1, **hidden))


def metadata_that_changes(backend: Backend) -> None:
    for name in ("cu_seqlens_q", "page_table", "seqlens_k"):
        attend_while_changing(backend, name, "block")
    append_while_slots_change(backend)


CASES = [
    *HARD_CASES,
    a_long_decode_beside_a_prefill,
    a_long_prefill,
    long_sums_at_the_extremes,
    metadata_that_changes,
]

"""Small calls that reach every barrier, wait, clamp, bounds test and zero fill of the GPU kernels.

tools/mutate runs them against each mutant, whose build has only bf16 at head sizes up to 64.
"""

import torch

from fmha.testing import make_batch
from fmha.testing.layouts import arrange_caches
from tests.helpers import BF16, E4M3, INT32_MAX, assert_rows, assert_same_bits, rows_of


def batch_of(q_lens, kv_lens, **options):
    """q and the caches are cut from wider tensors of NaN, so a read past a head's channels is a stray one."""
    defaults = dict(heads=2, kv_heads=1, head_dim=48, v_head_dim=16, dtype=BF16, causal=True, table="csr")
    batch = make_batch(q_lens, kv_lens, **defaults | options)

    def cut(x):
        wider = torch.cat([x.float(), torch.full(x.shape, torch.nan)], -1).to(x.dtype)
        return wider[..., : x.shape[-1]]

    return batch.replace(q=cut(batch.q), k_cache=cut(batch.k_cache), v_cache=cut(batch.v_cache))


def ragged_with_an_empty_request_last(backend):
    backend.check(batch_of([1, 0, 70, 3, 40], [37, 5, 75, 2, 0], padding_rows=2, num_splits=1))


def more_tiles_than_stages(backend):
    backend.check(batch_of([66], [530], num_splits=1))


def windows_and_sinks_with_split_keys(backend):
    for sink_tokens, left in ((3, 70), (100, 40), (40, 200)):
        backend.check(batch_of([2, 70], [250, 230], window_left=left, sink_tokens=sink_tokens, num_splits=3))


def rows_outside_the_keys(backend):
    offsets = [-50, 400, 10, -INT32_MAX, INT32_MAX]
    for causal in (False, True):
        window = dict(causal=causal, window_left=5, window_right=2, sink_tokens=20)
        backend.check(batch_of([60, 3, 2, 1, 1], [30, 70, 90, 9, 9], q_offsets=offsets, **window))


def everything_of_the_general_kernel(backend):
    for layout in ("nhd", "vectorized"):
        stored = dict(cache_dtype=E4M3, k_descale="token", v_descale="token", layout=layout)
        backend.check(batch_of([5, 2], [43, 77], **stored, window_left=20, mask_density=0.8, num_splits=2))
    backend.check(batch_of([3], [21], layout="vectorized"))


def _spoils_only(backend, good, requests, **changes):
    expected, actual = backend.check(good), backend.run(good, **changes)
    for request, rows in enumerate(map(slice, good.cu_seqlens_q, good.cu_seqlens_q[1:])):
        if request in requests:
            assert all(x.isnan().all() for x in rows_of(actual, rows))
        else:
            assert_same_bits(rows_of(actual, rows), rows_of(expected, rows))


def _with(tensor, index, value):
    changed = tensor.long().clone()
    changed[index] = value
    return changed


def bad_page_ids(backend):
    for options in ({}, dict(k_descale="token", v_descale="token")):
        good = batch_of([2, 2], [20, 20], num_splits=1, **options)
        for page in (-1, 4):
            _spoils_only(backend, good, [1], page_table=_with(good.page_table, 2, page))


def bad_lengths(backend):
    for options, name, index, value, spoiled in [
        ({}, "kv_indptr", 1, -1, [0, 1]),
        ({}, "kv_indptr", 2, 7, [1, 2]),
        ({}, "kv_last_page_lens", 1, 0, [1]),
        (dict(table="block"), "seqlens_k", 1, -1, [1]),
        (dict(table="block"), "seqlens_k", 1, 33, [1]),
        (dict(q_offsets=[18] * 3), "q_offsets", 1, 2**32 + 18, [1]),
        (dict(mask_density=0.9), "mask_indptr", 0, -1, [0]),
    ]:
        good = batch_of([2, 2, 2], [20, 20, 20], num_splits=1, **options)
        _spoils_only(backend, good, spoiled, **{name: _with(good.options[name], index, value)})

    good = batch_of([2, 2], [20, 20], num_splits=1, mask_density=0.9)
    _spoils_only(backend, good, [1], custom_mask=good.options["custom_mask"][:-1].clone())


def a_table_so_long_that_its_capacity_wraps(backend):
    good = batch_of([1], [16])
    entries = 2**60 + 1  # times the page size, this is 16 again
    _spoils_only(
        backend, good, [0], page_table=good.page_table.expand(entries), kv_indptr=torch.tensor([0, entries])
    )


def bad_row_offsets(backend):
    batch = batch_of([2, 3], [20, 20])
    for offsets in ([-3, 2, 5], [0, 2, 9], [0, 7, 5], [8, 2, 5], [3, 2, 1]):
        outs = torch.full((3, 5, 2, 16), 7, dtype=BF16)
        backend.batch_prefill_out(
            *batch.replace(cu_seqlens_q=torch.tensor(offsets)).args, outs[1], None, **batch.options
        )
        assert (outs[::2] == 7).all()
        assert (outs[1] != 7).all()


def appending(backend):
    k, v = torch.ones(3, 1, 8, dtype=BF16), torch.ones(3, 1, 24, dtype=BF16)
    caches = arrange_caches(torch.zeros(2, 4, 1, 8, dtype=BF16), torch.zeros(2, 4, 1, 24, dtype=BF16), "nhd")
    backend.append_kv(k, v, *caches, torch.tensor([5, -1, 8]))
    for cache in caches:
        assert_rows(cache.flatten(0, 1), [0, 0, 0, 0, 0, 1, 0, 0])


def merging(backend):
    outs = torch.tensor([torch.nan, 1, 3], dtype=BF16).view(3, 1, 1, 1).repeat(1, 3, 1, 6)
    lses = torch.tensor([-torch.inf, 200, 200]).view(3, 1, 1).repeat(1, 1, 3)
    assert_rows(backend.merge_states(outs, lses)[0], 2)


HARD_CASES = [
    ragged_with_an_empty_request_last,
    more_tiles_than_stages,
    bad_page_ids,
    bad_lengths,
    a_table_so_long_that_its_capacity_wraps,
    bad_row_offsets,
    appending,
    merging,
    everything_of_the_general_kernel,
    windows_and_sinks_with_split_keys,
    rows_outside_the_keys,
]

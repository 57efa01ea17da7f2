"""`attention_chunk`, `key_spans` and `key_indices`, mostly on inputs whose answers are exact."""

import math
from statistics import mean

import pytest
import torch

import fmha
from fmha.testing import assert_close, make_batch
from tests.backends import GPU_LIKE, on
from tests.guard_page import run_guarded
from tests.helpers import (
    BF16,
    E5M2,
    INT32_MAX,
    MLA,
    assert_lse,
    assert_rows,
    assert_same_bits,
    ramp,
    rows_of,
    simple,
    strided,
)

INT64_MAX = 2**63 - 1
# The last three would name a key if they were truncated, or wrapped when multiplied by a block size.
NO_KEYS = [-1, -2, 40, INT32_MAX, -INT32_MAX - 1, INT64_MAX, -INT64_MAX - 1, 2**32 + 1, 2**62 + 1]


def assert_sees(result, keys_by_row):
    """For a `ramp`. Each mean must be a number that fp16 holds."""
    assert_rows(result[0], [mean(keys or [0]) for keys in keys_by_row])
    assert_lse(result[1], [math.log(len(keys)) if keys else -math.inf for keys in keys_by_row])


class TestChunks:
    @pytest.mark.parametrize(("q_len", "chunk"), [(3, 1), (5, 66), (140, 50)])
    def test_a_row_sees_its_own_chunk_up_to_itself(self, backend, q_len, chunk):
        result = backend.run(ramp([q_len], [200], attention_chunk=chunk))
        assert_sees(result, [range(p // chunk * chunk, p + 1) for p in range(200 - q_len, 200)])

    @pytest.mark.parametrize(
        ("options", "keys"),
        [
            (dict(causal=False), [range(4, 8), range(8, 10)]),
            (dict(causal=False, window_left=1, window_right=5), [[6, 7], [8, 9]]),
            (dict(sink_tokens=3), [[0, 1, 2, 4, 5, 6, 7], [0, 1, 2, 8]]),
            (dict(causal=False, sink_tokens=9), [range(9), range(10)]),
            (dict(causal=False, q_offsets=[-1]), [[], range(4)]),
            (dict(causal=False, q_offsets=[-4], sink_tokens=2), [[0, 1], [0, 1]]),
            (dict(q_offsets=[11]), [[8, 9], []]),
            (dict(q_offsets=[INT32_MAX], sink_tokens=1), [[0], [0]]),
        ],
        ids=str,
    )
    def test_with_windows_sinks_and_offsets(self, backend, options, keys):
        _, lse = backend.check(ramp([2], [10], attention_chunk=4, **dict(q_offsets=[7]) | options))
        assert_lse(lse, [math.log(len(row)) if row else -math.inf for row in keys])

    @pytest.mark.parametrize(
        ("chunk", "rows_that_see"), [(INT32_MAX, 1), (2**31, 2), (2**32 - 1, 3), (2**32, 3), (INT64_MAX, 3)]
    )
    def test_huge_chunks_do_not_wrap(self, backend, chunk, rows_that_see):
        result = backend.run(ramp([3], [4], attention_chunk=chunk, q_offsets=[INT32_MAX - 1]))
        assert_sees(result, [range(4)] * rows_that_see + [[]] * (3 - rows_that_see))


class TestSpans:
    @pytest.mark.parametrize("image", [range(2, 5), range(30, 135)], ids=str)
    def test_an_images_rows_see_all_of_it(self, backend, image):
        rows = range(image.stop + 3)
        spans = [(image[0], image[-1]) if p in image else (-1, -1) for p in rows]
        result = backend.run(ramp([len(rows)], [len(rows)], key_spans=spans))
        assert_sees(result, [range(image.stop if p in image else p + 1) for p in rows])

    @pytest.mark.parametrize("num_splits", [1, 3])
    @pytest.mark.parametrize("bound", [dict(window_left=1), dict(attention_chunk=2)], ids=str)
    def test_a_span_reaches_past_the_window_and_counts_once_within_it(self, backend, bound, num_splits):
        spans = [(0, 1), (598, 599), (300, 303), (9, 8)]
        batch = ramp([1] * 4, [600] * 4, q_offsets=[301] * 4, key_spans=spans, num_splits=num_splits, **bound)
        window = [300, 301]
        assert_sees(backend.run(batch), [[0, 1, *window], [*window, 598, 599], range(300, 304), window])

    def test_any_value_is_legal(self, backend):
        keys = {
            (-5, 2): range(3),
            (-INT64_MAX - 1, INT64_MAX): range(10),
            (7, INT32_MAX): range(7, 10),
            (7, 2**32 + 1): range(7, 10),
            (2**32 + 1, 2**32 + 3): [],
            (1 - 2**32, 3 - 2**32): [],
            (INT64_MAX, INT64_MAX): [],
            (INT64_MAX, -INT64_MAX - 1): [],
            (10, 12): [],
        }
        batch = ramp([len(keys)], [10], q_offsets=[-99], key_spans=torch.tensor(list(keys)))
        assert_sees(backend.run(batch), list(keys.values()))

    def test_a_custom_mask_hides_a_spans_keys(self, backend):
        mask = dict(custom_mask=torch.arange(8) % 2 == 1, mask_indptr=torch.tensor([0, 8]))
        assert_sees(backend.run(ramp([1], [8], q_offsets=[1], key_spans=[(3, 6)], **mask)), [[1, 3, 5]])


@pytest.mark.no_wgmma
class TestLists:
    def test_any_order_and_twice_counts_twice(self, backend):
        lists = [[7, 0, 39, 2], [5, 5, 5, 1], [-1, 6, -1, 4], [-1] * 4]
        result = backend.run(ramp([3, 1], [40, 9], causal=False, key_indices=lists))
        assert_sees(result, [[7, 0, 39, 2], [5, 5, 5, 1], [6, 4], []])

    @pytest.mark.parametrize("block_size", [1, 4])
    def test_any_value_is_legal(self, backend, block_size):
        lists = torch.tensor([[*NO_KEYS, 3], [*NO_KEYS, -1]])
        result = backend.run(ramp([2], [40], key_indices=lists, key_block_size=block_size))
        assert_sees(result, [range(3 * block_size, 4 * block_size), []])

    def test_each_kv_head_may_have_its_own(self, backend):
        out, _ = backend.run(ramp([1], [40], heads=6, kv_heads=2, key_indices=[[[1, 3], [39, -1]]]))
        assert_rows(out.transpose(0, 1), [2, 2, 2, 39, 39, 39])

    @pytest.mark.parametrize("block_size", [3, 128])
    def test_a_block_ends_with_its_request_and_at_the_row(self, backend, block_size):
        length = 2 * block_size + 2
        batch = ramp([2], [length], key_indices=[[3, 2]] * 2, key_block_size=block_size)
        assert_sees(backend.run(batch), [[length - 2], [length - 2, length - 1]])

    @pytest.mark.parametrize("block_size", [INT32_MAX, 2**32, INT64_MAX])
    def test_a_huge_block_is_the_whole_request(self, backend, block_size):
        batch = ramp([2], [9], causal=False, key_indices=[[1, 0, -1], [1, 2, -1]], key_block_size=block_size)
        assert_sees(backend.run(batch), [range(9), []])

    def test_batch_invariant_keeps_a_blocks_size_and_so_limits_it(self, backend):
        batch = ramp([2, 1], [9, 0], causal=False, key_indices=[[0], [1], [0]], batch_invariant=True)
        assert_sees(backend.run(batch, key_block_size=300), [range(9), [], []])
        with pytest.raises(RuntimeError, match="key_block_size of at most 65536, got 65537"):
            backend.run(batch, key_block_size=65537)

    @pytest.mark.parametrize("shape", [(3, 0), (3, 1, 0)], ids=str)
    def test_empty_lists_show_nothing(self, backend, shape):
        batch = ramp([3], [9], key_indices=torch.zeros(shape, dtype=torch.int32), key_spans=[(0, 8)] * 3)
        assert_sees(backend.run(batch), [[]] * 3)

    def test_a_listed_key_must_also_be_in_the_window_or_the_span(self, backend):
        lists, spans = [[39, 0, 21, 18, 10, 2]] * 2, [(-1, -1), (9, 11)]
        options = dict(q_offsets=[20], window_left=2, sink_tokens=1, key_indices=lists, key_spans=spans)
        _, lse = backend.check(ramp([2], [40], **options))
        assert_lse(lse, [math.log(len([0, 18])), math.log(len([0, 10, 21]))])

    def test_alibi_and_the_mask_go_by_position_and_not_by_place_in_the_list(self, backend):
        backend.check(simple([3], [90], top_k=20, alibi_slopes=torch.tensor([0.2]), mask_density=0.5))

    @pytest.mark.parametrize("num_splits", [0, 1, 5])
    @pytest.mark.parametrize("shape", [dict(heads=2, kv_heads=1), MLA], ids=["plain", "MLA"])
    def test_long_lists_split(self, backend, shape, num_splits):
        batch = make_batch([1, 1], [900, 70], **shape, top_k=600, num_splits=num_splits)
        assert_same_bits(backend.check(batch), backend.run(batch))

    @pytest.mark.parametrize("shape", [dict(heads=1), MLA], ids=["plain", "MLA"])
    def test_the_longest_request_costs_only_its_list(self, backend, shape):
        """All its table entries are one element, and name the one page. A walk over them would not end."""
        batch = make_batch([1] * 8, [1] * 8, **shape, page_size=1, key_indices=[[INT32_MAX - 1, 0]] * 8)
        table, lengths = batch.page_table.expand(8, INT32_MAX), torch.full((8,), INT32_MAX)
        backend.check(batch, page_table=table, seqlens_k=lengths)


def test_index_tensors_may_have_any_strides(backend):
    spans = torch.tensor([[0, 30], [-1, -1], [5, 9]])
    batch = make_batch(
        [2, 1], [40, 20], kv_heads=2, causal=True, window_left=8, key_spans=spans, top_k=(2, 15)
    )
    expected, lists = backend.check(batch), batch.options["key_indices"]
    for changes in (
        dict(key_spans=strided(spans.int()), key_indices=strided(lists.long(), 3)),
        dict(
            key_spans=spans.T.contiguous().T, key_indices=lists.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        ),
    ):
        assert_same_bits(backend.run(batch, **changes), expected)
    backend.check(batch, key_indices=lists[:1, :1].expand_as(lists))


def test_no_read_past_the_lists_the_spans_or_the_table(backend):
    """Each ends at an unreadable page. The lists end around a tile's edge, and name the first key too far."""
    batches = []
    for shape, entries in [*((dict(heads=1), n) for n in (1, 63, 64, 65)), (MLA, 31), (MLA, 33)]:
        lists = [[*range(entries - 1), 80]] * 3
        batches.append(make_batch([2, 1], [33, 80], **shape, table="csr", key_indices=lists))
    for q_len in (1, 70):
        spans = [(60, 80)] * (q_len + 1)
        batches.append(simple([q_len, 1], [80, 0], table="csr", window_left=3, key_spans=spans))
    batches.append(simple([1], [80], key_indices=[[2, 1]], key_block_size=48, key_spans=[(0, INT32_MAX)]))
    for batch, result in zip(batches, run_guarded(backend, batches), strict=True):
        assert_close(result, *batch.args, **batch.options)


@pytest.mark.parametrize(
    "storage",
    [
        dict(heads=1),
        dict(heads=1, layout="vectorized", cache_dtype=E5M2, v_descale="token"),
        MLA | dict(dtype=BF16),
    ],
    ids=["plain", "descaled", "MLA"],
)
@pytest.mark.parametrize(
    "choice",
    [
        dict(attention_chunk=50, sink_tokens=3),
        dict(attention_chunk=37, causal=False, q_offsets=[40]),
        dict(window_left=5, q_offsets=[70], key_spans=[(50, 55), (-1, -1), (75, 90)]),
        dict(window_left=20, top_k=100),
    ],
    ids=["chunk", "chunk that ends early", "spans", "lists"],
)
def test_dead_slots_change_no_bit(backend, choice, storage):
    zeroed, poisoned = (
        make_batch([3], [150], poison=poison, **dict(causal=True) | choice, **storage)
        for poison in (0, math.nan)
    )
    assert (poisoned.page_table == INT32_MAX).any()
    assert_same_bits(backend.run(poisoned), backend.check(zeroed))


def with_bad_page(entry, **options):
    """Request 1 stands at key 100 of 160, and its table's `entry` is bad."""
    good = simple([1, 1], [160, 160], q_offsets=[100, 100], poison=0, num_splits=1, **options)
    table = good.page_table.clone()
    table[1, entry] = len(good.k_cache)
    return good, good.replace(page_table=table)


SPAN = dict(window_left=3, key_spans=[(20, 21)] * 2)
LISTS = dict(window_left=60, key_indices=[[0, 50, 150, 99]] * 2)


@pytest.mark.parametrize(
    ("entry", "options"),
    [
        (5, dict(attention_chunk=48)),
        (0, SPAN),
        (7, SPAN),
        *((entry, LISTS) for entry in (0, 4, 9)),
        (4, LISTS | dict(key_indices=[[0, 50, 150, 99] * 9] * 2)),
    ],
    ids=["other chunk", "before", "after", "left of window", "not listed", "future", "longer than the table"],
)
def test_a_bad_page_id_that_no_row_uses_is_no_error(backend, entry, options, monkeypatch):
    monkeypatch.setenv("FMHA_VALIDATE", "1")
    good, bad = with_bad_page(entry, **options)
    assert_same_bits(backend.run(bad), backend.check(good))


USED_PAGES = pytest.mark.parametrize(
    ("entry", "options"),
    [
        (6, dict(attention_chunk=48)),
        (1, SPAN),
        (3, LISTS),
        (9, LISTS | dict(key_spans=[(150, 150)] * 2)),
        (4, dict(key_indices=[[1]] * 2, key_block_size=48)),
        (2, dict(heads=2, key_indices=[[[1], [40]]] * 2)),
    ],
    ids=["chunk", "span", "listed", "listed in a span", "inside a block", "second head's list"],
)


@USED_PAGES
def test_a_bad_page_id_that_a_row_uses_raises(entry, options):
    _, bad = with_bad_page(entry, **options)
    for function in (fmha.validate, fmha.batch_prefill):
        with pytest.raises(RuntimeError, match=f"request 1: its page_table entry {entry} is page 20"):
            function(*bad.args, **bad.options)


@on(*GPU_LIKE)
@USED_PAGES
def test_a_bad_page_id_that_a_row_uses_makes_it_nan(backend, entry, options):
    good, bad = with_bad_page(entry, **options)
    out, lse = backend.run(bad)
    assert out[1, -1].isnan().all()
    assert lse[-1, 1].isnan()
    assert_same_bits(rows_of((out, lse), [0]), rows_of(backend.check(good), [0]))


@pytest.mark.parametrize(
    "options", [SPAN, dict(window_left=3, sink_tokens=1, key_spans=[(99, 101)] * 2)], ids=str
)
def test_with_spans_the_pages_between_those_shown_are_live(options):
    _, bad = with_bad_page(3, **options)
    with pytest.raises(RuntimeError, match="request 1: its page_table entry 3"):
        fmha.validate(*bad.args, **bad.options)

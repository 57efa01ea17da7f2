"""Which keys a row sees, on inputs whose answers are exact. Docstrings name the report of a like fault."""

import math

import pytest
import torch

import fmha
from fmha.testing import reference
from tests.helpers import INT32_MAX, assert_lse, assert_rows, by_token, ramp, simple

INT64_MAX = 2**63 - 1


def test_more_rows_than_keys(backend):
    """Causal rows that stand before the first key give 0 and -inf (flashinfer 4452)."""
    out, lse = backend.run(simple([3], [1], q=0, v=1))
    assert_rows(out, [0, 0, 1])
    assert_lse(lse, [-math.inf, -math.inf, 0])


@pytest.mark.parametrize("table", ["block", "csr", "csr_seqlens"])
class TestEmptyWork:
    """Requests and batches with no keys or no rows are legal, and give defined results.

    Reported as flash-attention 2470 and 1537.
    """

    def test_no_keys_no_table_and_no_pool(self, backend, table):
        batch = simple([1], [0], table=table)
        assert batch.page_table.numel() == batch.k_cache.numel() == 0
        out, lse = backend.run(batch)
        assert_rows(out, 0)
        assert_lse(lse, -math.inf)

    @pytest.mark.parametrize(
        ("q_lens", "kv_lens"), [([0, 0], [5, 0]), ([], [])], ids=["no rows", "no requests"]
    )
    def test_empty_result(self, backend, table, q_lens, kv_lens):
        out, lse = backend.run(simple(q_lens, kv_lens, heads=3, table=table))
        assert (out.shape, lse.shape) == ((0, 3, 64), (3, 0))

    def test_only_padding(self, backend, table):
        out, lse = backend.run(simple([], [], table=table, padding_rows=3))
        assert_rows(out, [0, 0, 0])
        assert_lse(lse, -math.inf)

    def test_empty_request_between_others(self, backend, table):
        out, _ = backend.run(ramp([1, 0, 1], [3, 0, 5], heads=9, kv_heads=3, table=table))
        assert_rows(out, [1, 2])


@pytest.mark.parametrize("last_page_len", [0, 16, 17, -5])
def test_no_pages_means_no_keys_whatever_the_last_page_length(backend, last_page_len):
    batch = ramp([1, 1], [0, 5], table="csr")
    batch.options["kv_last_page_lens"][0] = last_page_len
    assert_rows(backend.run(batch)[0], [0, 2])


def test_first_tiles_fully_masked(backend):
    """A row whose first tiles are all masked gets no NaN from -inf minus -inf (pytorch 127055)."""
    out, lse = backend.run(ramp([600], [600], window_left=9))
    assert_rows(out, [(max(0, i - 9) + i) / 2 for i in range(600)])
    assert_lse(lse, [math.log(min(i + 1, 10)) for i in range(600)])


@pytest.mark.parametrize(("left", "expected"), [(1, 2.5), (0, 3), (-1, 1.5)])
def test_left_window_edge(backend, left, expected):
    """The sliding window is not off by one, and 0 does not mean unbounded (transformers 39408)."""
    assert_rows(backend.run(ramp([1], [4], window_left=left))[0], expected)


@pytest.mark.parametrize(("right", "expected"), [(0, [1, 1.5, 2]), (1, [1.5, 2, 2]), (-1, 2)])
def test_right_window_edge(backend, right, expected):
    assert_rows(backend.run(ramp([3], [5], causal=False, window_right=right))[0], expected)


@pytest.mark.parametrize("huge", [INT32_MAX, 2**32, INT64_MAX])
def test_huge_windows_saturate(backend, huge):
    """A huge window means no bound, and does not wrap round (flash-attention 895)."""
    batch = ramp([8], [2], causal=False)
    for options in (
        dict(window_right=huge),
        dict(window_right=huge, window_left=huge),
        dict(window_left=0, sink_tokens=huge),
    ):
        assert_rows(backend.run(batch, **options)[0], 0.5)


@pytest.mark.parametrize(
    ("offset", "options", "expected"),
    [
        (-1, {}, [0, 1, 1.5]),
        (INT32_MAX, {}, 2.5),
        (-INT32_MAX - 1, {}, 0),
        (INT32_MAX, dict(window_left=5), 0),
        (INT32_MAX, dict(window_left=5, sink_tokens=2), 1.5),
        (INT32_MAX, dict(window_left=INT32_MAX), [2.5, 3, 3.5]),
        (INT32_MAX, dict(window_left=2**32), 2.5),
        (-INT32_MAX - 1, dict(causal=False, window_right=INT32_MAX), [0, 1, 1.5]),
        (-INT32_MAX - 1, dict(causal=False), 2.5),
    ],
    ids=str,
)
def test_rows_far_from_their_keys(backend, offset, options, expected):
    batch = simple([3], [4], q=0, v=by_token([1, 2, 3, 4]), q_offsets=[offset], **options)
    assert_rows(backend.run(batch)[0], expected)


@pytest.mark.parametrize("num_splits", [1, 4])
@pytest.mark.parametrize(("sink_tokens", "expected"), [(2, 299.5), (599, 299.5), (700, 299.5), (6, 151.5)])
def test_sink_tokens_count_once_beside_the_window(backend, sink_tokens, expected, num_splits):
    out, lse = backend.run(ramp([1], [600], window_left=1, sink_tokens=sink_tokens, num_splits=num_splits))
    assert_rows(out, expected)
    assert_lse(lse, math.log(min(600, sink_tokens + 2)))


def test_a_mask_whose_rows_are_padded_to_the_page(backend):
    """Read as a 2 x 3 matrix, it would show the second row no key."""
    padded = dict(custom_mask=torch.tensor([1, 0, 0, 0, 0, 0, 1, 0]).bool(), mask_indptr=torch.tensor([0, 8]))
    batch = ramp([2], [3], causal=False, **padded)
    with pytest.raises(
        RuntimeError, match="2 x 3 mask needs exactly 6 entries, but mask_indptr gives it 0 to 8"
    ):
        fmha.validate(*batch.args, **batch.options)
    with pytest.raises(ValueError, match="2 x 3 mask has 6"):
        reference(*batch.args, **batch.options)
    if backend.gpu_like:
        assert all(result.isnan().all() for result in backend.run(batch))


def test_tree_mask(backend):
    # After a prefix of one key, a root with two children; the last row's mask hides everything.
    tree = torch.tensor([[1, 1, 0, 0, 1], [1, 1, 1, 0, 1], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0]]).bool()
    mask = torch.cat([torch.ones(3).bool(), tree.flatten()])
    out, lse = backend.run(ramp([4], [5]), custom_mask=mask, mask_indptr=torch.tensor([3, 23]))
    assert_rows(out, [0.5, 1, 2, 0])
    assert_lse(lse, [math.log(2), math.log(3), math.log(2), -math.inf])


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (10, 2), (14, 2)])
def test_odd_head_group(backend, heads, kv_heads):
    """With GQA groups that are no power of two, each head still reads its own KV head (vllm 18100)."""
    head_numbers = torch.arange(kv_heads)[:, None]
    out, _ = backend.run(simple([17], [17], heads=heads, kv_heads=kv_heads, q=0, v=head_numbers))
    assert_rows(out.transpose(0, 1), [h // (heads // kv_heads) for h in range(heads)])

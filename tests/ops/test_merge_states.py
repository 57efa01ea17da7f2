"""`merge_states` against its formula, and against attention over all the keys at once."""

import math

import pytest
import torch

from fmha.testing import make_batch, reference
from tests.backends import on
from tests.helpers import BF16, FP16, FP32, assert_lse, assert_rows, assert_same_bits, by_token, strided

pytestmark = pytest.mark.no_wgmma


def random_parts(parts, rows, heads, size, dtype):
    draw = torch.Generator().manual_seed(0)
    outs = torch.randn(parts, rows, heads, size, generator=draw).to(dtype)
    return outs, 3 * torch.randn(parts, heads, rows, generator=draw)


def check_merge(backend, outs, lses):
    out, lse = backend.merge_states(outs, lses)
    expected = (lses.double().softmax(0).mT[..., None] * outs.double()).sum(0)
    assert out.dtype == outs.dtype
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps / 2, atol=1e-5)
    assert_lse(lse, lses.double().logsumexp(0).float())


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 3, 2, 64), (2, 67, 3, 8), (5, 1, 1, 256), (3, 2, 3, 512), (130, 2, 2, 72)], ids=str
)
def test_formula(backend, shape, dtype):
    check_merge(backend, *random_parts(*shape, dtype))


@on("cpu")
def test_formula_in_fp32(backend):
    check_merge(backend, *random_parts(3, 5, 2, 64, FP32))


def test_views(backend):
    outs, lses = random_parts(3, 5, 2, 64, FP16)
    permuted = outs.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3)
    assert_same_bits(backend.merge_states(permuted, strided(lses)), backend.merge_states(outs, lses))


@pytest.mark.parametrize(
    ("values", "lses", "out", "lse"),
    [
        ([0, 5], [-math.inf, 2], 5, 2),
        ([math.nan, 5], [-math.inf, 2], 5, 2),
        ([5, math.inf], [2, -math.inf], 5, 2),
        ([0, 0], [-math.inf, -math.inf], 0, -math.inf),
        ([3, 0], [0, math.inf], 3, 0),  # flash-attn's mark for an empty part: vllm 39148
        ([math.nan, 3], [math.inf, -200], 3, -200),
        ([1, 2], [math.inf, -math.inf], 0, -math.inf),
        ([1, 3], [1e30, 1e30], 2, 1e30),
        ([1, 3], [-1e30, -1e30], 2, -1e30),
        ([1, 3], [-200, 200], 3, 200),
    ],
    ids=str,
)
def test_empty_and_extreme_parts(backend, values, lses, out, lse):
    result = backend.merge_states(by_token(values)[..., None].repeat(1, 1, 1, 8).half(), by_token(lses))
    assert_rows(result[0], out)
    assert_lse(result[1], lse)


def test_many_parts_too_small_to_change_their_sum_still_count(backend):
    outs, lses = torch.ones(2000, 1, 1, 8, dtype=FP16), torch.full((2000, 1, 1), -17.0)
    lses[0] = 0
    check_merge(backend, outs, lses)


def test_an_infinite_value_stays_infinite(backend):
    outs = by_token([math.inf, 1, 1])[..., None].repeat(1, 1, 1, 8).half()
    assert_rows(backend.merge_states(outs, torch.zeros(3, 1, 1))[0], math.inf)


def test_a_faulty_part_stays_visible(backend):
    outs, lses = random_parts(2, 2, 1, 8, FP16)
    outs[0, 1] = lses[0, 0, 1] = math.nan
    out, lse = backend.merge_states(outs, lses)
    assert out.isnan().all(-1).flatten().tolist() == lse.isnan().flatten().tolist() == [False, True]


def test_no_rows(backend):
    out, lse = backend.merge_states(*random_parts(2, 0, 3, 64, FP16))
    assert (out.shape, lse.shape) == ((0, 3, 64), (3, 0))


def test_no_parts(backend):
    out, lse = backend.merge_states(*random_parts(0, 2, 3, 64, FP16))
    assert_rows(out, [0, 0])
    assert_lse(lse, -math.inf)


def test_shards_of_a_context_merge_into_the_whole(backend):
    options = dict(heads=2, causal=True, window_left=70, alibi_slopes=torch.tensor([0.01, 0.1]))
    whole = make_batch([40], [128], **options)
    shards = [  # the first lies partly behind the window, the last after most rows
        backend.run(
            whole,
            page_table=whole.page_table[:, first // 16 :],
            seqlens_k=torch.tensor([end - first]),
            q_offsets=torch.tensor([88 - first]),
        )
        for first, end in ((0, 32), (32, 112), (112, 128))
    ]
    out, lse = backend.merge_states(*map(torch.stack, zip(*shards, strict=True)))
    expected_out, expected_lse = reference(*whole.args, **whole.options)
    # Each shard's output is rounded to fp16 before the merge rounds again.
    torch.testing.assert_close(out.double(), expected_out, rtol=1e-3, atol=1e-3)
    assert_lse(lse, expected_lse.float())

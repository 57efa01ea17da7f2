"""Inputs that are hard for P.V in 16-bit integers. test_instruction_sets.py repeats this file on each set."""

import math

import pytest
import torch

from fmha.testing import make_batch
from tests.cpu.test_kernel import check, run
from tests.helpers import BF16, E4M3, E5M2, assert_same_bits, by_token, simple

ROWS, KEYS, SIZE = 100, 700, 64


def with_values(v, **options):
    return make_batch([ROWS], [len(v)], heads=2, kv_heads=1, dtype=BF16, v=v, causal=True, **options)


def normal(keys=KEYS):
    return torch.randn(keys, 1, SIZE)


@pytest.mark.parametrize("softmax_scale", [0.0, 0.125, 1.0], ids=["flat", "usual", "peaked"])
@pytest.mark.parametrize(
    "values",
    [
        lambda: normal() * (1 + 999 * (torch.arange(SIZE) % 31 == 0)),
        lambda: normal() * by_token([1e4 if key % 50 == 7 else 1 for key in range(KEYS)]),
        lambda: normal() * (normal()[..., :1] * 20).exp2(),
        lambda: normal() / 100 + 1.9,
        lambda: torch.eye(SIZE)[torch.arange(KEYS) % SIZE, None],
        lambda: normal() * 1e35,
        lambda: normal() * 1e-33,
    ],
    ids=["outlier channels", "outlier tokens", "any magnitude", "one mean", "one-hot", "huge", "tiny"],
)
def test_values(values, softmax_scale):
    check(with_values(values(), softmax_scale=softmax_scale))


@pytest.mark.parametrize("sink_value", [1e-3, 1.0])
@pytest.mark.parametrize("sink_score", [4.0, 9.0, 14.0])
def test_a_first_key_that_takes_most_of_the_attention(sink_score, sink_value):
    k, v = normal(), normal() + 0.5
    k[:, :, 0], k[0], v[0] = 0, torch.eye(SIZE)[0] * sink_score, v[0] * sink_value
    batch = with_values(v, k=k)
    batch.q[..., 0] = 8
    check(batch)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("keys", [32, 63, 64, 65, 96])
def test_the_largest_integers_do_not_overflow(keys, sign):
    descales = torch.linspace(1.0038, 1.0040, 24)  # these take 255/128 to either side of 2
    batch = make_batch([40], [keys], heads=24, dtype=BF16, q=0, v=sign * 255 / 128)
    check(batch.replace(v_descale=descales.expand(len(batch.v_cache), 16, 24)))


def test_many_small_probabilities_add_up():
    """Each is below half a unit of its tile's integers, and the large ones' values cancel."""
    is_large = torch.arange(96 * 200) % 96 == 0
    k = by_token(torch.where(is_large, 0, -15.5)) * torch.eye(SIZE)[0]
    v = by_token(torch.where(is_large, 1 - 2 * (is_large.cumsum(0) % 2), 1.9))
    check(simple([40], [len(k)], q=1, k=k, v=v, dtype=BF16, causal=False, softmax_scale=math.log(2)))


def test_a_small_channel_keeps_its_mean_beside_large_ones_that_cancel():
    keys = 2**14
    v = torch.full((keys, 1, SIZE), 0.09)
    v[torch.arange(keys), 0, torch.arange(keys) // 2 % SIZE] = 1024 * (1 - 2.0 * (torch.arange(keys) % 2))
    check(simple([40], [keys], q=0, v=v, dtype=BF16, causal=False))


@pytest.mark.parametrize("cache_dtype", [E4M3, E5M2])
def test_fp8_with_a_descale_for_each_token(cache_dtype):
    check(with_values(normal(), cache_dtype=cache_dtype, k_descale="token", v_descale="token"))


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_stays_in_its_channel(value, num_splits):
    v = normal()
    v[5, 0, 9] = value
    out, _ = run(with_values(v, num_splits=num_splits))
    assert (out.isfinite() == (torch.arange(SIZE) != 9)).all()


def test_the_cut_into_tasks_changes_no_bit_of_inexact_values(set_threads):
    v = normal() * (1 + 999 * (torch.arange(SIZE) == 0))
    batch = make_batch([400], [KEYS], heads=1, dtype=BF16, v=v, causal=True, window_left=149, num_splits=1)
    set_threads(1)
    alone = run(batch)
    set_threads(7)
    assert_same_bits(run(batch), alone)

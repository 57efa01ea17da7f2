"""Split-KV leaves no round of blocks nearly empty, and a decode is a short call."""

import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch

import fmha
from fmha.testing import make_batch
from tests.backends import EMULATED, GPU_LIKE, on
from tests.helpers import BF16, E4M3, assert_same_bits
from tools.emulator import TARGETS
from tools.emulator.build import HIP, run_compiler

# The target, its SMs, the KiB of shared memory in each, and how many decode blocks that holds at D = 128.
CARDS = {
    "MI300X": ("gfx942", 304, 64, 2),
    "MI355X": ("gfx950", 256, 160, 2),
    "H100": ("sm_90a", 132, 228, 2),
    "L4": ("sm_80", 58, 100, 1),
    "RTX 4090": ("sm_80", 128, 100, 1),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("split_plans") / "plans"
    run_compiler(["-O0", f"-I{HIP}", Path(__file__).with_name("split_plans.cpp"), "-o", path])
    return path


def plans(program, card, kv_heads, keys, spread, fp8):
    target, units, shared_kib, _ = CARDS[card]
    arguments = map(str, [TARGETS.index(target), units, kv_heads, keys, spread, int(fp8), shared_kib])
    lines = subprocess.check_output([program, *arguments], text=True).splitlines()
    assert len(lines) == 256
    return [list(map(int, line.split())) for line in lines]


@pytest.mark.thorough
def test_rounds_are_full_wherever_there_is_the_work(program, subtests):
    """One test, so that the program is compiled once however the tests are spread over workers."""
    lengths = [(2048, 0), (8191, 0), (8192, 0), (8192, 100), (32768, 0), (32768, 500)]
    for card, kv_heads, (keys, spread), fp8 in product(CARDS, (1, 8), lengths, (False, True)):
        most_splits = (keys - spread) // (256 if fp8 else 128)  # of a step for each warp
        resident = CARDS[card][1] * CARDS[card][3]
        with subtests.test(card=card, kv_heads=kv_heads, keys=keys, spread=spread, fp8=fp8):
            for grid, partial_tiles, scratch, *splits in plans(program, card, kv_heads, keys, spread, fp8):
                blocks = sum(splits) * kv_heads
                assert blocks <= grid
                assert sum(count for count in splits if count > 1) <= partial_tiles
                assert scratch <= 11 * resident * 16 * (128 * 4 + 16)
                if len(splits) * kv_heads * most_splits >= 0.85 * resident:
                    assert blocks / (-(-blocks // resident) * resident) >= 0.85, len(splits)
                # Nor is a round full of short blocks that wait for a few long ones.
                assert spread or max(splits) - min(splits) <= 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("num_splits", [0, 1, 4])
@pytest.mark.parametrize(
    "options", [{}, dict(cache_dtype=E4M3), dict(k_descale="token"), dict(head_dim=256)], ids=str
)
def test_a_hinted_decode_is_at_most_two_launches(target, num_splits, options):
    shape = dict(heads=4, kv_heads=1, head_dim=128, num_splits=num_splits) | options
    batch = make_batch([1] * 80, [600] + [1] * 79, **shape, max_seqlen_q=1)
    assert len(fmha.explain(*batch.args, target=target, **batch.options)) <= 2


@on(*EMULATED)
@pytest.mark.parametrize(("q_lens", "kv_len", "scratches"), [([1, 20, 70], 600, 1), ([1, 1, 1], 60, 0)])
def test_a_call_allocates_its_results_and_at_most_one_scratch(backend, q_lens, kv_len, scratches):
    batch = make_batch(q_lens, [kv_len] * 3, heads=2, kv_heads=1)
    assert len(backend.kernels_of(batch)) == 1 + 2 * scratches
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        backend.run(batch)
    events = profile.profiler.kineto_results.events()
    [call] = (event for event in events if event.name().endswith("::batch_prefill"))
    during = [event for event in events if call.start_ns() <= event.start_ns() <= call.end_ns()]
    assert sum(event.name() == "[memory]" and event.nbytes() > 0 for event in during) == 2 + scratches


@on(*GPU_LIKE)
@pytest.mark.parametrize(("most", "cache"), [(1024, {}), (256, dict(cache_format="nvfp4", dtype=BF16))])
def test_planning_in_the_block_gives_the_bits_of_a_launch_of_its_own(backend, most, cache):
    """Requests without rows take the batch past what a block plans."""

    def with_empty_requests(count):
        lengths = [[1, 70, 2, *[0] * count], [700, 300, 9, *[0] * count]]
        return make_batch(*lengths, heads=1, causal=True, num_splits=2, padding_rows=1, **cache)

    small, large = with_empty_requests(most - 3), with_empty_requests(most - 2)
    names = [
        backend.ops.explain(*x.to(backend.device).args, **x.to(backend.device).options)
        for x in (small, large)
    ]
    assert ["plan_work", *names[0]] == names[1]
    assert_same_bits(backend.run(large), backend.check(small))

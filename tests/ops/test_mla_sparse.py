"""The kernels for MLA, large heads, spans and key lists: which call gets which, and what they load."""

import pytest
import torch

from fmha.testing import make_batch
from tests.backends import EMULATED, GPU_LIKE, on
from tests.helpers import BF16, E4M3, E4M3_FNUZ, E5M2, FP16, assert_rows
from tools.emulator import emulate
from tools.registry import configs_for

LATENT = dict(kv_heads=1, head_dim=576, v_head_dim=512)
emulated = on(*EMULATED)


def mla(q_lens, kv_lens, **options):
    defaults = dict(heads=16, v_inside_k=True, dtype=BF16, causal=True, max_seqlen_q=max(q_lens))
    return make_batch(q_lens, kv_lens, **LATENT | defaults | options)


def config_of(backend, batch):
    [name] = backend.kernels_of(batch)
    return next(config for config in configs_for(backend.name) if config.name == name)


def counts_of(backend, batch):
    backend.check(batch)
    return backend.ops.counts


SMALL = dict(head_dim=128, v_head_dim=128, v_inside_k=False, heads=4)
CHOICES = {
    "decode": ([1], {}, "mla_decode_d576"),
    "FP8 decode": ([1], dict(cache_dtype=E5M2), "mla_decode_fp8_d576"),
    "128 heads": ([1], dict(heads=128), "mla_d576"),
    "top-k goes by the heads alone": ([9], dict(top_k=8), "mla_decode_d576"),
    "also without splits": ([9], dict(top_k=8, num_splits=1), "mla_decode_d576"),
    "a V of its own": ([1], dict(v_inside_k=False), "generic_d576"),
    "a V of its own at 512": ([1], dict(v_inside_k=False, head_dim=512), "decode_d512"),
    "descales per token": ([1], dict(cache_dtype=E4M3, k_descale="token"), "generic_d576"),
    "top-k on small heads": ([1], SMALL | dict(top_k=8), "decode_sparse_d128"),
    "top-k on larger heads": ([1], SMALL | dict(head_dim=256, top_k=8), "generic_d256"),
    "spans": ([1], SMALL | dict(head_dim=256, key_spans=[[0, 1]]), "decode_d256"),
    "a chunked decode": ([1], SMALL | dict(attention_chunk=8), "decode_d128"),
    "chunks that are not causal": (
        [1],
        SMALL | dict(attention_chunk=8, causal=False, head_dim=256),
        "prefill_m64_d256",
    ),
    "an E5M2 decode": ([1], SMALL | dict(cache_dtype=E5M2), "decode_e5m2_d128"),
}


@on(*GPU_LIKE)
@pytest.mark.parametrize(("q_lens", "options", "family"), CHOICES.values(), ids=CHOICES)
def test_the_choice_of_kernel(backend, q_lens, options, family):
    [name] = backend.kernels_of(mla(q_lens, [40], **options))
    assert name.partition("_")[2].removeprefix("wgmma_") == f"{family}_bf16"


@on(*GPU_LIKE)
def test_a_chunked_prefill_gets_a_fast_kernel(backend):
    backend.expect_kernel("long prefill", mla([99], [99], **SMALL, attention_chunk=8))


@emulated
@pytest.mark.parametrize(
    ("q_len", "options"),
    [
        (1, {}),
        (2, dict(page_size=1)),
        (1, dict(heads=32, cache_dtype=E4M3)),
        (1, dict(cache_dtype=E4M3_FNUZ, num_splits=3)),
        (1, dict(cache_dtype=E4M3, k_descale="token", v_descale="token")),
        (1, dict(head_dim=288, v_head_dim=256)),
    ],
    ids=str,
)
def test_v_inside_k_loads_each_live_byte_once(backend, q_len, options):
    batch = mla([q_len], [300], window_left=200, **options)
    key_bytes = batch.k_cache.shape[-1] * batch.k_cache.element_size()
    assert counts_of(backend, batch).cache_bytes == (200 + q_len) * key_bytes


@emulated
@pytest.mark.parametrize("top_k", [None, 70])
@pytest.mark.parametrize("fp8", [False, True])
def test_128_heads_load_the_keys_once_for_each_tile_of_rows(backend, fp8, top_k):
    tiles = 4 if backend.name == "sm_80" else 2
    batch = mla([1], [100], heads=128, cache_dtype=backend.native_fp8 if fp8 else None, top_k=top_k)
    assert (
        counts_of(backend, batch).cache_bytes == tiles * (top_k or 100) * 576 * batch.k_cache.element_size()
    )
    assert "_mla_" in config_of(backend, batch).name


@emulated
@pytest.mark.parametrize("heads", [16, 128])
def test_every_product_of_an_mla_decode_is_useful(backend, heads):
    assert counts_of(backend, mla([1], [128], heads=heads)).multiply_adds == heads * 128 * (576 + 512)


@on("sm_80", "sm_90a")
def test_every_wait_of_an_mla_decode_leaves_a_tile_in_flight(backend):
    """tests/kernels/test_mla_sparse_code.py reads AMD's figure from the machine code."""
    batch = mla([1], [10 * 32], num_splits=1, top_k=10 * 32)
    tile_bytes = counts_of(backend, batch).bytes_left_in_flight / 9  # the last wait has no next tile
    assert tile_bytes * config_of(backend, batch).blocks_per_sm == 72 << 10


@emulated
@pytest.mark.parametrize("block_size", [1, 64])
def test_bytes_follow_the_list_and_not_the_context(backend, block_size):
    dense = mla([1], [2048])
    # The 131,072 keys lie on the same few pages, over and over.
    long = dict(page_table=dense.page_table.repeat(1, 64), seqlens_k=torch.tensor([131072]))
    blocks = torch.randperm(131072 // block_size, generator=torch.Generator().manual_seed(0))
    listed = dense.replace(**long, key_indices=blocks[None, : 2048 // block_size], key_block_size=block_size)
    out, _ = backend.run(listed)
    counts = backend.ops.counts
    assert counts.cache_bytes == 2048 * 576 * 2
    assert counts.multiply_adds == 16 * 2048 * (576 + 512)
    keys = (listed.options["key_indices"].T * block_size + torch.arange(block_size)).view(1, -1)
    assert torch.equal(out, backend.check(dense, key_indices=keys % 2048)[0])


@emulated
@pytest.mark.parametrize("heads", [20, 96])
def test_a_tile_has_one_tokens_heads(backend, heads):
    batch = mla([3], [50], heads=heads, top_k=9, causal=False)
    tiles = -(-heads // config_of(backend, batch).block_m)
    assert counts_of(backend, batch).cache_bytes == 3 * tiles * 9 * 576 * 2


@emulated
@pytest.mark.parametrize(
    ("options", "keys"),
    [
        (dict(attention_chunk=256), 1000 - 768),
        (dict(attention_chunk=256, sink_tokens=4, q_offsets=[300], causal=False), 4 + 256),
        (dict(window_left=9, key_spans=[[900, 970]]), 100),
        (dict(window_left=39, key_spans=[[0, 63]]), 64 + 40),
        (dict(window_left=39, sink_tokens=32, key_spans=[[512, 543]]), 32 + 32 + 40),
        (dict(window_left=31, q_offsets=[63], key_spans=[[960, 999]]), 32 + 40),
        (dict(window_left=9, key_spans=[[-1, -1]]), 10),
        (dict(attention_chunk=100, key_indices=[[5, 950, 899, 900, 1000]]), 2),
    ],
    ids=str,
)
def test_keys_that_no_row_can_see_are_not_loaded(backend, options, keys):
    batch = backend.expect_kernel("generic", mla([1], [1000], **SMALL, **options, batch_invariant=True))
    assert counts_of(backend, batch).cache_bytes == keys * 2 * 128 * 2


@emulated
@pytest.mark.parametrize(
    ("options", "keys"),
    [
        (dict(attention_chunk=256), 1000 - 768),
        (dict(window_left=9, key_spans=[[900, 970]]), 100),
        (dict(window_left=103, key_spans=[[0, 127]]), 128 + 104),
        (dict(window_left=103, key_spans=[[300, 383]]), 84 + 104),
        (dict(window_left=31, q_offsets=[127], key_spans=[[896, 999]]), 32 + 104),
        (dict(window_left=9, key_spans=[[-1, -1]]), 10),
        (dict(attention_chunk=100, key_indices=[[5, 950, 899, 900, 1000]]), 2),
    ],
    ids=str,
)
def test_nor_does_the_decode_kernel_load_them(backend, options, keys):
    """Its tiles have 128 keys."""
    batch = backend.expect_kernel("decode", mla([1], [1000], **SMALL, **options))
    assert counts_of(backend, batch).cache_bytes == keys * 2 * 128 * 2


@emulated
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("q_len", [5, 16])
def test_verification_loads_each_key_once(backend, q_len, fp8):
    batch = mla([q_len, 1], [300, 90], **SMALL, cache_dtype=backend.native_fp8 if fp8 else None)
    assert config_of(backend, backend.expect_kernel("short prefill", batch)).block_m == 64
    assert counts_of(backend, batch).cache_bytes == 390 * 2 * 128 * batch.k_cache.element_size()


@emulated
@pytest.mark.parametrize("by_spans", [False, True])
def test_a_tile_of_rows_loads_only_its_own_chunk_or_span(backend, by_spans):
    """The 64 tokens of a chunk or an image fill whole tiles of rows."""
    spans = torch.arange(256)[:, None] // 64 * 64 + torch.tensor([0, 63])
    options = dict(window_left=0, key_spans=spans) if by_spans else dict(attention_chunk=64)
    batch = mla([256], [256], **SMALL, **options, num_splits=1)
    name = backend.kernels_of(batch)[0]
    tiles = 256 * 4 // next(each.block_m for each in configs_for(backend.name) if each.name == name)
    assert 0 < counts_of(backend, batch).cache_bytes <= tiles * 64 * 2 * 128 * 2


@pytest.mark.parametrize("target", EMULATED[:3])
@pytest.mark.parametrize("eager", [False, True])
def test_flushes_with_split_d_share_a_partial_result(target, eager):
    device = emulate(target, eager=eager)
    levels = torch.arange(512.0) % 61
    batch = mla([1], [64], q=0, k=torch.cat([levels, torch.zeros(64)]), num_splits=2)
    batch = batch.replace(page_table=batch.page_table.repeat(1, 132), seqlens_k=torch.tensor([132 * 64]))
    out, _ = device(*batch.args, **batch.options)
    assert_rows(out[0].T[..., None], levels)


@on(*GPU_LIKE)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("options", [{}, dict(key_indices=[[0]] * 2)], ids=["decode", "generic"])
def test_every_e5m2_byte(backend, dtype, options):
    """Each request has one key, whose V holds half of the bytes."""
    every = torch.arange(256, dtype=torch.uint8).view(2, 128)
    batch = mla([1, 1], [1, 1], **SMALL, **options, page_size=1, dtype=dtype, cache_dtype=E5M2, k=0)
    batch.v_cache.view(torch.uint8)[batch.page_table[:, 0].long(), 0, 0] = every
    out, _ = backend.run(batch)
    torch.testing.assert_close(out[:, 0].float(), every.view(E5M2).float(), rtol=0, atol=0, equal_nan=True)

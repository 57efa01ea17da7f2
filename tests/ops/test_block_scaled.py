"""int8 and FP4 caches, descales for groups of channels, tails and `out_scale`."""

import math

import pytest
import torch

from fmha import formats
from fmha._utils.conversions import as_bits
from fmha.testing import assert_close, dequantize, make_batch
from tests.backends import ROWS_FOR_KERNEL, on
from tests.engine_pools import DESCRIPTIONS, E2M1_VALUES, TOKEN_BYTES, random_pool
from tests.helpers import (
    BF16,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E8M0,
    FP4,
    FP16,
    FP32,
    INT8,
    assert_same_bits,
    rows_of,
    simple,
)

MLA_FORMATS = [name for name, form in formats.FORMATS.items() if form.value_size]
SCALINGS = {
    "int8 by token": dict(cache_dtype=INT8, k_descale="token", v_descale="token"),
    "int8 in groups": dict(cache_dtype=INT8, group_size=32),
    "nvfp4": dict(cache_format="nvfp4", out_scale=0.7),
    "mxfp8": dict(cache_format="mxfp8"),
    "tails": dict(cache_dtype=E4M3, group_size=16, tail_dim=16, v_tail_dim=32),
}
scalings = pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
# A decode and a short prefill.
SMALL = [1, 9], [70, 21]


@pytest.mark.parametrize("name", DESCRIPTIONS)
@pytest.mark.parametrize("call", ["decode", "prefill", "top-k"])
def test_each_engines_pool_is_read_in_place(backend, name, call):
    is_mla = name in MLA_FORMATS
    kv_heads, page_size, table = 1 if is_mla else 2, 16, torch.tensor([[4, 0, 2], [1, 3, -1]])
    live = torch.cat(
        [
            torch.arange(64, 80),
            torch.arange(16),
            torch.arange(32, 37),
            torch.arange(16, 32),
            torch.tensor([48]),
        ]
    )
    (k_pool, k_values), (v_pool, v_values) = (random_pool(name, 5, page_size, kv_heads, live) for _ in "kv")
    k = formats.get(name).views(k_pool)
    v, v_values = (
        (k.first(512), k_values[..., :512]) if is_mla else (formats.get(name).views(v_pool), v_values)
    )
    starts = torch.tensor([0, 6, 9] if call == "prefill" else [0, 1, 2])
    q = torch.randn(int(starts[-1]), 8, k_values.shape[-1]).to(BF16)
    options = dict(seqlens_k=torch.tensor([37, 17]), causal=True)
    if call == "top-k":
        options["key_indices"] = torch.stack([torch.randperm(40)[:24] - 1 for _ in q])
    result = backend.batch_prefill(q, k.cache, v.cache, starts, table, **options, **formats.options(k, v))
    assert_close(result, q, k_values, v_values, starts, table, **options)


@pytest.mark.parametrize("name", formats.FORMATS)
@pytest.mark.parametrize(("page_size", "heads"), [(1, 1), (3, 2)])
def test_the_views_are_what_the_engine_describes(name, page_size, heads):
    form, (pool, values) = formats.get(name), random_pool(name, 4, page_size, heads)
    assert form.token_bytes(values.shape[-1]) == TOKEN_BYTES[name]
    views = form.views(pool[1:])
    assert torch.equal(dequantize(*views), values[1:])
    assert {x.untyped_storage() for x in views if x is not None} == {pool.untyped_storage()}
    if heads == 1:
        assert torch.equal(dequantize(*form.views(pool[:, :, 0].view(E4M3))), values)
    assert form.allocate(4, page_size, heads, values.shape[-1]).shape == pool.shape


def test_vllms_pools_with_heads_before_tokens():
    (k, k_values), (v, v_values) = (random_pool("int8_per_token_head", 3, 2, 5) for _ in "kv")
    rows = torch.cat([k, v], -1)  # [P, Hk, S, K | scale | V | scale]
    for half, values in zip(rows.transpose(1, 2).chunk(2, -1), (k_values, v_values), strict=True):
        assert torch.equal(
            dequantize(*formats.get("int8_per_token_head").views(half)), values.transpose(1, 2)
        )
    (k, k_values), (v, v_values) = (random_pool("nvfp4", 3, 2, 5) for _ in "kv")
    sides = torch.cat([k, v], 1)  # [P, 2 Hk, S, 72]
    for half, values in zip(sides.transpose(1, 2).chunk(2, 2), (k_values, v_values), strict=True):
        assert torch.equal(dequantize(*formats.get("nvfp4").views(half)), values.transpose(1, 2))


def test_a_page_of_deepseek_v4_is_a_multiple_of_576_bytes():
    assert formats.get("deepseek_v4").allocate(2, 64).stride(0) == 65 * 576


@pytest.mark.parametrize("name", ["nvfp4_ds_mla", "nvfp4_sm100", "turboquant_k8v4", "int4_per_token_head"])
def test_formats_that_views_cannot_describe_are_refused(name):
    with pytest.raises(NotImplementedError, match=name):
        formats.get(name)


def test_wrong_pools_are_refused():
    pool = torch.zeros(2, 4, 1, 657, dtype=torch.uint8)
    for name, given, message in [
        ("fp6", pool, "accepted: fp8_ds_mla"),
        ("fp8_ds_mla", pool, "must have 656 bytes, got 657"),
        ("fp8_ds_mla", pool[..., 1:], "must be aligned for torch.float32"),
        ("fp8_ds_mla", pool[..., :656].half(), "must be bytes"),
        ("mxfp4", pool[..., :64], "17 plus a multiple of 17 bytes, got 64"),
        ("nvfp4", pool[..., :72], "each page of nvfp4 must be contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            formats.get(name).views(given)
    with pytest.raises(ValueError, match="head size of mxfp4 must be a multiple of 32, got 80"):
        formats.get("mxfp4").allocate(2, 4, 1, 80)
    with pytest.raises(ValueError, match="inside a group of 32"):
        formats.get("mxfp8").views(pool[..., :132]).first(48)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("cache_dtype", [INT8, FP4], ids=str)
def test_every_code_is_converted_exactly(backend, cache_dtype, dtype):
    """Request b has one key, so its output is that key's V."""
    batch = simple(
        [1] * 4, [1] * 4, head_dim=128, page_size=1, dtype=dtype, cache_dtype=cache_dtype, shuffle=False
    )
    stored = as_bits(batch.v_cache)
    stored.copy_(torch.arange(stored.numel()).view(stored.shape) % 256)
    codes = stored[:, 0].long()
    in_fp4 = E2M1_VALUES[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
    expected = in_fp4 if cache_dtype == FP4 else codes.where(codes < 128, codes - 256)
    assert torch.equal(backend.run(batch)[0].float(), expected.float())


@pytest.mark.parametrize("descale_dtype", [E4M3, E8M0], ids=str)
def test_every_descale_is_converted_exactly(backend, descale_dtype):
    """Apart from subnormal results, and from NaN, which may spread through its request."""
    options = dict(head_dim=128, page_size=1, dtype=BF16, cache_dtype=E4M3, shuffle=False)
    batch = simple([1] * 32, [1] * 32, q=0, v=1, group_size=16, descale_dtype=descale_dtype, **options)
    codes = torch.arange(256).view(32, 1, 1, 8).to(torch.uint8)
    values = codes.view(descale_dtype).float()
    codes[values.isnan() | ((values.abs() < 2.0**-126) & (values != 0))] = 1
    out, _ = backend.run(batch, v_descale=codes.view(descale_dtype))
    assert torch.equal(out.float(), codes.view(descale_dtype).float()[:, 0].repeat_interleave(16, -1))


@pytest.mark.parametrize("descale_dtype", [FP32, E4M3, E8M0], ids=str)
@pytest.mark.parametrize("cache_dtype", [INT8, FP4, E4M3, E4M3_FNUZ, E5M2, FP16], ids=str)
def test_dtypes(backend, cache_dtype, descale_dtype):
    backend.check(
        make_batch(
            *SMALL, heads=2, kv_heads=1, cache_dtype=cache_dtype, group_size=32, descale_dtype=descale_dtype
        )
    )


@scalings
@pytest.mark.parametrize("rows", ROWS_FOR_KERNEL.values())
def test_numbers_of_rows(backend, scaling, rows):
    backend.check(simple([rows], [rows + 37], head_dim=128, dtype=BF16, **scaling))


@pytest.mark.parametrize(
    "options",
    [
        dict(head_dim=16, group_size=16),
        dict(head_dim=96, group_size=48),
        dict(head_dim=80, v_head_dim=48, group_size=16),
        dict(head_dim=256, group_size=256, descale_dtype=E8M0),
        dict(head_dim=192, v_head_dim=128, group_size=64),
        dict(head_dim=576, v_head_dim=512, group_size=64),
        dict(group_size=16, k_descale="head"),
        dict(group_size=16, v_descale="request"),
        dict(k_descale="tensor", v_descale="page"),
        dict(group_size=32, page_size=1, layout="flat", table="csr_tokens"),
        dict(group_size=32, page_size=5, layout="hnd", table="csr"),
        dict(group_size=32, layout="interleaved"),
    ],
    ids=str,
)
@pytest.mark.parametrize("cache_dtype", [INT8, FP4], ids=str)
def test_sizes_and_layouts(backend, cache_dtype, options):
    backend.check(make_batch([1, 3], [40, 21], heads=4, kv_heads=2, cache_dtype=cache_dtype, **options))


@pytest.mark.parametrize(
    "options",
    [
        dict(head_dim=72, v_head_dim=64, tail_dim=8, cache_dtype=INT8, group_size=32),
        dict(v_tail_dim=16, cache_dtype=FP4, group_size=16, tail_dtype=FP16, dtype=BF16),
        dict(tail_dim=32, v_tail_dim=16, cache_dtype=E4M3, k_descale="request", v_descale="tensor"),
        dict(tail_dim=32, v_tail_dim=32, cache_dtype=E4M3, k_descale="token", v_descale="page"),
        dict(tail_dim=24, v_tail_dim=8),
        dict(tail_dim=32, cache_dtype=E4M3, group_size=16, v_inside_k=True),
        dict(tail_dim=32, cache_dtype=E4M3, group_size=16, v_inside_k=True, v_head_dim=48),
        dict(tail_dim=32, cache_dtype=FP4, group_size=16, v_inside_k=True, v_head_dim=16),
        dict(tail_dim=32, cache_dtype=E4M3, group_size=16, v_inside_k=True, v_head_dim=32, v_descale="token"),
        dict(tail_dim=32, cache_dtype=E4M3, dtype=E4M3, q_descale="head", group_size=16),
    ],
    ids=str,
)
def test_tails(backend, options):
    backend.check(make_batch(*SMALL, heads=2, kv_heads=2, causal=True, **options))


def test_a_tail_of_rank_3(backend):
    batch = simple(
        [2], [19], page_size=1, layout="flat", cache_dtype=INT8, group_size=16, tail_dim=16, v_tail_dim=16
    )
    tails = {name: batch.options[name][:, 0] for name in ("k_tail", "v_tail")}
    assert_same_bits(backend.check(batch, **tails), backend.run(batch))


def test_descales_have_any_strides(backend):
    batch = make_batch(*SMALL, heads=2, cache_dtype=INT8, group_size=16)
    k_descale = batch.options["k_descale"].permute(3, 2, 0, 1).contiguous().permute(2, 3, 1, 0)
    v_descale = torch.tensor([0.5, 2, 1, 3]).div(32).expand_as(k_descale)
    backend.check(batch, k_descale=k_descale, v_descale=v_descale)


@pytest.mark.parametrize("name", ["nvfp4", "fp8_ds_mla"])
@pytest.mark.parametrize(
    "options",
    [
        dict(num_splits=3, sink_logits=torch.ones(2)),
        dict(window_left=9, sink_tokens=2, logits_soft_cap=2.0),
        dict(alibi_slopes=torch.tensor([0.1, 0.5]), mask_density=0.7),
        dict(attention_chunk=16, key_spans=[(3, 20)] * 4, q_descale="request"),
        dict(top_k=4, key_block_size=4, padding_rows=1),
        dict(attn_mask=torch.randn(1, 2, 3, 70)),
        dict(batch_invariant=True),
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options(backend, name, options):
    backend.check(
        make_batch([1, 3], [70, 21], heads=2, dtype=BF16, cache_format=name, causal=True, **options)
    )


@on("cpu")
@pytest.mark.parametrize(
    "scaling", [*SCALINGS.values(), dict(cache_dtype=FP16), dict(cache_dtype=BF16, tail_dim=8)], ids=str
)
def test_fp32_queries(backend, scaling):
    backend.check(make_batch([1, 70], [300, 90], kv_heads=2, dtype=FP32, causal=True, **scaling))


@on("cpu")
@pytest.mark.parametrize("name", formats.FORMATS)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_long_requests(backend, name, dtype):
    backend.check(
        make_batch([1, 40], [700, 150], heads=8, kv_heads=1, dtype=dtype, cache_format=name, causal=True)
    )


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(v_descale="token"),
        dict(cache_dtype=FP4, group_size=16),
        dict(v_tail_dim=16),
        dict(batch_invariant=True),
    ],
    ids=str,
)
def test_out_scale(backend, options, num_splits):
    num_splits = 0 if num_splits > 1 and "batch_invariant" in options else num_splits
    batch = simple([1, 5], [150, 21], num_splits=num_splits, padding_rows=1, **options)
    _, lse = backend.check(batch, out_scale=torch.tensor(-0.37))
    torch.testing.assert_close(lse, backend.run(batch)[1])


@pytest.mark.parametrize("num_splits", [1, 2])
def test_out_scale_comes_before_the_rounding(backend, num_splits):
    """The output would overflow fp16 without it."""
    batch = simple(
        [2], [130], q=0, v=256, cache_dtype=E4M3, v_descale=torch.tensor([1024.0]), num_splits=num_splits
    )
    assert (backend.run(batch, out_scale=torch.tensor([2.0**-10]))[0] == 256).all()


@scalings
def test_dead_slots_change_no_bit(backend, scaling):
    clean, poisoned = (
        simple([1, 9], [37, 50], window_left=20, pool_pages=9, poison=x, **scaling) for x in (1, math.nan)
    )
    assert_same_bits(backend.run(poisoned), backend.check(clean))


@pytest.mark.parametrize("name", ["fp8_ds_mla", "deepseek_v4", "deepseek_v41_fp4"])
def test_slots_that_no_list_names_change_no_bit(backend, name):
    """FlashMLA's callers list slots of the whole pool, in which the others may hold anything."""
    lists = torch.tensor([[-1, 9, 40, 41, 77, -1, 200], [-1] * 7]).int()
    batch = make_batch(
        [1, 1], [80, 80], heads=8, dtype=BF16, cache_format=name, key_indices=lists, shuffle=False
    )
    expected = backend.check(batch)
    unlisted = torch.ones(160, dtype=torch.bool).index_fill(0, lists[0, 1:5].long(), False).view(10, 16)
    for x in (batch.k_cache, batch.options["k_descale"], batch.options.get("k_tail")):
        if x is not None:
            x.view(torch.uint8)[unlisted] = 0xFF
    assert_same_bits(backend.run(batch), expected)


@pytest.mark.parametrize("name", ["k_descale", "v_descale"])
@pytest.mark.parametrize("descale_dtype", [FP32, E4M3, E8M0], ids=str)
def test_a_live_nan_descale_stays_in_its_request(backend, descale_dtype, name):
    batch = make_batch([2, 1], [20, 20], heads=1, cache_dtype=FP4, group_size=16, descale_dtype=descale_dtype)
    clean = backend.run(batch)
    batch.options[name].view(torch.uint8)[batch.page_table[1, 0], 3] = 0xFF
    spoiled = backend.run(batch)
    assert spoiled[0][2].isnan().all()
    assert_same_bits(rows_of(spoiled, [0, 1]), rows_of(clean, [0, 1]))


@scalings
def test_batch_invariance(backend, scaling):
    batch = simple([9], [70], batch_invariant=True, **scaling)
    last = backend.run(batch, q=batch.q[-1:], cu_seqlens_q=torch.tensor([0, 1]))
    assert_same_bits(last, rows_of(backend.check(batch), slice(8, 9)))

"""NVFP4 caches in FlashInfer's wrappers, its functions that write them, and the one that reads them back."""

import pytest
import torch

from fmha.compat import flashinfer
from fmha.compat.flashinfer.fp4_quantization import e2m1_and_ufp8sf_scale_to_float
from tests.helpers import E4M3, FP32
from tests.integrations.dense import assert_matches, attention, causal
from tests.integrations.recording import Recording
from tests.integrations.test_flashinfer_variants import CSR, ROPE, WORKSPACE, keys_of, rotated

SCALES = dict(k_scale=0.5, v_scale=3.0)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_cache():
    """`[P, 2, S, Hk, n]`, for head size 16."""
    packed = torch.randint(256, (5, 2, 4, 2, 8), dtype=torch.uint8)
    return packed, (0.1 + torch.rand(5, 2, 4, 2, 1)).to(E4M3)


def real_values(packed, descales):
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(-2).long()
    k, v = (E2M1[codes] * descales.float()).unbind(1)
    return k * SCALES["k_scale"], v * SCALES["v_scale"]


@pytest.mark.parametrize("rope", [{}, ROPE], ids=["plain", "rope"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("kind", ["paged", "decode", "ragged", "single"])
def test_attention(kind, layout, rope):
    each = 1 if kind == "decode" else 3
    q, rows, stored = torch.randn(2 * each, 4, 16), torch.arange(3) * each, random_cache()
    planned = dict(q_data_type=FP32, kv_data_type=torch.uint8, **rope)

    def laid_out(x):
        return x.transpose(-3, -2).contiguous() if layout == "HND" else x

    cache, descales = (laid_out(x.view(torch.uint8)) for x in stored)
    parts = [keys_of(x.view(torch.uint8)[:, part]) for x in stored for part in (0, 1)]
    if kind == "paged":
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, layout)
        wrapper.plan(rows, *CSR, 4, 2, 16, 4, causal=True, **planned)
        out = wrapper.run(q, cache, kv_cache_sf=descales, **SCALES)
    elif kind == "decode":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, layout)
        wrapper.plan(*CSR, 4, 2, 16, 4, **planned)
        out = wrapper.run(q, cache.unbind(1), kv_cache_sf=descales.view(E4M3).unbind(1), **SCALES)
    elif kind == "ragged":
        k, v, *descales = (laid_out(torch.cat(part)) for part in parts)
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, layout)
        wrapper.plan(rows, torch.tensor([0, 7, 17]), 4, 2, 16, causal=True, **planned)
        out = wrapper.run(q, k, v, kv_cache_sf=tuple(descales), **SCALES)
    else:
        options = dict(causal=True, kv_layout=layout, **SCALES, **rope)
        requests = [[laid_out(x) for x in request] for request in zip(*parts, strict=True)]
        out = torch.cat(
            [
                flashinfer.single_prefill_with_kv_cache(own, k, v, kv_cache_sf=descales, **options)
                for own, (k, v, *descales) in zip(q.chunk(2), requests, strict=True)
            ]
        )

    expected = []
    for own, k, v in zip(q.chunk(2), *map(keys_of, real_values(*stored)), strict=True):
        if rope:
            own, k = rotated(own, len(k) - each), rotated(k, 0)
        expected.append(attention(own, k, v, causal(each, len(k)))[0])
    assert_matches(out, torch.cat(expected))


@pytest.mark.parametrize("by_slots", [False, True])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_appended_rows_read_back_and_no_other_slot_changes(layout, by_slots):
    stored = random_cache()
    before, new = torch.stack(real_values(*stored)), torch.randn(2, 4, 2, 16).bfloat16()
    pools = [x.transpose(2, 3) if layout == "HND" else x for x in stored]
    with Recording():  # which forbids waiting for a device
        if by_slots:
            scales = map(torch.tensor, SCALES.values())
            flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
                *new, torch.tensor([5, -7, 16]), *pools, *scales, layout
            )
        else:
            indptr, indices, last_page_lens = CSR
            rows = torch.tensor([0, -1, 1, -1]), torch.tensor([5, 0, 8, 0])
            flashinfer.nvfp4_quantize_append_paged_kv_cache(
                *new, *rows, *pools, indices, indptr, last_page_lens, *SCALES.values(), layout
            )
    after = torch.stack(real_values(*stored))
    for row, (page, token) in {0: (1, 1), 2: (4, 0)}.items():
        assert (after[:, page, token] - new[:, row]).norm() < 0.15 * new[:, row].norm()
        before[:, page, token] = after[:, page, token]
    assert torch.equal(after, before)


def test_reading_back():
    packed, descales = random_cache()
    rows = packed[:, 0].reshape(-1, 16), descales[:, 0].reshape(-1).view(torch.uint8)
    values = e2m1_and_ufp8sf_scale_to_float(*rows, torch.tensor([0.5]), is_sf_swizzled_layout=False)
    assert torch.equal(values, real_values(packed, descales)[0].view(-1, 32))
    powers = e2m1_and_ufp8sf_scale_to_float(rows[0][:1], torch.ByteTensor([128]), None, 32, 0, False)
    assert powers[0, ::2].tolist() == (2 * E2M1[rows[0][0].long() % 16]).tolist()
    with pytest.raises(NotImplementedError, match="is_sf_swizzled_layout"):
        e2m1_and_ufp8sf_scale_to_float(*rows)


def test_bad_arguments_are_named():
    (cache, descales), q = random_cache(), torch.randn(2, 4, 16)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(*CSR, 4, 2, 16, 4, q_data_type=FP32, kv_data_type=torch.uint8)
    for wrong, message in [
        (None, "needs kv_cache_sf"),
        (descales.float(), "float32"),
        (torch.ones(5, 2, 4, 2, 2).to(E4M3), "each 16 channels, got 2 for 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper.run(q, cache, kv_cache_sf=wrong)
    for scale in 0.0, -1.0, torch.nan, torch.inf:
        with pytest.raises(ValueError, match="v_scale must be positive and finite"):
            flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
                q[:, :2], q[:, :2], torch.arange(2), cache, descales, 1.0, scale
            )
    with pytest.raises(NotImplementedError, match="nvfp4_4over6"):
        flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping(
            q[:, :2], q[:, :2], torch.arange(2), cache, descales, 1.0, 1.0, nvfp4_4over6=True
        )

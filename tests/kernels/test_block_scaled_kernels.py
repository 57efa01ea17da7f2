"""Which GPU kernel each block-scaled format gets, and the values that strain those kernels."""

import pytest
import torch

import fmha
from fmha.testing import make_batch
from tests.backends import GPU_LIKE, on
from tests.helpers import BF16, E4M3, E5M2, E8M0, FP4, FP16, INT8

HEAD = dict(head_dim=128)
LATENT = dict(head_dim=576, v_head_dim=512, v_inside_k=True)
V32 = LATENT | dict(cache_dtype=E4M3, group_size=128, tail_dim=64)
# The options of a call, and its kernels for 4 and for 32 packed rows.
CHOICES = {
    "fp8_ds_mla": (dict(cache_format="fp8_ds_mla"), "scaled_mla_decode_8bit", "scaled_mla_8bit"),
    "deepseek_v4": (dict(cache_format="deepseek_v4"), "scaled_mla_decode_8bit", "scaled_mla_8bit"),
    "deepseek_v41": (dict(cache_format="deepseek_v41"), "scaled_mla_decode_8bit", "scaled_mla_8bit"),
    "deepseek_v41_fp4": (dict(cache_format="deepseek_v41_fp4"), "scaled_mla_fp4", "scaled_mla_fp4"),
    "a latent in mxfp4": (LATENT | dict(cache_format="mxfp4"), "scaled_mla_fp4", "scaled_mla_fp4"),
    "nvfp4": (HEAD | dict(cache_format="nvfp4", out_scale=0.5), "scaled_decode_fp4", "scaled_prefill_fp4"),
    "nvfp4 in fp16": (
        HEAD | dict(cache_format="nvfp4", dtype=FP16),
        "scaled_decode_fp4",
        "scaled_decode_fp4",
    ),
    "mxfp4": (dict(cache_format="mxfp4"), "scaled_decode_fp4", "scaled_prefill_fp4"),
    "mxfp8": (HEAD | dict(cache_format="mxfp8"), "scaled_decode_8bit", "scaled_prefill_8bit"),
    "int8": (HEAD | dict(cache_dtype=INT8, group_size=128), "decode_sparse_int8", "scaled_prefill_8bit"),
    "int8 in vLLM's rows": (
        HEAD | dict(cache_format="int8_per_token_head"),
        "scaled_decode_8bit",
        "scaled_prefill_8bit",
    ),
    "fp8 in vLLM's rows": (
        HEAD | dict(cache_format="fp8_per_token_head", dtype=FP16),
        "scaled_decode_8bit",
        "scaled_decode_8bit",
    ),
    "one descale beside a tail": (
        V32 | dict(cache_dtype=INT8, group_size=512),
        "scaled_mla_decode_8bit",
        "scaled_mla_8bit",
    ),
}
# Each breaks one condition of `is_usual_scaling`, or is no fast kernel's for another reason.
GENERIC = {
    "E8M0 in fp16": dict(cache_format="mxfp4", dtype=FP16),
    "E4M3 descales of 8 bits": dict(cache_dtype=INT8, group_size=32, descale_dtype=E4M3),
    "fp32 descales within a warp": V32 | dict(group_size=64),
    "fp32 descales and an early tail": V32 | dict(head_dim=448, v_head_dim=448),
    "fp32 descales past 512 channels": LATENT | dict(cache_dtype=INT8, group_size=576),
    "a tail of another dtype": V32 | dict(tail_dtype=FP16),
    "a long tail": V32 | dict(tail_dim=128, group_size=64, descale_dtype=E8M0),
    "a tail that ends within a load": V32 | dict(head_dim=536, tail_dim=24),
    "E5M2": dict(cache_dtype=E5M2, group_size=32, descale_dtype=E8M0),
}


def batch_of(rows, options, keys=70):
    return make_batch([1], [keys], **dict(heads=rows, kv_heads=1, dtype=BF16) | options)


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_80", "sm_90a"])
@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("top_k", [None, 32])
def test_the_engines_formats_get_the_fast_kernels(target, name, top_k):
    options, *expected = CHOICES[name]
    for rows, kernel in zip((4, 32), expected, strict=True):
        batch = batch_of(rows, options | dict(top_k=top_k))
        assert f"_{kernel}_d" in " ".join(fmha.explain(*batch.args, target=target, **batch.options))


@on(*GPU_LIKE)
@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("rows", [4, 32])
def test_the_fast_kernels(backend, name, rows):
    backend.check(batch_of(rows, CHOICES[name][0]))


@on(*GPU_LIKE)
@pytest.mark.parametrize("name", ["nvfp4", "int8 in vLLM's rows"])
def test_a_step_with_an_image_keeps_the_fast_kernels(backend, name):
    options, *expected = CHOICES[name]
    spans = [(-1, -1)] * 3 + [(52, 85)] * 34 + [(-1, -1)] * 4
    image = dict(causal=True, window_left=20, key_spans=spans, max_seqlen_q=40)
    batch = make_batch([1, 40], [70, 90], heads=2, kv_heads=1, dtype=BF16, **options | image)
    assert all(f"_{kernel}_d" in " ".join(backend.kernels_of(batch)) for kernel in expected)
    backend.check(batch)


@on(*GPU_LIKE)
@pytest.mark.parametrize("name", GENERIC)
def test_the_generic_kernel_takes_the_rest(backend, name):
    batch = batch_of(4, GENERIC[name], keys=40)
    assert "generic_scaled" in backend.kernels_of(batch)[0]
    backend.check(batch)


@on(*GPU_LIKE)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    "options", [V32, dict(cache_dtype=E4M3, group_size=16)], ids=["V3.2", "groups of 16"]
)
def test_k_times_its_descale_is_not_rounded(backend, options, dtype):
    """With one key, lse is the score. In 16 bits, K would lose the descale's last bit."""
    batch = batch_of(1, options | dict(q=1, k=1, dtype=dtype, tail_dtype=dtype), keys=1)
    batch.options["k_descale"].fill_(1 + 2.0**-13)
    channels, tail = batch.k_cache.shape[-1], options.get("tail_dim", 0)
    _, lse = backend.run(batch, softmax_scale=1.0)
    assert lse.item() == pytest.approx(channels * (1 + 2.0**-13) + tail, rel=2e-6)


@on(*GPU_LIKE)
@pytest.mark.parametrize("exponent", [-40, 40])
def test_fp16_takes_values_beyond_its_range(backend, exponent):
    batch = batch_of(2, dict(cache_dtype=FP4, group_size=16, descale_dtype=E8M0, dtype=FP16), keys=40)
    for name in ("k_descale", "v_descale"):
        descale = batch.options[name]
        descale.copy_(descale.float() * 2.0**exponent)
    inverse = torch.tensor([2.0**-exponent])
    backend.check(batch, q_descale=inverse, out_scale=inverse)

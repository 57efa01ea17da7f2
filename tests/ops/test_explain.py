"""`fmha.explain`, for any target, in any build."""

import pytest
import torch

import fmha
from fmha.testing import make_batch
from tests.backends import EMULATED, on
from tests.helpers import BF16, E4M3, E4M3_FNUZ, FP32


def explain(q_lens, kv_lens, target, **options):
    batch = make_batch(q_lens, kv_lens, **dict(heads=4, kv_heads=1, head_dim=128, max_seqlen_k=1) | options)
    return fmha.explain(*batch.args, target=target, **batch.options)


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("FMHA_WGMMA", raising=False)


@pytest.mark.parametrize(
    ("target", "q_lens", "options", "kernels"),
    [
        ("gfx942", [16], {}, ["gfx942_prefill_m64_d128_fp16"]),
        ("gfx942", [17], {}, ["gfx942_prefill_m64_d128_fp16", "gfx942_prefill_m256_d128_fp16"]),
        (
            "gfx950",
            [99, 1],
            dict(dtype=BF16, head_dim=40),
            ["gfx950_prefill_m64_d128_bf16", "gfx950_prefill_m256_d64_bf16"],
        ),
        (
            "gfx950",
            [99],
            dict(head_dim=192, v_head_dim=128),
            ["gfx950_prefill_m64_d256_fp16", "gfx950_prefill_m256_d192_128_fp16"],
        ),
        (
            "gfx950",
            [99],
            dict(dtype=E4M3),
            ["gfx950_prefill_m64_fn_d128_bf16", "gfx950_prefill_m256_fp8_d128_bf16"],
        ),
        ("sm_80", [16], dict(head_dim=64, v_head_dim=72), ["sm80_prefill_m64_d128_fp16"]),
        ("sm_90a", [17], {}, ["sm80_prefill_m64_d128_fp16", "sm90a_wgmma_d128_fp16"]),
        (
            "sm_90a",
            [17],
            dict(head_dim=192, v_head_dim=128),
            ["sm80_prefill_m64_d256_fp16", "sm90a_wgmma_d192_128_fp16"],
        ),
        (
            "sm_90a",
            [17],
            dict(cache_dtype=E4M3),
            ["sm80_prefill_m64_fn_d128_fp16", "sm90a_wgmma_fn_d128_fp16"],
        ),
        (
            "sm_120",
            [99],
            dict(logits_soft_cap=30.0),
            ["sm80_prefill_m64_d128_fp16", "sm80_prefill_m128_softcap_d128_fp16"],
        ),
        ("sm_120", [99], dict(logits_soft_cap=51.0), ["sm80_prefill_m64_d128_fp16"]),
    ],
)
def test_kernels_by_rows_head_sizes_and_features(target, q_lens, options, kernels):
    first, *names = explain(q_lens, [100] * len(q_lens), target, **options)
    assert names == kernels
    assert "_decode_" in first


@pytest.mark.parametrize(
    ("target", "q_len", "options", "kernels"),
    [
        ("gfx942", 4, {}, ["gfx942_decode_d128_fp16"]),
        ("gfx942", 99, dict(max_seqlen_q=4), ["gfx942_decode_d128_fp16"]),
        ("gfx942", 99, dict(max_seqlen_q=5), ["gfx942_prefill_m64_d128_fp16"]),
        ("gfx942", 99, dict(max_seqlen_q=17), ["gfx942_decode_d128_fp16", "gfx942_prefill_m256_d128_fp16"]),
        ("gfx942", 1, dict(heads=32), ["gfx942_prefill_m64_d128_fp16"]),
        ("gfx942", 1, dict(heads=128), ["plan_work", "gfx942_prefill_m256_d128_fp16"]),
        ("gfx942", 1, dict(cache_dtype=E4M3_FNUZ, head_dim=48), ["gfx942_decode_fnuz_d128_fp16"]),
        ("gfx950", 1, dict(cache_dtype=E4M3, layout="vectorized"), ["gfx950_decode_vectorized_fn_d128_fp16"]),
        ("gfx950", 1, dict(cache_dtype=E4M3, k_descale="token"), ["gfx950_decode_sparse_fn_d128_fp16"]),
        ("gfx950", 1, dict(k_descale="token"), ["gfx950_generic_d128_fp16"]),
        ("gfx950", 99, dict(batch_invariant=True), ["gfx950_generic_d128_fp16"]),
        (
            "sm_80",
            5,
            dict(num_splits=1, max_seqlen_q=1),
            ["sm80_decode_d128_fp16", "sm80_prefill_m128_d128_fp16"],
        ),
    ],
)
def test_kernels_of_few_rows_hints_and_promises(target, q_len, options, kernels):
    assert explain([q_len], [100], target, **options) == kernels


def test_split_kv_adds_the_combine_kernel():
    expected = ["gfx942_decode_d128_fp16", "combine_splits"]
    assert explain([1], [2000], "gfx942", max_seqlen_k=0) == expected
    assert explain([1], [100], "gfx942", max_seqlen_k=0) == expected[:1]


@pytest.mark.parametrize(("requests", "first"), [(1024, []), (1025, ["plan_work"])])
def test_a_huge_batch_is_planned_by_a_launch_of_its_own(requests, first):
    assert explain([1] * requests, [1] * requests, "sm_80", max_seqlen_q=1) == [
        *first,
        "sm80_decode_d128_fp16",
    ]


@pytest.mark.parametrize(("requests", "first"), [(256, []), (257, ["plan_work"])])
def test_a_block_of_one_warp_plans_fewer_requests(requests, first):
    names = explain([1] * requests, [1] * requests, "sm_80", max_seqlen_q=1, cache_format="nvfp4")
    assert names == [*first, "sm80_scaled_decode_fp4_d128_fp16"]


@pytest.mark.parametrize(
    ("requests", "keys", "last"),
    [(300, 1024, []), (300, 1025, ["combine_splits"]), (2, 1024, ["combine_splits"])],
)
def test_short_decodes_that_fill_the_device_are_one_launch(requests, keys, last):
    hints = dict(max_seqlen_q=1, max_seqlen_k=keys, head_dim=8)
    assert explain([1] * requests, [keys] + [1] * (requests - 1), "sm_80", **hints) == [
        "sm80_decode_d64_fp16",
        *last,
    ]


def test_wgmma_is_the_default_and_follows_its_variable(monkeypatch):
    kernels = ["sm80_decode_d128_fp16", "sm80_prefill_m64_d128_fp16", "sm90a_wgmma_d128_fp16"]
    assert explain([99], [100], "sm_90a", logits_soft_cap=30.0) == kernels
    monkeypatch.setenv("FMHA_WGMMA", "0")
    assert explain([99], [100], "sm_90a")[-1] == "sm80_prefill_m128_d128_fp16"
    monkeypatch.setenv("FMHA_WGMMA", "1")
    assert explain([1], [100], "gfx950") == ["gfx950_decode_d128_fp16"]


@on(*EMULATED)
def test_a_target_gets_the_answer_of_its_own_device(backend):
    batch = make_batch([300, 1], [300, 5000], head_dim=8)
    names = fmha.explain(*batch.args, target=backend.name, **batch.options)
    assert len(names) == 4
    assert names == backend.ops.explain(*batch.args, **batch.options)


@pytest.mark.parametrize("target", [None, "cpu"])
def test_the_cpu_names_its_instruction_set(target):
    assert explain([9], [9], target, dtype=FP32) == [f"cpu_{torch.ops.fmha.describe_backend(torch.empty(0))}"]


@pytest.mark.parametrize("target", [None, "gfx942"])
def test_a_call_without_rows_launches_nothing(target):
    assert explain([0], [9], target) == []


@pytest.mark.parametrize(("typed", "meant"), [(" GFX942:sramecc+:xnack-", "gfx942"), ("sm_90", "sm_90a")])
def test_targets_as_people_type_them(typed, meant):
    assert explain([99], [100], typed) == explain([99], [100], meant)


def test_what_the_call_would_refuse_is_refused():
    with pytest.raises(RuntimeError, match=r"target must be one of gfx942, .*got 'gfx90a'"):
        explain([9], [9], "gfx90a")
    with pytest.raises(ValueError, match="target must be None or a name"):
        explain([9], [9], "")
    with pytest.raises(ValueError, match="q is a meta tensor"):
        fmha.explain(*make_batch([9], [9]).to("meta").args, target="gfx942")
    with pytest.raises(RuntimeError, match=r"q must have dtype float16 .*got float32"):
        explain([9], [9], "gfx942", dtype=FP32)

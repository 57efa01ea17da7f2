"""Extreme values, FP8, descales and sinks. Docstrings name the report of a like fault."""

import math

import pytest
import torch

from tests.backends import ROWS_FOR_KERNEL
from tests.helpers import BF16, E4M3, E4M3_FNUZ, E5M2, FP16, assert_lse, assert_rows, by_token, ramp, simple

every_kernel = pytest.mark.parametrize("q_len", ROWS_FOR_KERNEL.values(), ids=ROWS_FOR_KERNEL)
descale_forms = pytest.mark.parametrize(
    "form", [(1,), (3, 1, 1), (3, 16, 1)], ids=["tensor", "page", "token"]
)


@every_kernel
def test_very_negative_scores_are_not_masked(backend, q_len):
    """No finite number stands for a masked score, since a real one can lie below it (flashinfer 4267)."""
    out, lse = backend.run(simple([q_len], [2], head_dim=128, q=1, k=-1024, v=by_token([1, 3]), causal=False))
    assert_rows(out, 2)
    assert_lse(lse, -1024 * math.sqrt(128) + math.log(2))


@every_kernel
@pytest.mark.parametrize(("kv_len", "num_splits"), [(1, 0), (200, 1), (200, 3)])
def test_huge_scores(backend, q_len, kv_len, num_splits):
    """A huge score minus the row's maximum is exactly 0, so the result is not NaN (pytorch 121558)."""
    huge = 133120
    batch = simple([q_len], [kv_len], dtype=BF16, q=huge, k=huge, v=huge, causal=False, num_splits=num_splits)
    out, lse = backend.run(batch)
    assert_rows(out, huge)
    assert_lse(lse, 8.0 * huge * huge)


@pytest.mark.parametrize("num_splits", [0, 1, 4])
@pytest.mark.parametrize("value", [1024, 65504])
def test_sum_of_values_passes_the_range_of_fp16(backend, value, num_splits):
    """llama.cpp 17746"""
    assert_rows(backend.run(simple([1], [1024], q=0, v=value, num_splits=num_splits))[0], value)


@pytest.mark.parametrize(("k", "expected"), [(25, 50), (-25, -50), (60000, 50), (0, 0)])
def test_soft_cap_saturates(backend, k, expected):
    """The soft cap's tanh saturates, and does not overflow to NaN (vllm 56578)."""
    out, lse = backend.run(simple([1], [1], q=25, k=k, v=1, logits_soft_cap=50.0))
    assert_rows(out, 1)
    assert_lse(lse, expected)


def test_soft_cap_far_above_the_scores_changes_nothing(backend):
    """A tanh made from exp loses its digits near zero, and the cap multiplies that error."""
    backend.check(simple([4], [50], logits_soft_cap=1e6))


@pytest.mark.parametrize("cap", [0.0, 1.0])
@pytest.mark.parametrize("num_splits", [0, 1, 2, 7])
def test_sink_counts_once(backend, num_splits, cap):
    """Split-KV must not add the sink once for each split (ROCm/rocm-libraries 12227)."""
    options = dict(q=0, v=1, num_splits=num_splits, logits_soft_cap=cap)
    for window_left, keys in ((0, 1), (-1, 4096)):
        sink = torch.tensor([math.log(3 * keys)])
        out, lse = backend.run(simple([1], [4096], window_left=window_left, sink_logits=sink, **options))
        assert_rows(out, 0.25)
        assert_lse(lse, math.log(4 * keys))


@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize(("sink", "out", "lse"), [(1e4, 0, 1e4), (-1e4, 1, 0), (-math.inf, 1, 0)])
def test_extreme_sinks_and_rows_without_keys(backend, sink, out, lse, num_splits):
    batch = simple(
        [2], [1], q=0, v=1, sink_logits=torch.tensor([sink]), padding_rows=1, num_splits=num_splits
    )
    result = backend.run(batch)
    assert_rows(result[0], [0, out, 0])
    assert_lse(result[1], [sink, lse, -math.inf])


def test_lse_is_a_natural_log_that_merges(backend):
    """The log-sum-exp is in base e, not the kernels' base 2, as merging assumes (sglang 40903)."""
    assert_lse(backend.run(ramp([1], [8]))[1], 2.0794415)
    parts = [backend.run(simple([1], [len(v)], q=0, v=by_token(v))) for v in (range(6), range(6, 8))]
    out, lse = backend.merge_states(*map(torch.stack, zip(*parts, strict=True)))
    assert_rows(out, 3.5)
    assert_lse(lse, 2.0794415)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_ties_round_to_even(backend, dtype):
    ulp = torch.finfo(dtype).eps
    v = by_token([1, 1 + ulp, 1 + ulp, 1 + 2 * ulp])
    assert_rows(backend.run(simple([1, 1], [2, 2], dtype=dtype, q=0, v=v))[0], [1, 1 + 2 * ulp])


@pytest.mark.parametrize(
    ("dtype", "byte", "expected"),
    [
        (E4M3, 0x40, 2),
        (E4M3, 0x7F, math.nan),
        (E4M3, 0x80, 0),
        (E4M3_FNUZ, 0x40, 1),
        (E4M3_FNUZ, 0x7F, 240),
        (E4M3_FNUZ, 0x80, math.nan),
        (E5M2, 0x40, 2),
        (E5M2, 0x7B, 57344),
        (E5M2, 0x7F, math.nan),
    ],
    ids=str,
)
def test_dtype_decides_the_fp8_flavour(backend, dtype, byte, expected):
    """A byte is read as e4m3fn, e4m3fnuz or e5m2 by the tensor's dtype, not by the device (vllm 45720)."""
    batch = simple([1], [1], cache_dtype=dtype, k=0)
    batch.v_cache.view(torch.uint8)[0, 0] = byte
    assert_rows(backend.run(batch)[0], expected)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("fp8", [E4M3, E4M3_FNUZ, E5M2], ids=str)
def test_every_fp8_value_is_read_exactly(backend, fp8, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(fp8).float().nan_to_num(0, 0, 0)
    shape = dict(head_dim=256, cache_dtype=fp8, softmax_scale=1.0, causal=False)
    # With one key, lse is the score: row i picks out channel i of K, and then of q.
    out, lse = backend.run(
        simple([256], [1], **shape, dtype=dtype, q=torch.eye(256)[:, None], k=values, v=values)
    )
    assert_rows(out.permute(2, 0, 1), values)
    assert_lse(lse, values)
    assert_lse(backend.run(simple([256], [1], **shape, dtype=fp8, q=values.diag()[:, None], k=1))[1], values)


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_e5m2_byte_in_v(backend, dtype, q_len):
    """Unlike E4M3, it has infinities and six NaNs."""
    values = torch.arange(256, dtype=torch.uint8).view(E5M2).float()
    batch = simple([q_len] * 2, [1, 1], head_dim=128, dtype=dtype, cache_dtype=E5M2, causal=False, k=0)
    batch.v_cache.view(torch.uint8)[batch.page_table[:, 0], 0, 0] = torch.arange(256).byte().view(2, 128)
    out, _ = backend.check(batch)
    finite = values.isfinite()
    actual = out[[0, -1]].flatten().float()
    assert torch.equal(actual.isfinite(), finite)
    assert torch.equal(actual[finite], values[finite])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1), (1, 16, 1)], ids=str)
def test_descales_reach_every_entry_point(backend, shape):
    """No entry point drops the K or V descale, whatever its shape (flashinfer 1023)."""
    descales = dict(k_descale=torch.full(shape, 0.25), v_descale=torch.full(shape, 0.5))
    batch = simple([1], [1], cache_dtype=E4M3, q=1, k=1, v=2, **descales)
    given = torch.empty(1, 1, 64, dtype=FP16), torch.empty(1, 1)
    backend.batch_prefill_out(*batch.args, *given, **batch.options)
    for out, lse in (backend.run(batch), given):
        assert_rows(out, 1)
        assert_lse(lse, 2)


@descale_forms
@pytest.mark.parametrize(
    ("k_descale", "v_descale"), [(-1.0, -2.0), (0.0, 1.0), (2.0**-10, 2.0**-10), (1.0, 0.0)]
)
def test_descales_of_any_sign_and_size(backend, form, k_descale, v_descale):
    descales = dict(k_descale=torch.full(form, k_descale), v_descale=torch.full(form, v_descale))
    backend.check(simple([5], [40], cache_dtype=E4M3, **descales))


@descale_forms
@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("layout", ["nhd", "vectorized"])
def test_descaled_values_pass_the_range_of_fp16(backend, form, num_splits, layout):
    """Key 7's value is 1.3e7, and its weight small enough for the output to fit."""
    is_odd = by_token(torch.arange(48) == 7)
    stored = dict(q=1, k=-is_odd, v=1 + 447 * is_odd, cache_dtype=E4M3, layout=layout)
    out, _ = backend.check(
        simple([2], [48], **stored, v_descale=torch.full(form, 3e4), num_splits=num_splits)
    )
    assert out.isfinite().all()


@descale_forms
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("size", [2.0**20, 2.0**-30], ids=["huge", "tiny"])
def test_descaled_queries_and_keys_pass_the_range_of_fp16(backend, form, dtype, size):
    descales = dict(q_descale=torch.tensor([1 / size]), k_descale=torch.full(form, size))
    backend.check(simple([5], [40], dtype=dtype, cache_dtype=E4M3, **descales))


@descale_forms
@pytest.mark.parametrize(("v", "descale"), [(2.0**-20, 2.0**30), (2.0**15, 2.0**-28)], ids=["huge", "tiny"])
def test_value_descales_outside_the_range_of_fp16(backend, form, v, descale):
    values = by_token(1 + torch.arange(40) % 8 / 8) * v
    backend.check(simple([5], [40], v=values, v_descale=torch.full(form, descale)))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
def test_value_descales_that_span_many_powers_of_ten(backend, dtype, order):
    """A causal row's own keys set its scale, whatever the later keys of its tile have."""
    descale = torch.logspace(-4 * order, 4 * order, 96).view(6, 16, 1)
    backend.check(simple([96], [96], dtype=dtype, cache_dtype=E4M3, shuffle=False, v_descale=descale))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("nan_bits", [0x7FC00000, 0x7FFFFFFF], ids=hex)
def test_a_nan_value_descale_stays_visible(backend, dtype, nan_bits):
    descale = torch.ones(1, 16, 1)
    descale.view(torch.int32)[0, 1] = nan_bits
    assert backend.run(simple([1], [3], dtype=dtype, v_descale=descale))[0].isnan().all()


@every_kernel
@pytest.mark.parametrize("head_dim", [64, 128])
def test_rows_far_from_all_their_keys_under_alibi(backend, q_len, head_dim):
    """Their scores are so large that a second rounding would show. Plain attention makes only one."""
    far = dict(q_offsets=[-181690, 60001, -777777, 3000017], alibi_slopes=torch.tensor([6 / 7]))
    backend.check(simple([q_len] * 4, [4] * 4, head_dim=head_dim, causal=False, **far))

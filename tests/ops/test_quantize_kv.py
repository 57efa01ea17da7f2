"""`quantize_kv`, and `append_kv` into block-scaled caches."""

import math

import pytest
import torch

from fmha import formats
from fmha._utils.conversions import as_bits, decode, encode, largest_value
from fmha.testing import dequantize, reference_quantize_kv
from fmha.testing.batch import copy_of
from tests.backends import GPU_LIKE, on
from tests.engine_pools import random_pool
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
    INT32_MAX,
    assert_same_bits,
    strided,
)

PAGES, PAGE_SIZE, HEADS = 4, 5, 2
SLOTS = torch.tensor([19, -1, 0, 7, 8])
cache_dtypes = pytest.mark.parametrize("cache_dtype", [INT8, FP4, E4M3, E4M3_FNUZ, E5M2], ids=str)
descale_dtypes = pytest.mark.parametrize("descale_dtype", [FP32, E4M3, E8M0], ids=str)


def unwritten(dtype, size, heads=HEADS):
    return torch.full((PAGES, PAGE_SIZE, heads, size * dtype.itemsize), 0x33, dtype=torch.uint8).view(dtype)


def pools(cache_dtype, descale_dtype, channels=64, groups=2, heads=HEADS):
    size = channels // 2 if cache_dtype == FP4 else channels
    return unwritten(cache_dtype, size, heads), unwritten(descale_dtype, groups, heads)


def rows(count, size=64, dtype=BF16, heads=HEADS):
    """Each run of 16 channels has its own magnitude."""
    magnitudes = (6 * torch.rand(count, heads, -(-size // 16)) - 3).exp2().repeat_interleave(16, -1)
    return (torch.randn(count, heads, size) * magnitudes[..., :size]).to(dtype)


def whole_storage(x):
    return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def check(backend, x, cache, descale, slots=SLOTS, tail=None, **options):
    """Every byte of the pools is the reference's."""
    written = [cache, descale, tail]
    expected = copy_of(written)
    reference_quantize_kv(x, *expected[:2], slots, tail=expected[2], **options)
    assert backend.quantize_kv(x, cache, descale, slots, tail=tail, **options) is None
    assert_same_bits(*([whole_storage(x) for x in side if x is not None] for side in (written, expected)))


def read_back(backend, values, cache_dtype, descale_dtype):
    """For groups `[n, 16]`, what they read back as, and their descales."""
    cache, descale = pools(cache_dtype, descale_dtype, 16, 1, len(values))
    backend.quantize_kv(values[None], cache, descale, torch.tensor([0]))
    return dequantize(cache, descale)[0, 0], decode(descale)[0, 0, :, 0]


@cache_dtypes
@descale_dtypes
def test_dtypes(backend, cache_dtype, descale_dtype):
    check(backend, rows(5), *pools(cache_dtype, descale_dtype))


@pytest.mark.parametrize("name", formats.FORMATS)
def test_each_engines_pool_is_written_in_place(backend, name):
    pool, before = random_pool(name, PAGES, PAGE_SIZE, HEADS)
    cache, descale, tail = views = formats.get(name).views(pool)
    x = rows(5, before.shape[-1])
    check(backend, x, cache, descale, tail=tail)
    error = dequantize(*views).flatten(0, 1)[SLOTS[SLOTS >= 0]] - x[SLOTS >= 0]
    assert error.norm() < {FP4: 0.2, E4M3: 0.04, INT8: 0.02}[cache.dtype] * x.double().norm()


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("tail_dtype", [FP16, BF16], ids=str)
def test_the_tail_takes_the_last_channels_unscaled(backend, dtype, tail_dtype):
    x = rows(5, 72, dtype)
    x[0, 0, -1] = torch.finfo(dtype).max
    check(backend, x, *pools(E4M3, FP32), tail=unwritten(tail_dtype, 8), global_descale=torch.tensor(0.3))


@pytest.mark.parametrize("global_descale", [[0.37], [0.01, -3.0]], ids=str)
def test_global_descale(backend, global_descale):
    check(backend, rows(5), *pools(FP4, E4M3, groups=4), global_descale=torch.tensor(global_descale))


@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (96, 2), (80, 5), (576, 1), (576, 36)])
@pytest.mark.parametrize("cache_dtype", [INT8, FP4], ids=str)
def test_group_sizes(backend, cache_dtype, channels, groups):
    check(backend, rows(5, channels, FP16), *pools(cache_dtype, FP32, channels, groups))


@pytest.mark.parametrize(("k_size", "v_size"), [(64, 32), (32, 160)])
def test_k_and_v_in_one_call_get_the_bytes_of_a_call_each(backend, k_size, v_size):
    k, v, scales = rows(5, k_size + 8), rows(5, v_size + 16), torch.tensor([[0.3, 2.0], [5.0, 0.1]])
    actual = [
        *pools(FP4, E4M3, k_size),
        unwritten(FP16, 8),
        *pools(FP4, FP32, v_size, 1),
        unwritten(BF16, 16),
    ]
    expected = copy_of(actual)
    reference_quantize_kv(k, *expected[:2], SLOTS, tail=expected[2], global_descale=scales[0])
    reference_quantize_kv(v, *expected[3:5], SLOTS, tail=expected[5], global_descale=scales[1])
    for quantize, written in (reference_quantize_kv, copy_of(actual)), (backend.quantize_kv, actual):
        of_v = dict(zip(("v_cache", "v_descale", "v_tail"), written[3:], strict=True))
        options = dict(tail=written[2], global_descale=scales[0], v=v, v_global_descale=scales[1], **of_v)
        quantize(k, *written[:2], SLOTS, **options)
        assert_same_bits(written, expected)


def test_strides(backend):
    cache, descale = pools(INT8, FP32)
    cache, descale = cache.transpose(1, 2).contiguous().transpose(1, 2), descale.mT.contiguous().mT
    check(backend, rows(5, 80, heads=3)[:, 1:, 3:67], cache, descale, strided(SLOTS.int()))


def test_pages_of_one_token(backend):
    cache, descale = (x.view(-1, 1, *x.shape[2:]) for x in pools(FP4, E8M0))
    check(backend, rows(5, 72), cache[:, 0], descale, tail=torch.zeros(len(cache), HEADS, 8, dtype=BF16))


def test_no_rows(backend):
    check(backend, rows(0), *pools(INT8, FP32), SLOTS[:0])


@on("cpu")
@cache_dtypes
@descale_dtypes
def test_many_rows(backend, cache_dtype, descale_dtype):
    check(
        backend, rows(20, 128, FP32, 150), *pools(cache_dtype, descale_dtype, 128, 4, 150), torch.randperm(20)
    )


@pytest.mark.parametrize(
    ("cache_dtype", "given", "expected"),
    [
        (FP4, [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.26, 5.1], [6, 0, 1, 1, 2, 2, 4, 4, 0.5, 6]),
        (INT8, [127, 0.5, 1.5, 2.5, 126.5, 0.51], [127, 0, 2, 2, 126, 1]),
        (E4M3, [448, 17, 19, 432, 2**-10, 3 * 2**-10], [448, 16, 20, 448, 0, 2**-8]),
    ],
    ids=["FP4", "int8", "E4M3"],
)
def test_values_round_to_nearest_even(backend, cache_dtype, given, expected):
    given, expected = (
        torch.tensor(x + [0] * (16 - len(x))) * torch.tensor([[1], [-1]]) for x in (given, expected)
    )
    values, descales = read_back(backend, given, cache_dtype, FP32)
    assert descales.tolist() == [1, 1]
    assert values.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("descale_dtype", "ratios", "expected"),
    [
        (E8M0, [1, 1 + 2**-20, 0.75, 2**-130], [1, 2, 1, 2**-127]),
        (E4M3, [1, 1 + 2**-20, 1.25, 2**-12, 1000], [1, 1.125, 1.25, 2**-9, 448]),
    ],
    ids=["E8M0", "E4M3"],
)
def test_descales_round_up(backend, descale_dtype, ratios, expected):
    groups = torch.tensor(ratios)[:, None] * torch.linspace(-6, 3, 16)
    values, descales = read_back(backend, groups, FP4, descale_dtype)
    assert descales.tolist() == expected
    assert values[-1, 0] == (-6 * 448 if descale_dtype == E4M3 else -(2.0**-127))


@cache_dtypes
def test_an_fp32_descale_is_the_least_that_keeps_the_values_in_range(backend, cache_dtype):
    groups = torch.randn(12, 16)
    _, descales = read_back(backend, groups, cache_dtype, FP32)
    wanted = groups.abs().amax(1).double() / largest_value(cache_dtype)
    assert (descales >= wanted).all()
    assert (descales.float().nextafter(torch.tensor(0.0)) < wanted).all()


@pytest.mark.parametrize("cache_dtype", [INT8, FP4, E4M3], ids=str)
@descale_dtypes
def test_zeros_read_back_as_zeros_and_an_infinity_or_nan_as_nan(backend, cache_dtype, descale_dtype):
    groups = torch.ones(5, 16, dtype=FP16)
    groups[0], groups[1, 3], groups[2, 15], groups[3, 0] = 0, math.nan, math.inf, -math.inf
    values, _ = read_back(backend, groups, cache_dtype, descale_dtype)
    assert (values[0] == 0).all()
    assert values[1:4].isnan().all()
    assert ((values[4] - 1).abs() < 0.2).all()


@on("cpu")
@pytest.mark.parametrize("slot", [-2, PAGES * PAGE_SIZE, 2**32])
def test_the_cpu_refuses_a_slot_outside_the_pool(backend, slot):
    cache, descale = pools(INT8, FP32)
    with pytest.raises(RuntimeError, match=f"row 1: slots holds {slot}"):
        backend.quantize_kv(rows(2), cache, descale, torch.tensor([3, slot]))
    assert_same_bits([cache, descale], pools(INT8, FP32))


@on(*GPU_LIKE)
def test_a_gpu_skips_a_slot_outside_the_pool(backend):
    x, actual, expected = rows(5), pools(FP4, E8M0), pools(FP4, E8M0)
    backend.quantize_kv(x, *actual, torch.tensor([-2, PAGES * PAGE_SIZE, 3, INT32_MAX, 2**32]))
    reference_quantize_kv(x[2:3], *expected, torch.tensor([3]))
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("cache_dtype", [INT8, FP4, E4M3], ids=str)
@pytest.mark.parametrize("descale_dtype", [None, FP32, E4M3, E8M0], ids=str)
def test_append_kv_divides_by_the_descales_that_it_is_given(backend, cache_dtype, descale_dtype):
    (k, v), slots = rows(8).chunk(2), SLOTS[SLOTS >= 0]
    caches, expected = ([pools(cache_dtype, FP32)[0] for _ in "kv"] for _ in range(2))
    descales = [(0.03 + torch.rand(PAGES, PAGE_SIZE, HEADS, groups)).to(descale_dtype) for groups in (4, 2)]
    if descale_dtype is None:
        descales = [x[..., :1] for x in descales]
    for x, descale, pool in zip((k, v), descales, expected, strict=True):
        divisors = descale.float().flatten(0, 1)[slots].repeat_interleave(64 // descale.shape[3], -1)
        as_bits(pool).flatten(0, 1)[slots] = as_bits(encode(x / divisors, cache_dtype))
    k_descale, v_descale = descales if descale_dtype else (x[..., 0] for x in descales)
    backend.append_kv(k, v, *caches, slots, k_descale=k_descale, v_descale=v_descale)
    assert_same_bits(caches, expected)

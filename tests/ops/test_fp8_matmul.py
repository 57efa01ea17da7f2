"""`fp8_matmul` is a permission that no kernel uses. `fmha.testing` has a wider bound for it."""

import pytest
import torch

import fmha
from fmha.testing import assert_close, make_batch
from tests.helpers import E4M3, assert_same_bits, by_token


def test_the_call_is_computed_as_usual(backend):
    batch = make_batch([140, 20, 1], [150, 90, 9], heads=1, head_dim=128, dtype=backend.native_fp8)
    assert backend.kernels_of(batch.replace(fp8_matmul=True)) == backend.kernels_of(batch)
    assert_same_bits(backend.run(batch, fp8_matmul=True), backend.check(batch))


def test_the_wider_bound_still_fails_a_long_row_that_is_off():
    """The bound includes plain attention's error, which varies with the values. For these it is under 9%."""
    values = torch.rand(30_000, generator=torch.Generator().manual_seed(1))
    batch = make_batch([1], [30_000], heads=1, dtype=E4M3, v=by_token(values), fp8_matmul=True)
    out, lse = fmha.batch_prefill(*batch.args, **batch.options)
    assert_close((out * 1.05, lse), *batch.args, **batch.options)
    for wrong in ((out * 1.1, lse), (out, lse + 0.02)):
        with pytest.raises(AssertionError):
            assert_close(wrong, *batch.args, **batch.options)

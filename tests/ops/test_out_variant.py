"""`batch_prefill_out` writes every row of the caller's tensors, and nothing beside them."""

import math

import pytest
import torch

from fmha.testing import assert_close, make_batch
from tests.helpers import BF16, E4M3, FP16, assert_lse, assert_rows, assert_same_bits, simple


def nans(*shape, dtype=torch.float32):
    return torch.full(shape, math.nan, dtype=dtype)


@pytest.mark.parametrize("num_splits", [0, 1, 3])
@pytest.mark.parametrize("starts", [[0, 1, 1], [2, 3, 3], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("rows", [4, 700])
def test_padding_rows_are_written(backend, rows, starts, num_splits):
    """Rows that no request owns get 0 and -inf, not what the buffer held (flash-attention 1228)."""
    batch = simple([1, 0], [1, 0], v=1, num_splits=num_splits)
    batch = batch.replace(q=torch.zeros(rows, 1, 64, dtype=FP16), cu_seqlens_q=torch.tensor(starts).int())
    out, lse = nans(rows, 1, 64, dtype=FP16), nans(1, rows)
    backend.batch_prefill_out(*batch.args, out, lse, **batch.options)
    owned = (torch.arange(rows) == starts[0]).float()
    assert_rows(out, owned)
    assert_lse(lse, owned.log())


@pytest.mark.parametrize("num_splits", [1, 3])
def test_views_are_written_in_place(backend, num_splits):
    batch = make_batch([70, 2], [90, 200], kv_heads=2, v_head_dim=40, padding_rows=2, num_splits=num_splits)
    out_storage, lse_storage = nans(4, 76, 56, dtype=FP16), nans(76, 5)
    out, lse = out_storage[:, 1:75, 8:48].transpose(0, 1), lse_storage[1:75, :4].T
    backend.batch_prefill_out(*batch.args, out, lse, **batch.options)
    assert_same_bits((out, lse), backend.check(batch))
    assert (~out_storage.isnan()).sum() == out.numel()
    assert (~lse_storage.isnan()).sum() == lse.numel()


@pytest.mark.parametrize("num_splits", [1, 3])
def test_lse_is_optional(backend, num_splits):
    batch = make_batch([3], [200], padding_rows=1, num_splits=num_splits)
    out = nans(4, 4, 64, dtype=FP16)
    assert backend.batch_prefill_out(*batch.args, out, None, **batch.options) is None
    assert_same_bits([out], backend.check(batch)[:1])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_out_chooses_the_dtype_under_fp8_q(backend, dtype):
    batch = make_batch([9], [70], dtype=E4M3, q_descale="head", k_descale="tensor", causal=True)
    out, lse = nans(9, 4, 64, dtype=dtype), nans(4, 9)
    backend.batch_prefill_out(*batch.args, out, lse, **batch.options)
    assert_close((out, lse), *batch.args, **batch.options)


def test_inputs_are_left_alone(backend):
    batch = make_batch([70, 2], [90, 200], softmax_scale=-0.5, q_descale="head", num_splits=2).to(
        backend.device
    )
    inputs = [*batch.args, batch.options["seqlens_k"], batch.options["q_descale"]]
    before = [x.clone() for x in inputs]
    backend.run(batch)
    assert_same_bits(inputs, before)

"""Bad lengths and page ids: the CPU raises; a GPU makes the request NaN and leaves the others right."""

import math
from dataclasses import dataclass, field

import pytest
import torch

import fmha
from fmha.testing import assert_close, make_batch
from tests.backends import GPU_LIKE, REAL_GPU, on
from tests.helpers import FP16, INT32_MAX, assert_same_bits, rows_of, simple

Q_LENS, KV_LENS = [2, 3, 70, 1, 2], [20, 40, 75, 16, 9]  # 2, 3, 5, 1 and 1 pages; kv_indptr is 0 2 5 10 11 12
POOL = 12


@dataclass
class Fault:
    tensor: str
    index: int | tuple[int, int]
    value: int
    requests: tuple[int, ...]  # those whose rows must be NaN on a GPU
    batch_options: dict = field(default_factory=dict)
    may_spoil: tuple[int, ...] = ()  # those that may be right or NaN
    rival: int | None = None  # the value of an entry that could as well be the wrong one

    def __str__(self):
        return f"{self.tensor}[{self.index}]={self.value} {self.batch_options.get('table', '')}".strip()

    def batches(self, **options):
        """The good batch and the bad one. Values that int32 cannot hold make the indices int64."""
        dtype = torch.int32 if -INT32_MAX - 1 <= self.value <= INT32_MAX else torch.int64
        options |= dict(heads=2, kv_heads=1, head_dim=32, index_dtype=dtype, **self.batch_options)
        good = make_batch(Q_LENS, KV_LENS, **options)
        tensor = good.options.get(self.tensor, getattr(good, self.tensor, None)).clone()
        tensor[self.index] = self.value
        return good, good.replace(**{self.tensor: tensor})


CSR, CSR_SEQLENS, MASKED = dict(table="csr"), dict(table="csr_seqlens"), dict(mask_density=0.9)

# Each value past 32 bits would be valid if it were truncated.
REQUEST_FAULTS = [
    *(Fault("page_table", (1, 1), page, (1,)) for page in (-1, POOL, INT32_MAX, -INT32_MAX - 1, 2**32 + 1)),
    Fault("page_table", (2, 0), POOL, (2,)),
    Fault("page_table", (2, 4), -1, (2,)),
    Fault("page_table", 11, POOL, (4,), CSR),
    *(Fault("seqlens_k", 1, length, (1,)) for length in (-1, 81, INT32_MAX, 2**31, 2**32 + 40, -(2**63))),
    Fault("seqlens_k", 2, 81, (2,)),
    Fault("seqlens_k", 4, INT32_MAX, (4,)),
    Fault("seqlens_k", 1, 49, (1,), CSR_SEQLENS),  # the next entry is valid, but it is a neighbour's
    *(Fault("kv_last_page_lens", 1, length, (1,), CSR) for length in (0, 17, -1, INT32_MAX, 2**32 + 8)),
    *(Fault("kv_indptr", 2, entry, (1, 2), CSR) for entry in (-1, 13, INT32_MAX, 2**32 + 5)),
    Fault("kv_indptr", 0, -1, (0,), CSR),
    Fault("kv_indptr", 5, 13, (4,), CSR_SEQLENS),
    # In range but out of order. Where either of two entries could be the wrong one, both are distrusted.
    Fault("kv_indptr", 3, 1, (2, 3), CSR, may_spoil=(1,)),
    Fault("kv_indptr", 2, 1, (1, 2), CSR, may_spoil=(0,), rival=2),
    Fault("kv_indptr", 2, 11, (1, 2), CSR, may_spoil=(3,)),
    Fault("kv_indptr", 1, 12, (0, 1), CSR, may_spoil=(2,)),
    *(
        Fault("q_offsets", 2, offset, (2,), dict(q_offsets=[0] * 5))
        for offset in (2**31, -(2**31) - 1, 2**32)
    ),
    *(Fault("seqlens_k", 4, length, (4,), MASKED) for length in (8, 10)),  # too many entries, and too few
    *(Fault("mask_indptr", 0, start, (0,), MASKED) for start in (-1, INT32_MAX, 2**32, 2**63 - 1)),
]
ROW_FAULTS = [
    Fault("cu_seqlens_q", index, value, ())
    for index, value in [
        (0, -1),
        (2, 1),
        (2, 77),
        (2, -(2**31)),
        (3, INT32_MAX),
        (5, 79),
        (5, 0),
        (2, 2**32 + 5),
        (5, 2**63 - 1),
    ]
]


def raises_for(fault):
    requests = "|".join(map(str, fault.requests + fault.may_spoil)) or r"\d"
    values = "|".join(str(value) for value in (fault.value, fault.rival) if value is not None)
    return pytest.raises(RuntimeError, match=rf"(?=.*request ({requests})\b).* ({values})\b")


@on("cpu")
@pytest.mark.parametrize("fault", REQUEST_FAULTS + ROW_FAULTS, ids=str)
def test_the_cpu_raises_and_leaves_out_untouched(backend, fault):
    _, bad = fault.batches()
    out, lse = torch.full((78, 2, 32), 7, dtype=FP16), torch.full((2, 78), 7.0)
    with raises_for(fault):
        backend.batch_prefill_out(*bad.args, out, lse, **bad.options)
    assert (out == 7).all()
    assert (lse == 7).all()


@on("cpu", REAL_GPU)
@pytest.mark.parametrize("fault", REQUEST_FAULTS + ROW_FAULTS, ids=str)
def test_validate_raises_what_the_cpu_would(backend, fault):
    good, bad = (batch.to(backend.device) for batch in fault.batches())
    assert fmha.validate(*good.args, **good.options) is None
    with raises_for(fault) as from_validate:
        fmha.validate(*bad.args, **bad.options)
    host = bad.to("cpu")
    with raises_for(fault) as from_cpu:
        fmha.batch_prefill(*host.args, **host.options)
    assert str(from_validate.value) == str(from_cpu.value)


@on(*GPU_LIKE)
@pytest.mark.parametrize(
    "options", [dict(num_splits=1), dict(num_splits=2, k_descale="token")], ids=["plain", "split generic"]
)
@pytest.mark.parametrize("fault", REQUEST_FAULTS, ids=str)
def test_a_gpu_spoils_only_the_faulty_request(backend, fault, options):
    good, bad = fault.batches(**options)
    expected, actual = backend.check(good), backend.run(bad)
    for b in range(len(Q_LENS)):
        rows = slice(*good.cu_seqlens_q[b : b + 2].tolist())
        all_nan = all(x.isnan().all() for x in rows_of(actual, rows))
        if b in fault.requests:
            assert all_nan, f"request {b}"
        elif not (all_nan and b in fault.may_spoil):
            # A fault can change how the others' keys are split, and so their last bit.
            for whole, part in zip(rows_of(expected, rows), rows_of(actual, rows), strict=True):
                whole.copy_(part)
    assert_close(expected, *good.args, **good.options)


@on(*GPU_LIKE)
@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("page", [-1, 10, INT32_MAX])
def test_rows_that_do_not_see_a_bad_page_are_right_or_nan(backend, page, num_splits):
    """A bad page id makes the rows that see it NaN, and no row silently wrong (flashinfer 320)."""
    batch = simple([160], [160], window_left=20, sink_logits=torch.ones(1), num_splits=num_splits)
    expected = backend.check(batch)
    batch.page_table[0, 4] = page  # keys 64 to 79
    out, lse = backend.run(batch)
    spoiled = lse[0].isnan()
    assert spoiled[64:100].all()
    assert out[spoiled].isnan().all()
    assert_same_bits(rows_of((out, lse), ~spoiled), rows_of(expected, ~spoiled))


def test_any_page_id_is_bad_in_a_pool_of_none(backend):
    batch = simple([1], [1])
    batch = batch.replace(k_cache=batch.k_cache[:0], v_cache=batch.v_cache[:0])
    if backend.gpu_like:
        assert all(x.isnan().all() for x in backend.run(batch))
    else:
        with pytest.raises(RuntimeError, match="request 0"):
            backend.run(batch)


@on(*GPU_LIKE)
@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("fault", ROW_FAULTS, ids=str)
def test_bad_row_offsets_write_nothing_outside_out(backend, fault, num_splits):
    """The values are unspecified. An emulated target also checks every read."""
    _, bad = fault.batches(num_splits=num_splits)
    out, lse = torch.full((3, 78, 2, 32), 7, dtype=FP16), torch.full((3, 2, 78), 7.0)
    backend.batch_prefill_out(*bad.args, out[1], lse[1], **bad.options)
    assert (out[::2] == 7).all()
    assert (lse[::2] == 7).all()


def test_dead_entries_are_no_error(backend, monkeypatch):
    monkeypatch.setenv("FMHA_VALIDATE", "1")
    batch = simple([2, 0], [100, 30], window_left=5, sink_tokens=1, q_offsets=[50, 0], table_slack=2)
    assert (batch.page_table == INT32_MAX).sum() == batch.page_table.numel() - 3
    backend.check(batch)


@on(*GPU_LIKE)
@pytest.mark.parametrize("fault", [REQUEST_FAULTS[1], ROW_FAULTS[1]], ids=str)
def test_the_validate_switch_makes_a_gpu_raise(backend, fault, monkeypatch):
    good, bad = fault.batches()
    monkeypatch.setenv("FMHA_VALIDATE", "1")
    backend.check(good)
    with raises_for(fault):
        backend.run(bad)
    with raises_for(fault):
        backend.batch_prefill_out(*bad.args, torch.empty_like(bad.q), None, **bad.options)


@on(*GPU_LIKE)
def test_the_validate_switch_is_read_on_each_call(backend, monkeypatch):
    bad = simple([1], [1]).replace(seqlens_k=torch.tensor([-1]))
    for setting in ("0", "1", ""):
        monkeypatch.setenv("FMHA_VALIDATE", setting)
        if setting == "1":
            with pytest.raises(RuntimeError, match="request 0"):
                backend.run(bad)
        else:
            assert math.isnan(backend.run(bad)[1].item())

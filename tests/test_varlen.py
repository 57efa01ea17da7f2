"""The index arithmetic that the drop-ins, the integrations and `fmha.distributed` share."""

import pytest
import torch

from fmha._utils.varlen import cu_seqlens_of, find_requests, locate_rows, seqlens_k_of, uniform_cu_seqlens
from fmha.testing import TABLES, make_batch
from tests.helpers import strided


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_empty_requests_get_no_rows_and_padding_gets_the_last_request(dtype):
    cu_seqlens = strided(cu_seqlens_of(torch.tensor([0, 2, 0, 0, 1, 0])).to(dtype))
    assert find_requests(cu_seqlens, torch.arange(5)).tolist() == [1, 1, 4, 5, 5]


@pytest.mark.parametrize(
    ("cu_seqlens", "request_of_row", "index", "valid"),
    [
        ([0, 1, 1, 3], [0, 2, 2, 0], [0, 0, 1, 0], [True, True, True, False]),
        ([1, 2, 4], [0, 0, 1, 1], [0, 0, 0, 1], [False, True, True, True]),
        ([0], [0] * 4, [0] * 4, [False] * 4),
    ],
    ids=["padding after", "padding before", "no requests"],
)
def test_padding_rows_are_not_valid(cu_seqlens, request_of_row, index, valid):
    assert [x.tolist() for x in locate_rows(torch.tensor(cu_seqlens), 4)] == [request_of_row, index, valid]


@pytest.mark.parametrize("seqlen", [0, 3])
def test_uniform_cu_seqlens(seqlen):
    assert uniform_cu_seqlens(2, seqlen, torch.device("cpu")).tolist() == [0, seqlen, 2 * seqlen]


@pytest.mark.parametrize("table", TABLES)
def test_every_form_of_page_table_gives_the_lengths(table):
    page_size, kv_lens = 1 if table == "csr_tokens" else 4, [5, 0, 8]
    batch = make_batch([1, 0, 1], kv_lens, page_size=page_size, table=table)
    assert seqlens_k_of(batch.options, page_size).tolist() == kv_lens

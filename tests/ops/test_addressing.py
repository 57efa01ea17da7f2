"""Page sizes, strides, index types and offsets past 32 bits. Docstrings name the report of a like fault."""

import math
import mmap

import pytest
import torch

from fmha.testing import make_batch
from tests.backends import EMULATED, REAL_GPU, on
from tests.helpers import FP16, assert_rows, assert_same_bits, ramp, simple, strided

MAP_NORESERVE = 0x4000  # Linux; `mmap` names it from Python 3.13


def reserve(backend, *shape, dtype=FP16):
    """A tensor on the back end's device. On the host, only the pages that are touched take memory."""
    if backend.device != "cpu":
        return torch.empty(shape, dtype=dtype, device=backend.device)
    region = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    return torch.frombuffer(region, dtype=dtype).view(shape)


@pytest.mark.parametrize("page", [16435, 8401238])
def test_pool_of_more_than_2_to_the_32_elements(backend, page):
    """An element's offset in the pool is not cut to 32 bits (ROCm/aiter 2517)."""
    k_cache, v_cache = (reserve(backend, 8401239, 1, 8, 64) for _ in "kv")
    k_cache[page], v_cache[page] = 0, 1
    batch = simple([1], [1], heads=8, page_size=1, table="csr_tokens")
    out, _ = backend.run(batch, k_cache=k_cache, v_cache=v_cache, page_table=torch.tensor([page]).int())
    assert_rows(out, 1)


@pytest.mark.parametrize("layout", ["nhd", "vectorized"])
@pytest.mark.parametrize("page", [32768, 65536, 131072])
def test_offsets_past_32_bits(backend, page, layout):
    """Page id times page stride does not overflow 32 bits, in any layout (vllm 50427)."""
    k_cache, v_cache = reserve(backend, 131073, 2, 16, 8, 128).unbind(1)
    if layout == "vectorized":
        k_cache, v_cache = k_cache.view(-1, 8, 16, 16, 8), v_cache.view(-1, 8, 2, 128, 8)
    k, v = torch.randn(2, 1, 8, 128, generator=torch.Generator().manual_seed(page)).half()
    backend.append_kv(k, v, k_cache, v_cache, torch.tensor([page * 16]).int())
    stored = v_cache[page, 0] if layout == "nhd" else v_cache[page, :, 0, :, 0]
    assert torch.equal(stored.cpu(), v[0])

    batch = simple([1], [1], heads=8, head_dim=128, q=0)
    out, _ = backend.run(batch, k_cache=k_cache, v_cache=v_cache, page_table=torch.tensor([[page]]).int())
    assert torch.equal(out, v)


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache"])
@pytest.mark.parametrize("dim", [0, 1])
def test_strides_past_32_bits(backend, name, dim):
    batch = simple([2], [4], heads=2, page_size=2)
    dense = getattr(batch, name)
    strides = list(dense.stride())
    strides[dim] = 2**32 + 1024
    spread = reserve(backend, 2**32 + 2048).as_strided(dense.shape, strides).copy_(dense)
    assert_same_bits(backend.run(batch, **{name: spread}), backend.check(batch))


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_cache_across_a_4_gib_boundary(backend, name):
    """Adding an offset to a cache's base carries into the address's upper half (ROCm/aiter 3824)."""
    batch = simple([130, 3], [130, 70])
    cache = getattr(batch, name)
    memory = reserve(backend, 2**32 + 2 * cache.nbytes, dtype=torch.uint8)
    before_boundary = cache.nbytes // 2 + 48  # the boundary cuts through one token's row
    start = -(memory.data_ptr() + before_boundary) % 2**32
    moved = memory[start : start + cache.nbytes].view(FP16).view(cache.shape).copy_(cache)
    assert moved.data_ptr() >> 32 != (moved.data_ptr() + cache.nbytes - 1) >> 32
    assert_same_bits(backend.run(batch, **{name: moved}), backend.check(batch))


@pytest.mark.parametrize(("page_size", "kv_len"), [(3, 7), (544, 545), (7, 1000), (63, 1009), (65537, 9)])
def test_odd_page_size(backend, page_size, kv_len):
    """A page size need not be a power of two, nor divide the tile (vllm 31380)."""
    assert_rows(backend.run(ramp([1], [kv_len], page_size=page_size))[0], (kv_len - 1) / 2)


class TestViewsGiveTheBitsOfDenseCopies:
    """No kernel assumes that a tensor is contiguous (ROCm/aiter 3498 and pytorch 183484)."""

    def batch(self, **options):
        return make_batch([70, 2], [80, 33], heads=4, kv_heads=2, causal=True, **options)

    @pytest.mark.parametrize("layout", ["hnd", "fused", "interleaved"])
    def test_caches(self, backend, layout):
        dense, view = self.batch(), self.batch(layout=layout)
        expected = backend.check(dense)
        assert_same_bits(backend.run(view), expected)
        assert_same_bits(backend.run(dense, v_cache=view.v_cache), expected)

    def test_pages_as_the_innermost_outer_dimension(self, backend):
        batch = self.batch()
        k_cache = batch.k_cache.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3)
        assert_same_bits(backend.run(batch, k_cache=k_cache), backend.check(batch))

    @pytest.mark.parametrize(
        "view",
        [
            lambda q: torch.cat([q * torch.nan, q, q * torch.nan], dim=1)[:, 4:8],
            lambda q: torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape),
            lambda q: torch.cat([q, q[..., :1]], dim=2)[..., :-1],
            lambda q: q.transpose(0, 1).contiguous().transpose(0, 1),
        ],
        ids=["fused qkv", "one element in", "odd head stride", "heads first"],
    )
    def test_q(self, backend, view):
        batch = self.batch()
        assert_same_bits(backend.run(batch, q=view(batch.q)), backend.check(batch))

    @pytest.mark.parametrize("form", ["head", "request", "page", "token"])
    def test_descales_sinks_slopes_and_mask(self, backend, form):
        values = dict(sink_logits=torch.arange(4.0), alibi_slopes=torch.arange(8.0).view(2, 4) / 64)
        batch = self.batch(q_descale="request", k_descale=form, v_descale=form, mask_density=0.7, **values)
        views = {name: strided(x, 3) for name, x in batch.options.items() if isinstance(x, torch.Tensor)}
        assert_same_bits(backend.run(batch, **views), backend.check(batch))

    def test_one_descale_expanded_per_request(self, backend):
        batch, one = self.batch(), torch.tensor(0.75)
        expanded = backend.run(batch, k_descale=one.expand(2, 2), v_descale=one.expand(2, 2))
        assert_same_bits(expanded, backend.check(batch, k_descale=one, v_descale=one))


@pytest.mark.parametrize("table", ["block", "csr", "csr_seqlens"])
@pytest.mark.parametrize(
    "change", [torch.Tensor.long, strided, lambda x: strided(x.long())], ids=["int64", "stride 2", "both"]
)
def test_each_index_tensor_has_its_own_dtype_and_stride(backend, table, change):
    """No index tensor is read with another's dtype, or as if it were contiguous (flashinfer 5105)."""
    batch = ramp([1, 1], [2, 3], page_size=2, table=table, q_offsets=[1, 2], mask_density=1.0)
    named = dict(batch.options, cu_seqlens_q=batch.cu_seqlens_q, page_table=batch.page_table)
    for name, tensor in named.items():
        if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int32:
            assert_rows(backend.run(batch, **{name: change(tensor)})[0], [0.5, 1])


@on("cpu", REAL_GPU, *(pytest.param(target, marks=pytest.mark.slow) for target in EMULATED))
def test_more_requests_than_a_grid_has_rows(backend):
    """The batch is not capped by the 65,535 blocks of a grid's y and z (flashinfer 3125)."""
    requests = 65536
    batch = simple([1], [1], v=1)
    out, _ = backend.run(
        batch,
        q=torch.zeros(requests, 1, 64, dtype=FP16),
        cu_seqlens_q=torch.arange(requests + 1),
        page_table=batch.page_table.expand(requests, 1),
        seqlens_k=batch.options["seqlens_k"].expand(requests),
    )
    assert_rows(out, 1)

"""Random data through every kernel and every pair of options, held to the float64 reference."""

import pytest
import torch

import fmha
from fmha.testing import make_batch
from tests.backends import ROWS_FOR_KERNEL, kinds, on
from tests.helpers import BF16, FP16, FP32
from tests.ops.cases import CASES, build


def marks_of(name):
    batch = build(**CASES[name])
    kernels = fmha.explain(*batch.args, target="sm_90a", **batch.options)
    return [] if any("wgmma" in kernel for kernel in kernels) else [pytest.mark.no_wgmma]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in CASES])
def test_case(backend, name):
    print(CASES[name])  # shown when the case fails
    batch = build(**CASES[name])
    out, _ = backend.check(batch)
    assert out.dtype == (BF16 if batch.q.element_size() == 1 else batch.q.dtype)


@on("cpu")
@pytest.mark.parametrize("name", CASES)
def test_case_in_fp32(backend, name):
    """fp32's bound is a hundred times tighter, so this sees slips that 16-bit rounding hides."""
    print(CASES[name])
    backend.check(build(**CASES[name] | {"dtype": FP32}))


@kinds(*ROWS_FOR_KERNEL, "generic")
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
def test_several_tiles_of_rows_and_keys(backend, dtype, head_dim, kind):
    """The last tile of each is partial."""
    options = dict(k_descale="token", heads=4, kv_heads=1) if kind == "generic" else dict(heads=1)
    q_len = 260 if kind == "long prefill" else ROWS_FOR_KERNEL.get(kind, 35)
    batch = make_batch([q_len], [275], head_dim=head_dim, dtype=dtype, causal=True, **options)
    backend.check(backend.expect_kernel(kind_at(backend, kind, head_dim), batch))


def kind_at(backend, kind, head_dim):
    """Above head size 128, mma.sync has no kernel of its own for long prefills."""
    if kind == "long prefill" and head_dim > 128 and backend.gpu_like:
        longest = backend.kernels_of(make_batch([130], [1], heads=1, head_dim=head_dim))[0]
        return "short prefill" if longest.startswith("sm80") else kind
    return kind


@kinds()
@pytest.mark.parametrize("head_dim", range(8, 257, 8))
def test_every_head_size(backend, head_dim, kind):
    """A head size that is no multiple of 64 gives no stray access or wrong result (flashinfer 4299)."""
    # Neighbouring heads and V follow K in memory, so a read of padding channels picks up real values.
    shape = dict(heads=2, head_dim=head_dim, dtype=(FP16, BF16)[head_dim // 8 % 2], causal=True)
    batch = make_batch([ROWS_FOR_KERNEL[kind]], [37], **shape, layout="interleaved")
    backend.check(backend.expect_kernel(kind_at(backend, kind, head_dim), batch))


@pytest.mark.no_wgmma
@pytest.mark.parametrize("head_dim", range(8, 257, 8))
def test_every_head_size_beside_another_for_v(backend, head_dim):
    shape = dict(heads=2, head_dim=head_dim, v_head_dim=264 - head_dim, dtype=(FP16, BF16)[head_dim // 8 % 2])
    backend.check(
        backend.expect_kernel("generic", make_batch([5], [37], **shape, causal=True, layout="vectorized"))
    )
    backend.check(backend.expect_kernel("short prefill", make_batch([17], [37], **shape, causal=True)))


@pytest.mark.parametrize("rows", [15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257])
def test_lengths_around_tile_edges(backend, rows):
    backend.check(make_batch([rows, 1], [rows, rows], heads=1, causal=True))


def test_head_group_larger_than_a_tile(backend):
    backend.check(make_batch([2, 1], [40, 9], heads=300, kv_heads=1, head_dim=8, causal=True))


def test_many_ragged_requests(backend):
    q_lens = [i * 7 % 5 for i in range(70)]
    kv_lens = [i * 11 % 23 for i in range(70)]
    backend.check(make_batch(q_lens, kv_lens, heads=2, kv_heads=1, head_dim=32, table="csr", causal=True))


def test_requests_share_a_prefix(backend):
    batch = make_batch([3, 8, 1], [40, 50, 33], heads=2, causal=True)
    batch.page_table[1:, :2] = batch.page_table[0, :2]
    backend.check(batch)


@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
@kinds()
def test_maximum_moves_from_tile_to_tile(backend, kind, direction):
    scores = direction * torch.linspace(-6, 6, 300)[:, None, None]
    batch = make_batch([ROWS_FOR_KERNEL[kind]], [300], heads=1, q=1, k=scores)
    backend.check(backend.expect_kernel(kind, batch))

"""Head sizes above 256: absorbed MLA, whose V lies inside K, and separate K and V."""

import pytest
import torch

from fmha.testing import assert_close, make_batch
from tests.helpers import BF16, E4M3, E4M3_FNUZ, E5M2, FP16, MLA, assert_rows, assert_same_bits, rows_of


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    ("heads", "q_lens"), [(16, [1, 1, 1]), (16, [3, 0, 2]), (20, [1, 2, 1]), (128, [1, 0, 1])]
)
def test_absorbed_mla(backend, heads, q_lens, dtype):
    backend.check(make_batch(q_lens, [97, 0, 32], **MLA | dict(heads=heads), dtype=dtype, causal=True))


@pytest.mark.parametrize(
    "options",
    [
        dict(dtype=BF16, cache_dtype=E4M3, k_descale="tensor", v_descale="tensor"),
        dict(cache_dtype=E4M3_FNUZ, k_descale="request"),
        dict(cache_dtype=E5M2, k_descale="token", v_descale="page"),
        dict(dtype=E4M3, q_descale="tensor"),
        dict(layout="flat", page_size=1, table="csr_tokens", padding_rows=1),
        dict(layout="hnd", heads=6, kv_heads=2, page_size=5),
        dict(window_left=40, sink_tokens=2, sink_logits=torch.linspace(-2, 5, 16)),
        dict(logits_soft_cap=2.0, alibi_slopes=torch.linspace(0, 0.1, 16), mask_density=0.7),
        dict(logits_soft_cap=2.0, mask_density=0.7),
        dict(softmax_scale=-0.3),
        dict(num_splits=3),
        dict(top_k=50, cache_dtype=E4M3),
        dict(head_dim=320, v_head_dim=256),
        dict(head_dim=512),
    ],
    ids=lambda options: "-".join(options),
)
def test_absorbed_mla_with_other_options(backend, options):
    """K and V share their bytes, but each has its own descale."""
    backend.check(make_batch([1, 3], [140, 19], **MLA | options, causal=True))


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(512, 512), (576, 512), (264, 264), (568, 8), (8, 504)])
@pytest.mark.parametrize("layout", ["interleaved", "vectorized"])
def test_separate_k_and_v(backend, head_dim, v_head_dim, layout):
    shape = dict(heads=4, kv_heads=2, head_dim=head_dim, v_head_dim=v_head_dim, layout=layout)
    backend.check(make_batch([19, 1], [50, 70], **shape, causal=True))


def test_a_prefill_of_several_row_tiles(backend):
    backend.check(make_batch([70], [75], heads=2, kv_heads=1, head_dim=512, dtype=BF16, causal=True))


@pytest.mark.parametrize("view", ["later channels", "other pages", "other tokens", "other heads", "wider"])
def test_a_v_that_only_shares_ks_memory_is_read_by_itself(backend, view):
    batch = make_batch([1], [32], **MLA | dict(heads=2, kv_heads=2), poison=0, pool_pages=2)
    k, v = batch.k_cache, batch.v_cache
    changes = {
        "later channels": dict(v_cache=k[..., 64:]),
        "other pages": dict(v_cache=v[:1].expand_as(v)),
        "other tokens": dict(v_cache=v[:, :1].expand_as(v)),
        "other heads": dict(v_cache=v[:, :, :1].expand_as(v)),
        "wider": dict(q=batch.q[..., :64], k_cache=k[..., :64]),
    }
    backend.check(batch, **changes[view])


def test_a_nan_in_the_rotary_channels_stays_in_its_request(backend):
    batch = make_batch([1, 1], [20, 20], **MLA)
    clean = backend.check(batch)
    batch.k_cache[batch.page_table[0, 0], 3, 0, 570] = torch.nan
    spoiled = backend.run(batch)
    assert spoiled[0][0].isnan().all()
    assert_same_bits(rows_of(spoiled, [1]), rows_of(clean, [1]))


@pytest.mark.parametrize("num_splits", [1, 2])
def test_out_may_take_the_place_of_qs_first_channels(backend, num_splits):
    batch = make_batch([1, 2], [300, 9], **MLA, num_splits=num_splits)
    q = batch.q.clone()
    backend.batch_prefill_out(q, *batch.args[1:], q[..., :512], None, **batch.options)
    assert_close(q[..., :512], *batch.args, **batch.options)


def test_attention_reads_v_from_the_k_that_was_appended(backend):
    batch = make_batch([1], [20], **MLA, cache_dtype=E4M3, q=0, k=torch.nan)
    slots = (batch.page_table[0, :, None] * 16 + torch.arange(16)).flatten()[:20]
    latents, descale = (torch.arange(576) % 7).half().repeat(20, 1, 1), torch.tensor([0.25])
    backend.append_kv(latents, None, batch.k_cache, None, slots, k_descale=descale)
    out, _ = backend.run(batch, k_descale=descale, v_descale=descale)
    assert_rows(out.permute(2, 0, 1), torch.arange(512) % 7)

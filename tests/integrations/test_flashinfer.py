import math

import numpy as np
import pytest
import torch

from fmha.compat.flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper
from fmha.testing import assert_close, make_batch
from tests.helpers import assert_rows, ramp
from tests.integrations.recording import Recording

WORKSPACE = torch.empty(0, dtype=torch.uint8)


def paged(q_lens=(5, 1, 20), kv_lens=(37, 15, 21), **options):
    return make_batch(q_lens, kv_lens, kv_heads=2, table="csr", **options)


def plan(wrapper, batch, **arguments):
    tables = batch.options["kv_indptr"], batch.page_table, batch.options["kv_last_page_lens"]
    wrapper.plan(batch.cu_seqlens_q, *tables, 4, 2, 64, 16, **arguments)
    return wrapper


def run(wrapper, batch, **arguments):
    return wrapper.run(batch.q, (batch.k_cache, batch.v_cache), **arguments)


def graph_wrapper(**arguments):
    sizes = dict(qo_indptr=4, paged_kv_indptr=4, paged_kv_indices=9, paged_kv_last_page_len=3)
    buffers = {f"{name}_buf": torch.zeros(size, dtype=torch.int32) for name, size in sizes.items()}
    return Wrapper(WORKSPACE, use_cuda_graph=True, **buffers, **arguments)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_cache_forms_and_base_2_lse(layout, stacked):
    sinks = torch.linspace(-1, 2, 4)
    same_name = dict(causal=True, window_left=9, logits_soft_cap=4.0)
    batch = paged(softmax_scale=0.2, sink_logits=sinks, **same_name)
    cache = [x.transpose(1, 2).contiguous() if layout == "HND" else x for x in batch.args[1:3]]
    wrapper = plan(Wrapper(WORKSPACE, layout), batch, sm_scale=0.2, **same_name)
    out, lse = wrapper.run_return_lse(batch.q, torch.stack(cache, 1) if stacked else cache, sinks=sinks)
    assert lse.is_contiguous()
    assert_close((out, lse.T * math.log(2)), *batch.args, **batch.options)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_caches_without_a_page_dimension(layout, stacked):
    batch = ramp([1], [4], heads=2, page_size=1, layout="flat", table="csr")
    tables = batch.options["kv_indptr"], batch.page_table, batch.options["kv_last_page_lens"]
    wrapper, cache = Wrapper(WORKSPACE, layout), batch.args[1:3]
    wrapper.plan(batch.cu_seqlens_q, *tables, 2, 2, 64, 1)
    assert_rows(wrapper.run(batch.q, torch.stack(cache, 1) if stacked else cache), 1.5)
    wrapper.plan(batch.cu_seqlens_q, *tables, 2, 2, 64, 16)
    with pytest.raises(ValueError, match="kv_layout say"):
        wrapper.run(batch.q, cache)


def test_buffers_made_under_inference_mode_serve_outside_it():
    batch = paged(mask_density=0.5)
    with torch.inference_mode():
        mask_buffers = dict(custom_mask_buf=torch.zeros(100).byte(), mask_indptr_buf=torch.zeros(4).int())
        wrapper, out, lse = graph_wrapper(**mask_buffers), torch.empty_like(batch.q), torch.empty(4, 26)
    plan(wrapper, batch, custom_mask=batch.options["custom_mask"])
    run(wrapper, batch, out=out, lse=lse, lse_base="ln", lse_layout="HN")
    assert_close((out, lse), *batch.args, **batch.options)


def test_run_compiles_and_a_hint_may_be_a_tensor():
    batch = paged(causal=True)
    wrapper = plan(Wrapper(WORKSPACE), batch, causal=True, max_token_per_sequence=torch.tensor(20))
    out, lse = torch.compile(run, fullgraph=True, backend="aot_eager")(wrapper, batch, return_lse=True)
    assert_close((out, lse.T * math.log(2)), *batch.args, **batch.options)


def test_given_out_and_lse_and_a_window_for_one_run():
    batch = paged(v_head_dim=32, window_left=3)
    out, lse = torch.empty(26, 4, 32, dtype=torch.float16), torch.empty(4, 26)
    wrapper = plan(Wrapper(WORKSPACE), batch, head_dim_vo=32)
    assert run(wrapper, batch, out=out, lse=lse, lse_base="ln", lse_layout="HN", window_left=3) is out
    assert_close((out, lse), *batch.args, **batch.options)


@pytest.mark.parametrize("packed", [False, True])
def test_custom_mask_replaces_causal(packed):
    batch = paged(q_lens=(5, 1, 2, 20), kv_lens=(37, 15, 0, 21), mask_density=0.5)
    mask = dict(custom_mask=batch.options["custom_mask"])
    if packed:
        segments = np.split(mask["custom_mask"].numpy(), batch.options["mask_indptr"][1:-1].numpy())
        packed_bytes = np.concatenate([np.packbits(segment, bitorder="little") for segment in segments])
        mask = dict(packed_custom_mask=torch.from_numpy(packed_bytes))
    out = run(plan(Wrapper(WORKSPACE), batch, causal=True, **mask), batch)
    assert_close(out, *batch.args, **batch.options)


def test_fp8_with_float_and_tensor_scales():
    scales = dict(q_descale=torch.tensor([0.5]), k_descale="head", v_descale=torch.tensor([3.0]))
    batch = paged(dtype=torch.float8_e4m3fn, **scales)
    wrapper = plan(Wrapper(WORKSPACE), batch, q_data_type="float8_e4m3fn", o_data_type=torch.float16)
    out = run(wrapper, batch, q_scale=0.5, k_scale=batch.options["k_descale"], v_scale=3.0)
    assert out.dtype == torch.float16
    assert_close(out, *batch.args, **batch.options)


def test_fp8_with_a_scale_for_each_token():
    batch = paged(cache_dtype=torch.float8_e4m3fn, k_descale="token", v_descale="token")
    wrapper = plan(Wrapper(WORKSPACE), batch, kv_data_type=torch.float8_e4m3fn, use_token_head_sf=True)
    out = run(wrapper, batch, kv_cache_sf=(batch.options["k_descale"], batch.options["v_descale"]))
    assert_close(out, *batch.args, **batch.options)


def test_forward_takes_the_score_options_itself():
    batch = paged(causal=True, softmax_scale=0.3, window_left=5, logits_soft_cap=2.0)
    wrapper = plan(Wrapper(WORKSPACE), batch)
    arguments = dict(causal=True, sm_scale=0.3, window_left=5, logits_soft_cap=2.0)
    out, lse = wrapper.forward_return_lse(batch.q, batch.args[1:3], **arguments)
    assert_close((out, lse.T * math.log(2)), *batch.args, **batch.options)
    assert torch.equal(wrapper.forward(batch.q, batch.args[1:3], **arguments), out)


def test_a_recorded_call_follows_a_new_plan():
    """What a graph needs: the op's arguments of the first run serve the second batch."""
    first = paged(mask_density=0.5, pool_pages=8)
    second = paged((9, 0, 3), (9, 40, 33), mask_density=0.5, pool_pages=8, padding_rows=14, seed=1)
    wrapper = graph_wrapper(
        custom_mask_buf=torch.zeros(100, dtype=torch.uint8), mask_indptr_buf=torch.zeros(4, dtype=torch.int32)
    )
    plan(wrapper, first, custom_mask=first.options["custom_mask"])
    with Recording() as graph:
        out = run(wrapper, first)
    plan(wrapper, second, custom_mask=second.options["custom_mask"])
    for captured, new in zip(first.args[:3], second.args[:3], strict=True):
        captured.copy_(new)
    graph.replay()
    assert_close(out, *second.args, **second.options)


@pytest.mark.parametrize(
    ("in_plan", "in_run", "error", "message"),
    [
        (dict(pos_encoding_mode="ROPE_LLAMA"), {}, NotImplementedError, "pos_encoding_mode"),
        (dict(block_tables=WORKSPACE), {}, NotImplementedError, "block_tables"),
        (dict(q_data_type="half-ish"), {}, ValueError, "q_data_type"),
        (dict(q_data_type="bfloat16"), {}, ValueError, "q_data_type=torch.bfloat16"),
        (dict(head_dim_vo=32), {}, ValueError, "kv_layout say"),
        (dict(use_token_head_sf=True), {}, ValueError, "needs kv_cache_sf"),
        ({}, dict(kv_cache_sf=WORKSPACE), NotImplementedError, "kv_cache_sf"),
        ({}, dict(lse_base="log10"), ValueError, "lse_base"),
        ({}, dict(lse=torch.empty(4, 26)), ValueError, r"lse must be float32 \(26, 4\)"),
    ],
)
def test_bad_arguments_are_named(in_plan, in_run, error, message):
    batch = paged()
    with pytest.raises(error, match=message):
        run(plan(Wrapper(WORKSPACE), batch, **in_plan), batch, **in_run)


def test_misuse_of_the_wrapper_is_named():
    with pytest.raises(RuntimeError, match=r"plan\(\) before"):
        run(Wrapper(WORKSPACE), paged())
    with pytest.raises(ValueError, match="backend is 'cudnn'"):
        Wrapper(WORKSPACE, backend="cudnn")
    with pytest.raises(ValueError, match="needs qo_indptr_buf"):
        Wrapper(WORKSPACE, use_cuda_graph=True)
    with pytest.raises(ValueError, match="qo_indptr has 2 entries"):
        plan(graph_wrapper(), paged([1], [1]))
    with pytest.raises(ValueError, match="paged_kv_indices has 12 entries"):
        plan(graph_wrapper(), paged(kv_lens=[64] * 3))
    with pytest.raises(ValueError, match="max_total_num_rows"):
        run(plan(graph_wrapper(max_total_num_rows=8), paged()), paged())

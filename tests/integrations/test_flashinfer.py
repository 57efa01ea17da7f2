import math

import numpy as np
import pytest
import torch

from fmha.compat.flashinfer import BatchAttentionWithAttentionSinkWrapper as SinkWrapper
from fmha.compat.flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper
from fmha.testing import assert_close, make_batch
from tests.helpers import assert_rows, ramp
from tests.integrations.recording import Recording

WORKSPACE = torch.empty(0, dtype=torch.uint8)
ALIBI = dict(pos_encoding_mode="ALIBI")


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


@pytest.mark.parametrize("graph", [False, True])
def test_seq_lens_gives_the_lengths(graph):
    batch, shorter = paged(causal=True), torch.tensor([33, 2, 21])
    wrapper = graph_wrapper() if graph else Wrapper(WORKSPACE)
    plan(wrapper, batch, causal=True, seq_lens=shorter.to(torch.uint32))
    expected = batch.replace(seqlens_k=shorter, kv_last_page_lens=None)
    assert_close(run(wrapper, batch), *expected.args, **expected.options)


@pytest.mark.parametrize("seq_lens", [None, torch.tensor([37, 15, 21])])
def test_block_tables_gives_the_pages(seq_lens):
    batch, blocks = paged(), make_batch((5, 1, 20), (37, 15, 21)).page_table
    unusable = batch.replace(page_table=torch.full_like(batch.page_table, -1))
    wrapper = plan(Wrapper(WORKSPACE), unusable, block_tables=blocks, seq_lens=seq_lens)
    assert_close(run(wrapper, batch), *batch.args, **batch.options)


@pytest.mark.parametrize(("causal", "window_left"), [(False, -1), (True, -1), (True, 6)])
def test_alibi_is_signed_and_counts_rows_from_zero(causal, window_left):
    slopes = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3], dtype=torch.float64)
    lens = [(5, 14), (1, 9), (12, 12)]
    batch = make_batch(*zip(*lens, strict=True), heads=6, dtype=torch.float32, table="csr")
    wrapper = Wrapper(WORKSPACE)
    tables = batch.options["kv_indptr"], batch.page_table, batch.options["kv_last_page_lens"]
    scores = dict(ALIBI, causal=causal, window_left=window_left)
    wrapper.plan(batch.cu_seqlens_q, *tables, 6, 6, 64, 16, q_data_type="float32", **scores)
    out, lse = run(wrapper, batch, return_lse=True)
    for b, (rows, keys) in enumerate(lens):
        own = slice(*batch.cu_seqlens_q[b : b + 2])
        k, v = (cache[batch.page_table[b], :keys].double() for cache in batch.args[1:3])
        ahead = torch.arange(keys) - torch.arange(rows)[:, None]
        s = torch.einsum("ihd,jhd->hij", batch.q[own].double(), k) / 8 + slopes[:, None, None] * ahead
        if causal:
            s[:, ahead > keys - rows] = -torch.inf
        if window_left >= 0:
            s[:, ahead < keys - rows - window_left] = -torch.inf
        torch.testing.assert_close(out[own], torch.einsum("hij,jhd->ihd", s.softmax(-1), v).float())
        torch.testing.assert_close(lse[own], (s.logsumexp(-1).T / math.log(2)).float())


def test_the_sink_wrapper_takes_sinks_and_scale_by_position():
    sinks, half = torch.linspace(-1, 2, 4), torch.tensor([0.5])
    batch = paged(causal=True, window_left=7, sink_logits=sinks, softmax_scale=0.2, k_descale=half)
    wrapper = SinkWrapper(WORKSPACE, q_data_type=torch.float16, kv_data_type=torch.float16, window_left=7)
    plan(wrapper, batch, causal=True, window_left=7)
    out, lse = wrapper.run_return_lse(batch.q, batch.args[1:3], sinks, 0.2, k_scale=0.5)
    assert_close((out, lse.T * math.log(2)), *batch.args, **batch.options)
    with pytest.raises(ValueError, match=r"run\(q, cache, sinks, sm_scale\)"):
        run(wrapper, batch, sinks=sinks)
    with pytest.raises(NotImplementedError, match="pos_encoding_mode"):
        SinkWrapper(WORKSPACE, **ALIBI)
    with pytest.raises(NotImplementedError, match="args"):
        plan(Wrapper(WORKSPACE), batch).run(batch.q, batch.args[1:3], sinks, 0.2)


def test_the_attributes_that_engines_read():
    batch, wrapper = paged(mask_density=0.5), Wrapper(WORKSPACE)

    def scores():
        return wrapper._causal, wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale

    plan(wrapper, batch, causal=True, window_left=3, sm_scale=0.2, custom_mask=batch.options["custom_mask"])
    assert scores() == (True, 3, 0.0, 0.2)
    assert wrapper._custom_mask_buf is not None
    plan(wrapper, batch).forward(batch.q, batch.args[1:3], logits_soft_cap=4.0)
    assert scores() == (False, -1, 4.0, None)
    assert wrapper._custom_mask_buf is None
    other = torch.empty(8, dtype=torch.uint8)
    wrapper.reset_workspace_buffer(other, Wrapper(WORKSPACE)._int_workspace_buffer)
    assert wrapper._float_workspace_buffer is other


def test_a_recorded_call_follows_buffers_that_the_caller_refills():
    """As SGLang's `fast_prefill_plan` does, whose mask is bits."""
    first, second = (paged(kv_lens=[16] * 3, mask_density=0.5, seed=seed) for seed in (0, 1))
    wrapper = graph_wrapper(custom_mask_buf=torch.zeros(60).byte(), mask_indptr_buf=torch.zeros(4).int())
    plan(wrapper, first, custom_mask=first.options["custom_mask"])
    with Recording() as graph:
        out = run(wrapper, first)
    packed = np.packbits(second.options["custom_mask"].numpy(), bitorder="little")
    wrapper._custom_mask_buf[: len(packed)] = torch.from_numpy(packed)
    wrapper._paged_kv_indices_buf[:3] = second.page_table
    wrapper._cached_module.plan(None, None, None, second.cu_seqlens_q, None, torch.tensor([16] * 3))
    for captured, new in zip(first.args[:3], second.args[:3], strict=True):
        captured.copy_(new)
    graph.replay()
    assert_close(out, *second.args, **second.options)


@pytest.mark.parametrize(
    ("in_plan", "in_run", "error", "message"),
    [
        (dict(pos_encoding_mode="ROPE"), {}, ValueError, "pos_encoding_mode"),
        *(
            ({name: WORKSPACE}, {}, NotImplementedError, name)
            for name in ("prefix_len_ptr", "token_pos_in_items_ptr", "max_item_len_ptr", "seq_lens_q")
        ),
        *(({name: 1}, {}, NotImplementedError, name) for name in ("token_pos_in_items_len", "v_sf_swizzled")),
        *(
            ({}, {name: 1}, NotImplementedError, name)
            for name in ("skip_softmax_threshold_scale_factor", "use_fp16_softmax", "uses_spcompress")
        ),
        (dict(block_tables=WORKSPACE), {}, ValueError, "block_tables must be"),
        (dict(seq_lens=torch.ones(2)), {}, ValueError, "seq_lens has 2 entries for 3"),
        (dict(ALIBI, logits_soft_cap=3.0), {}, NotImplementedError, "ALIBI' with logits_soft_cap"),
        (dict(ALIBI, window_left=3), {}, NotImplementedError, "ALIBI' with window_left, unless causal"),
        (ALIBI, dict(sinks=torch.ones(4)), NotImplementedError, "ALIBI' with sinks"),
        (dict(q_data_type="half-ish"), {}, ValueError, "q_data_type"),
        (dict(q_data_type="bfloat16"), {}, ValueError, "q_data_type=torch.bfloat16"),
        (dict(head_dim_vo=32), {}, ValueError, "kv_layout say"),
        (dict(use_token_head_sf=True), {}, ValueError, "needs kv_cache_sf"),
        ({}, dict(kv_cache_sf=torch.ones(6, 2, 16, 2)), ValueError, "kv_cache_sf needs an NVFP4 cache"),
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
    with pytest.raises(NotImplementedError, match="block_tables with use_cuda_graph"):
        plan(graph_wrapper(), paged(), block_tables=WORKSPACE)
    with pytest.raises(ValueError, match="needs mask_indptr_buf"):
        plan(graph_wrapper(), paged(), custom_mask=torch.ones(620, dtype=torch.bool))
    with pytest.raises(NotImplementedError, match=r"AttentionSink variant, jit_kwargs\['a'\]"):
        Wrapper(WORKSPACE, jit_args=["uri"], jit_kwargs={"a": 1})
    with pytest.raises(NotImplementedError, match="variant_owns_mask"):
        Wrapper(WORKSPACE, variant_owns_mask=True)
    with pytest.raises(ValueError, match="max_total_num_rows"):
        run(plan(graph_wrapper(max_total_num_rows=8), paged()), paged())

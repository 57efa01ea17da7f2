import math

import pytest
import torch

from fmha.compat.flashinfer import BatchPrefillWithRaggedKVCacheWrapper as Wrapper
from fmha.testing import assert_close
from tests.helpers import E4M3
from tests.integrations.layouts import ragged
from tests.integrations.recording import Recording

WORKSPACE = torch.empty(0, dtype=torch.uint8)
Q_LENS, KV_LENS = [5, 2, 20], [37, 0, 21]


def planned(tensors, wrapper=None, **arguments):
    wrapper = wrapper or Wrapper(WORKSPACE)
    wrapper.plan(*tensors[3:], 4, 2, tensors[0].shape[-1], **arguments)
    return wrapper


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_every_score_option_and_base_2_lse(layout):
    sinks, same_name = torch.linspace(-1, 2, 4), dict(causal=True, window_left=9, logits_soft_cap=4.0)
    sizes = dict(head_dim=192, v_head_dim=128)
    batch, tensors = ragged(Q_LENS, KV_LENS, softmax_scale=0.2, sink_logits=sinks, **sizes, **same_name)
    wrapper = planned(tensors, Wrapper(WORKSPACE, layout), head_dim_vo=128, sm_scale=0.2, **same_name)
    wrapper._sinks = sinks
    keys = (x.transpose(0, 1).contiguous() if layout == "HND" else x for x in tensors[1:3])
    out, lse = wrapper.run_return_lse(batch.q, *keys)
    assert_close((out, lse.T * math.log(2)), *batch.args, **batch.options)


def test_forward_takes_the_score_options_itself():
    batch, tensors = ragged(
        Q_LENS, KV_LENS, causal=True, softmax_scale=0.3, window_left=5, logits_soft_cap=2.0
    )
    out, lse = planned(tensors).forward_return_lse(*tensors[:3], True, "NONE", False, 5, 2.0, 0.3)
    assert_close((out, lse.T * math.log(2)), *batch.args, **batch.options)


def test_fp8_keys_cut_short_by_seq_lens():
    scales, used = (
        dict(k_descale=torch.tensor([0.5]), v_descale=torch.tensor([3.0])),
        torch.tensor([30, 0, 2]),
    )
    batch, tensors = ragged(Q_LENS, KV_LENS, cache_dtype=E4M3, **scales)
    out = planned(tensors, kv_data_type=E4M3, seq_lens=used).run(*tensors[:3], k_scale=0.5, v_scale=3.0)
    assert_close(out, *batch.args, **batch.options, seqlens_k=used)


def test_a_recorded_call_with_a_mask_follows_a_new_plan():
    first, tensors = ragged(Q_LENS, KV_LENS, mask_density=0.5)
    second, new_tensors = ragged([9, 15, 3], [9, 40, 9], mask_density=0.5, seed=1)
    qo_indptr, kv_indptr, mask_indptr = torch.zeros(3, 4, dtype=torch.int32)
    wrapper = Wrapper(WORKSPACE, "NHD", True, qo_indptr, kv_indptr, torch.zeros(100).byte(), mask_indptr)
    planned(tensors, wrapper, causal=True, custom_mask=first.options["custom_mask"])
    with Recording() as graph:
        out = wrapper.run(*tensors[:3])
    planned(new_tensors, wrapper, causal=True, custom_mask=second.options["custom_mask"])
    for captured, new in zip(tensors[:3], new_tensors, strict=False):
        captured.copy_(new)
    graph.replay()
    assert_close(out, *second.args, **second.options)
    with pytest.raises(NotImplementedError, match="seq_lens with use_cuda_graph"):
        planned(tensors, wrapper, seq_lens=torch.ones(3))


@pytest.mark.parametrize(
    "name",
    [
        *("prefix_len_ptr", "token_pos_in_items_ptr", "token_pos_in_items_len", "max_item_len_ptr"),
        *("seq_lens_q", "v_indptr", "o_indptr", "use_token_head_sf"),
    ],
)
def test_plan_refuses_by_name(name):
    with pytest.raises(NotImplementedError, match=f"support {name}$"):
        planned(ragged(Q_LENS, KV_LENS)[1], **{name: 1})


def test_run_and_the_constructor_refuse_by_name():
    _, tensors = ragged(Q_LENS, KV_LENS)
    with pytest.raises(NotImplementedError, match="support args"):
        planned(tensors).run(*tensors[:3], 1.0)
    with pytest.raises(NotImplementedError, match="o_scale"):
        planned(tensors).run(*tensors[:3], o_scale=2.0)
    with pytest.raises(ValueError, match="kv_cache_sf needs an NVFP4 cache"):
        planned(tensors).run(*tensors[:3], kv_cache_sf=tensors[1:3])
    with pytest.raises(NotImplementedError, match="jit_args"):
        Wrapper(WORKSPACE, jit_args=["uri"])
    with pytest.raises(NotImplementedError, match="variant_owns_mask"):
        Wrapper(WORKSPACE, variant_owns_mask=True)

"""What a layer costs beside its attention: the kernels that a GPU would launch, and views of the cache."""

import gc
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.forward_context import set_forward_context

from fmha import ops
from tests.engines import test_vllm_mla
from tests.engines.dense import HEADS, KV_HEADS
from tests.engines.recorded_graph import RecordedGraph, capture
from tests.engines.test_vllm_mla import model_config  # noqa: F401
from tests.engines.vllm_layer import NAME, Engine
from tests.integrations.recording import Recording

TARGETS = ["gfx942", "gfx950", "sm_80", "sm_90a", "sm_100f", "sm_120"]
DECODE, MIXED = [1, 1, 1], [1, 200, 17]
LONG = 32768  # a hint with which a GPU may split requests
SINKS = torch.nn.Parameter(torch.zeros(HEADS, dtype=torch.bfloat16), requires_grad=False)
LAYERS = {
    "plain": {},
    "fp8": dict(cache_dtype="fp8"),
    **{name: dict(cache_dtype=name) for name in ("nvfp4", "fp8_per_token_head", "int8_per_token_head")},
    "gpt-oss": dict(head_size=64, per_layer_sliding_window=128, sinks=SINKS),
    "gemma3": dict(head_size=256, per_layer_sliding_window=128),
    "gemma4": dict(head_size=256, per_layer_sliding_window=8, mm_prefix_clamp_sliding_window=True),
}


def one_layer(engine, inputs, common, mode, **arguments):
    """A step after the first, under `mode`. The metadata is built once for all layers, and not counted."""
    common.max_seq_len = LONG
    engine.forward(inputs, common, **arguments)
    metadata = {NAME: engine.builder.build(0, common)}
    with set_forward_context(metadata, engine.config, slot_mapping={NAME: common.slot_mapping}), mode:
        engine.layer(*inputs, **arguments)


def kernels(graph, target):
    """Each op but attention is one kernel."""
    names = []
    for name, launch, _ in graph.launches:
        if name.startswith("fmha::batch_prefill"):
            names += ops.explain(*launch.args[:5], target=target, **launch.keywords)
        else:
            names.append(name)
    return names


def plain_step(layer, q_lens, **others):
    engine = Engine(**dict(head_size=128) | layer)
    engine.layer.use_mm_prefix = True  # vLLM 0.35 takes it from the model
    rows, size = sum(q_lens), engine.layer.head_size
    inputs = [torch.zeros(rows + 5, heads * size).bfloat16() for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return engine, inputs, engine.describe(q_lens, [300] * 3, rows, **others)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("q_lens", "images", "most"),
    [(DECODE, None, 3), ([4, 4, 4], None, 3), (MIXED, None, 4), (MIXED, {1: [(120, 250)]}, 4)],
    ids=["decode", "verification", "mixed", "image"],
)
def test_the_kernels_of_a_layer(layer, q_lens, images, most):
    one_layer(*plain_step(LAYERS[layer], q_lens, mm_req_doc_ranges=images), capture(graph := RecordedGraph()))
    assert ("key_spans" in graph.launches[-1][1].keywords) == bool(images)
    for target in TARGETS:
        launched = kernels(graph, target)
        assert len(launched) <= most, target
        assert not any("generic" in name for name in launched), target


def test_the_kernels_of_an_mla_decode(model_config):  # noqa: F811
    """vLLM hands over q in two parts, which its own back ends join too. The two products are vLLM's."""
    engine = test_vllm_mla.Engine(model_config, dtype=torch.bfloat16)
    inputs, common = engine.draw(DECODE)
    shape = dict(output_shape=(3, test_vllm_mla.HEADS * test_vllm_mla.VALUE))
    one_layer(engine, [x.bfloat16() for x in inputs], common, capture(graph := RecordedGraph()), **shape)
    for target in TARGETS:
        ours = [name for name in kernels(graph, target) if not name.startswith("aten::bmm")]
        assert ours == ["fmha::append_kv", "aten::cat", mock.ANY, mock.ANY], target


def views_of(cache, recording):
    pool = cache.untyped_storage().data_ptr()
    views = [(op, args[0]) for op, args, _, _ in recording.calls if op.is_view]
    return [op for op, viewed in views if viewed.untyped_storage().data_ptr() == pool]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_makes_no_view_of_its_cache(layer):
    engine, inputs, common = plain_step(LAYERS[layer], MIXED)
    one_layer(engine, inputs, common, recording := Recording())
    assert views_of(engine.layer.kv_cache, recording) == []


def test_nor_does_an_mla_layer(model_config):  # noqa: F811
    engine = test_vllm_mla.Engine(model_config)
    shape = dict(output_shape=(3, test_vllm_mla.HEADS * test_vllm_mla.VALUE))
    one_layer(engine, *engine.draw(DECODE), recording := Recording(), **shape)
    assert views_of(engine.layer.kv_cache, recording) == []


def test_the_views_follow_a_new_cache_and_let_the_old_one_go():
    """vLLM measures its graphs' memory with a small cache, and then allocates the real one."""
    engine = Engine()
    engine.serve()
    old = StorageWeakRef(engine.layer.kv_cache.untyped_storage())
    engine.layer.bind_kv_cache(torch.zeros_like(engine.layer.kv_cache))
    gc.collect()
    assert old.expired()
    engine.serve()
    assert engine.layer.kv_cache.any()

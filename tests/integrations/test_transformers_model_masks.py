"""The masks that a model builds: it leaves nothing out, and finds eager attention's values in them."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, CompileConfig, masking_utils
from transformers.models.mistral.modeling_mistral import eager_attention_forward
from transformers.models.moonshine_streaming.modeling_moonshine_streaming import MoonshineStreamingEncoder

from fmha import ops
from fmha.integrations.transformers import NAME
from fmha.integrations.transformers.attention import attend
from tests.integrations.random_models import (
    GROUPED,
    PROMPTS,
    SIZES,
    assert_generate_matches,
    assert_near,
    padded,
    pair,
    pair_of,
)

BUILDERS = [
    masking_utils.create_causal_mask,
    masking_utils.create_sliding_window_causal_mask,
    masking_utils.create_chunked_causal_mask,
    masking_utils.create_bidirectional_mask,
    masking_utils.create_bidirectional_sliding_window_mask,
]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def both_masks(build, padding, dtype=torch.float32):
    """Eager attention's mask and ours, for three requests of 21 tokens."""
    settings = dict(sliding_window=4, attention_chunk_size=6)
    configs = (AutoConfig.for_model("mistral", **settings, attn_implementation=x) for x in ("eager", NAME))
    return [build(config, torch.zeros(3, 21, 8, dtype=dtype), padding, None) for config in configs]


def assert_layer_matches(eager_mask, mask, **flags):
    layer = pair("mistral", AutoModel)[0].layers[0].self_attn
    q, (k, v) = torch.randn(3, 4, 21, 16), torch.randn(2, 3, 2, 21, 16)
    expected, _ = eager_attention_forward(layer, q, k, v, eager_mask, scaling=0.25)
    assert_near(attend(layer, q, k, v, mask, **flags)[0], expected)


@pytest.mark.parametrize("real_frames", [None, 12, 5])
def test_windows_that_a_model_leaves_to_flash_attn(real_frames):
    sizes = SIZES | GROUPED | dict(sliding_windows=[[4, 2], [4, 0]])
    config = transformers.MoonshineStreamingEncoderConfig(**sizes)
    stock, ours = pair_of(config, MoonshineStreamingEncoder)
    samples = 320  # in a frame
    sound = torch.randn(1, 12 * samples)
    mask = real_frames and (torch.arange(12 * samples)[None] < real_frames * samples).long()
    assert_near(ours(sound, mask).last_hidden_state, stock(sound, mask).last_hidden_state)


def test_a_model_that_flash_attn_cannot_give_its_overlay():
    stock, ours = pair("esmc", AutoModel)
    inputs = dict(input_ids=torch.tensor(PROMPTS[:1]), sequence_id=torch.arange(21)[None] // 8)
    assert_near(ours(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)


def test_a_layer_without_a_mask_sees_every_key_whatever_its_flags():
    assert_layer_matches(None, None, is_causal=True, sliding_window=4)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_reads_its_mask_finds_eager_attentions(build, side, dtype):
    expected, mask = both_masks(build, side and padded(side)["attention_mask"], dtype)
    torch.testing.assert_close(mask if mask is None else mask.clone(), expected, rtol=0, atol=0)


def hide_in_place(mask):
    mask[:, :, 5:, 2] = torch.finfo(mask.dtype).min
    return mask


USES = dict(
    passed_on=lambda mask: mask,
    sliced=lambda mask: mask[:1],
    joined=lambda mask: torch.cat([mask[..., 9:], mask[..., :9]], dim=-1),
    by_keyword=lambda mask: torch.minimum(torch.zeros(()), other=mask),
    contiguous=lambda mask: mask.contiguous().view(-1).view(mask.shape),
    copied=copy.deepcopy,
    moved=lambda mask: mask.to("cpu:0", non_blocking=True),
    changed=hide_in_place,
)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("build", BUILDERS[:2])
@pytest.mark.parametrize("side", [None, "left"])
def test_a_mask_keeps_its_pattern_whatever_a_model_does_with_it(use, build, side):
    masks = both_masks(build, side and padded(side)["attention_mask"])
    assert_layer_matches(*map(USES[use], masks), is_causal=False)


def test_a_window_that_is_named_but_is_not_in_the_mask():
    """DiffusionGemma calls the mask function so."""
    request = dict(batch_size=3, q_length=21, kv_length=21, local_size=4, allow_is_bidirectional_skip=True)
    request |= dict(mask_function=masking_utils.bidirectional_mask_function, allow_is_causal_skip=False)
    request |= dict(attention_mask=padded("left")["attention_mask"].bool(), device="cpu")
    functions = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    assert_layer_matches(functions["eager"](**request), functions[NAME](**request))


@pytest.mark.parametrize("rows", [1, 5])
def test_cross_attention_to_a_request_that_is_all_padding(rows):
    stock, ours = pair("bert", AutoModel, is_decoder=True, add_cross_attention=True)
    inputs = dict(
        encoder_hidden_states=torch.randn(2, 3, 64),
        encoder_attention_mask=torch.tensor([[0, 0, 0], [1, 1, 0]]),
    )
    ids = torch.arange(2, 2 + 2 * rows).view(2, rows)
    assert_near(ours(ids, **inputs).last_hidden_state, stock(ids, **inputs).last_hidden_state)


def test_a_plain_causal_mask_is_never_computed(monkeypatch):
    masks, calls, attend = [], [], ops.batch_prefill
    monkeypatch.setattr(ops, "batch_prefill", lambda *args, **kw: calls.append(kw) or attend(*args, **kw))
    _, model = pair("llama")

    def move_as_a_device_map_does(_, args, kwargs):
        masks.append(kwargs["attention_mask"].to("cpu:0", non_blocking=False))
        return args, kwargs | dict(attention_mask=masks[-1])

    model.model.layers[1].register_forward_pre_hook(move_as_a_device_map_does, with_kwargs=True)
    model(torch.tensor(PROMPTS[:1]))
    assert [(call["causal"], "attn_mask" in call) for call in calls] == [(True, False)] * 2
    assert masks[0].dense is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("compiled", ["model", "layers"])
def test_compiled_code_is_given_each_calls_mask(kind, compiled):
    stock, ours = pair(kind, AutoModel)
    torch.compiler.reset()
    masks = []
    ours.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    for module in ours.layers[1:] if compiled == "layers" else [ours]:
        module.compile(fullgraph=True, backend="aot_eager")
    for inputs in (padded("left"), padded("right"), dict(input_ids=padded("right")["input_ids"])):
        inputs |= dict(use_cache=False)
        assert_near(ours(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)
    assert [mask.dense is None for mask in masks] == [True] * 3


@pytest.mark.slow
def test_generate_compiles_its_steps_with_a_static_cache():
    stock, ours = pair("gemma2")
    torch.compiler.reset()
    config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    assert_generate_matches(stock, ours, padded("left"), cache_implementation="static", compile_config=config)
    assert hasattr(ours, "_compiled_call")

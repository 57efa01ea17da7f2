"""The families that flash-attn cannot serve: image spans, a prefix, chunks and head size 512."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText
from transformers.masking_utils import create_chunked_causal_mask

from fmha import ops
from fmha.integrations.transformers import enable
from tests.integrations.random_models import (
    GROUPED,
    PROMPTS,
    RELEASE,
    SIZES,
    assert_forward_matches,
    assert_generate_batch_matches,
    assert_generate_matches,
    assert_near,
    generate_batch,
    padded,
    pair,
    pair_of,
)

pytestmark = pytest.mark.thorough

IMAGE = 100  # the token, of which each image has nine: more than a window
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
SIGLIP = TOWER | dict(model_type="siglip_vision_model", image_size=12, patch_size=4, vision_use_head=False)
TEXT = SIZES | GROUPED | dict(vocab_size=101)
MIXED = dict(sliding_window=6, layer_types=["sliding_attention", "full_attention"])
GEMMA4 = MIXED | dict(vocab_size_per_layer_input=101, hidden_size_per_layer_input=8)
LLAMA4 = dict(attention_chunk_size=6, no_rope_layers=[1, 0], intermediate_size_mlp=64, num_local_experts=2)
# Two images, one at the very start, and none.
WITH_IMAGES = [[5, 6, *[IMAGE] * 9, 7, *[IMAGE] * 9, 8, 9], [*[IMAGE] * 9, 10, 11, 12], PROMPTS[1]]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def image_pair(kind, text, vision, **settings):
    config = AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision, **settings)
    config.tie_word_embeddings = False  # or a random model would repeat one token
    return pair_of(config, AutoModelForImageTextToText)


def with_images(side, prompts=WITH_IMAGES):
    inputs = padded(side, prompts)
    is_image = (inputs["input_ids"] == IMAGE).long()
    return inputs | dict(pixel_values=torch.randn(is_image.sum() // 9, 3, 12, 12)), is_image


def gemma3(side, count):
    models = image_pair("gemma3", MIXED, SIGLIP, mm_tokens_per_image=9, image_token_index=IMAGE)
    for model in models:  # it starts at 0, which would make all of an image's tokens alike
        torch.manual_seed(0)
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(0, 0.2)
    inputs, is_image = with_images(side, WITH_IMAGES[:count])
    return *models, inputs | dict(token_type_ids=is_image)


def paligemma(side, count, text=None):
    text = text or dict(model_type="gemma")
    sizes = dict(hidden_size=64, projection_dim=64, vocab_size=101)
    models = image_pair("paligemma", text, SIGLIP, image_token_index=IMAGE, **sizes)
    inputs, _ = with_images(side, [[IMAGE] * 9 + prompt for prompt in PROMPTS[:count]])
    real = inputs["attention_mask"]
    is_suffix = real.cumsum(1) > real.sum(1, keepdim=True) - 2
    return *models, inputs | dict(token_type_ids=is_suffix.long())


def paligemma2(side, count):
    return paligemma(side, count, MIXED | dict(model_type="gemma2"))


def gemma4(side, count, **settings):
    text = GEMMA4 | dict(use_bidirectional_attention="vision")
    vision = TOWER | dict(num_key_value_heads=2, head_dim=16, patch_size=2, pooling_kernel_size=2)
    models = image_pair(
        "gemma4", text, vision | dict(position_embedding_size=8), image_token_id=IMAGE, **settings
    )
    inputs, is_image = with_images(side, WITH_IMAGES[:count])
    images = len(inputs["pixel_values"])
    patches = torch.cat([torch.cartesian_prod(torch.arange(6), torch.arange(6)), torch.full((4, 2), -1)])
    inputs |= dict(pixel_values=torch.rand(images, 40, 12), image_position_ids=patches.repeat(images, 1, 1))
    return *models, inputs | dict(mm_token_type_ids=is_image)


def llama4(side, count):
    sizes = dict(intermediate_size=128, vision_output_dim=32, projector_input_dim=32, projector_output_dim=32)
    vision = TOWER | sizes | dict(image_size=12, patch_size=2)
    models = image_pair("llama4", LLAMA4, vision, image_token_index=IMAGE)
    return *models, with_images(side, WITH_IMAGES[:count])[0]


FAMILIES = [gemma3, paligemma, paligemma2, gemma4, llama4]
# For the others, transformers cannot make a static cache's masks, whatever the attention.
WITH_STATIC_CACHE = [gemma3, paligemma, gemma4, *([llama4] if RELEASE >= (5, 20) else [])]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("side", "count"), [("left", 1), ("left", 3), ("right", 3)])
def test_forward_with_images(family, side, count, monkeypatch):
    calls, attend = [], ops.batch_prefill
    monkeypatch.setattr(ops, "batch_prefill", lambda *args, **kw: calls.append(1) or attend(*args, **kw))
    assert_forward_matches(*family(side, count))
    assert len(calls) == 3  # the vision tower's layer too


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [1, 3])
def test_generate_with_images(family, count):
    assert_generate_matches(*family("left", count))


@pytest.mark.parametrize("family", WITH_STATIC_CACHE)
@pytest.mark.parametrize("count", [1, 3])
def test_generate_with_images_and_a_static_cache(family, count):
    assert_generate_matches(*family("left", count), cache_implementation="static")


@pytest.mark.parametrize("family", [gemma3, paligemma, paligemma2, gemma4])
def test_an_early_token_sees_a_later_one_of_its_span(family):
    _, model, inputs = family("left", 1)
    first = inputs["input_ids"][0].tolist().index(IMAGE)
    causal = {name: x for name, x in inputs.items() if not name.endswith("token_type_ids")}
    assert (model(**inputs).logits - model(**causal).logits)[0, first].abs().max() > 0.01


def test_gemma4_keeps_its_audio_tower():
    audio = TOWER | dict(subsampling_conv_channels=[8, 4], output_proj_dims=32)
    del audio["intermediate_size"]
    stock, ours, inputs = gemma4("left", 3, audio_config=audio)
    assert_forward_matches(stock, ours, inputs)
    sound = torch.randn(1, 40, 8), torch.ones(1, 40, dtype=torch.bool)
    assert ours.config.audio_config._attn_implementation == "eager"
    assert_near(*(model.model.get_audio_features(*sound).pooler_output for model in (ours, stock)))
    with pytest.raises(NotImplementedError, match="Gemma4AudioModel"):
        enable(stock.model.audio_tower)


@pytest.mark.parametrize("shared_layers", [0, 2])
def test_gemma4_with_head_size_512(shared_layers):
    layers = dict(
        num_hidden_layers=4, layer_types=MIXED["layer_types"] * 2, num_kv_shared_layers=shared_layers
    )
    stock, ours = pair("gemma4_text", **GROUPED | GEMMA4 | layers, tie_word_embeddings=False)
    assert ours.model.layers[1].self_attn.head_dim == 512
    assert_forward_matches(stock, ours, padded("right"))
    assert_generate_matches(stock, ours, padded("left"))
    if RELEASE >= (5, 27) and not shared_layers:  # otherwise transformers cannot build the pool
        assert_generate_batch_matches(stock, ours)


def test_generate_batch_with_layers_that_share_keys():
    layers = dict(num_hidden_layers=4, layer_types=MIXED["layer_types"] * 2, num_kv_shared_layers=2)
    stock, ours = pair(
        "gemma4_text", **GROUPED | GEMMA4 | layers, global_head_dim=16, tie_word_embeddings=False
    )
    if RELEASE < (5, 24):  # each layer caches a copy
        assert_generate_batch_matches(stock, ours)
    elif RELEASE < (5, 27):
        assert "reads another's keys" in generate_batch(ours)[0].error
    else:
        with pytest.raises(KeyError):  # transformers cannot build the pool
            generate_batch(ours)


def test_generate_batch_on_gemma3s_text():
    stock, ours, _ = gemma3("left", 1)
    assert_generate_batch_matches(stock, ours)


@pytest.mark.parametrize("length", [2, 5, 6, 7, 21])
def test_chunks_begin_and_end_during_decoding(length):
    stock, ours = pair("llama4_text", **GROUPED | LLAMA4)
    assert_generate_matches(stock, ours, dict(input_ids=torch.tensor([PROMPTS[0][:length]])))


def test_flash_attn_is_still_refused_chunks():
    config = pair("llama4_text", AutoModel, **GROUPED | LLAMA4)[1].config
    config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="cannot handle chunked attention"):
        create_chunked_causal_mask(config, torch.zeros(1, 7, 64), None, None)

"""A caller's own 4-D masks, held to eager attention."""

import pytest
import torch

from tests.integrations.random_models import PROMPTS, assert_generate_matches, assert_near, padded, pair
from tests.integrations.recording import Recording

MINIMUM = torch.finfo(torch.float32).min
IDS = torch.tensor([PROMPTS[0][:12], PROMPTS[2]])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def additive(visible, hidden=MINIMUM):
    return torch.where(visible, 0.0, hidden)


def scattered(batch=2, size=12):
    """Neither causal nor within a window, and each row sees itself."""
    return (torch.rand(batch, 1, size, size) < 0.5) | torch.eye(size, dtype=torch.bool)


def assert_masked_forward_matches(stock, ours, mask):
    assert_near(ours(IDS, attention_mask=mask).logits, stock(IDS, attention_mask=mask).logits)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("hidden", [MINIMUM, -torch.inf, -1e9, -1e4])
def test_forward(kind, hidden):
    stock, ours = pair(kind)
    shared, keys_only = scattered(1), torch.arange(12).view(1, 1, 1, 12) % 3 > 0
    for visible in (scattered(), shared, keys_only, scattered().mT):
        assert_masked_forward_matches(stock, ours, additive(visible, hidden))


def test_a_mask_for_each_kind_of_layer():
    masks = dict(full_attention=additive(scattered()), sliding_attention=additive(scattered()))
    assert_masked_forward_matches(*pair("gemma2"), masks)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_rows_that_hide_every_key_match_although_others_see_them(kind):
    mask = additive(scattered())
    mask[0, 0, 3] = mask[1, 0, 7] = MINIMUM
    mask[1, 0, 7, :4] = -torch.inf
    assert_masked_forward_matches(*pair(kind), mask)


def test_a_row_of_minus_infinity_spoils_no_other():
    stock, ours = pair("llama")
    real = torch.arange(12) >= 3
    visible = scattered() & real & real[:, None]
    logits = ours(IDS, attention_mask=additive(visible, -torch.inf)).logits
    assert logits.isfinite().all()
    assert_near(logits[:, real], stock(IDS, attention_mask=additive(visible)).logits[:, real])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_minimum_of_a_half_precision_dtype(dtype):
    model = pair("llama")[1].to(dtype)
    visible = scattered()
    mask = additive(visible, torch.finfo(dtype).min).to(dtype)
    assert torch.equal(model(IDS, attention_mask=mask).logits, model(IDS, attention_mask=visible).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("hidden", [MINIMUM, -torch.inf])
def test_generate_with_a_padded_batch(cache, hidden):
    """`generate` itself takes only a 2-D mask, so a hook gives each step its rows of the 4-D one."""
    inputs = padded("left")
    real = torch.nn.functional.pad(inputs["attention_mask"].bool(), (0, 8), value=True)
    mask = additive(scattered(3, 29) & real[:, None, None] | torch.eye(29, dtype=torch.bool), hidden)
    mask[..., :21, 21:] = hidden
    mask[..., 21:, 21:].masked_fill_(torch.ones(8, 8, dtype=torch.bool).triu(1), hidden)

    def give_mask(_, args, kwargs):
        past = kwargs.get("cache", kwargs.get("past_key_values"))
        start, rows = int(past.get_seq_length()), kwargs["input_ids"].shape[1]
        keys, _ = past.get_mask_sizes(rows, 0)
        return args, kwargs | dict(attention_mask=mask[:, :, start : start + rows, :keys])

    stock, ours = pair("llama")
    for model in (stock, ours):
        model.register_forward_pre_hook(give_mask, with_kwargs=True)
    assert_generate_matches(stock, ours, inputs, cache_implementation=cache)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_bias_for_each_head(kind, dtype):
    assert_masked_forward_matches(*pair(kind), torch.randn(2, 4, 12, 12).to(dtype))


def test_a_bool_mask_for_each_head():
    stock, ours = pair("llama")
    visible = scattered(8).view(2, 4, 12, 12)
    assert_near(ours(IDS, attention_mask=visible).logits, stock(IDS, attention_mask=additive(visible)).logits)


def test_a_captured_graph_reads_the_mask_anew(monkeypatch):
    monkeypatch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
    stock, ours = pair("llama")
    mask = additive(scattered())
    with Recording() as graph:
        logits = ours(IDS, attention_mask=mask).logits
    mask.normal_()
    graph.replay()
    assert_near(logits, stock(IDS, attention_mask=mask).logits)


@pytest.mark.slow
def test_a_compiled_model():
    stock, ours = pair("llama")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_masked_forward_matches(stock, compiled, additive(scattered()) + torch.randn(12))


def test_other_forms_are_named():
    _, model = pair("llama")
    with pytest.raises(NotImplementedError, match=r"torch\.int64 \[2, 1, 12, 12\]"):
        model(IDS, attention_mask=scattered().long())
    for shape in ((2, 1, 12, 13), (2, 3, 12, 12)):
        with pytest.raises(ValueError, match=r"does not broadcast to \[2, 4, 12, 12\]"):
            model(IDS, attention_mask=torch.zeros(shape))

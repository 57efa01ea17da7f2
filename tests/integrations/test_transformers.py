"""Small random models, held to their own eager attention."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, FalconModel
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.masking_utils import create_bidirectional_sliding_window_mask
from transformers.models.mistral.modeling_mistral import eager_attention_forward

from fmha import ops
from fmha.integrations.transformers import enable, masks
from fmha.integrations.transformers.attention import attend
from fmha.testing import _capture, load_case
from tests.helpers import run_python
from tests.integrations.random_models import (
    DECODERS,
    GROUPED,
    PROMPTS,
    RELEASE,
    SIZES,
    assert_generate_batch_matches,
    assert_generate_matches,
    assert_near,
    generate_batch,
    padded,
    pair,
)
from tests.integrations.recording import Recording

T5 = dict(d_ff=64, d_kv=16, num_decoder_layers=2, decoder_start_token_id=1)
every_decoder = pytest.mark.parametrize("kind", DECODERS)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@every_decoder
@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
def test_forward(kind, padding):
    stock, ours = pair(kind)
    inputs = padded("left" if padding == "left" else "right")
    if padding == "holes":
        inputs["attention_mask"][:, 1::3] = 0
    if padding == "none":
        del inputs["attention_mask"]
    assert_near(ours(**inputs).logits, stock(**inputs).logits)  # in the rows of padding too


@pytest.fixture
def calls(monkeypatch):
    """The index tensors and options of each call of the op."""
    noted, attend = [], ops.batch_prefill

    def note(*args, **options):
        noted.append(options | dict(cu_seqlens_q=args[3], page_table=args[4]))
        return attend(*args, **options)

    monkeypatch.setattr(ops, "batch_prefill", note)
    return noted


@pytest.mark.parametrize(("kind", "auto"), [("llama", AutoModelForCausalLM), ("bert", AutoModel)])
@pytest.mark.parametrize("side", [None, "left", "right"])
def test_padding_becomes_lengths_that_all_layers_share(kind, auto, side, calls):
    stock, ours = pair(kind, auto)
    inputs = padded(side) if side else dict(input_ids=torch.tensor(PROMPTS[:1]))
    assert_near(ours(**inputs)[0], stock(**inputs)[0])
    first, second = calls
    assert not first.keys() & {"custom_mask", "attn_mask"}
    assert all(second[name] is x for name, x in first.items() if isinstance(x, torch.Tensor))


@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["alone", "padded"])
def test_a_decoding_step_takes_the_short_call_unless_it_is_watched(prompts, calls, tmp_path):
    (stock, ours), inputs = pair("llama"), padded("left", prompts)
    assert_generate_matches(stock, ours, inputs)
    assert len(calls) == 2
    with FlopCounterMode(display=False):
        assert_generate_matches(stock, ours, inputs)
    assert len(calls) == 2 + 8 * 2
    _capture.install(tmp_path)
    try:
        assert_generate_matches(stock, ours, inputs)
    finally:
        _capture.uninstall()
    assert len(load_case(max(tmp_path.iterdir())).batch.q) == len(prompts)


def test_a_captured_graph_reads_its_padding_on_the_device(monkeypatch):
    monkeypatch.setattr("transformers.utils.import_utils.is_cuda_stream_capturing", lambda: True)
    (stock, ours), inputs = pair("llama"), padded("left")
    with Recording() as graph:
        logits = ours(**inputs).logits
    for name, x in padded("right").items():
        inputs[name].copy_(x)
    graph.replay()
    assert_near(logits, stock(**inputs).logits)


def test_index_tensors_from_inference_mode_serve_a_pass_in_grad_mode():
    stock, ours = pair("llama")
    ids = torch.tensor([PROMPTS[0][:19]] * 5)
    with torch.inference_mode():
        ours(ids)
    with torch.enable_grad():
        assert_near(ours(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "right", "holes"])
def test_t5s_position_bias(padding, cache, calls):
    stock, ours = pair("t5", AutoModelForSeq2SeqLM, **T5)
    inputs = padded("left" if padding == "left" else "right")
    if padding == "holes":
        inputs["attention_mask"][:, 1::3] = 0
    assert_generate_matches(stock, ours, inputs, cache_implementation=cache)
    assert [call["attn_mask"].shape[1:] for call in calls[:2]] == [(4, 21, 21)] * 2


@pytest.mark.parametrize("kind", ["mistral", "t5"])
def test_the_custom_mask_that_a_gpu_gets(kind, calls, monkeypatch):
    monkeypatch.setattr(masks, "_hiding", masks._as_custom_mask)
    models = pair("t5", AutoModelForSeq2SeqLM, **T5) if kind == "t5" else pair(kind)
    inputs = padded("left")
    inputs["attention_mask"][:, 1::3] = 0
    assert_generate_matches(*models, inputs, cache_implementation="static")
    assert all("custom_mask" in call for call in calls)


@pytest.mark.parametrize(("q_batch", "kv_batch"), [(1, 3), (3, 1)])
def test_a_batch_of_one_is_broadcast(q_batch, kv_batch):
    layer = pair("mistral", AutoModel)[0].layers[0].self_attn
    q, (k, v) = torch.randn(q_batch, 4, 5, 16), torch.randn(2, kv_batch, 2, 7, 16)
    assert_near(
        attend(layer, q, k, v, None)[0], eager_attention_forward(layer, q, k, v, None, scaling=0.25)[0]
    )


def test_alibi_that_a_model_adds_to_its_mask(calls):
    if not FalconModel._can_set_attn_implementation():  # as in 5.19, where it computes its own
        with pytest.raises(NotImplementedError, match="cannot be replaced"):
            pair("falcon", alibi=True)
        return
    assert_generate_matches(*pair("falcon", alibi=True), padded("left"))
    assert calls[0]["attn_mask"].shape == (3, 4, 21, 21)


@every_decoder
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_padded_batch(kind, cache):
    assert_generate_matches(*pair(kind), padded("left"), cache_implementation=cache)


@every_decoder
def test_generate_batch_reads_the_pool_in_place(kind, monkeypatch):
    pools, reads = [], []
    build, attend = PagedAttentionCache.__init__, ops.batch_prefill

    def note_pool(cache, *args, **kwargs):
        build(cache, *args, **kwargs)
        pools.append(cache.cache_tensor.untyped_storage().data_ptr())

    def note_read(q, k, *args, **options):
        reads.append((k.untyped_storage().data_ptr() in pools, k.numel() == q.numel() // 2))
        return attend(q, k, *args, **options)

    monkeypatch.setattr(PagedAttentionCache, "__init__", note_pool)
    monkeypatch.setattr(ops, "batch_prefill", note_read)
    stock, ours = pair(kind)
    assert_generate_batch_matches(stock, ours)
    assert any(in_pool for in_pool, _ in reads)
    assert all(in_pool or only_new_keys for in_pool, only_new_keys in reads)


def test_switching_back_restores_stock_generate_batch(monkeypatch):
    _, model = pair("llama")
    ours = [result.generated_tokens for result in generate_batch(model)]
    model.set_attn_implementation("sdpa")
    monkeypatch.delattr(ops, "batch_prefill")
    assert [result.generated_tokens for result in generate_batch(model)] == ours


def test_generate_batch_with_latent_attention():
    ranks = dict(kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=16, v_head_dim=16)
    stock, ours = pair("deepseek_v3", num_key_value_heads=4, first_k_dense_replace=2, **ranks)
    if RELEASE < (5, 25):  # the pool has no place for latents
        assert "MLA needs transformers 5.25" in generate_batch(ours)[0].error
    else:
        assert_generate_batch_matches(stock, ours)


def test_generate_batch_refuses_keys_changed_after_caching():
    _, model = pair("diffllama", **GROUPED)
    assert "changes K or V after caching" in generate_batch(model)[0].error


def test_generate_batch_fails_if_the_layers_drop_its_arguments():
    _, model = pair("stablelm", **GROUPED)
    cause = "does not pass the cache on" if RELEASE < (5, 24) else "read_index"  # as with stock attention
    assert cause in generate_batch(model)[0].error


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("told_by", ["positions", "offsets", "both"])
def test_packed_prompts_do_not_see_each_other(kind, told_by):
    stock, ours = pair(kind)
    starts = torch.tensor([0, 21, 24, 36], dtype=torch.int32)
    positions = dict(position_ids=torch.cat([torch.arange(len(prompt)) for prompt in PROMPTS])[None])
    offsets = dict(cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    packing = dict(positions=positions, offsets=offsets, both=positions | offsets)[told_by]
    ids = torch.tensor([[token for prompt in PROMPTS for token in prompt]])
    logits = ours(ids, use_cache=False, **packing).logits
    assert_near(logits, torch.cat([stock(torch.tensor([prompt])).logits for prompt in PROMPTS], 1))


@pytest.mark.parametrize(("kind", "settings"), [("bert", {}), ("modernbert", dict(local_attention=8))])
def test_encoders(kind, settings):
    stock, ours = pair(kind, AutoModel, **settings)
    inputs = padded("right")
    real = inputs["attention_mask"].bool()
    assert_near(ours(**inputs).last_hidden_state[real], stock(**inputs).last_hidden_state[real])


def test_cross_attention():
    sizes = dict(d_model=64, encoder_layers=1, decoder_layers=1, decoder_attention_heads=4, init_std=0.2)
    stock, ours = pair("bart", AutoModel, encoder_ffn_dim=64, decoder_ffn_dim=64, **sizes)
    inputs = padded("right") | dict(decoder_input_ids=torch.arange(2, 17).view(3, 5))
    assert_near(ours(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "phimoe"])
@pytest.mark.parametrize("is_causal", [True, False])
def test_windows_at_lengths_around_their_size(kind, is_causal):
    stock, ours = pair(kind, AutoModel, sliding_window=4, is_causal=is_causal)
    for length in (3, 4, 5, 6, 14):
        ids = torch.tensor([PROMPTS[0][:length]])
        assert_near(ours(ids).last_hidden_state, stock(ids).last_hidden_state)
    inputs = padded("left")
    real = inputs["attention_mask"].bool()
    assert_near(ours(**inputs).last_hidden_state[real], stock(**inputs).last_hidden_state[real])


@pytest.mark.parametrize(("rows", "keys"), [(3, 21), (14, 3), (14, 21), (21, 21)])
@pytest.mark.parametrize("with_padding", [False, True])
def test_windowed_encoder_and_decoder_with_cross_attention(rows, keys, with_padding):
    stack = SIZES | GROUPED | dict(sliding_window=4, query_pre_attn_scalar=16)
    stock, ours = pair("t5gemma", AutoModel, encoder=stack, decoder=stack)
    inputs = {name: x[:, :keys] for name, x in padded("right").items()}
    if not with_padding:
        inputs = dict(input_ids=inputs["input_ids"][:1])
    inputs["decoder_input_ids"] = torch.arange(2, 2 + rows).expand(len(inputs["input_ids"]), -1)
    assert_near(ours(**inputs).last_hidden_state, stock(**inputs).last_hidden_state)


@pytest.mark.parametrize(("rows", "keys"), [(3, 4), (3, 12), (12, 3), (12, 9)])
@pytest.mark.parametrize("flags", [dict(is_causal=True), dict(is_causal=False, sliding_window=2)])
@pytest.mark.parametrize("hidden_keys", [None, 0, 1])
def test_a_window_on_cross_attention_follows_the_mask_and_not_the_flags(rows, keys, flags, hidden_keys):
    padding = None if hidden_keys is None else torch.arange(keys)[None] >= hidden_keys
    stock, ours = pair("mistral", AutoModel, sliding_window=4)
    q, (k, v) = torch.randn(1, 4, rows, 16), torch.randn(2, 1, 2, keys, 16)
    eager_mask, mask = (
        create_bidirectional_sliding_window_mask(model.config, q[:, 0], padding, k[:, 0])
        for model in (stock, ours)
    )
    layer = stock.layers[0].self_attn
    expected, _ = eager_attention_forward(layer, q, k, v, eager_mask, scaling=0.25)
    sees_a_key = slice(keys + 4)
    assert_near(attend(layer, q, k, v, mask, **flags)[0][:, sees_a_key], expected[:, sees_a_key])


def test_a_head_size_that_flash_attention_would_pad():
    stock, ours = pair("llama", head_dim=20)
    ids = torch.tensor(PROMPTS[:1])
    assert_near(ours(ids).logits, stock(ids).logits)


@pytest.mark.slow
@pytest.mark.parametrize("length", [3, 14])
def test_a_compiled_model_keeps_its_masks(length):
    stock, ours = pair("mistral", AutoModel, sliding_window=4, is_causal=False)
    ids = torch.tensor([PROMPTS[0][:length]])
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_near(compiled(ids).last_hidden_state, stock(ids).last_hidden_state)


def test_autocast_is_as_accurate_as_stock():
    stock, ours = pair("llama")
    ids = torch.tensor(PROMPTS[:1])
    exact = stock(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        stock_error, our_error = ((model(ids).logits - exact).abs().max() for model in (stock, ours))
    assert our_error <= 2 * stock_error


def test_what_cannot_be_honoured_is_named():
    _, model = pair("llama", attention_dropout=0.1)
    ids = torch.tensor(PROMPTS[:1])
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(ids)
    with pytest.raises(NotImplementedError, match="BloomModel"):
        pair("bloom", AutoModel)
    with pytest.raises(TypeError, match="Linear"):
        enable(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("version", ["4.20.0", "5.2.0", "5.18.9", "6.0.0.dev0", "6.20.0"])
def test_other_versions_are_named(version, monkeypatch):
    _, model = pair("llama")
    monkeypatch.setattr("fmha.integrations.transformers.transformers.__version__", version)
    with pytest.raises(RuntimeError, match=f"transformers>=5.19,<6, but {version} is installed"):
        enable(model)


@pytest.mark.thorough
def test_a_later_release_that_has_moved_what_generate_batch_needs():
    program = """
import torch, transformers
from transformers.generation.continuous_batching import cache_allocators
transformers.__version__ = "5.99.0"
del cache_allocators.FullAttentionCacheAllocator
from tests.integrations.random_models import assert_generate_matches, padded, pair
with torch.no_grad():
    assert_generate_matches(*pair("llama"), padded("left"))
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr

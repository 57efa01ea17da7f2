"""vLLM's layers of several back ends in one model, and the call that a worker makes once they are built."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.engines import tiny_models
from tests.engines.test_vllm_mla import HEADS, LATENT, PLAIN, ROTARY, VALUE, Expansion, model_config  # noqa: F401
from tests.engines.vllm_layer import configured

STOCK, STOCK_MLA = AttentionBackendEnum.CPU_ATTN, AttentionBackendEnum.CPU_MLA
OURS = dict(backend="FMHA")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_models.llama(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return ModelConfig(str(folder), dtype="float32", skip_tokenizer_init=True)


def plain(config, name, backend=None, **options):
    with set_current_vllm_config(config):
        return Attention(4, 64, 0.1, prefix=name, attn_backend=backend and backend.get_class(), **options)


def mla(config, name, backend=None, **options):
    sizes = HEADS, 0.1, PLAIN, ROTARY, VALUE, None, LATENT, Expansion(LATENT, HEADS * (PLAIN + VALUE))
    with set_current_vllm_config(config):
        return MLAAttention(*sizes, prefix=name, attn_backend=backend and backend.get_class(), **options)


def finish_loading(config):
    current_platform.update_block_size_for_backend(config)


@pytest.mark.parametrize("choice", [OURS, dict(backend_per_kind={"full_attention": "FMHA"})])
def test_layers_that_name_their_own_back_end_are_named(llama, choice):
    config = configured("auto", choice, model_config=llama)
    plain(config, "a")
    finish_loading(config)
    plain(config, "b", STOCK)
    plain(config, "c", STOCK)
    with pytest.raises(NotImplementedError, match=r"back end: b \(CPU_ATTN\), c \(CPU_ATTN\)\."):
        finish_loading(config)


def test_mla_layers_too(model_config):  # noqa: F811
    config = configured("auto", model_config=model_config)
    mla(config, "a", STOCK_MLA)
    with pytest.raises(NotImplementedError, match=r"back end: a \(CPU_MLA\)"):
        finish_loading(config)


def test_a_kind_of_layer_that_the_user_gave_to_another_back_end_keeps_it(llama):
    config = configured(
        "auto", OURS | dict(backend_per_kind={"sliding_window": STOCK.name}), model_config=llama
    )
    layers = plain(config, "a"), plain(config, "b", per_layer_sliding_window=8)
    finish_loading(config)
    assert [layer.backend.name for layer in layers] == ["FMHA", STOCK.name]


def test_an_indexers_cache_is_no_attention_layer(llama):
    config = configured("auto", model_config=llama)
    with set_current_vllm_config(config):
        DeepseekV32IndexerCache(128, torch.uint8, "indexer", config.cache_config)
    plain(config, "b", STOCK)
    with pytest.raises(NotImplementedError, match=r"back end: b \(CPU_ATTN\)\."):
        finish_loading(config)


@pytest.mark.parametrize("target", ["FMHA", STOCK.name])
@pytest.mark.parametrize("draft", ["FMHA", STOCK.name, None])
def test_a_draft_follows_its_own_choice_or_else_the_targets(llama, target, draft):
    config = configured("auto", dict(backend=target), model_config=llama)
    plain(config, "draft", STOCK).is_draft_layer = True
    config.speculative_config = SimpleNamespace(attention_backend=draft and AttentionBackendEnum[draft])
    if (draft or target) == "FMHA":
        with pytest.raises(NotImplementedError, match=r"draft \(CPU_ATTN\)"):
            finish_loading(config)
    else:
        finish_loading(config)


def test_our_mla_prefill_goes_only_with_our_layers(model_config):  # noqa: F811
    """The models share a process, as a target and its draft do."""
    for choice, is_ours in [
        (OURS, True),
        (dict(backend=STOCK_MLA.name), False),
        (dict(backend_per_kind={"mla_attention": "FMHA"}), True),
        (OURS | dict(backend_per_kind={"mla_attention": STOCK_MLA.name}), False),
    ]:
        layer = mla(configured("auto", choice, model_config=model_config), "a")
        assert (layer.attn_backend.get_name() == "FMHA") == is_ours
        assert (layer.prefill_backend.get_name() == "FMHA") == is_ours


def test_another_back_ends_mla_layer_beside_ours_is_refused(model_config):  # noqa: F811
    """vLLM chooses one prefill for all of a model's MLA layers, and ours has no window."""
    choice = OURS | dict(backend_per_kind={"sliding_window_mla": STOCK_MLA.name})
    config = configured("auto", choice, model_config=model_config)
    mla(config, "a")
    mla(config, "b", STOCK_MLA).sliding_window = 8
    with pytest.raises(NotImplementedError, match=r"beside its own: b \(CPU_MLA\)"):
        finish_loading(config)

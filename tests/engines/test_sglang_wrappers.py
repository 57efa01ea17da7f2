"""SGLang's own wrapping of our back end for hybrid and sparse models. Mocks replace the other back ends."""

from unittest import mock

import pytest
import torch
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

from tests.engines.sglang_layers import Engine, plain_pool, sglang  # noqa: F401

ATTENTION = "sglang.srt.layers.attention"


class Sparse:
    def __init__(self, *arguments):
        pass


def wrapped(model=None):
    """The engine, and what SGLang makes of its back end."""
    engine = Engine(plain_pool(16), model=model)
    runner = engine.runner
    runner.model, runner.is_draft_worker = torch.nn.ModuleDict({"attn": engine.layer}), False
    runner.prefill_attention_backend_str = runner.decode_attention_backend_str = "fmha"
    runner.model_config.is_draft_model, runner.model_config.linear_attn_registry_result = False, None
    return engine, attention_registry.attn_backend_wrapper(runner, engine.backend)


@pytest.fixture
def qwen3_next():
    def hybrid(self, full, *others):
        self.full_attn_backend = full

    with (
        mock.patch("sglang.kernels.ops.attention.fla.utils.check_environments"),
        mock.patch.object(attention_registry, "_check_runner_linear_attn_facts"),
        mock.patch.object(attention_registry, "_create_linear_attention_backend"),
        mock.patch.object(HybridLinearAttnBackend, "__init__", hybrid),
    ):
        yield Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"], full_attention_interval=4)


def test_a_plain_model_has_no_wrapper():
    engine, backend = wrapped()
    assert backend is engine.backend


@pytest.mark.parametrize("blackwell", [False, True])
def test_a_hybrid_models_attention_layers_stay_ours(qwen3_next, blackwell):
    with mock.patch("sglang.srt.utils.is_blackwell", return_value=blackwell):
        engine, backend = wrapped(qwen3_next)
    assert backend.full_attn_backend is engine.backend
    assert engine.runner.prefill_attention_backend_str == engine.runner.decode_attention_backend_str == "fmha"


def test_a_hybrid_model_that_drops_our_back_end_is_refused(qwen3_next):
    with (
        mock.patch(f"{ATTENTION}.qsa.config.is_qwen_qsa", return_value=True),
        mock.patch(f"{ATTENTION}.qwen_sparse_attn_backend.QwenSparseAttnBackend", Sparse),
        pytest.raises(NotImplementedError, match="these layers to Sparse: attn"),
    ):
        wrapped(qwen3_next)


def test_a_wrapper_that_runs_attention_itself_is_refused():
    with (
        mock.patch("sglang.srt.configs.model_config.is_minimax_sparse", return_value=True),
        mock.patch(f"{ATTENTION}.minimax_sparse.build_minimax_attn_backend", Sparse),
        pytest.raises(NotImplementedError, match="these layers to Sparse: attn"),
    ):
        wrapped()

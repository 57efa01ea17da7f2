"""A real model's attention runs through Hopper's compiled kernels, as a default build selects them."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fmha.ops
from fmha.integrations.transformers import enable
from fmha.testing import assert_close
from tests.backends import needs_gpu
from tests.integrations import hub

pytestmark = [pytest.mark.interpreted, pytest.mark.slow, pytest.mark.timeout(3600)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "The capital of France is"},
]


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=needs_gpu())], ids=["interpreted", "gpu"]
)
def test_smollm2_picks_the_tokens_of_stock_attention(device, interpreted, monkeypatch):
    monkeypatch.delenv("FMHA_WGMMA", raising=False)
    source = hub.require(NAME)
    tokenizer = AutoTokenizer.from_pretrained(NAME, **source)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16, **source).to(device)
    inputs = tokenizer.apply_chat_template(CHAT, continue_final_message=True, return_tensors="pt").to(device)
    prefill_and_one_decode = dict(max_new_tokens=2, do_sample=False)
    stock = model.generate(**inputs, **prefill_and_one_decode)
    assert tokenizer.decode(stock[0, -2:]) == " Paris."

    ops, launched = fmha if device == "cuda" else interpreted("sm_90a").ops, Counter()
    attend = ops.batch_prefill

    def checked(*args, **options):
        result = attend(*args, **options)
        assert_close(result, *args, **options)
        launched.update(ops.explain(*args, **options) if device == "cuda" else ops.interpreted_kernels)
        return result

    monkeypatch.setattr(fmha.ops, "batch_prefill", checked)
    monkeypatch.setattr(
        "fmha.integrations.transformers.attention.try_dense", lambda *_: None
    )  # the CPU's own
    enable(model)
    assert torch.equal(model.generate(**inputs, **prefill_and_one_decode), stock)
    layers = model.config.num_hidden_layers
    if device == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        assert launched["sm90a_wgmma_d64_bf16"] == layers
        assert launched["sm80_decode_d64_bf16"] >= layers

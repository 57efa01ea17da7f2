"""A switched model's config: transformers accepts it, and none of its options is dropped."""

import copy
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from fmha import ops
from fmha.integrations.transformers import NAME, enable
from tests.helpers import run_python
from tests.integrations.random_models import GROUPED, PROMPTS, SIZES, assert_near, pair

IDS = torch.tensor(PROMPTS[:1])
NO_WEIGHTS = "fmha does not support output_attentions"


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def rebuilt(model):
    other = type(model)(model.config).eval()
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])  # gpt-oss swaps any flash kernel for one from the hub
@pytest.mark.parametrize("again", [rebuilt, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_from_a_switched_config_uses_the_op(kind, again, monkeypatch):
    calls, attend = [], ops.batch_prefill
    monkeypatch.setattr(ops, "batch_prefill", lambda *args, **kw: calls.append(1) or attend(*args, **kw))
    stock, ours = pair(kind)
    assert_near(again(ours)(IDS).logits, stock(IDS).logits)
    assert len(calls) == 2


def test_a_model_that_enable_refuses_cannot_be_built_from_a_config():
    with pytest.raises(NotImplementedError, match="BloomModel"):
        AutoModel.from_config(AutoConfig.for_model("bloom", **SIZES), attn_implementation=NAME)


@pytest.mark.parametrize("how", ["from_pretrained", "set_attn_implementation"])
def test_transformers_own_switches(how, tmp_path, monkeypatch):
    calls, attend = [], ops.batch_prefill
    monkeypatch.setattr(ops, "batch_prefill", lambda *args, **kw: calls.append(1) or attend(*args, **kw))
    stock, _ = pair("llama")
    stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="fmha" if how == "from_pretrained" else None
    )
    if how == "set_attn_implementation":
        model.set_attn_implementation("fmha")
    assert_near(model(IDS).logits, stock(IDS).logits)
    assert len(calls) == 2


def test_a_checkpoint_does_not_depend_on_fmha(tmp_path):
    stock, ours = pair("llama")
    ours.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == "sdpa"
    assert_near(loaded(IDS).logits, stock(IDS).logits)


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["model", "config"])
def test_a_new_process_that_has_not_imported_fmha(saved, tmp_path):
    stock, ours = pair("mistral")
    torch.save((ours if saved == "model" else ours.config, ours.state_dict(), IDS), tmp_path / "in.pt")
    program = """
import os, sys, torch, transformers
os.chdir(sys.argv[1])
model, weights, ids = torch.load("in.pt", weights_only=False)
if isinstance(model, transformers.PreTrainedConfig):
    model = transformers.MistralForCausalLM(model).eval()
    model.load_state_dict(weights)
torch.save((model(ids).logits.detach(), f"{model.config._attn_implementation}"), "out.pt")
"""
    done = run_python("-c", program, str(tmp_path))
    assert done.returncode == 0, done.stderr
    logits, implementation = torch.load(tmp_path / "out.pt")
    assert implementation == NAME
    assert_near(logits, stock(IDS).logits)


def test_enable_refuses_a_config_that_asks_for_weights():
    stock, _ = pair("llama")
    stock.config.output_attentions = True
    with pytest.raises(NotImplementedError, match=NO_WEIGHTS):
        enable(stock)
    assert len(stock(IDS).attentions) == 2


@pytest.mark.parametrize("kind", ["llama", "stablelm"])  # StableLM's layers drop the model's keywords
@pytest.mark.parametrize("again", [lambda model: model, rebuilt], ids=["enabled", "rebuilt"])
def test_weights_are_refused_however_they_are_asked_for(kind, again):
    model = again(pair(kind, **GROUPED)[1])
    for call in (model, model.forward, model.generate):
        with pytest.raises(NotImplementedError, match=NO_WEIGHTS):
            call(IDS, output_attentions=True)
    model.config._output_attentions = True  # past transformers' setter, which would raise ValueError
    for call in (model, model.model.forward):
        with pytest.raises(NotImplementedError, match=NO_WEIGHTS):
            call(IDS)
    model.set_attn_implementation("eager")
    assert len(model(IDS).attentions) == 2

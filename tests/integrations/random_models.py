"""Small random models of transformers, and comparisons with their own eager attention."""

import copy

import torch
import transformers
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from fmha.integrations.transformers import enable

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
SIZES = dict(
    vocab_size=100,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
GROUPED = dict(num_key_value_heads=2, head_dim=16)
DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | dict(sliding_window=6),
    "gemma2": GROUPED | dict(sliding_window=6, attn_logit_softcapping=0.5, tie_word_embeddings=False),
    "phimoe": GROUPED | dict(sliding_window=6, num_local_experts=2),  # tells only the mask of its window
    "gpt_oss": GROUPED | dict(sliding_window=6, num_local_experts=2, num_experts_per_tok=1),
}
PROMPTS = [[(7 * i + length) % 98 + 2 for i in range(length)] for length in (21, 3, 12)]


def pair(kind, auto=AutoModelForCausalLM, **settings):
    """A model with eager attention, and a copy with ours."""
    return pair_of(transformers.AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | settings), auto)


def pair_of(config, auto):
    torch.manual_seed(0)
    build = auto._from_config if issubclass(auto, transformers.PreTrainedModel) else auto.from_config
    stock = build(config, attn_implementation="eager").eval()
    for name, parameter in stock.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(2, 1)  # large enough to matter
    return stock, enable(copy.deepcopy(stock))


def padded(side, prompts=PROMPTS):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, padding_side=side)
    return dict(input_ids=ids, attention_mask=(ids != 0).long())


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_forward_matches(stock, ours, inputs):
    real = inputs["attention_mask"].bool()
    assert_near(ours(**inputs).logits[real], stock(**inputs).logits[real])


def assert_generate_matches(stock, ours, inputs, **settings):
    settings |= dict(max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True)
    expected, actual = (model.generate(**inputs, **settings) for model in (stock, ours))
    assert_near(actual.logits, expected.logits)
    assert torch.equal(actual.sequences, expected.sequences)


def generate_batch(model):
    # Small pages and steps, so that prompts are cut into chunks and mixed with decoding.
    batching = ContinuousBatchingConfig(page_size=4, num_blocks=32, max_batch_tokens=8, return_logprobs=True)
    greedy = GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1)
    return list(model.generate_batch(PROMPTS, greedy, batching).values())


def assert_generate_batch_matches(stock, ours):
    for prompt, result in zip(PROMPTS, generate_batch(ours), strict=True):
        if result.error is not None:
            raise RuntimeError(result.error)
        logits = stock(torch.tensor([prompt + result.generated_tokens[:-1]])).logits[0, len(prompt) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert len(result.generated_tokens) == 8
        assert result.generated_tokens == best.indices.tolist()
        assert_near(torch.tensor(result.logprobs), best.values)

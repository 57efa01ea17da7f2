"""Times transformers' decoding steps and its attention over a long prompt, with stock SDPA and with fmha."""

import argparse
import copy
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from models import DEVICE, load
from tabulate import tabulate
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fmha.integrations.transformers import NAME

# Layers so narrow that a step is nothing but overhead.
NARROW: dict[str, Any] = dict(
    hidden_size=32, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2, vocab_size=99
)
DECODING = {"a step of a short chat": [48], "a step of a padded batch": [96, 20, 61, 40]}
STEPS = 8


def clock() -> float:
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def step_seconds(model: Any, lengths: list[int]) -> float:
    """The fastest of a few steps of `generate`."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long().to(DEVICE)
    starts: list[float] = []
    with model.register_forward_pre_hook(lambda *_: starts.append(clock())):
        model.generate(
            mask,
            attention_mask=mask,
            max_new_tokens=STEPS + 2,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
        )
    return min(end - start for start, end in pairwise(starts[1:]))


def attention_seconds(model: Any, tokens: int) -> float:
    """In all the layers of one prefill."""
    name = model.config._attn_implementation
    attend, times = ALL_ATTENTION_FUNCTIONS[name], []

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = clock()
        result = attend(*args, **kwargs)
        times.append(clock() - start)
        return result

    AttentionInterface.register(name, timed)
    model(torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE), logits_to_keep=1)
    AttentionInterface.register(name, attend)
    return sum(times)


def compare(model: Any, measure: Callable[[Any, Any], float], size: Any, rounds: int) -> list[Any]:
    """The two take turns, and each one's best round counts. The stock model has never been switched."""
    switched = copy.deepcopy(model)
    switched.set_attn_implementation(NAME)
    times: dict[Any, list[float]] = {model: [], switched: []}
    for _ in range(rounds):
        for own, samples in times.items():
            samples.append(measure(own, size))
    stock, ours = map(min, times.values())
    return [stock * 1e3, ours * 1e3, f"{stock / ours:.2f}x"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=2, help="the narrow model gets 20 times as many")
    args = parser.parse_args()
    if min(args.prompt_tokens, args.rounds) < 1:
        parser.error("the numbers must be at least 1")

    chat, rows = load(), []
    narrow = LlamaForCausalLM(LlamaConfig(**NARROW, num_hidden_layers=8)).eval().to(DEVICE)
    for dtype in (torch.float32, torch.bfloat16):
        for name, model, rounds in (
            ("narrow", narrow, 20 * args.rounds),
            (chat.name, chat.model, args.rounds),
        ):
            for case, lengths in DECODING.items():
                rows.append([name, dtype, case, *compare(model.to(dtype), step_seconds, lengths, rounds)])
        case = f"attention over {args.prompt_tokens:,} tokens"
        rows.append(
            [chat.name, dtype, case, *compare(chat.model, attention_seconds, args.prompt_tokens, args.rounds)]
        )
    print(f"{DEVICE}, {torch.get_num_threads()} threads")
    print(tabulate(rows, ["model", "dtype", "", "stock ms", "fmha ms", "speed-up"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()

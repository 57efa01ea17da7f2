"""Times transformers' `generate_batch` on long prompts, with stock attention and with fmha."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from models import DEVICE, load
from tabulate import tabulate
from transformers import ContinuousBatchingConfig, GenerationConfig

from fmha.integrations.transformers import enable

PAGE_SIZE = 256  # transformers' default
MEASURES = ("first token, mean (s)", "decoding (tokens/s)", "overall (tokens/s)")


Clock = Callable[[float], float]  # from transformers' timestamps to seconds


def cpu_clock(model: Any) -> Clock:
    """Counts only this process's CPU time, which other work on the machine disturbs far less."""
    readings: list[tuple[float, float]] = []

    def read(*_: Any) -> None:
        readings.append((time.perf_counter(), time.process_time()))

    model.register_forward_pre_hook(read)
    model.register_forward_hook(read)
    return lambda timestamp: float(np.interp(timestamp, *np.array(readings).T))


def measure(
    model: Any, prompts: list[list[int]], new_tokens: int, step: int, clock: Clock
) -> tuple[list[float], Any]:
    """The `MEASURES` of one run, and its tokens. Setting up the cache is not counted."""
    pages = sum(-(-(len(prompt) + new_tokens) // PAGE_SIZE) for prompt in prompts)
    # Twice the pages in use, because the scheduler admits no prompt when the cache is nearly full.
    batching = ContinuousBatchingConfig(page_size=PAGE_SIZE, num_blocks=2 * pages, max_batch_tokens=step)
    greedy = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, greedy, batching, record_timestamps=True, warmup=False).values()
    if [len(result.generated_tokens) for result in results] != [new_tokens] * len(prompts):
        raise RuntimeError(f"generate_batch failed: {[result.error for result in results]}")
    start = clock(min(result.created_time for result in results))
    firsts = [clock(result.timestamps[0]) - start for result in results]
    times = [clock(timestamp) - start for result in results for timestamp in result.timestamps]
    # Decoding is timed from when the last prompt is done; a step's tokens come within microseconds.
    decoded = sum(seconds > max(firsts) + 1e-3 for seconds in times)
    figures = [statistics.mean(firsts), decoded / (max(times) - max(firsts)), len(times) / max(times)]
    return figures, [result.generated_tokens for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[2048, 1024], help="one per prompt")
    parser.add_argument("--new-tokens", type=int, default=12)
    parser.add_argument("--step-tokens", type=int, default=512, help="generate_batch's max_batch_tokens")
    parser.add_argument("--rounds", type=int, default=1, help="the best of these is shown")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use with one thread")
    args = parser.parse_args()
    if min(*args.prompt_tokens, args.step_tokens, args.rounds, args.new_tokens - 1) < 1:
        parser.error("--new-tokens must be at least 2, and the other numbers at least 1")

    chat = load()
    model = chat.model
    clock = cpu_clock(model) if args.cpu_time else float
    torch.manual_seed(0)
    prompts = [torch.randint(model.config.vocab_size, (length,)).tolist() for length in args.prompt_tokens]
    print(f"{chat.name} on {DEVICE}, {model.dtype}, {torch.get_num_threads()} threads", flush=True)
    measure(model, [prompts[0][:16]], 2, args.step_tokens, clock)  # brings the weights into memory
    runs: dict[str, list[list[float]]] = {"stock": [], "fmha": []}
    tokens = {}
    for _ in range(args.rounds):
        for name, figures in runs.items():
            enable(model) if name == "fmha" else model.set_attn_implementation("sdpa")
            run, tokens[name] = measure(model, prompts, args.new_tokens, args.step_tokens, clock)
            figures.append(run)

    rows = []
    for column, name in enumerate(MEASURES):
        is_time = name.endswith("(s)")
        stock, ours = ((min if is_time else max)(run[column] for run in side) for side in runs.values())
        rows.append((name, stock, ours, f"{stock / ours if is_time else ours / stock:.2f}x"))
    print(tabulate(rows, ["", "stock", "fmha", "speed-up"], floatfmt=".2f"))
    print(f"Same tokens: {tokens['stock'] == tokens['fmha']}")


if __name__ == "__main__":
    main()

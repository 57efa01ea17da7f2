"""The perplexity of SmolLM2-135M with its K and V in each quantized format, beside the bytes of a token.

Every layer writes a pool with `quantize_kv` and attends over it in place. The text is Python's language
reference, which comes with Python.
"""

import argparse
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import models
import torch
import transformers
from tabulate import tabulate
from torch import Tensor

import fmha
from fmha.formats import Format

PAGE_SIZE = 16
FORMATS = [
    *map(fmha.formats.get, ("int8_per_token_head", "fp8_per_token_head", "mxfp8")),
    Format(
        "E4M3, with E8M0 for 64 channels", torch.float8_e4m3fn, torch.float8_e8m0fnu, 64
    ),  # as DeepSeek V4
    *map(fmha.formats.get, ("nvfp4", "mxfp4")),
]


def attend(
    form: Format, _module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: Any, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """An attention function for transformers, for one whole prompt."""
    q, k, v = (states[0].transpose(0, 1) for states in (q, k, v))
    tokens, heads, size = k.shape
    pages = -(-tokens // PAGE_SIZE)
    sides = [form.views(form.allocate(pages, PAGE_SIZE, heads, size, device=q.device)) for _ in "kv"]
    # E4M3 descales have a short range, so NVFP4 first scales the largest value to 6 x 448.
    global_descales = [x.abs().max().float() / (6 * 448) if form.name == "nvfp4" else None for x in (k, v)]
    fmha.formats.write(k, v, sides[0], sides[1], torch.arange(tokens, device=q.device), *global_descales)
    options = fmha.formats.options(*sides)
    options["q_descale"], options["out_scale"] = global_descales
    options |= {
        "seqlens_k": torch.tensor([tokens], device=q.device),
        "causal": True,
        "softmax_scale": scaling,
    }
    starts, table = torch.tensor([0, tokens], device=q.device), torch.arange(pages, device=q.device)[None]
    return fmha.batch_prefill(q, sides[0].cache, sides[1].cache, starts, table, **options)[0][None], None


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(window[None], labels=window[None], use_cache=False).loss for window in windows]
    return float(torch.stack(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="your own text")
    parser.add_argument("--windows", type=int, default=4, metavar="N", help="how many to score (default: 4)")
    parser.add_argument(
        "--context", type=int, default=1024, metavar="N", help="tokens in each (default: 1024)"
    )
    args = parser.parse_args()
    if args.windows < 1 or args.context < 2:
        parser.error("--windows must be at least 1, and --context at least 2")
    text = args.text.read_text() if args.text else topics["types"]

    chat = models.load()
    model, config, needed = chat.model, chat.model.config, args.windows * args.context
    if len(tokens := chat.tokenize(text)[:needed]) < needed:
        parser.error(f"the text has {len(tokens)} tokens, and the windows need {needed}")
    windows = torch.tensor(tokens, device=models.DEVICE).view(args.windows, args.context)
    heads = 2 * config.num_hidden_layers * config.num_key_value_heads  # of K and V
    stock = perplexity(model, windows)
    rows = [("Not quantized (bytes in bf16)", 2 * config.head_dim, stock)]
    for form in FORMATS:
        transformers.AttentionInterface.register("quantized_cache", partial(attend, form))
        model.set_attn_implementation("quantized_cache")
        rows.append((form.name, form.token_bytes(config.head_dim), perplexity(model, windows)))
    print(f"{chat.name}, {args.windows} windows of {args.context} tokens")
    table = [(name, size, f"{size * heads:,}", f"{x:.3f}", f"{x / stock - 1:+.1%}") for name, size, x in rows]
    header = ["Format", "Bytes of a head", "Bytes of a token", "Perplexity", "Change"]
    print(tabulate(table, header, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()

"""Times the CPU kernel's special cases, each as a ratio to the plain case beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

import fmha
from fmha.bench.timing import seconds_per_call
from fmha.testing import Batch, make_batch

SHAPE: dict[str, Any] = dict(heads=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16, causal=True)
FP8 = torch.float8_e4m3fn
ROUNDS = 12

Call = Callable[[], Any]


def attending(batch: Batch) -> Call:
    return partial(fmha.batch_prefill, *batch.args, **batch.options)


def decodes(**options: Any) -> Call:
    return attending(make_batch([1] * 16, [2048] * 16, **SHAPE | options))


def decodes_over_one_prefix(**options: Any) -> Call:
    one = make_batch([32], [8192], **SHAPE, **options)
    table, lengths = one.page_table.expand(32, -1), one.options["seqlens_k"].expand(32)
    return attending(one.replace(cu_seqlens_q=torch.arange(33), page_table=table, seqlens_k=lengths))


def appending(cache_dtype: torch.dtype, **descales: Any) -> Call:
    k, v = torch.randn(2, 2048, 8, 128).bfloat16()
    k_cache, v_cache = torch.zeros(2, 128, 16, 8, 128).to(cache_dtype)
    slots = (torch.randperm(128)[:, None] * 16 + torch.arange(16)).flatten()
    return partial(fmha.append_kv, k, v, k_cache, v_cache, slots, **descales)


def row(name: str, plain: Call, special: Call) -> list[Any]:
    """The two take turns, and each one's fastest sample counts."""
    samples = [
        [seconds_per_call([call], torch.device("cpu")) for call in (plain, special)] for _ in range(ROUNDS)
    ]
    before, after = map(min, zip(*samples, strict=True))
    return [name, before * 1e3, after * 1e3, after / before]


@torch.no_grad()
def main() -> None:
    plain = decodes()
    rows = [
        row("FP8", plain, decodes(cache_dtype=FP8)),
        row("FP8 without GQA", decodes(heads=8), decodes(heads=8, cache_dtype=FP8)),
        row("Descales per token", plain, decodes(k_descale="token", v_descale="token")),
        row("The vectorized layout", plain, decodes(layout="vectorized")),
        row("Pages of one token", plain, decodes(page_size=1)),
        row("batch_invariant", plain, decodes(batch_invariant=True)),
        row(
            "32 decodes that share 8,192 keys",
            decodes_over_one_prefix(num_splits=1),
            decodes_over_one_prefix(),
        ),
        row("append_kv into FP8", appending(torch.bfloat16), appending(FP8)),
        row(
            "The same with descales", appending(torch.bfloat16), appending(FP8, k_descale=0.3, v_descale=0.3)
        ),
    ]
    print(f"kernel {torch.ops.fmha.describe_backend(torch.empty(0))}, {torch.get_num_threads()} threads")
    print(tabulate(rows, ["", "plain ms", "ms", "times as long"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()

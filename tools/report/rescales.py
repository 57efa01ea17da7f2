"""How often a warp rescales its output, by the rule of softmax.h.

That is worked out from the scores, for AMD's steps of 32 packed rows and 32 keys. The report counts the
benchmark's inputs, and this command counts saved cases, such as those that FMHA_CAPTURE writes.
"""

import argparse
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fmha.bench.workloads import Shape, parse_requests
from fmha.testing import load_case, tiling
from tools.report.tables import print_table

_STEP = 32
_WORKLOADS = ("prefill", "chunk", "ragged", "prefill-4k")
_THRESHOLDS = (0, 8)


def count_steps(logits: Tensor, threshold: int) -> tuple[int, int]:
    """Of the steps that a warp sees after its first: those in which a row's maximum is raised, and all.

    `logits` are `[packed rows, keys]`, in base 2, and -inf where hidden.
    """
    padding = (0, -logits.shape[1] % _STEP, 0, -logits.shape[0] % _STEP)
    padded = torch.nn.functional.pad(logits, padding, value=-math.inf)
    row_max, *maxima = padded.unflatten(1, (-1, _STEP)).amax(2).unflatten(0, (-1, _STEP)).unbind(2)
    rescaled = seen = 0
    for maximum in maxima:
        moves = maximum > row_max + threshold
        row_max = torch.where(moves, maximum, row_max)
        rescaled += int(moves.any(1).sum())
        seen += int(maximum.isfinite().any(1).sum())
    return rescaled, seen


def _logits(q_len: int, kv_len: int) -> Tensor:
    """The benchmark draws q and K from the standard normal distribution."""
    shape, generator = Shape(), torch.Generator().manual_seed(0)
    group = shape.heads // shape.kv_heads
    q, k = (torch.randn(rows, shape.head_dim, generator=generator) for rows in (q_len * group, kv_len))
    positions = torch.arange(q_len * group) // group + kv_len - q_len
    logits = (q * (shape.head_dim**-0.5 * math.log2(math.e))) @ k.T
    return logits.masked_fill_(torch.arange(kv_len) > positions[:, None], -math.inf)


def saved_logits(path: Path) -> Iterator[Tensor]:
    """For each request and KV head."""
    batch = load_case(path).batch
    for request in tiling.requests(
        tiling.as_the_op_takes(dict(zip(tiling.INPUTS, batch.args, strict=True), **batch.options))
    ):
        blocks = []
        for block in request.blocks():
            scores = block.q.new_full((*block.out_shape[:3], request.kv_len), -math.inf)
            if tiles := [tile.scores(tiling.exact) for tile in block.tiles()]:
                scores[..., block.keys] = torch.cat(tiles, -1) * math.log2(math.e)
            blocks.append(scores.transpose(1, 2).flatten(1, 2).float())
        if blocks and request.kv_len:
            yield from torch.cat(blocks, 1)


def shares(all_logits: Iterable[Tensor]) -> dict[str, float]:
    counts = torch.tensor([[count_steps(logits, each) for each in _THRESHOLDS] for logits in all_logits])
    return {
        f"% of steps at threshold {threshold}": round(100 * rescaled / max(seen, 1), 1)
        for threshold, (rescaled, seen) in zip(_THRESHOLDS, counts.sum(0).tolist(), strict=True)
    }


def rows() -> Iterator[tuple[str, dict[str, float]]]:
    for name in _WORKLOADS:
        yield name, shares(_logits(*each) for each in dict.fromkeys(parse_requests(name, on_gpu=False)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.report.rescales", description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, metavar="CASE")
    cases = parser.parse_args().cases
    print_table("rescales", {path.name: shares(saved_logits(path)) for path in cases})


if __name__ == "__main__":
    main()

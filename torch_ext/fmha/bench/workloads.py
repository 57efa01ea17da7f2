"""What is timed: requests, the shape of the model, and the work that they imply."""

import re
from dataclasses import dataclass

import torch

from fmha.testing import Batch, make_batch

Requests = tuple[tuple[int, int], ...]  # (q_len, kv_len) of each

_COMMON: dict[str, Requests] = {
    "prefill": ((1024, 1024),) * 2,
    "chunk": ((256, 4096),),
    "ragged": tuple((17 + 13 * i, 17 + 13 * i) for i in range(16)),
    "speculate": ((4, 2048),) * 8,
    "decode": ((1, 2048),) * 16,
}
_LARGE: dict[str, Requests] = {
    "prefill-4k": ((4096, 4096),) * 4,
    "prefill-16k": ((16384, 16384),),
    "long": ((1, 131072),),
    "mixed": ((2048, 2048), *((1, 8192),) * 63),
}
_GPU_REPEATS = 8


@dataclass(frozen=True)
class Shape:
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True

    def __str__(self) -> str:
        return (
            f"{str(self.dtype).removeprefix('torch.')}, {'causal' if self.causal else 'not causal'}, "
            f"heads {self.heads}/{self.kv_heads}, head size {self.head_dim}, page size {self.page_size}"
        )


@dataclass(frozen=True)
class Workload:
    name: str
    requests: Requests
    shape: Shape

    @property
    def q_lens(self) -> list[int]:
        return [q_len for q_len, _ in self.requests]

    @property
    def kv_lens(self) -> list[int]:
        return [kv_len for _, kv_len in self.requests]

    @property
    def flops(self) -> int:
        """Of the two products, over visible pairs only."""
        hidden = sum(q_len * (q_len - 1) // 2 for q_len in self.q_lens) if self.shape.causal else 0
        pairs = sum(q_len * kv_len for q_len, kv_len in self.requests) - hidden
        return 4 * pairs * self.shape.heads * self.shape.head_dim

    @property
    def least_bytes(self) -> int:
        """q, K and V read once, and the output written once."""
        rows = sum(self.q_lens) * self.shape.heads + sum(self.kv_lens) * self.shape.kv_heads
        return 2 * rows * self.shape.head_dim * self.shape.dtype.itemsize

    def make_batch(self) -> Batch:
        """Shuffled pages. Unlike a test's, dead slots and entries hold 0, because peers may read them."""
        batch = make_batch(
            self.q_lens,
            self.kv_lens,
            **vars(self.shape),
            poison=0.0,
            max_seqlen_q=max(self.q_lens),
            max_seqlen_k=max(self.kv_lens),
        )
        batch.page_table.masked_fill_(batch.page_table >= len(batch.k_cache), 0)
        return batch


def default_names(on_gpu: bool) -> list[str]:
    return [*_COMMON, *_LARGE] if on_gpu else [*_COMMON]


def parse_requests(text: str, on_gpu: bool) -> Requests:
    """A standard workload's name, or terms like `63x1:8192` (count x q_len : kv_len) joined by commas."""
    if text in _COMMON:
        return _COMMON[text] * (_GPU_REPEATS if on_gpu else 1)
    if text in _LARGE:
        return _LARGE[text]
    requests: Requests = ()
    for term in text.split(","):
        if not (match := re.fullmatch(r"(?:(\d{1,7})x)?(\d{1,9}):(\d{1,9})", term)):
            raise ValueError(
                f"workload {text!r} is neither [COUNTx]Q:KV terms joined by commas, as in "
                f"2048:2048,63x1:8192, nor one of {', '.join(default_names(on_gpu=True))}"
            )
        count, q_len, kv_len = (int(number) for number in match.groups("1"))
        if count < 1 or not 1 <= q_len <= kv_len:
            raise ValueError(f"workload term {term!r} needs COUNT >= 1 and 1 <= Q <= KV")
        requests += ((q_len, kv_len),) * count
    return requests

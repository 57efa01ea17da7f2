"""vLLM's names for the caches that we read, and its conventions for FP8, which it stores as bytes."""

from typing import Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

PLAIN = ("auto", "float16", "bfloat16")
E4M3 = ("fp8", "fp8_e4m3")
E5M2 = "fp8_e5m2"
FP8 = (*E4M3, E5M2)
ALL = (*PLAIN, *FP8)


def fp8_dtype(kv_cache_dtype: str) -> torch.dtype:
    return torch.float8_e5m2 if kv_cache_dtype == E5M2 else current_platform.fp8_dtype()


def q_descale(layer: Any, q: Tensor) -> Tensor | None:
    """Some models quantize q beside an FP8 cache, whether or not the back end asks for that."""
    return layer._q_scale if q.element_size() == 1 else None

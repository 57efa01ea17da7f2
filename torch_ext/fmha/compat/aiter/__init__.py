"""aiter's attention functions, for inference. See docs/aiter.md."""

from . import mla
from .mha import flash_attn_varlen_func, mha_batch_prefill_func

__all__ = ["flash_attn_varlen_func", "mha_batch_prefill_func", "mla"]

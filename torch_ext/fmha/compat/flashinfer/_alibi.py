"""FlashInfer's ALiBi, which adds `slope * (j - i)` to the score of a request's row i and key j."""

import torch
from torch import Tensor

from fmha import ops
from fmha._utils.errors import refuse
from fmha._utils.varlen import locate_rows


def alibi(q: Tensor, qo_indptr: Tensor, kv_lens: Tensor, options: ops.Options) -> tuple[ops.Options, Tensor]:
    """The op's options for it, and what to add to the op's `lse`.

    The op subtracts `slope * |i + offset - j|`. That differs only by a constant for each row, as long as no
    visible key lies after the row. So without `causal` the rows move behind all keys.
    """
    causal = options["causal"]
    refuse(
        **{
            "pos_encoding_mode='ALIBI' with logits_soft_cap": options["logits_soft_cap"],
            "pos_encoding_mode='ALIBI' with sinks": options["sink_logits"] is not None,
            "pos_encoding_mode='ALIBI' with window_left, unless causal": (
                not causal and options["window_left"] >= 0
            ),
        }
    )
    offsets = kv_lens - qo_indptr.diff() if causal else kv_lens
    slopes = _slopes(q.shape[1], q.device)
    request, _, _ = locate_rows(qo_indptr, len(q))
    return ops.make_options(alibi_slopes=slopes, q_offsets=offsets), slopes[:, None] * offsets[request]


def _slopes(heads: int, device: torch.device) -> Tensor:
    """The ALiBi paper's: a geometric series over a power of two of heads, then the steps in between."""
    whole = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))

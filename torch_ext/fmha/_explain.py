"""`fmha.explain`."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from fmha.ops import Options, with_plain_hints

# Other spellings of the build's targets.
_SYNONYMS = {"sm_90": "sm_90a", "sm_100": "sm_100f"}


def explain(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    *,
    target: str | None = None,
    **options: Unpack[Options],
) -> list[str]:
    """The names of the kernels that `batch_prefill` would launch, in order. It launches none.

    It raises what the call would for a bad shape, dtype or option, and looks at no tensor's values.

    Args:
        target: A GPU such as "gfx950" or "sm_90a", which neither the machine nor the build need have. By
            default, the device of the tensors.
    """
    if target is not None and not (isinstance(target, str) and target.strip()):
        raise ValueError(f"fmha: target must be None or a name such as 'gfx942', got {target!r}")
    if q.is_meta:
        raise ValueError("fmha: explain needs real tensors, whose addresses it checks; q is a meta tensor")
    name = (target or "").strip().lower().partition(":")[0]  # ROCm appends features, as in gfx942:xnack-
    if name == q.device.type == "cpu":
        name = ""
    tensors = (q, k_cache, v_cache, cu_seqlens_q, page_table)
    return torch.ops.fmha.explain(*tensors, _SYNONYMS.get(name, name), **with_plain_hints(options)).split()

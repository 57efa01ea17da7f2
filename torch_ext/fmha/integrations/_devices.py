"""Lets an engine turn down a device before it loads a model."""

import torch

from fmha._utils.errors import one_line


def objection(device: torch.device) -> str | None:
    """Why this build cannot run on `device`, or None if it can."""
    if device.type not in ("cpu", "cuda"):
        return f"fmha has no kernel for {device.type} devices"
    try:
        torch.ops.fmha.describe_backend(torch.empty(1, device=device))
    except RuntimeError as error:  # the op's own, with the command that rebuilds it for this GPU
        return one_line(error)
    return None

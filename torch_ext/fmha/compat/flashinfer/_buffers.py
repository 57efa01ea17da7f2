"""Puts a plan's tensors on the device; for a CUDA graph, at the addresses that its capture saw."""

import torch
from torch import Tensor

from fmha._utils.copies import overwrite


class Buffers:
    def __init__(self, device: torch.device, fixed: dict[str, Tensor | None] | None) -> None:
        """`fixed` holds a graph's buffers, under the names of the constructor's arguments."""
        if fixed and (missing := [name for name, buffer in fixed.items() if buffer is None]):
            raise ValueError(f"fmha: use_cuda_graph needs {', '.join(missing)}")
        self.device = device
        self.fixed = None if fixed is None else {n: x for n, x in fixed.items() if x is not None}

    def place(self, name: str, tensor: Tensor, non_blocking: bool, may_be_shorter: bool = False) -> Tensor:
        """The caller may change `tensor` afterwards, unless it is the graph's buffer itself."""
        if self.fixed is None:
            return tensor.to(self.device, non_blocking=non_blocking, copy=True)
        if name not in self.fixed:
            raise ValueError(f"fmha: with use_cuda_graph, this plan needs {name}")
        buffer = self.fixed[name]
        if len(tensor) > len(buffer) or (len(tensor) < len(buffer) and not may_be_shorter):
            what = name.rpartition("_")[0]
            raise ValueError(f"fmha: {what} has {len(tensor)} entries, but {name} holds {len(buffer)}")
        if tensor is not buffer:
            overwrite(buffer[: len(tensor)], tensor, non_blocking)
        return buffer

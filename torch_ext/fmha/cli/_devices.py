"""Checks the `--device` option of a command."""

import torch


def require_device(name: str) -> None:
    gpus = torch.cuda.device_count()
    present = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in present:
        raise ValueError(f"no device {name!r} here; there is {', '.join(present)}")

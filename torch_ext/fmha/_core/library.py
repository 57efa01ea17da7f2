"""Finds and loads the compiled library."""

from pathlib import Path

import torch

PATH = Path(__file__).parents[1] / "_C.abi3.so"


def load() -> None:
    if not PATH.exists():
        raise ImportError(
            f"fmha is not built: {PATH} is missing. In a checkout, run `make install` "
            "or `pip install --no-build-isolation .`"
        )
    torch.ops.load_library(str(PATH))


def version() -> str:
    """What setup.py compiled in, such as `0.1.0+rocm7.0`. A checkout has it too, unlike package metadata."""
    return torch.ops.fmha.built_version()

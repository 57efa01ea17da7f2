"""Offers "FMHA" to `torch.nn.attention.activate_flash_attention_impl`. That alone changes nothing."""

from typing import Any

from torch.nn.attention import register_flash_attention_impl


def register() -> None:
    register_flash_attention_impl("FMHA", register_fn=_activate)


def _activate() -> Any:
    from fmha.integrations.sdpa import Activation

    return Activation()
